"""The coordinates in which SGD runs.

Inside an eigenspace of dimension m, only three things about the error matter: its components
along X₀ − X* and X*, and the length of the rest. That length is one coordinate, which takes an
ordinary step and then grows by the gradient in the m − 3 hidden directions.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from hdline.checks import as_floats
from hdline.problems import Problem
from hdline.problems.modes import (
    Modes,
    all_modes,
    cached,
    has_concrete_arrays,
    join,
    merge,
    sort,
)

_SMALLEST_REDUCED = 12
"""Below this dimension, plain coordinates cost less than a χ² draw."""


class Coordinates(NamedTuple):
    """The last `len(hidden)` modes are lengths, each with this many hidden directions."""

    modes: Modes
    hidden: Float[Array, " lengths"]


def coordinates_of(problem: Problem) -> Coordinates:
    if has_concrete_arrays(problem):
        return cached(problem, _reduce)
    return Coordinates(all_modes(problem), as_floats(np.zeros(0)))


def _reduce(modes: Modes) -> Coordinates:
    ordered, firsts, _ = sort(modes)
    sizes = np.diff(firsts, append=len(modes.eigenvalues))
    large = sizes >= _SMALLEST_REDUCED
    if large.any():
        along, across = (axis.take(large) for axis in merge(ordered, firsts))
        lengths = across._replace(teacher=np.zeros(large.sum()))
        modes = join([ordered.take(np.repeat(~large, sizes)), along, across, lengths])
    return Coordinates(modes.on_device(), as_floats(sizes[large] - 3))
