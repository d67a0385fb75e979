"""The entry point of the ODE engine."""

from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np

from hdline.checks import Domain, as_argument, check_scalar, check_type, enforce
from hdline.numerics import epsilon, is_double, is_traced
from hdline.ode.integrate import Method
from hdline.ode.solve import solve
from hdline.ode.system import Probe
from hdline.problems import Problem
from hdline.problems.compression import compress as compress_modes
from hdline.problems.model import Source, check_inputs
from hdline.problems.modes import (
    Modes,
    Statistics,
    all_modes,
    cached,
    evaluate,
    has_concrete_arrays,
)
from hdline.results import Curve
from hdline.rules import AbstractRule


def predict(
    problem: Problem,
    rule: AbstractRule,
    times: Any,
    *,
    batch_size: Any = 1,
    statistics: Statistics | None = None,
    modes: bool = False,
    rtol: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    compress: bool = True,
) -> Curve:
    """Predict SGD's mean training curve, without running it.

    Args:
        problem: What to train on. Pass `problem.limit()` for the paper's d → ∞ ODE.
        rule: The step-size rule.
        times: Sorted save times t, in samples per dimension.
        batch_size: B, the samples per step.
        statistics: Functions p(λ) by name. The curve then holds (1/d) Σ p(λ_i) V_i for each.
        modes: Whether to report every mode's V_i, which turns compression off.
        rtol: The solver's tolerance per step. The default gives five digits in float64 and
            three in float32.
        solver: Any diffrax solver, in place of the built-in stiff one.
        adjoint: How to differentiate. The default is reverse mode; pass `diffrax.ForwardMode()`
            for `jax.jvp` and `jax.jacfwd`.
        compress: Whether to let a few hundred weighted modes stand for the spectrum. Traced
            eigenvalues, teachers and starts are never compressed.

    Returns:
        A `Curve`. Divergence is reported in its `status`, not raised.
    """
    valid = check_inputs(problem, rule, times, batch_size)
    if solver is not None:
        check_type("solver", solver, diffrax.AbstractSolver, "diffrax.Tsit5()")
    if adjoint is not None:
        check_type("adjoint", adjoint, diffrax.AbstractAdjoint, "diffrax.ForwardMode()")
    rtol = default_rtol() if rtol is None else rtol
    lowest = 50 * epsilon()
    valid &= check_scalar(
        "rtol", rtol, Domain(f"between {lowest:.0e} and 0.1", lambda x: (x >= lowest) & (x <= 0.1))
    )
    chosen = choose_modes(problem, batch_size, statistics, compress and not modes)
    profiles = evaluate(statistics, chosen.eigenvalues)
    if "distance" in problem.infinite:
        _check_summable(profiles, chosen)
    curve, requirements = solve(
        Source(problem, chosen, batch_size, is_limit=problem.is_limit),
        rule,
        as_argument(times),
        Method(as_argument(rtol), solver, adjoint),
        profiles,
        bool(modes),
        valid if is_traced(valid) else np.asarray(valid),
    )
    enforce(requirements)
    return curve


def observe(
    problem: Problem, rule: AbstractRule, times: Any, batch_size: Any, probe: Probe
) -> dict[str, Any]:
    """Any observables along the predicted curve."""
    valid = jnp.asarray(check_inputs(problem, rule, times, batch_size))
    source = Source(
        problem, choose_modes(problem, batch_size), batch_size, is_limit=problem.is_limit
    )
    method = Method(as_argument(default_rtol()))
    curve, requirements = solve(source, rule, as_argument(times), method, {}, False, valid, probe)
    enforce(requirements)
    return curve.statistics


def _check_summable(profiles: dict[str, Any], modes: Modes) -> None:
    for name, values in profiles.items():
        vanishes = abs(values[modes.eigenvalues.argmin()]) <= 1e-8 * abs(values).max()
        message = f"Statistic {name!r} must vanish at λ = 0, since this teacher's norm is infinite."
        enforce({message: vanishes})


def default_rtol() -> float:
    return 1e-6 if is_double() else 3e-5


def choose_modes(
    problem: Problem, batch_size: Any, statistics: Statistics | None = None, compress: bool = True
) -> Modes:
    """The fewest modes that give the same answer."""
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
