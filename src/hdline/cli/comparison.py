"""A prediction beside real runs, as a table and as a few lines of text."""

import re
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from hdline.cli.config import Config
from hdline.optimisers import AnyRule
from hdline.plot import quantiles
from hdline.prediction.predict import predict
from hdline.results import CURVES, Curve, Status
from hdline.sgd.simulate import simulate

_SUMMARISED = {
    "risk": "risk",
    "excess_risk": "excess risk",
    "test_risk": "held-out risk",
    "step_size": "step size",
}


class Comparison(NamedTuple):
    prediction: Curve
    runs: Curve | None

    @classmethod
    def of(cls, config: Config, rule: AnyRule, also_at: float | None = None) -> Comparison:
        times, sgd = config.times, config.sgd
        if also_at is not None and not np.isclose(times, also_at, rtol=1e-9, atol=0).any():
            times = np.sort(np.append(times, also_at))
        arguments = config.problem, rule, times
        prediction = predict(*arguments, batch_size=sgd.batch_size, **vars(config.predicting))
        if prediction.status == Status.solver_failed:
            raise ValueError("The ODE solver gave up before the horizon. Try a shorter one.")
        if sgd.runs == 0:
            return cls(prediction, None)
        runs = simulate(
            *arguments,
            key=jax.random.key(int(sgd.seed)),
            runs=sgd.runs,
            batch_size=sgd.batch_size,
            progress=sys.stderr.isatty(),
        )
        return cls(prediction, runs)

    def columns(self) -> dict[str, Any]:
        names = (
            "t",
            "steps",
            "epochs",
            *CURVES,
            *["standard_error"] * bool(self.prediction.real_start),
        )
        table = {n: values for n in names if (values := getattr(self.prediction, n)) is not None}
        for name in CURVES:
            if getattr(self.runs, name, None) is None:
                continue
            values = np.asarray(getattr(self.runs, name))
            low, high = quantiles(values)
            parts = zip(
                ("mean", "se", "q10", "q90"), (*mean_and_error(values), low, high), strict=True
            )
            table |= {f"sgd_{name}_{part}": column for part, column in parts}
        return table

    def summary(self) -> str:
        prediction, runs = self
        end = f"at t = {np.asarray(prediction.t)[-1]:g}"
        if prediction.steps is not None:
            end += f", step {np.asarray(prediction.steps)[-1]:,.0f}"
        heading = f"{'':<20}{'predicted':>12}"
        if runs is not None:
            heading += f"{f'SGD, n = {len(runs.risk)}':>16}{'gap':>12}{'standard error':>16}"
        lines = [end, heading]
        for name, title in _SUMMARISED.items():
            if (values := getattr(prediction, name)) is None:
                continue
            predicted = float(np.asarray(values)[-1])
            line = f"{'final ' + title:<20}{predicted:>12.6g}"
            if runs is not None:
                mean, error = map(float, mean_and_error(np.asarray(getattr(runs, name))[:, -1]))
                line += f"{mean:>16.6g}{predicted - mean:>+12.2g}{error:>16.2g}"
                line = re.sub(r".nan", "   -", line)
            lines.append(line)
        return "\n".join(lines + self.warnings())

    def warnings(self) -> list[str]:
        curves = zip(("prediction", "runs"), self, strict=True)
        lines = [
            f"{title}: {c.message}" for title, c in curves if c and not np.all(np.asarray(c.ok))
        ]
        note = self.prediction.real_start
        return lines + [f"The model was in doubt, so {note}."] * bool(note)


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard error is NaN for a single run, or after a blow-up."""
    count, mean = len(values), values.mean(axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        return mean, np.sqrt(np.sum((values - mean) ** 2, axis=0) / (count * (count - 1)))
