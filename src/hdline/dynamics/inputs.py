"""Check what a verb is given, and turn the problem into the source that an engine runs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from hdline.dynamics import stability
from hdline.optimisers import AbstractOptimiser, AnyRule, as_optimiser
from hdline.optimisers.base import LONGEST_RINGING
from hdline.problems import AnyProblem, DataProblem, Problem
from hdline.problems.compression import RingingBound
from hdline.problems.compression import compress as compress_modes
from hdline.problems.data.source import TableSource
from hdline.problems.data.threshold import threshold_with_memory
from hdline.problems.modes import (
    Modes,
    Statistics,
    all_modes,
    cached,
    evaluate,
    has_concrete_arrays,
)
from hdline.problems.sources import AbstractSource, GaussianSource, LimitSource
from hdline.support.checks import (
    COUNT,
    NON_NEGATIVE,
    as_argument,
    check_parameters,
    check_scalar,
    check_times,
    check_type,
)
from hdline.support.numerics import is_double, is_traced


def check_problem(problem: object) -> None:
    check_type("problem", problem, AnyProblem, "hd.problems.isotropic(d=100)")


def check_rule(rule: object) -> None:
    check_type("rule", rule, AnyRule, "hd.SGD(0.01, momentum=0.9) or hd.AdaGradNorm(1.0, 1.0)")


def check_inputs(
    problem: AnyProblem, rule: AnyRule, times: Any, batch_size: ArrayLike
) -> Array | bool:
    """Raise for bad concrete inputs to an engine; say whether the traced ones are good."""
    check_problem(problem)
    check_rule(rule)
    # Concrete arrays are checked once, when their modes are built.
    good = (
        isinstance(problem, DataProblem) or has_concrete_arrays(problem) or problem.check_arrays()
    )
    good &= check_scalar("noise_std", problem.noise_std, NON_NEGATIVE)
    good &= check_scalar("batch_size", batch_size, COUNT)
    return good & check_times(times) & check_parameters(rule) & check_parameters(problem.loss)


def times_from(problem: AnyProblem, times: Any, steps: Any, batch_size: ArrayLike) -> Any:
    """The save times t, which were given either as they are or as counts of steps."""
    if (times is None) == (steps is None):
        raise ValueError("Give either times (as t, in samples per dimension) or steps.")
    if steps is None:
        return times
    check_problem(problem)
    check_times(steps, "steps")
    check_scalar("batch_size", batch_size, COUNT)
    if problem.d is None:
        raise ValueError("A continuous spectrum has no steps: give the problem a finite d.")
    xp = jnp if is_traced(steps, batch_size) else np
    return xp.asarray(steps, float) * xp.asarray(batch_size, float) / problem.d


def shared_fields(problem: AnyProblem, modes: Modes, batch_size: ArrayLike) -> dict[str, Any]:
    """The arguments that every kind of source takes."""
    return {
        "loss": problem.loss,
        "modes": modes,
        "noise_std": as_argument(problem.noise_std),
        "d": None if problem.d is None else as_argument(problem.d),
        "batch_size": as_argument(batch_size),
        "infinite": problem.infinite,
        "rows": as_argument(problem.n) if isinstance(problem, DataProblem) else None,
    }


def gaussian_source(problem: AnyProblem, modes: Modes, batch_size: ArrayLike) -> AbstractSource:
    kind = LimitSource if problem.is_limit else GaussianSource
    return kind(**shared_fields(problem, modes, batch_size))


def compressed_source(
    problem: AnyProblem,
    rule: AnyRule,
    batch_size: ArrayLike,
    statistics: Statistics | None = None,
    compress: bool = True,
) -> AbstractSource:
    """The source with the fewest modes that give the same prediction for this rule."""
    if problem.d is None and isinstance(rule, AbstractOptimiser):
        rule.limit(has_steps=False)  # It can refuse more here, while its fields are concrete.
    if isinstance(problem, Problem):
        modes = _choose_modes(problem, rule, batch_size, statistics, compress)
        return gaussian_source(problem, modes, batch_size)
    if problem.test and problem.start.any() and _first_of(as_optimiser(rule)).decays_weights:
        raise ValueError(
            "With weight decay, the held-out risk can be predicted only from a start at zero. "
            "Use simulate, or leave out `test`."
        )
    modes, moments, held_out, _ = problem.nodes(compress and not statistics)
    fields = shared_fields(problem, modes, batch_size)
    if problem.is_limit:
        return LimitSource(**fields, held_out=held_out)
    plain, own = problem.threshold(batch_size), table_threshold(problem, rule, batch_size)
    thresholds = {"plain_threshold": as_argument(plain), "threshold": as_argument(own)}
    return TableSource(**fields, **thresholds, held_out=held_out, moments=moments)


def _choose_modes(
    problem: Problem,
    rule: AnyRule,
    batch_size: ArrayLike,
    statistics: Statistics | None,
    compress: bool,
) -> Modes:
    if not has_concrete_arrays(problem):
        return all_modes(problem)
    largest_batch = np.inf if is_traced(batch_size) else float(np.asarray(batch_size))
    large_batch = not problem.is_limit and largest_batch > 2
    ringing = _ringing_bound(rule, largest_batch) if has_memory(problem, rule) else None
    if compress and not statistics:
        return cached(problem, compress_modes, large_batch, ringing)
    every = cached(problem, Modes.on_device)
    profiles = list(evaluate(statistics, every.eigenvalues).values())
    if not compress or is_traced(profiles):
        return every
    return compress_modes(all_modes(problem), large_batch, ringing, profiles)


def has_memory(problem: AnyProblem | AbstractSource, rule: AnyRule) -> bool:
    """Whether this is anything but plain SGD, at a finite d."""
    return isinstance(rule, AbstractOptimiser) and not (rule.is_plain or problem.is_limit)


def _ringing_bound(rule: AnyRule, batch_size: float) -> RingingBound:
    """Rounded up to powers of two, so that similar calls share their modes."""
    # In NumPy, known fields stay known under a caller's `jit`.
    rule = jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, jax.Array) and not is_traced(x) else x, rule
    )
    steps = as_optimiser(rule).ringing_steps
    steps = LONGEST_RINGING if is_traced(steps) else float(np.max(np.asarray(steps)))
    return (
        RingingBound(*2 ** np.ceil(np.log2([steps, batch_size])))
        if steps > 1
        else RingingBound(0, 1)
    )


def table_threshold(problem: DataProblem, rule: AnyRule, batch_size: ArrayLike) -> float:
    """The constant γ above which this optimiser diverges on the rows, in mean square.

    Finding it takes passes over the rows, so the optimiser's fields must each have one known
    value. Where they do not, or where it has no threshold, the result is infinite.
    """
    plain = problem.threshold(batch_size)
    if not isinstance(rule, AbstractOptimiser):
        return plain
    if rule.clip_norm is not None:
        return np.inf
    if rule.without_average.is_plain:
        return plain
    fields, kind = jax.tree.flatten(
        eqx.tree_at(lambda o: o.learning_rate, rule.without_average, 0.0)
    )
    if is_traced(fields) or any(np.ptp(np.asarray(field, float)) > 0 for field in fields):
        return np.inf
    optimiser, size = _first_of(jax.tree.unflatten(kind, fields)), int(np.asarray(batch_size))

    def search() -> float:
        with jax.ensure_compile_time_eval():
            if not stability.has_threshold(optimiser):
                return np.inf
        source = GaussianSource(**shared_fields(problem, Modes(*np.zeros((4, 0))), size))

        def coefficients(step_size: float) -> list[np.ndarray]:
            with jax.ensure_compile_time_eval():
                found = stability.step_coefficients(source, optimiser, as_argument(step_size))
            return [np.asarray(part, float) for part in found]

        guess = plain / float(np.asarray(optimiser.amplification))
        return threshold_with_memory(problem.whitened(), size, coefficients, guess)

    return problem.keep(("threshold", size, kind, *jax.tree.leaves(optimiser), is_double()), search)


def _first_of(optimiser: AbstractOptimiser) -> AbstractOptimiser:
    """In a sweep, each field has a value for every cell. This keeps the first, as a scalar."""

    def first(field: Any) -> Any:
        if not eqx.is_array(field):
            return field
        return field.ravel()[0] if is_traced(field) else np.asarray(field).ravel()[0]

    return jax.tree.map(first, optimiser)
