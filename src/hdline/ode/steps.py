"""The first steps at a finite d, taken one by one as SGD takes them.

The curve is then a staircase in the save times and in a schedule's switch times. Its derivative
would be zero, so each is given the slope over one whole step.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.checks import Requirements
from hdline.kernels import may_fuse, one_kernel
from hdline.numerics import epsilon
from hdline.ode.state import State
from hdline.ode.system import System

DISCRETE_STEPS = 1024
"""At finite d, this many steps are taken before the ODE takes over."""
_BLOCK = 64

Carry = tuple[State, Requirements]
Advance = Callable[[Carry, Array], tuple[Carry, Array]]


def take_steps(
    system: System,
    start: Carry,
    steps: Array,
    record: Callable[[State], Array],
    delays: Float[Array, " times"] | None,
    breaks: Float[Array, " breaks"] | None,
) -> tuple[Array, State, Requirements]:
    """A record for each save among the discrete steps, the state after those, and what held.

    `delays` and `breaks` only shape the gradient. `delays` are zeros that move with the saves.
    """
    steps = jnp.minimum(steps, DISCRETE_STEPS).astype(int)
    # Each step writes to the first save that wants it, or else to a spare row.
    slots = jnp.full(DISCRETE_STEPS + 1, len(steps)).at[steps].min(jnp.arange(len(steps)))
    jumps = None if breaks is None else _jumps_among(breaks, system, start[0])

    def to_save(y: State, stepped: State) -> Array:
        return record(y) if delays is None else jnp.stack([record(y), record(stepped)])

    def advance(carry: Carry, step: Array) -> tuple[Carry, Array]:
        y, met = carry
        stepped, now = system.sgd_step(step.astype(float), y)
        if jumps is not None:
            stepped = _moving_with(jumps, system, step.astype(float), y, stepped)
        is_sound = ~system.has_blown_up(y.summary)
        met = {name: met[name] & (now[name] | ~is_sound | (step > steps[-1])) for name in met}
        keep = functools.partial(jnp.where, is_sound & (step < steps[-1]))
        return (jax.tree.map(keep, stepped, y), met), to_save(y, stepped)

    saved = jnp.repeat(to_save(start[0], start[0])[None], len(steps) + 1, axis=0)
    loop = _fused_loop if may_fuse() else _reversible_loop
    (y, met), saved = loop(advance, (start, saved), slots, steps[-1])
    saved = saved[slots[steps]]
    if delays is not None:
        saved = saved[:, 0] + delays[:, None] * _slope(system, saved[:, 1], saved[:, 0])
    return saved, y, met


def _fused_loop(advance: Advance, start: tuple[Carry, Array], slots: Array, last: Array) -> Any:
    def save(step: Array, outer: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, kept = advance(outer[0], step)
        return carry, jax.lax.dynamic_update_index_in_dim(outer[1], kept, slots[step], 0)

    stop = jnp.minimum(last + 1, DISCRETE_STEPS)
    return one_kernel(lambda: jax.lax.fori_loop(0, stop, save, start))


def _reversible_loop(
    advance: Advance, start: tuple[Carry, Array], slots: Array, last: Array
) -> Any:
    """Reverse mode needs a fixed count, so this runs blocks of steps and skips the spare ones."""

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block(carry: Carry, first: Array) -> tuple[Carry, Array]:
        return jax.lax.scan(advance, carry, first + jnp.arange(_BLOCK))

    def run_block(outer: tuple[Carry, Array], first: Array) -> tuple[tuple[Carry, Array], None]:
        def run(carry: Carry, saved: Array) -> tuple[Carry, Array]:
            carry, records = block(carry, first)
            return carry, saved.at[jax.lax.dynamic_slice_in_dim(slots, first, _BLOCK)].set(records)

        return jax.lax.cond(eqxi.unvmap_any(first <= last), run, lambda *same: same, *outer), None

    return jax.lax.scan(run_block, start, jnp.arange(0, DISCRETE_STEPS, _BLOCK))[0]


def _jumps_among(breaks: Array, system: System, y: State) -> Array:
    """The breaks at which γ itself jumps, and zero for the others, whose gradients are exact."""
    breaks = jnp.where(jnp.isfinite(breaks), breaks, 0)
    sides = jnp.outer(1 + 4 * epsilon() * jnp.array([-1.0, 1.0]), breaks).ravel()
    before, after = jax.vmap(system.step_size, (0, None))(sides, y.summary).reshape(2, -1)
    return jnp.where(jnp.abs(before - after) > 1e-4 * jnp.max(before + after), breaks, 0)


def _moving_with(jumps: Array, system: System, step: Array, y: State, stepped: State) -> State:
    """The last step before a jump, which would go otherwise if the jump came a step sooner."""
    setting = system.model.setting
    is_next = (setting.time_of(step) < jumps) & (jumps <= setting.time_of(step + 1))
    delay = jnp.sum(jnp.where(is_next, jumps - jax.lax.stop_gradient(jumps), 0))
    instead = jax.lax.cond(
        eqxi.unvmap_any(jnp.any(is_next)),
        lambda: jax.lax.stop_gradient(system.sgd_step(step + 1, y)[0]),
        lambda: jax.lax.stop_gradient(stepped),
    )
    return jax.tree.map(lambda a, b: a + delay * _slope(system, a, b), stepped, instead)


def _slope(system: System, higher: Array, lower: Array) -> Array:
    slope = (higher - lower) / system.model.setting.step_length
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(slope), slope, 0))
