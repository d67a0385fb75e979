"""Real phase retrieval."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from hdline.losses.base import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.support.checks import Requirements
from hdline.support.numerics import Scalar, epsilon, ratio, root


def _geometry(law: Gaussian) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Var x, √det Ω, the covariance of x and c·x*, and the angle between those two."""
    along = law.optimum * law.es
    # Where X is parallel to X* the area has infinite slope. This rounds the corner off.
    unexplained = jnp.maximum(law.ee - law.es * ratio(law.es, law.ss), 0) + 8 * epsilon() * law.ee
    area, overlap = root(unexplained) * root(law.ss), law.ss + along
    size = jnp.abs(overlap) + area
    angle = jnp.arctan2(ratio(area, size), jnp.where(size > 0, ratio(overlap, size), 1))
    return overlap + along + law.ee, area, overlap, angle


@final
class PhaseRetrieval(AbstractLoss):
    """f = ½(|x| − |x*|)². It takes no noise, and has no gradient at X = 0."""

    @property
    def is_even(self) -> bool:
        return True

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        return self.slope(error, target, noise, chance) ** 2 / 2

    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        return jnp.where(jnp.sign(target + error) == jnp.sign(target), error, error + 2 * target)

    def optimum(self, start: Gaussian) -> Scalar:
        """X* and −X* are equally good, so measure from the nearer."""
        return jnp.where(start.ss + start.es < 0, -1.0, 1.0)

    def requirements(self, start: Gaussian) -> Requirements:
        output = start.ss + 2 * start.es + start.ee
        return {
            "PhaseRetrieval has no gradient at X = 0: give the problem a start further from it.": (
                output > 100 * epsilon() * start.ss
            ),
            "PhaseRetrieval takes no noise: set noise_std to 0.": start.noise_std == 0,
        }

    def risk(self, law: Gaussian) -> Scalar:
        _, area, overlap, angle = _geometry(law)
        series = area * angle**2 * (1 / 3 + angle**2 * (1 / 45 + angle**2 * 2 / 945))
        flipped = jnp.where(angle < 0.05, series, area - overlap * angle)
        return jnp.maximum(law.ee / 2 - 2 / jnp.pi * flipped, 0)

    def excess_risk(self, law: Gaussian) -> Scalar:
        return self.risk(law)

    def fisher(self, law: Gaussian) -> Scalar:
        return 2 * self.risk(law)

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        output, area, _, angle = _geometry(law)
        kink = ratio(area, output)
        return 1 - 2 / jnp.pi * kink, law.optimum * 2 / jnp.pi * (angle - kink)

    def fisher_hessian(self, law: Gaussian) -> tuple[Scalar, Scalar, Scalar]:
        output, area, _, angle = _geometry(law)
        alpha, beta = self.drift(law)
        kinks = ratio(area, output) + ratio(area, law.ss)
        return 2 * alpha, 2 * beta, 4 / jnp.pi * (2 * angle - kinks)
