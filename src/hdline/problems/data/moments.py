"""The fourth moments of a table's rows, which set the noise in its gradients."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.interpolate import CubicSpline

from hdline.problems.data.whitened import Whitened

KNOTS = 64
CLOCK_RATE = 4.0
"""The knots are evenly spaced in log(1 + CLOCK_RATE·λ_max·Γ), where Γ = ∫γ dt."""
_COLUMNS_AT_ONCE = 1024


class FourthMoments(NamedTuple):
    """Pure numbers for each mode. z is a row's component along it, and r the row's residual.

    Attributes:
        forcing: Var(z·r) over λ·E r², along the mean path. At each knot, or as a spline.
        shared: a/λ, where E z_i²z_k² ≈ a_i·a_k for two different modes.
        own: (E z⁴ − a²)/λ².
        spacing: The distance between knots.
        unevenness: The variance of one row's ‖gradient‖² over its squared mean, at the worst knot.
    """

    forcing: Any
    shared: Any
    own: Any
    spacing: Any
    unevenness: Any

    def as_spline(self) -> FourthMoments:
        """With cubic coefficients of shape (intervals, 4, modes), the highest power first."""
        spline = CubicSpline(np.arange(KNOTS), self.forcing)
        return self._replace(forcing=np.swapaxes(spline.c, 0, 1))


def moments_of(rows: Whitened, start: np.ndarray) -> FourthMoments:
    table, basis = rows.table, rows.basis
    lam = basis.eigenvalues / basis.eigenvalues[-1]
    error = basis.error * np.sqrt(basis.eigenvalues[:, None])
    size = np.sqrt(np.sum(error**2) + basis.noise_std**2) or 1.0
    spacing = np.log1p(CLOCK_RATE * 10 / lam[0]) / (KNOTS - 1)
    decay = np.exp(-lam[:, None] * np.expm1(spacing * np.arange(KNOTS)) / CLOCK_RATE)
    decay[decay < 1e-12] = 0  # Denormal numbers would slow the products down.
    noise, total = np.zeros((KNOTS, len(lam))), np.zeros(KNOTS)
    fourth, with_all = np.zeros((2, len(lam)))
    power_sq = np.zeros(KNOTS)
    chunks, group = table.chunks(start - basis.vectors @ basis.error), _COLUMNS_AT_ONCE // KNOTS
    for z, (_, final) in zip(rows, chunks, strict=True):
        squares = np.zeros((len(z), KNOTS))
        for first in range(0, table.columns, group):
            columns = slice(first, first + group)
            path = (decay[:, None] * error[:, columns, None] / size).reshape(len(lam), -1)
            residuals = (z @ path.astype(z.dtype)).reshape(len(z), -1, KNOTS)
            residuals = residuals + final[:, columns, None] / size
            squares += np.einsum("jck,jck->jk", residuals, residuals)
        z_sq = np.square(z, dtype=float)
        noise += squares.T @ z_sq / table.n
        total += squares.sum(axis=0) / table.n
        fourth += np.einsum("ji,ji->i", z_sq, z_sq) / table.n
        with_all += (norms := z_sq @ lam) @ z_sq / table.n
        power_sq += norms**2 @ squares**2 / table.n
    variance = noise - decay.T**2 * np.sum((error / size) ** 2, axis=1)
    forcing = np.maximum(variance, 0) / np.where(total > 0, total, 1)[:, None]
    shared = _rank_one(lam * np.maximum(with_all - lam * fourth, 0), lam) / lam
    power = noise @ lam
    kurtosis = np.max(power_sq / np.where(power**2 > 0, power**2, np.inf))
    return FourthMoments(forcing, shared, fourth - shared**2, spacing, max(kurtosis - 1, 0.0))


def _rank_one(off_diagonal: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The a whose outer product has these row sums, its diagonal aside."""
    a = guess
    for _ in range(50):
        others = np.append(a.sum() - a[:-1], a[:-1].sum())  # The last may dwarf the rest.
        a = np.sqrt(a * off_diagonal / np.where(others > 0, others, np.inf))
    return a
