"""Problems: your own with `Problem` or `DataProblem`, or one of the ready-made families."""

from hdline.problems.data.problem import DataProblem
from hdline.problems.problem import Problem
from hdline.problems.ready_made import (
    isotropic,
    marchenko_pastur,
    pareto,
    power_law,
    power_law_features,
    two_level,
)

AnyProblem = Problem | DataProblem

__all__ = [
    "DataProblem",
    "Problem",
    "isotropic",
    "marchenko_pastur",
    "pareto",
    "power_law",
    "power_law_features",
    "two_level",
]
