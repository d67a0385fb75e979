"""What a step-size rule may read, computed the same way in both engines."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.numerics import Scalar, ratio

if TYPE_CHECKING:
    from hdline.losses import AbstractLoss

Infinite = Literal["distance", "second moment"]
Kind = Literal["count", "ee", "es", "ss", "moved", "power"]
Sums = Callable[[Kind, int], Scalar]
"""`sums(kind, p)` is Σ λ_i^p x_i in a `Setting`'s units, where x_i is the mode's share of the
dimensions, E_i², E_i X*_i, X*_i², (X_i − X₀_i)² or, on data, the gradient power P_i. The error
E is X − cX*."""


class Gaussian(NamedTuple):
    """The law of one sample, as a loss sees it.

    The target s = ⟨a, X*⟩ and the error e = ⟨a, X − cX*⟩ are jointly normal with covariance
    [[ee, es], [es, ss]], so the model's output is x = c·s + e. The noise is independent of both.
    `optimum` is c, which is 1 unless the loss says otherwise.
    """

    ee: Scalar
    es: Scalar
    ss: Scalar
    noise_std: Scalar
    optimum: Scalar

    def against_label(self) -> tuple[Scalar, Scalar, Scalar]:
        """The covariance entries δδ, δy and yy of the noisy target y = s + ε and δ = x − y."""
        offset, noise = self.optimum - 1, self.noise_std**2
        gap = self.ee + 2 * offset * self.es + offset**2 * self.ss + noise
        return gap, self.es + offset * self.ss - noise, self.ss + noise


class Setting(eqx.Module):
    """What stays fixed during a run.

    The engines measure eigenvalues in `eigenvalue_unit` and squared lengths in `square_unit`, so
    that products of several neither overflow nor underflow. `d` is None for a continuous spectrum.
    """

    loss: "AbstractLoss"
    noise_std: Scalar
    optimum: Scalar
    d: Scalar | None
    batch_size: Scalar
    eigenvalue_unit: Scalar
    square_unit: Scalar
    is_limit: bool = eqx.field(static=True)
    infinite: tuple[Infinite, ...] = eqx.field(static=True)
    from_rows: bool = eqx.field(static=True, default=False)
    """Whether samples are a table's rows, so that the loss's means do not give their noise."""

    @property
    def risk_unit(self) -> Scalar:
        return self.eigenvalue_unit * self.square_unit

    @property
    def dimension(self) -> Scalar:
        if self.d is None:
            raise ValueError("A continuous spectrum has no steps: give the problem a finite d.")
        return self.d

    @property
    def step_length(self) -> Scalar:
        """Δ = B/d, the time that one step lasts."""
        return self.batch_size / self.dimension

    def time_of(self, step: Array) -> Array:
        # Dividing last makes step 3 of d = 10 exactly t = 0.3, where a schedule may switch.
        return step * self.batch_size / self.dimension


class Observables:
    """The state of training at one moment. Each quantity is computed only if it is read."""

    def __init__(self, setting: Setting, sums: Sums, t: Scalar, step: Scalar | None = None) -> None:
        self.setting = setting
        self.t = t
        self._sums = sums
        self._step = step

    @property
    def step(self) -> Scalar:
        """The number of steps taken, which is fractional along the ODE."""
        return self.t / self.setting.step_length if self._step is None else self._step

    @cached_property
    def gaussian(self) -> Gaussian:
        """Σ, the covariance of a sample's error and target."""
        return self._gaussian(self._sums("es", 1), self._sums("ss", 1))

    @cached_property
    def risk(self) -> Scalar:
        return self.setting.loss.risk(self._seen_by_loss)

    @cached_property
    def excess_risk(self) -> Scalar:
        return self.setting.loss.excess_risk(self._seen_by_loss)

    @cached_property
    def fisher(self) -> Scalar:
        """I = E f′²."""
        return self.setting.loss.fisher(self._seen_by_loss)

    @cached_property
    def drift(self) -> tuple[Scalar, Scalar]:
        """α and β: the mean gradient is K(αE + βX*), and α is the mean curvature of the loss."""
        return self.setting.loss.drift(self._seen_by_loss)

    @property
    def gram(self) -> Float[Array, "2 2"]:
        """The inner products of X and X*: [[‖X‖², ⟨X, X*⟩], [⟨X, X*⟩, ‖X*‖²]]."""
        sums = (self._sums(kind, 0) for kind in ("ee", "es", "ss"))
        return iterate_moments(self.setting, *sums)

    @property
    def distance_sq(self) -> Scalar:
        """‖X − X*‖²."""
        offset = self.setting.optimum - 1
        value = self.setting.square_unit * self._form(0, 1, 2 * offset, offset**2)
        return jnp.full_like(value, jnp.inf) if "distance" in self.setting.infinite else value

    @property
    def moved_sq(self) -> Scalar:
        """‖X − X₀‖²."""
        return self.setting.square_unit * self._sums("moved", 0)

    @property
    def grad_power(self) -> Scalar:
        """G = E‖g‖²/(Bd) at this state."""
        return self._power(0) * self.setting.risk_unit * self.setting.eigenvalue_unit

    @property
    def polyak_step(self) -> Scalar:
        """The γ that lowers ‖X − X*‖² fastest. Any γ below twice this lowers it."""
        (alpha, beta), offset = self.drift, self.setting.optimum - 1
        progress = self._form(1, alpha, beta + alpha * offset, beta * offset)
        return ratio(jnp.maximum(progress, 0), self._power(0)) / self.setting.eigenvalue_unit

    @property
    def line_search_step(self) -> Scalar:
        """The γ that lowers the risk fastest. Any γ below twice this lowers it."""
        alpha, beta = self.drift
        progress = self._form(2, alpha**2, 2 * alpha * beta, beta**2)
        return ratio(progress, alpha * self._power(1)) / self.setting.eigenvalue_unit

    @cached_property
    def finite_size_terms(self) -> tuple[Scalar, Scalar, Scalar]:
        """The factors of λ²E², λ²EX* and λ²X*² in a mode's gradient power P at finite d."""
        j_ee, j_es, j_ss = self.setting.loss.fisher_hessian(self._seen_by_loss)
        (alpha, beta), others, d = self.drift, self.setting.batch_size - 1, self.setting.dimension
        return (
            (j_ee + others * alpha**2) / d,
            2 * (j_es + others * alpha * beta) / d,
            (j_ss + others * beta**2) / d,
        )

    def _power(self, p: int) -> Scalar:
        """Σ λ_i^p P_i."""
        if self.setting.from_rows:
            return self._sums("power", p)
        power = self.fisher / self.setting.risk_unit * self._sums("count", p + 1)
        if self.setting.is_limit:
            return power
        return power + self._form(p + 2, *self.finite_size_terms)

    def _form(self, p: int, ee: Scalar | float, es: Scalar, ss: Scalar) -> Scalar:
        """Σ λ_i^p (ee·E_i² + es·E_i X*_i + ss·X*_i²), for a form that the loss gives."""
        total = ee * self._sums("ee", p)
        if self.setting.loss.residual_only:
            return total
        return total + es * self._sums("es", p) + ss * self._sums("ss", p)

    @cached_property
    def _seen_by_loss(self) -> Gaussian:
        if self.setting.loss.residual_only:
            return self._gaussian(jnp.zeros(()), jnp.zeros(()))
        return self.gaussian

    def _gaussian(self, es: Scalar, ss: Scalar) -> Gaussian:
        setting, ee = self.setting, self._sums("ee", 1)
        # A solver's trial stage can overshoot zero.
        ee = jnp.where(ee < 0, 0, ee)
        unit = setting.risk_unit
        return Gaussian(unit * ee, unit * es, unit * ss, setting.noise_std, setting.optimum)


def iterate_moments(setting: Setting, ee: Array, es: Array, ss: Array) -> Float[Array, "... 2 2"]:
    """Turn second moments of (E, X*) in the setting's units into those of (X, X*)."""
    c = setting.optimum.astype(ee.dtype)
    xx, xs = ee + 2 * c * es + c**2 * ss, es + c * ss
    rows = jnp.stack([xx, xs], axis=-1), jnp.stack([xs, jnp.broadcast_to(ss, xs.shape)], axis=-1)
    return setting.square_unit.astype(ee.dtype) * jnp.stack(rows, axis=-2)


def statistics_of(
    setting: Setting, profiles: dict[str, Array], moments: tuple[Array, Array, Array]
) -> dict[str, Float[Array, "2 2"]]:
    """(1/d) Σ p(λ_i) V_i for each profile p, from each mode's E², EX* and X*²."""
    return {
        name: iterate_moments(setting, *(jnp.sum(p * x.astype(p.dtype)) for x in moments))
        for name, p in profiles.items()
    }
