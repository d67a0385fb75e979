"""A stretch of steps at a finite d, taken one by one as training takes them.

The curve is then a staircase in the save times and in a schedule's switch times. Its derivative
would be zero, so each is given the slope over one whole step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hdline.ode.layout import State
from hdline.ode.system import System
from hdline.support.checks import Requirements
from hdline.support.internals import unvmap_any
from hdline.support.kernels import is_forward_only
from hdline.support.numerics import Scalar, epsilon

_BLOCK = 64

Carry = tuple[State, Requirements]
Advance = Callable[[Carry, Array], tuple[Carry, Array]]


class Saves(NamedTuple):
    """The steps at which to save. The last two fields only shape the gradient, and may be None."""

    steps: Float[Array, " times"]
    record: Callable[[State], Array]
    delays: Float[Array, " times"] | None
    """Zeros that move with the save times."""
    jumps: Float[Array, " breaks"] | None
    """From `jumps_among`."""


def exact_steps(
    system: System, start: Carry, first: Scalar, length: int, saves: Saves
) -> tuple[Array, State, Requirements]:
    """Take `length` steps from the step `first`, or as many as reach the last save.

    Gives a record for each save, the state after the steps, and what held. The records of saves
    outside the stretch mean nothing.
    """
    steps, record, delays, jumps = saves
    offsets = jnp.where(steps < first, length, jnp.minimum(steps - first, length)).astype(int)
    last = offsets[-1]
    # Each step writes to the first save that wants it, or else to a spare row.
    slots = jnp.full(length + 1, len(steps)).at[offsets].min(jnp.arange(len(steps)))

    def to_save(y: State, stepped: State) -> Array:
        return record(y) if delays is None else jnp.stack([record(y), record(stepped)])

    def advance(carry: Carry, offset: Array) -> tuple[Carry, Array]:
        (y, met), step = carry, first + offset.astype(float)
        stepped, now = system.exact_step(step, y)
        if jumps is not None:
            stepped = _moving_with(jumps, system, step, y, stepped)
        is_sound = ~system.has_blown_up(y.summary)
        met = {name: met[name] & (now[name] | ~is_sound | (offset > last)) for name in met}
        keep = functools.partial(jnp.where, is_sound & (offset < last))
        return (jax.tree.map(keep, stepped, y), met), to_save(y, stepped)

    saved = jnp.repeat(to_save(start[0], start[0])[None], len(steps) + 1, axis=0)
    loop = _forward_loop if is_forward_only() else _reversible_loop
    (y, met), saved = loop(advance, (start, saved), slots[:-1], last)
    saved = saved[slots[offsets]]
    if delays is not None:
        saved = saved[:, 0] + delays[:, None] * _slope(system, saved[:, 1], saved[:, 0])
    return saved, y, met


def _forward_loop(
    advance: Advance, start: tuple[Carry, Array], slots: Int[Array, " length"], last: Array
) -> tuple[Carry, Array]:
    def save(offset: Array, outer: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, kept = advance(outer[0], offset)
        return carry, jax.lax.dynamic_update_index_in_dim(outer[1], kept, slots[offset], 0)

    stop = jnp.minimum(last + 1, len(slots))
    return jax.lax.fori_loop(0, stop, save, start)


def _reversible_loop(
    advance: Advance, start: tuple[Carry, Array], slots: Int[Array, " length"], last: Array
) -> tuple[Carry, Array]:
    """Reverse mode needs a fixed count, so this runs blocks of steps and skips the spare ones."""

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block(carry: Carry, first: Array) -> tuple[Carry, Array]:
        return jax.lax.scan(advance, carry, first + jnp.arange(_BLOCK))

    def run_block(outer: tuple[Carry, Array], first: Array) -> tuple[tuple[Carry, Array], None]:
        def run(carry: Carry, saved: Array) -> tuple[Carry, Array]:
            carry, records = block(carry, first)
            return carry, saved.at[jax.lax.dynamic_slice_in_dim(slots, first, _BLOCK)].set(records)

        return jax.lax.cond(unvmap_any(first <= last), run, lambda *same: same, *outer), None

    return jax.lax.scan(run_block, start, jnp.arange(0, len(slots), _BLOCK))[0]


def jumps_among(breaks: Array, system: System, y: State) -> Array:
    """The breaks at which γ itself jumps, and zero for those at which only its slope does."""
    breaks = jnp.where(jnp.isfinite(breaks), breaks, 0)
    sides = jnp.outer(1 + 4 * epsilon() * jnp.array([-1.0, 1.0]), breaks).ravel()
    before, after = jax.vmap(system.step_size, (0, None))(sides, y.summary).reshape(2, -1)
    return jnp.where(jnp.abs(before - after) > 1e-4 * jnp.max(before + after), breaks, 0)


def _moving_with(jumps: Array, system: System, step: Array, y: State, stepped: State) -> State:
    """Give the last step before a jump its derivative in the jump's time.

    If the jump came a step sooner, this step would already have the new step size.
    """
    source = system.source
    is_next = (source.time_of(step) < jumps) & (jumps <= source.time_of(step + 1))
    delay = jnp.sum(jnp.where(is_next, jumps - jax.lax.stop_gradient(jumps), 0))
    instead = jax.lax.cond(
        unvmap_any(jnp.any(is_next)),
        lambda: jax.lax.stop_gradient(system.exact_step(step + 1, y)[0]),
        lambda: jax.lax.stop_gradient(stepped),
    )
    return jax.tree.map(lambda a, b: a + delay * _slope(system, a, b), stepped, instead)


def _slope(system: System, higher: Array, lower: Array) -> Array:
    slope = (higher - lower) / system.source.step_length
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(slope), slope, 0))
