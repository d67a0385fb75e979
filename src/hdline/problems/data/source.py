"""Gradients from a table's rows, whose noise comes from the table's own fourth moments.

With N_i the variance of mode i's error and r the mean path's residual, one row's gradient has
the variance

    forcing_i·λ_i·E r² + (E z_i⁴ − a_i² − λ_i²)·N_i + a_i Σ_k a_k N_k
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from hdline.problems.data.moments import CLOCK_RATE, KNOTS, FourthMoments
from hdline.problems.observables import Kind, Observables, Sums
from hdline.problems.sources import AbstractSource, ErrorMoments, PerMode
from hdline.support.numerics import Scalar


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TableSource(AbstractSource):
    """Thresholds are values of γ, exact for the rows, and infinite where they were not found.

    Real runs need neither the fourth moments nor plain SGD's threshold.
    """

    threshold: Scalar
    """For the optimiser that is being run."""
    plain_threshold: Scalar | None = None
    moments: FourthMoments | None = None

    shared_sums: ClassVar = frozenset([("variance", 1), ("shared", 1), ("clock", 0)])

    def noise(self, obs: Observables, error: ErrorMoments) -> PerMode:
        assert error.variance is not None
        return self._from_others(obs.sums) + self.weights_of("power")["variance"] * error.variance

    def gradient_power(self, obs: Observables, p: int) -> Scalar:
        return obs.sums("power", p)

    def weights_of(self, kind: Kind) -> dict[str, ArrayLike]:
        assert self.moments is not None
        if kind == "power":
            own = self.modes.eigenvalues**2 / self.dimension
            return {"variance": own * (self.moments.own - 1), "square": own * self.batch_size}
        if kind in ("variance", "shared"):
            return {"variance": self.moments.shared if kind == "shared" else 1.0}
        return super().weights_of(kind)

    def sums_from(self, carried: Mapping[tuple[Kind, int], Scalar]) -> Sums:
        """Of the gradient's power, the ODE carries only what each mode gives itself."""

        def sums(kind: Kind, p: int) -> Scalar:
            if kind != "power":
                return carried[kind, p]
            return carried[kind, p] + jnp.sum(self.modes.eigenvalues**p * self._from_others(sums))

        return sums

    def _from_others(self, sums: Sums) -> PerMode:
        """The part of each mode's noise that does not depend on its own error."""
        assert self.moments is not None
        (lam, shares, _, _), (spline, shared, _, spacing, _) = self.modes, self.moments
        clock = sums("clock", 0)
        position = jnp.log1p(CLOCK_RATE * jnp.where(clock < 0, 0, clock)) / spacing
        position = jnp.minimum(position, KNOTS - 1)
        knot = jnp.minimum(position.astype(jnp.int32), KNOTS - 2)
        cubic, square, linear, constant = spline[knot]
        offset = position - knot.astype(float)
        forcing = ((cubic * offset + square) * offset + linear) * offset + constant
        residual_sq = sums("ee", 1) - sums("variance", 1) + self.noise_std**2 / self.risk_unit
        return shares * lam * (forcing * residual_sq + shared * sums("shared", 1))
