"""The [time] table: zero, then save times spaced evenly in their logarithm."""

import numpy as np

from hdline.problems import AnyProblem, DataProblem
from hdline.results import steps_at
from hdline.support.checks import POSITIVE, check_count, check_scalar

MAX_POINTS = 10**5


def save_times(
    problem: AnyProblem,
    batch_size: int,
    horizon: float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    points: int = 100,
) -> np.ndarray:
    """The times t for one problem. At finite d they are whole steps."""
    d = problem.d
    if [horizon, steps, epochs].count(None) != 2:
        raise ValueError("give either horizon (as t, in samples per dimension), steps or epochs.")
    if epochs is not None:
        if not isinstance(problem, DataProblem):
            raise ValueError("epochs needs a problem of the kind 'data'.")
        check_scalar("epochs", epochs, POSITIVE)
        steps = max(round(epochs * problem.n / batch_size), 1)
    if d is None:
        if horizon is None:
            raise ValueError("steps needs a problem with a dimension d.")
        return _up_to(horizon, points)
    if horizon is not None:
        check_scalar("horizon", horizon, POSITIVE)
        if (steps := steps_at(horizon, d, batch_size)) == 0:
            raise ValueError(f"horizon must last at least one step, t = {batch_size / d:g}.")
    return _whole_steps(steps, points, 1e-2 * d / batch_size) * batch_size / d


def shared_times(
    horizon: float | None = None, steps: int | None = None, epochs: None = None, points: int = 100
) -> tuple[np.ndarray, str]:
    """The times for every cell of a sweep, and their unit."""
    if (horizon is None) == (steps is None) or epochs is not None:
        raise ValueError("a sweep needs either horizon (as t, in samples per dimension) or steps.")
    if horizon is None:
        return _whole_steps(steps, points, 1.0), "steps"
    return _up_to(horizon, points), "t"


def _up_to(horizon: float, points: int) -> np.ndarray:
    check_scalar("horizon", horizon, POSITIVE)
    return _spaced(min(1e-2, 1e-3 * horizon), horizon, points)


def _whole_steps(steps: int | None, points: int, start_by: float) -> np.ndarray:
    last = float(check_count("steps", steps))
    return np.unique(_spaced(max(1.0, min(start_by, 1e-3 * last)), last, points).round())


def _spaced(first: float, last: float, points: int) -> np.ndarray:
    # Backwards, so that a single point is the last.
    return np.union1d(0, np.geomspace(last, first, check_count("points", points, MAX_POINTS)))
