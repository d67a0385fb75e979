"""`hdline run`."""

from pathlib import Path

import numpy as np

from hdline import plot
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import Output, as_csv, as_image


def main(config: ConfigFile, out: Path, force: bool) -> None:
    settings = Config(config)
    rule, _ = settings.rule, settings.times
    output = Output(out, ["curves.csv", "curves.png"], "resolved.toml", settings.record(), force)
    comparison = Comparison.of(settings, rule)
    prediction = comparison.prediction
    has_floor = not np.array_equal(prediction.risk, prediction.excess_risk, equal_nan=True)
    quantities = ("risk", "excess_risk", "step_size") if has_floor else ("risk", "step_size")
    if prediction.test_risk is not None:
        quantities = ("risk", "test_risk", "step_size")
    figure = plot.curves(*comparison.shown, quantities=quantities)
    print(comparison.summary())
    output.write({"curves.csv": as_csv(comparison.columns()), "curves.png": as_image(figure)})
