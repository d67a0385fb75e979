"""The entry point of sweeps."""

import contextlib
import sys
import time
import timeit
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import xarray
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from hdline.ode.integrate import check_rtol
from hdline.prediction.real_start import BUDGET
from hdline.sgd.draws import as_threefry
from hdline.sgd.simulate import PROGRESS_FORMAT
from hdline.support.checks import (
    MAX_SAVED_VALUES,
    POSITIVE,
    check_count,
    check_scalar,
    check_times,
    check_type,
)
from hdline.support.internals import is_outermost
from hdline.support.numerics import is_double
from hdline.sweeps.cells import Batch, Outcome, batches
from hdline.sweeps.checking import seconds_to_check, with_checks
from hdline.sweeps.costs import Costs
from hdline.sweeps.fingerprint import WatchedGrid, objective_code, traits
from hdline.sweeps.gathering import FORMAT_VERSION, Gatherer, report_failures
from hdline.sweeps.grid import Grid
from hdline.sweeps.predicting import Predictor
from hdline.sweeps.simulating import Simulator
from hdline.sweeps.store import Store, only_writer
from hdline.sweeps.tuning import CellTuner
from hdline.sweeps.units import Units

_OPTIONS = {
    "predict": ("rtol", "check", "budget"),
    "simulate": ("key", "runs"),
    "tune": ("objective", "target", "frozen", "bounds", "check"),
}
_SAMPLED_GROUPS, _SAMPLED_STEPS = 4, 4096

Engine = Predictor | Simulator | CellTuner


def sweep(
    problem: Any,
    rule: Any,
    times: Any = None,
    axes: Mapping[str, Any] | None = None,
    *,
    steps: Any = None,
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
        rule: An optimiser or a rule, or a function of some axes and of `problem`, `d` or
            `batch_size` that gives one. A list or mapping of these becomes the axis "rule".
        times: Sorted save times. Tuning takes the last as its horizon.
        axes: Values by name: any field or argument of the problem or the rule, "batch_size", and
            "seed" for the key of a simulation. Write "problem.x" or "rule.x" if both have an x.
        steps: Sorted counts of steps, in place of `times` with `time_unit="steps"`.
        mode: What to do in each cell.
        batch_size: B, unless it is an axis.
        time_unit: Whether `times` are t, or counts of steps.
        step_size_unit: Whether the rule's step sizes are γ, learning rates γB/d, or shares of
            each cell's `theory.stability_threshold`. For AdaGrad-Norm and its kin, that is η/b.
            An optimiser's bare number is a learning rate, unless this says "threshold".
        folder: Where to keep finished chunks, so that the same call resumes. Under
            `jax.distributed` the processes then split the work, and each returns the whole.
        progress: Whether to show a progress bar.
        **options: `rtol`, `check` and `budget` to predict; `key` and `runs` to simulate;
            `objective`, `target`, `frozen`, `bounds` and `check` to tune.

    Returns:
        The curves, `status` and `ok` over the axes, any runs, and time. If any cell failed, a
        warning is logged.
    """
    if (times is None) == (steps is None):
        raise ValueError("Give either times (as t, in samples per dimension) or steps.")
    times, time_unit = (times, time_unit) if steps is None else (steps, "steps")
    units, inputs = Units(time_unit, step_size_unit), (problem, rule, axes or {}, batch_size)
    if folder is None:
        results = Sweep(Grid(*inputs), times, mode, units, options).run(None, progress)
    else:
        grid = WatchedGrid(*inputs)
        plan = Sweep(grid, times, mode, units, options)
        with only_writer(Path(folder), jax.process_index()):
            store = Store(Path(folder), plan.fingerprint(), grid.digests)
            store.refuse_others()
            results = plan.run(store, progress)
    report_failures(results)
    return results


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
        self._options, self._rtol = options, options.get("rtol")
        if self._rtol is not None:
            check_rtol(self._rtol)
        self._is_checked, self._budget = options.get("check", True), options.get("budget", BUDGET)
        check_type("check", self._is_checked, bool, "False")
        check_scalar("budget", self._budget, POSITIVE)
        self._runs = check_count("runs", options.get("runs", 1)) if mode == "simulate" else None
        self._key: PRNGKeyArray = options.get("key", jax.random.key(0))
        as_threefry(self._key)
        self._saved = grid.size * len(times) * (self._runs or 1)
        check_count("cells × runs × save times", self._saved, MAX_SAVED_VALUES)
        frozen = options.get("frozen", ())
        self._frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        unknown = {*self._frozen, *(options.get("bounds") or ())} - grid.rule_fields
        # If a function builds the rules, their fields are not known yet.
        if unknown and grid.rule_fields:
            raise ValueError(f"The rule has no field {unknown.pop()!r}.")
        self._costs = Costs(grid, mode, self._times[-1], units.time)

    def run(self, store: Store | None, progress: bool) -> xarray.Dataset:
        gathered = Gatherer(self.grid, self._times, self._units.time, self._runs)
        for outcome in store.unread() if store else ():
            gathered.add(outcome)
        costs = self._costs
        process, processes = (jax.process_index(), jax.process_count()) if store else (0, 1)
        share = costs.share(process, processes)
        cells = share[~gathered.done[share]]
        with _progress_bar(costs.of(share), costs.of(cells), progress) as bar:
            engine = self._engine(lambda cells, part: bar.update(part * costs.of(cells)))
            with contextlib.closing(self._outcomes(engine, cells, progress)) as outcomes:
                for outcome in outcomes:
                    if store:
                        store.save(outcome)
                    gathered.add(outcome)
                    if self._mode != "simulate" or outcome.error:
                        bar.update(costs.of(outcome.cells))
        while store and not gathered.done.all():  # Other processes are still at work.
            time.sleep(0.2)
            for outcome in store.unread():
                gathered.add(outcome)
        return gathered.dataset()

    def estimate(self) -> Estimate:
        """Time the first cells of a few groups, once compiled, and scale that up."""
        grid, costs, engine = self.grid, self._costs.by_group, self._engine(lambda *_: None)
        sampled = np.unique(np.linspace(0, grid.groups - 1, _SAMPLED_GROUPS).astype(int))
        count, timings, errors = min(grid.group_size, 1 if self._mode == "tune" else 64), [], []
        for group in np.argsort(costs, kind="stable")[sampled]:
            began, cells = time.perf_counter(), group * grid.group_size + np.arange(count)
            for batch in batches(grid, cells, self._times, self._units):
                if isinstance(batch, Outcome):
                    errors.append(batch.error)
                    continue
                building = time.perf_counter() - began
                running = self._seconds_for(engine, batch) * grid.group_size / count
                timings.append((costs[group], building + running))
        if not timings:
            raise ValueError(f"None of the cells tried could be built. {errors[0]}")
        known, seconds = np.transpose(timings)
        each = np.interp(costs, known, seconds).mean() if np.ptp(known) else seconds.mean()
        result_bytes = self._saved * 8 * (8 if is_double() else 4)
        return Estimate(grid.size, result_bytes, float(each) * grid.groups / jax.process_count())

    def fingerprint(self) -> bytes:
        """Tells sweeps apart, except by what their functions build. `WatchedGrid` sees to that."""
        grid, options = self.grid, {**self._options, "key": jax.random.bits(self._key, (2,))}
        if callable(objective := options.get("objective")):
            options["objective"] = objective_code(objective)
        facts = [FORMAT_VERSION, self._mode, self._units, is_double(), self._times, grid.inputs]
        return repr(traits([*facts, sorted(options.items()), grid.axes])).encode()

    def _outcomes(self, engine: Engine, cells: np.ndarray, progress: bool) -> Generator[Outcome]:
        def build(cells: np.ndarray) -> Iterator[Batch | Outcome]:
            return batches(self.grid, cells, self._times, self._units)

        outcomes = engine.run(build(cells))
        if self._mode == "predict" and self._is_checked:
            return with_checks(outcomes, build, float(self._budget), progress)
        return outcomes

    def _seconds_for(self, engine: Engine, batch: Batch) -> float:
        """A simulation is timed over its first steps only."""
        steps = max(batch.times[-1] * (batch.problem.d or 1) / batch.batch_size, 1)
        share = min(_SAMPLED_STEPS / steps, 1) if self._mode == "simulate" else 1
        work = [batch._replace(times=share * batch.times)]
        outcomes = list(engine.run(work))
        seconds = timeit.timeit(lambda: list(engine.run(work)), number=1) / share
        if self._mode == "predict" and self._is_checked:
            seconds += seconds_to_check(batch, outcomes, float(self._budget))
        return seconds

    def _engine(self, report: Any) -> Engine:
        if self._mode == "predict":
            return Predictor(self.grid.size, self.grid.group_size, self._rtol)
        if self._mode == "simulate":
            return Simulator(self.grid.group_size, self._key, self._runs or 1, report)
        return CellTuner([*self.grid.swept_fields, *self._frozen], self._options)


def _progress_bar(total: float, left: float, is_shown: bool) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 10  # A log needs few lines.
    return tqdm(
        desc="sweeping",
        total=total * (1 + 1e-9),
        initial=total - left,
        disable=not is_shown,
        leave=False,
        bar_format=PROGRESS_FORMAT,
        smoothing=0.02,
        mininterval=interval,
        delay=interval,
    )


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but it is {value!r}.")
