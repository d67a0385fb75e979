"""The interface of a loss."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.losses.law import Gaussian
from hdline.support.checks import Requirements, check_parameters
from hdline.support.numerics import Scalar, epsilon
from hdline.support.quadrature import legendre_panels


class AbstractLoss(eqx.Module):
    """A loss f(x, x*, ε) of the model's output x, the teacher's output x* and the noise ε.

    Real SGD needs its `slope`, and the ODE its Gaussian means `risk` and `fisher`. The other
    means follow from those two by differentiation, unless a subclass knows a better way. To give
    only f itself, use `CustomLoss`.
    """

    def __check_init__(self) -> None:
        check_parameters(self, allow_batch=True)

    @abc.abstractmethod
    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        """f′ at x = target + error, elementwise. `chance` is a standard normal, to draw labels."""

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        """f itself, from the same arguments. Only a rule that reads `batch_loss` needs it."""
        raise ValueError(
            f"The rule reads batch_loss, so {type(self).__name__} must have a `value`."
        )

    @abc.abstractmethod
    def risk(self, law: Gaussian) -> Scalar:
        """h = E f."""

    @abc.abstractmethod
    def fisher(self, law: Gaussian) -> Scalar:
        """I = E f′²."""

    @property
    def residual_only(self) -> bool:
        """Whether f depends only on x − x* and ε, which spares the engines the teacher."""
        return False

    @property
    def is_even(self) -> bool:
        """Whether f is the same at x and −x, so that a saddle lies between X* and −X*."""
        return False

    @property
    def resolution(self) -> float:
        """The share of the initial squared error below which the means are lost in rounding."""
        return epsilon() ** 2

    def optimum(self, start: Gaussian) -> Scalar:
        """The c for which cX* minimises the risk. `start` describes X₀, with c taken as 1."""
        return jnp.ones(())

    def requirements(self, start: Gaussian) -> Requirements:
        """What the loss needs of the start and the noise."""
        return {}

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        """α and β, the mean derivatives of f′ in the error and in the target."""
        slopes = jax.grad(self.risk)(law)
        return 2 * slopes.ee, slopes.es

    def fisher_hessian(self, law: Gaussian) -> tuple[Scalar, Scalar, Scalar]:
        """J_ee, J_es and J_ss, the mean Hessian of f′² in the error and the target."""
        slopes = jax.grad(self.fisher)(law)
        return 2 * slopes.ee, slopes.es, 2 * slopes.ss

    def excess_risk(self, law: Gaussian) -> Scalar:
        """The risk above that of cX*."""

        def shrunk(factor: Scalar) -> Gaussian:
            return law._replace(ee=factor**2 * law.ee, es=factor * law.es)

        def risk_slope(factor: Scalar) -> Scalar:
            alpha, beta = self.drift(shrunk(factor))
            return alpha * factor * law.ee + beta * law.es

        # A small difference of risks is all rounding: integrate the slope from the optimum.
        nodes, weights = legendre_panels(jnp.asarray(np.array([0.0, 1.0])), 5)
        integral = jnp.sum(weights * jax.vmap(risk_slope)(nodes))
        lowest = self.risk(shrunk(jnp.zeros(())))
        difference = self.risk(law) - lowest
        return jnp.where(difference <= 0.03 * jnp.abs(lowest), integral, difference)
