"""Running averages of the weights. They change what is reported, and not how training goes."""

import abc
from typing import final

import equinox as eqx
import jax.numpy as jnp

from hdline.support.checks import NON_NEGATIVE, Parameter, check_parameters, parameter
from hdline.support.numerics import Scalar


class AbstractAverage(eqx.Module):
    """After each step, x̄ ← x̄ + weight·(x − x̄). It starts at the initial weights."""

    def __check_init__(self) -> None:
        check_parameters(self, allow_batch=True)

    @abc.abstractmethod
    def weight(self, step: Scalar) -> Scalar:
        """The weight of the iterate that this step gives."""


@final
class Ema(AbstractAverage):
    """An exponential moving average, over about the last 1/(1 − `decay`) steps."""

    decay: Parameter = parameter(unit="decay")

    def weight(self, step: Scalar) -> Scalar:
        return 1 - self.decay


@final
class TailAverage(AbstractAverage):
    """The plain mean of the iterates after `start_step` steps. Until then it is the iterate."""

    start_step: Parameter = parameter(NON_NEGATIVE, unit="steps", default=0.0)

    def weight(self, step: Scalar) -> Scalar:
        return 1 / (1 + jnp.where(step < self.start_step, 0, step - self.start_step))
