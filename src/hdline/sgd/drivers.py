"""Two ways to drive runs to the end: from the host, or inside the caller's trace."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from hdline.optimisers import AnyRule
from hdline.results import Readings, Status
from hdline.sgd.run import Run, Stops, advance, begin, finish
from hdline.sgd.sampler import AbstractSampler
from hdline.sgd.trainer import Trainer
from hdline.support.checks import Requirements, all_met, enforce
from hdline.support.kernels import on_cpu, program
from hdline.support.parallel import Devices, concurrently, over_devices, paced, threads_for

_NUMBERS_IN_CACHE, _NUMBERS_ON_ACCELERATOR = 2**19, 2**28
_FEWEST_SETTINGS_FOR_GRAM = 8


class Plan(NamedTuple):
    """`settings` is the length of the rule's leading axis, if it is a stack of rules."""

    sampler: AbstractSampler
    profiles: dict[str, Array]
    rule: AnyRule
    key: PRNGKeyArray
    saves: Stops
    settings: int | None = None
    devices: Devices = Devices()

    @property
    def lane_limit(self) -> int:
        """How many runs may advance side by side on a device."""
        budget = _NUMBERS_IN_CACHE if on_cpu() else _NUMBERS_ON_ACCELERATOR
        return max(1, budget // (self.sampler.numbers_per_run * (self.settings or 1)))

    @property
    def by_gram(self) -> bool:
        return not on_cpu() or (self.settings or 1) >= _FEWEST_SETTINGS_FOR_GRAM


def first_setting(rule: AnyRule, settings: int | None) -> AnyRule:
    """The first of a stack of rules, which all have its structure."""
    return jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, rule) if settings else rule


@eqx.filter_jit
def drive_in_trace(plan: Plan, runs: int, valid: Array) -> tuple[Readings, Status]:
    trainer, saves = Trainer(plan.sampler, plan.rule, plan.profiles), plan.saves
    valid &= all_met(trainer.requirements())
    stop = jnp.where(valid, saves.blocks[-1] + 1, 0)

    def whole_run(index: Array) -> tuple[Readings, Status]:
        key = jax.random.fold_in(plan.key, index)
        run = advance(trainer, key, begin(trainer, saves), saves, jnp.int32(0), stop, plan.by_gram)
        return finish(trainer, run, valid)

    return jax.lax.map(whole_run, jnp.arange(runs), batch_size=min(runs, plan.lane_limit))


def drive_from_host(
    plan: Plan, runs: int, report: Callable[[float], Any], cancelled: threading.Event
) -> tuple[Readings, Status]:
    """Advance lanes of runs on every core, in chunks short enough for Ctrl-C to be heard.

    `report` is given each share of the work as it is done. Results have shape (runs, *settings).
    """
    plan = plan._replace(devices=plan.devices.first(runs))
    devices, threads = plan.devices.count, threads_for(plan.devices)
    lanes = threads * -(-runs // (threads * devices * plan.lane_limit))
    width = devices * -(-runs // (lanes * devices))
    firsts, blocks = range(0, runs, width), int(plan.saves.blocks[-1]) + 1

    def drive_lane(first_run: int) -> tuple[Readings, Status]:
        indices = np.arange(first_run, first_run + width)
        lane, done, chunk, results = plan.devices.share_out(blank_lane(plan, indices)), 0, 1, None
        while done < blocks and not cancelled.is_set():
            stop, began = min(done + chunk, blocks), time.perf_counter()
            lane, results, met, over = advance_lane(
                plan, indices, lane, np.int32(done), np.int32(stop)
            )
            if done == 0 and plan.settings is None:
                enforce(met)
            stop = blocks if np.all(np.asarray(over)) else stop
            report((stop - done) / (blocks * len(firsts)))
            done, chunk = stop, max(1, int(paced(chunk, began)))
        return jax.device_get(results)

    parts = dict(
        concurrently(lambda i: (i, drive_lane(i)), firsts, min(threads, len(firsts)), cancelled)
    )
    return jax.tree.map(lambda *values: np.concatenate(values)[:runs], *map(parts.get, firsts))


def each_run(plan: Plan, function: Callable[..., Any], indices: Any, lane: Run | None) -> Any:
    """`function(trainer, index, run)` for each run, and each setting on that run's samples."""

    def one(rule: AnyRule, index: Array, run: Run | None) -> Any:
        return function(Trainer(plan.sampler, rule, plan.profiles), index, run)

    if plan.settings is not None:
        one = eqx.filter_vmap(one, in_axes=(eqx.if_array(0), None, 0), axis_size=plan.settings)
    if len(indices) == 1:  # A batch axis, even of one, makes matrix products slower.
        return jax.lax.map(lambda member: one(plan.rule, *member), (indices, lane))
    return jax.vmap(functools.partial(one, plan.rule))(indices, lane)


def blank_lane(plan: Plan, indices: Any) -> Run:
    """Room for these runs. `advance_lane` begins them when it is asked for the first block."""
    return jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), _lane.shapes(plan, indices))


@program
def _lane(plan: Plan, indices: Any) -> Run:
    return each_run(plan, lambda trainer, *_: begin(trainer, plan.saves), indices, None)


@program
def advance_lane(
    plan: Plan, indices: Any, lane: Run, first: Any, stop: Any
) -> tuple[Run, tuple[Readings, Status], Requirements, Array]:
    """The lane, its results so far, what held at the start, and which runs have overflowed.

    Beginning and finishing here too costs little, and leaves one program to compile.
    """

    def on_a_device(shared: tuple[Plan, Array, Array], indices: Array, lane: Run) -> Any:
        plan, first, stop = shared

        def one(trainer: Trainer, index: Array, run: Run) -> Any:
            run = jax.tree.map(
                functools.partial(jnp.where, first == 0), begin(trainer, plan.saves), run
            )
            key, met = jax.random.fold_in(plan.key, index), trainer.requirements()
            run = advance(trainer, key, run, plan.saves, first, stop, plan.by_gram)
            over = ~jnp.all(jnp.isfinite(run.learner.position))
            return run, finish(trainer, run, all_met(met)), met, over

        return each_run(plan, one, indices, lane)

    return over_devices(on_a_device, plan.devices, (plan, first, stop), indices, lane)
