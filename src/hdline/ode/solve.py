"""One prediction, from checked inputs to a curve."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hdline.dynamics.inputs import check_inputs, compressed_source
from hdline.dynamics.linear import linearity
from hdline.dynamics.stability import must_diverge
from hdline.losses import LeastSquares
from hdline.ode import doubt, heavy_rows
from hdline.ode.follow import Path, follow
from hdline.ode.integrate import Method, default_rtol
from hdline.ode.layout import Probe
from hdline.ode.records import Recorder
from hdline.ode.system import System
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems import AnyProblem, continuous
from hdline.problems.sources import AbstractSource
from hdline.results import Curve, Status, first_status, steps_at
from hdline.support.checks import (
    MAX_SAVED_VALUES,
    Requirements,
    all_met,
    as_argument,
    check_count,
    enforce,
)
from hdline.support.internals import is_outermost
from hdline.support.kernels import program
from hdline.support.numerics import is_traced, without_gradients

_NO_LIMIT = (
    "This step size depends on the batch in hand, which has a limit only for least squares, and "
    "not under a running maximum. Predict at a finite d."
)


class Extras(NamedTuple):
    """What to report beside the curves. `profiles` holds each statistic's p(λ) at the modes."""

    profiles: dict[str, Array]
    with_modes: bool = False
    probe: Probe | None = None
    with_doubt: bool = True


class Prediction(NamedTuple):
    curve: Curve
    requirements: Requirements
    """Those of the loss and the optimiser, which may have failed."""
    is_safe: Bool[Array, ""]
    """On a table, whether the step size kept its distance from the rows' own threshold."""
    causes: Float[Array, "intervals 3"] | None
    """Of doubt, where there can be any."""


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
    if source.is_limit:
        enforce({_NO_LIMIT: _has_limit(system)})
    recorder = Recorder(system, extras.profiles, extras.with_modes, extras.probe)
    check_count(
        "times × the values kept at each", times.size * recorder.initial.size, 4 * MAX_SAVED_VALUES
    )
    met = system.requirements(jnp.zeros(()), recorder.summary(recorder.initial))
    posed = {**source.requirements, **linear}
    if source.d is None:
        posed |= continuous.resolves(source.modes, times[-1])
    valid = valid & all_met(posed) & all_met(met)
    wanted, places = jnp.where(valid, times, 0), None
    if extras.with_doubt and not doubt.is_exact(system):
        probes = doubt.probe_times(source, jax.lax.stop_gradient(wanted[-1]))
        wanted, places = _merged(probes, wanted)
    path, y, met = follow(system, recorder.record, wanted, method, met)
    valid &= all_met(met)
    path, lost = without_lost(system, recorder, path)

    causes, doubtful = None, jnp.asarray(False)
    if places is not None:
        causes = causes_along(system, recorder, jax.tree.map(lambda x: x[places[0]], path))
        doubtful = jnp.any(doubt.doubt_of(causes) > 1)
        path, lost = jax.tree.map(lambda x: x[places[1]], (path, lost))
    readings = jax.vmap(recorder.read)(path.records, path.t, path.step, path.lead)
    blew_up = system.has_blown_up(y.summary)
    steps = None if source.d is None else steps_at(times, source.d, source.batch_size)
    if y.highest_step_size is None:
        diverged, is_safe = blew_up | must_diverge(source, optimiser), jnp.asarray(True)
        # Where the step adapts, the mean square can run away though no real run does.
        misleading = blew_up & (system.is_adaptive and not source.is_limit)
    else:
        assert steps is not None
        is_near, diverged, is_safe = heavy_rows.judge(system, y.highest_step_size, steps[-1])
        doubtful, misleading = doubtful | is_near, blew_up & ~diverged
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
    unchecked = {"real_steps": jnp.zeros(()), "standard_error": jnp.zeros_like(readings.risk)}
    curve = Curve.of(source, times, steps, readings, status, **unchecked)
    return Prediction(curve, {**posed, **met}, is_safe, causes)


def without_lost(
    system: System, recorder: Recorder, path: Path
) -> tuple[Path, Bool[Array, " times"]]:
    """The path, made safe to read, and which of its saves were lost to a blow-up or a failure."""
    lost = jax.vmap(lambda record: system.has_blown_up(recorder.summary(record)))(path.records)
    lost = jnp.cumsum(lost | ~jnp.all(jnp.isfinite(path.records), axis=1)) > 0
    # Reading a lost record, even to discard it, would put NaN in the gradient.
    path = path._replace(records=jnp.where(lost[:, None], recorder.initial, path.records))
    if system.layout.has_peak:
        path = path._replace(records=recorder.with_rising_peak(path.records, path.t))
    return path, lost


def causes_along(system: System, recorder: Recorder, path: Path) -> Float[Array, "intervals 3"]:
    summaries = jax.vmap(recorder.summary)(path.records)
    return doubt.causes(*without_gradients((system, summaries, path.step)))


def _merged(first: Array, second: Array) -> tuple[Array, list[Array]]:
    """Two sorted arrays as one, and where each one's entries went. Ties put `first` first."""
    places = [
        jnp.arange(len(own)) + jnp.sum(is_before(other, own[:, None]), axis=1)
        for own, other, is_before in ((first, second, jnp.less), (second, first, jnp.less_equal))
    ]
    merged = jnp.zeros(len(first) + len(second)).at[jnp.concatenate(places)]
    return merged.set(jnp.concatenate([first, second])), places


def _has_limit(system: System) -> bool:
    is_squares = isinstance(system.source.loss, LeastSquares)
    return (is_squares or not system.sway.is_direct) and not system.sway.is_watched


def solved_curve(
    source: AbstractSource, rule: AnyRule, times: Any, valid: Any, method: Method, extras: Extras
) -> Curve:
    """`solve`, raising for any requirement that is known to have failed."""
    valid = valid if is_traced(valid) else np.asarray(valid)
    if not is_outermost():
        method = method._replace(times_move=is_traced(times), breaks_move=True)
    prediction = solve(source, rule, as_argument(times), method, extras, valid)
    enforce(prediction.requirements)
    return prediction.curve


def observe(
    problem: AnyProblem, rule: AnyRule, times: Any, batch_size: Any, probe: Probe
) -> dict[str, Any]:
    """Any observables along the model's curve."""
    valid = check_inputs(problem, rule, times, batch_size)
    source = compressed_source(problem, rule, batch_size)
    method = Method(as_argument(default_rtol(problem, rule)))
    extras = Extras({}, probe=probe, with_doubt=False)
    return solved_curve(source, rule, times, valid, method, extras).statistics
