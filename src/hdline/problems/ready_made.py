"""Ready-made problems."""

import numpy as np
from jaxtyping import ArrayLike

from hdline.checks import FRACTION, NON_NEGATIVE, check_count, check_scalar
from hdline.losses import AbstractLoss, LeastSquares
from hdline.problems.problem import MAX_DIMENSION, Problem

_LEAST_SQUARES = LeastSquares()


def _evenly_spread(
    eigenvalues: np.ndarray,
    weights: np.ndarray | None,
    loss: AbstractLoss,
    noise_std: ArrayLike,
    teacher_norm: float,
) -> Problem:
    """A problem that starts at zero, with the teacher equally large in every dimension."""
    check_scalar("teacher_norm", teacher_norm, NON_NEGATIVE)
    shares = np.full(len(eigenvalues), 1 / len(eigenvalues)) if weights is None else weights
    teacher = teacher_norm * np.sqrt(shares)
    return Problem(loss, eigenvalues, teacher, noise_std=noise_std, weights=weights)


def _dimension(d: int) -> int:
    return check_count("d", d, MAX_DIMENSION)


def isotropic(
    d: int | None = None,
    *,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
) -> Problem:
    """K = I. As in every ready-made problem, X₀ = 0, and `d=None` is the limit d → ∞."""
    if d is None:
        return _evenly_spread(np.ones(1), np.ones(1), loss, noise_std, teacher_norm)
    return _evenly_spread(np.ones(_dimension(d)), None, loss, noise_std, teacher_norm)


def two_level(
    d: int | None = None,
    *,
    high: float = 1.0,
    low: float = 0.5,
    fraction: float = 0.5,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
) -> Problem:
    """A `fraction` of the eigenvalues equal `high`, and the rest equal `low`."""
    check_scalar("high", high, NON_NEGATIVE)
    check_scalar("low", low, NON_NEGATIVE)
    check_scalar("fraction", fraction, FRACTION)
    if d is None:
        weights = np.array([fraction, 1.0 - fraction])
        levels = np.array([high, low])[weights > 0]
        return _evenly_spread(levels, weights[weights > 0], loss, noise_std, teacher_norm)
    is_high = np.arange(_dimension(d)) < round(fraction * d)
    return _evenly_spread(high * is_high + low * ~is_high, None, loss, noise_std, teacher_norm)
