"""Gradient noise from a table's own fourth moments, in place of a Gaussian's.

With N_i the variance of mode i and r the mean path's residual, one row's gradient has variance

    forcing_i·λ_i·E r² + (E z_i⁴ − a_i² + (B − 1)λ_i²)·N_i + a_i Σ_k a_k N_k

and P_i is that, plus B times the squared mean gradient, over d.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array

from hdline.numerics import Scalar
from hdline.problems.data.moments import CLOCK_RATE, KNOTS
from hdline.problems.model import Model

Known = Mapping[tuple[str, int], Scalar]

KEYS = {("variance", 1), ("shared", 1)}
"""The sums through which modes feed each other's noise."""


def weights(model: Model, kind: str) -> dict[str, Array]:
    """How each row of the state enters a sum of this kind."""
    assert model.moments is not None
    lam, setting = model.modes.eigenvalues, model.setting
    if kind == "variance":
        return {"variance": jnp.ones_like(lam)}
    if kind == "shared":
        return {"variance": model.moments.shared}
    own = lam**2 / setting.dimension
    return {"variance": own * (model.moments.own - 1), "square": own * setting.batch_size}


def from_others(model: Model, known: Known, clock: Scalar) -> Array:
    """The part of each P_i that does not depend on the mode's own state. `clock` is Γ = ∫γ dt."""
    assert model.moments is not None
    (lam, shares, _, _), setting = model.modes, model.setting
    spline, shared, _, spacing = model.moments
    position = jnp.log1p(CLOCK_RATE * jnp.where(clock < 0, 0, clock)) / spacing
    position = jnp.minimum(position, KNOTS - 1)
    knot = jnp.minimum(position.astype(jnp.int32), KNOTS - 2)
    cubic, square, linear, constant = spline[knot]
    offset = position - knot.astype(float)
    forcing = ((cubic * offset + square) * offset + linear) * offset + constant
    residual_sq = known["ee", 1] - known["variance", 1] + setting.noise_std**2 / setting.risk_unit
    return shares * lam * (forcing * residual_sq + shared * known["shared", 1])


def total_power(model: Model, known: Known, clock: Scalar, power: int) -> Scalar:
    """Σ λ_i^p P_i."""
    others = jnp.sum(model.modes.eigenvalues**power * from_others(model, known, clock))
    return others + known["power", power]
