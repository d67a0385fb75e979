"""The interface of a step-size rule, and the one place that says how an engine runs it."""

import abc
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.problems.observables import Batch, Kind, Observables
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

        `grad_power` is the batch's ‖g‖²/(Bd), and the ODE takes the mean over batches. Terms in
        `step_size` enter the accumulators after γ has been chosen, and all others before.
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
    gradient_scale: Scalar | float = 1.0
    """The share of the gradient that clipping leaves."""


def decide(
    rule: AbstractRule,
    state: Any,
    peak: Scalar | None,
    obs: Observables,
    batch: Batch,
    look_ahead: Scalar | None,
) -> Decision:
    """Run a rule once, reading γ from its accumulators as they will be `look_ahead` later."""
    watched = rule.watch(state, obs.given(batch, peak))
    if watched is not None:
        peak = watched if peak is None else jnp.where(is_at_peak(watched, peak), watched, peak)
    ahead, obs, grad_power = state, obs.given(batch, peak), batch.grad_power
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


class Reads(NamedTuple):
    """What a function asks of the observables."""

    sums: set[tuple[Kind, int]]
    batch: set[Literal["gradient", "loss"]]


def reads_of(source: AbstractSource, read: Callable[[Observables], Any]) -> Reads:
    """Found by a dry run."""
    reads = Reads(set(), set())

    def record(kind: Kind, power: int) -> Scalar:
        reads.sums.add((kind, power))
        return jnp.ones(())

    class Recording(Observables):
        @property
        def grad_power(self) -> Scalar:
            reads.batch.add("gradient")
            return super().grad_power

        @property
        def batch_loss(self) -> Scalar:
            reads.batch.add("loss")
            return super().batch_loss

    eqx.filter_eval_shape(lambda: read(Recording(source, record, jnp.ones(()))))
    return reads


def read_by(rule: AbstractRule, source: AbstractSource) -> Reads:
    """What the rule needs, beyond the gradient's power that its `rate` is handed."""

    def run(obs: Observables) -> None:
        decide(rule, rule.init(), None, obs, any_batch(), None)
        rule.requirements(obs)

    return reads_of(source, run)


def any_batch() -> Batch:
    """For a dry run, or for a moment at which no batch has been drawn."""
    return Batch(jnp.zeros(()), lambda: jnp.zeros(()))


def blow_up_factor(adaptive: bool) -> float:
    """The growth in squared error that counts as a blow-up.

    An adaptive rule can recover from a huge transient, so it gets most of the float's range.
    """
    if not adaptive:
        return 1e12
    return 1e60 if is_double() else 1e18
