"""Tune each cell, and report its curve at the optimum."""

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from hdline.prediction.predict import predict
from hdline.support.checks import as_floats, is_off, parameters
from hdline.support.kernels import on_cpu
from hdline.support.parallel import Devices, concurrently, threads_for
from hdline.sweeps.cells import Batch, Outcome
from hdline.tuning.tune import tune


class CellTuner:
    """Each kind of rule takes those of the frozen fields and bounds that it has."""

    def __init__(self, frozen: list[str], options: Mapping[str, Any]) -> None:
        self._frozen, self._bounds, self._options = frozen, options.get("bounds") or {}, options

    def run(self, work: Iterable[Batch | Outcome]) -> Generator[Outcome]:
        cells = (p for b in work for p in (b.in_parts(1) if isinstance(b, Batch) else [b]))
        # A search is driven from the host, so each has a device to itself. CPU devices share cores.
        devices = [None] * threads_for(Devices()) if on_cpu() else jax.local_devices()
        jobs = zip(cells, itertools.cycle(devices))
        return concurrently(lambda job: self._tune(*job), jobs, len(devices), threading.Event())

    def _tune(self, batch: Batch | Outcome, device: Any) -> Outcome:
        if isinstance(batch, Outcome):
            return batch
        problem, times, batch_size = batch.problem, batch.times, batch.batch_size
        with jax.default_device(device) if device else contextlib.nullcontext():
            rule = jax.tree.map(
                lambda x: as_floats(x) if hasattr(x, "dtype") else x, batch.take(0).rules
            )
            fields = [name for name, _, _ in parameters(rule)]
            options = {
                **self._options,
                "frozen": [name for name in self._frozen if name in fields],
                "bounds": {name: pair for name, pair in self._bounds.items() if name in fields},
            }
            try:
                best = tune(problem, rule, float(times[-1]), batch_size=batch_size, **options)
                check = options.get("check", True)
                curve = predict(problem, best.rule, times, batch_size=batch_size, check=check)
            except ValueError as error:
                return Outcome.of_error(batch.cells, error)
        found = {
            f"tuned_{name}": value for name, value, _ in parameters(best.rule) if not is_off(value)
        }
        found |= {
            "objective": best.value,
            "converged": float(best.converged),
            "stop_time": best.stop_time,
        }
        if "target" in options and problem.d is not None:
            found["steps_to_target"] = best.value * problem.d / batch_size
        curve, found = jax.tree.map(lambda x: np.asarray(x)[None], (curve, found))
        return Outcome.of(batch.cells, curve, **found)
