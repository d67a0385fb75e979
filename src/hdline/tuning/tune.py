"""The entry point of tuning."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from tqdm.auto import tqdm

from hdline.dynamics.inputs import check_inputs, times_from
from hdline.optimisers import AnyRule
from hdline.problems import AnyProblem
from hdline.results import Curve, steps_at
from hdline.support.checks import POSITIVE, as_floats, check_scalar, check_type
from hdline.support.numerics import is_traced
from hdline.tuning.fields import Bounds
from hdline.tuning.objectives import (
    AbstractObjective,
    FinalRisk,
    MeanLogRisk,
    OwnObjective,
    TestRisk,
    TimeToTarget,
)
from hdline.tuning.result import Tuned
from hdline.tuning.tuner import Tuner

Objective = (
    Literal["final_risk", "mean_log_risk", "time_to_target", "test_risk"] | Callable[[Curve], Any]
)
_NAMED = {"final_risk": FinalRisk, "mean_log_risk": MeanLogRisk, "test_risk": TestRisk}


def tune(
    problem: AnyProblem | Sequence[AnyProblem],
    rule: AnyRule,
    horizon: float | None = None,
    *,
    steps: float | None = None,
    batch_size: int = 1,
    objective: Objective = "final_risk",
    target: float | None = None,
    frozen: Iterable[str] = (),
    bounds: Bounds | None = None,
    combine: Literal["mean", "worst"] = "mean",
    ranges: bool = False,
    progress: bool = False,
    check: bool = True,
) -> Tuned:
    """Find an optimiser's or a rule's best fields, for a budget of time or of steps.

    Args:
        problem: What to train on, or several problems that must share one setting.
        rule: The kind of optimiser or rule, and the values of its frozen fields. The others may be
            anything, since the search starts from the problem's own scale. A momentum, weight
            decay or exponent of plain zero stays off, unless it is given bounds.
        horizon: The last time t, in samples per dimension.
        steps: The number of steps, in place of `horizon`.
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
        check: Whether to check an optimum that is in doubt against real runs, and to refine it on
            those if the model is off. A limit's optimum must also be stable at the problem's d.
    """
    problems = list(problem) if isinstance(problem, Sequence) else [problem]
    horizons = _checked_horizons(problems, rule, horizon, steps, batch_size, combine)
    check_type("check", check, bool, "False")
    goal = _objective(objective, target)
    if isinstance(goal, TestRisk) and not all(getattr(p, "test", None) for p in problems):
        raise ValueError(
            "The objective 'test_risk' needs a DataProblem with test=(features, targets)."
        )
    with tqdm(disable=not progress, leave=False, desc="tuning", unit=" steps") as bar:
        tuner = Tuner(problems, rule, horizons, batch_size, frozen, bounds, combine, bar)
        if target is not None and target >= tuner.initial_risks.min():
            raise ValueError(
                f"target must be below the initial excess risk, {tuner.initial_risks.min():g}, "
                f"but it is {target:g}."
            )
        if not tuner.initial_risks.any():
            raise ValueError("The start is already the optimum, so there is nothing to tune.")
        if (best := tuner.report(tuner.solve(goal), ranges, check)) is not None:
            return best
        finite = [problem.finite() for problem in problems]
        tuner = Tuner(finite, rule, horizons, batch_size, frozen, bounds, combine, bar)
        best = tuner.report(tuner.solve(goal), ranges, check)
    assert best is not None
    note = "the limit's optimum diverges at the problem's own d, so this is the optimum at that d"
    return dataclasses.replace(best, message=f"{best.message}; {note}")


def _checked_horizons(
    problems: list[AnyProblem],
    rule: AnyRule,
    horizon: float | None,
    steps: float | None,
    batch_size: int,
    combine: str,
) -> list[float]:
    """Each problem's last time t. They differ if it is given in steps, and the problems' d do."""
    if is_traced(problems, rule, horizon, steps, batch_size):
        raise ValueError("tune drives its search from the host, so call it outside jit and vmap.")
    if not problems:
        raise ValueError("problem must be a Problem or a non-empty list of them.")
    if combine not in ("mean", "worst"):
        raise ValueError(f"combine must be 'mean' or 'worst', but it is {combine!r}.")
    if (horizon is None) == (steps is None):
        raise ValueError("Give either a horizon (as t, in samples per dimension) or steps.")
    name, length = ("horizon", horizon) if steps is None else ("steps", steps)
    check_scalar(name, length, POSITIVE)
    horizons = []
    for problem in problems:
        times = [horizon] if steps is None else times_from(problem, None, [steps], batch_size)
        check_inputs(problem, rule, times, batch_size)
        if not problem.is_limit and steps_at(times, problem.d, batch_size)[0] == 0:
            raise ValueError(f"{name} must last at least one step, but it is only {length:g}.")
        horizons.append(float(np.asarray(times)[0]))
    return horizons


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
