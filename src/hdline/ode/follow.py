"""Follow a system to its last save time: by exact steps where they matter, and else by the ODE."""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hdline.dynamics.linear import is_smooth
from hdline.ode.integrate import Method, solve_ode
from hdline.ode.layout import State
from hdline.ode.steps import Saves, exact_steps, jumps_among
from hdline.ode.system import System
from hdline.results import steps_at
from hdline.support.checks import Requirements, all_met, enforce
from hdline.support.internals import while_loop
from hdline.support.kernels import is_forward_only
from hdline.support.numerics import Scalar, epsilon

PLAIN_STEPS = 1024
"""At finite d, plain SGD takes this many exact steps before the ODE takes over for good."""
_STRETCH, _MOST_STRETCHES = 256, 2**14
_TOO_MANY_JUMPS = (
    "The schedule has more large jumps than a scan can list. "
    "Give their times to Schedule(fn, jumps=…), or use simulate."
)


class Path(NamedTuple):
    """A record at each save, which is infinite if it was not reached, and when it was taken."""

    records: Float[Array, "times record"]
    t: Float[Array, " times"]
    step: Float[Array, " times"] | None
    lead: Float[Array, " times"]
    """How many steps ahead the rule reads its accumulators."""


def follow(
    system: System,
    record: Callable[[State], Array],
    times: Array,
    method: Method,
    met: Requirements,
    start: tuple[Scalar, State] | None = None,
) -> tuple[Path, State, Requirements]:
    """The path, the last state, and which of the requirements in `met` held throughout.

    At finite d, `start` may give a later step to begin at, and the state there.
    """
    source, (first, y) = system.source, start or (jnp.zeros(()), system.initial_state())
    breaks, listed = system.optimiser.breaks(times[-1], source), {}
    if breaks is not None:
        can_follow = ~jnp.any(jnp.isnan(breaks))
        if not source.is_limit:  # So few steps are all taken exactly, wherever the jumps are.
            can_follow |= steps_at(times[-1], source.d, source.batch_size) < PLAIN_STEPS
        listed, times = {_TOO_MANY_JUMPS: can_follow}, jnp.where(can_follow, times, 0)
    if source.is_limit:
        name = type(system.optimiser).__name__
        enforce({f"{name} singles out steps, so it has no limit.": is_smooth(system.optimiser)})
        solved = solve_ode(system, (y, met), jnp.zeros(()), times, breaks, record, method)
        path, y, met = Path(solved.records, times, None, 0 * times), solved.y, solved.met
        return path, y, {**met, **listed}

    # These are zeros, but carry the gradient in the save times past the rounding to whole steps.
    delays = times - jax.lax.stop_gradient(times)
    steps = jax.lax.stop_gradient(steps_at(times, source.d, source.batch_size))
    jumps = None if breaks is None else jumps_among(breaks, system, y)
    saves = Saves(
        steps, record, delays if method.times_move else None, jumps if method.breaks_move else None
    )
    t, step = source.time_of(steps) + delays, steps + delays / source.step_length
    if system.is_interpolating:
        records, y, met = _in_turns(system, (y, met), first, t, saves, breaks, jumps, method)
        return Path(records, t, step, jnp.ones_like(t)), y, {**met, **listed}

    if start is not None:
        solved = solve_ode(system, (y, met), source.time_of(first), t, breaks, record, method)
        return Path(solved.records, t, step, 0 * t + system.lead), solved.y, solved.met

    handover, is_early = source.time_of(jnp.asarray(PLAIN_STEPS, float)), steps < PLAIN_STEPS
    later = jnp.where(is_early | (times < handover), handover, times)
    early, y, met = exact_steps(system, (y, met), jnp.zeros(()), PLAIN_STEPS, saves)
    solved = solve_ode(system, (y, met), handover, later, breaks, record, method)
    path = Path(
        jnp.where(is_early[:, None], early, solved.records),
        jnp.where(is_early, t, later),
        jnp.where(is_early, step, later / source.step_length),
        jnp.where(is_early, 1.0, system.lead),
    )
    return path, solved.y, {**solved.met, **listed}


class _Turn(NamedTuple):
    step: Scalar
    y: State
    met: Requirements
    records: Array
    goes_on: Bool[Array, ""]


def _in_turns(
    system: System,
    start: tuple[State, Requirements],
    first_step: Scalar,
    times: Array,
    saves: Saves,
    breaks: Array | None,
    jumps: Array | None,
    method: Method,
) -> tuple[Array, State, Requirements]:
    """Take a stretch of exact steps, then follow the ODE for as long as it can, and repeat.

    The ODE is accurate only for changes that take many steps. So its solver hands back whenever
    it would need a short step, as it does while the risk rings, and just before each jump.
    """
    source, steps = system.source, saves.steps
    # The solver stops at each of the `breaks`. Those that are `jumps` are crossed by exact steps.
    before_jumps, has_ode = jnp.full(1, jnp.inf), is_smooth(system.optimiser)
    if breaks is not None and jumps is not None:
        has_ode &= ~jnp.any(jnp.isnan(breaks))  # The ODE could skip jumps that are not listed.
        # In float32, a break can be so late that neighbouring steps round to the same time.
        is_resolved = 16 * epsilon() * breaks < source.step_length
        whole = steps_at(jax.lax.stop_gradient(breaks), source.d, source.batch_size)
        first_after = whole + (source.time_of(whole) < breaks * (1 - 4 * epsilon()))
        before_jumps = jnp.where(is_resolved & (jumps > 0), first_after - 1, jnp.inf)
        breaks = jnp.where(is_resolved, source.time_of(first_after), breaks)

    def turn(now: _Turn) -> _Turn:
        records, y, met = exact_steps(system, (now.y, now.met), now.step, _STRETCH, saves)
        is_inside = (steps >= now.step) & (steps - now.step < _STRETCH)
        records = jnp.where(is_inside[:, None], records, now.records)

        first = now.step + _STRETCH
        last = jnp.minimum(
            steps[-1], jnp.min(jnp.where(before_jumps < first, jnp.inf, before_jumps))
        )
        last = jnp.where(has_ode, jnp.maximum(first, last), first)
        t0, t1 = source.time_of(first), source.time_of(last)
        wanted = jnp.where(steps < first, t0, jnp.where(steps > last, t1, times))
        solved = solve_ode(system, (y, met), t0, wanted, breaks, saves.record, method)
        reached = jnp.where(solved.is_complete, last, jnp.round(solved.t / source.step_length))
        reached = jax.lax.stop_gradient(reached)
        # If the ODE did not move, the next stretch begins with any save at its first step.
        is_passed = (reached > first) & (steps >= first) & (steps <= reached)
        records = jnp.where(is_passed[:, None], solved.records, records)

        is_done = (steps[-1] < first) | is_passed[-1]
        is_sound = all_met(solved.met) & ~system.has_blown_up(solved.y.summary)
        is_sound &= jnp.all(jnp.isfinite(solved.y.summary)) & ~solved.has_failed
        return _Turn(reached, solved.y, solved.met, records, is_sound & ~is_done)

    blank = jnp.full((len(steps), saves.record(start[0]).size), jnp.inf)
    met = {name: jnp.asarray(held) for name, held in start[1].items()}
    kind = "checkpointed"
    if is_forward_only() or isinstance(method.adjoint, diffrax.ForwardMode):
        kind = "lax"
    elif isinstance(method.adjoint, diffrax.DirectAdjoint):
        kind = "bounded"
    end = while_loop(
        lambda now: now.goes_on,
        turn,
        _Turn(first_step, start[0], met, blank, jnp.asarray(True)),
        max_steps=_MOST_STRETCHES,
        kind=kind,
        checkpoints=32 if kind == "checkpointed" else None,
    )
    return end.records, end.y, end.met
