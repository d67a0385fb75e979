"""The Huber loss."""

import math
from typing import final

import jax.numpy as jnp
from jax.scipy.special import erf, erfc
from jaxtyping import Array

from hdline.losses.base import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.support.checks import Parameter, parameter
from hdline.support.numerics import Scalar


@final
class Huber(AbstractLoss):
    """Of the residual r = x − x* − ε: ½r² up to |r| = `threshold`, and linear beyond."""

    threshold: Parameter = parameter(default=1.0)

    @property
    def residual_only(self) -> bool:
        return True

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        slope = self.slope(error, target, noise, chance)
        return slope * (error - noise - slope / 2)

    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        return jnp.clip(error - noise, -self.threshold, self.threshold)

    def risk(self, law: Gaussian) -> Scalar:
        variance, z = self._residual(law)
        edge = z * jnp.exp(-(z**2)) / math.sqrt(math.pi) - z**2 * erfc(z)
        return variance * (erf(z) / 2 + edge)

    def fisher(self, law: Gaussian) -> Scalar:
        variance, z = self._residual(law)
        direct = erf(z) - 2 / math.sqrt(math.pi) * z * jnp.exp(-(z**2))
        series = 4 / math.sqrt(math.pi) * z**3 * (1 / 3 - z**2 / 5 + z**4 / 14 - z**6 / 54)
        return variance * (jnp.where(z < 0.05, series, direct) + 2 * z**2 * erfc(z))

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        return erf(self._residual(law)[1]), jnp.zeros(())

    def _residual(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        """The residual's variance v, and threshold/√(2v), capped where the tails are nothing."""
        variance = law.ee + law.noise_std**2
        return variance, jnp.sqrt(0.5 / jnp.maximum(variance / self.threshold**2, 0.008))
