"""The stages of a tuning run: scan for starts, descend, and report."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from hdline.dynamics.inputs import compressed_source
from hdline.ode.heavy_rows import SAFE_SHARE
from hdline.optimisers import AbstractOptimiser, AnyRule
from hdline.problems import AnyProblem
from hdline.problems.data.source import TableSource
from hdline.results import Curve, Status
from hdline.support.checks import as_floats
from hdline.support.numerics import is_double
from hdline.tuning.fields import Bounds, free_fields, with_most_momentum, with_values
from hdline.tuning.landscape import Landscape
from hdline.tuning.objectives import (
    AbstractObjective,
    FinalRisk,
    OwnObjective,
    TestRisk,
    TimeToTarget,
)
from hdline.tuning.refinement import RealLandscape, diverges_at_own_size, refined
from hdline.tuning.result import Tuned, good_ranges
from hdline.tuning.search import STARTS, search
from hdline.tuning.space import Space, scales_of

_CANDIDATES_PER_FIELD = 24
_ON_BOUND = 1e-3
"""A coordinate this close to a bound is put on it."""


class Optimum(NamedTuple):
    landscape: Landscape
    point: np.ndarray
    converged: bool
    history: list[float]
    at_floor: bool = False


class Tuner:
    def __init__(
        self,
        problems: list[AnyProblem],
        rule: AnyRule,
        horizons: list[float],
        batch_size: int,
        frozen: Iterable[str],
        bounds: Bounds | None,
        combine: str,
        bar: tqdm,
    ) -> None:
        self._problems, self._rule, self._horizons = problems, rule, horizons
        self._batch_size, self._worst_case, self._bar = batch_size, combine == "worst", bar
        free = free_fields(rule, frozen, bounds or {})
        # The modes must resolve the ringing of any momentum that the search may try.
        moves_update = any(not name.startswith(("learning_rate", "average")) for name in free)
        widest = with_most_momentum(rule, free, bounds or {})
        self._sources = [compressed_source(problem, widest, batch_size) for problem in problems]
        pairs = zip(self._sources, horizons, strict=True)
        scales = [scales_of(source, as_floats(horizon)) for source, horizon in pairs]
        tables = [source for source in self._sources if isinstance(source, TableSource)]
        ceiling = SAFE_SHARE * float(min((table.threshold for table in tables), default=np.inf))
        if isinstance(rule, AbstractOptimiser) and moves_update:
            # The rows' exact threshold holds for one value of each field, and these now move.
            ceiling, unknown = np.inf, as_floats(np.inf)
            self._sources = [
                dataclasses.replace(s, threshold=unknown) if isinstance(s, TableSource) else s
                for s in self._sources
            ]
        self._space = Space(rule, scales, max(horizons), free, bounds or {}, ceiling)
        self._candidates = self._space.candidates(_CANDIDATES_PER_FIELD * len(self._space.fields))
        self.initial_risks = np.array([scale.excess_risk for scale in scales], float)

    def solve(self, goal: AbstractObjective) -> Optimum:
        if not isinstance(goal, FinalRisk):
            return self._minimise([goal] * len(self._problems), self._candidates)
        depths = [
            max(1e-20 if is_double() else 1e-8, 1e4 * p.loss.resolution) for p in self._problems
        ]
        floors = np.log(np.maximum(self.initial_risks * depths, 1e-300))
        landscape = self._landscape([FinalRisk(floor - 0.01) for floor in floors])
        candidates, each = self._candidates, landscape.each(self._candidates)
        if not np.all(each <= floors[:, None], axis=0).any():
            optimum = self._descend(landscape, candidates, each)
            if np.any(landscape.each(optimum.point[None])[:, 0] > floors):
                return optimum
            candidates = np.vstack([candidates, optimum.point])
        # Below the floors, risks cannot be told apart, but the times to get there can.
        goals = [TimeToTarget(as_floats(floor)) for floor in floors]
        return self._minimise(goals, candidates)._replace(at_floor=True)

    def report(self, optimum: Optimum, ranges: bool, check: bool) -> Tuned | None:
        """None if the optimum is that of a limit, and diverges at the problem's own d."""
        landscape, point, converged, history, at_floor = optimum
        space, goal = self._space, landscape.objective
        at_low, at_high = point - space.low < _ON_BOUND, space.high - point < _ON_BOUND
        snapped = np.where(at_low, space.low, np.where(at_high, space.high, point))
        point = snapped if np.isfinite(landscape.scores(snapped[None])[0]) else point
        real = self._real(landscape)
        seen = real.look_at(point, check)
        cases = zip(self._problems, seen.highest_step_sizes, self._horizons, strict=True)
        rule, batch_size = self._rule_at(point), self._batch_size
        if check and any(diverges_at_own_size(p, rule, a, b, batch_size) for p, a, b in cases):
            return None
        curves = seen.curves
        if seen.is_off:
            point, curves = self._refined(real, point, curves)
        status = next((curve.status for curve in curves if not curve.ok), Status.ok)
        if seen.is_off and status == Status.untrusted:
            curves = real.curves(point)  # The best that there is, in place of NaN.
        each, stop_time = real.each_of(curves), self._stop_time(landscape, curves)
        value = float(goal.value(landscape.combined(each))[0])
        at_low, at_high = point - space.low < _ON_BOUND, space.high - point < _ON_BOUND
        on_bound = tuple(
            field.name
            for field, part in space.slices().items()
            if np.any(space.bounded[field.name] & [at_low[part].any(), at_high[part].any()])
        )

        notes = ["converged" if converged else "not converged"]
        if seen.is_off:
            notes.append("the model is unreliable here, so this comes from real runs")
        if on_bound:
            notes.append(f"on a bound: {', '.join(on_bound)}")
        if at_floor:
            notes.append("the final risk reaches the floor of accuracy, so that time was minimised")
        if isinstance(goal, TimeToTarget) and np.any(each[:, 0] > np.log(self._horizons)):
            value, converged, ranges = np.inf, False, False
            notes[0] = "no setting reaches the target within the horizon; this one comes closest"
        if stop_time == 0:
            notes.append("training does not help: the held-out risk is lowest at the start")
        if status != Status.ok:
            notes.append(Status[status])
        return Tuned(
            rule=self._rule_at(point),
            value=value,
            objective="time to reach the floor of accuracy" if at_floor else goal.description,
            history=goal.value(np.array(history)),
            converged=converged,
            on_bound=on_bound,
            at_floor=at_floor,
            status=status,
            message="; ".join(notes),
            stop_time=stop_time,
            ranges=good_ranges(real if seen.is_off else landscape, space, point)
            if ranges
            else None,
            _around=(landscape, space, point),
        )

    def _refined(
        self, real: RealLandscape, point: np.ndarray, curves: list[Curve]
    ) -> tuple[np.ndarray, list[Curve]]:
        """The best point on real runs, unless further runs show it to be worse than the model's."""
        self._bar.set_description("refining on real runs")
        found = refined(real, self._space, np.vstack([point, self._candidates]))
        theirs = real.look_at(found, check=True).curves
        is_worse = real.score_of(curves) < real.score_of(theirs) < np.inf
        is_worse |= any(curve.status == Status.diverged for curve in theirs)
        return (point, curves) if is_worse else (found, theirs)

    def _real(self, landscape: Landscape) -> RealLandscape:
        arguments = self._problems, self._batch_size, self._rule_at, self._bar.update
        return RealLandscape(landscape, *arguments)

    def _minimise(self, goals: Sequence[AbstractObjective], candidates: np.ndarray) -> Optimum:
        landscape = self._landscape(goals)
        return self._descend(landscape, candidates, landscape.each(candidates))

    def _descend(self, landscape: Landscape, candidates: np.ndarray, each: np.ndarray) -> Optimum:
        """Search from the best few candidates, given each one's score on each problem."""
        scores, goal, history = landscape.combined(each), landscape.objective, []
        order = np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()]
        if not len(order):
            self._real(landscape).look_at(candidates[1], check=False)  # Raises if it can say why.
            raise ValueError(
                "Every setting tried diverges, or its objective is not finite. "
                "Widen the bounds, unfreeze a field, or check the objective."
            )
        starts, unit, converged = candidates[order[:STARTS]], 1.0, False
        if isinstance(goal, OwnObjective):  # It has no natural scale, so take the scan's.
            unit = min(np.ptp(scores[order[:4]]), abs(scores[order[0]])) or 1.0
        tolerance = unit * (2e-5 if is_double() else 2e-4)
        for _ in range(2 if isinstance(goal, TimeToTarget) else 1):
            if isinstance(goal, TimeToTarget):
                landscape = self._focused(landscape, starts[0])
            for softness in (0.1, 0.01, 0.001) if landscape.worst_case else (1.0,):
                evaluate = functools.partial(self._evaluate, landscape, history, softness * unit)
                point, converged = search(evaluate, self._space, starts, tolerance)
                starts = point[None]
        return Optimum(landscape, starts[0], converged, history)

    def _landscape(self, goals: Sequence[AbstractObjective]) -> Landscape:
        return Landscape(
            self._sources, self._rule, self._space.fields, goals, self._horizons, self._worst_case
        )

    def _focused(self, landscape: Landscape, point: np.ndarray) -> Landscape:
        """Gather the save times around the time at which this setting reaches the target."""
        pairs = zip(landscape.objectives, np.exp(landscape.each(point[None])[:, 0]), strict=True)
        return self._landscape([eqx.tree_at(lambda g: g.focus, g, as_floats(t)) for g, t in pairs])

    def _evaluate(
        self,
        landscape: Landscape,
        history: list[float],
        softness: float,
        points: np.ndarray,
        wanted: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, gradients = landscape.scores_and_gradients(points, wanted, softness)
        history.append(min([scores.min(), *history[-1:]]))
        best = landscape.objective.value(np.array(history[-1]))
        self._bar.set_postfix_str(f"best {best:.6g}", refresh=False)
        self._bar.update()
        return scores, gradients

    def _stop_time(self, landscape: Landscape, curves: list[Curve]) -> float:
        if not isinstance(landscape.objective, TestRisk):
            return self._horizons[0]
        scores = landscape.combined(np.log(np.array([curve.test_risk for curve in curves])))
        return float(landscape.times[0][np.nan_to_num(scores, nan=np.inf).argmin()])

    def _rule_at(self, point: np.ndarray) -> AnyRule:
        rule = with_values(self._rule, self._space.fields, point)
        return jax.tree.map(lambda x: as_floats(x) if isinstance(x, np.ndarray) else x, rule)
