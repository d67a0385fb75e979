"""A problem in the form that both engines run."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.checks import (
    COUNT,
    NON_NEGATIVE,
    Requirements,
    as_argument,
    check_parameters,
    check_scalar,
    check_times,
    check_type,
)
from hdline.losses import AbstractLoss, LeastSquares
from hdline.numerics import Scalar, epsilon
from hdline.observables import Gaussian, Infinite, Kind, Setting
from hdline.problems.modes import Modes, has_concrete_arrays
from hdline.problems.problem import Problem
from hdline.problems.stability import noise_gain, self_coupling
from hdline.rules import AbstractRule, Constant


def check_inputs(problem: Problem, rule: AbstractRule, times: Any, batch_size: Any) -> Array | bool:
    """Raise for bad concrete inputs to an engine; say whether the traced ones are good."""
    check_type("problem", problem, Problem, "hd.problems.isotropic(d=100)")
    check_type("rule", rule, AbstractRule, "hd.AdaGradNorm(b=1.0, eta=1.0)")
    # Concrete arrays are checked once, when their modes are built.
    good = has_concrete_arrays(problem) or problem.check_arrays()
    good &= check_scalar("noise_std", problem.noise_std, NON_NEGATIVE)
    good &= check_scalar("batch_size", batch_size, COUNT)
    return good & check_times(times) & check_parameters(rule) & check_parameters(problem.loss)


class Source(eqx.Module):
    """A problem's modes and scalars, whose structure does not depend on d."""

    loss: AbstractLoss
    modes: Modes
    noise_std: Scalar
    d: Scalar | None
    batch_size: Scalar
    is_limit: bool = eqx.field(static=True)
    infinite: tuple[Infinite, ...] = eqx.field(static=True)

    def __init__(self, problem: Problem, modes: Modes, batch_size: Any, *, is_limit: bool) -> None:
        self.loss = problem.loss
        self.modes = modes
        self.noise_std = as_argument(problem.noise_std)
        self.d = None if problem.d is None else as_argument(problem.d)
        self.batch_size = as_argument(batch_size)
        self.is_limit = is_limit
        self.infinite = problem.infinite


class Model(eqx.Module):
    """A `Source` in units of its own scale, with the error measured from the optimum cX*.

    The squared error Σ λ_i E_i² and the gradient noise add up to one at the start.
    """

    setting: Setting
    modes: Modes
    start: Gaussian
    requirements: Requirements

    def __init__(self, source: Source) -> None:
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

    def must_diverge(self, rule: AbstractRule) -> Bool[Array, ""]:
        """Whether the rule is known to diverge, however slowly."""
        if not (isinstance(rule, Constant) and isinstance(self.setting.loss, LeastSquares)):
            return jnp.asarray(False)
        excited = jnp.any(self.modes.eigenvalues * self.modes.error != 0)
        gain = noise_gain(self.modes, self.coupling, rule.step_size * self.setting.eigenvalue_unit)
        return (gain > 1 + 100 * epsilon()) & (excited | (self.setting.noise_std > 0))
