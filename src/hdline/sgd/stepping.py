"""Ways to take some of a block's steps. They agree to rounding."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hdline.kernels import one_kernel
from hdline.numerics import Scalar, dot
from hdline.rules.base import sums_read_by
from hdline.sgd.trainer import AbstractTrainer, Memory, State

_LARGEST_GRAM = 256


def sample_at(samples: Any, offset: Array | int) -> Any:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(
            x, offset, keepdims=False, allow_negative_indices=False
        ),
        samples,
    )


def take_steps(
    trainer: AbstractTrainer,
    state: State,
    samples: Any,
    steps_before: Scalar,
    first: Array,
    stop: Array,
    by_gram: bool,
) -> State:
    """Take the steps from `first` to `stop` − 1 of the block that follows `steps_before`.

    `by_gram` asks for matrix products, which pay when many settings share the samples.
    """

    def loop(step: Any, carry: Any) -> Any:
        return one_kernel(lambda: jax.lax.fori_loop(first, stop, step, carry), under_vmap=True)

    def number(offset: Array) -> Scalar:
        return steps_before + offset.astype(float)

    examples = trainer.examples(samples) if by_gram else None
    batch, size = trainer.batch_size, trainer.block_length * trainer.batch_size
    if (
        examples is None
        or size > _LARGEST_GRAM
        or sums_read_by(trainer.rule, trainer.model.setting)
    ):
        return loop(lambda k, state: trainer.step(state, number(k), sample_at(samples, k)), state)

    # Each step moves along its examples, so their Gram matrix says how it changes later outputs.
    # The position is then read once and written once for the whole block.
    (position, memory), examples = state, examples.reshape(size, -1)
    gram = dot(examples, examples.T)

    def step(k: Array, carry: tuple[Array, Array, Memory]) -> tuple[Array, Array, Memory]:
        outputs, amounts, memory = carry

        def own(values: Array, axis: int = -1) -> Array:
            return jax.lax.dynamic_slice_in_dim(values, k * batch, batch, axis)

        slopes, overlaps = trainer.slopes(own(outputs), sample_at(samples, k)), own(gram, 0)
        pulls = jnp.sum(slopes[..., None] * overlaps, axis=-2)
        obs = trainer.observe(position, number(k))
        step_size, memory = trainer.adapt(memory, obs, jnp.sum(own(pulls) * slopes))
        rate = trainer.in_own_units(step_size / obs.setting.dimension)
        is_own = jnp.arange(size) // batch == k
        amounts = jnp.where(is_own, -rate * jnp.tile(slopes, size // batch), amounts)
        return outputs - rate * pulls, amounts, memory

    outputs = dot(position.value, examples.T)
    _, amounts, memory = loop(step, (outputs, jnp.zeros_like(outputs), memory))
    return State(position.add(dot(amounts, examples)), memory)
