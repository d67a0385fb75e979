"""The entry point of sweeps."""

import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import xarray
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from hdline.checks import MAX_SAVED_VALUES, check_count, check_times
from hdline.kernels import is_outermost
from hdline.numerics import is_double
from hdline.ode.predict import checked_rtol
from hdline.sgd.draws import as_threefry
from hdline.sgd.simulate import PROGRESS_FORMAT
from hdline.sweeps.cells import Outcome, Units, batches
from hdline.sweeps.fingerprint import traits
from hdline.sweeps.grid import Grid
from hdline.sweeps.predicting import Predictor
from hdline.sweeps.simulating import Simulator
from hdline.sweeps.store import Store, only_writer
from hdline.sweeps.table import FORMAT_VERSION, Table
from hdline.sweeps.tuning import Optimiser

_OPTIONS = {
    "predict": ("rtol",),
    "simulate": ("key", "runs"),
    "tune": ("objective", "target", "frozen", "bounds"),
}
_CELLS_PER_PAGE, _SAMPLED_GROUPS, _SAMPLED_STEPS = 1024, 4, 4096


def sweep(
    problem: Any,
    rule: Any,
    times: Any,
    axes: Mapping[str, Any] | None = None,
    *,
    mode: Literal["predict", "simulate", "tune"] = "predict",
    batch_size: int = 1,
    time_unit: Literal["t", "steps"] = "t",
    step_size_unit: Literal["gamma", "learning_rate", "threshold"] = "gamma",
    folder: str | Path | None = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Predict, simulate or tune every cell of a grid, on all local devices.

    Args:
        problem: A problem, or a function of some axes that gives one, such as
            `hd.problems.isotropic`. A list or mapping of either becomes the axis "problem".
        rule: A rule, or a function of some axes and of `problem`, `d` or `batch_size`. A list or
            mapping of either becomes the axis "rule".
        times: Sorted save times. Tuning takes the last as its horizon.
        axes: Values by name: any field or argument of the problem or the rule, "batch_size", and
            "seed" for the key of a simulation. Write "problem.x" or "rule.x" if both have an x.
        mode: What to do in each cell.
        batch_size: B, unless it is an axis.
        time_unit: Whether `times` are t, or counts of steps.
        step_size_unit: Whether the rule's step sizes are γ, learning rates γB/d, or shares of
            each cell's `theory.stability_threshold`.
        folder: Where to keep finished chunks, so that the same call resumes. Under
            `jax.distributed` the processes then split the work, and each returns the whole.
        progress: Whether to show a progress bar.
        **options: `rtol` to predict; `key` and `runs` to simulate; `objective`, `target`, `frozen`
            and `bounds` to tune.

    Returns:
        The curves, `status` and `ok` over the axes, any runs, and time.
    """
    units = Units(time_unit, step_size_unit)
    plan = Sweep(Grid(problem, rule, axes or {}, batch_size), times, mode, units, options)
    if folder is None:
        return plan.run(None, progress)
    with only_writer(Path(folder), jax.process_index()):
        store = Store(Path(folder), plan.fingerprint())
        if store.others():
            raise ValueError(f"{folder} holds chunks of a different sweep. Choose another folder.")
        return plan.run(store, progress)


class Estimate(NamedTuple):
    cells: int
    result_bytes: int
    seconds: float


class Sweep:
    def __init__(
        self, grid: Grid, times: Any, mode: str, units: Units, options: Mapping[str, Any]
    ) -> None:
        _check_choice("mode", mode, tuple(_OPTIONS))
        _check_choice("time_unit", units.time, ("t", "steps"))
        _check_choice("step_size_unit", units.step_size, ("gamma", "learning_rate", "threshold"))
        for name in options:
            _check_choice(f"an option of the mode {mode!r}", name, _OPTIONS[mode])
        if not is_outermost():
            raise ValueError(
                "sweep drives its work from the host, so call it outside jit and vmap."
            )
        if mode != "simulate" and "seed" in [axis.name for axis in grid.axes]:
            raise ValueError(
                "The axis 'seed' is for simulations. A problem's own is 'problem.seed'."
            )
        times = np.atleast_1d(times)
        check_times(times)
        self.grid, self._times, self._mode, self._units = grid, times.astype(float), mode, units
        self._options, self._rtol = options, checked_rtol(options.get("rtol"))[0]
        self._runs = check_count("runs", options.get("runs", 1)) if mode == "simulate" else None
        self._key: PRNGKeyArray = options.get("key", jax.random.key(0))
        as_threefry(self._key)
        self._saved = grid.size * len(times) * (self._runs or 1)
        check_count("cells × runs × save times", self._saved, MAX_SAVED_VALUES)
        frozen = options.get("frozen", ())
        self._frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        for name in {*self._frozen, *(options.get("bounds") or ())} - grid.rule_fields:
            if (
                grid.rule_fields
            ):  # Else a function builds the rules, whose fields are not known yet.
                raise ValueError(f"The rule has no field {name!r}.")
        self._costs = self._expected_costs()

    def run(self, store: Store | None, progress: bool) -> xarray.Dataset:
        table = Table(self.grid, self._times, self._units.time, self._runs)
        for outcome in store.unread() if store else ():
            table.add(outcome)
        cells = self._cells_in_order(
            *((jax.process_index(), jax.process_count()) if store else (0, 1))
        )
        total, cells = self._cost(cells), cells[~table.done[cells]]
        options = {
            "desc": "sweeping",
            "leave": False,
            "bar_format": PROGRESS_FORMAT,
            "smoothing": 0.02,
        }
        # A log needs few lines.
        options["mininterval"] = options["delay"] = 0.1 if sys.stderr.isatty() else 10
        with tqdm(
            total=total * (1 + 1e-9),
            initial=total - self._cost(cells),
            disable=not progress,
            **options,
        ) as bar:
            work = batches(self.grid, cells, self._times, self._units)
            engine = self._engine(lambda cells, share: bar.update(share * self._cost(cells)))
            with contextlib.closing(engine.run(work)) as outcomes:
                for outcome in outcomes:
                    if store:
                        store.save(outcome)
                    table.add(outcome)
                    if self._mode != "simulate" or outcome.error:
                        bar.update(self._cost(outcome.cells))
        while store and not table.done.all():  # Other processes are still at work.
            time.sleep(0.2)
            for outcome in store.unread():
                table.add(outcome)
        return table.dataset()

    def estimate(self) -> Estimate:
        """Time the first cells of a few groups, once compiled, and scale that up."""
        grid, engine, rates = self.grid, self._engine(lambda *_: None), []
        order, errors = np.argsort(self._costs, kind="stable"), []
        sampled = np.unique(np.linspace(0, grid.groups - 1, _SAMPLED_GROUPS).astype(int))
        count = min(grid.group_size, 1 if self._mode == "tune" else 64)
        for group in order[sampled]:
            began, cells = time.perf_counter(), group * grid.group_size + np.arange(count)
            for batch in batches(grid, cells, self._times, self._units):
                if isinstance(batch, Outcome):
                    errors.append(batch.error)
                else:
                    building = time.perf_counter() - began
                    steps = max(batch.times[-1] * (batch.problem.d or 1) / batch.batch_size, 1)
                    share = min(_SAMPLED_STEPS / steps, 1) if self._mode == "simulate" else 1
                    for _ in range(2):
                        began = time.perf_counter()
                        list(engine.run([batch._replace(times=share * batch.times)]))
                    running = (time.perf_counter() - began) / share * grid.group_size / count
                    rates.append((self._costs[group], building + running))
        if not rates:
            raise ValueError(f"None of the cells tried could be built. {errors[0]}")
        costs, seconds = np.transpose(rates)
        each = (
            np.interp(self._costs, costs, seconds)
            if np.ptp(costs)
            else np.full(grid.groups, seconds.mean())
        )
        return Estimate(grid.size, self._result_bytes, float(each.sum()) / jax.process_count())

    def fingerprint(self) -> bytes:
        """Tells sweeps apart. A function is known by what it builds for three of the groups."""
        grid, key = self.grid, jax.random.bits(self._key, (2,))
        facts = [FORMAT_VERSION, self._mode, self._units, is_double(), self._times, grid.inputs]
        facts += [sorted({**self._options, "key": key}.items()), grid.axes]
        for group in sorted({0, grid.groups // 2, grid.groups - 1}):
            with contextlib.suppress(Exception):  # The cells will be invalid, and say why.
                facts.append(traits(grid.build(group)))
        return repr(traits(facts)).encode()

    @property
    def _result_bytes(self) -> int:
        return self._saved * 7 * (8 if is_double() else 4)

    def _engine(self, report: Any) -> Predictor | Simulator | Optimiser:
        if self._mode == "predict":
            return Predictor(self.grid.size, self.grid.group_size, self._rtol)
        if self._mode == "simulate":
            return Simulator(self.grid.group_size, self._key, self._runs or 1, report)
        return Optimiser([*self.grid.swept_fields, *self._frozen], self._options)

    def _expected_costs(self) -> np.ndarray:
        """Of one cell in each group, up to a factor. Only d and the batch size are known so far."""
        outer = self.grid.outer
        named = {
            axis.name.removeprefix("problem."): axis.labels.reshape(
                [-1 if a is axis else 1 for a in outer]
            )
            for axis in outer
            if axis.labels.dtype.kind in "iuf"
        }
        d, batch = (
            np.nan_to_num(named.get(name, 1.0), nan=1, posinf=1).clip(1)
            for name in ("d", "batch_size")
        )
        steps = self._times[-1] * (1.0 if self._units.time == "steps" else d / batch)
        cost = (
            (steps + 1) * (d + batch)
            if self._mode == "simulate"
            else 1 + np.minimum(steps / 1024, 1)
        )
        return np.broadcast_to(cost, [len(axis.values) for axis in outer]).ravel()

    def _cost(self, cells: np.ndarray) -> float:
        return float(self._costs[cells // self.grid.group_size].sum())

    def _cells_in_order(self, process: int, processes: int) -> np.ndarray:
        """This process's cells, by cost, so that those that run together end together."""
        size = self.grid.group_size
        # Groups that share a problem stay together, so that it is built once.
        costs = self._costs.reshape(-1, self.grid.groups_per_problem)
        groups = (
            np.arange(costs.size)
            .reshape(costs.shape)[np.argsort(-costs.max(axis=1), kind="stable")]
            .ravel()
        )
        cells = (groups[:, None] * size + np.arange(size)).ravel()
        page = 1 if self._mode == "tune" else min(size, _CELLS_PER_PAGE)
        return cells[np.arange(len(cells)) // page % processes == process]


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but it is {value!r}.")
