"""A group's cells, ready for an engine, and what comes back for them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from hdline.dynamics.inputs import check_inputs
from hdline.optimisers import AnyRule
from hdline.problems import AnyProblem
from hdline.results import CURVES, Curve
from hdline.support.checks import as_argument, check, parameters
from hdline.support.failures import is_transient
from hdline.sweeps.grid import Grid, rows_at, with_fields
from hdline.sweeps.units import Units

_MOST_AT_ONCE = 4096


class Outcome(NamedTuple):
    """Each array has a row for each of the cells."""

    cells: np.ndarray
    values: dict[str, np.ndarray]
    error: str = ""

    @classmethod
    def of(cls, cells: np.ndarray, curve: Curve, **more: Any) -> Outcome:
        names = ("t", "steps", "real_steps", "standard_error", *CURVES)
        values = {n: np.asarray(v) for n in names if (v := getattr(curve, n)) is not None}
        (code,) = jax.tree.leaves(curve.status)
        return cls(cells, {**values, "status": np.asarray(code, np.int8), **more})

    @classmethod
    def of_error(cls, cells: np.ndarray, error: Exception) -> Outcome:
        """An error that says nothing about the cells, such as Ctrl-C, is raised again."""
        if is_transient(error):
            raise error
        return cls(cells, {}, str(error) or type(error).__name__)

    def take(self, index: Any) -> Outcome:
        return Outcome(self.cells[index], {name: x[index] for name, x in self.values.items()})


class Batch(NamedTuple):
    """Cells of one group. Every array of `rules` has a row for each."""

    cells: np.ndarray
    problem: AnyProblem
    rules: AnyRule
    times: np.ndarray
    batch_size: int
    seed: int | None

    def take(self, index: Any) -> Batch:
        return self._replace(cells=self.cells[index], rules=rows_at(self.rules, index))

    def padded_rules(self, size: int) -> AnyRule:
        """A stack of this many, with the last repeated, so that short batches share a program."""
        return rows_at(self.rules, np.minimum(np.arange(size), len(self.cells) - 1))

    def in_parts(self, size: int) -> Iterator[Batch]:
        return (self.take(slice(i, i + size)) for i in range(0, len(self.cells), size))


def batches(
    grid: Grid, cells: np.ndarray, times: np.ndarray, units: Units
) -> Iterator[Batch | Outcome]:
    """The cells, given in order, by group. Those that cannot be built come back at once."""
    edges = np.flatnonzero(np.diff(cells // grid.group_size)) + 1
    for group in np.split(cells, edges) if len(cells) else ():
        for part in np.split(group, range(_MOST_AT_ONCE, len(group), _MOST_AT_ONCE)):
            try:
                built = list(_build(grid, part, times, units))
            except Exception as error:
                built = [Outcome.of_error(part, error)]
            yield from built


def _build(
    grid: Grid, cells: np.ndarray, times: np.ndarray, units: Units
) -> Iterator[Batch | Outcome]:
    problem, rule, batch_size, seed = grid.build(cells[0] // grid.group_size)
    check_inputs(problem, rule, times, batch_size)
    times = units.times_for(times, problem, batch_size)

    swept, good, fields = grid.setting_values(rule, cells), np.ones(len(cells), bool), {}
    for name, value, metadata in parameters(rule):
        if name in swept:
            column = swept[name].reshape(-1, *[1] * np.ndim(value))
            fields[name] = as_argument(np.broadcast_to(column, (len(cells), *np.shape(value))))
            if (bad := good & ~metadata["domain"].contains(swept[name])).any():
                try:
                    check(name, swept[name][bad][0], metadata["domain"])
                except ValueError as error:
                    yield Outcome.of_error(cells[bad], error)
            good &= ~bad
    if good.any():
        rules = jax.tree.map(
            lambda x: np.broadcast_to(x, (len(cells), *x.shape)) if eqx.is_array(x) else x, rule
        )
        batch = Batch(
            cells, problem, with_fields(rules, fields), as_argument(times), batch_size, seed
        )
        batch = batch if good.all() else batch.take(good)
        yield batch._replace(rules=units.in_gamma(problem, batch.rules, batch_size))
