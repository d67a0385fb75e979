"""Closed forms and laws.

They are for least squares, and for the limit without noise unless they say otherwise. κ is the
mean eigenvalue and D(0) = ‖X₀ − X*‖².
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from hdline.dynamics import stability
from hdline.dynamics.inputs import check_problem, check_rule, gaussian_source, table_threshold
from hdline.dynamics.linear import linearity
from hdline.losses import LeastSquares
from hdline.ode.solve import observe
from hdline.optimisers import SGD, AbstractOptimiser, AnyRule, as_optimiser
from hdline.problems import AnyProblem, DataProblem
from hdline.problems.modes import Modes, all_modes
from hdline.problems.observables import Observables
from hdline.problems.sources import AbstractSource
from hdline.rules import AbstractRule, AdaGradNorm
from hdline.support.checks import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    as_floats,
    check,
    check_parameters,
    check_type,
    enforce,
)
from hdline.support.numerics import Scalar, is_traced, ratio

__all__ = [
    "adagrad_bounds",
    "adagrad_limit",
    "adagrad_lower_bound",
    "adagrad_with_noise",
    "descent_thresholds",
    "line_search_limit",
    "line_search_lower_bound",
    "power_law_exponents",
    "stability_threshold",
    "stationary_risk",
    "volterra_forcing",
    "volterra_kernel",
]


class DescentThresholds(NamedTuple):
    """The largest step sizes that still lower ‖X − X*‖², and that still lower the risk."""

    distance: Float[Array, " times"]
    risk: Float[Array, " times"]


class Exponents(NamedTuple):
    """The powers of t that γ and the risk follow."""

    step_size: float
    risk: float


def stability_threshold(
    problem: AnyProblem, batch_size: ArrayLike = 1, optimiser: AnyRule | None = None
) -> Scalar:
    """The constant γ above which training diverges in mean square, at any d.

    It is for plain SGD, or for an `optimiser` such as `SGD(0.01, momentum=0.9)`, whose own learning
    rate is ignored. Multiply it by B/d for a learning rate. Plain SGD's is 2/κ in the limit. For a
    `DataProblem` it is exact for its rows, and can be far below that.
    """
    optimiser = _steady(problem, SGD(0.0) if optimiser is None else optimiser, averaged=False)
    if isinstance(problem, DataProblem) and not problem.is_limit:
        if is_traced(optimiser):
            raise ValueError("A DataProblem's threshold is found on the host: call outside jit.")
        return as_floats(table_threshold(problem, optimiser, batch_size))
    return _threshold(_source(problem, batch_size), optimiser)


def stationary_risk(
    problem: AnyProblem, step_size: ArrayLike | AnyRule, batch_size: ArrayLike = 1
) -> Array:
    """The risk at which training settles, with noise and at any d; inf if it is unstable.

    `step_size` is a constant γ for plain SGD, or an optimiser whose learning rate is constant.
    """
    if isinstance(problem, DataProblem) and not problem.is_limit:
        raise ValueError("Data has no closed form for this. Use predict, or problem.limit().")
    if isinstance(step_size, AbstractRule | AbstractOptimiser):
        optimiser, source = _steady(problem, step_size, averaged=True), _source(problem, batch_size)
        if not optimiser.has_constant_rate:
            raise ValueError("A stationary risk needs a constant learning rate. Use predict.")
        step_size = stability.constant_step_size(source, optimiser)
    else:
        optimiser, source = SGD(0.0), _source(problem, batch_size)
    check("step_size", step_size, POSITIVE)
    return _stationary_risk(source, optimiser, as_floats(step_size))


@eqx.filter_jit
def _threshold(source: AbstractSource, optimiser: AbstractOptimiser) -> Scalar:
    return stability.threshold(source.rescaled(), optimiser)


@eqx.filter_jit
def _stationary_risk(source: AbstractSource, optimiser: AbstractOptimiser, gammas: Array) -> Array:
    return jnp.vectorize(
        functools.partial(stability.stationary_risk, source.rescaled(), optimiser)
    )(gammas)


def _steady(problem: AnyProblem, rule: AnyRule, averaged: bool) -> AbstractOptimiser:
    """The optimiser, which must do the same at every step. Its average counts if `averaged`."""
    check_problem(problem)
    check_rule(rule)
    check_parameters(rule)
    optimiser = as_optimiser(rule) if averaged else as_optimiser(rule).without_average
    enforce(linearity(optimiser))
    if optimiser.clip_norm is not None:
        raise ValueError(
            "Clipping keeps every learning rate from diverging, and has no closed form for its "
            "stationary risk. Leave out `clip`, or use predict."
        )
    if optimiser.reads("step"):
        raise ValueError(
            f"This {type(rule).__name__}'s update changes from step to step, so it has neither a "
            "threshold nor a stationary risk. Use predict."
        )
    message = (
        f"{type(rule).__name__} never forgets its start, so this law does not hold. Use predict."
    )
    enforce({message: stability.has_threshold(optimiser)})
    return optimiser.limit(has_steps=problem.d is not None) if problem.is_limit else optimiser


def descent_thresholds(
    problem: AnyProblem, rule: AnyRule, times: Any, *, batch_size: ArrayLike = 1
) -> DescentThresholds:
    """The two thresholds along the rule's curve, for any loss and any d.

    The risk's is NaN where the loss's mean curvature is not positive.
    """
    return DescentThresholds(**observe(problem, rule, times, batch_size, _thresholds))


def _thresholds(obs: Observables) -> dict[str, Scalar]:
    risk = jnp.where(obs.drift[0] > 0, 2 * obs.line_search_step, jnp.nan)
    return {"distance": 2 * obs.polyak_step, "risk": risk}


def adagrad_limit(problem: AnyProblem, rule: AdaGradNorm) -> Scalar:
    """AdaGrad-Norm's exact final step size, for any spectrum. This is not in the paper.

    With u = 1/γ, D(0) − D(t) = (η²/κ)·[4(u − u₀) − 2κ·ln(u/u₀)] at all times.
    """
    mean, distance_sq = _adagrad_scales(problem, rule, _least_squares(problem))
    start = 2 * rule.b / (mean * rule.eta)
    level = start - jnp.log(start) + distance_sq / (2 * rule.eta**2)
    # The root above 1 of v − ln v = level. Lambert's W would underflow at exp(−level).
    v = jax.lax.fori_loop(0, 60, lambda _, v: v * ratio(level + jnp.log(v) - 1, v - 1), 2 * level)
    final = jnp.where((distance_sq > 0) & (rule.eta > 0), ratio(2.0, mean * v), rule.eta / rule.b)
    return jnp.where(distance_sq < jnp.inf, final, 0)


def adagrad_bounds(problem: AnyProblem, rule: AdaGradNorm) -> tuple[Scalar, Scalar]:
    """Bounds on that limit: `adagrad_lower_bound`, and η²/(bη + κD(0)/4) (Prop. 4.2)."""
    mean, distance_sq = _adagrad_scales(problem, rule, _least_squares(problem))
    upper = ratio(rule.eta**2, rule.b * rule.eta + mean * distance_sq / 4)
    return adagrad_lower_bound(problem, rule), upper


def adagrad_lower_bound(
    problem: AnyProblem, rule: AdaGradNorm, smoothness: float = 1.0, secant: float = 1.0
) -> Scalar:
    """A bound on γ at all times (Prop. D.1). It is zero unless η/b < 2μ/(L²κ).

    It holds for any loss that is L-smooth and meets the restricted secant inequality with
    constant μ. The defaults are those of least squares.
    """
    check("smoothness", smoothness, POSITIVE)
    check("secant", secant, POSITIVE)
    mean, distance_sq = _adagrad_scales(problem, rule, _modes(problem))
    room = 1 - rule.eta / rule.b * smoothness**2 * mean / (2 * secant)
    spent = mean * smoothness**2 * distance_sq / (4 * rule.eta**2 * secant)
    return jnp.where((room > 0) & (rule.eta > 0), 1 / (rule.b / rule.eta + ratio(spent, room)), 0)


def adagrad_with_noise(problem: AnyProblem, rule: AdaGradNorm, times: Any) -> Array:
    """η/√(b² + κω²t), to which AdaGrad-Norm's γ is asymptotic when there is noise."""
    mean = _moment(_least_squares(problem), 1)
    return rule.eta / jnp.sqrt(rule.b**2 + mean * problem.noise_std**2 * as_floats(times))


def line_search_lower_bound(problem: AnyProblem) -> Scalar:
    """λ_min/(Tr K²/d), below which line search never goes (Prop. 3.1)."""
    modes = _least_squares(problem)
    if "second moment" in problem.infinite:
        return jnp.zeros(())
    lowest = jnp.min(jnp.where(modes.eigenvalues > 0, modes.eigenvalues, jnp.inf))
    return lowest / _moment(modes, 2)


def line_search_limit(high: ArrayLike, low: ArrayLike) -> Array:
    """Line search's final γ when half the eigenvalues are `high` and half `low` (Prop. F.1)."""
    check("high", high, POSITIVE)
    check("low", low, POSITIVE)
    a, b = as_floats(high), as_floats(low)
    middle = (a + b) * (a**2 + a * b + b**2)
    # The paper's form subtracts this root from `middle`, which cancels when b is small.
    return 8 * a * b / (middle + jnp.sqrt(middle**2 - 8 * a * b * (a**2 + b**2) ** 2))


def power_law_exponents(
    density_exponent: float, error_exponent: float, *, adaptive: bool = True
) -> Exponents:
    """Table 1: the late slopes of AdaGrad-Norm, or else of a constant γ, on `problems.power_law`.

    At β + δ = 1, AdaGrad-Norm has γ ~ 1/log t and a risk of log t / t.
    """
    total = density_exponent + error_exponent
    if not (density_exponent < 1 and total < 2):
        raise ValueError(
            "density_exponent must be below 1 and its sum with error_exponent below 2, "
            f"but they are {density_exponent} and {total}."
        )
    if adaptive and total > 1:
        return Exponents(1 / total - 1, 1 - 2 / total)
    return Exponents(0.0, total - 2)


def volterra_forcing(problem: AnyProblem, x: Any) -> Array:
    """F(x) = ½ Σ λ_i D_i(0) exp(−2λ_i x), where x stands for Γ = ∫γ dt.

    With any noise, R(t) = ω²/2 + F(Γ_t) + ∫₀ᵗ γ_s² k(Γ_t − Γ_s) R(s) ds.
    """
    modes = _least_squares(problem)
    return _laplace(modes, modes.eigenvalues * modes.error**2 / 2, x)


def volterra_kernel(problem: AnyProblem, x: Any) -> Array:
    """k(x) = (1/d) Σ λ_i² exp(−2λ_i x). See `volterra_forcing`."""
    modes = _least_squares(problem)
    return _laplace(modes, modes.weights * modes.eigenvalues**2, x)


def _laplace(modes: Modes, masses: Array, x: Any) -> Array:
    check("x", x, NON_NEGATIVE)
    x = as_floats(x)
    values = jax.lax.map(lambda x: jnp.sum(masses * jnp.exp(-2 * modes.eigenvalues * x)), x.ravel())
    return values.reshape(x.shape)


def _modes(problem: AnyProblem) -> Modes:
    check_problem(problem)
    if isinstance(problem, DataProblem):
        return problem.basis.modes().on_device()
    return all_modes(problem).on_device()


def _least_squares(problem: AnyProblem) -> Modes:
    modes = _modes(problem)
    if not isinstance(problem.loss, LeastSquares):
        raise ValueError(f"This law is for LeastSquares, not {type(problem.loss).__name__}.")
    return modes


def _moment(modes: Modes, power: int) -> Scalar:
    return jnp.sum(modes.weights * modes.eigenvalues**power)


def _source(problem: AnyProblem, batch_size: ArrayLike) -> AbstractSource:
    check("batch_size", batch_size, COUNT)
    return gaussian_source(problem, _least_squares(problem), batch_size)


def _adagrad_scales(problem: AnyProblem, rule: AdaGradNorm, modes: Modes) -> tuple[Scalar, Scalar]:
    """κ, and the part of D(0) outside K's null space."""
    check_type("rule", rule, AdaGradNorm, "hd.AdaGradNorm(b=1.0, eta=1.0)")
    enforce({"This law is for problems without noise.": problem.noise_std == 0})
    live = jnp.sum(jnp.where(modes.eigenvalues > 0, modes.error**2, 0))
    return _moment(modes, 1), jnp.asarray(jnp.inf) if "distance" in problem.infinite else live
