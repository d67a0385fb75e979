"""`hdline data`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from hdline import plot, theory
from hdline.cli.comparison import Comparison, mean_and_error
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile, checked
from hdline.cli.files.output import Output, as_csv, as_image
from hdline.problems import DataProblem
from hdline.rules import AdaGradNorm, Constant
from hdline.tuning.result import Tuned
from hdline.tuning.tune import tune

_RULES = {"constant": "constant rate", "adagrad_norm": "AdaGrad-Norm"}
_FILES = [
    "report.txt",
    "curves.png",
    *(f"{kind}.{end}" for kind in _RULES for end in ("csv", "toml")),
]


def main(out: Path, force: bool, **options: Any) -> None:
    given = {key: value for key, value in options.items() if value is not None}
    tables = {
        name: {key: given.pop(key) for key in keys if key in given}
        for name, keys in (("time", ("steps", "epochs")), ("sgd", ("batch_size", "runs")))
    }
    tables["sgd"]["seed"] = given["seed"]
    config = Config(ConfigFile(checked({"problem": given, **tables}), Path()))
    try:
        problem, horizon, batch_size = config.problem, config.times[-1], config.sgd.batch_size
    except ValueError as error:  # The user wrote options, not tables.
        raise ValueError(str(error).partition("], ")[2] or error) from None
    assert isinstance(problem, DataProblem)
    output = Output(out, _FILES, "resolved.toml", config.record(), force)
    report = [_overview(problem, batch_size, horizon)]
    print(report[0], flush=True)

    quantities = ["risk", *["test_risk"] * (problem.test is not None), "learning_rate"]
    axes, files = plot.panels(len(quantities)), {}
    objective = "final_risk" if problem.test is None else "test_risk"
    rules = Constant(problem.threshold(batch_size) / 4), AdaGradNorm(1.0, 1.0)
    for (kind, label), rule in zip(_RULES.items(), rules, strict=True):
        options = {
            "batch_size": batch_size,
            "objective": objective,
            "progress": sys.stderr.isatty(),
        }
        best = tune(problem, rule, horizon, **options)
        comparison = Comparison.of(config, best.rule, also_at=best.stop_time)
        report.append(f"\nBest {label}\n{_advice(problem, batch_size, best, comparison)}")
        print(report[-1], flush=True)
        plot.curves(*comparison.shown, axes=axes, quantities=quantities, label=label, x="epochs")
        fields = {name: float(value) for name, value in vars(best.rule).items()}
        files[f"{kind}.csv"] = as_csv(comparison.columns())
        files[f"{kind}.toml"] = tomli_w.dumps(
            config.record() | {"rule": {"kind": kind, **fields}}
        ).encode()
    text = "\n".join([*report, ""]).encode()
    output.write({**files, "report.txt": text, "curves.png": as_image(axes[0].figure)})


def _overview(problem: DataProblem, batch_size: int, horizon: float) -> str:
    held_out = "none" if problem.test is None else f"{problem.test.n:,}"
    length, basis = batch_size / problem.d, problem.basis
    safe = problem.threshold(batch_size) * length
    paper = float(theory.stability_threshold(problem.limit())) * length
    norms = np.concatenate([np.sum(rows**2, axis=1) for rows in problem.train.rows()])
    return f"""\
{problem.n:,} training rows ({held_out} held out), {problem.d:,} features of rank \
{len(basis.eigenvalues):,}, {problem.train.columns} target column(s)
{_duration(problem, batch_size, horizon)}, in batches of {batch_size} drawn with replacement
The loss is half the squared error, summed over targets and averaged over the batch.

Largest safe learning rate   {safe:.4g}
The paper's 2/κ              {paper:.4g}, which is {paper / safe:.3g} times that
Heaviest row                 {norms.max() / norms.mean():.3g} times the mean squared norm"""


def _advice(problem: DataProblem, batch_size: int, best: Tuned, comparison: Comparison) -> str:
    rule, length = best.rule, batch_size / problem.d
    if isinstance(rule, Constant):
        rate = float(rule.step_size) * length
        lines = [f"learning rate {rate:.4g}", f"optimiser = optax.sgd(learning_rate={rate:.4g})"]
    else:
        assert isinstance(rule, AdaGradNorm)
        b, eta = float(rule.b), float(rule.eta)
        lines = [
            f"b = {b:.4g}, η = {eta:.4g}: "
            f"learning rate {eta:.4g}/√({b / length:.4g}² + Σ‖gradient‖²)",
            f"rule = hdline.AdaGradNorm(b={b:.4g}, eta={eta:.4g})",
            f"optimiser = hdline.to_optax(rule, d={problem.d}, batch_size={batch_size})",
        ]
    lines[1:] = [f"    {line}" for line in lines[1:]]
    lines.append(f"stop after {_duration(problem, batch_size, best.stop_time)}")
    prediction, runs = comparison
    stop = np.abs(np.asarray(prediction.t) - best.stop_time).argmin()
    for name, title in (("risk", "training risk"), ("test_risk", "held-out risk")):
        if (values := getattr(prediction, name)) is None:
            continue
        parts = [] if comparison.is_replaced else [f"predicted {values[stop]:.5g}"]
        if runs is not None:
            mean, error = mean_and_error(np.asarray(getattr(runs, name))[:, stop])
            spread = f" ± {error:.2g} (standard error)" if np.isfinite(error) else ""
            parts.append(f"{len(runs.risk)} real runs {mean:.5g}{spread}")
        lines.append(f"{title}: {'; '.join(parts)}")
    return "\n".join(f"  {line}" for line in [*lines, *comparison.warnings()])


def _duration(problem: DataProblem, batch_size: int, t: float) -> str:
    return f"{t * problem.d / batch_size:,.0f} steps, or {t * problem.d / problem.n:.4g} epochs"
