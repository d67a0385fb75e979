"""Use an optimiser or a rule in a real training loop, as an Optax transformation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from hdline.losses import LeastSquares
from hdline.optimisers.base import AnyRule
from hdline.optimisers.sgd import as_optimiser
from hdline.problems.modes import Modes
from hdline.problems.observables import Batch, Observables
from hdline.problems.sources import GaussianSource
from hdline.rules.base import any_batch, reads_of
from hdline.rules.schedule import FixedRate
from hdline.schedules import FromOptax
from hdline.support.checks import (
    COUNT,
    as_floats,
    check_parameters,
    check_scalar,
    check_type,
    enforce,
)
from hdline.support.numerics import Scalar, Total

Params = PyTree[Any]


class TrainingState(NamedTuple):
    step: Total
    accumulators: Total
    peak: Scalar | None
    start: Params
    """The initial parameters, kept only for a rule that reads the distance from them."""
    learning_rate: Scalar
    """The factor γB/d that the last update used."""
    buffers: tuple[Params, ...] = ()
    """Each of the optimiser's buffers, shaped like the parameters."""


def to_optax(
    rule: AnyRule, d: int | None = None, *, batch_size: int = 1
) -> optax.GradientTransformationExtraArgs:
    """An Optax optimiser that takes the batch's *mean* gradient, as training loops do.

    For a rule that reads `obs.batch_loss`, pass the batch's mean loss to `update` as `value`.

    Args:
        rule: Any optimiser or rule that needs no knowledge of K or X*.
        d: The dimension that a rule's units refer to. None is the number of parameters, or
            for a matrix of weights with a column for each target, the number for each target.
        batch_size: B, the examples in each mean gradient.
    """
    check_type("rule", rule, AnyRule, "hd.SGD(0.01, momentum=0.9) or hd.AdaGradNorm(1.0, 1.0)")
    check_parameters(rule)
    check_scalar("batch_size", batch_size, COUNT)
    check_scalar("d", 1 if d is None else d, COUNT)
    optimiser, name, zero = as_optimiser(rule), type(rule).__name__, as_floats(0)
    rule = optimiser.rule
    if isinstance(rule, FixedRate | FromOptax):  # These are in the loop's own units already.
        d = batch_size = 1

    def source_for(like: Params) -> GaussianSource:
        """Only its d and batch size are read. A rule that would read more is refused below."""
        size, modes = as_floats(_dimension_of(like) if d is None else d), Modes(*np.zeros((4, 0)))
        return GaussianSource(
            loss=LeastSquares(),
            modes=modes,
            noise_std=zero,
            d=size,
            batch_size=as_floats(batch_size),
        )

    def observe(like: Params, step: Scalar, moved_sq: Scalar) -> Observables:
        source = source_for(like)
        return Observables(source, lambda kind, power: moved_sq, source.time_of(step), step)

    reads, of_batch = reads_of(
        source_for(zero), lambda obs: optimiser.decide(rule.init(), None, obs, any_batch(), zero)
    )
    if reads - {("moved", 0)}:
        raise ValueError(
            f"{type(rule).__name__} needs to know K or X*, which a training loop does not."
        )
    needs_params, count = reads or optimiser.reads("x"), len(optimiser.initial_vectors(zero)) - 1

    def init(params: Params) -> Any:
        obs = observe(params, zero, zero).given(any_batch(), None)
        accumulators = _total(rule.init())
        if jax.tree.leaves(params):  # Optax also calls this with a placeholder, which has no d.
            enforce(rule.requirements(obs))
        # Copies, so that the state survives the parameters being donated.
        start = jax.tree.map(jnp.copy, params) if reads else None
        buffers = tuple(
            jax.tree.map(
                lambda x, i=i: jnp.copy(optimiser.initial_vectors(_wide(x))[i + 1]), params
            )
            for i in range(count)
        )
        peak = rule.watch(accumulators.value, obs)
        return TrainingState(_total(0.0), accumulators, peak, start, jnp.zeros(()), buffers)

    def update(
        updates: Params, state: Any, params: Params = None, *, value: Any = None, **_: Any
    ) -> tuple[Params, Any]:
        if "loss" in of_batch and value is None:
            raise ValueError(f"{name} needs the batch's loss: pass it to update as `value`.")
        if needs_params and params is None:
            raise ValueError(f"{name} needs the parameters: pass them to update.")
        moved_sq = _norm_sq(optax.tree.sub(params, state.start)) if reads else zero
        obs = observe(updates, state.step.value, moved_sq)
        length = obs.source.step_length
        # The summed gradient is B times the mean one, so ‖g‖²/(Bd) is Δ times the mean's norm².
        batch = Batch(length * _norm_sq(updates), lambda: jnp.asarray(value, float))
        decision = optimiser.decide(state.accumulators.value, state.peak, obs, batch, length)
        learning_rate = jnp.maximum(decision.step_size, 0) * length

        def stepped(gradient: Array, x: Array, *buffers: Array) -> tuple[Array, ...]:
            vectors, clipped = [_wide(x), *buffers], decision.gradient_scale * _wide(gradient)
            change, *changes = optimiser.changes(vectors, clipped, learning_rate, obs.step)
            after = ((b + c).astype(b.dtype) for b, c in zip(buffers, changes, strict=True))
            return change.astype(jnp.result_type(gradient)), *after

        results = jax.tree.map(
            stepped, updates, params if needs_params else updates, *state.buffers
        )
        updates, *buffers = (
            jax.tree.map(lambda _, each, i=i: each[i], updates, results) for i in range(count + 1)
        )
        accumulators = state.accumulators.add(optax.tree.scale(length, decision.rate))
        kept = accumulators, decision.peak, state.start, learning_rate, tuple(buffers)
        return updates, TrainingState(state.step.add(1.0), *kept)

    return optax.GradientTransformationExtraArgs(init, update)


def reported_params(rule: AnyRule, state: optax.OptState, params: Params) -> Params:
    """The parameters to evaluate in a loop that runs `to_optax(rule)`: any averaged ones."""
    parts = jax.tree.leaves(state, lambda part: isinstance(part, TrainingState))
    optimiser, own = as_optimiser(rule), [part for part in parts if isinstance(part, TrainingState)]
    if len(own) != 1:
        raise ValueError(f"state must hold one state of to_optax's, but it holds {len(own)}.")

    def reported(x: Array, *buffers: Array) -> Array:
        return optimiser.reported_vector([_wide(x), *buffers]).astype(jnp.result_type(x))

    return jax.tree.map(reported, params, *own[0].buffers)


def _wide(x: Array) -> Array:
    """In at least float32. In bfloat16, a buffer would round its small changes away."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _dimension_of(params: Params) -> int:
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


def _norm_sq(tree: Params) -> Scalar:
    squares = (jnp.sum(jnp.abs(leaf).astype(float) ** 2) for leaf in jax.tree.leaves(tree))
    return sum(squares, jnp.zeros(()))
