"""Pictures of predicted and simulated curves."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, LogFormatterSciNotation, MaxNLocator

from hdline.results import Curve

if TYPE_CHECKING:
    from hdline.tuning.result import Slice, Tuned

__all__ = ["curves", "landscape", "panel", "panels"]

AXIS_LABELS = {
    "risk": "risk $R$",
    "excess_risk": r"excess risk $R - R_{\min}$",
    "test_risk": "held-out risk",
    "step_size": r"step size $\gamma$",
    "learning_rate": r"learning rate $\gamma B/d$",
    "distance_sq": r"squared distance $\|X - X^*\|^2$",
}
TIME_LABELS = {"t": "time $t$ (samples per dimension)", "steps": "steps", "epochs": "epochs"}


def curves(
    prediction: Curve | None = None,
    runs: Curve | None = None,
    *,
    axes: Sequence[Axes] | None = None,
    quantities: Sequence[str] | None = None,
    **options: Any,
) -> Figure:
    """Draw a prediction over real runs, with one `panel` for each of the `quantities`.

    They are the risk, any held-out risk and the step size, unless given. Pass the `axes` of an
    earlier figure to add to it. `options` go to `panel`.
    """
    if quantities is None:
        is_held_out = (
            getattr(runs if prediction is None else prediction, "test_risk", None) is not None
        )
        quantities = ("risk", "test_risk", "step_size") if is_held_out else ("risk", "step_size")
    axes = panels(len(quantities)) if axes is None else list(np.ravel(np.array(axes)))
    if len(axes) != len(quantities):
        raise ValueError(f"axes must hold {len(quantities)} axes, but it holds {len(axes)}.")
    for ax, quantity in zip(axes, quantities, strict=True):
        panel(prediction, runs, ax=ax, quantity=quantity, **options)
    axes[0].legend(frameon=False, fontsize="small")
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    return figure


def panel(
    prediction: Curve | None = None,
    runs: Curve | None = None,
    *,
    ax: Axes | None = None,
    quantity: str = "risk",
    label: str | None = None,
    color: Any = None,
    band: tuple[float, float] = (0.1, 0.9),
    log_time: bool = True,
    x: str = "t",
) -> Axes:
    """Draw one quantity: the prediction as a line, and the runs as a band with their mean dotted.

    Args:
        prediction: From `predict`.
        runs: From `simulate`.
        ax: Where to draw. None makes a new figure.
        quantity: The name of one of a `Curve`'s curves.
        label: The legend's entry, taken as plain text.
        color: Any matplotlib colour. None takes the next in the axes' cycle.
        band: The quantiles between which to shade.
        log_time: Whether the time axis is logarithmic.
        x: What that axis counts: "t", "steps" or, on data, "epochs".
    """
    if prediction is None and runs is None:
        raise ValueError("There is nothing to draw: give a prediction, runs, or both.")
    if quantity not in AXIS_LABELS:
        raise ValueError(f"quantity must be one of {', '.join(AXIS_LABELS)}, not {quantity!r}.")
    if x not in TIME_LABELS:
        raise ValueError(f"x must be one of {', '.join(TIME_LABELS)}, not {x!r}.")
    ax = panels(1)[0] if ax is None else ax
    name = None if label is None else as_text(label)
    if prediction is not None:
        t, values = _visible(prediction, x, quantity, log_time, "prediction", ("times",))
        (line,) = ax.plot(t, values, color=color, lw=1.6, zorder=3, label=name or "prediction")
        color = line.get_color()
    if runs is not None:
        t, values = _visible(runs, x, quantity, log_time, "runs", ("runs", "times"))
        (dots,) = ax.plot(t, values.mean(axis=0), ".", color=color, ms=3, markevery=0.025, zorder=4)
        if prediction is None:
            dots.set(linestyle="-", linewidth=0.8)
        low, high = quantiles(values, band)
        shade = ax.fill_between(t, low, high, color=dots.get_color(), alpha=0.25, lw=0)
        if name is None:
            dots.set_label(f"SGD, mean of {len(values)} runs" if len(values) > 1 else "SGD")
            shade.set_label(f"{band[0]:.0%} to {band[1]:.0%} of runs" if len(values) > 1 else None)
        elif prediction is None:
            shade.set_label(name)
    label_axes(ax, TIME_LABELS[x], AXIS_LABELS[quantity], log_x=log_time)
    return ax


def landscape(tuned: "Tuned", grid: "Slice | None" = None, *, ax: Axes | None = None) -> Axes:
    """Draw the objective along one or two fields, with the optimum marked.

    `grid` is from `tuned.landscape`, whose defaults are used if it is None.
    """
    axes, values = tuned.landscape() if grid is None else grid
    ax = plt.subplots(figsize=(5, 3.8), layout="constrained", dpi=150)[1] if ax is None else ax
    names, coordinates = list(axes), list(axes.values())
    best = [np.max(operator.attrgetter(name)(tuned.rule)) for name in names]
    # Beside a cliff, the worst values would leave no colours for the valley.
    finite = values[np.isfinite(values)]
    low, high = finite.min(), np.quantile(finite, 0.8)
    high = high if high > low else low + 1
    if len(names) == 1:
        ax.plot(coordinates[0], np.where(values <= 2 * high - low, values, np.nan), lw=1.6)
        best.append(tuned.value)
        label_axes(ax, names[0], tuned.objective, log_x=coordinates[0][0] > 0, log_y=False)
    else:
        levels = MaxNLocator(16).tick_values(low, high)
        shown = np.minimum(values.T, 2 * levels[-1] - levels[0])
        filled = ax.contourf(*coordinates, shown, levels, cmap="viridis_r", extend="max")
        ax.figure.colorbar(filled, ax=ax, label=tuned.objective)
        label_axes(ax, *names, log_x=coordinates[0][0] > 0, log_y=coordinates[1][0] > 0)
    ax.plot(*best, "*", color="crimson", ms=12, mec="white", label="optimum")
    ax.legend(fontsize="small")
    return ax


def quantiles(runs: Any, band: tuple[float, float] = (0.1, 0.9)) -> np.ndarray:
    """Order statistics, since interpolating towards a diverged run's infinity would give NaN."""
    return np.quantile(np.asarray(runs), band, axis=0, method="inverted_cdf")


def shades(count: int) -> np.ndarray:
    """Colours for an ordered family of curves."""
    return plt.colormaps["viridis"](np.linspace(0.85, 0.05, count))


def panels(count: int, rows: int = 1, width: float = 3.9) -> list[Axes]:
    """The axes of a new figure with `count` panels in each row."""
    size = (width * count, 3.1 * rows)
    figure, _ = plt.subplots(rows, count, figsize=size, layout="constrained", dpi=150)
    return figure.axes


def label_axes(ax: Axes, x: str, y: str, *, log_x: bool = True, log_y: bool = True) -> None:
    """Give axes the look that all of hdline's pictures share."""
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2, lw=0.6)
    if log_x:
        ax.set_xscale("log", nonpositive="mask")
    # A curve of zeros, as at the optimum, has no logarithm to show.
    if log_y and ax.dataLim.y1 > 0:
        ax.set_yscale("log", nonpositive="mask")
        ax.yaxis.set_major_formatter(_PlainIfNarrow())
        ax.yaxis.set_minor_formatter(_PlainIfNarrow(minor_thresholds=(1, 0.5)))


class _PlainIfNarrow(LogFormatterSciNotation):
    """Writes 0.6, not 6×10⁻¹, on a log axis that spans little."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        text = super().__call__(x, pos)
        assert self.axis is not None
        low, high = self.axis.get_view_interval()
        plain = text and low > 1e-3 and high < min(1e4, 300 * low)
        return Formatter.fix_minus(f"{x:.6g}") if plain else text


def _visible(
    curve: Curve, x: str, quantity: str, log_time: bool, role: str, shape: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    for name in (x, quantity):
        if getattr(curve, name) is None:
            lacking = {"test_risk": "A problem without held-out rows", "epochs": "Gaussian data"}
            raise ValueError(f"{lacking.get(name, 'A continuous spectrum')} has no {name}.")
    t, values = np.asarray(getattr(curve, x)), np.asarray(getattr(curve, quantity))
    if values.ndim != len(shape):
        raise ValueError(
            f"{role} must have curves of shape ({', '.join(shape)}), but has {values.shape}."
        )
    shown = t > 0 if log_time else t >= 0
    return t[shown], values[..., shown]


def as_text(label: str) -> str:
    """Matplotlib reads $ as mathematics, and hides a label that begins with an underscore."""
    text = label.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text
