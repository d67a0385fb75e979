"""Two ways to take some of a block's steps. They agree to rounding."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hdline.rules.base import any_batch, read_by
from hdline.sgd.sampler import Sample
from hdline.sgd.trainer import Learner, RuleState, Trainer
from hdline.support.kernels import on_cpu, one_kernel
from hdline.support.numerics import Scalar, dot

_Carry = TypeVar("_Carry")

_GRAM_ON_CPU, _GRAM_ON_ACCELERATOR = 16, 256
_UNROLLED = 8


def sample_at(samples: Sample, offset: Array | int) -> Sample:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(
            x, offset, keepdims=False, allow_negative_indices=False
        ),
        samples,
    )


def take_steps(
    trainer: Trainer,
    learner: Learner,
    samples: Sample,
    steps_before: Scalar,
    first: Array,
    stop: Array,
    by_gram: bool,
) -> Learner:
    """Take the steps from `first` to `stop` − 1 of the block that follows `steps_before`.

    `by_gram` asks for matrix products, which pay when many settings share the samples, and on an
    accelerator. They serve plain SGD, with a rule that reads nothing of the position or batch.
    """
    sampler, optimiser = trainer.sampler, trainer.optimiser
    by_gram = by_gram and sampler.has_examples and optimiser.is_plain
    if not by_gram or any(read_by(optimiser.rule, sampler.source)):

        def step(k: Array, learner: Learner) -> Learner:
            return trainer.step(learner, steps_before + k.astype(float), sample_at(samples, k))

        return _loop(first, stop, step, learner)

    fitting = (_GRAM_ON_CPU if on_cpu() else _GRAM_ON_ACCELERATOR) // sampler.batch_size
    length = min(1 << max(fitting.bit_length() - 1, 0), sampler.block_length)
    stretches = jax.tree.map(lambda x: x.reshape(len(x) // length, length, *x.shape[1:]), samples)

    def stretch(i: Array, learner: Learner) -> Learner:
        skipped = i * length
        ends = (jnp.clip(end - skipped, 0, length) for end in (first, stop))
        return _by_gram(trainer, learner, sample_at(stretches, i), steps_before + skipped, *ends)

    return jax.lax.fori_loop(first // length, -(-stop // length), stretch, learner)


def _by_gram(
    trainer: Trainer, learner: Learner, samples: Sample, before: Scalar, first: Array, stop: Array
) -> Learner:
    """Each step moves along its examples, so their Gram matrix says how it changes later outputs.

    The position is then read once and written once for all the steps. In between, the update
    acts on the examples' outputs, and on the amount of each example that the position has gained.
    """
    sampler, batch = trainer.sampler, trainer.sampler.batch_size
    examples = sampler.examples(samples)
    examples = examples.reshape(size := len(examples) * batch, -1)
    gram = dot(examples, examples.T).astype(float)

    def step(k: Array, carry: tuple[Array, Array, RuleState]) -> tuple[Array, Array, RuleState]:
        (outputs, amounts, rule_state), count = carry, before + k.astype(float)
        own = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=k * batch, slice_size=batch
        )
        slopes = sampler.slopes(own(outputs, axis=-1), sample_at(samples, k))
        pulls = jnp.sum(slopes[..., None] * own(gram), axis=-2)
        now = learner._replace(rule_state=rule_state)
        seen = sampler.batch_of(jnp.sum(own(pulls, axis=-1) * slopes), any_batch().loss)
        decision, rule_state = trainer.adapt(now, trainer.observe(now, count), seen)

        def updated(x: Array, gradient: Array) -> Array:
            return x + trainer.changes([x], gradient, decision, count)[0]

        gained = jnp.where(jnp.arange(size) // batch == k, jnp.tile(slopes, size // batch), 0)
        return updated(outputs, pulls), updated(amounts, gained), rule_state

    outputs = dot(learner.position.astype(examples.dtype), examples.T).astype(float)
    carry = outputs, jnp.zeros_like(outputs), learner.rule_state
    _, amounts, rule_state = (
        _loop(first, stop, step, carry)
        if on_cpu()
        else _unrolled(first, stop, step, carry, size // batch)
    )
    change = dot(amounts.astype(examples.dtype), examples).astype(float)
    return Learner(learner.vectors.add([change]), rule_state)


def _loop(
    first: Array, stop: Array, step: Callable[[Array, _Carry], _Carry], carry: _Carry
) -> _Carry:
    return one_kernel(lambda: jax.lax.fori_loop(first, stop, step, carry), under_vmap=True)


def _unrolled(
    first: Array, stop: Array, step: Callable[[Array, _Carry], _Carry], carry: _Carry, length: int
) -> _Carry:
    """With a fixed count, an accelerator need not ask the host at each step whether to go on."""

    def masked(k: Array, carry: _Carry) -> _Carry:
        keep = functools.partial(jnp.where, (first <= k) & (k < stop))
        return jax.tree.map(keep, step(k, carry), carry)

    return jax.lax.fori_loop(0, length, masked, carry, unroll=min(_UNROLLED, length))
