"""The exact mean-square threshold of an optimiser on a table's rows.

The error's second moment C feeds the gradient's, through mean ffᵀ⟨f, Cf⟩ over the rows f.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
lazy from scipy.optimize import brentq

from hdline.problems.data.whitened import Whitened

_MAX_ITERATIONS = 200

Matrix = Float[np.ndarray, "rank rank"]


def exact_threshold(rows: Whitened, batch_size: int) -> float:
    """The constant γ above which plain SGD's C grows.

    A step adds (γB/d)·[−(KC + CK) + (γ/d)·T(C)], where T(C) = mean ffᵀ⟨f, Cf⟩ + (B − 1)KCK. So
    d/γ is the top eigenvalue of T relative to C ↦ KC + CK, and no search over γ is needed.
    """
    unit = rows.basis.eigenvalues[-1]
    lam = rows.basis.eigenvalues / unit
    return rows.table.d / (_feedback(rows, 1 / (1 / lam + 1 / lam[:, None]), batch_size - 1) * unit)


def threshold_with_memory(
    rows: Whitened,
    batch_size: int,
    coefficients: Callable[[float], Sequence[np.ndarray]],
    guess: float,
) -> float:
    """The same for an optimiser whose step at γ adds A·z + b·ḡ. `coefficients(γ)` gives A and b.

    It is the γ at which C ↦ G ∘ (mean ffᵀ⟨f, Cf⟩ − KCK)/B has the top eigenvalue 1. G_il sums,
    over all later steps, the product of two modes' responses to a unit of gradient.
    """
    lam = rows.basis.eigenvalues

    @functools.cache
    def log_gain(log_step_size: float) -> float:
        """Kept within ±2, so that the search can do arithmetic on an unstable mode's."""
        overlaps = _overlaps(lam, *coefficients(np.exp(log_step_size)))
        gain = np.inf if overlaps is None else _feedback(rows, overlaps, -1) / batch_size
        return float(np.log(np.clip(gain, np.exp(-2), np.exp(2))))

    # The gain grows at least as fast as γ, so dividing γ by it soon passes the threshold.
    near = float(np.log(guess))
    for _ in range(_MAX_ITERATIONS):
        far = near - 1.01 * log_gain(near) - np.copysign(1e-6, log_gain(near))
        if log_gain(near) * log_gain(far) <= 0:
            tolerance = 1e-8 if rows.dtype == np.float64 else 1e-4
            return float(np.exp(np.asarray(brentq(log_gain, near, far, xtol=tolerance))))
        near = far
    return np.inf


def _overlaps(lam: np.ndarray, matrix: np.ndarray, kick: np.ndarray) -> Matrix | None:
    """λ_i·λ_l·G_il, or None if a mode is unstable even with no noise."""
    change = np.tile(matrix, (len(lam), 1, 1))
    change[:, :, 0] += lam[:, None] * kick
    # A mode's response k steps on is Σ amount·(1 + root)^k, so products sum as geometric series.
    roots, vectors = np.linalg.eig(change)
    if np.any(2 * np.real(roots) + np.abs(roots) ** 2 > 1e-14):
        return None
    amounts = lam[:, None] * vectors[:, 0] * np.linalg.solve(vectors, kick)
    total = np.zeros((len(lam), len(lam)))
    for a, b in itertools.product(range(len(kick)), repeat=2):
        decay = -(roots[:, a, None] + roots[:, b] + np.outer(roots[:, a], roots[:, b]))
        products = np.outer(amounts[:, a], amounts[:, b])
        total += np.real(products / np.where(decay == 0, np.inf, decay))
    # Modes that ring against each other could give a negative entry. Its size is on the safe side.
    return np.abs(total)


def _feedback(rows: Whitened, response: Matrix, means: int) -> float:
    """The top eigenvalue of C ↦ response ∘ (mean zzᵀ⟨z, Cz⟩ + means·C), for whitened rows z."""
    n, response = rows.table.n, response.astype(rows.dtype)
    scale, diagonal = np.sqrt(response), 2 * np.diag(response)

    def fourth_moment(weights_of: Callable[[np.ndarray], np.ndarray]) -> Matrix:
        total = np.zeros_like(scale)
        for z in rows:
            weights = weights_of(z)
            # A matrix times its own transpose takes half the work of any other product.
            for chosen, add in ((weights > 0, np.add), (weights < 0, np.subtract)):
                part = z[chosen]
                part *= np.sqrt(np.abs(weights[chosen, None]))
                add(total, part.T @ part, out=total)
        return scale * total / n

    def apply(moment: Matrix) -> Matrix:
        upper = scale * (np.triu(moment) + np.triu(moment, 1))
        return fourth_moment(lambda z: _quadratic_forms(z, upper)) + means * response * moment

    def likely_weights(z: np.ndarray) -> np.ndarray:
        """A row that nearly diverges on its own stands out."""
        norms, alone = z**2 @ diagonal, (z**2 @ np.sqrt(diagonal)) ** 2 / n
        return norms * (1 + 2 * alone / diagonal.sum()) ** 2

    guess = fourth_moment(likely_weights)
    guess[-1, -1] += max(means, 0) / diagonal.sum() * np.linalg.norm(guess)
    return _top_eigenvalue(apply, guess, 1e-7 if rows.dtype == np.float64 else 2e-3)


def _quadratic_forms(z: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """⟨z_j, upper·z_j⟩ for each row, skipping most of the zeros below the diagonal."""
    edges = np.linspace(0, len(upper), 5).astype(int)
    blocks = (
        np.einsum("ji,ji->j", z[:, :last] @ upper[:last, first:last], z[:, first:last])
        for first, last in itertools.pairwise(edges)
    )
    return np.stack(list(blocks)).sum(axis=0)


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
        if below[-1] * abs(vectors[-1, -1]) <= tolerance * abs(value):
            break
        vector, previous = image / below[-1], vector
    return value
