"""Ready-made problems.

Each takes a dimension `d`, where None is the continuous spectrum of the limit d → ∞. Unless the
family says otherwise, the teacher is spread evenly over the dimensions and has norm
`teacher_norm`, and the start has norm `start_norm` and cosine `overlap` with the teacher.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from hdline.losses import AbstractLoss, LeastSquares
from hdline.problems import spectra
from hdline.problems.problem import MAX_DIMENSION, Infinite, Problem
from hdline.support.checks import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SEED,
    Domain,
    check_count,
    check_scalar,
)

_LEAST_SQUARES = LeastSquares()
_MAX_PROJECTION_ENTRIES = 5 * 10**8


def _evenly_spread(
    spectrum: spectra.Spectrum,
    loss: AbstractLoss,
    noise_std: ArrayLike,
    teacher_norm: Any,
    start_norm: Any,
    overlap: Any,
    infinite: tuple[Infinite, ...] = (),
) -> Problem:
    check_scalar("teacher_norm", teacher_norm, NON_NEGATIVE)
    check_scalar("start_norm", start_norm, NON_NEGATIVE)
    check_scalar("overlap", overlap, Domain("between −1 and 1", lambda x: abs(x) <= 1))
    eigenvalues, weights = spectrum
    if weights is not None and start_norm != 0:
        # A start across the teacher needs a second direction at each node.
        eigenvalues, weights = np.repeat(eigenvalues, 2), np.repeat(weights / 2, 2)
    count = len(eigenvalues)
    even = np.sqrt(np.full(count, 1 / count) if weights is None else weights)
    signs = 1 - 2 * (np.arange(count) % 2)
    across = even * (signs - np.sum(signs * even**2))
    across /= np.linalg.norm(across) or 1
    start = start_norm * (overlap * even + (1 - overlap**2) ** 0.5 * across)
    return Problem(
        loss, eigenvalues, teacher_norm * even, start, noise_std, weights=weights, infinite=infinite
    )


def _dimension(d: int | None) -> int | None:
    return None if d is None else check_count("d", d, MAX_DIMENSION)


def isotropic(
    d: int | None = None,
    *,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
    start_norm: float = 0.0,
    overlap: float = 0.0,
) -> Problem:
    """K = I."""
    spectrum = spectra.two_level(1.0, 1.0, 1.0, _dimension(d))
    return _evenly_spread(spectrum, loss, noise_std, teacher_norm, start_norm, overlap)


def two_level(
    d: int | None = None,
    *,
    high: float = 1.0,
    low: float = 0.5,
    fraction: float = 0.5,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
    start_norm: float = 0.0,
    overlap: float = 0.0,
) -> Problem:
    """A `fraction` of the eigenvalues equal `high`, and the rest equal `low`."""
    check_scalar("high", high, NON_NEGATIVE)
    check_scalar("low", low, NON_NEGATIVE)
    check_scalar("fraction", fraction, FRACTION)
    spectrum = spectra.two_level(high, low, fraction, _dimension(d))
    return _evenly_spread(spectrum, loss, noise_std, teacher_norm, start_norm, overlap)


def pareto(
    exponent: float,
    *,
    d: int | None = None,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
    start_norm: float = 0.0,
    overlap: float = 0.0,
) -> Problem:
    """λ_i ∝ (i/(d + 1))^(−2/exponent), with mean 1: the spectra of the paper's Figure 2."""
    summable = Domain("above 2 for a continuous spectrum", lambda x: (x > 2) & (x < np.inf))
    check_scalar("exponent", exponent, summable if d is None else POSITIVE)
    spectrum = spectra.pareto(exponent, _dimension(d))
    infinite = ("second moment",) if d is None and exponent <= 4 else ()
    return _evenly_spread(spectrum, loss, noise_std, teacher_norm, start_norm, overlap, infinite)


def marchenko_pastur(
    ratio: float,
    *,
    d: int | None = None,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
    teacher_norm: float = 1.0,
    start_norm: float = 0.0,
    overlap: float = 0.0,
) -> Problem:
    """The spectrum of a white sample covariance, with `ratio` dimensions per sample and mean 1."""
    check_scalar("ratio", ratio, POSITIVE)
    spectrum = spectra.marchenko_pastur(ratio, _dimension(d))
    return _evenly_spread(spectrum, loss, noise_std, teacher_norm, start_norm, overlap)


def power_law(
    density_exponent: float,
    error_exponent: float,
    *,
    d: int | None = None,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: ArrayLike = 0.0,
) -> Problem:
    """Density (1 − β)λ^−β on (0, 1), X₀ = 0 and d·X*_i² = λ_i^−δ, for the paper's β and δ."""
    integrable = Domain("at least −5 and below 1", lambda x: (x >= -5) & (x < 1))
    check_scalar("density_exponent", density_exponent, integrable)
    check_scalar("error_exponent", error_exponent, FINITE)
    total = density_exponent + error_exponent
    if d is None and total >= 2:
        raise ValueError(
            "density_exponent + error_exponent must be below 2 for a continuous spectrum, or the "
            f"risk is infinite, but it is {total:g}."
        )
    (eigenvalues, weights), teacher = spectra.power_law(
        density_exponent, error_exponent, _dimension(d)
    )
    if weights is not None:  # The lowest nodes' shares can underflow in single precision.
        weights = np.maximum(weights, jnp.finfo(jnp.result_type(float)).tiny)
    infinite = ("distance",) if d is None and total >= 1 else ()
    return Problem(loss, eigenvalues, teacher, None, noise_std, weights=weights, infinite=infinite)


def power_law_features(
    alpha: float,
    beta: float,
    *,
    d: int,
    v: int | None = None,
    seed: int = 0,
    loss: AbstractLoss = _LEAST_SQUARES,
    noise_std: Any = 0.0,
) -> Problem:
    """The power-law random-features model of the scaling-law papers, from X₀ = 0.

    There are `v` hidden coordinates (4d by default) of variance j^(−2·alpha), with teacher
    j^(−beta). The model sees them through a Gaussian v×d projection of variance 1/d, drawn from
    `seed`. The part of the target that it cannot reach is added to the noise.
    """
    check_scalar("alpha", alpha, NON_NEGATIVE)
    check_scalar("beta", beta, FINITE)
    check_scalar("seed", seed, SEED)
    check_scalar("noise_std", noise_std, NON_NEGATIVE)
    d = check_count("d", d)
    v = check_count("v", 4 * d if v is None else v)
    check_count("v·d", v * d, _MAX_PROJECTION_ENTRIES)
    ranks = np.arange(1.0, v + 1)
    projection = np.random.default_rng(int(seed)).standard_normal((v, d)) / np.sqrt(d)
    target = ranks ** -(alpha + beta)
    basis, singular, _ = np.linalg.svd(ranks[:, None] ** -alpha * projection, full_matrices=False)
    reachable = target @ basis
    unreachable = np.sum((target - basis @ reachable) ** 2) if v > d else 0.0
    eigenvalues, teacher = np.pad([singular**2, reachable / singular], ((0, 0), (0, max(d - v, 0))))
    noise_std = (noise_std**2 + unreachable) ** 0.5
    return Problem(loss, eigenvalues, teacher, noise_std=noise_std, is_rotated=True)
