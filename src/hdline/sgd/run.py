"""Runs of SGD that can be advanced a block of steps at a time, reading at the save times."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hdline.results import Readings, Status, first_status
from hdline.sgd.step import State, Trainer


class Saves(NamedTuple):
    """The step of each save, as a block and an offset, so that the count can pass 2³²."""

    blocks: Int[Array, " times"]
    offsets: Int[Array, " times"]


class Run(NamedTuple):
    key: PRNGKeyArray
    state: State
    readings: Readings
    blown_up: Bool[Array, " times"]
    """True also for the saves that have not been reached."""


def begin(trainer: Trainer, key: PRNGKeyArray, index: Array, saves: Saves) -> Run:
    key, state = jax.random.fold_in(key, index), trainer.initial_state()
    shapes = jax.eval_shape(
        lambda: trainer.read(state, jnp.zeros(()), _at(trainer.draw_block(key), 0))
    )
    count = len(saves.blocks)
    readings = jax.tree.map(lambda s: jnp.zeros((count, *s.shape), s.dtype), shapes)
    return Run(key, state, readings, jnp.ones(count, bool))


def advance(trainer: Trainer, run: Run, saves: Saves, first: Array, stop: Array) -> Run:
    """Take the steps of blocks `first` to `stop` − 1. A sample depends only on its key and step."""
    length, count = trainer.block_length, len(saves.blocks)

    def run_block(block: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, next_save = carry
        samples = trainer.draw_block(jax.random.fold_in(run.key, block))

        def step_at(offset: Array) -> Array:
            return block.astype(float) * length + offset.astype(float)

        def step(offset: Array, state: State) -> State:
            return trainer.step(state, step_at(offset), _at(samples, offset))

        def is_due(carry: tuple[Run, Array, Array]) -> Array:
            return (carry[1] < count) & (saves.blocks[carry[1]] == block)

        def save(carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
            run, i, reached = carry
            offset = saves.offsets[i]
            state = jax.lax.fori_loop(reached, offset, step, run.state)
            # The step itself may never be taken, but its step size is reported.
            state = state._replace(valid=step(offset, state).valid)
            reading = trainer.read(state, step_at(offset), _at(samples, offset))
            readings = jax.tree.map(lambda saved, new: saved.at[i].set(new), run.readings, reading)
            blown_up = run.blown_up.at[i].set(trainer.has_blown_up(state))
            return Run(run.key, state, readings, blown_up), i + 1, offset

        start = (run, next_save, jnp.zeros((), jnp.int32))
        run, next_save, reached = jax.lax.while_loop(is_due, save, start)
        end = jnp.where(next_save < count, jnp.int32(length), reached)
        return run._replace(state=jax.lax.fori_loop(reached, end, step, run.state)), next_save

    next_save = jnp.searchsorted(saves.blocks, first)
    return jax.lax.fori_loop(first, stop, run_block, (run, next_save))[0]


def finish(trainer: Trainer, run: Run, valid: Bool[Array, ""]) -> tuple[Readings, Status]:
    blown_up = jnp.cumsum(run.blown_up) > 0
    # One run can decay above the mean-square threshold, so it must also have grown.
    growing = trainer.model.must_diverge(trainer.rule) & (trainer.squared_error(run.state) > 1)
    invalid = ~(valid & run.state.valid)
    status = first_status((invalid, Status.invalid), (blown_up[-1] | growing, Status.diverged))
    return run.readings.masked(blown_up, jnp.full_like(blown_up, invalid)), status


def _at(samples: Any, offset: Array | int) -> Any:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(
            x, offset, keepdims=False, allow_negative_indices=False
        ),
        samples,
    )
