"""The entry point of prediction."""

from typing import Any

import diffrax
import jax
import numpy as np

from hdline.dynamics.inputs import check_inputs, compressed_source, times_from
from hdline.ode.integrate import Method, check_rtol, default_rtol
from hdline.ode.solve import Extras, solved_curve
from hdline.optimisers import AnyRule
from hdline.prediction.engines import Engines
from hdline.prediction.real_start import BUDGET
from hdline.prediction.verdict import checked
from hdline.problems import AnyProblem, DataProblem, Problem, continuous
from hdline.problems.modes import Statistics, evaluate
from hdline.results import Curve, Status
from hdline.support.checks import POSITIVE, as_argument, check_scalar, check_type
from hdline.support.internals import is_outermost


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
    check: bool = True,
    budget: float = BUDGET,
) -> Curve:
    """Predict an optimiser's mean training curve, without running it.

    Where the spread between runs puts the model in doubt, the first steps are run for real after
    all. That needs a direct call: under `jit`, `vmap` or `grad` the doubt shows only in `status`.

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
        check: Whether to use real runs where the model is in doubt. False gives the bare model.
        budget: The most work for real runs, in random numbers drawn or the like. The default is
            up to about 30 seconds on two cores. Values that it cannot vouch for are NaN.

    Returns:
        A `Curve`. Divergence is reported in its `status`, not raised.
    """
    times = times_from(problem, times, steps, batch_size)
    valid = check_inputs(problem, rule, times, batch_size)
    if solver is not None:
        check_type("solver", solver, diffrax.AbstractSolver, "diffrax.Tsit5()")
    if adjoint is not None:
        check_type("adjoint", adjoint, diffrax.AbstractAdjoint, "diffrax.ForwardMode()")
    check_type("check", check, bool, "False")
    if budget is not BUDGET:
        check_scalar("budget", budget, POSITIVE)
    valid &= rtol is None or check_rtol(rtol)
    rtol = default_rtol(problem, rule) if rtol is None else rtol
    if modes and isinstance(problem, DataProblem):
        raise ValueError("A DataProblem's modes have no order to report them in. Use statistics.")
    source = compressed_source(problem, rule, batch_size, statistics, compress and not modes)
    profiles = evaluate(statistics, source.modes.eigenvalues)
    if statistics and isinstance(problem, Problem) and problem.d is None:
        continuous.check_statistics(problem, statistics)
    method = Method(as_argument(rtol), solver, adjoint)
    curve = solved_curve(source, rule, times, valid, method, Extras(profiles, bool(modes)))
    if not (check and is_outermost() and is_in_doubt(curve)):
        return curve
    engines = Engines.of(problem, rule, int(np.asarray(batch_size)), statistics, compress)
    return checked(curve.readings, curve.t, curve.steps, engines, float(budget))


def is_in_doubt(curve: Curve) -> bool:
    """This compares on the host, which is far quicker than comparing statuses in JAX."""
    (code,), (untrusted,) = jax.tree.leaves(curve.status), jax.tree.leaves(Status.untrusted)
    return bool(np.asarray(code) == np.asarray(untrusted))
