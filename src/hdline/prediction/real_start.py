"""The mean of real runs, each continued by the ODE from the step at which that can be trusted.

Most of the model's error is made early, while a few gradients decide an accumulator. So the runs
double in length until the hand-over passes a test: the ODE, started from the runs halfway, must
meet them at their end. Then runs are added until their mean is precise.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hdline.prediction.engines import SAVES_PER_SOLVE, Engines
from hdline.prediction.tally import Tally
from hdline.results import Readings, RunState

BUDGET = 1e10
"""In the units of a sampler's `work_per_step`."""
MOST_STEPS = 256
"""The distinct save steps that one real start can serve."""
TOLERANCE = 0.1
"""The relative error beyond which a value is not vouched for."""
_FIRST_HANDOVER = 1024
_SCOUTS = 8
"""The runs along which the model's doubt is worked out."""
_WANTED_ERROR, _LARGEST_ERROR = 0.05, 0.15
"""Relative standard errors: the one to aim for, and the one above which a mean says too little."""
_EAGER_WAVES, _SHARE_FOR_RARE_RUNS = 16, 1 / 4
"""After this many waves, more go only to errors above `TOLERANCE` that this share of the budget can
make acceptable. Where rare runs carry the mean, no budget may be enough."""
_OVERHEAD_PER_RUN = 1e5
"""Roughly what it costs to set one run up, and again to continue it by the ODE."""


class Effort(NamedTuple):
    budget: float = BUDGET
    runs: int = 256
    adds_runs: bool = True
    """Whether to add waves of as many runs as the first, until the mean is precise."""
    cheap: float = 1 / 32
    """Runs that reach the end within this share of the budget are not worth handing over."""
    first_run: int = 0

    def wave(self, index: int) -> range:
        return range(self.first_run + index * self.runs, self.first_run + (index + 1) * self.runs)


class Estimate(NamedTuple):
    """At each of the save steps. Where a run blew up, the mean is infinite."""

    mean: Readings
    error: Readings
    """The standard error of the mean."""
    is_vouched: np.ndarray
    real_steps: int


def real_start(engines: Engines, steps: np.ndarray, effort: Effort) -> Estimate | None:
    """For distinct `steps` that rise from zero. It is None if the budget allows no run at all."""
    assert steps[0] == 0
    block, last = engines.sampler.block_length, int(steps[-1])
    affordable = effort.budget / (effort.runs * engines.work_per_step)
    whole = block * (last // block + 1)
    if affordable < min(whole, 2 * block):
        return None
    first_handover = min(_FIRST_HANDOVER, 2 ** math.floor(math.log2(affordable)))
    wave = _Wave(engines, steps, effort.wave(0), first_handover)
    handover, is_vouched = first_handover, np.ones(len(steps), bool)
    with np.errstate(all="ignore"):
        while whole > min(max(2 * handover, effort.cheap * affordable), affordable):
            is_last = 2 * handover > affordable
            is_vouched = _test_handover(wave, handover, is_last)
            if is_last or is_vouched.all() or wave.has_ended:
                break
            handover *= 2
        else:
            handover, is_vouched = whole, np.ones(len(steps), bool)

        tally = Tally(wave.readings(handover))
        if effort.adds_runs:
            _add_runs(tally, wave, handover, is_vouched, effort)
        is_vouched &= ~(tally.relative_error() > _LARGEST_ERROR)
        is_vouched &= ~np.isnan(np.asarray(tally.mean.risk))
        return Estimate(tally.mean, tally.error, is_vouched, min(handover, last))


class _Wave:
    """Some runs, and what has been read from them at the save steps so far."""

    def __init__(
        self, engines: Engines, steps: np.ndarray, runs: range, first_handover: int
    ) -> None:
        self.engines, self.steps, self.first_handover = engines, steps, first_handover
        self._ensemble, self._parts = engines.ensemble(runs), list[Readings]()
        self.has_ended = False
        """Whether a run has blown up or lost its meaning, after which there is no finite mean."""

    def advance(self, stop: int, probes: np.ndarray | None = None) -> Readings | None:
        """Go on to `stop`, an octave at a time. Gives the readings at `probes` in the last one."""
        at_probes = None
        while (now := self._ensemble.step) < stop:
            end = min(
                max(2 * now, self.first_handover // 2, self.engines.sampler.block_length), stop
            )
            own = self.steps[(now <= self.steps) & (self.steps < end)]
            # A table's clock is added up from γ at the saves, so there are some in every octave.
            marks = 2.0 ** np.arange(end.bit_length()) - 1
            extra = probes if probes is not None and end == stop else marks[marks >= now]
            extra = extra[extra <= min(end - 1, self.steps[-1])]
            saves = np.union1d(own, extra)
            readings = self._ensemble.advance(end, saves, is_final=end > self.steps[-1])
            self._parts.append(_columns(readings, np.searchsorted(saves, own)))
            self.has_ended |= not np.all(np.isfinite(readings.risk))
            at_probes = _columns(readings, np.searchsorted(saves, extra))
        return at_probes

    def states(self) -> RunState:
        return self._ensemble.states()

    def readings(self, handover: int) -> Readings:
        """At the save steps: real before the hand-over, and then by the ODE."""
        self.advance(handover)
        parts, later = list(self._parts), self.steps[self.steps >= handover]
        if len(later):
            parts.append(self.engines.continued(self.states(), handover, later))
        return jax.tree.map(lambda *values: np.concatenate(values, axis=1), *parts)


def _add_runs(
    tally: Tally, first: _Wave, handover: int, is_vouched: np.ndarray, effort: Effort
) -> None:
    """Each wave goes only as far as the last save step that needs it."""
    engines, steps, block = first.engines, first.steps, first.engines.sampler.block_length
    stops = np.minimum(handover, block * (steps // block + 1))
    calls = 1 + (steps >= handover)
    costs = effort.runs * (stops * engines.work_per_step + calls * _OVERHEAD_PER_RUN)
    spent = costs[-1]
    for index in itertools.count(1):
        error = tally.relative_error()
        if index < _EAGER_WAVES:
            is_needed = (error > _WANTED_ERROR) & (spent + costs <= effort.budget)
        else:
            waves = np.maximum(tally.waves * ((error / _LARGEST_ERROR) ** 2 - 1), 1)
            is_within_reach = spent + waves * costs <= _SHARE_FOR_RARE_RUNS * effort.budget
            is_needed = (error > TOLERANCE) & is_within_reach
        if not (is_needed & is_vouched).any():
            return
        last = np.flatnonzero(is_needed & is_vouched)[-1]
        wave = _Wave(engines, steps[: last + 1], effort.wave(index), first.first_handover)
        tally.add(wave.readings(int(stops[last])))
        spent += costs[last]


def _test_handover(wave: _Wave, handover: int, is_last: bool) -> np.ndarray:
    """For which save steps the ODE can be trusted, if it takes over at this step.

    The test measures the ODE's error over the last half of the runs. A later step is vouched for
    if the model has no doubt there, or if that error cannot have grown large by then.
    """
    engines, steps, half = wave.engines, wave.steps, handover // 2
    probes = np.unique(np.linspace(half, handover - 1, SAVES_PER_SOLVE).round())
    wave.advance(half)
    halfway = wave.states()
    real = wave.advance(handover, probes)
    assert real is not None
    error = _largest_gap(real, engines.continued(halfway, half, probes))
    # Running on may yet bring the error down. At the end of the budget, less will have to do.
    if not error <= (TOLERANCE if is_last else TOLERANCE / 2):
        return steps < handover

    ahead = np.geomspace(handover, max(steps[-1], handover), SAVES_PER_SOLVE).round()
    tested = np.median(engines.outlook(halfway, half, probes, _SCOUTS).doubt)
    doubt, steepness = engines.outlook(wave.states(), handover, ahead, _SCOUTS)
    # While the risk falls, an error in its pace adds up. The test's gap is then on average half of
    # that at its end, which is half of the gap that a run of twice the length would come to.
    grown = error * doubt / tested * (1 + 3 * np.minimum(steepness, 1))
    is_good = np.logical_and.accumulate((doubt <= 1) | (grown <= TOLERANCE))
    return (steps < handover) | is_good[np.searchsorted(ahead[1:-1], steps)]


def _largest_gap(real: Readings, model: Readings) -> float:
    """The mean relative gap between the runs and their continuations, plus its standard error."""
    gaps = []
    for name in ("excess_risk", "test_risk", "step_size"):
        if (values := getattr(real, name)) is not None:
            size = np.maximum(values.mean(axis=0), np.finfo(float).tiny)
            by_run = np.mean((getattr(model, name) - values) / size, axis=1)
            gaps.append(abs(by_run.mean()) + by_run.std() / math.sqrt(len(by_run)))
    return float(np.max(gaps))


def _columns(readings: Readings, index: Any) -> Readings:
    return jax.tree.map(lambda values: values[:, index], readings)
