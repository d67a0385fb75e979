"""Step sizes that depend on time alone."""

import abc
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.problems.observables import Observables
from hdline.problems.sources import AbstractSource
from hdline.rules.base import AbstractRule
from hdline.rules.breaks import find_breaks
from hdline.support.checks import NON_NEGATIVE, Parameter, as_floats, parameter
from hdline.support.numerics import Scalar, epsilon


class AbstractSchedule(AbstractRule):
    """A rule that is a function of t. Call it to get γ(t)."""

    @abc.abstractmethod
    def __call__(self, t: Scalar) -> Scalar:
        """γ(t)."""

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return self(obs.t)


@final
class Constant(AbstractSchedule):
    """γ = `step_size` throughout."""

    step_size: Parameter = parameter(NON_NEGATIVE, unit="step_size")

    def __call__(self, t: Scalar) -> Scalar:
        return self.step_size + 0 * t


@final
class FixedRate(AbstractRule):
    """A constant learning rate on the batch's mean gradient: what a bare number stands for."""

    learning_rate: Scalar

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return self.learning_rate / obs.source.step_length


def as_function(fn: Any) -> Callable[[Scalar], Any]:
    """A function as a pytree, so that a rule that holds it can be an argument of `jax.jit`."""
    if not callable(fn):
        raise TypeError(f"A schedule must be a function, but it is {fn!r:.60}.")
    return jax.tree_util.Partial(fn) if jax.tree.leaves(fn) == [fn] else fn


@final
class Schedule(AbstractSchedule):
    """γ = fn(t), for any JAX function.

    Its jumps and pulses are found by scanning it. Give the times of `jumps` to skip the scan.
    """

    fn: Callable[[Scalar], Any] = eqx.field(converter=as_function)
    jumps: Float[Array, " jumps"] | None = eqx.field(
        default=None, converter=lambda jumps: None if jumps is None else as_floats(jumps, "jumps")
    )

    def __call__(self, t: Scalar) -> Scalar:
        # At t = T, the base of (1 − t/T)**1.5 can round to just below zero.
        return self.fn(jnp.where(jnp.isnan(self.fn(t)), (1 - 4 * epsilon()) * t, t))

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Float[Array, " breaks"] | None:
        if self.jumps is not None:
            return self.jumps.ravel() if self.jumps.size else None
        if isinstance(self.fn, AbstractSchedule):
            return self.fn.breaks(horizon, source)
        return find_breaks(self.fn, horizon)
