"""Real runs that can be advanced in stages, and looked at in between."""

import itertools
import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.optimisers import AnyRule, as_optimiser
from hdline.results import Readings, RunState
from hdline.sgd.drivers import Plan, advance_lane, blank_lane, each_run, first_setting
from hdline.sgd.run import Run, Stops
from hdline.sgd.sampler import AbstractSampler
from hdline.sgd.trainer import Trainer
from hdline.support.checks import as_argument
from hdline.support.kernels import on_cpu, program
from hdline.support.parallel import Devices, concurrently, threads_for

MOST_SAVES = 320
"""In one stage. The room is fixed, so that every stage shares a program."""
_WIDEST_ON_CPU = 32
_WORK_PER_CALL = 1e8
"""A fraction of a second, so that Ctrl-C is heard."""


class Ensemble:
    """Runs with the given indices. Each depends on its index alone.

    The rule may be a stack of this many `settings`. Each run then has a row for every setting.
    """

    def __init__(
        self,
        sampler: AbstractSampler,
        profiles: dict[str, Array],
        rule: AnyRule,
        runs: range,
        settings: int | None = None,
    ) -> None:
        stops = self._stops(sampler, np.zeros(0), False)
        self._plan = Plan(sampler, profiles, rule, _key(), stops, settings)
        widest = min(self._plan.lane_limit, _WIDEST_ON_CPU if on_cpu() else len(runs), len(runs))
        self._indices = np.reshape(runs, (-1, math.gcd(1 << widest.bit_length() - 1, len(runs))))
        self._lanes = [blank_lane(self._plan, self._indices[0])] * len(self._indices)
        rows = len(runs) * (settings or 1)
        work = sampler.work_per_step(as_optimiser(first_setting(rule, settings)))
        self._work = work * rows / len(self._lanes)
        self._clock, self._last = np.zeros(rows), (0.0, np.zeros(rows))
        self.step = 0

    def advance(self, stop: int, saves: np.ndarray, is_final: bool = False) -> Readings:
        """Go on to the step `stop`, which ends a block. Readings have the shape (runs, saves).

        If the stage `is_final`, the runs stop at its last save, and can then go no further.
        Readings are infinite after a blow-up, and NaN for a run whose rule has lost its meaning.
        """
        sampler, cancelled = self._plan.sampler, threading.Event()
        plan, length = (
            self._plan._replace(saves=self._stops(sampler, saves, is_final)),
            sampler.block_length,
        )
        chunk = max(int(_WORK_PER_CALL / (self._work * length)), 1)
        edges = [*range(self.step // length, stop // length, chunk), stop // length]

        def drive(i: int) -> tuple[int, Run]:
            lane = self._lanes[i]
            for first, last in itertools.pairwise(np.array(edges, np.int32)):
                if not cancelled.is_set():
                    lane = advance_lane(plan, self._indices[i], lane, first, last)[0]
                    jax.block_until_ready(lane)
            return i, lane

        lanes = range(len(self._lanes))
        done = dict(concurrently(drive, lanes, min(threads_for(Devices()), len(lanes)), cancelled))
        self._lanes, self.step = [done[i] for i in lanes], stop
        parts = [(run.readings, run.blown_up, run.learner.rule_state.valid) for run in self._lanes]
        readings, blown_up, valid = self._joined(parts)

        def masked(values: np.ndarray) -> np.ndarray:
            values = values[:, : len(saves)].astype(np.result_type(values, float))
            values[blown_up[:, : len(saves)]], values[~valid] = np.inf, np.nan
            return values

        readings = jax.tree.map(masked, readings)
        self._tick(saves, readings.step_size)
        return readings

    def states(self) -> RunState:
        """Each run's state, with a leading axis of runs."""
        parts = [_state(self._plan, self._indices[0], lane) for lane in self._lanes]
        errors, accumulators, peak, gain = self._joined(parts)
        length = float(np.asarray(self._plan.sampler.source.step_length))
        return RunState(errors, accumulators, peak, as_argument(self._clock * length * gain))

    def _joined(self, parts: list[Any]) -> Any:
        """The lanes' results, with a row for each run and setting."""
        whole = jax.tree.map(lambda *values: np.concatenate(values), *jax.device_get(parts))
        return jax.tree.map(np.concatenate, whole) if self._plan.settings else whole

    def _tick(self, saves: np.ndarray, step_sizes: np.ndarray) -> None:
        """Add up γ from its values at the saves. Only a table's noise reads this, and roughly."""
        steps = np.append(self._last[0], saves)
        values = np.column_stack([self._last[1], step_sizes])
        with np.errstate(invalid="ignore"):
            self._clock += np.trapezoid(values, steps, axis=1)
        self._last = steps[-1], values[:, -1]

    @staticmethod
    def _stops(sampler: AbstractSampler, saves: np.ndarray, is_final: bool) -> Stops:
        """The spare ones lie beyond any run's end, so that they keep it going until `is_final`."""
        blocks, offsets = divmod(saves, sampler.block_length)
        spare = 0, MOST_SAVES - len(saves)
        blocks = np.pad(blocks, spare, constant_values=np.iinfo(np.int32).max)
        offsets = np.pad(offsets, spare, constant_values=-1 if is_final else 0)
        return Stops(*(jnp.asarray(x.astype(np.int32)) for x in (blocks, offsets)))


def _key() -> Array:
    """Always the same. `simulate` draws its keys anew, so its runs are independent of these."""
    return jax.random.key(0, impl="threefry2x32")


@program
def _state(plan: Plan, indices: Any, lane: Run) -> tuple[Array, Any, Array | None, Array]:
    def one(trainer: Trainer, _: Array, run: Run) -> tuple[Array, Any, Array | None, Array]:
        sampler, optimiser, (vectors, rule_state) = trainer.sampler, trainer.optimiser, run.learner
        unit, at_origin = jnp.sqrt(sampler.source.square_unit), sampler.error(0 * sampler.start())
        # A buffer that starts at zero is a velocity, which has no part of the origin's error.
        pairs = zip(vectors.value, optimiser.initial_vectors(jnp.ones(())), strict=True)
        errors = jnp.stack([sampler.error(v) - (1 - anchor) * at_origin for v, anchor in pairs])
        gain = jnp.asarray(optimiser.amplification, float)
        return unit * errors, rule_state.accumulators.value, rule_state.peak, gain

    return each_run(plan, one, indices, lane)
