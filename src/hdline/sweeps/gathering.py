"""Gather outcomes into labelled arrays."""

import logging

import numpy as np
import xarray

from hdline.results import CURVES, STATUSES
from hdline.sweeps.cells import Outcome
from hdline.sweeps.grid import Grid

FORMAT_VERSION = 1
FAILURES = ["diverged", "solver_failed", "invalid"]
_MOST_ERRORS, _MOST_NAMED = 20, 4


class Gatherer:
    """A cell that could not be run is `invalid` and NaN, and `errors` says why."""

    def __init__(self, grid: Grid, times: np.ndarray, time_unit: str, runs: int | None) -> None:
        self._grid, self._times, self._time_unit, self._runs = grid, times, time_unit, runs
        self._per_run = () if runs is None else (runs,)
        self._status = np.full((grid.size, *self._per_run), STATUSES.index("invalid"), np.int8)
        self._values: dict[str, np.ndarray] = {}
        self.done, self.errors = np.zeros(grid.size, bool), set[str]()

    def add(self, outcome: Outcome) -> None:
        self.done[outcome.cells] = True
        if outcome.error and len(self.errors) < _MOST_ERRORS:
            self.errors.add(outcome.error)
        for name, values in outcome.values.items():
            if name == "status":
                self._status[outcome.cells] = values
            elif name != self._time_unit:
                self._column(name, values)[outcome.cells, *map(slice, values.shape[1:])] = values

    def dataset(self) -> xarray.Dataset:
        if not self._values:
            raise ValueError(f"No cell could be run. {' '.join(sorted(self.errors)[:3])}")
        grid, time = self._grid, self._time_unit
        axes, runs = grid.outer + grid.settings, ["run"] * len(self._per_run)

        def labelled(values: np.ndarray, rest: list[str]) -> xarray.Variable:
            values = values.reshape([*(len(axis.values) for axis in axes), *values.shape[1:]])
            variable = xarray.Variable([axis.name for axis in axes] + rest, values)
            return variable.transpose(*(axis.name for axis in grid.axes), *rest)

        variables = {}
        for name, values in sorted(self._values.items()):
            is_in_time = name in ("t", "steps", "standard_error")
            rest = [*runs, time] if name in CURVES else [time] if is_in_time else None
            entries = [f"{name}_entry"] * (values.ndim - 1)
            # A field's axis has the field's name, which the curve of γ may share.
            label = f"{name}_curve" if name in [axis.name for axis in axes] else name
            variables[label] = labelled(values, rest or entries)
        variables["status"] = labelled(np.array(STATUSES, object)[self._status], runs)
        variables["ok"] = labelled(self._status == STATUSES.index("ok"), runs)
        coordinates = {axis.name: _storable(axis.labels) for axis in grid.axes}
        coordinates[time] = self._times
        attributes = {"format_version": FORMAT_VERSION, "errors": "\n".join(sorted(self.errors))}
        return xarray.Dataset(variables, coordinates, attributes)

    def _column(self, name: str, values: np.ndarray) -> np.ndarray:
        """Tuned vectors of different lengths share a column, padded with NaN."""
        shape = (self._grid.size, *values.shape[1:])
        column = self._values.get(name)
        if column is None:
            column = np.full(shape, np.nan, values.dtype)
        elif any(missing := np.maximum(np.subtract(shape, column.shape), 0)):
            column = np.pad(column, [(0, count) for count in missing], constant_values=np.nan)
        self._values[name] = column
        return column


def _storable(labels: np.ndarray) -> np.ndarray:
    """NetCDF 3 has only 32-bit integers. Larger ones are floats where that is exact, or text."""
    if labels.dtype.kind not in "iuO" or all(abs(label) < 2**31 for label in labels.tolist()):
        return labels
    return labels.astype(float if all(abs(x) <= 2**53 for x in labels.tolist()) else str)


def named_cells(chosen: xarray.DataArray) -> str:
    """The first few cells at which a mask is true, by their labels."""
    places = np.argwhere(chosen.values)
    names = [
        ", ".join(f"{n} = {chosen[n].values[i]}" for n, i in zip(chosen.dims, place, strict=True))
        for place in places[:_MOST_NAMED]
    ]
    more = f"; and {len(places) - len(names):,} more" * (len(places) > len(names))
    return "; ".join(names) + more


def report_failures(results: xarray.Dataset) -> None:
    """Means and minima skip NaN, so a failed cell could otherwise go unseen."""
    status = results["status"]
    has_failed = status.isin(FAILURES) | results["risk"].isnull().any(results["risk"].dims[-1:])
    counts = [
        f"{n:,} {name}" for name in STATUSES if (n := int((has_failed & (status == name)).sum()))
    ]
    if counts:
        logging.getLogger("hdline").warning(
            "Of the sweep's %s results, some failed (%s): %s. %s",
            f"{status.size:,}",
            ", ".join(counts),
            named_cells(has_failed),
            results.attrs["errors"].partition("\n")[0],
        )
