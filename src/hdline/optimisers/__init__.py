"""Optimisers, each written once for every verb."""

from hdline.optimisers.averages import Ema, TailAverage
from hdline.optimisers.base import AbstractOptimiser, AnyRule
from hdline.optimisers.sgd import SGD, as_optimiser
from hdline.optimisers.time_varying import Dana, ScheduleFree

__all__ = [
    "SGD",
    "AbstractOptimiser",
    "AnyRule",
    "Dana",
    "Ema",
    "ScheduleFree",
    "TailAverage",
    "as_optimiser",
]
