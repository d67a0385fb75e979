"""Two ways to take some of a block's steps. They agree to rounding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hdline.kernels import on_cpu, one_kernel
from hdline.numerics import Scalar, dot
from hdline.rules.base import sums_read_by
from hdline.sgd.trainer import AbstractTrainer, Memory, State

_GRAM_ON_CPU, _GRAM_ON_ACCELERATOR = 16, 256
_UNROLLED = 8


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

    `by_gram` asks for matrix products, which pay when many settings share the samples, and on an
    accelerator. A rule that reads the position at every step cannot use them.
    """
    fitting = (_GRAM_ON_CPU if on_cpu() else _GRAM_ON_ACCELERATOR) // trainer.batch_size
    length = min(1 << max(fitting.bit_length() - 1, 0), trainer.block_length)
    if not (by_gram and trainer.has_examples) or sums_read_by(trainer.rule, trainer.model.setting):

        def step(k: Array, state: State) -> State:
            return trainer.step(state, steps_before + k.astype(float), sample_at(samples, k))

        return _loop(first, stop, step, state)

    stretches = jax.tree.map(lambda x: x.reshape(len(x) // length, length, *x.shape[1:]), samples)

    def stretch(i: Array, state: State) -> State:
        skipped = i * length
        ends = (jnp.clip(end - skipped, 0, length) for end in (first, stop))
        return _by_gram(trainer, state, sample_at(stretches, i), steps_before + skipped, *ends)

    return jax.lax.fori_loop(first // length, -(-stop // length), stretch, state)


def _by_gram(
    trainer: AbstractTrainer, state: State, samples: Any, before: Scalar, first: Array, stop: Array
) -> State:
    """Each step moves along its examples, so their Gram matrix says how it changes later outputs.

    The position is then read once and written once for all the steps.
    """
    (position, memory), batch = state, trainer.batch_size
    examples = trainer.examples(samples)
    examples = examples.reshape(size := len(examples) * batch, -1)
    gram = dot(examples, examples.T).astype(float)

    def step(k: Array, carry: tuple[Array, Array, Memory]) -> tuple[Array, Array, Memory]:
        outputs, amounts, memory = carry
        own = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=k * batch, slice_size=batch
        )
        slopes = trainer.slopes(own(outputs, axis=-1), sample_at(samples, k))
        pulls = jnp.sum(slopes[..., None] * own(gram), axis=-2)
        obs = trainer.observe(position, before + k.astype(float))
        step_size, memory = trainer.adapt(memory, obs, jnp.sum(own(pulls, axis=-1) * slopes))
        rate = trainer.in_own_units(step_size / obs.setting.dimension)
        is_own = jnp.arange(size) // batch == k
        amounts = jnp.where(is_own, -rate * jnp.tile(slopes, size // batch), amounts)
        return outputs - rate * pulls, amounts, memory

    outputs = dot(position.value.astype(examples.dtype), examples.T).astype(float)
    carry = outputs, jnp.zeros_like(outputs), memory
    _, amounts, memory = (
        _loop(first, stop, step, carry)
        if on_cpu()
        else _unrolled(first, stop, step, carry, size // batch)
    )
    return State(position.add(dot(amounts.astype(examples.dtype), examples).astype(float)), memory)


def _loop(first: Array, stop: Array, step: Any, carry: Any) -> Any:
    return one_kernel(lambda: jax.lax.fori_loop(first, stop, step, carry), under_vmap=True)


def _unrolled(first: Array, stop: Array, step: Any, carry: Any, length: int) -> Any:
    """With a fixed count, an accelerator need not ask the host at each step whether to go on."""

    def masked(k: Array, carry: Any) -> Any:
        keep = functools.partial(jnp.where, (first <= k) & (k < stop))
        return jax.tree.map(keep, step(k, carry), carry)

    return jax.lax.fori_loop(0, length, masked, carry, unroll=min(_UNROLLED, length))
