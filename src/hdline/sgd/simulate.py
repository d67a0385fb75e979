"""The entry point of the SGD engine."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from hdline.checks import Requirements, all_met, as_argument, as_floats, check_count, enforce
from hdline.numerics import is_double, is_traced
from hdline.problems import DataProblem
from hdline.problems.model import Model
from hdline.problems.modes import Statistics, evaluate
from hdline.problems.source import AnyProblem, Source, check_inputs
from hdline.results import Curve, steps_at
from hdline.rules import AbstractRule, Constant
from hdline.rules.base import sums_read_by
from hdline.sgd.coordinates import coordinates_of
from hdline.sgd.draws import as_threefry
from hdline.sgd.drivers import drive_from_host, drive_in_trace
from hdline.sgd.gaussian import GaussianTrainer
from hdline.sgd.rows import RowTrainer, rows_of
from hdline.sgd.run import Saves
from hdline.sgd.trainer import AbstractTrainer

MAX_BATCH_SIZE = 10**7
MAX_SAVED_VALUES = 10**8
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
    if problem.d is None:
        raise ValueError("A continuous spectrum cannot be simulated: give the problem a finite d.")
    runs = check_count("runs", runs, MAX_SAVED_VALUES // len(times))
    batch_size = check_count("batch_size", batch_size, MAX_BATCH_SIZE)
    key = as_threefry(key)
    trainer, requirements = trainer_for(problem, rule, batch_size, statistics)
    enforce(requirements)

    steps = steps_at(times, problem.d, batch_size)
    limit = float(_MAX_BLOCKS * trainer.block_length)
    enforce({f"The last time must be at most {limit:.1e} steps away.": steps[-1] < limit})
    saves = Saves(*(part.astype(np.int32) for part in divmod(steps, trainer.block_length)))
    if is_traced(trainer, requirements, key, saves):
        valid = valid & all_met(requirements) & (steps[-1] < limit)
        readings, status = drive_in_trace(trainer, key, runs, saves, jnp.asarray(valid))
    else:
        readings, status = jax.device_put(drive_from_host(trainer, key, runs, saves, progress))
    return Curve.of(trainer.model.setting, as_floats(times), as_floats(steps), readings, status)


def trainer_for(
    problem: AnyProblem, rule: AbstractRule, batch_size: int, statistics: Statistics | None = None
) -> tuple[AbstractTrainer, Requirements]:
    if isinstance(problem, DataProblem):
        modes = problem.keep(("modes", is_double()), lambda: problem.basis.modes().on_device())
        # Only a constant rate is judged by the threshold, which takes passes over the rows.
        threshold = problem.threshold(batch_size) if isinstance(rule, Constant) else np.inf
        source = Source.of(problem, modes, batch_size, is_limit=False, threshold=as_argument(threshold))
    else:
        modes, hidden = coordinates_of(problem)
        source = Source.of(problem, modes, batch_size, is_limit=False)
    profiles = evaluate(statistics, modes.eigenvalues)
    model, reads_power = _model(source, rule)
    if isinstance(problem, DataProblem):
        trainer = RowTrainer(model, rule, profiles, batch_size, rows_of(problem, reads_power))
    else:
        trainer = GaussianTrainer(model, rule, profiles, batch_size, hidden)
    return trainer, _requirements(trainer)


@eqx.filter_jit
def _model(source: Source, rule: AbstractRule) -> tuple[Model, bool]:
    model = Model(source)
    return model, any(kind == "power" for kind, _ in sums_read_by(rule, model.setting))


@eqx.filter_jit
def _requirements(trainer: AbstractTrainer) -> Requirements:
    return trainer.requirements()
