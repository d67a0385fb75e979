"""A problem in the form that both engines run."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.checks import Requirements
from hdline.losses import LeastSquares
from hdline.numerics import Scalar, epsilon
from hdline.observables import Gaussian, Kind, Setting
from hdline.problems.data.moments import Moments
from hdline.problems.data.nodes import HeldOut
from hdline.problems.modes import Modes
from hdline.problems.source import Source
from hdline.problems.stability import noise_gain, self_coupling, threshold
from hdline.rules import AbstractRule, Constant


class Model(eqx.Module):
    """A `Source` in units of its own scale, with the error measured from the optimum cX*.

    The squared error Σ λ_i E_i² and the gradient noise add up to one at the start.
    """

    setting: Setting
    modes: Modes
    start: Gaussian
    requirements: Requirements
    moments: Moments | None
    held_out: HeldOut | None
    exact_threshold: Scalar | None

    def __init__(self, source: Source) -> None:
        self.moments, self.held_out = source.moments, source.held_out
        self.exact_threshold = source.threshold
        lam, weights, error, teacher = source.modes

        def law(error: Array, optimum: Scalar) -> Gaussian:
            ee, es, ss = (jnp.sum(lam * x) for x in (error**2, error * teacher, teacher**2))
            return Gaussian(ee, es, ss, source.noise_std, optimum)

        optimum = source.loss.optimum(law(error, jnp.ones(())))
        self.requirements = source.loss.requirements(law(error, jnp.ones(())))
        error = error + (1 - optimum) * teacher
        self.start = start = law(error, optimum)
        eigenvalue_unit, risk_unit = (
            jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
            for scale in (jnp.max(lam), start.ee + source.loss.fisher(start))
        )
        self.setting = Setting(
            loss=source.loss,
            noise_std=source.noise_std,
            optimum=optimum,
            d=source.d,
            batch_size=source.batch_size,
            eigenvalue_unit=eigenvalue_unit,
            square_unit=risk_unit / eigenvalue_unit,
            is_limit=source.is_limit,
            infinite=source.infinite,
            from_rows=source.threshold is not None,
        )
        length = jnp.sqrt(self.setting.square_unit)
        self.modes = Modes(lam / eigenvalue_unit, weights, error / length, teacher / length)

    def fixed_sum(self, kind: Kind, power: int) -> Scalar:
        """One of the `Sums` that training does not change: "count" or "ss"."""
        values = self.modes.weights if kind == "count" else self.modes.teacher**2
        return jnp.sum(self.modes.eigenvalues**power * values)

    @property
    def coupling(self) -> Any:
        return self_coupling(self.setting.d, self.setting.batch_size, self.setting.is_limit)

    def threshold(self) -> Scalar:
        """The largest stable constant γ for least squares, in the user's units."""
        if self.exact_threshold is not None:
            return self.exact_threshold
        return threshold(self.modes, self.coupling) / self.setting.eigenvalue_unit

    def must_diverge(self, rule: AbstractRule) -> Bool[Array, ""]:
        """Whether the rule is known to diverge, however slowly."""
        if not (isinstance(rule, Constant) and isinstance(self.setting.loss, LeastSquares)):
            return jnp.asarray(False)
        excited = jnp.any(self.modes.eigenvalues * self.modes.error != 0)
        if self.exact_threshold is None:
            rate = rule.step_size * self.setting.eigenvalue_unit
            is_above = noise_gain(self.modes, self.coupling, rate) > 1 + 100 * epsilon()
        else:
            is_above = rule.step_size > self.exact_threshold
        return is_above & (excited | (self.setting.noise_std > 0))
