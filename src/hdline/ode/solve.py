"""One prediction, from checked inputs to a curve."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from hdline.checks import Requirements, all_met
from hdline.numerics import Scalar
from hdline.observables import Kind, Observables, iterate_moments, statistics_of
from hdline.ode.integrate import DISCRETE_STEPS, Method, solve_ode, take_steps
from hdline.ode.system import Probe, State, Summary, System
from hdline.problems.model import Model, Source
from hdline.results import Curve, Readings, Status, first_status, steps_at
from hdline.rules import AbstractRule


@eqx.filter_jit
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
    setting, teacher = model.setting, model.modes.teacher
    system = System(model, rule, with_modes or bool(profiles), probe)
    y = system.initial_state()

    def snapshot(y: State, summary: Summary) -> tuple[Summary, dict, dict, Array | None]:
        rows = system.unpack(y)
        ee = rows["square"]
        es = rows["mean"] * teacher if "mean" in rows else 0 * ee
        moments = ee, es, teacher**2
        statistics = statistics_of(setting, profiles, moments)
        # A snapshot is flattened to real numbers.
        parts = {name: (value.real, value.imag) for name, value in statistics.items()}
        modes = iterate_moments(setting, *moments) / model.modes.weights[:, None, None]
        return summary, {"ee": ee.sum(), "es": es.sum()}, parts, modes if with_modes else None

    initial, unravel = ravel_pytree(snapshot(y, system.summarise(y)))

    def record(y: State, summary: Summary) -> Array:
        return ravel_pytree(snapshot(y, summary))[0]

    def read(flat: Array, t: Scalar, step: Scalar | None, lead: Scalar) -> Readings:
        summary, lengths, parts, modes = unravel(flat)
        known = system.sums(summary)

        def sums(kind: Kind, power: int) -> Scalar:
            return lengths[kind] if power == 0 and kind in lengths else known(kind, power)

        obs = Observables(setting, sums, t, step)
        statistics = {
            name: jax.lax.complex(*pair) if jnp.iscomplexobj(profiles[name]) else pair[0]
            for name, pair in parts.items()
        }
        statistics |= {} if probe is None else probe(obs)
        return Readings.of(obs, system.decide(summary, obs, lead).step_size, statistics, modes)

    met = system.requirements(jnp.zeros(()), system.summarise(y))
    go = valid & all_met(model.requirements) & all_met(met)
    reached = jnp.where(go, times, 0)
    steps = None if setting.d is None else steps_at(times, setting.d, setting.batch_size)
    if setting.is_limit:
        records, y, met_later = solve_ode(system, y, jnp.zeros(()), reached, record, method)
        read_at = (reached, None, jnp.zeros_like(times))
    else:
        assert steps is not None
        taken = jnp.where(go, steps, 0)
        early, y, met = take_steps(system, y, taken, record, met)
        handover = setting.time_of(jnp.asarray(DISCRETE_STEPS, float))
        is_early = taken < DISCRETE_STEPS
        later = jnp.where(is_early | (reached < handover), handover, reached)
        records, y, met_later = solve_ode(system, y, handover, later, record, method)
        records = jnp.where(is_early[:, None], early, records)
        read_at = (
            jnp.where(is_early, setting.time_of(taken), later),
            jnp.where(is_early, taken, later / setting.step_length),
            jnp.where(is_early, 1.0, 0.5),
        )

    summaries = jax.vmap(lambda flat: unravel(flat)[0])(records)
    lost = ~jnp.all(jnp.isfinite(records), axis=1) | jax.vmap(system.has_blown_up)(summaries)
    lost = jnp.cumsum(lost) > 0
    # Reading a lost record, even to discard it, would put NaN in the gradient.
    readings = jax.vmap(read)(jnp.where(lost[:, None], initial, records), *read_at)
    blew_up = system.has_blown_up(system.summarise(y))
    met = {name: met[name] & met_later[name] for name in met}
    valid = go & all_met(met)
    status = first_status(
        (~valid, Status.invalid),
        (blew_up | model.must_diverge(rule), Status.diverged),
        (lost[-1], Status.solver_failed),
    )
    readings = readings.masked(lost & blew_up, ~valid | (lost & ~blew_up))
    return Curve.of(setting, times, steps, readings, status), {**model.requirements, **met}
