"""The entry point of the ODE engine."""

from typing import Any

import diffrax
import numpy as np
from jaxtyping import Array

from hdline.dynamics.inputs import check_inputs, compressed_source, has_memory, times_from
from hdline.ode.integrate import Method
from hdline.ode.layout import Probe
from hdline.ode.solve import Extras, solve
from hdline.optimisers import AnyRule
from hdline.problems import AnyProblem, DataProblem, Problem, continuous
from hdline.problems.modes import Statistics, evaluate
from hdline.problems.sources import AbstractSource
from hdline.results import Curve
from hdline.support.checks import Domain, as_argument, check_scalar, check_type, enforce
from hdline.support.internals import is_outermost
from hdline.support.numerics import epsilon, is_double, is_traced


def predict(
    problem: AnyProblem,
    rule: AnyRule,
    times: Any = None,
    *,
    steps: Any = None,
    batch_size: Any = 1,
    statistics: Statistics | None = None,
    modes: bool = False,
    rtol: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    compress: bool = True,
) -> Curve:
    """Predict an optimiser's mean training curve, without running it.

    Args:
        problem: What to train on. Pass `problem.limit()` for the paper's d → ∞ ODE.
        rule: An optimiser, or a step-size rule for plain SGD.
        times: Sorted save times t, in samples per dimension.
        steps: Sorted counts of steps at which to save, in place of `times`.
        batch_size: B, the samples per step.
        statistics: Functions p(λ) by name. The curve then holds (1/d) Σ p(λ_i) V_i for each.
        modes: Whether to report every mode's V_i, which turns compression off.
        rtol: The solver's tolerance per step. The default gives plain SGD five digits in
            float64, and anything else three.
        solver: Any diffrax solver, in place of the built-in stiff one.
        adjoint: How to differentiate. The default is reverse mode; pass `diffrax.ForwardMode()`
            for `jax.jvp` and `jax.jacfwd`.
        compress: Whether to let a few hundred weighted modes stand for the spectrum. Traced
            eigenvalues, teachers and starts are never compressed.

    Returns:
        A `Curve`. Divergence is reported in its `status`, not raised.
    """
    times = times_from(problem, times, steps, batch_size)
    valid = check_inputs(problem, rule, times, batch_size)
    if solver is not None:
        check_type("solver", solver, diffrax.AbstractSolver, "diffrax.Tsit5()")
    if adjoint is not None:
        check_type("adjoint", adjoint, diffrax.AbstractAdjoint, "diffrax.ForwardMode()")
    valid &= rtol is None or check_rtol(rtol)
    rtol = default_rtol(problem, rule) if rtol is None else rtol
    if modes and isinstance(problem, DataProblem):
        raise ValueError("A DataProblem's modes have no order to report them in. Use statistics.")
    source = compressed_source(problem, rule, batch_size, statistics, compress and not modes)
    profiles = evaluate(statistics, source.modes.eigenvalues)
    if statistics and isinstance(problem, Problem) and problem.d is None:
        continuous.check_statistics(problem, statistics)
    method = Method(as_argument(rtol), solver, adjoint)
    return _solve(source, rule, times, valid, method, Extras(profiles, bool(modes)))


def observe(
    problem: AnyProblem, rule: AnyRule, times: Any, batch_size: Any, probe: Probe
) -> dict[str, Any]:
    """Any observables along the predicted curve."""
    valid = check_inputs(problem, rule, times, batch_size)
    source, method = (
        compressed_source(problem, rule, batch_size),
        Method(as_argument(default_rtol(problem, rule))),
    )
    return _solve(source, rule, times, valid, method, Extras({}, probe=probe)).statistics


def _solve(
    source: AbstractSource, rule: AnyRule, times: Any, valid: Any, method: Method, extras: Extras
) -> Curve:
    valid = valid if is_traced(valid) else np.asarray(valid)
    if not is_outermost():
        method = method._replace(times_move=is_traced(times), breaks_move=True)
    prediction = solve(source, rule, as_argument(times), method, extras, valid)
    enforce(prediction.requirements)
    return prediction.curve


def check_rtol(rtol: Any) -> Array | bool:
    lowest = 50 * epsilon()
    domain = Domain(f"between {lowest:.0e} and 0.1", lambda x: (x >= lowest) & (x <= 0.1))
    return check_scalar("rtol", rtol, domain)


def default_rtol(problem: AnyProblem | AbstractSource, rule: AnyRule) -> float:
    return 1e-6 if is_double() and not has_memory(problem, rule) else 3e-5
