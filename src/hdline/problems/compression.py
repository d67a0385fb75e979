"""Let a few hundred weighted modes stand for millions.

A mode's response is a positive mixture of exponentials in λ, and it is linear in the mode's
weight, E₀², E₀X* and X*². So cut the spectrum into panels on which a Gauss rule integrates every
exponential that matters, and replace each panel by the nodes of that rule. With momentum a mode
can also oscillate, and then the panels must resolve its phase as well.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hdline.problems.modes import Modes, join, merge, sort
from hdline.support.quadrature import gauss_rule

USUAL_SIZE = 384
_ORDER = 6
_FACTORIAL = math.factorial(2 * _ORDER)
_SPARSE = 2 * _ORDER
"""A panel with no more distinct eigenvalues than this is kept as it is."""
_RATIO = 3.0
_IN_CACHE = 2**15
_TOLERANCE = 2e-7
_DEPTH = np.log(1e-24)
"""Accuracy is relative until a sum has decayed by this much."""
_MEMORY_TOLERANCE, _RINGING_TOLERANCE = 2e-5, 1e-4
"""Optimisers with memory are predicted to fewer digits, and each of their modes costs more."""


class RingingBound(NamedTuple):
    """Upper bounds on momentum's 1/(1 − m) and on B. They bound any stable run's ringing."""

    steps: float
    batch_size: float


def compress(
    modes: Modes,
    large_batch: bool,
    ringing: RingingBound | None = None,
    profiles: Sequence[np.ndarray] = (),
) -> Modes:
    """Modes with the same dynamics, padded to one of a few sizes so that programs are shared.

    Near the threshold of a large batch the top modes are the slowest, so `large_batch` resolves
    that end as finely as the bottom. `ringing` is None for plain SGD and in the limit. `profiles`
    are functions of λ, given at each mode, that will be summed against the result. Panels are cut
    until those are smooth on each.
    """
    modes, firsts, order = sort(modes)
    along, across = merge(modes, firsts)
    profiles = [profile[order[firsts]] for profile in profiles]
    tolerance = _TOLERANCE if ringing is None else _MEMORY_TOLERANCE
    edges = _cut(
        along, across, large_batch, tolerance, _largest_stiffness(modes, ringing), profiles
    )
    parts = []
    for first, last in itertools.pairwise(edges):
        rest = across.take(slice(first, last))
        panel = join([along.take(slice(first, last)), rest.take(rest.teacher != 0)])
        parts.append(panel if last - first <= _SPARSE else _gauss_modes(panel))
    return pad(join(parts), USUAL_SIZE if ringing is None else USUAL_SIZE // 2).on_device()


def _gauss_modes(panel: Modes) -> Modes:
    """Six nodes for each independent vector among the root weights, the error and the teacher."""
    if (count := len(panel.error)) > _IN_CACHE:  # A rule for the pieces' rules is one for them all.
        pieces = (panel.take(slice(i, i + _IN_CACHE)) for i in range(0, count, _IN_CACHE))
        return _gauss_modes(join(list(map(_gauss_modes, pieces))))
    vectors = np.stack([panel.error, np.sqrt(panel.weights), panel.teacher])
    nodes, (error, amplitudes, teacher) = gauss_rule(panel.eigenvalues, vectors, _ORDER)
    return Modes(nodes, amplitudes**2, error, teacher)


def _largest_stiffness(modes: Modes, ringing: RingingBound | None) -> float:
    """The largest ηλ/(1 − m)² of a stable run. Both the noise and the top mode limit η."""
    lam = modes.eigenvalues
    if ringing is None or not lam.any():
        return 0.0
    return min(2 * ringing.batch_size * ringing.steps * lam.max() / lam.sum(), 4 * ringing.steps**2)


def _cut(
    along: Modes,
    across: Modes,
    large_batch: bool,
    tolerance: float,
    stiffness: float,
    profiles: list[np.ndarray],
) -> np.ndarray:
    """The indices at which panels begin, and the end. Bisects until every panel will do."""
    lam = along.eigenvalues
    zeros = int(lam[0] == 0)
    edges = np.unique([0, zeros, len(lam)])
    if len(lam) - zeros <= _SPARSE:
        return edges
    lam = lam / lam[-1]
    # Most spectra need little more than this geometric grading.
    grading = _RATIO ** -np.arange(1, -np.log(lam[zeros + _SPARSE - 1]) / np.log(_RATIO) + 1)
    edges = np.union1d(edges, np.searchsorted(lam, grading))
    # The distance sums a measure as it is, and the risk sums it against λ.
    moments = np.empty((3, 3, len(lam)))
    moments[0, 0], moments[0, 1] = along.weights, along.error**2
    moments[0, 2] = along.teacher**2 + across.teacher**2
    moments[0, :, :zeros] = 0
    for power in (1, 2):
        np.multiply(moments[power - 1], lam, out=moments[power])
    smooth: set[tuple[int, int]] = set()
    while True:
        sums = np.add.reduceat(moments, edges[:-1], axis=-1)
        mass, first_moment = (part.reshape(6, -1) for part in (sums[:2], sums[1:]))
        low, high = lam[edges[:-1]], lam[edges[1:] - 1]
        mean = np.clip(first_moment / np.where(mass > 0, mass, 1), low, high)
        # Decay favours small λ. Growth, or a large batch, favours large λ.
        too_wide = functools.partial(_too_wide, tolerance, mass)
        split = too_wide(low, mean, high - low, lam[zeros + 1] - lam[zeros])
        split |= too_wide(1 - high, 1 - mean, high - low, 1 - lam[-2] if large_batch else 1)
        split |= _misses_ringing(mass, low, mean, high, stiffness)
        dense = np.diff(edges) > _SPARSE
        for i in np.flatnonzero(dense & ~split) if profiles else ():
            if (edges[i], edges[i + 1]) not in smooth:
                panel = slice(edges[i], edges[i + 1])
                split[i] = any(_is_rough(lam[panel], values[panel]) for values in profiles)
                smooth.add((edges[i], edges[i + 1]))
        split &= dense
        if not split.any():
            return edges
        middles = np.searchsorted(lam, np.sqrt(low[split]) * np.sqrt(high[split]))
        edges = np.union1d(edges, np.clip(middles, edges[:-1][split] + 1, edges[1:][split] - 1))


def _too_wide(
    tolerance: float,
    mass: np.ndarray,
    low: np.ndarray,
    mean: np.ndarray,
    width: np.ndarray,
    finest: float,
) -> np.ndarray:
    """Which panels' Gauss rules would miss Σ mass·exp(−xλ) for some x.

    `mass` and `mean` have one row per measure. Distances below `finest` need no resolving.
    """
    x = np.exp(np.arange(0.0, min(np.log(1e2 / max(finest, 1e-300)), 100.0), 0.5))[:, None]
    mass = mass[:, None, :]
    # By Jensen's inequality this is below the true sum.
    total = np.sum(mass * np.exp(-x * mean[:, None, :]), axis=-1, keepdims=True)
    total += np.exp(_DEPTH) * mass.sum(axis=-1, keepdims=True)
    # The exponential's first Chebyshev coefficient that the rule misses, a Bessel function.
    n, z = 2 * _ORDER, x * width / 2 + 1e-300
    radius = np.hypot(n, z)
    missed = np.exp(n**2 / (radius + z) - n * np.arcsinh(n / z) - x * low)
    missed *= np.sqrt(2 / (np.pi * radius))
    return np.any(mass * missed > tolerance * total, axis=(0, 1))


def _misses_ringing(
    mass: np.ndarray, low: np.ndarray, mean: np.ndarray, high: np.ndarray, stiffness: float
) -> np.ndarray:
    """Which panels' Gauss rules would miss an oscillation, at any learning rate up to the largest.

    With q = ηλ/(1 − m)², after s/(1 − m) steps a mode's squared error goes as the real part of
    exp(−s + s·√(1 − 4q)). It oscillates where q is above ¼.
    """
    split, s = np.zeros(len(low), bool), np.geomspace(0.25, 25, 14)[:, None]
    mass = mass[:, None, :]
    while stiffness > 0.25:
        slowest = s * (np.sqrt(np.maximum(1 - 4 * stiffness * mean[:, None, :], 0)) - 1)
        total = np.sum(mass * np.exp(slowest), axis=-1, keepdims=True)
        lowest, highest = (np.sqrt(np.maximum(4 * stiffness * x - 1, 0)) for x in (low, high))
        # The first Chebyshev coefficient of the cosine that the rule misses.
        missed = np.minimum((s * (highest - lowest) / 4) ** (2 * _ORDER) / _FACTORIAL, 1)
        split |= np.any(mass * np.exp(-s) * missed > _RINGING_TOLERANCE * total, axis=(0, 1))
        stiffness /= 2
    return split


def _is_rough(lam: np.ndarray, values: np.ndarray) -> bool:
    """Whether a profile needs more than its half of the Gauss rule's degree."""
    scaled = 2 * (lam - lam[0]) / (lam[-1] - lam[0]) - 1
    basis = np.polynomial.chebyshev.chebvander(scaled, _ORDER)
    residual = values - basis @ np.linalg.lstsq(basis, values)[0]
    return bool(np.abs(residual).max() > 10 * _TOLERANCE * np.abs(values).max())


def pad(modes: Modes, usual: int = USUAL_SIZE) -> Modes:
    count = len(modes.eigenvalues)
    size = 8 if count <= 8 else usual << ((count - 1) // usual).bit_length()
    empty = np.zeros(size - count)
    return join([modes, Modes(empty + modes.eigenvalues.max(), empty, empty, empty)])
