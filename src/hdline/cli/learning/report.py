"""The words of `hdline data`, in steps, epochs and ordinary learning rates."""

import textwrap

import numpy as np

from hdline import theory
from hdline.cli.comparison import Comparison, mean_and_error
from hdline.cli.learning.dataset import Dataset
from hdline.cli.learning.script import optimiser_code
from hdline.optimisers import SGD, as_optimiser
from hdline.problems import DataProblem
from hdline.rules import AdaGradNorm, Constant
from hdline.schedules import Cosine
from hdline.support.checks import is_off, parameters
from hdline.tuning.result import Tuned

_LEAST_GAIN = 1e-3
"""Training has not helped if it removes a smaller share of the risk than this."""
_UNEVEN = 100
"""Features whose sizes differ by this factor are learnt at very different speeds."""


def overview(problem: DataProblem, optimiser: SGD, batch_size: int, horizon: float) -> str:
    held_out = "none" if problem.test is None else f"{problem.test.n:,}"
    length, basis = batch_size / problem.d, problem.basis
    safe = float(theory.stability_threshold(problem, batch_size, optimiser)) * length
    paper = float(theory.stability_threshold(problem.limit(), 1, optimiser)) * length
    extras = "".join(
        f", {name.replace('_', ' ')} {float(value):g}"
        for name, value, _ in parameters(optimiser)
        if value
    )
    extras += " (Nesterov)" * optimiser.nesterov
    law = "2/κ" if is_off(optimiser.momentum) else "2(1 − m)/κ"
    norms = np.concatenate([np.sum(rows**2, axis=1) for rows in problem.train.rows()])
    return f"""\
{problem.n:,} training rows ({held_out} held out), {problem.d:,} features of rank \
{len(basis.eigenvalues):,}, {problem.train.columns} target column(s)
{_duration(problem, batch_size, horizon)}, in batches of {batch_size} drawn with replacement{extras}
The loss is half the squared error, summed over targets and averaged over the batch.

Largest safe learning rate   {safe:.4g}
The paper's {law:<17}{paper:.4g}, which is {paper / safe:.3g} times that
Heaviest row                 {norms.max() / norms.mean():.3g} times the mean squared norm"""


def has_helped(best: Tuned, comparison: Comparison) -> bool:
    """Whether the risk that was tuned is lower at the best stop than at the start."""
    prediction, runs = comparison
    stop = _stop(best, comparison)
    curve = runs if runs is not None and np.isnan(float(prediction.risk[stop])) else prediction
    risks = np.atleast_2d(curve.risk if curve.test_risk is None else curve.test_risk).mean(axis=0)
    return not risks[stop] >= (1 - _LEAST_GAIN) * risks[0]


def advice(problem: DataProblem, batch_size: int, best: Tuned, comparison: Comparison) -> str:
    rule, length = as_optimiser(best.rule).rule, batch_size / problem.d
    if isinstance(rule, Constant):
        setting = f"learning rate {float(rule.step_size) * length:.4g}"
    elif isinstance(rule, Cosine):
        steps = f"{float(rule.duration) / length:,.0f} steps"
        setting = f"learning rate {float(rule.peak) * length:.4g}, falling to zero over {steps}"
    else:
        assert isinstance(rule, AdaGradNorm)
        b, eta = float(rule.b), float(rule.eta)
        rate = f"{eta:.4g}/√({b / length:.4g}² + Σ‖gradient‖²)"
        setting = f"b = {b:.4g}, η = {eta:.4g}: learning rate {rate}"
    lines = [
        setting,
        f"    optimiser = {optimiser_code(best.rule, problem.d, batch_size)}",
        f"stop after {_duration(problem, batch_size, best.stop_time)}",
    ]
    (prediction, runs), stop = comparison, _stop(best, comparison)
    for name, title in (("risk", "training risk"), ("test_risk", "held-out risk")):
        if (values := getattr(prediction, name)) is None:
            continue
        parts = [] if np.isnan(values[stop]) else [f"predicted {values[stop]:.5g}"]
        if runs is not None:
            mean, error = mean_and_error(np.asarray(getattr(runs, name))[:, stop])
            spread = f" ± {error:.2g} (standard error)" if np.isfinite(error) else ""
            parts.append(f"{len(runs.risk)} real runs {mean:.5g}{spread}")
        lines.append(f"{title}: {'; '.join(parts)}")
    return "\n".join(f"  {line}" for line in [*lines, *comparison.warnings()])


def conditions(dataset: Dataset) -> str:
    """Everything besides the optimiser that the reported risks depend on."""
    done = dataset.preparation
    steps = {
        "subtract the training rows' mean from each feature": np.any(done["shift"]),
        "divide each numeric feature by its training spread": np.any(
            (done["scale"] != 1) & np.isfinite(done["scale"])
        ),
        "scale each row to unit norm": done["unit_rows"],
        "replace the features by the saved random ReLU features": done["relu_weights"].size,
        "subtract the training mean from the targets, and add it back to predictions": np.any(
            done["target_shift"]
        ),
        "add a constant feature of 1, and fit no other bias": done["intercept"],
        "fit no bias": not done["intercept"],
        "start from zero weights": True,
        "keep every batch full: drop an epoch's short last batch": True,
    }
    return "\n".join(
        [
            "To get these risks, train as train.py does:",
            *(f"  - {step}" for step, is_needed in steps.items() if is_needed),
            "It shuffles the rows in each epoch, which can end lower than drawing them does.",
        ]
    )


def remedies(dataset: Dataset, has_failed: bool) -> str:
    """What may train better. If training did help, only uneven features are worth a word."""
    problem, done, ideas = dataset.problem, dataset.preparation, []
    sizes = np.sqrt(np.mean(problem.train.features**2, axis=0))
    names, is_unscaled = done["feature_names"], np.all(np.isin(done["scale"], (1, np.inf)))
    if is_unscaled and not done["relu_weights"].size:
        largest, factor = sizes[: len(names)].argmax(), sizes.max() / sizes[sizes > 0].min()
        if factor > _UNEVEN:
            ideas.append(
                f"--standardise, or --drop {names[largest]!r}: it is {factor:.2g} times the size "
                "of another feature, and a rate that is safe for it barely moves the rest"
            )
    if has_failed and not ideas:
        ideas += ["--standardise"] if is_unscaled else []
        ideas += ["more --epochs, more rows, or --relu-features if the target is not linear"]
    lines = (
        textwrap.fill(idea, 100, initial_indent="  - ", subsequent_indent="    ") for idea in ideas
    )
    return "\n".join(["What might help:", *lines]) if ideas else ""


def _stop(best: Tuned, comparison: Comparison) -> int:
    return int(np.abs(np.asarray(comparison.prediction.t) - best.stop_time).argmin())


def _duration(problem: DataProblem, batch_size: int, t: float) -> str:
    return f"{t * problem.d / batch_size:,.0f} steps, or {t * problem.d / problem.n:.4g} epochs"
