"""Two ways to take some of a block's steps. They agree to rounding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hdline.rules.base import any_batch, read_by
from hdline.sgd.sampler import Sample
from hdline.sgd.trainer import Learner, RuleState, Trainer
from hdline.support.kernels import on_cpu
from hdline.support.numerics import Scalar, dot

_GRAM_ON_CPU, _GRAM_ON_ACCELERATOR = 16, 256
_GROUP, _GROUP_BY_GRAM = 4, 16
"""The steps that an accelerator takes before it asks the host whether to go on."""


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
    accelerator. They need a linear update, and a rule that reads neither position nor batch.
    """
    sampler, optimiser = trainer.sampler, trainer.optimiser
    by_gram = by_gram and sampler.has_examples and optimiser.is_known_linear
    if not by_gram or any(read_by(optimiser.rule, sampler.source)):

        def step(k: Array, learner: Learner) -> Learner:
            return trainer.step(learner, steps_before + k.astype(float), sample_at(samples, k))

        return _loop(first, stop, step, learner, _GROUP)

    fitting = (_GRAM_ON_CPU if on_cpu() else _GRAM_ON_ACCELERATOR) // sampler.batch_size
    length = min(1 << max(fitting.bit_length() - 1, 0), sampler.block_length)
    stretches = jax.tree.map(lambda x: x.reshape(len(x) // length, length, *x.shape[1:]), samples)

    def stretch(i: Array, learner: Learner) -> Learner:
        skipped = i * length
        ends = (jnp.clip(end - skipped, 0, length) for end in (first, stop))
        return _by_gram(trainer, learner, sample_at(stretches, i), steps_before + skipped, *ends)

    return jax.lax.fori_loop(first // length, -(-stop // length), stretch, learner)


class _Stretch(NamedTuple):
    """What stands for the learner within a stretch. Each list has an entry for each vector."""

    outputs: list[Array]
    """Its inner products with the examples."""
    amounts: list[Array]
    """How much it has gained of each example."""
    shares: list[Array]
    """How much it has gained of each vector's value at the start of the stretch."""
    rule_state: RuleState


def _by_gram(
    trainer: Trainer, learner: Learner, samples: Sample, before: Scalar, first: Array, stop: Array
) -> Learner:
    """Each step moves along its examples, so their Gram matrix says how it changes later outputs.

    The vectors are then read once and written once for all the steps. In between, the update acts
    on a few numbers that stand for them, which is the same since it is linear.
    """
    sampler, batch = trainer.sampler, trainer.sampler.batch_size
    examples = sampler.examples(samples)
    examples = examples.reshape(size := len(examples) * batch, -1)
    gram = dot(examples, examples.T).astype(float)

    def outputs_of(vectors: list[Array]) -> list[Array]:
        return [dot(v.astype(examples.dtype), examples.T).astype(float) for v in vectors]

    vectors, at_origins = learner.vectors.value, outputs_of(trainer.origins)
    # Plain SGD moves along its examples alone.
    starts = [] if trainer.optimiser.is_plain else trainer.values(learner)
    units = list(jnp.eye(len(vectors), len(starts)))

    def step(k: Array, now: _Stretch) -> _Stretch:
        count = before + k.astype(float)
        own = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=k * batch, slice_size=batch
        )
        slopes = sampler.slopes(own(now.outputs[0], axis=-1), sample_at(samples, k))
        pulls = jnp.sum(slopes[..., None] * own(gram), axis=-2)
        ruled = learner._replace(rule_state=now.rule_state)
        seen = sampler.batch_of(jnp.sum(own(pulls, axis=-1) * slopes), any_batch().loss)
        decision, rule_state = trainer.adapt(ruled, trainer.observe(ruled, count), seen)

        def updated(parts: list[Array], values: list[Array], gradient: Array) -> list[Array]:
            return _added(parts, trainer.changes(values, gradient, decision, count))

        gained = jnp.where(jnp.arange(size) // batch == k, jnp.tile(slopes, size // batch), 0)
        return _Stretch(
            updated(now.outputs, _added(at_origins, now.outputs), pulls),
            updated(now.amounts, now.amounts, gained),
            updated(now.shares, _added(units, now.shares), jnp.zeros(len(starts))),
            rule_state,
        )

    outputs = outputs_of(vectors)
    amounts, shares = jax.tree.map(jnp.zeros_like, (outputs, units))
    start = _Stretch(outputs, amounts, shares, learner.rule_state)
    end = _loop(first, stop, step, start, _GROUP_BY_GRAM)
    changes = [
        dot(amounts.astype(examples.dtype), examples)
        + sum(share * value for share, value in zip(shares, starts, strict=True))
        for amounts, shares in zip(end.amounts, end.shares, strict=True)
    ]
    return Learner(learner.vectors.add(changes), end.rule_state)


def _added(first: list[Array], second: list[Array]) -> list[Array]:
    return jax.tree.map(jnp.add, first, second)


def _loop[Carry](
    first: Array, stop: Array, step: Callable[[Array, Carry], Carry], carry: Carry, group: int
) -> Carry:
    if on_cpu():
        return jax.lax.fori_loop(first, stop, step, carry)

    def masked(carry: Carry, k: Array) -> tuple[Carry, None]:
        return jax.tree.map(functools.partial(jnp.where, k < stop), step(k, carry), carry), None

    def steps(i: Array, carry: Carry) -> Carry:
        offsets = first + i * group + jnp.arange(group, dtype=first.dtype)
        return jax.lax.scan(masked, carry, offsets, unroll=True)[0]

    return jax.lax.fori_loop(0, -((first - stop) // group), steps, carry)
