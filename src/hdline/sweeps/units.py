"""The units in which a sweep's times and step sizes are given."""

from typing import NamedTuple

import jax
import numpy as np

from hdline import theory
from hdline.dynamics.inputs import times_from
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems import AnyProblem
from hdline.rules import LineSearch, Polyak, Schedule
from hdline.rules.schedule import FixedRate
from hdline.schedules import FromOptax
from hdline.support.checks import as_argument, parameters
from hdline.sweeps.grid import rows_at, with_fields


class Units(NamedTuple):
    time: str
    step_size: str

    def times_for(self, times: np.ndarray, problem: AnyProblem, batch_size: int) -> np.ndarray:
        """The save times as t."""
        return times_from(problem, None, times, batch_size) if self.time == "steps" else times

    def in_gamma(self, problem: AnyProblem, rules: AnyRule, batch_size: int) -> AnyRule:
        """A stack of rules, with the fields that set the step size put in their own units."""
        if self.step_size == "gamma":
            return rules
        rule = as_optimiser(rules).rule
        is_in_steps = isinstance(rule, FixedRate | FromOptax)
        if isinstance(rule, Polyak | LineSearch) or (is_in_steps and self.step_size != "threshold"):
            return rules
        # A rule such as AdaGrad-Norm starts at the step size η/b, and b is a gradient's size.
        units = {metadata["unit"] for _, _, metadata in parameters(rule)}
        unit, power = ("step_size", 1) if "step_size" in units else ("gradient", -1)
        fields = {name: v for name, v, metadata in parameters(rules) if metadata["unit"] == unit}
        if isinstance(rule, FixedRate):
            fields, power = {"learning_rate": rule.learning_rate}, 1
        parts = jax.tree.leaves(rule, lambda part: isinstance(part, Schedule))
        if not fields or any(isinstance(part, Schedule) for part in parts):
            raise ValueError(
                f"step_size_unit={self.step_size!r} cannot rescale this {type(rule).__name__}, "
                "since no field with the unit 'step_size' or 'gradient' sets its step size."
            )
        if self.step_size == "learning_rate":
            factors = 1 / times_from(problem, None, [1], batch_size)
        else:
            factors = _thresholds(problem, rules, batch_size)
            factors *= times_from(problem, None, [1], batch_size) if is_in_steps else 1
        scaled = {name: as_argument((value.T * factors**power).T) for name, value in fields.items()}
        return with_fields(rules, scaled)


def _thresholds(problem: AnyProblem, rules: AnyRule, batch_size: int) -> np.ndarray:
    """Each cell's threshold, found once for each momentum, weight decay and the like."""
    optimisers = as_optimiser(rules).without_average
    fields = [
        value.reshape(len(value), -1)
        for name, value, _ in parameters(optimisers)
        if np.ndim(value) and not name.startswith("learning_rate")
    ]
    distinct = np.hstack(fields) if fields else np.zeros((1, 1))
    _, firsts, kinds = np.unique(distinct, return_index=True, return_inverse=True, axis=0)
    each = [theory.stability_threshold(problem, batch_size, rows_at(optimisers, i)) for i in firsts]
    return np.array(each, float)[kinds]
