"""Predict cells in chunks. All cells whose arrays have the same shapes share one program."""

import functools
import math
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from hdline.dynamics.inputs import compressed_source
from hdline.ode.integrate import Method, default_rtol
from hdline.ode.solve import Extras, solve
from hdline.optimisers import AnyRule
from hdline.problems.sources import AbstractSource
from hdline.results import Curve
from hdline.support.checks import as_argument
from hdline.support.kernels import map_wanted, on_cpu, program
from hdline.support.parallel import Devices, concurrently, over_devices, paced, threads_for
from hdline.sweeps.cells import Batch, Outcome

_CELLS_ON_CPU, _CELLS_ON_ACCELERATOR = 256, 2**13
_BYTES_ON_CPU = 2**25
_WORKING_COPIES = 100
"""A solve holds about this many arrays the size of its modes."""

Part = tuple[AbstractSource, Batch]


class Predictor:
    def __init__(self, grid_size: int, group_size: int, rtol: float | None) -> None:
        self._devices, self._rtol = Devices.local(), rtol
        self._grid_size, self._group_size = grid_size, group_size
        # Chunks start nearly empty and fill up while they stay short, so that Ctrl-C is heard.
        self._fill = 4.0 * self._devices.count if on_cpu() else math.inf

    def run(self, work: Iterable[Batch | Outcome]) -> Generator[Outcome]:
        # With a second thread, an accelerator works on while the host fetches the last results.
        threads = threads_for(self._devices) if on_cpu() else 2
        return concurrently(self._solve, self._chunks(work), threads, threading.Event())

    def _shape(self, source: AbstractSource, times: np.ndarray) -> tuple[int, int]:
        """The cells and the distinct problems that a chunk has room for."""
        shared = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(source))
        each = 10 * times.nbytes + (0 if on_cpu() else _WORKING_COPIES * shared)
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 4 * _BYTES_ON_CPU)
        cells = max(
            min(_CELLS_ON_CPU if on_cpu() else _CELLS_ON_ACCELERATOR, memory // 4 // each), 1
        )
        if not on_cpu():  # Padding costs as much as real cells there, so the chunks are made even.
            per_device = -(-self._grid_size // self._devices.count)
            cells = -(-per_device // -(-per_device // cells))
        cells *= self._devices.count
        return cells, max(min(-(-cells // self._group_size) + 1, memory // 16 // shared), 1)

    def _chunks(self, work: Iterable[Batch | Outcome]) -> Iterator[list[Part] | Outcome]:
        waiting: dict[Any, list[Part]] = {}
        for batch in work:
            if isinstance(batch, Outcome):
                yield batch
                continue
            try:
                source = compressed_source(batch.problem, batch.rules, batch.batch_size)
            except ValueError as error:
                yield Outcome.of_error(batch.cells, error)
                continue
            leaves, structure = jax.tree.flatten((source, batch.take(0).rules))
            kind = structure, tuple(x.shape if eqx.is_array(x) else x for x in leaves)
            cells, problems = self._shape(source, batch.times)
            # Its source is all that is needed now, and far smaller.
            batch = batch._replace(problem=None)
            while len(batch.cells):
                parts = waiting.setdefault(kind, [])
                room = max(int(min(cells, self._fill)) - sum(len(b.cells) for _, b in parts), 0)
                parts += [(source, batch.take(slice(room)))] * (room > 0)
                if len(batch.cells) >= room or len(parts) == problems:
                    yield waiting.pop(kind)
                batch = batch.take(slice(room, None))
        yield from waiting.values()

    def _solve(self, parts: list[Part] | Outcome) -> Outcome:
        if isinstance(parts, Outcome):
            return parts
        size, problems = self._shape(parts[0][0], parts[0][1].times)
        cells = np.concatenate([batch.cells for _, batch in parts])
        # Cells are dealt to the devices in turn, so that a chunk that is not full is shared too.
        order = np.arange(size).reshape(-1, self._devices.count).T.ravel()
        chosen = np.minimum(order, len(cells) - 1)
        which = np.repeat(np.arange(len(parts)), [len(batch.cells) for _, batch in parts])
        padded = [(s, b.times) for s, b in parts + parts[:1] * (problems - len(parts))]
        shared = _joined(np.stack, padded)
        rules = _joined(lambda rows: np.concatenate(rows)[chosen], [b.rules for _, b in parts])
        rtol = as_argument(self._rtol or default_rtol(parts[0][0], rules))
        began = time.perf_counter()
        try:
            curves = _predict(self._devices, shared, rtol, which[chosen], rules, order < len(cells))
        except ValueError as error:  # The rule has no meaning for this kind of problem.
            return Outcome.of_error(cells, error)
        places = np.argsort(order)[: len(cells)] if self._devices.count > 1 else slice(len(cells))
        curves = jax.tree.map(lambda x: x[places], jax.device_get(curves))
        if on_cpu():
            self._fill = max(paced(len(cells), began), self._devices.count)
        return Outcome.of(cells, curves)


def _joined(join: Any, trees: list[Any]) -> Any:
    return jax.tree.map(lambda *xs: join(xs) if eqx.is_array(xs[0]) else xs[0], *trees)


@program
def _predict(
    devices: Devices, shared: Any, rtol: Any, which: Any, rules: AnyRule, wanted: Any
) -> Curve:
    arrays, static = eqx.partition(rules, eqx.is_array)

    def one(shared: Any, rtol: Any, member: tuple[Any, AnyRule]) -> Curve:
        source, times = jax.tree.map(lambda x: x[member[0]] if eqx.is_array(x) else x, shared)
        rule = eqx.combine(member[1], static)
        return solve.inline(source, rule, times, Method(rtol), Extras({})).curve

    def on_a_device(fixed: Any, members: Any, wanted: Any) -> Curve:
        return map_wanted(functools.partial(one, *fixed), members, wanted)

    return over_devices(on_a_device, devices, (shared, rtol), (which, arrays), wanted)
