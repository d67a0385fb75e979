"""The entry point of the SGD engine."""

import threading
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from hdline.dynamics.inputs import check_inputs, shared_fields, table_threshold, times_from
from hdline.dynamics.linear import anchor_of, linearity
from hdline.optimisers import AbstractOptimiser, AnyRule, as_optimiser
from hdline.problems import AnyProblem, DataProblem, Problem
from hdline.problems.data.source import TableSource
from hdline.problems.modes import Statistics, evaluate
from hdline.problems.sources import GaussianSource
from hdline.results import Curve, steps_at
from hdline.sgd.coordinates import coordinates_of
from hdline.sgd.draws import as_threefry
from hdline.sgd.drivers import Plan, drive_from_host, drive_in_trace, first_setting
from hdline.sgd.gaussian import GaussianSampler
from hdline.sgd.rows import RowSampler, rows_of
from hdline.sgd.run import Stops
from hdline.support.checks import MAX_SAVED_VALUES, as_argument, check_count, enforce
from hdline.support.internals import is_outermost
from hdline.support.numerics import is_double, is_traced

PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
MAX_BATCH_SIZE = 10**7
_MAX_BATCH_ENTRIES = 2 * 10**8
_MAX_BLOCKS = 2**31 - 256


def simulate(
    problem: AnyProblem,
    rule: AnyRule,
    times: Any = None,
    *,
    steps: Any = None,
    key: PRNGKeyArray,
    runs: int = 1,
    batch_size: int = 1,
    statistics: Statistics | None = None,
    progress: bool = False,
) -> Curve:
    """Train for real: on fresh Gaussian samples, or on a `DataProblem`'s rows.

    Args:
        problem: What to train on. It must have a dimension; `.limit()` makes no difference.
        rule: An optimiser, or a step-size rule for plain SGD.
        times: Sorted save times t, in samples per dimension. Time t is ⌊t·d/B⌋ steps.
        steps: Sorted counts of steps at which to save, in place of `times`.
        key: A JAX random key. Run k depends on it alone, not on `times` or `runs`.
        runs: How many independent runs to make.
        batch_size: B, the samples per step.
        statistics: Functions p(λ) by name. The curve then holds (1/d) Σ p(λ_i) V_i for each.
        progress: Whether to show a progress bar. There is none under `jit` or `vmap`.

    Returns:
        A `Curve` whose curves have shape (runs, times), with a status for each run.
    """
    times = times_from(problem, times, steps, batch_size)
    valid = check_inputs(problem, rule, times, batch_size)
    runs = check_count("runs", runs, MAX_SAVED_VALUES // len(times))
    plan, steps, fits = plan_for(problem, rule, times, key, batch_size, statistics)
    if is_outermost():
        options = {"desc": "simulating", "leave": False, "bar_format": PROGRESS_FORMAT}
        with tqdm(total=1 + 1e-9, disable=not progress, **options) as bar:
            readings, status = drive_from_host(plan, runs, bar.update, threading.Event())
    else:
        readings, status = drive_in_trace(plan, runs, jnp.asarray(valid & fits))
    curve = Curve.of(plan.sampler.source, as_argument(times), as_argument(steps), readings, status)
    return jax.device_put(curve)


def plan_for(
    problem: AnyProblem,
    rule: AnyRule,
    times: Any,
    key: PRNGKeyArray,
    batch_size: int,
    statistics: Statistics | None = None,
    settings: int | None = None,
) -> tuple[Plan, Any, Any]:
    """The plan, the steps at which it saves, and whether traced inputs are within its limits."""
    if problem.d is None:
        raise ValueError("A continuous spectrum cannot be simulated: give the problem a finite d.")
    batch_size = check_count("batch_size", batch_size, MAX_BATCH_SIZE)
    first = first_setting(rule, settings)
    is_linear = _is_linear(first)
    is_allowed = _check_coordinates(problem, first, is_linear)
    if isinstance(problem, DataProblem):
        sampler = row_sampler(problem, as_optimiser(rule), batch_size)
    else:
        sampler = _gaussian_sampler(problem, first, batch_size, is_linear)
    steps, limit = steps_at(times, problem.d, batch_size), float(_MAX_BLOCKS * sampler.block_length)
    enforce({f"The last time must be at most {limit:.1e} steps away.": steps[-1] < limit})
    stops = Stops(*(part.astype(np.int32) for part in divmod(steps, sampler.block_length)))
    profiles = evaluate(statistics, sampler.source.modes.eigenvalues)
    plan = Plan(sampler, profiles, rule, as_threefry(key), stops, settings)
    return plan, steps, (steps[-1] < limit) & is_allowed


def _check_start(problem: DataProblem, rule: AnyRule) -> None:
    """Results are read along the rows' span, so nothing may move outside it."""
    starts_outside = problem.basis.null_teacher > 1e-8 * np.linalg.norm(problem.start)
    if starts_outside and as_optimiser(rule).decays_weights:
        raise ValueError(
            "With weight decay, a table's start must be a combination of its rows, as zero is."
        )


def row_sampler(problem: DataProblem, optimiser: AbstractOptimiser, batch_size: int) -> RowSampler:
    _check_start(problem, optimiser)
    check_count("batch_size × features", batch_size * problem.d, _MAX_BATCH_ENTRIES)
    modes = problem.keep(("modes", is_double()), lambda: problem.basis.modes().on_device())
    # Only a constant rate is judged by the threshold, which takes passes over the rows.
    is_judged = optimiser.has_constant_rate
    threshold = table_threshold(problem, optimiser, batch_size) if is_judged else np.inf
    source = TableSource(
        **shared_fields(problem, modes, batch_size), threshold=as_argument(threshold)
    )
    return RowSampler(source, batch_size, rows_of(problem))


def _gaussian_sampler(
    problem: Problem, rule: AnyRule, batch_size: int, is_linear: Array | bool
) -> GaussianSampler:
    vectors = 1
    if isinstance(rule, AbstractOptimiser):
        is_reducible = not is_traced(is_linear) and np.asarray(is_linear)
        vectors = len(anchor_of(rule)) if is_reducible else None
    modes, hidden = coordinates_of(problem, vectors)
    source = GaussianSource(**shared_fields(problem, modes, batch_size))
    return GaussianSampler(source, batch_size, hidden, modes)


def _check_coordinates(problem: AnyProblem, rule: AnyRule, is_linear: Array | bool) -> Array | bool:
    """Whether the problem keeps every coordinate that this optimiser needs."""
    if isinstance(problem, DataProblem):
        needs_linear = len(problem.basis.eigenvalues) < problem.d
        reason = (
            "it can move the weights outside the span of the rows, where results are not read. "
            "Use features that are linearly independent."
        )
    else:
        needs_linear = problem.is_rotated
        reason = (
            "it depends on the model's coordinates, and this problem keeps only K's eigenvalues. "
            "Use a DataProblem, or a diagonal K."
        )
    is_allowed = is_linear if needs_linear else True
    enforce({f"{type(rule).__name__} is not linear, so {reason}": is_allowed})
    return is_allowed


def _is_linear(rule: AnyRule) -> Array | bool:
    if not isinstance(rule, AbstractOptimiser) or rule.is_known_linear:
        return True
    with jax.ensure_compile_time_eval():
        (is_linear,) = _linearity(rule).values()
    return is_linear


_linearity = eqx.filter_jit(linearity)
