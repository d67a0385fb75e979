"""Rules that divide by the root of accumulated squared gradient norms."""

from typing import Any, final

from hdline.checks import parameter
from hdline.numerics import Scalar, ratio, root
from hdline.observables import Observables
from hdline.rules.base import AbstractRule


@final
class AdaGradNorm(AbstractRule):
    """γ = η/√A, where A starts at b² and gains ‖g‖²/d² at each step."""

    b: Scalar = parameter(unit="gradient")
    eta: Scalar = parameter(unit="distance")

    def init(self) -> Scalar:
        return self.b**2

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Scalar:
        return grad_power

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return ratio(self.eta, root(state))
