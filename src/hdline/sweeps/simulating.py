"""Simulate a group's settings together, on one stream of samples."""

import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from hdline.results import Curve
from hdline.sgd.drivers import drive_from_host
from hdline.sgd.simulate import plan_for
from hdline.support.checks import SEED, as_argument, check_scalar
from hdline.support.kernels import on_cpu
from hdline.support.parallel import Devices, concurrently, threads_for
from hdline.sweeps.cells import Batch, Outcome

_SETTINGS_ON_CPU, _SETTINGS_ON_ACCELERATOR = 64, 1024


class Simulator:
    def __init__(
        self,
        group_size: int,
        key: PRNGKeyArray,
        runs: int,
        report: Callable[[np.ndarray, float], Any],
    ) -> None:
        most = _SETTINGS_ON_CPU if on_cpu() else _SETTINGS_ON_ACCELERATOR
        self.width = -(-group_size // -(-group_size // most))
        self._key, self._runs, self._report = key, runs, report
        self._cancelled = threading.Event()

    def run(self, work: Iterable[Batch | Outcome]) -> Generator[Outcome]:
        parts = (p for b in work for p in (b.in_parts(self.width) if isinstance(b, Batch) else [b]))
        threads = max(threads_for(Devices()) // self._runs, 1)
        return concurrently(self._simulate, parts, threads, self._cancelled)

    def _simulate(self, batch: Batch | Outcome) -> Outcome:
        if isinstance(batch, Outcome):
            return batch
        cells, problem, _, times, batch_size, seed = batch
        rules = batch.padded_rules(self.width)
        try:
            check_scalar("seed", seed or 0, SEED)
            key = self._key if seed is None else jax.random.key(np.uint32(seed))
            plan, steps, _ = plan_for(problem, rules, times, key, batch_size, settings=self.width)
            plan = plan._replace(devices=Devices.local())
            results = drive_from_host(
                plan, self._runs, lambda share: self._report(cells, share), self._cancelled
            )
        except ValueError as error:
            return Outcome.of_error(cells, error)
        readings, status = jax.tree.map(lambda x: np.swapaxes(x, 0, 1)[: len(cells)], results)
        t, steps = (np.tile(as_argument(x), (len(cells), 1)) for x in (times, steps))
        return Outcome.of(cells, Curve.of(plan.sampler.source, t, steps, readings, status))
