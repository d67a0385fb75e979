"""Power laws read off a sweep. They do not depend on the scale of either axis."""

from typing import NamedTuple

import numpy as np
import xarray


class Frontier(NamedTuple):
    """The lowest risk at each budget, over the budgets whose best d is inside the sweep's range.

    `exponent` is the slope of log risk against log flops, where a sample costs d flops.
    """

    flops: np.ndarray
    risk: np.ndarray
    d: np.ndarray
    exponent: float


def late_slope(curves: xarray.DataArray, decades: float = 1.0) -> xarray.DataArray:
    """The power of time that each curve follows over its last `decades`."""
    time = curves.dims[-1]
    late = curves.sel({time: curves[time] >= curves[time].max() / 10**decades * (1 - 1e-9)})
    if late.sizes[time] < 2:
        raise ValueError(f"A slope needs two save times within the last {decades:g} decade(s).")
    x = np.log(late[time]) - np.log(late[time]).mean()
    y = np.log(late.where(np.isfinite(late) & (late > 0)))
    return (x * y).sum(time, skipna=False) / (x**2).sum()


def frontier(results: xarray.Dataset) -> Frontier:
    """The compute-optimal frontier of a sweep over d. Runs and any other axes are averaged."""
    if results.sizes.get("d", 0) < 3:
        raise ValueError("A frontier needs an axis d with at least three values.")
    results = results.sortby("d")
    time = results["risk"].dims[-1]
    risks, flops = (
        values.mean([name for name in values.dims if name not in ("d", time)])
        .transpose("d", time)
        .values
        for values in (results["risk"], results["t"] * results["d"].astype(float) ** 2)
    )
    shown = flops[0] > 0
    x, y = np.log(flops[:, shown]), np.log(risks[:, shown])
    budgets = np.linspace(x.min(), x.max(), 1000)
    # A run that has ended keeps its last risk for any larger budget.
    curves = np.array([np.interp(budgets, *curve, left=np.inf) for curve in zip(x, y, strict=True)])
    best = np.nan_to_num(curves, nan=np.inf).argmin(axis=0)
    inside = (best > 0) & (best < len(curves) - 1) & (budgets <= x[best, -1])
    if inside.sum() < 2:
        raise ValueError("The best d is never inside the sweep's range. Add steps, or values of d.")
    budgets, lowest = budgets[inside], curves[best, np.arange(len(best))][inside]
    exponent = float(np.polyfit(budgets, lowest, 1)[0])
    return Frontier(np.exp(budgets), np.exp(lowest), results["d"].values[best[inside]], exponent)
