"""Check the model's optimum against real runs, and search on those where the model is off."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.optimize import Bounds, minimize

from hdline.optimisers import AnyRule, as_optimiser
from hdline.prediction.engines import Engines
from hdline.prediction.predict import is_in_doubt, predict
from hdline.prediction.real_start import BUDGET, TOLERANCE, Effort
from hdline.prediction.verdict import CLOSE, checked, estimate_at
from hdline.problems import AnyProblem, DataProblem
from hdline.results import Curve, Status, steps_at
from hdline.tuning.landscape import Landscape
from hdline.tuning.space import Space

_RUNS, _SHORTEST_RUN = 128, 4096
_FIRST_RUN = 2**20
"""The search has runs of its own, so that those of `predict` can judge what it finds."""
_FIRST_MOVE, _EVALUATIONS_PER_FIELD = 0.7, 20
_EARLY_TIMES = 16


class Checked(NamedTuple):
    """A setting, as `predict` sees it on each problem."""

    curves: list[Curve]
    """At the objective's times."""
    is_off: bool
    """Whether the model is too far off, here or nearby, to be trusted with the search."""
    highest_step_sizes: list[float]


class RealLandscape:
    """A landscape's scores, from real starts. All settings see the same samples."""

    def __init__(
        self,
        model: Landscape,
        problems: Sequence[AnyProblem],
        batch_size: int,
        rule_at: Callable[[np.ndarray], AnyRule],
        report: Callable[[], object],
    ) -> None:
        self.objective, self._model, self._problems = model.objective, model, problems
        self._batch_size, self._rule_at, self._report = batch_size, rule_at, report

    def look_at(self, point: np.ndarray, check: bool) -> Checked:
        """Early times are checked too: a model that is off there may be right later by chance."""
        rule, curves, highest, is_off = self._rule_at(point), [], [], False
        for problem, times in zip(self._problems, self._model.times, strict=True):
            early = times[-1] * np.append(0, np.geomspace(1e-4, 0.7, _EARLY_TIMES - 1))
            order = np.argsort(both := np.append(early, times).astype(times.dtype), kind="stable")
            curve = bare = predict(
                problem, rule, both[order], batch_size=self._batch_size, check=False
            )
            if check and is_in_doubt(bare):
                engines = Engines.of(problem, rule, self._batch_size)
                curve = checked(bare.readings, bare.t, bare.steps, engines, BUDGET)
                is_off |= _is_off(bare, curve) or _may_hide_better(problem, engines)
            curves.append(curve.at(np.argsort(order)[_EARLY_TIMES:]))
            highest.append(float(np.max(np.asarray(bare.step_size))))
        return Checked(curves, is_off, highest)

    def each_of(self, curves: Sequence[Curve]) -> Float[np.ndarray, "problems 1"]:
        pairs = zip(self._model.objectives, curves, strict=True)
        scores = np.array([[goal.score(curve)] for goal, curve in pairs], float)
        return np.where(np.isnan(scores), np.inf, scores)

    def score_of(self, curves: Sequence[Curve]) -> float:
        return float(self._model.combined(self.each_of(curves))[0])

    def curves(self, point: np.ndarray) -> list[Curve]:
        """From a few runs, whether or not they could be vouched for."""
        self._report()
        pairs = zip(self._problems, self._model.times, strict=True)
        return [self._curve(problem, self._rule_at(point), times) for problem, times in pairs]

    def scores(self, points: Float[np.ndarray, "m n"]) -> Float[np.ndarray, " m"]:
        return np.array([self.score_of(self.curves(point)) for point in points])

    def _curve(self, problem: AnyProblem, rule: AnyRule, times: np.ndarray) -> Curve:
        if problem.is_limit:
            return predict(problem, rule, times, batch_size=self._batch_size)
        engines = Engines.of(problem, rule, self._batch_size)
        steps = steps_at(times, problem.d, self._batch_size)
        budget = np.clip(_RUNS * _SHORTEST_RUN * engines.work_per_step, BUDGET / 100, BUDGET / 10)
        estimate = estimate_at(engines, steps, Effort(budget, _RUNS, False, 1.0, _FIRST_RUN))
        if estimate is None:
            return predict(problem, rule, times, batch_size=self._batch_size, check=False)
        return Curve.of(engines.model.source, times, steps, estimate.mean, Status.ok)


def _is_off(bare: Curve, real: Curve) -> bool:
    """The last time is held to more, since most objectives are read there."""
    allowed = np.append(np.full(len(real.t) - 1, TOLERANCE), CLOSE)
    model, runs = (np.array(jax.tree.leaves([c.excess_risk, c.test_risk])) for c in (bare, real))
    return not np.all(np.isclose(model, runs, rtol=allowed, atol=0))


def _may_hide_better(problem: AnyProblem, engines: Engines) -> bool:
    """Heavy rows blow the model up at rates that an adaptive rule survives, and often does best at.

    The model's optimum then stops short of them, at a setting where the model is right.
    """
    optimiser, source = as_optimiser(engines.model.rule), engines.model.source
    return isinstance(problem, DataProblem) and optimiser.is_adaptive(source.rescaled())


def refined(real: RealLandscape, space: Space, starts: np.ndarray) -> np.ndarray:
    """What Nelder–Mead finds from the best start. A vector field moves as a whole."""
    start = starts[np.argmin(scores := real.scores(starts))]
    if not np.isfinite(scores.min()):
        return starts[0]
    sizes = [field.size for field in space.fields]

    def point_at(moves: np.ndarray) -> np.ndarray:
        return np.clip(start + np.repeat(moves, sizes), space.low, space.high)

    parts = space.slices().values()
    low, high = (
        np.array([pick((end - start)[part]) for part in parts])
        for end, pick in ((space.low, np.min), (space.high, np.max))
    )
    first_moves = np.diag(np.where(high > _FIRST_MOVE, _FIRST_MOVE, -_FIRST_MOVE))
    options = {
        "initial_simplex": np.vstack([0 * low, first_moves]),
        "maxfev": _EVALUATIONS_PER_FIELD * len(sizes),
        "xatol": 0.05,
        "fatol": 0.003,
    }
    with np.errstate(invalid="ignore"):
        found = minimize(
            lambda moves: real.scores(point_at(moves)[None])[0],
            0 * low,
            method="Nelder-Mead",
            bounds=Bounds(low, high),  # pyright: ignore[reportArgumentType]
            options=options,
        )
    return point_at(found.x)


def diverges_at_own_size(
    problem: AnyProblem, rule: AnyRule, highest: float, horizon: float, batch_size: int
) -> bool:
    """Whether a limit's setting diverges, or ends above its start, at the problem's own d."""
    if not problem.is_limit or problem.d is None:
        return False
    if isinstance(problem, DataProblem):
        safe = problem.threshold(batch_size)
    else:
        lam = np.asarray(problem.eigenvalues, float)
        safe = 2 / (lam.mean() + (batch_size + 1) * lam.max() / problem.d)
    if highest * float(np.asarray(as_optimiser(rule).amplification)) < safe:
        return False
    curve = predict(problem.finite(), rule, [0, horizon], batch_size=batch_size, check=False)
    first, last = np.asarray(curve.risk)
    return bool(curve.status == Status.diverged) or not last <= first
