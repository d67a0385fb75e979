"""The units in which a sweep's times and step sizes are given."""

from typing import NamedTuple

import jax
import numpy as np

from hdline import theory
from hdline.checks import parameters
from hdline.problems.source import AnyProblem
from hdline.rules import AbstractRule, LineSearch, Polyak, Schedule
from hdline.schedules import FromOptax


class Units(NamedTuple):
    time: str
    step_size: str

    def times_for(self, times: np.ndarray, problem: AnyProblem, batch_size: int) -> np.ndarray:
        """The save times as t."""
        return times * batch_size / _dimension(problem) if self.time == "steps" else times

    def factors(self, problem: AnyProblem, rule: AbstractRule, batch_size: int) -> dict[str, float]:
        """What to multiply the rule's fields by, for each `unit` of field, so that it gives γ."""
        if self.step_size == "gamma" or isinstance(rule, Polyak | LineSearch):
            return {}
        if self.step_size == "learning_rate" and isinstance(rule, FromOptax):
            return {}
        units = {metadata["unit"] for _, _, metadata in parameters(rule)}
        parts = jax.tree.leaves(rule, lambda part: isinstance(part, Schedule))
        if not units & {"step_size", "gradient"} or any(isinstance(p, Schedule) for p in parts):
            raise ValueError(
                f"step_size_unit={self.step_size!r} cannot rescale this {type(rule).__name__}, "
                "since no field with the unit 'step_size' or 'gradient' sets its step size."
            )
        if self.step_size == "threshold":
            factor = float(theory.stability_threshold(problem, batch_size))
        else:
            factor = _dimension(problem) / batch_size
        # A rule such as AdaGrad-Norm starts at the step size η/b, and b is a gradient's size.
        return {"step_size": factor} if "step_size" in units else {"gradient": 1 / factor}


def _dimension(problem: AnyProblem) -> int:
    if problem.d is None:
        raise ValueError("A continuous spectrum has no steps: give the problem a finite d.")
    return problem.d
