"""The squared error."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from hdline.losses.base import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.support.numerics import Scalar


@final
class LeastSquares(AbstractLoss):
    """f = ½(x − x* − ε)²."""

    @property
    def residual_only(self) -> bool:
        return True

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        return (error - noise) ** 2 / 2

    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        return error - noise

    def risk(self, law: Gaussian) -> Scalar:
        return (law.ee + law.noise_std**2) / 2

    def excess_risk(self, law: Gaussian) -> Scalar:
        return law.ee / 2

    def fisher(self, law: Gaussian) -> Scalar:
        return law.ee + law.noise_std**2

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        return jnp.ones(()), jnp.zeros(())
