"""Use a rule in a real training loop, as an Optax transformation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hdline.checks import COUNT, as_floats, check_parameters, check_scalar, check_type, enforce
from hdline.losses import LeastSquares
from hdline.numerics import Scalar, Total
from hdline.observables import Observables, Setting
from hdline.rules import AbstractRule
from hdline.rules.base import decide, sums_read


class TrainingState(NamedTuple):
    step: Total
    accumulators: Total
    peak: Scalar | None
    start: Any
    """The initial parameters, kept only for a rule that reads the distance from them."""
    learning_rate: Scalar
    """The factor γB/d that the last update used."""


def to_optax(
    rule: AbstractRule, d: int | None = None, *, batch_size: int = 1
) -> optax.GradientTransformation:
    """The rule as an optimiser that takes the batch's *mean* gradient, as training loops do.

    Args:
        rule: Any rule that needs no knowledge of K or X*.
        d: The dimension that the rule's units refer to. None is the number of parameters, or
            for a matrix of weights with a column for each target, the number for each target.
        batch_size: B, the examples in each mean gradient.
    """
    check_type("rule", rule, AbstractRule, "hd.AdaGradNorm(b=1.0, eta=1.0)")
    check_parameters(rule)
    check_scalar("batch_size", batch_size, COUNT)
    check_scalar("d", 1 if d is None else d, COUNT)

    def setting_for(like: Any) -> Setting:
        one, size = as_floats(1), as_floats(_dimension_of(like) if d is None else d)
        # The loss is never reached, since its means need sums that are refused below.
        return Setting(LeastSquares(), one, one, size, as_floats(batch_size), one, one, False, ())

    def observe(like: Any, step: Scalar, moved_sq: Scalar) -> Observables:
        setting = setting_for(like)
        return Observables(setting, lambda kind, power: moved_sq, setting.time_of(step), step)

    zero = as_floats(0)
    reads = sums_read(
        setting_for(zero), lambda obs: decide(rule, rule.init(), None, obs, zero, zero)
    )
    if reads - {("moved", 0)}:
        raise ValueError(
            f"{type(rule).__name__} needs to know K or X*, which a training loop does not."
        )

    def init(params: Any) -> Any:
        obs, accumulators = observe(params, zero, zero), _total(rule.init())
        if jax.tree.leaves(params):  # Optax also calls this with a placeholder, which has no d.
            enforce(rule.requirements(obs))
        # A copy, so that the state survives the parameters being donated.
        start = jax.tree.map(jnp.copy, params) if reads else None
        peak = rule.watch(accumulators.value, obs)
        return TrainingState(_total(0.0), accumulators, peak, start, jnp.zeros(()))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if reads and params is None:
            raise ValueError(f"{type(rule).__name__} needs the parameters: pass them to update.")
        moved_sq = _norm_sq(optax.tree.sub(params, state.start)) if reads else zero
        obs = observe(updates, state.step.value, moved_sq)
        length = obs.setting.step_length
        # The summed gradient is B times the mean one, so ‖g‖²/(Bd) is Δ times the mean's norm².
        grad_power = length * _norm_sq(updates)
        decision = decide(rule, state.accumulators.value, state.peak, obs, grad_power, length)
        learning_rate = jnp.maximum(decision.step_size, 0) * length
        accumulators = state.accumulators.add(optax.tree.scale(length, decision.rate))
        updates = jax.tree.map(lambda g: (-learning_rate * g).astype(jnp.result_type(g)), updates)
        step = state.step.add(1.0)
        return updates, TrainingState(step, accumulators, decision.peak, state.start, learning_rate)

    return optax.GradientTransformation(init, update)


def _dimension_of(params: Any) -> int:
    """d counts a linear model's features, so several targets must not multiply it."""
    shapes = sorted(map(jnp.shape, jax.tree.leaves(params)), key=len, reverse=True)
    size = max(sum(map(math.prod, shapes)), 1)  # `optax.partition` may leave no parameters.
    match shapes:
        case [(rows, columns), (biases,)] if biases in (rows, columns):
            return max(size // max(biases, 1), 1)
        case [(rows, columns)] if rows >= columns > 0:
            return rows
        case [(rows, columns)] if rows > 1 and columns > 0:
            raise ValueError(
                f"Weights of shape {(rows, columns)} could be for {rows} features or {columns}. "
                "Give to_optax the number of features as d."
            )
        case _:
            return size


def _total(value: Any) -> Total:
    """It carries its rounding error in float64 too, so that a checkpoint loads in either type."""
    value = Total.of(value).value
    return Total(value, jax.tree.map(jnp.zeros_like, value))


def _norm_sq(tree: Any) -> Scalar:
    squares = (jnp.sum(jnp.abs(leaf).astype(float) ** 2) for leaf in jax.tree.leaves(tree))
    return sum(squares, jnp.zeros(()))
