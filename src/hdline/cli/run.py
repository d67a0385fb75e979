"""`hdline run`."""

from pathlib import Path

import numpy as np

from hdline import plot
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import Output, as_csv, as_image


def main(file: ConfigFile, out: Path, force: bool) -> None:
    config = Config(file)
    rule, _ = config.rule, (config.times, config.predicting)
    output = Output(out, ["curves.csv", "curves.png"], "resolved.toml", config.record(), force)
    comparison = Comparison.of(config, rule)
    prediction = comparison.prediction
    has_floor = not np.array_equal(prediction.risk, prediction.excess_risk, equal_nan=True)
    quantities = ("risk", "excess_risk", "step_size") if has_floor else ("risk", "step_size")
    if prediction.test_risk is not None:
        quantities = ("risk", "test_risk", "step_size")
    figure = plot.curves(*comparison, quantities=quantities)
    print(comparison.summary())
    output.write({"curves.csv": as_csv(comparison.columns()), "curves.png": as_image(figure)})
