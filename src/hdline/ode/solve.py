"""One prediction, from checked inputs to a curve."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.dynamics.linear import linearity
from hdline.dynamics.stability import must_diverge
from hdline.ode import trust
from hdline.ode.follow import Path, follow
from hdline.ode.integrate import Method
from hdline.ode.layout import Probe
from hdline.ode.records import Record, Recorder
from hdline.ode.system import System
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems import continuous
from hdline.problems.sources import AbstractSource
from hdline.results import Curve, Readings, Status, first_status, steps_at
from hdline.support.checks import MAX_SAVED_VALUES, Requirements, all_met, check_count, enforce
from hdline.support.kernels import program
from hdline.support.numerics import Scalar


class Extras(NamedTuple):
    """What to report beside the curves. `profiles` holds each statistic's p(λ) at the modes."""

    profiles: dict[str, Array]
    with_modes: bool = False
    probe: Probe | None = None


class Prediction(NamedTuple):
    curve: Curve
    requirements: Requirements
    """Those of the loss and the optimiser, which may have failed."""
    is_safe: Bool[Array, ""]
    """On a table, whether the step size kept its distance from the rows' own threshold."""


@program
def solve(
    source: AbstractSource,
    rule: AnyRule,
    times: Array,
    method: Method,
    extras: Extras,
    valid: Array | bool = True,
) -> Prediction:
    source, optimiser = source.rescaled(), as_optimiser(rule)
    if source.is_limit:
        optimiser = optimiser.limit(has_steps=source.d is not None)
    enforce(linear := linearity(optimiser))
    system = System(source, optimiser, extras.with_modes or bool(extras.profiles), extras.probe)
    recorder = Recorder(system, *extras)
    check_count(
        "times × the values kept at each", times.size * recorder.initial.size, 4 * MAX_SAVED_VALUES
    )
    met = system.requirements(jnp.zeros(()), recorder.summary(recorder.initial))
    posed = {**source.requirements, **linear}
    if source.d is None:
        posed |= continuous.resolves(source.modes, times[-1])
    valid = valid & all_met(posed) & all_met(met)
    path, y, met = follow(system, recorder.record, jnp.where(valid, times, 0), method, met)
    valid &= all_met(met)

    blew_up = system.has_blown_up(y.summary)
    lost = jax.vmap(lambda record: system.has_blown_up(recorder.summary(record)))(path.records)
    lost = jnp.cumsum(lost | ~jnp.all(jnp.isfinite(path.records), axis=1)) > 0
    # Reading a lost record, even to discard it, would put NaN in the gradient.
    path = path._replace(records=jnp.where(lost[:, None], recorder.initial, path.records))
    if system.layout.has_peak:
        path = path._replace(records=recorder.with_rising_peak(path.records, path.t))
    readings, doubtful = _read(system, recorder, path)
    steps = None if source.d is None else steps_at(times, source.d, source.batch_size)
    if y.highest_step_size is None:
        diverged, is_safe = blew_up | must_diverge(source, optimiser), jnp.asarray(True)
        # A running maximum of the mean square can run away where no real run does.
        misleading = blew_up & system.layout.has_peak & (not source.is_limit)
    else:
        assert steps is not None
        doubtful, diverged, is_safe = trust.on_rows(
            system, y.highest_step_size, readings.step_size, steps[-1], doubtful
        )
        misleading = blew_up & ~diverged
        # The model's own threshold can be far above the true one, so its curve may converge.
        lost, blew_up = lost | (diverged & (path.t > 0)), blew_up | diverged
    status = first_status(
        (~valid, Status.invalid),
        (misleading, Status.untrusted),
        (diverged, Status.diverged),
        (lost[-1], Status.solver_failed),
        (doubtful, Status.untrusted),
    )
    readings = readings.masked(lost & blew_up, ~valid | (lost & ~blew_up))
    return Prediction(Curve.of(source, times, steps, readings, status), {**posed, **met}, is_safe)


def _read(system: System, recorder: Recorder, path: Path) -> tuple[Readings, Bool[Array, ""]]:
    """The readings, and whether any of them is to be doubted."""

    def read(
        record: Record, t: Scalar, step: Scalar | None, lead: Scalar
    ) -> tuple[Readings, trust.Symptoms]:
        readings, obs = recorder.read(record, t, step, lead)
        return readings, trust.Symptoms.of(system, recorder.summary(record), obs)

    if trust.is_exact(system):
        return jax.vmap(read)(*path)[0], jnp.asarray(False)
    # The start is read with the saves, so that the loss is compiled once.
    start = Path(recorder.initial, *jnp.zeros(3))
    both = jax.vmap(read)(*jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start, path))
    readings, now = jax.tree.map(lambda values: values[1:], both)
    doubtful = trust.is_doubtful(system, jax.tree.map(lambda values: values[0], both[1]), now)
    return readings, jnp.any(doubtful & (path.t > 0))
