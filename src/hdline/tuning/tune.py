"""The entry point of tuning."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from tqdm.auto import tqdm

from hdline.checks import POSITIVE, as_floats, check_scalar
from hdline.numerics import is_traced
from hdline.problems.source import AnyProblem, check_inputs
from hdline.results import Curve, steps_at
from hdline.rules import AbstractRule
from hdline.tuning.objectives import (
    AbstractObjective,
    FinalRisk,
    MeanLogRisk,
    OwnObjective,
    TestRisk,
    TimeToTarget,
)
from hdline.tuning.result import Tuned
from hdline.tuning.space import Bounds
from hdline.tuning.tuner import Tuner

Objective = (
    Literal["final_risk", "mean_log_risk", "time_to_target", "test_risk"] | Callable[[Curve], Any]
)
_NAMED = {"final_risk": FinalRisk, "mean_log_risk": MeanLogRisk, "test_risk": TestRisk}


def tune(
    problem: AnyProblem | Sequence[AnyProblem],
    rule: AbstractRule,
    horizon: float,
    *,
    batch_size: int = 1,
    objective: Objective = "final_risk",
    target: float | None = None,
    frozen: Iterable[str] = (),
    bounds: Bounds | None = None,
    combine: Literal["mean", "worst"] = "mean",
    ranges: bool = False,
    progress: bool = False,
) -> Tuned:
    """Find the rule's best fields for a budget of `horizon` samples per dimension.

    Args:
        problem: What to train on, or several problems that must share one setting.
        rule: The kind of rule, and the values of its frozen fields. The others may be anything,
            since the search starts from the problem's own scale.
        horizon: The last time t.
        batch_size: B, the samples per step.
        objective: "final_risk" is the log of the final excess risk. If that reaches the floor of
            accuracy, the time to get there is minimised in its place. "mean_log_risk" is its
            mean over evenly spaced times, and "time_to_target" the time to reach `target`.
            "test_risk" is a `DataProblem`'s held-out risk at the best stopping time. Or give a
            JAX function of the `Curve` at 201 evenly spaced times.
        target: The excess risk to reach, for "time_to_target".
        frozen: The names of fields to leave as they are.
        bounds: (low, high) for any field, with None for an open end.
        combine: For several problems, whether to minimise the "mean" or the "worst" objective.
        ranges: Whether to find each field's range within 5% of the best.
        progress: Whether to show a progress bar.
    """
    problems = list(problem) if isinstance(problem, Sequence) else [problem]
    _check(problems, rule, horizon, batch_size, combine)
    goal = _objective(objective, target)
    if isinstance(goal, TestRisk) and not all(getattr(p, "test", None) for p in problems):
        raise ValueError(
            "The objective 'test_risk' needs a DataProblem with test=(features, targets)."
        )
    with tqdm(disable=not progress, leave=False, desc="tuning", unit=" steps") as bar:
        tuner = Tuner(problems, rule, float(horizon), batch_size, frozen, bounds, combine, bar)
        if target is not None and target >= tuner.initial_risks.min():
            raise ValueError(
                f"target must be below the initial excess risk, {tuner.initial_risks.min():g}, "
                f"but it is {target:g}."
            )
        if not tuner.initial_risks.any():
            raise ValueError("The start is already the optimum, so there is nothing to tune.")
        return tuner.report(tuner.solve(goal), ranges)


def _check(
    problems: list[AnyProblem], rule: AbstractRule, horizon: float, batch_size: int, combine: str
) -> None:
    if is_traced(problems, rule, horizon, batch_size):
        raise ValueError("tune drives its search from the host, so call it outside jit and vmap.")
    if not problems:
        raise ValueError("problem must be a Problem or a non-empty list of them.")
    if combine not in ("mean", "worst"):
        raise ValueError(f"combine must be 'mean' or 'worst', but it is {combine!r}.")
    check_scalar("horizon", horizon, POSITIVE)
    for problem in problems:
        check_inputs(problem, rule, [horizon], batch_size)
        if not problem.is_limit and steps_at(horizon, problem.d, batch_size) == 0:
            raise ValueError(f"horizon must last at least one step, but it is only {horizon:g}.")


def _objective(objective: Objective, target: float | None) -> AbstractObjective:
    if (objective == "time_to_target") != (target is not None):
        raise ValueError("Give a target if, and only if, the objective is 'time_to_target'.")
    if target is not None:
        check_scalar("target", target, POSITIVE)
        return TimeToTarget(as_floats(np.log(target)))
    if callable(objective):
        return OwnObjective(objective)
    if not isinstance(objective, str) or objective not in _NAMED:
        raise ValueError(
            f"objective must be {', '.join(map(repr, _NAMED))}, 'time_to_target' or a function of "
            f"the curve, but it is {objective!r}."
        )
    return _NAMED[objective]()
