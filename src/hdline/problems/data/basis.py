"""A table's covariance K = FᵀF/n, its least-squares solution, and held-out risk, by eigenvector."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hdline.problems.data.table import Table
from hdline.problems.modes import Modes
from hdline.support.numerics import Scalar, dot

MAX_RANK = 10_000
MAX_BASIS_ENTRIES = 5 * 10**8


class Basis(NamedTuple):
    """The eigenvectors outside K's null space, by increasing eigenvalue."""

    eigenvalues: Float[np.ndarray, " rank"]
    vectors: Float[np.ndarray, "d rank"]
    error: Float[np.ndarray, "rank columns"]
    teacher: Float[np.ndarray, "rank columns"]
    null_teacher: float
    """The length of the rest of X*, which is the part of X₀ that training never moves."""
    noise_std: float

    def modes(self) -> Modes:
        """The null space, then a mode for each eigenvector and target column."""
        (d, rank), columns = self.vectors.shape, self.error.shape[1]
        return Modes(
            np.append(0, np.repeat(self.eigenvalues, columns)),
            np.append(1 - rank / d, np.full(rank * columns, 1 / (d * columns))),
            np.append(0, self.error),
            np.append(self.null_teacher, self.teacher),
        )


class Quadratic(NamedTuple):
    """A risk as initial + ⟨slope, M⟩ + ½⟨M, curvature·M⟩, where M = X − X₀."""

    initial: Any
    slope: Any
    curvature: Any

    def at(self, move: Array) -> Scalar:
        change = jnp.sum(move * (self.slope + dot(self.curvature, move) / 2))
        return jnp.maximum(self.initial + change, 0)


def check_size(n: int, d: int) -> None:
    if min(n, d) > MAX_RANK or min(n, d) * d > MAX_BASIS_ENTRIES:
        raise ValueError(
            f"A table of {n:,} rows and {d:,} features is too large: the smaller of the two may be "
            f"at most {MAX_RANK:,}, and at most {MAX_BASIS_ENTRIES:.0e} when multiplied by the "
            "features. Use fewer features."
        )


def basis_of(table: Table, start: Float[np.ndarray, "d columns"]) -> Basis:
    n, d = table.n, table.d
    if n >= d:
        at_start = risk_of(table, start)
        eigenvalues, vectors = _eigenpairs(at_start.curvature)
        error = vectors.T @ at_start.slope / eigenvalues[:, None]
    else:  # The rows' Gram matrix is smaller than K, and has the same spectrum.
        rows, residuals = map(np.vstack, zip(*table.chunks(start), strict=True))
        eigenvalues, left = _eigenpairs(rows @ rows.T / n)
        left /= np.sqrt(n * eigenvalues)
        vectors, error = rows.T @ left, left.T @ residuals
    solution, along = start - vectors @ error, vectors.T @ start
    noise_sq = sum(np.sum(residuals**2) for _, residuals in table.chunks(solution)) / n
    null_teacher = float(np.linalg.norm(start - vectors @ along))
    return Basis(eigenvalues, vectors, error, along - error, null_teacher, noise_sq**0.5)


def risk_of(table: Table, start: np.ndarray, vectors: np.ndarray | None = None) -> Quadratic:
    """The table's risk around `start`, for moves along `vectors` or else along the features."""
    size = table.d if vectors is None else vectors.shape[1]
    initial, slope, curvature = 0.0, np.zeros((size, table.columns)), np.zeros((size, size))
    for rows, residuals in table.chunks(start):
        rows = rows if vectors is None else rows @ vectors
        initial += np.sum(residuals**2) / 2
        slope += rows.T @ residuals
        curvature += rows.T @ rows
    curvature /= table.n
    return Quadratic(initial / table.n, slope / table.n, curvature)


def _eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those whose eigenvalue stands above rounding."""
    eigenvalues, vectors = np.linalg.eigh(matrix)
    if eigenvalues[-1] <= 0:
        raise ValueError("features must not all be zero.")
    kept = eigenvalues > max(len(matrix), 32) * np.finfo(float).eps * eigenvalues[-1]
    return eigenvalues[kept], vectors[:, kept]
