"""A learning problem on Gaussian data."""

from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from hdline.losses import AbstractLoss
from hdline.support.checks import FINITE, NON_NEGATIVE, POSITIVE, as_floats, check, check_type
from hdline.support.numerics import Scalar, dot, is_traced

Vector = Any
"""Anything that NumPy or JAX reads as an array of real numbers."""

Infinite = Literal["distance", "second moment"]

MAX_DIMENSION = 10**8


@final
class Problem(eqx.Module):
    """Minimise E f(⟨a, X⟩, ⟨a, X*⟩, ε) over X, for a ~ N(0, K) and ε ~ N(0, noise_std²).

    Args:
        loss: f.
        eigenvalues: K's d eigenvalues λ_i, in any order.
        teacher: X*, in K's eigenbasis.
        start: X₀, in K's eigenbasis. None is zero.
        noise_std: ω, the standard deviation of the noise.
        weights: For a continuous spectrum only. The eigenvalues are then quadrature nodes, each
            standing for this share of the dimensions and carrying that share of X* and X₀.
        infinite: Which of "distance" (‖X₀ − X*‖) and "second moment" (Tr K²/d) are infinite
            for the continuous spectrum, though finite for its quadrature.
        is_rotated: Whether the model's own coordinates are other than K's eigenvectors. An
            optimiser that is not linear in the gradient can then not be run.
    """

    loss: AbstractLoss
    eigenvalues: Float[Array, " d"]
    teacher: Float[Array, " d"]
    start: Float[Array, " d"]
    noise_std: Scalar
    weights: Float[Array, " d"] | None
    is_limit: bool = eqx.field(static=True)
    infinite: tuple[Infinite, ...] = eqx.field(static=True)
    is_rotated: bool = eqx.field(static=True)

    def __init__(
        self,
        loss: AbstractLoss,
        eigenvalues: Vector,
        teacher: Vector,
        start: Vector | None = None,
        noise_std: ArrayLike = 0.0,
        *,
        weights: Vector | None = None,
        infinite: tuple[Infinite, ...] = (),
        is_rotated: bool = False,
    ) -> None:
        self.loss = loss
        self.eigenvalues = as_floats(eigenvalues, "eigenvalues")
        self.teacher = as_floats(teacher, "teacher")
        self.start = as_floats(np.zeros(self.teacher.shape) if start is None else start, "start")
        self.noise_std = as_floats(noise_std, "noise_std")
        self.weights = None if weights is None else as_floats(weights, "weights")
        self.is_limit = weights is not None
        self.infinite, self.is_rotated = infinite, is_rotated

    def __check_init__(self) -> None:
        check_type("loss", self.loss, AbstractLoss, "hd.LeastSquares()")
        check("noise_std", self.noise_std, NON_NEGATIVE)
        self.check_arrays()

    def check_arrays(self) -> Array | bool:
        """Raise if the arrays are concrete and bad; say whether traced ones are good."""
        shape = np.shape(self.eigenvalues)
        if len(shape) != 1 or not 1 <= shape[0] <= MAX_DIMENSION:
            hint = " For a matrix, use Problem.from_covariance." if len(shape) == 2 else ""
            raise ValueError(
                f"eigenvalues must be a vector of 1 to {MAX_DIMENSION:,} numbers, "
                f"but it has shape {shape}.{hint}"
            )
        good = check("eigenvalues", self.eigenvalues, NON_NEGATIVE)
        for name, domain in (("teacher", FINITE), ("start", FINITE), ("weights", POSITIVE)):
            if (values := getattr(self, name)) is None:
                continue
            if np.shape(values) != shape:
                raise ValueError(
                    f"{name} must have the eigenvalues' shape {shape}, "
                    f"but it has shape {np.shape(values)}."
                )
            good &= check(name, values, domain)
        return good

    @classmethod
    def from_covariance(
        cls,
        loss: AbstractLoss,
        covariance: Vector,
        teacher: Vector,
        start: Vector | None = None,
        noise_std: ArrayLike = 0.0,
    ) -> Problem:
        """A problem from a dense K, with `teacher` and `start` in the same basis as K."""
        check("covariance", covariance, FINITE)
        shape = np.shape(covariance)
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(f"covariance must be a square matrix, but it has shape {shape}.")
        eigenvalues, basis = _eigendecomposition(covariance)

        def rotate(name: str, vector: Vector) -> Vector:
            check(name, vector, FINITE)
            if np.shape(vector) != shape[:1]:
                raise ValueError(
                    f"{name} must have shape {shape[:1]} to match the covariance, "
                    f"but it has shape {np.shape(vector)}."
                )
            if is_traced(vector, basis):
                return dot(as_floats(vector), as_floats(basis))
            return np.asarray(vector, float) @ basis

        start = None if start is None else rotate("start", start)
        return cls(loss, eigenvalues, rotate("teacher", teacher), start, noise_std, is_rotated=True)

    @property
    def d(self) -> int | None:
        """The dimension, or None for a continuous spectrum."""
        return self.eigenvalues.shape[-1] if self.weights is None else None

    def limit(self) -> Problem:
        """The same problem without its terms in 1/d, for which `predict` gives the paper's ODE."""
        return self._as_limit(True)

    def finite(self) -> Problem:
        """The problem that this is the limit of. A continuous spectrum stays as it is."""
        return self._as_limit(self.weights is not None)

    def _as_limit(self, is_limit: bool) -> Problem:
        # Equinox would hold on to a `copy.copy` for ever, as a module still being built.
        other = jax.tree.map(lambda leaf: leaf, self)
        object.__setattr__(other, "is_limit", is_limit)
        return other


def _eigendecomposition(covariance: Vector) -> tuple[Vector, Vector]:
    """Eigenvalues in decreasing order, with those that rounding made negative set to zero."""
    if is_traced(covariance):
        covariance = as_floats(covariance)
        eigenvalues, basis = jnp.linalg.eigh(covariance)
        where = jnp.where
    else:
        covariance = np.asarray(covariance)
        eigenvalues, basis = np.linalg.eigh(covariance.astype(float))
        where = np.where
    # Generous, since a covariance has often been through single precision or a text file.
    tolerance = 1e-5 * abs(eigenvalues).max()
    asymmetry = abs(covariance - covariance.T).max()
    if not is_traced(covariance):
        if asymmetry > tolerance:
            raise ValueError(f"covariance must be symmetric, but K − Kᵀ reaches {asymmetry:g}.")
        if eigenvalues[0] < -tolerance:
            raise ValueError(
                "covariance must be positive semi-definite, "
                f"but it has the eigenvalue {eigenvalues[0]:g}."
            )
    eigenvalues = where((eigenvalues < 0) & (eigenvalues >= -tolerance), 0, eigenvalues)
    return where(asymmetry > tolerance, np.nan, eigenvalues)[::-1], basis[:, ::-1]
