"""Step-size rules, each written once for both engines."""

from hdline.rules.base import AbstractRule
from hdline.rules.normalised import AdaGradNorm
from hdline.rules.schedule import AbstractSchedule, Constant

__all__ = ["AbstractRule", "AbstractSchedule", "AdaGradNorm", "Constant"]
