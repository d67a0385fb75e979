"""Idealised rules, which know K and X* and take the best single step."""

from typing import Any, final

from hdline.problems.observables import Observables
from hdline.rules.base import AbstractRule
from hdline.support.checks import Requirements
from hdline.support.numerics import Scalar


@final
class Polyak(AbstractRule):
    """The γ that lowers the mean of ‖X − X*‖² most."""

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return obs.polyak_step


@final
class LineSearch(AbstractRule):
    """Exact line search: the γ that lowers the mean risk most."""

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return obs.line_search_step

    def requirements(self, obs: Observables) -> Requirements:
        message = "LineSearch has no meaning here: the loss's mean curvature α is not positive."
        return {message: obs.drift[0] > 0}
