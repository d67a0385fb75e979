"""Where gradients come from: a problem, reduced to the arrays that an engine is given.

Along the eigenvector of λ, a batch's mean gradient has the mean λ(αE + βX*), whatever the source.
Sources differ in its variance N. They give that as the noise Δ·N, which stays finite as d grows.
The table's source is in `problems/data/source.py`.
"""

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from hdline.losses import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.problems.data.nodes import HeldOut
from hdline.problems.modes import Modes
from hdline.problems.observables import Kind, Observables, Sums
from hdline.problems.problem import Infinite
from hdline.support.checks import Requirements
from hdline.support.numerics import Scalar

PerMode = Float[Array, " modes"]

_VANISHING_STEP = 2.0**-30
"""The length of a step on a continuous spectrum, where an optimiser still has to be given one."""


class ErrorMoments(NamedTuple):
    """Each mode's mean, mean square and variance of the error E. Any may be None if unused."""

    mean: PerMode | None
    square: PerMode
    variance: PerMode | None


# Sources are dataclasses, since making an Equinox module takes a good part of a short prediction.
@dataclass(frozen=True, kw_only=True)
class AbstractSource(abc.ABC):
    """What stays fixed during a run. Its structure does not depend on d.

    `d` is None for a continuous spectrum, and `rows` and `held_out` are None without a table.
    The fields from `optimum` on are filled in by `rescaled`.
    """

    loss: AbstractLoss
    modes: Modes
    noise_std: Scalar
    d: Scalar | None
    batch_size: Scalar
    infinite: tuple[Infinite, ...] = field(default=(), metadata={"static": True})
    rows: Scalar | None = None
    held_out: HeldOut | None = None
    optimum: Scalar | float = 1.0
    eigenvalue_unit: Scalar | float = 1.0
    square_unit: Scalar | float = 1.0
    start: Gaussian | None = None
    requirements: Requirements = field(default_factory=dict)
    is_limit: bool = field(default=False, metadata={"static": True})
    """Whether steps are infinitely short, so that there are no terms in 1/d.

    It is a field because JAX may ignore a dataclass's type when it looks for a compiled program.
    """

    shared_sums: ClassVar[frozenset[tuple[Kind, int]]] = frozenset()
    """The sums over modes that the noise reads, beyond those that the loss reads."""

    @abc.abstractmethod
    def noise(self, obs: Observables, error: ErrorMoments) -> PerMode:
        """Δ·N for each mode."""

    @abc.abstractmethod
    def gradient_power(self, obs: Observables, p: int) -> Scalar:
        """Σ λ_i^p P_i, where P_i is Δ times the mean square of the mode's gradient."""

    def weights_of(self, kind: Kind) -> dict[str, ArrayLike]:
        """The weight of each of a mode's moments in a sum of this kind, before the power of λ."""
        lam, _, _, teacher = self.modes
        return {
            "ee": {"square": 1.0},
            "live": {"square": (lam > 0).astype(float)},
            "es": {"mean": teacher},
            "moved": {"moved": 1.0},
        }[kind]

    def sums_from(self, carried: Mapping[tuple[Kind, int], Scalar]) -> Sums:
        """Every sum, given those that the ODE carries."""
        return lambda kind, p: carried[kind, p]

    def fixed_sum(self, kind: Kind, power: int) -> Scalar:
        """One of the `Sums` that training does not change: "count" or "ss"."""
        values = self.modes.weights if kind == "count" else self.modes.teacher**2
        return jnp.sum(self.modes.eigenvalues**power * values)

    def rescaled(self) -> Self:
        """This source in its own units, with the error measured from the optimum cX*.

        The top eigenvalue is then one, and so is the initial squared error plus the gradient
        noise. Products of several such numbers neither overflow nor underflow. Only the modes are
        rescaled: `noise_std` and `start` stay in the user's units, as a loss needs them.
        """
        lam, weights, error, teacher = self.modes

        def law(error: Array, optimum: Scalar) -> Gaussian:
            ee, es, ss = (jnp.sum(lam * x) for x in (error**2, error * teacher, teacher**2))
            return Gaussian(ee, es, ss, self.noise_std, optimum)

        as_given = law(error, jnp.ones(()))
        optimum = self.loss.optimum(as_given)
        error = error + (1 - optimum) * teacher
        start = law(error, optimum)
        eigenvalue_unit, risk_unit = (
            jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
            for scale in (jnp.max(lam), start.ee + self.loss.fisher(start))
        )
        length = jnp.sqrt(risk_unit / eigenvalue_unit)
        return dataclasses.replace(
            self,
            modes=Modes(lam / eigenvalue_unit, weights, error / length, teacher / length),
            optimum=optimum,
            eigenvalue_unit=eigenvalue_unit,
            square_unit=risk_unit / eigenvalue_unit,
            start=start,
            requirements=self.loss.requirements(as_given),
        )

    @property
    def risk_unit(self) -> Scalar:
        return jnp.multiply(self.eigenvalue_unit, self.square_unit)

    @property
    def dimension(self) -> Scalar:
        if self.d is None:
            raise ValueError(
                "A continuous spectrum has no steps, and so no learning rate for each step. Give "
                "the problem a finite d, or the step size as a rule such as hd.Constant(1.0)."
            )
        return self.d

    @property
    def step_length(self) -> Scalar:
        """Δ = B/d, the time that one step lasts."""
        return self.batch_size / self.dimension

    @property
    def update_length(self) -> Scalar:
        """The time between an optimiser's updates: Δ, or next to none on a continuous spectrum."""
        return jnp.asarray(_VANISHING_STEP) if self.d is None else self.step_length

    def time_of(self, step: Array) -> Array:
        # Dividing last makes step 3 of d = 10 exactly t = 0.3, where a schedule may switch.
        return step * self.batch_size / self.dimension


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LimitSource(AbstractSource):
    """The paper's limit d → ∞, where a mode's noise does not depend on its own error."""

    is_limit: bool = field(default=True, metadata={"static": True})

    def noise(self, obs: Observables, error: ErrorMoments) -> PerMode:
        return _isotropic_noise(self, obs)

    def gradient_power(self, obs: Observables, p: int) -> Scalar:
        return obs.fisher / self.risk_unit * obs.sums("count", p + 1)


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GaussianSource(AbstractSource):
    """Fresh Gaussian samples in d dimensions."""

    def noise(self, obs: Observables, error: ErrorMoments) -> PerMode:
        lam, _, _, teacher = self.modes
        ee, es, ss = self._own_terms(obs, squared_means=-1)
        own = ee * error.square
        if error.mean is not None and not self.loss.residual_only:
            own += es * error.mean * teacher + ss * teacher**2
        return _isotropic_noise(self, obs) + lam**2 * own

    def gradient_power(self, obs: Observables, p: int) -> Scalar:
        own = obs.form(p + 2, *self._own_terms(obs, squared_means=self.batch_size - 1))
        return obs.fisher / self.risk_unit * obs.sums("count", p + 1) + own

    def _own_terms(self, obs: Observables, squared_means: ArrayLike) -> tuple[Scalar, ...]:
        """The factors of λ²E², λ²EX* and λ²X*² in one sample's mean squared gradient, over d.

        The squared mean gradient is added `squared_means` times. Taking it away once leaves the
        variance, and adding it B − 1 times gives the mean square for a batch.
        """
        (j_ee, j_es, j_ss), (alpha, beta) = obs.fisher_hessian, obs.drift
        return (
            (j_ee + squared_means * alpha**2) / self.dimension,
            2 * (j_es + squared_means * alpha * beta) / self.dimension,
            (j_ss + squared_means * beta**2) / self.dimension,
        )


def _isotropic_noise(source: AbstractSource, obs: Observables) -> PerMode:
    return source.modes.weights * source.modes.eigenvalues * (obs.fisher / source.risk_unit)
