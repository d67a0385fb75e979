"""Runs of SGD that can be advanced a block of steps at a time, reading at the save times."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hdline.dynamics.stability import must_diverge
from hdline.results import Readings, Status, first_status
from hdline.sgd.stepping import sample_at, take_steps
from hdline.sgd.trainer import Learner, Trainer


class Stops(NamedTuple):
    """The step of each save, as a block and an offset, so that the count can pass 2³².

    A run stops after its last save. A negative offset marks spare room, which is no save.
    """

    blocks: Int[Array, " times"]
    offsets: Int[Array, " times"]


class Run(NamedTuple):
    learner: Learner
    readings: Readings
    blown_up: Bool[Array, " times"]
    """True also for the saves that have not been reached."""


def begin(trainer: Trainer, saves: Stops) -> Run:
    learner = trainer.initial_learner()
    shapes, _ = jax.eval_shape(
        lambda: trainer.read(
            learner, jnp.zeros(()), sample_at(trainer.sampler.draw_block(jax.random.key(0)), 0)
        )
    )
    count = len(saves.blocks)
    readings = jax.tree.map(lambda s: jnp.zeros((count, *s.shape), s.dtype), shapes)
    return Run(learner, readings, jnp.ones(count, bool))


def advance(
    trainer: Trainer,
    key: PRNGKeyArray,
    run: Run,
    saves: Stops,
    first: Array,
    stop: Array,
    by_gram: bool,
) -> Run:
    """Take the steps of blocks `first` to `stop` − 1. A sample depends only on its key and step."""
    length, count = trainer.sampler.block_length, len(saves.blocks)

    def run_block(block: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        samples = trainer.sampler.draw_block(jax.random.fold_in(key, block))
        before = block.astype(float) * length

        def is_due(i: Array) -> Array:
            return (i < count) & (saves.blocks[i] == block)

        def goes_on(carry: tuple[Run, Array, Array]) -> Array:
            _, i, reached = carry
            return (i < count) & (saves.offsets[i] >= 0) & (reached < length)

        def save(carry: tuple[Run, Array]) -> tuple[Run, Array]:
            (learner, readings, blown_up), i = carry
            # XLA would otherwise move the reading out of this loop, and so make it in every block.
            learner, i = jax.lax.optimization_barrier((learner, i))
            offset = saves.offsets[i]
            # The next step may never be taken, but its step size is reported.
            reading, valid = trainer.read(learner, before + offset, sample_at(samples, offset))
            learner = learner._replace(rule_state=learner.rule_state._replace(valid=valid))
            readings = jax.tree.map(lambda saved, new: saved.at[i].set(new), readings, reading)
            return Run(learner, readings, blown_up.at[i].set(trainer.has_blown_up(learner))), i + 1

        def leg(carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
            """Go to the next save, or else to the block's end."""
            run, i, reached = carry
            end = jnp.where(is_due(i), saves.offsets[i], length)
            learner = take_steps(trainer, run.learner, samples, before, reached, end, by_gram)
            run, i = jax.lax.while_loop(
                lambda now: is_due(now[1]) & (saves.offsets[now[1]] == end),
                save,
                (run._replace(learner=learner), i),
            )
            return run, i, end

        return jax.lax.while_loop(goes_on, leg, (*carry, jnp.zeros((), jnp.int32)))[:2]

    next_save = jnp.searchsorted(saves.blocks, first)
    return jax.lax.fori_loop(first, stop, run_block, (run, next_save))[0]


def finish(trainer: Trainer, run: Run, valid: Bool[Array, ""]) -> tuple[Readings, Status]:
    blown_up = jnp.cumsum(run.blown_up) > 0
    # One run can decay above the mean-square threshold, so it must also have grown.
    is_unstable = must_diverge(trainer.sampler.source, trainer.optimiser)
    growing = is_unstable & (trainer.squared_error(run.learner) > 1)
    invalid = ~(valid & run.learner.rule_state.valid)
    status = first_status((invalid, Status.invalid), (blown_up[-1] | growing, Status.diverged))
    return run.readings.masked(blown_up, jnp.full_like(blown_up, invalid)), status
