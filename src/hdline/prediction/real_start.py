"""The mean of real runs, each continued by the ODE from the step at which that can be trusted.

Most of the model's error is made early, while a few gradients decide an accumulator. So the runs
double in length until the hand-over passes a test: the ODE, started from the runs halfway, must
meet them at their end. Then runs are added until their mean is precise.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hdline.ode.doubt import deepest_fall
from hdline.prediction.engines import SAVES_PER_SOLVE, Engines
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
_WANTED_ERROR, _LARGEST_ERROR = 0.05, 0.25
"""Relative standard errors: the one to aim for, and the one above which a mean says too little."""


class Effort(NamedTuple):
    budget: float = BUDGET
    runs: int = 256
    most_waves: int = 16
    """Runs are added in waves of as many as the first."""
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

        totals = _Totals(wave.readings(handover))
        spent = handover
        for index in range(1, effort.most_waves):
            needed = np.flatnonzero(is_vouched & (totals.relative_error() > _WANTED_ERROR))
            count = needed[-1] + 1 if len(needed) else 0
            stop = min(handover, block * (int(steps[count - 1]) // block + 1))
            if not count or (spent := spent + stop) > affordable:
                break
            wave = _Wave(engines, steps[:count], effort.wave(index), first_handover)
            totals.add(wave.readings(stop))
        is_vouched &= ~(totals.relative_error() > _LARGEST_ERROR) & ~np.isnan(
            np.asarray(totals.mean.risk)
        )
        return Estimate(totals.mean, totals.error, is_vouched, min(handover, last))


class _Wave:
    """Some runs, and what has been read from them at the save steps so far."""

    def __init__(
        self, engines: Engines, steps: np.ndarray, runs: range, first_handover: int
    ) -> None:
        self.engines, self.steps, self._first_stage = engines, steps, first_handover // 2
        self._ensemble, self._parts = engines.ensemble(runs), list[Readings]()
        self.has_ended = False
        """Whether a run has blown up or lost its meaning, after which there is no finite mean."""

    def advance(self, stop: int, probes: np.ndarray | None = None) -> Readings | None:
        """Go on to `stop`, an octave at a time. Gives the readings at `probes` in the last one."""
        at_probes = None
        while (now := self._ensemble.step) < stop:
            end = min(max(2 * now, self._first_stage, self.engines.sampler.block_length), stop)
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


class _Totals:
    """Running means and standard errors. Later waves may cover only the first save steps."""

    def __init__(self, readings: Readings) -> None:
        self._waves = [readings]
        self.mean, self.error = self._summary()

    def add(self, readings: Readings) -> None:
        self._waves.append(readings)
        self.mean, self.error = self._summary()

    def relative_error(self) -> np.ndarray:
        """That of the excess risk. It is zero below the depth at which accuracy is claimed."""
        excess = self.mean.excess_risk
        return np.where(excess > deepest_fall() * excess[0], self.error.excess_risk / excess, 0)

    def _summary(self) -> tuple[Readings, Readings]:
        def column(i: int, *waves: np.ndarray) -> tuple[Any, Any]:
            values = np.concatenate([wave[:, i] for wave in waves if i < wave.shape[1]])
            return values.mean(axis=0), values.std(axis=0) / math.sqrt(len(values) - 1)

        def both(*waves: np.ndarray) -> np.ndarray:
            return np.array([column(i, *waves) for i in range(waves[0].shape[1])])

        summary = jax.tree.map(both, *self._waves)
        return _columns(summary, 0), _columns(summary, 1)


def _columns(readings: Readings, index: Any) -> Readings:
    return jax.tree.map(lambda values: values[:, index], readings)
