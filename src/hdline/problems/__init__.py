"""Problems: your own with `Problem`, or one of the ready-made families."""

from hdline.problems.problem import Problem
from hdline.problems.ready_made import isotropic, two_level

__all__ = ["Problem", "isotropic", "two_level"]
