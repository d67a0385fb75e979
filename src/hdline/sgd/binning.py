"""Give nearly equal eigenvalues one value, so that a real step costs the same at any d.

Each bin is then a repeated eigenvalue, which `sgd/coordinates.py` holds in a few coordinates.
"""

import itertools
from typing import NamedTuple

import numpy as np

from hdline.problems.modes import Modes, join
from hdline.sgd.coordinates import Coordinates, reduced, smallest_reduced
from hdline.support.checks import as_floats

_RATIO = 4 / 3
"""Between the ends of a bin, away from the ends of the spectrum."""
_AT_BOTTOM, _AT_TOP = 0.04, 0.1
"""How much narrower the bins at the ends are. The bottom decides a deep decay, and the top the
stability of a large batch."""
_SINGLES, _EIGENSPACES = 32, 4
"""Counts are rounded up to multiples of these, so that similar problems share a program."""


class Binned(NamedTuple):
    coordinates: Coordinates
    members: np.ndarray
    """For each of the problem's modes, the eigenvalue that it was given."""


def binned(modes: Modes, vectors: int, compress: bool) -> Binned:
    """For a linear optimiser that keeps this many `vectors`. Without `compress`, it is exact."""
    lam, weights, error, teacher = modes
    given = _centres(modes, vectors) if compress and lam.any() else lam
    # Rescaling keeps the law of a sample's error and target, and so the loss at the start.
    scale = np.sqrt(np.divide(lam, given, out=np.ones_like(lam), where=given > 0))
    moved = Modes(given, weights, scale * error, scale * teacher)
    return Binned(_padded(reduced(moved, vectors), vectors), given)


def _centres(modes: Modes, vectors: int) -> np.ndarray:
    """Each mode's eigenvalue, or its bin's mean if the bin is large enough to save anything."""
    lam = modes.eigenvalues
    low, high = lam[lam > 0].min(), lam.max()
    above, below = np.maximum(lam - low, 0) + _AT_BOTTOM * low, high - lam + _AT_TOP * high
    position = np.where(lam > 0, np.floor(np.log(above / below) / np.log(_RATIO)), -np.inf)
    _, bins, sizes = np.unique(position, return_inverse=True, return_counts=True)
    means = np.bincount(bins, lam) / sizes
    return np.where(sizes[bins] >= smallest_reduced(vectors), means[bins], lam)


def _padded(coordinates: Coordinates, vectors: int) -> Coordinates:
    """With further modes of eigenvalue zero, which never move."""
    modes, hidden = Modes(*map(np.asarray, coordinates.modes)), np.asarray(coordinates.hidden)

    def filled(part: Modes, multiple: int) -> Modes:
        return join([part, Modes(*np.zeros((4, -len(part.error) % multiple)))])

    # The modes end with the two axes of each eigenspace, and then `vectors` + 1 more.
    ends = len(modes.error) - len(hidden) * np.arange(vectors + 3, -1, -1)
    groups = (modes.take(slice(*pair)) for pair in itertools.pairwise(ends))
    singles = filled(modes.take(slice(ends[0])), _SINGLES)
    modes = join([singles, *(filled(group, _EIGENSPACES) for group in groups)])
    hidden = np.append(hidden, np.full(-len(hidden) % _EIGENSPACES, hidden.max(initial=2)))
    return Coordinates(modes.on_device(), as_floats(hidden))
