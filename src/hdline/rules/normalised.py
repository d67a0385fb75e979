"""Rules that divide by the root of accumulated squared gradient norms."""

from typing import Any, final

import jax.numpy as jnp

from hdline.problems.observables import Observables
from hdline.rules.base import AbstractRule
from hdline.support.checks import NON_NEGATIVE, Parameter, Requirements, parameter
from hdline.support.numerics import Scalar, epsilon, ratio, root


@final
class AdaGradNorm(AbstractRule):
    """γ = η/√A, where A starts at b² and gains ‖g‖²/d² at each step."""

    b: Parameter = parameter(unit="gradient")
    eta: Parameter = parameter(NON_NEGATIVE, unit="distance")

    def init(self) -> Scalar:
        return self.b**2

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Scalar:
        return grad_power

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return ratio(self.eta, root(state))


@final
class RMSpropNorm(AbstractRule):
    """AdaGrad-Norm whose accumulator forgets, at the rate `decay` per unit of t."""

    b: Parameter = parameter(unit="gradient")
    eta: Parameter = parameter(NON_NEGATIVE, unit="distance")
    decay: Parameter = parameter(NON_NEGATIVE, unit="rate")

    def init(self) -> Scalar:
        return self.b**2

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Scalar:
        # At the optimum there is no gradient, and without this floor γ would overflow.
        return grad_power - self.decay * (state - epsilon() ** 3 * self.b**2)

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return ratio(self.eta, root(state))

    def requirements(self, obs: Observables) -> Requirements:
        if obs.source.is_limit:
            return {}
        message = "RMSpropNorm's decay must be at most d/B, which forgets everything in one step."
        return {message: self.decay <= 1 / obs.source.step_length}


@final
class DoG(AbstractRule):
    """Distance over gradients: AdaGrad-Norm whose η is the largest ‖X − X₀‖ so far, or `r0`."""

    r0: Parameter = parameter(unit="distance")
    b: Parameter = parameter(unit="gradient")

    def init(self) -> Scalar:
        return self.b**2

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Scalar:
        return grad_power

    def watch(self, state: Any, obs: Observables) -> Scalar:
        return root(obs.moved_sq)

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return ratio(jnp.maximum(self.r0, peak), root(state))


@final
class DAdaptation(AbstractRule):
    """AdaGrad-Norm whose η is the best lower bound on ‖X₀ − X*‖ so far, or `d0`.

    This is D-Adaptation's gradient-descent variant. The bound is (r² − L)/(2r), where
    r = ‖X − X₀‖ and L sums the squared lengths of the steps.
    """

    d0: Parameter = parameter(unit="distance")
    b: Parameter = parameter(unit="gradient")

    def init(self) -> tuple[Scalar, Scalar]:
        return self.b**2, jnp.zeros(())

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Any:
        return grad_power, step_size**2 * grad_power

    def watch(self, state: Any, obs: Observables) -> Scalar:
        return ratio(obs.moved_sq - state[1], 2 * root(obs.moved_sq))

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return ratio(jnp.maximum(self.d0, peak), root(state[0]))
