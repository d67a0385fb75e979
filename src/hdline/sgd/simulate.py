"""The entry point of the SGD engine."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from hdline.checks import MAX_SAVED_VALUES, as_argument, check_count, enforce
from hdline.kernels import is_outermost
from hdline.problems.modes import Statistics
from hdline.problems.source import AnyProblem, check_inputs
from hdline.results import Curve, steps_at
from hdline.rules import AbstractRule
from hdline.sgd.draws import as_threefry
from hdline.sgd.drivers import Plan, drive_from_host, drive_in_trace
from hdline.sgd.job import Job
from hdline.sgd.run import Saves

PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
MAX_BATCH_SIZE = 10**7
_MAX_BLOCKS = 2**31 - 256


def simulate(
    problem: AnyProblem,
    rule: AbstractRule,
    times: Any,
    *,
    key: PRNGKeyArray,
    runs: int = 1,
    batch_size: int = 1,
    statistics: Statistics | None = None,
    progress: bool = False,
) -> Curve:
    """Run real SGD: on fresh Gaussian samples, or on a `DataProblem`'s rows.

    Args:
        problem: What to train on. It must have a dimension; `.limit()` makes no difference.
        rule: The step-size rule.
        times: Sorted save times t, in samples per dimension. Time t is ⌊t·d/B⌋ steps.
        key: A JAX random key. Run k depends on it alone, not on `times` or `runs`.
        runs: How many independent runs to make.
        batch_size: B, the samples per step.
        statistics: Functions p(λ) by name. The curve then holds (1/d) Σ p(λ_i) V_i for each.
        progress: Whether to show a progress bar. There is none under `jit` or `vmap`.

    Returns:
        A `Curve` whose curves have shape (runs, times), with a status for each run.
    """
    valid = check_inputs(problem, rule, times, batch_size)
    runs = check_count("runs", runs, MAX_SAVED_VALUES // len(times))
    plan, steps, fits = plan_for(problem, rule, times, key, batch_size, statistics)
    if is_outermost():
        options = {"desc": "simulating", "leave": False, "bar_format": PROGRESS_FORMAT}
        with tqdm(total=1 + 1e-9, disable=not progress, **options) as bar:
            readings, status = drive_from_host(plan, runs, bar.update, threading.Event())
    else:
        readings, status = drive_in_trace(plan, runs, jnp.asarray(valid & fits))
    curve = Curve.of(plan.job.source, as_argument(times), as_argument(steps), readings, status)
    return jax.device_put(curve)


def plan_for(
    problem: AnyProblem,
    rule: AbstractRule,
    times: Any,
    key: PRNGKeyArray,
    batch_size: int,
    statistics: Statistics | None = None,
) -> tuple[Plan, Any, Any]:
    """The plan, the steps at which it saves, and whether a traced last step is within the limit."""
    job = Job.of(problem, rule, check_count("batch_size", batch_size, MAX_BATCH_SIZE), statistics)
    steps, limit = steps_at(times, problem.d, batch_size), float(_MAX_BLOCKS * job.block_length)
    enforce({f"The last time must be at most {limit:.1e} steps away.": steps[-1] < limit})
    saves = Saves(*(part.astype(np.int32) for part in divmod(steps, job.block_length)))
    return Plan(job, rule, as_threefry(key), saves), steps, steps[-1] < limit
