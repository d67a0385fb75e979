"""Step sizes that depend on time alone."""

import abc
from typing import Any, final

from hdline.checks import NON_NEGATIVE, parameter
from hdline.numerics import Scalar
from hdline.observables import Observables
from hdline.rules.base import AbstractRule


class AbstractSchedule(AbstractRule):
    """A rule that is a function of t. Call it to get γ(t)."""

    @abc.abstractmethod
    def __call__(self, t: Scalar) -> Scalar:
        """γ(t)."""

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return self(obs.t)

    @property
    def adaptive(self) -> bool:
        return False


@final
class Constant(AbstractSchedule):
    """γ = `step_size` throughout."""

    step_size: Scalar = parameter(NON_NEGATIVE, unit="step_size")

    def __call__(self, t: Scalar) -> Scalar:
        return self.step_size + 0 * t
