"""Two ways to drive runs to the end: from the host, or inside the caller's trace."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from hdline.kernels import program
from hdline.results import Readings, Status
from hdline.sgd.run import Run, Saves, advance, begin, finish
from hdline.sgd.trainer import AbstractTrainer

_CHUNK_SECONDS = 0.1
_DRAWS_IN_CACHE, _DRAWS_ON_ACCELERATOR = 2**19, 2**28


def _lane_limit(trainer: AbstractTrainer) -> int:
    """How many runs may advance side by side."""
    budget = _DRAWS_IN_CACHE if jax.default_backend() == "cpu" else _DRAWS_ON_ACCELERATOR
    return max(1, budget // (trainer.block_length * trainer.draws_per_step + 16 * trainer.model.modes.error.size))


@eqx.filter_jit
def drive_in_trace(
    trainer: AbstractTrainer, key: PRNGKeyArray, runs: int, saves: Saves, valid: Array
) -> tuple[Readings, Status]:
    stop = jnp.where(valid, saves.blocks[-1] + 1, 0)

    def whole_run(index: Array) -> tuple[Readings, Status]:
        run = advance(trainer, begin(trainer, key, index, saves), saves, jnp.int32(0), stop, False)
        return finish(trainer, run, valid)

    return jax.lax.map(whole_run, jnp.arange(runs), batch_size=min(runs, _lane_limit(trainer)))


def drive_from_host(
    trainer: AbstractTrainer, key: PRNGKeyArray, runs: int, saves: Saves, progress: bool
) -> tuple[Readings, Status]:
    """Advance lanes of runs on every core, in chunks short enough for Ctrl-C to be heard."""
    cores = _usable_cores() if jax.default_backend() == "cpu" else 1
    lanes = min(runs, cores * -(-runs // (cores * _lane_limit(trainer))))
    width, blocks = -(-runs // lanes), int(np.asarray(saves.blocks)[-1]) + 1
    firsts = range(0, runs, width)
    cancelled, in_callers_context = threading.Event(), _with_callers_settings()
    bar = tqdm(
        total=len(firsts) * blocks,
        disable=not progress,
        leave=False,
        bar_format="simulating {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )

    def drive_lane(first_run: int) -> tuple[Readings, Status]:
        lane = _begin_lane(trainer, key, np.arange(first_run, first_run + width), saves)
        done, chunk, over = 0, 1, False
        while done < blocks and not over and not cancelled.is_set():
            stop, began = min(done + chunk, blocks), time.perf_counter()
            lane, over = _advance_lane((trainer, saves), lane, np.int32(done), np.int32(stop))
            over = bool(over)
            growth = _CHUNK_SECONDS / (time.perf_counter() - began)
            bar.update(stop - done)
            done, chunk = stop, max(1, int(chunk * min(growth, 16)))
        return jax.device_get(_finish_lane(trainer, lane))

    pool = ThreadPoolExecutor(cores)
    try:
        parts = list(pool.map(lambda first: in_callers_context(drive_lane, first), firsts))
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
        bar.close()
    return jax.tree.map(lambda *values: np.concatenate(values)[:runs], *parts)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _with_callers_settings() -> Callable[..., Any]:
    """JAX's context managers are local to a thread, so workers must enter them again."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*arguments)

    return call


@eqx.filter_jit
def _begin_lane(trainer: AbstractTrainer, key: PRNGKeyArray, indices: Any, saves: Saves) -> Run:
    return jax.vmap(lambda index: begin(trainer, key, index, saves))(indices)


@program
def _advance_lane(
    fixed: tuple[AbstractTrainer, Saves], lane: Run, first: Any, stop: Any
) -> tuple[Run, Array]:
    """Also says whether every run in the lane has overflowed, so that the rest can be skipped."""
    trainer, saves = fixed
    lane = jax.vmap(lambda run: advance(trainer, run, saves, first, stop, False))(lane)
    positions = lane.state.position.value
    return lane, ~jnp.any(jnp.all(jnp.isfinite(positions), axis=range(1, positions.ndim)))


@eqx.filter_jit
def _finish_lane(trainer: AbstractTrainer, lane: Run) -> tuple[Readings, Status]:
    return jax.vmap(lambda run: finish(trainer, run, jnp.asarray(True)))(lane)
