"""Several settings on one problem, whose first runs are made together.

Every real start uses the same samples, and drawing them is most of what its runs cost. Its first
runs also go through the same stages whatever the setting, and only stop sooner or later. So the
first setting to need a stage runs it for all of them.
"""

import jax
import numpy as np

from hdline.results import Readings, RunState
from hdline.sgd.ensemble import Ensemble


class Cohort:
    def __init__(self, ensemble: Ensemble, settings: int) -> None:
        self._ensemble, self._settings = ensemble, settings
        self._stages: dict[int, tuple[Readings, RunState]] = {}

    def stage(
        self, setting: int, stop: int, saves: np.ndarray, is_final: bool
    ) -> tuple[Readings, RunState]:
        """One setting's readings in the stage that ends at `stop`, and its states there."""
        if stop not in self._stages:
            assert stop > self._ensemble.step
            readings = self._ensemble.advance(stop, saves, is_final)
            self._stages[stop] = readings, self._ensemble.states()
        return jax.tree.map(lambda rows: rows[setting :: self._settings], self._stages[stop])


class Member:
    """One setting's runs in a cohort. It stands in for an `Ensemble` of that setting alone."""

    def __init__(self, cohort: Cohort, setting: int) -> None:
        self._cohort, self._setting, self.step = cohort, setting, 0

    def advance(self, stop: int, saves: np.ndarray, is_final: bool = False) -> Readings:
        readings, self._states = self._cohort.stage(self._setting, stop, saves, is_final)
        self.step = stop
        return readings

    def states(self) -> RunState:
        return self._states
