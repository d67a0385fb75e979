"""Step-size rules, each written once for both engines."""

from hdline.rules.base import AbstractRule
from hdline.rules.greedy import LineSearch, Polyak
from hdline.rules.normalised import AdaGradNorm, DAdaptation, DoG, RMSpropNorm
from hdline.rules.schedule import AbstractSchedule, Constant, Schedule

__all__ = [
    "AbstractRule",
    "AbstractSchedule",
    "AdaGradNorm",
    "Constant",
    "DAdaptation",
    "DoG",
    "LineSearch",
    "Polyak",
    "RMSpropNorm",
    "Schedule",
]
