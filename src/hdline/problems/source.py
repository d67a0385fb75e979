"""A problem of either kind, checked and reduced to the arrays that an engine is given."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array

from hdline.checks import (
    COUNT,
    NON_NEGATIVE,
    as_argument,
    check_parameters,
    check_scalar,
    check_times,
    check_type,
)
from hdline.losses import AbstractLoss
from hdline.numerics import Scalar, is_traced
from hdline.observables import Infinite
from hdline.problems.compression import compress as compress_modes
from hdline.problems.data.moments import Moments
from hdline.problems.data.nodes import HeldOut
from hdline.problems.data.problem import DataProblem
from hdline.problems.modes import (
    Modes,
    Statistics,
    all_modes,
    cached,
    evaluate,
    has_concrete_arrays,
)
from hdline.problems.problem import Problem
from hdline.rules import AbstractRule

AnyProblem = Problem | DataProblem


def check_problem(problem: Any) -> None:
    check_type("problem", problem, AnyProblem, "hd.problems.isotropic(d=100)")


def check_inputs(
    problem: AnyProblem, rule: AbstractRule, times: Any, batch_size: Any
) -> Array | bool:
    """Raise for bad concrete inputs to an engine; say whether the traced ones are good."""
    check_problem(problem)
    check_type("rule", rule, AbstractRule, "hd.AdaGradNorm(b=1.0, eta=1.0)")
    # Concrete arrays are checked once, when their modes are built.
    good = (
        isinstance(problem, DataProblem) or has_concrete_arrays(problem) or problem.check_arrays()
    )
    good &= check_scalar("noise_std", problem.noise_std, NON_NEGATIVE)
    good &= check_scalar("batch_size", batch_size, COUNT)
    return good & check_times(times) & check_parameters(rule) & check_parameters(problem.loss)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Source:
    """A problem's modes and scalars, whose structure does not depend on d.

    The last four are for data: its size, fourth moments, held-out rows and exact threshold.
    This is no Equinox module, since making one takes a good part of a short prediction's time.
    """

    loss: AbstractLoss
    modes: Modes
    noise_std: Scalar
    d: Scalar | None
    batch_size: Scalar
    is_limit: bool = field(metadata={"static": True})
    infinite: tuple[Infinite, ...] = field(metadata={"static": True})
    rows: Scalar | None = None
    moments: Moments | None = None
    held_out: HeldOut | None = None
    threshold: Scalar | None = None

    @classmethod
    def of(
        cls, problem: AnyProblem, modes: Modes, batch_size: Any, *, is_limit: bool, **data: Any
    ) -> "Source":
        d = None if problem.d is None else as_argument(problem.d)
        noise_std, batch_size = as_argument(problem.noise_std), as_argument(batch_size)
        data |= {"rows": as_argument(problem.n)} if isinstance(problem, DataProblem) else {}
        return cls(
            problem.loss, modes, noise_std, d, batch_size, is_limit, problem.infinite, **data
        )


def compressed_source(
    problem: AnyProblem,
    batch_size: Any,
    statistics: Statistics | None = None,
    compress: bool = True,
) -> Source:
    """The source with the fewest modes that give the same prediction."""
    if isinstance(problem, Problem):
        modes, data = _choose_modes(problem, batch_size, statistics, compress), {}
    else:
        threshold = None if problem.is_limit else as_argument(problem.threshold(batch_size))
        modes, moments, held_out = problem.nodes(compress and not statistics)
        data = {"moments": moments, "held_out": held_out, "threshold": threshold}
    return Source.of(problem, modes, batch_size, is_limit=problem.is_limit, **data)


def _choose_modes(
    problem: Problem, batch_size: Any, statistics: Statistics | None, compress: bool
) -> Modes:
    if not has_concrete_arrays(problem):
        return all_modes(problem)
    large_batch = not problem.is_limit and (is_traced(batch_size) or float(batch_size) > 2)
    if compress and not statistics:
        return cached(problem, compress_modes, large_batch)
    every = cached(problem, Modes.on_device)
    profiles = list(evaluate(statistics, every.eigenvalues).values())
    if not compress or is_traced(profiles):
        return every
    return compress_modes(all_modes(problem), large_batch, profiles)
