"""The two engines of a real start, set up for one problem and optimiser."""

import threading
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from hdline.dynamics.inputs import compressed_source, shared_fields
from hdline.dynamics.linear import anchor_of
from hdline.ode.resume import Model, resume
from hdline.optimisers import AnyRule, as_optimiser
from hdline.prediction.cohort import Cohort, Member
from hdline.problems import AnyProblem, DataProblem
from hdline.problems.data.source import TableSource
from hdline.problems.modes import Statistics, cached, evaluate
from hdline.problems.sources import GaussianSource
from hdline.results import Readings, RunState
from hdline.sgd.binning import binned
from hdline.sgd.ensemble import Ensemble
from hdline.sgd.gaussian import GaussianSampler
from hdline.sgd.sampler import AbstractSampler
from hdline.sgd.simulate import row_sampler
from hdline.support.checks import as_argument
from hdline.support.kernels import on_cpu
from hdline.support.parallel import Devices, concurrently, threads_for

SAVES_PER_SOLVE = 32
_RUNS_PER_CALL_ON_CPU = 32


class Outlook(NamedTuple):
    """What the model expects between each two steps."""

    doubt: np.ndarray
    steepness: np.ndarray
    """The size of the slope of the excess risk against the step, on logarithmic axes."""


class Engines(NamedTuple):
    sampler: AbstractSampler
    profiles: dict[str, Array]
    model: Model
    first_runs: Member | None = None
    """Those of a cohort, if other settings share them."""

    @classmethod
    def of(
        cls,
        problem: AnyProblem,
        rule: AnyRule,
        batch_size: int,
        statistics: Statistics | None = None,
        compress: bool = True,
    ) -> Engines:
        optimiser = as_optimiser(rule)
        if isinstance(problem, DataProblem):
            sampler = row_sampler(problem, optimiser, batch_size)
            source = compressed_source(problem, rule, batch_size, statistics, compress)
            modes, places = sampler.source.modes, problem.nodes(compress and not statistics).places
            model = Model(
                source, rule, evaluate(statistics, source.modes.eigenvalues), modes, places
            )
            return cls(sampler, evaluate(statistics, modes.eigenvalues), model)
        (modes, hidden), members = cached(problem, binned, len(anchor_of(optimiser)), compress)
        source = GaussianSource(**shared_fields(problem, modes, batch_size))
        profiles: dict[str, Any] = {
            name: _bin_means(values, members, np.asarray(modes.eigenvalues))
            for name, values in evaluate(statistics, problem.eigenvalues).items()
        }
        sampler = GaussianSampler(source, batch_size, hidden, modes)
        return cls(sampler, profiles, Model(source, rule, profiles))

    @property
    def work_per_step(self) -> float:
        return self.sampler.work_per_step(as_optimiser(self.model.rule))

    def ensemble(self, runs: range) -> Ensemble | Member:
        if self.first_runs is not None and runs.start == 0:
            return self.first_runs
        return Ensemble(self.sampler, self.profiles, self.model.rule, runs)

    def cohort(self, rules: AnyRule, settings: int, runs: range) -> Cohort:
        """For a stack of rules with the structure of this one."""
        return Cohort(Ensemble(self.sampler, self.profiles, rules, runs, settings), settings)

    def continued(self, states: RunState, first: int, steps: np.ndarray) -> Readings:
        """Each run's readings at any number of later steps."""
        groups = np.split(steps, range(SAVES_PER_SOLVE, len(steps), SAVES_PER_SOLVE))
        parts = [
            self._resumed(states, first, group, len(states.clock), False)[0] for group in groups
        ]
        return jax.tree.map(lambda *values: np.concatenate(values, axis=1), *parts)

    def outlook(self, states: RunState, first: int, steps: np.ndarray, runs: int) -> Outlook:
        """The median over a few runs.

        On a table, the share s of the threshold adds s/(1 − s) to the doubt. That is the factor by
        which noise returns, and heavy rows make the model's value of it uncertain.
        """
        readings, doubts = self._resumed(states, first, steps, runs, True)
        if isinstance(source := self.model.source, TableSource):
            gain = float(np.asarray(as_optimiser(self.model.rule).amplification))
            share = readings.step_size[:, 1:] * gain / np.asarray(source.plain_threshold)
            doubts = doubts + 1 / (1 - np.minimum(share, 0.9)) - 1
        slopes = np.diff(np.log(readings.excess_risk)) / np.diff(np.log(steps))
        return Outlook(
            np.median(np.nan_to_num(doubts, nan=np.inf, posinf=np.inf), axis=0),
            np.median(np.abs(np.nan_to_num(slopes)), axis=0),
        )

    def _resumed(
        self, states: RunState, first: int, steps: np.ndarray, runs: int, with_doubt: bool
    ) -> tuple[Readings, np.ndarray]:
        padded = as_argument(np.pad(steps, (0, SAVES_PER_SOLVE - len(steps)), "edge"))
        width = _RUNS_PER_CALL_ON_CPU if on_cpu() else len(states.clock)

        def solve(start: int) -> tuple[int, Any]:
            chosen = np.arange(start, start + width)
            part = jax.tree.map(lambda values: values[np.minimum(chosen, runs - 1)], states)
            arguments = chosen < runs, as_argument(first), padded, np.asarray(with_doubt)
            return start, jax.device_get(resume(self.model, part, *arguments))

        starts = range(0, runs, width)
        threads = min(threads_for(Devices()), len(starts))
        parts = dict(concurrently(solve, starts, threads, threading.Event()))

        def joined(*values: np.ndarray) -> np.ndarray:
            whole = np.concatenate(values)[:runs]
            return whole.astype(np.result_type(whole, float))

        readings, doubts = jax.tree.map(joined, *map(parts.get, starts))
        return jax.tree.map(lambda x: x[:, : len(steps)], readings), doubts[:, : len(steps) - 1]


def _bin_means(values: np.ndarray, members: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """A profile's mean over the modes that were given each of these eigenvalues."""
    levels, bins = np.unique(members.astype(eigenvalues.dtype), return_inverse=True)
    totals = np.zeros(len(levels), values.dtype)
    np.add.at(totals, bins, values)
    return (totals / np.bincount(bins))[np.searchsorted(levels, eigenvalues)]
