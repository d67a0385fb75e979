"""A figure that keeps the data of everything drawn on it."""

import zlib
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from hdline import plot
from hdline.prediction.predict import predict
from hdline.problems import Problem
from hdline.results import Curve
from hdline.rules import AbstractRule
from hdline.sgd.simulate import simulate

POINTS = 200
"""Every curve has this many, so that the figures share compiled programs."""


def key_for(name: str) -> jax.Array:
    return jax.random.key(zlib.crc32(name.encode()))


def limit_and_runs(
    problem: Problem,
    rule: AbstractRule,
    times: np.ndarray,
    runs: int,
    seed: str,
) -> tuple[Curve, Curve]:
    return (
        predict(problem.limit(), rule, times),
        simulate(problem, rule, times, key=key_for(seed), runs=runs),
    )


class Page:
    """Panels a, b, c, … and their data, as one row per point."""

    def __init__(self, columns: int, rows: int = 1) -> None:
        self.axes = plot.panels(columns, rows)
        figure = self.axes[0].get_figure(root=True)
        assert figure is not None
        self.figure = figure
        self.data: dict[str, list[Any]] = {
            name: [] for name in ("panel", "series", "source", "t", "value", "q10", "q90")
        }

    def line(self, ax: Axes, series: str, source: str, t: Any, values: Any, **style: Any) -> None:
        values = np.broadcast_to(values, np.shape(t))
        ax.plot(t, values, **{"lw": 1.4, "zorder": 3, **style})
        self._keep(ax, series, source, t, values, None, None)

    def band(self, ax: Axes, series: str, t: Any, runs: Any, **style: Any) -> None:
        low, high = plot.quantiles(runs)
        ax.fill_between(t, low, high, **{"alpha": 0.3, "lw": 0, **style})
        self._keep(ax, series, "sgd", t, np.mean(np.asarray(runs), axis=0), low, high)

    def both(self, ax: Axes, series: str, t: Any, limit: Any, runs: Any, **style: Any) -> None:
        self.line(ax, series, "ode", t, limit, **{"label": series, **style})
        self.band(ax, series, t, runs, color=style["color"])

    def finish(self, ax: Axes, title: str, y: str, log_x: bool = False, log_y: bool = True) -> None:
        plot.label_axes(ax, "time $t$", y, log_x=log_x, log_y=log_y)
        ax.set_title(f"({self._letter(ax)}) {title}", fontsize="medium", loc="left")
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize="x-small")

    def _letter(self, ax: Axes) -> str:
        return chr(ord("a") + self.axes.index(ax))

    def _keep(self, ax: Axes, series: str, source: str, t: Any, *values: Any) -> None:
        row = (self._letter(ax), series, source, t, *values)
        for column, entry in zip(self.data.values(), row, strict=True):
            column += np.broadcast_to(entry, np.shape(t)).tolist()
