"""`hdline tune`."""

from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from hdline import plot
from hdline.checks import parameters
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import Output, as_csv, as_image
from hdline.tuning.result import Slice, Tuned, brief
from hdline.tuning.tune import tune

_FILES = ["tuned.toml", "landscape.png", "landscape.csv", "curves.png", "before.csv", "after.csv"]


def main(config: ConfigFile, out: Path, force: bool) -> None:
    settings = Config(config)
    rule, horizon, options = settings.rule, settings.times[-1], settings.tuning
    output = Output(out, _FILES, "resolved.toml", settings.record(), force)
    best = tune(
        settings.problem,
        rule,
        horizon,
        batch_size=settings.sgd.batch_size,
        ranges=True,
        progress=True,
        **vars(options),
    )
    print(f"{best.objective}: {best.value:.6g} ({best.message})\n\n{_settings(best, settings)}")
    comparisons = {"before": Comparison.of(settings, rule)}
    comparisons["after"] = Comparison.of(settings, best.rule)
    risk = "test_risk" if options.objective == "test_risk" else "excess_risk"
    if risk == "test_risk":
        print(f"stop at t = {best.stop_time:.5g}")
    axes, files = plot.panels(2), {}
    for label, comparison in comparisons.items():
        print(f"\n{label}, {comparison.summary()}")
        plot.curves(*comparison.shown, axes=axes, quantities=(risk, "step_size"), label=label)
        files[f"{label}.csv"] = as_csv(comparison.columns())
    landscape = best.landscape()
    output.write(
        files
        | {
            "tuned.toml": tomli_w.dumps(_with_rule(settings, best)).encode(),
            "landscape.png": as_image(plot.landscape(best, landscape).figure),
            "landscape.csv": as_csv(_columns(landscape)),
            "curves.png": as_image(axes[0].figure),
        }
    )


def _settings(best: Tuned, settings: Config) -> str:
    """Each field in hdline's units and a training loop's, with its range."""
    d, ranges = settings.problem.d, best.ranges or {}
    step = None if d is None else settings.sgd.batch_size / d
    rows = [("field", "value", "within 5% of the best", "in a training loop")]
    for name, value, metadata in parameters(best.rule):
        interval = " to ".join(map(brief, ranges[name])) if name in ranges else ""
        interval = "" if value.ndim else interval
        in_loop = "" if step is None else _in_training_units(value, metadata["unit"], step)
        rows.append((name, brief(value), interval, in_loop))
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _in_training_units(value: Any, unit: str | None, step_length: float) -> str:
    power, meaning = {
        "step_size": (1, "times the mean gradient"),
        "gradient": (-1, "beside the mean gradient's norm"),
        "time": (-1, "steps"),
        "rate": (1, "per step"),
    }.get(unit or "", (0, ""))
    return f"{brief(np.asarray(value) * step_length**power)} {meaning}"


def _with_rule(settings: Config, best: Tuned) -> dict[str, Any]:
    """The config with the tuned rule in it, for `hdline run`."""
    config = {name: table for name, table in settings.record().items() if name != "tune"}
    for name, value, _ in parameters(best.rule):
        *path, last = name.split(".")
        table = config["rule"]
        for key in path:
            # A warm-up's schedule may have been written as a bare number.
            table[key] = table[key] if isinstance(table[key], dict) else {"kind": "constant"}
            table = table[key]
        table[last] = np.asarray(value).tolist()
    return config


def _columns(landscape: Slice) -> dict[str, np.ndarray]:
    grids = np.meshgrid(*landscape.axes.values(), indexing="ij")
    columns = dict(zip(landscape.axes, grids, strict=True)) | {"objective": landscape.values}
    return {name: values.ravel() for name, values in columns.items()}
