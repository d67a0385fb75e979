"""The interface of a step-size rule, and the one place that says how an engine runs it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.problems.observables import Kind, Observables
from hdline.problems.sources import AbstractSource
from hdline.support.checks import Requirements, check_parameters
from hdline.support.numerics import Scalar, epsilon, is_double


class AbstractRule(eqx.Module):
    """A way to choose the step size γ. One definition runs in the ODE and in real SGD.

    A rule may keep accumulators. The ODE integrates their `rate`; SGD adds Δ·`rate` at each step.
    Only `choose` must be written.
    """

    def __check_init__(self) -> None:
        check_parameters(self, allow_batch=True)

    @abc.abstractmethod
    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        """γ, from accumulators that have taken in the current gradient."""

    def init(self) -> Any:
        """The accumulators at t = 0: any pytree of floats."""
        return ()

    def rate(self, state: Any, obs: Observables, grad_power: Scalar, step_size: Scalar) -> Any:
        """The accumulators' time derivative.

        `grad_power` is ‖g‖²/(Bd) in SGD and its mean G in the ODE. Terms in `step_size` enter
        the accumulators after γ has been chosen, and all others before.
        """
        return jax.tree.map(jnp.zeros_like, state)

    def watch(self, state: Any, obs: Observables) -> Scalar | None:
        """A quantity whose running maximum the engine keeps, and passes to `choose` as `peak`."""
        return None

    def requirements(self, obs: Observables) -> Requirements:
        """Conditions without which the rule has no meaning."""
        return {}

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Float[Array, " breaks"] | None:
        """Times at which γ or its slope jumps. The ODE solver steps to each exactly."""
        return None


class Decision(NamedTuple):
    step_size: Scalar
    rate: Any
    peak: Scalar | None


def decide(
    rule: AbstractRule,
    state: Any,
    peak: Scalar | None,
    obs: Observables,
    grad_power: Scalar,
    look_ahead: Scalar | None,
) -> Decision:
    """Run a rule once, reading γ from its accumulators as they will be `look_ahead` later."""
    watched = rule.watch(state, obs)
    if watched is not None:
        peak = watched if peak is None else jnp.where(is_at_peak(watched, peak), watched, peak)
    ahead = state
    if look_ahead is not None:
        growth = rule.rate(state, obs, grad_power, jnp.zeros(()))
        ahead = jax.tree.map(lambda value, rate: value + look_ahead * rate, state, growth)
    step_size = jnp.asarray(rule.choose(ahead, peak, obs), float)
    if step_size.shape != ():
        raise ValueError(f"A step size must be a single number, but has shape {step_size.shape}.")
    return Decision(step_size, rule.rate(state, obs, grad_power, step_size), peak)


def is_at_peak(watched: Scalar, peak: Scalar) -> Array:
    """A rising quantity ties with its peak, and `maximum` would give it half the derivative."""
    return watched >= peak - 64 * epsilon() * jnp.abs(peak)


def requirements_of(rule: AbstractRule, obs: Observables, step_size: Scalar) -> Requirements:
    """The rule's own requirements, and the one that all rules share."""
    message = f"{type(rule).__name__} gave a step size that is negative, infinite or not a number."
    # A schedule that ends at zero may round to just below it.
    is_positive = step_size * obs.source.eigenvalue_unit >= -1e3 * epsilon()
    return {**rule.requirements(obs), message: is_positive & (step_size < jnp.inf)}


def sums_read(source: AbstractSource, read: Callable[[Observables], Any]) -> set[tuple[Kind, int]]:
    """The sums over modes that a function of the observables asks for, found by a dry run."""
    keys = set()

    def record(kind: Kind, power: int) -> Scalar:
        keys.add((kind, power))
        return jnp.ones(())

    eqx.filter_eval_shape(lambda: read(Observables(source, record, jnp.ones(()))))
    return keys


def sums_read_by(rule: AbstractRule, source: AbstractSource) -> set[tuple[Kind, int]]:
    """The sums over modes that the rule needs, beyond the gradient that it is handed."""

    def run(obs: Observables) -> None:
        decide(rule, rule.init(), None, obs, jnp.ones(()), None)
        rule.requirements(obs)

    return sums_read(source, run)


def is_adaptive(rule: AbstractRule, source: AbstractSource) -> bool:
    """Whether γ can respond to training, through an accumulator or an observable."""
    return bool(jax.tree.leaves(rule.init()) or sums_read_by(rule, source))


def blow_up_factor(adaptive: bool) -> float:
    """The growth in squared error that counts as a blow-up.

    An adaptive rule can recover from a huge transient, so it gets most of the float's range.
    """
    if not adaptive:
        return 1e12
    return 1e60 if is_double() else 1e18
