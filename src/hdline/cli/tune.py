"""`hdline tune`."""

from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from hdline import plot
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import Output, as_csv, as_image
from hdline.support.checks import is_off, parameters
from hdline.tuning.result import Slice, Tuned, brief
from hdline.tuning.tune import tune

_FILES = ["tuned.toml", "landscape.png", "landscape.csv", "curves.png", "before.csv", "after.csv"]


def main(file: ConfigFile, out: Path, force: bool) -> None:
    config = Config(file)
    rule, horizon, options = config.rule, config.times[-1], config.tuning
    check = config.predicting.check
    output = Output(out, _FILES, "resolved.toml", config.record(), force)
    best = tune(
        config.problem,
        rule,
        horizon,
        batch_size=config.sgd.batch_size,
        ranges=True,
        progress=True,
        check=check,
        **vars(options),
    )
    print(f"{best.objective}: {best.value:.6g} ({best.message})\n\n{_described(best, config)}")
    comparisons = {"before": Comparison.of(config, rule)}
    comparisons["after"] = Comparison.of(config, best.rule)
    risk = "test_risk" if options.objective == "test_risk" else "excess_risk"
    if risk == "test_risk":
        print(f"stop at t = {best.stop_time:.5g}")
    axes, files = plot.panels(2), {}
    for label, comparison in comparisons.items():
        print(f"\n{label}, {comparison.summary()}")
        plot.curves(*comparison, axes=axes, quantities=(risk, "step_size"), label=label)
        files[f"{label}.csv"] = as_csv(comparison.columns())
    landscape = best.landscape()
    output.write(
        files
        | {
            "tuned.toml": tomli_w.dumps(_with_rule(config, best)).encode(),
            "landscape.png": as_image(plot.landscape(best, landscape).figure),
            "landscape.csv": as_csv(_columns(landscape)),
            "curves.png": as_image(axes[0].figure),
        }
    )


def _described(best: Tuned, config: Config) -> str:
    """Each field in hdline's units and a training loop's, with its range."""
    d, ranges = config.problem.d, best.ranges or {}
    step = None if d is None else config.sgd.batch_size / d
    rows = [("field", "value", "within 5% of the best", "in a training loop")]
    for name, value, metadata in parameters(best.rule):
        if is_off(value):
            continue
        interval = " to ".join(map(brief, ranges[name])) if name in ranges else ""
        interval = "" if value.ndim else interval
        in_loop = "" if step is None else _in_training_units(value, metadata["unit"], step)
        rows.append((name, brief(value), interval, in_loop))
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _in_training_units(value: Any, unit: str | None, step_length: float) -> str:
    power, meaning = {
        "step_size": (1, "times the mean gradient"),
        "gradient": (-1, "beside the mean gradient's norm"),
        "time": (-1, "steps"),
        "rate": (1, "per step"),
        "learning_rate": (0, "times the mean gradient"),
        "gradient_norm": (0, "as the mean gradient's norm"),
        "steps": (0, "steps"),
    }.get(unit or "", (0, ""))
    return f"{brief(np.asarray(value) * step_length**power)} {meaning}"


def _with_rule(config: Config, best: Tuned) -> dict[str, Any]:
    """The config with the tuned rule in it, for `hdline run`."""
    tables = {name: table for name, table in config.record().items() if name != "tune"}
    for name, value, _ in parameters(best.rule):
        if is_off(value):
            continue
        *path, last = name.split(".")
        table = tables["rule"]
        for key in path:
            # A warm-up's schedule may have been written as a bare number.
            table[key] = table[key] if isinstance(table[key], dict) else {"kind": "constant"}
            table = table[key]
        table[last] = np.asarray(value).tolist()
    return tables


def _columns(landscape: Slice) -> dict[str, np.ndarray]:
    grids = np.meshgrid(*landscape.axes.values(), indexing="ij")
    columns = dict(zip(landscape.axes, grids, strict=True)) | {"objective": landscape.values}
    return {name: values.ravel() for name, values in columns.items()}
