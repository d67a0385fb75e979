"""The mean step, where the step size depends on the batch that it is applied to.

Clipping shrinks the very gradients that are large, so the mean of γ·g is not the product of the
means. On least squares in high dimension, a batch's loss and the noise in its ‖g‖² are both their
means times one variable S, which is χ²_B/B. The batch's pull and its noise are in proportion to S
as well. So the drift takes the mean of γ·S, and the noise that of γ²·S.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from hdline.optimisers import AbstractOptimiser
from hdline.problems.observables import Batch, Observables
from hdline.problems.sources import AbstractSource
from hdline.rules.base import Decision, any_batch, read_by, reads_of
from hdline.support.internals import is_linear, uses_input
from hdline.support.numerics import Scalar, ratio, root

_BATCH_GRID, _ACCUMULATOR_GRID = np.linspace(-4.5, 4.5, 48), np.linspace(-3.0, 3.0, 7)
_LEAST_VARIANCE = 1e-4
"""Below this, float32 could not weigh the nodes."""


class Sway(NamedTuple):
    """The ways in which the batch in hand sways a step, beyond adding to a long sum."""

    is_direct: bool
    """By clipping, by a rule that reads the batch, or by a `rate` that is not linear in it."""
    forgets: bool
    """By accumulators that forget, and so may hold only the last few batches."""
    is_watched: bool
    """By a running maximum over batches, which no mean can follow."""

    @classmethod
    def of(cls, optimiser: AbstractOptimiser, source: AbstractSource) -> Sway:
        rule, one = optimiser.rule, jnp.ones(())

        def rate(state: Any, grad_power: Scalar) -> Any:
            obs = Observables(source, lambda *_: one, one).given(any_batch(), one)
            return rule.rate(state, obs, grad_power, one)

        state = jax.tree.map(lambda x: jnp.asarray(x, float), rule.init())
        has_state = bool(jax.tree.leaves(state))
        is_direct = optimiser.clip_norm is not None or bool(read_by(rule, source).batch)
        is_direct |= has_state and not is_linear(lambda power: rate(state, power), one)
        forgets = has_state and uses_input(lambda state: rate(state, one), state)
        watched = reads_of(source, lambda obs: rule.watch(state, obs.given(any_batch(), one)))
        return cls(is_direct, forgets and not source.is_limit, bool(watched.batch))

    @property
    def needs_average(self) -> bool:
        return self.is_direct or self.forgets


class MeanStep(NamedTuple):
    """A `Decision`, averaged over batches. The two scales act on the gradient's mean and noise."""

    step_size: Scalar
    rate: Any
    peak: Scalar | None
    drift_scale: Scalar | float = 1.0
    noise_scale: Scalar | float = 1.0


def mean_step(
    optimiser: AbstractOptimiser,
    sway: Sway,
    state: Any,
    peak: Scalar | None,
    obs: Observables,
    look_ahead: Scalar | None,
    magnified: Scalar | float = 1.0,
) -> MeanStep:
    """`magnified` multiplies every ‖g‖², to show how the step responds to it."""
    power = obs.mean_grad_power

    def decide(state: Any, power: Scalar, size: Scalar | float) -> Decision:
        batch = Batch(magnified * power, lambda: size * obs.risk)
        return optimiser.decide(state, peak, obs, batch, look_ahead)

    usual = decide(state, power, 1.0)
    if not sway.needs_average:
        return MeanStep(usual.step_size, usual.rate, usual.peak)

    sizes, chances = gamma_rule(2 / obs.source.batch_size, _BATCH_GRID)
    steady = _steady_power(obs)
    powers = steady + (power - steady) * sizes

    def over_batches(state: Any) -> Decision:
        return jax.vmap(decide, (None, 0, 0))(state, powers, sizes)

    each = over_batches(state)
    if sway.forgets:
        _, forgetting = jax.jvp(lambda state: decide(state, power, 1.0).rate, (state,), (state,))
        states, shares = _past_states(state, each.rate, chances, forgetting, obs)
        each, chances = jax.vmap(over_batches)(states), shares[:, None] * chances

    def mean(values: Array) -> Array:
        axes = tuple(range(chances.ndim))
        return jnp.sum(jnp.expand_dims(chances, range(len(axes), values.ndim)) * values, axes)

    step_size = mean(each.step_size)
    scales = each.gradient_scale * jnp.where(step_size > 0, ratio(each.step_size, step_size), 1)
    rate = jax.tree.map(mean, each.rate)
    return MeanStep(step_size, rate, usual.peak, mean(scales * sizes), mean(scales**2 * sizes))


def _steady_power(obs: Observables) -> Scalar | float:
    """The part of G that comes from the mean gradient, which a batch's examples all share."""
    source, (alpha, beta) = obs.source, obs.drift
    if source.is_limit:
        return 0.0
    square = obs.form(2, alpha**2, 2 * alpha * beta, beta**2) * source.risk_unit
    return (
        jnp.maximum(square, 0) * source.eigenvalue_unit * (source.batch_size - 1) / source.dimension
    )


def _past_states(
    state: Any, rates: Any, chances: Array, forgetting: Any, obs: Observables
) -> tuple[Any, Float[Array, " nodes"]]:
    """Values that the accumulators may have, from the batches before this one, and their chances.

    An accumulator that forgets a share a at each step holds about 2/a batches, and is close to a
    Gamma variable. `rates` are for each size of batch, and `forgetting` is −a·state/Δ.
    """
    (mean, unravel), length = ravel_pytree(state), obs.source.step_length
    flat = jax.vmap(lambda rate: ravel_pytree(rate)[0])(rates)
    kicks = ratio(length * flat, jnp.abs(mean))
    kick_sq = jnp.sum(chances[:, None] * (kicks - jnp.sum(chances[:, None] * kicks, 0)) ** 2, 0)
    share = jnp.clip(
        ratio(-length * ravel_pytree(forgetting)[0] * jnp.sign(mean), jnp.abs(mean)), 0, 1
    )
    held = ratio(-jnp.expm1(-2 * share * obs.step), share * (2 - share))
    # No sum of such batches is more uneven than a single one.
    variance = jnp.minimum(kick_sq * held, 2 / obs.source.batch_size)
    widest = jnp.maximum(jnp.max(variance), _LEAST_VARIANCE)
    sizes, shares = gamma_rule(widest, _ACCUMULATOR_GRID)
    return jax.vmap(unravel)(mean * (1 + root(variance / widest) * (sizes[:, None] - 1))), shares


def gamma_rule(variance: Scalar, grid: np.ndarray) -> tuple[Array, Array]:
    """Nodes and weights for a Gamma variable of mean 1, from an even grid of standard scores.

    This is the trapezoid rule in a stretched logarithm. It reaches far towards zero, where a step
    size such as 1/‖g‖ is singular, and a Gauss rule has no nodes.
    """
    variance = jnp.maximum(variance, _LEAST_VARIANCE)
    stretch = -jnp.sqrt(variance) * jnp.asarray(grid, float) / 4
    log_size = -4 * jnp.expm1(stretch)
    weights = jnp.exp((log_size - jnp.expm1(log_size)) / variance + stretch)
    sizes, weights = jnp.exp(log_size), weights / jnp.sum(weights)
    return sizes / jnp.sum(weights * sizes), weights
