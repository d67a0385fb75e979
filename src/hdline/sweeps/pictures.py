"""Pictures of a sweep, by name. Each also gives a line that states what it found, or none.

The first axis with several values is drawn along x or as colours, and the second along y or as
panels. Kinds of problem and rule count last. Any further axis is held at its middle value.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from hdline import plot
from hdline.sweeps import laws

Picture = tuple[Figure, str]

_MOST_LINES, _MOST_PANELS = 8, 4


def curves(results: xarray.Dataset) -> Picture:
    """A family of curves, with a band from 10% to 90% of any runs."""
    results, names, title = _reduced(results, 2)
    first, time = names[0], str(results["risk"].dims[-1])
    panels = [{names[1]: i} for i in _some(results, names[1], _MOST_PANELS)] if names[1:] else [{}]
    quantities, lines = (_risk_of(results), "step_size"), _some(results, first, _MOST_LINES)
    axes = np.reshape(plot.panels(len(panels), 2) if names[1:] else plot.panels(2), (2, -1))  # pyright: ignore
    results = results.isel({time: results[time] > 0})
    for row, quantity in zip(axes, quantities, strict=True):
        for ax, panel in zip(row, panels, strict=True):
            for i, color in zip(lines, plot.shades(len(lines)), strict=True):
                values = _curve(results, quantity).isel({first: i, **panel}).values
                if values.ndim == 2:
                    ax.fill_between(
                        results[time], *plot.quantiles(values), color=color, alpha=0.4, lw=0
                    )
                    values = values.mean(axis=0)
                ax.plot(
                    results[time], values, color=color, lw=1.3, label=_label(results, {first: i})
                )
            plot.label_axes(ax, plot.TIME_LABELS[time], plot.AXIS_LABELS[quantity])
            ax.set_title(_label(results, panel), fontsize="medium")
    figure = _titled(axes[0, 0], title)
    # A family of curves leaves no corner of its panel free.
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside right center", frameon=False, fontsize="small")
    return figure, ""


def heat_map(results: xarray.Dataset) -> Picture:
    """The final risk. Cells that diverged or could not be run are grey."""
    results, names, title = _reduced(results, 2, least=2)
    quantity, (ax,) = _risk_of(results), plot.panels(1, width=4.8)
    final = results[quantity][..., -1]
    final = final.mean("run", skipna=False) if "run" in final.dims else final
    _mesh(ax, final.where(final > 0), names, f"final {plot.AXIS_LABELS[quantity]}", LogNorm())
    return _titled(ax, title), ""


def exponents(results: xarray.Dataset) -> Picture:
    """The powers of time that the risk and γ follow over the last decade."""
    results, names, title = _reduced(results, 2, least=2)
    axes = plot.panels(2, width=4.8)
    for ax, quantity in zip(axes, ("excess_risk", "step_size"), strict=True):
        values = _curve(results, quantity)
        values = values.mean("run", skipna=False) if "run" in values.dims else values
        _mesh(ax, laws.late_slope(values), names, f"late slope of the {quantity.replace('_', ' ')}")
    return _titled(axes[0], title), ""


def optimum(results: xarray.Dataset) -> Picture:
    """The tuned objective and each tuned number."""
    if "objective" not in results:
        raise ValueError("it needs the mode 'tune'.")
    results, names, title = _reduced(results, 2)
    goal = "steps_to_target" if "steps_to_target" in results else "objective"
    fields = [
        str(n) for n, v in results.items() if str(n).startswith("tuned_") and v.ndim == len(names)
    ]
    lines = [{names[1]: i} for i in _some(results, names[1], _MOST_LINES)] if names[1:] else [{}]
    axes = plot.panels(1 + len(fields[:3]))
    for ax, name in zip(axes, [goal, *fields], strict=False):
        x = _positions(ax.xaxis, results[names[0]])
        for line, color in zip(lines, plot.shades(len(lines)), strict=True):
            ax.plot(
                x, results[name].isel(line), "o-", ms=3, color=color, label=_label(results, line)
            )
        is_positive = not (results[name] <= 0).any()
        plot.label_axes(
            ax,
            plot.as_text(names[0]),
            name.replace("_", " "),
            log_x=_is_geometric(x),
            log_y=is_positive,
        )
    if names[1:]:
        axes[0].legend(frameon=False, fontsize="small")
    return _titled(axes[0], title), ""


def frontier(results: xarray.Dataset) -> Picture:
    """Each d's risk against flops, under the compute-optimal frontier."""
    results, _, title = _reduced(results, 0, least=0, keep=("d", "seed", "problem.seed"))
    best, (ax,), time = laws.frontier(results), plot.panels(1, width=5.2), results["risk"].dims[-1]
    for d, color in zip(results["d"].values, plot.shades(results.sizes["d"]), strict=True):
        t, risk = (
            results[name].sel(d=d).values.reshape(-1, results.sizes[time]) for name in ("t", "risk")
        )
        ax.plot(
            t.mean(axis=0) * float(d) ** 2, risk.mean(axis=0), color=color, lw=1, label=f"d = {d:g}"
        )
    finding = f"compute-optimal risk ∝ flops^{best.exponent:.3f}"
    ax.plot(
        best.flops, best.risk, color="crimson", lw=2, label=f"frontier, slope {best.exponent:.3f}"
    )
    plot.label_axes(ax, "flops (samples × d)", plot.AXIS_LABELS["risk"])
    ax.legend(frameon=False, fontsize="x-small")
    return _titled(ax, title), finding


PICTURES: dict[str, Callable[[xarray.Dataset], Picture]] = {
    picture.__name__: picture for picture in (curves, heat_map, exponents, optimum, frontier)
}


def _reduced(
    results: xarray.Dataset, most: int, least: int = 1, keep: tuple[str, ...] = ()
) -> tuple[xarray.Dataset, list[str], str]:
    axes = [str(name) for name in results["status"].dims if name not in ("run", *keep)]
    axes.sort(key=lambda name: (results.sizes[name] == 1, name in ("problem", "rule")))
    drawn = axes[:most]
    if len(drawn) < least:
        raise ValueError(f"it needs {least} axes.")
    held = {name: results.sizes[name] // 2 for name in axes if name not in drawn}
    return results.isel(held), drawn, _label(results, held)


def _curve(results: xarray.Dataset, name: str) -> xarray.DataArray:
    return results[f"{name}_curve" if name in results.dims else name]


def _risk_of(results: xarray.Dataset) -> str:
    return "test_risk" if "test_risk" in results else "excess_risk"


def _some(results: xarray.Dataset, name: str, most: int) -> list[int]:
    return sorted(set(np.linspace(0, results.sizes[name] - 1, most).round().astype(int).tolist()))


def _label(results: xarray.Dataset, where: dict[str, int]) -> str:
    entries = (_entries(name, results[name].values.tolist())[i] for name, i in where.items())
    return plot.as_text(", ".join(entries))


def _entries(name: str, values: list[Any]) -> list[str]:
    """An axis's values in words. Fractions get as few digits as tell them apart."""
    if isinstance(values[0], str):
        return values
    roundings = (
        [v if float(v).is_integer() else float(f"{v:.{digits}g}") for v in values]
        for digits in range(3, 17)
    )
    shortest = next((rounded for rounded in roundings if len(set(rounded)) == len(values)), values)
    return [f"{name} = {v}".removesuffix(".0") for v in shortest]


def _positions(axis: Any, labels: xarray.DataArray) -> np.ndarray:
    """Numbers stand for themselves, if they are in order. Anything else gets a tick of its own."""
    values = labels.values
    if values.dtype.kind in "iuf" and np.isfinite(values).all() and np.all(np.diff(values) > 0):
        return values.astype(float)
    axis.set_ticks(range(len(values)), [plot.as_text(str(value)) for value in values])
    return np.arange(len(values), dtype=float)


def _is_geometric(x: np.ndarray) -> bool:
    return (
        len(x) > 2
        and x[0] > 0
        and bool(np.std(np.diff(np.log(x))) < 0.3 * np.log(x[-1] / x[0]) / (len(x) - 1))
        and x[-1] > 5 * x[0]
    )


def _mesh(
    ax: Axes, values: xarray.DataArray, names: list[str], label: str, norm: Any = None
) -> None:
    cells, edges = np.ma.masked_invalid(values.transpose(*names[::-1]).values), []
    if not cells.count():
        raise ValueError("no cell has a finite value.")
    for axis, name, set_scale in zip(
        (ax.xaxis, ax.yaxis), names, (ax.set_xscale, ax.set_yscale), strict=True
    ):
        x = _positions(axis, values[name])
        is_log = _is_geometric(x)
        x = (
            np.pad(np.log(x) if is_log else x, 1, "reflect", reflect_type="odd")
            if len(x) > 1
            else x + np.arange(-1, 2)
        )
        edges.append((np.exp if is_log else np.asarray)((x[1:] + x[:-1]) / 2))
        if is_log:
            set_scale("log")
        axis.set_label_text(plot.as_text(name))
    ax.set_facecolor("0.85")
    ax.figure.colorbar(
        ax.pcolormesh(*edges, cells, norm=norm, cmap="viridis_r"), ax=ax, label=label
    )


def _titled(ax: Axes, title: str) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    if title:
        figure.suptitle(title, fontsize="medium")
    return figure
