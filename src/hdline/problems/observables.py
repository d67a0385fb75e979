"""What a step-size rule may read, computed the same way in both engines."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.losses.law import Gaussian
from hdline.support.numerics import Scalar, ratio, root

if TYPE_CHECKING:
    from hdline.problems.sources import AbstractSource

Kind = Literal["count", "ee", "es", "ss", "live", "moved", "power", "variance", "shared", "clock"]
Sums = Callable[[Kind, int], Scalar]
"""`sums(kind, p)` is Σ λ_i^p x_i in a source's units. With the error E = X − cX*, x_i is:

count       the mode's share of the dimensions
ee, es, ss  E_i², E_i X*_i and X*_i²
live        E_i² outside K's null space
moved       (X_i − X₀_i)²

The other kinds are a table's: the gradient power P_i, the variance of E_i, and that times the
mode's share in the other modes' noise. Its "clock" is no sum, but Γ = ∫γ dt.
"""


class Batch(NamedTuple):
    """What a rule may know of the batch in hand. The mean loss is computed only if it is read."""

    grad_power: Scalar
    loss: Callable[[], Scalar]


class Observables:
    """The state of training at one moment. Each quantity is computed only if it is read."""

    peak: Scalar | None = None
    """The running maximum of what the rule watches."""
    _batch: Batch | None = None

    def __init__(
        self, source: "AbstractSource", sums: Sums, t: Scalar, step: Scalar | None = None
    ) -> None:
        self.source, self.sums, self.t, self._step = source, sums, t, step

    def given(self, batch: Batch, peak: Scalar | None) -> Self:
        """The same state, as a rule sees it during a step."""
        during = copy.copy(self)
        during._batch, during.peak = batch, peak
        return during

    @property
    def mean_batch(self) -> Batch:
        return Batch(self.mean_grad_power, lambda: self.risk)

    @property
    def grad_power(self) -> Scalar:
        """‖g‖²/(Bd), for the summed gradient g of the batch in hand."""
        return (self._batch or self.mean_batch).grad_power

    @property
    def batch_grad_norm(self) -> Scalar:
        """‖g‖/B, the norm of the batch's mean gradient, as a training loop logs it."""
        return root(self.grad_power / self.source.step_length)

    @property
    def batch_loss(self) -> Scalar:
        """The mean loss on the batch in hand."""
        return self.risk if self._batch is None else self._batch.loss()

    @property
    def step(self) -> Scalar:
        """The number of steps taken, which is fractional along the ODE."""
        return self.t / self.source.step_length if self._step is None else self._step

    @cached_property
    def gaussian(self) -> Gaussian:
        """Σ, the covariance of a sample's error and target."""
        return self._gaussian(self.sums("es", 1), self.sums("ss", 1))

    @cached_property
    def risk(self) -> Scalar:
        return self.source.loss.risk(self._seen_by_loss)

    @cached_property
    def excess_risk(self) -> Scalar:
        return self.source.loss.excess_risk(self._seen_by_loss)

    @cached_property
    def fisher(self) -> Scalar:
        """I = E f′²."""
        return self.source.loss.fisher(self._seen_by_loss)

    @cached_property
    def drift(self) -> tuple[Scalar, Scalar]:
        """α and β: the mean gradient is K(αE + βX*), and α is the mean curvature of the loss."""
        return self.source.loss.drift(self._seen_by_loss)

    @property
    def gram(self) -> Float[Array, "2 2"]:
        """The inner products of X and X*: [[‖X‖², ⟨X, X*⟩], [⟨X, X*⟩, ‖X*‖²]]."""
        sums = (self.sums(kind, 0) for kind in ("ee", "es", "ss"))
        return iterate_moments(self.source, *sums)

    @property
    def distance_sq(self) -> Scalar:
        """‖X − X*‖²."""
        offset = self.source.optimum - 1
        value = self.source.square_unit * self.form(0, 1, 2 * offset, offset**2)
        return jnp.full_like(value, jnp.inf) if "distance" in self.source.infinite else value

    @property
    def moved_sq(self) -> Scalar:
        """‖X − X₀‖²."""
        return self.source.square_unit * self.sums("moved", 0)

    @property
    def mean_grad_power(self) -> Scalar:
        """G = E‖g‖²/(Bd) at this state."""
        return (
            self.source.gradient_power(self, 0)
            * self.source.risk_unit
            * self.source.eigenvalue_unit
        )

    @property
    def polyak_step(self) -> Scalar:
        """The γ that lowers ‖X − X*‖² fastest. Any γ below twice this lowers it."""
        (alpha, beta), offset = self.drift, self.source.optimum - 1
        progress = self.form(1, alpha, beta + alpha * offset, beta * offset)
        power = self.source.gradient_power(self, 0)
        return ratio(jnp.maximum(progress, 0), power) / self.source.eigenvalue_unit

    @property
    def line_search_step(self) -> Scalar:
        """The γ that lowers the risk fastest. Any γ below twice this lowers it."""
        alpha, beta = self.drift
        progress = self.form(2, alpha**2, 2 * alpha * beta, beta**2)
        power = self.source.gradient_power(self, 1)
        return ratio(progress, alpha * power) / self.source.eigenvalue_unit

    @cached_property
    def fisher_hessian(self) -> tuple[Scalar, Scalar, Scalar]:
        """J_ee, J_es and J_ss, the mean Hessian of f′² in the error and the target."""
        return self.source.loss.fisher_hessian(self._seen_by_loss)

    def form(self, p: int, ee: Scalar | float, es: Scalar | float, ss: Scalar | float) -> Scalar:
        """Σ λ_i^p (ee·E_i² + es·E_i X*_i + ss·X*_i²), for a form that the loss gives."""
        total = ee * self.sums("ee", p)
        if self.source.loss.residual_only:
            return total
        return total + es * self.sums("es", p) + ss * self.sums("ss", p)

    @cached_property
    def _seen_by_loss(self) -> Gaussian:
        if self.source.loss.residual_only:
            return self._gaussian(jnp.zeros(()), jnp.zeros(()))
        return self.gaussian

    def _gaussian(self, es: Scalar, ss: Scalar) -> Gaussian:
        source, ee = self.source, self.sums("ee", 1)
        # A solver's trial stage can overshoot zero.
        ee = jnp.where(ee < 0, 0, ee)
        unit = source.risk_unit
        return Gaussian(
            unit * ee, unit * es, unit * ss, source.noise_std, jnp.asarray(source.optimum)
        )


def iterate_moments(
    source: "AbstractSource", ee: Array, es: Array, ss: Array
) -> Float[Array, "... 2 2"]:
    """Turn second moments of (E, X*) in the source's units into those of (X, X*)."""
    c = jnp.asarray(source.optimum, ee.dtype)
    xx, xs = ee + 2 * c * es + c**2 * ss, es + c * ss
    rows = jnp.stack([xx, xs], axis=-1), jnp.stack([xs, jnp.broadcast_to(ss, xs.shape)], axis=-1)
    return jnp.asarray(source.square_unit, ee.dtype) * jnp.stack(rows, axis=-2)


def statistics_of(
    source: "AbstractSource", profiles: dict[str, Array], moments: tuple[Array, Array, Array]
) -> dict[str, Float[Array, "2 2"]]:
    """(1/d) Σ p(λ_i) V_i for each profile p, from each mode's E², EX* and X*²."""
    return {
        name: iterate_moments(source, *(jnp.sum(p * x.astype(p.dtype)) for x in moments))
        for name, p in profiles.items()
    }
