"""The exact mean-square threshold of SGD on a table's rows."""

import itertools
from collections.abc import Callable

import numpy as np

from hdline.problems.data.whitened import Whitened

_MAX_ITERATIONS = 200


def exact_threshold(rows: Whitened, batch_size: int) -> float:
    """The constant γ above which the error's second moment C grows.

    A step adds (γB/d)·[−(KC + CK) + (γ/d)·T(C)], where T(C) = mean ffᵀ⟨f, Cf⟩ + (B − 1)KCK. So
    d/γ is the top eigenvalue of T relative to C ↦ KC + CK.
    """
    unit, n = rows.basis.eigenvalues[-1], rows.table.n
    lam = (rows.basis.eigenvalues / unit).astype(rows.dtype)
    harmonic = 1 / (1 / lam + 1 / lam[:, None])
    scale = np.sqrt(harmonic)

    def fourth_moment(weights_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        total = np.zeros_like(scale)
        for z in rows:
            weights = weights_of(z)
            # A matrix times its own transpose takes half the work of any other product.
            for chosen, add in ((weights > 0, np.add), (weights < 0, np.subtract)):
                part = z[chosen]
                part *= np.sqrt(np.abs(weights[chosen, None]))
                add(total, part.T @ part, out=total)
        return scale * total / n

    def apply(moment: np.ndarray) -> np.ndarray:
        upper = scale * (np.triu(moment) + np.triu(moment, 1))
        image = fourth_moment(lambda z: _quadratic_forms(z, upper))
        return image + (batch_size - 1) * harmonic * moment

    def likely_weights(z: np.ndarray) -> np.ndarray:
        """A row that nearly diverges on its own stands out."""
        norms, alone = z**2 @ lam, (z**2 @ np.sqrt(lam)) ** 2 / n
        return norms * (1 + 2 * alone / lam.sum()) ** 2

    guess = fourth_moment(likely_weights)
    guess[-1, -1] += (batch_size - 1) / lam.sum() * np.linalg.norm(guess)
    top = _top_eigenvalue(apply, guess, 1e-7 if rows.dtype == np.float64 else 2e-3)
    return rows.table.d / (top * unit)


def _quadratic_forms(z: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """⟨z_j, upper·z_j⟩ for each row, skipping most of the zeros below the diagonal."""
    edges = np.linspace(0, len(upper), 5).astype(int)
    blocks = (
        np.einsum("ji,ji->j", z[:, :last] @ upper[:last, first:last], z[:, first:last])
        for first, last in itertools.pairwise(edges)
    )
    return np.sum(list(blocks), axis=0)


def _top_eigenvalue(
    apply: Callable[[np.ndarray], np.ndarray], vector: np.ndarray, tolerance: float
) -> float:
    """Lanczos, until the relative residual is small. The value's error is about its square.

    ARPACK would take twice the passes over the rows, since it tests only between restarts.
    """
    vector, previous = vector / np.linalg.norm(vector), 0.0
    diagonal, below, value = [], [0.0], np.nan
    for _ in range(_MAX_ITERATIONS):
        image = apply(vector)
        diagonal.append(float(np.sum(image * vector)))
        image -= diagonal[-1] * vector + below[-1] * previous
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(below[1:], -1))
        value = float(values[-1])
        below.append(float(np.sum(image**2)) ** 0.5)
        if below[-1] * abs(vectors[-1, -1]) <= tolerance * value:
            break
        vector, previous = image / below[-1], vector
    return value
