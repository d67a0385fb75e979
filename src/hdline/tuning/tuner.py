"""The stages of a tuning run: scan for starts, descend, and report."""

import functools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from hdline.checks import as_floats
from hdline.numerics import is_double
from hdline.ode.predict import predict
from hdline.problems.source import AnyProblem, compressed_source
from hdline.results import Curve, Status
from hdline.rules import AbstractRule
from hdline.tuning.landscape import Landscape
from hdline.tuning.objectives import AbstractObjective, OwnObjective, TestRisk, TimeToTarget
from hdline.tuning.result import Tuned, good_ranges
from hdline.tuning.search import STARTS, Found, search
from hdline.tuning.space import Bounds, Space, scales_of, with_values

_CANDIDATES_PER_FIELD = 24
_SAFE_SHARE = 0.9
"""On data the model does not see the true threshold coming, so step sizes stay this far below."""
_ON_BOUND = 1e-3
"""A coordinate this close to a bound is put on it."""


class Tuner:
    def __init__(
        self,
        problems: list[AnyProblem],
        rule: AbstractRule,
        horizon: float,
        batch_size: int,
        frozen: Iterable[str],
        bounds: Bounds | None,
        combine: str,
        bar: tqdm,
    ) -> None:
        self._problems, self._rule, self._horizon = problems, rule, horizon
        self._batch_size, self._worst_case, self._bar = batch_size, combine == "worst", bar
        self._sources = [compressed_source(problem, batch_size) for problem in problems]
        scales = [scales_of(source, as_floats(horizon)) for source in self._sources]
        thresholds = [s.threshold for s in self._sources if s.threshold is not None]
        ceiling = _SAFE_SHARE * float(min(thresholds, default=np.inf))
        self._space = Space(rule, scales, horizon, frozen, bounds or {}, ceiling)
        self._candidates = self._space.candidates(_CANDIDATES_PER_FIELD * len(self._space.fields))
        self.initial_risks = np.array([scale.excess_risk for scale in scales], float)

    def optimise(self, goals: list[AbstractObjective], floors: np.ndarray | None) -> bool:
        """Search, and say whether some setting scores below `floors` on every problem."""
        self._history: list[float] = []
        self._aim(goals)
        each = self._landscape.each(self._candidates)
        if floors is not None and np.all(each <= floors[:, None], axis=0).any():
            return True
        scores = self._landscape.combined(each)
        order = np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()]
        if not len(order):
            self._curves(self._candidates[1], [self._horizon])  # Raises if it can say why.
            raise ValueError(
                "Every setting tried diverges, or its objective is not finite. "
                "Widen the bounds, unfreeze a field, or check the objective."
            )
        starts, unit = self._candidates[order[:STARTS]], 1.0
        if isinstance(goals[0], OwnObjective):  # It has no natural scale, so take the scan's.
            unit = min(np.ptp(scores[order[:4]]), abs(scores[order[0]])) or 1.0
        tolerance = unit * (2e-5 if is_double() else 2e-4)
        for _ in range(2 if isinstance(goals[0], TimeToTarget) else 1):
            self._focus(goals, starts[0])
            for softness in (0.1, 0.01, 0.001) if self._landscape.worst_case else (1.0,):
                evaluate = functools.partial(self._evaluate, softness * unit)
                self._found: Found = search(evaluate, self._space, starts, tolerance)
                starts = self._found.point[None]
        if floors is None or np.any(self._landscape.each(starts)[:, 0] > floors):
            return False
        self._candidates = np.vstack([self._candidates, starts])
        return True

    def report(self, at_floor: bool, ranges: bool) -> Tuned:
        landscape, space, (point, converged) = self._landscape, self._space, self._found
        at_low, at_high = point - space.low < _ON_BOUND, space.high - point < _ON_BOUND
        snapped = np.where(at_low, space.low, np.where(at_high, space.high, point))
        point = snapped if np.isfinite(landscape.scores(snapped[None])[0]) else point
        each = landscape.each(point[None], precise=True)
        value = float(landscape.objective.value(landscape.combined(each))[0])
        on_bound = tuple(
            field.name
            for field, part in space.slices().items()
            if np.any(space.bounded[field.name] & [at_low[part].any(), at_high[part].any()])
        )
        times = (
            self._landscape.times if isinstance(landscape.objective, TestRisk) else [self._horizon]
        )
        curves, stop_time = self._curves(point, times), self._horizon
        status = next((curve.status for curve in curves if not curve.ok), Status.ok)
        if isinstance(landscape.objective, TestRisk):
            stop_time = float(
                times[landscape.combined(np.log(np.array([c.test_risk for c in curves]))).argmin()]
            )

        objective, notes = (
            landscape.objective.description,
            ["converged" if converged else "not converged"],
        )
        if on_bound:
            notes.append(f"on a bound: {', '.join(on_bound)}")
        if at_floor:
            objective = "time to reach the floor of accuracy"
            notes.append("the final risk reaches the floor of accuracy, so that time was minimised")
        if isinstance(landscape.objective, TimeToTarget) and each.max() > np.log(self._horizon):
            value, converged, ranges = np.inf, False, False
            notes[0] = "no setting reaches the target within the horizon; this one comes closest"
        if status != Status.ok:
            notes.append(Status[status])
        return Tuned(
            rule=self._rule_at(point),
            value=value,
            objective=objective,
            history=landscape.objective.value(np.array(self._history)),
            converged=converged,
            on_bound=on_bound,
            at_floor=at_floor,
            status=status,
            message="; ".join(notes),
            stop_time=stop_time,
            ranges=good_ranges(landscape, space, point) if ranges else None,
            _around=(landscape, space, point),
        )

    def _aim(self, goals: list[AbstractObjective]) -> None:
        self._landscape = Landscape(
            self._sources, self._rule, self._space.fields, goals, self._horizon, self._worst_case
        )

    def _focus(self, goals: list[AbstractObjective], point: np.ndarray) -> None:
        """Gather the save times around the time at which this setting reaches the target."""
        if isinstance(goals[0], TimeToTarget):
            times = np.exp(self._landscape.each(point[None])[:, 0])
            self._aim(
                [
                    eqx.tree_at(lambda goal: goal.focus, goal, as_floats(time))
                    for goal, time in zip(goals, times, strict=True)
                ]
            )

    def _evaluate(
        self, softness: float, points: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, gradients = self._landscape.scores_and_gradients(points, wanted, softness)
        self._history.append(min([scores.min(), *self._history[-1:]]))
        best = self._landscape.objective.value(np.array(self._history[-1]))
        self._bar.set_postfix_str(f"best {best:.6g}", refresh=False)
        self._bar.update()
        return scores, gradients

    def _rule_at(self, point: np.ndarray) -> AbstractRule:
        rule = with_values(self._rule, self._space.fields, point)
        return jax.tree.map(lambda x: as_floats(x) if isinstance(x, np.ndarray) else x, rule)

    def _curves(self, point: np.ndarray, times: Any) -> list[Curve]:
        rule = self._rule_at(point)
        return [predict(p, rule, times, batch_size=self._batch_size) for p in self._problems]
