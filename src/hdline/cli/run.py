"""`hdline run`."""

from pathlib import Path

import numpy as np

from hdline import plot
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.output import Output, as_csv, as_image


def main(config: Path, out: Path, force: bool) -> None:
    settings = Config(config)
    output = Output(out, ["curves.csv", "curves.png"], "resolved.toml", settings.record(), force)
    comparison = Comparison.of(settings, settings.rule)
    prediction = comparison.prediction
    has_floor = not np.array_equal(prediction.risk, prediction.excess_risk, equal_nan=True)
    quantities = ("risk", "excess_risk", "step_size") if has_floor else ("risk", "step_size")
    figure = plot.curves(*comparison, quantities=quantities)
    print(comparison.summary())
    output.write({"curves.csv": as_csv(comparison.columns()), "curves.png": as_image(figure)})
