"""`hdline data`."""

import sys
from pathlib import Path
from typing import Any

import tomli_w

from hdline import plot, theory
from hdline.cli.comparison import Comparison
from hdline.cli.config import Config
from hdline.cli.files.config import ConfigFile, checked
from hdline.cli.files.output import Output, as_csv, as_image
from hdline.cli.learning import report
from hdline.cli.learning.script import SCRIPT_FILES, script_files
from hdline.optimisers import SGD, as_optimiser
from hdline.results import steps_at
from hdline.rules import AdaGradNorm, Constant
from hdline.schedules import Cosine
from hdline.support.checks import parameters
from hdline.tuning.tune import tune

_RULES = {"constant": "constant rate", "cosine": "cosine schedule", "adagrad_norm": "AdaGrad-Norm"}
_TUNED = ("step_size", "peak", "b", "eta")
_FILES = [
    "report.txt",
    "curves.png",
    *SCRIPT_FILES,
    *(f"{kind}.{end}" for kind in _RULES for end in ("csv", "toml")),
]


def main(out: Path, force: bool, **options: Any) -> None:
    given = {name: options.pop(name) for name in ("momentum", "nesterov", "weight_decay")}
    extras = {name: value for name, value in given.items() if value}
    if "nesterov" in extras and "momentum" not in extras:
        raise ValueError("--nesterov needs a --momentum above 0.")
    optimiser, config = SGD(0.0, **extras), _config(options)
    try:
        horizon, batch_size = config.times[-1], config.sgd.batch_size
    except ValueError as error:  # The user wrote options, not tables.
        raise ValueError(str(error).partition("], ")[2] or error) from None
    dataset = config.dataset
    assert dataset is not None
    record = config.record() | ({"rule": {"kind": "sgd", **extras}} if extras else {})
    output = Output(out, _FILES, "resolved.toml", record, force)
    problem, said, files, advice = dataset.problem, list(dataset.notes), {}, {}

    def say(text: str) -> None:
        said.append(text)
        print(text, flush=True)

    threshold = float(theory.stability_threshold(problem, batch_size, optimiser))
    say(report.overview(problem, optimiser, batch_size, horizon))
    quantities = ["risk", *["test_risk"] * (problem.test is not None), "learning_rate"]
    axes = plot.panels(len(quantities))
    objective = "final_risk" if problem.test is None else "test_risk"
    options = {"batch_size": batch_size, "objective": objective, "progress": sys.stderr.isatty()}
    rules = Constant(threshold / 4), Cosine(threshold / 2, horizon), AdaGradNorm(1.0, 1.0)
    for (kind, label), rule in zip(_RULES.items(), rules, strict=True):
        start = SGD(rule, **extras)
        frozen = [name for name, _, _ in parameters(start) if name.rpartition(".")[2] not in _TUNED]
        best = tune(problem, start, horizon, frozen=frozen, **options)
        comparison = Comparison.of(config, best.rule, also_at=best.stop_time)
        plot.curves(*comparison, axes=axes, quantities=quantities, label=label, x="epochs")
        files[f"{kind}.csv"] = as_csv(comparison.columns())
        if not report.has_helped(best, comparison):
            risk = "training" if problem.test is None else "held-out"
            say(f"\nTraining did not help: no {label} lowers the {risk} risk of zero weights.")
            continue
        say(f"\nBest {label}\n{report.advice(problem, batch_size, best, comparison)}")
        advice[kind] = best.rule, int(steps_at(best.stop_time, problem.d, batch_size))
        table = {"kind": kind} | {
            name: float(v) for name, v, _ in parameters(as_optimiser(best.rule).rule)
        }
        table = record["rule"] | {"learning_rate": table} if extras else table
        files[f"{kind}.toml"] = tomli_w.dumps(record | {"rule": table}).encode()
    if advice:
        say(f"\n{report.conditions(dataset)}")
        files |= script_files(dataset, batch_size, advice)
    if remedies := report.remedies(dataset, has_failed=not advice):
        say(f"\n{remedies}")
    text = "\n".join([*said, ""]).encode()
    output.write({**files, "report.txt": text, "curves.png": as_image(axes[0].figure)})


def _config(options: dict[str, Any]) -> Config:
    given = {key: value for key, value in options.items() if value is not None}
    tables = {
        name: {key: given.pop(key) for key in keys if key in given}
        for name, keys in (("time", ("steps", "epochs")), ("sgd", ("batch_size", "runs")))
    }
    tables["sgd"]["seed"] = given["seed"]
    return Config(ConfigFile(checked({"problem": given, **tables}), Path()))
