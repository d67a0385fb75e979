"""Power laws read off a sweep. They do not depend on the scale of either axis."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import xarray

from hdline.sweeps.gathering import FAILURES, named_cells

_TIME_NAMES = ("t", "steps", "epochs", "time")


class Frontier(NamedTuple):
    """The lowest risk at each budget, over the budgets whose best d is inside the sweep's range.

    `exponent` is the slope of log risk against log flops, where a sample costs d flops.
    """

    flops: np.ndarray
    risk: np.ndarray
    d: np.ndarray
    exponent: float


def late_slope(
    curves: xarray.DataArray, decades: float = 1.0, dim: Hashable | None = None
) -> xarray.DataArray:
    """The power of time that each curve follows over its last `decades`.

    It is NaN for a curve that is not positive and finite there. Give `dim` to fit along a
    dimension other than `t` or `steps`.
    """
    time = _time_of(curves) if dim is None else dim
    late = curves.sel({time: curves[time] >= curves[time].max() / 10**decades * (1 - 1e-9)})
    if late.sizes[time] < 2:
        raise ValueError(f"A slope needs two save times within the last {decades:g} decade(s).")
    x = np.log(late[time]) - np.log(late[time]).mean()
    y = np.log(late.where(np.isfinite(late) & (late > 0)))
    return (x * y).sum([time], skipna=False) / (x**2).sum()


def frontier(results: xarray.Dataset) -> Frontier:
    """The compute-optimal frontier of a sweep over d. Runs and any other axes are averaged.

    Failed cells are left out, with a logged warning. So that every d is an average over the same
    settings, a setting that fails at one d is left out at all of them.
    """
    if results.sizes.get("d", 0) < 3:
        raise ValueError("A frontier needs an axis d with at least three values.")
    time = _time_of(results["risk"])
    results = results.sortby(["d", time])
    usable = _usable_cells(results, time)
    risks, flops = (
        values.where(usable)
        .mean([name for name in {*values.dims, *usable.dims} if name not in ("d", time)])
        .dropna("d", how="all")
        .transpose("d", time)
        for values in (results["risk"], results["t"] * results["d"].astype(float) ** 2)
    )
    shown = flops.values[0] > 0
    x, y = np.log(flops.values[:, shown]), np.log(risks.values[:, shown])
    budgets = np.linspace(x.min(), x.max(), 1000)
    # A run that has ended keeps its last risk for any larger budget.
    curves = np.array([np.interp(budgets, *curve, left=np.inf) for curve in zip(x, y, strict=True)])
    best = curves.argmin(axis=0)
    inside = (best > 0) & (best < len(curves) - 1) & (budgets <= x[best, -1])
    if inside.sum() < 2:
        raise ValueError("The best d is never inside the sweep's range. Add steps, or values of d.")
    budgets, lowest = budgets[inside], curves[best, np.arange(len(best))][inside]
    exponent = float(np.polyfit(budgets, lowest, 1)[0])
    return Frontier(np.exp(budgets), np.exp(lowest), risks["d"].values[best[inside]], exponent)


def _time_of(curves: xarray.DataArray) -> Hashable:
    found = [name for name in curves.dims if name in _TIME_NAMES]
    if len(found) != 1:
        raise ValueError(
            f"The curves need one dimension of time, named t or steps, but they have {curves.dims}."
        )
    return found[0]


def _usable_cells(results: xarray.Dataset, time: Hashable) -> xarray.DataArray:
    failed = ~((abs(results["risk"]) < np.inf) & (results["d"] < np.inf)).all([time])
    if "status" in results:  # Just above the threshold, a diverging risk is still finite.
        failed = failed | results["status"].isin(FAILURES)
    # The runs that survive are no fair sample of their cell.
    failed = failed.any("run") if "run" in failed.dims else failed
    if not failed.any():
        return ~failed
    has_results = ~failed.all([name for name in failed.dims if name != "d"])
    usable = has_results & ~(failed & has_results).any("d")
    if has_results.sum() < 3 or not usable.any():
        raise ValueError(
            "A frontier needs a setting that works at three or more values of d, and at each d "
            f"where another does. These cells failed: {named_cells(failed)}."
        )
    logging.getLogger("hdline").warning(
        "The frontier leaves out %d of %d cells, since these failed: %s.",
        *(int((~usable).sum()), usable.size, named_cells(failed)),
    )
    return usable
