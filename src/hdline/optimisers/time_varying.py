"""Optimisers whose memory lengthens as training goes on."""

from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array

from hdline.optimisers.base import AbstractOptimiser, Buffers
from hdline.support.checks import NON_NEGATIVE, Parameter, parameter
from hdline.support.numerics import Scalar


@final
class Dana(AbstractOptimiser):
    """Dimension-adapted Nesterov acceleration. At step k, for the mean gradient ḡ:

        y ← (1 − delta/(delta + k))·y + ḡ
        x ← x − learning_rate·ḡ − momentum_rate·(1 + k)^(−exponent)·y

    DANA-constant has exponent 0, and a `momentum_rate` near 0.1/(d·Tr K). For eigenvalues that fall
    as j^(−2α), DANA-decaying has exponent 1/(2α), and a `momentum_rate` near 0.1/Tr K.

    Ferbach, Everett, Gidel, Paquette and Paquette, "Dimension-adapted momentum outscales SGD".
    """

    momentum_rate: Parameter = parameter(NON_NEGATIVE, unit="learning_rate")
    delta: Parameter = parameter(default=8.0)
    exponent: Parameter = parameter(NON_NEGATIVE, optional=True, default=0.0)

    is_known_linear: ClassVar[bool] = True

    def init(self, x: Array) -> Buffers:
        return jnp.zeros_like(x)

    def update(
        self, x: Array, buffers: Buffers, gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> tuple[Array, Buffers]:
        change = gradient - self.delta / (self.delta + step) * buffers
        momentum_rate = self.momentum_rate * (1 + step) ** -self.exponent
        return -learning_rate * gradient - momentum_rate * (buffers + change), change


@final
class ScheduleFree(AbstractOptimiser):
    """Schedule-free SGD. At step k, for the mean gradient ḡ:

        z ← z − learning_rate·ḡ
        x̄ ← x̄ + (z − x̄)/(k + 1)

    The gradient is taken at x = (1 − momentum)·z + momentum·x̄, and x̄ is reported. Every iterate
    has the same weight in x̄, as with `weight_lr_power=0` in Optax, or any rate that never rises.

    Defazio et al., "The road less scheduled".
    """

    momentum: Parameter = parameter(unit="momentum", default=0.9)

    is_known_linear: ClassVar[bool] = True

    def init(self, x: Array) -> Buffers:
        """The buffer is z − x̄. Keeping x̄ itself would lose that small difference in float32."""
        return jnp.zeros_like(x)

    def update(
        self, x: Array, buffers: Buffers, gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> tuple[Array, Buffers]:
        z_change = -learning_rate * gradient
        mean_change = (buffers + z_change) / (step + 1)
        return (1 - self.momentum) * z_change + self.momentum * mean_change, z_change - mean_change

    def reported(self, x: Array, buffers: Buffers) -> Array:
        return x - (1 - self.momentum) * buffers

    def limit(self, has_steps: bool) -> AbstractOptimiser:
        return self
