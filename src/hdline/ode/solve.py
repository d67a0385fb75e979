"""One prediction, from checked inputs to a curve."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.checks import MAX_SAVED_VALUES, Requirements, all_met, check_count
from hdline.kernels import program
from hdline.numerics import Scalar
from hdline.ode import trust
from hdline.ode.integrate import Method, solve_ode
from hdline.ode.records import Record, Recorder
from hdline.ode.state import State
from hdline.ode.steps import DISCRETE_STEPS, take_steps
from hdline.ode.system import Probe, System
from hdline.problems import continuous
from hdline.problems.model import Model
from hdline.problems.source import Source
from hdline.results import Curve, Readings, Status, first_status, steps_at
from hdline.rules import AbstractRule


class _Saves(NamedTuple):
    records: Array
    t: Array
    step: Array | None
    lead: Array
    """How many steps ahead the rule reads its accumulators."""


@program
def solve(
    source: Source,
    rule: AbstractRule,
    times: Array,
    method: Method,
    profiles: dict[str, Array],
    with_modes: bool,
    valid: Any,
    probe: Probe | None = None,
) -> tuple[Curve, Requirements]:
    """The curve, and the requirements of the loss and the rule, which may have failed.

    `profiles` holds each statistic's p(λ) at the source's modes.
    """
    model = Model(source)
    setting, system = model.setting, System(model, rule, with_modes or bool(profiles), probe)
    recorder = Recorder(system, profiles, with_modes, probe)
    check_count(
        "times × the values kept at each", times.size * recorder.initial.size, 4 * MAX_SAVED_VALUES
    )
    met = system.requirements(jnp.zeros(()), recorder.summary(recorder.initial))
    posed = {**model.requirements}
    if setting.d is None:
        posed |= continuous.resolves(model.modes, times[-1])
    valid = valid & all_met(posed) & all_met(met)
    saves, y, met = _integrate(system, recorder, jnp.where(valid, times, 0), method, met)
    valid &= all_met(met)

    blew_up = system.has_blown_up(y.summary)
    lost = jax.vmap(lambda record: system.has_blown_up(recorder.summary(record)))(saves.records)
    lost = jnp.cumsum(lost | ~jnp.all(jnp.isfinite(saves.records), axis=1)) > 0
    # Reading a lost record, even to discard it, would put NaN in the gradient.
    saves = saves._replace(records=jnp.where(lost[:, None], recorder.initial, saves.records))
    if system.has_peak:
        saves = saves._replace(records=recorder.with_rising_peak(saves.records, saves.t))
    readings, doubtful = _read(system, recorder, saves)
    diverged = blew_up | model.must_diverge(rule)
    # A running maximum of the mean square can run away where no real run does.
    misleading = blew_up & system.has_peak & (not setting.is_limit)
    if setting.from_rows:
        doubtful, diverged = trust.on_rows(system, y, readings.step_size, doubtful)
        misleading = blew_up & ~diverged
        # The model's own threshold can be far above the true one, so its curve may converge.
        lost, blew_up = lost | (diverged & (saves.t > 0)), blew_up | diverged
    status = first_status(
        (~valid, Status.invalid),
        (misleading, Status.untrusted),
        (diverged, Status.diverged),
        (lost[-1], Status.solver_failed),
        (doubtful, Status.untrusted),
    )
    readings = readings.masked(lost & blew_up, ~valid | (lost & ~blew_up))
    steps = None if setting.d is None else steps_at(times, setting.d, setting.batch_size)
    return Curve.of(source, times, steps, readings, status), {**posed, **met}


def _integrate(
    system: System, recorder: Recorder, times: Array, method: Method, met: Requirements
) -> tuple[_Saves, State, Requirements]:
    setting, y, record = system.model.setting, system.initial_state(), recorder.record
    if setting.is_limit:
        breaks = system.rule.breaks(times[-1], setting)
        records, y, later_met = solve_ode(system, y, jnp.zeros(()), times, breaks, record, method)
        return _Saves(records, times, None, jnp.zeros_like(times)), y, _both(met, later_met)

    steps = steps_at(times, setting.d, setting.batch_size)
    handover = setting.time_of(jnp.asarray(DISCRETE_STEPS, float))
    is_early = steps < DISCRETE_STEPS
    later = jnp.where(is_early | (times < handover), handover, times)
    breaks = system.rule.breaks(later[-1], setting)
    delays = times - jax.lax.stop_gradient(times)
    moving = delays if method.times_move else None, breaks if method.breaks_move else None
    early, y, met = take_steps(system, (y, met), steps, record, *moving)
    records, y, later_met = solve_ode(system, y, handover, later, breaks, record, method)
    saves = _Saves(
        jnp.where(is_early[:, None], early, records),
        jnp.where(is_early, setting.time_of(steps) + delays, later),
        jnp.where(is_early, steps + delays / setting.step_length, later / setting.step_length),
        jnp.where(is_early, 1.0, 0.5),
    )
    return saves, y, _both(met, later_met)


def _both(earlier: Requirements, later: Requirements) -> Requirements:
    return {name: held & earlier.get(name, True) for name, held in later.items()}


def _read(system: System, recorder: Recorder, saves: _Saves) -> tuple[Readings, Bool[Array, ""]]:
    """The readings, and whether any of them is to be doubted."""

    def read(record: Record, t: Scalar, step: Scalar | None, lead: Scalar) -> tuple[Readings, Any]:
        obs = recorder.observe(record, t, step)
        symptoms = trust.Symptoms.of(system, recorder.summary(record), obs)
        return recorder.read(record, obs, lead), symptoms

    if trust.is_exact(system):
        return jax.vmap(read)(*saves)[0], jnp.asarray(False)
    # The start is read with the saves, so that the loss is compiled once.
    start = _Saves(recorder.initial, *jnp.zeros(3))
    both = jax.vmap(read)(*jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start, saves))
    readings, now = jax.tree.map(lambda values: values[1:], both)
    doubtful = trust.is_doubtful(system, jax.tree.map(lambda values: values[0], both[1]), now)
    return readings, jnp.any(doubtful & (saves.t > 0))
