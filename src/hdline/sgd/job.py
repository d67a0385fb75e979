"""What real SGD needs of a problem, gathered on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from hdline.checks import as_argument, check_count
from hdline.kernels import on_cpu
from hdline.numerics import is_double
from hdline.problems import DataProblem
from hdline.problems.model import Model
from hdline.problems.modes import Statistics, evaluate
from hdline.problems.source import AnyProblem, Source
from hdline.rules import AbstractRule, Constant
from hdline.sgd import gaussian
from hdline.sgd.coordinates import coordinates_of
from hdline.sgd.rows import Rows, RowTrainer, rows_of
from hdline.sgd.trainer import AbstractTrainer

_DRAWS_IN_CACHE, _DRAWS_ON_ACCELERATOR = 2**14, 2**20
_MAX_BATCH_ENTRIES = 2 * 10**8
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 256


class Job(NamedTuple):
    source: Source
    samples: Rows | Array
    """A table's rows, or the number of hidden directions in each large eigenspace."""
    profiles: dict[str, Array]
    batch_size: int

    @classmethod
    def of(
        cls, problem: AnyProblem, rule: AbstractRule, batch_size: int, statistics: Statistics | None
    ) -> "Job":
        if problem.d is None:
            raise ValueError(
                "A continuous spectrum cannot be simulated: give the problem a finite d."
            )
        if isinstance(problem, DataProblem):
            check_count("batch_size × features", batch_size * problem.d, _MAX_BATCH_ENTRIES)
            modes = problem.keep(("modes", is_double()), lambda: problem.basis.modes().on_device())
            # Only a constant rate is judged by the threshold, which takes passes over the rows.
            threshold = problem.threshold(batch_size) if isinstance(rule, Constant) else np.inf
            samples, data = rows_of(problem), {"threshold": as_argument(threshold)}
        else:
            (modes, samples), data = coordinates_of(problem), {}
        source = Source.of(problem, modes, batch_size, is_limit=False, **data)
        return cls(source, samples, evaluate(statistics, modes.eigenvalues), batch_size)

    @property
    def draws_per_step(self) -> int:
        if isinstance(self.samples, Rows):
            return self.batch_size
        shapes = gaussian.sample_shapes(self.source.modes.error.size, self.batch_size)
        return sum(rows * columns for rows, columns in shapes)

    @property
    def block_length(self) -> int:
        """The steps whose samples are drawn together, as a power of two."""
        draws = _DRAWS_IN_CACHE if on_cpu() else _DRAWS_ON_ACCELERATOR
        fitting = 1 << (draws // self.draws_per_step).bit_length()
        return min(max(fitting, _SHORTEST_BLOCK), _LONGEST_BLOCK)

    @property
    def numbers_per_run(self) -> int:
        """Roughly how many numbers a run works on within a block."""
        if isinstance(self.samples, Rows):
            columns, d = self.samples.residuals.shape[1], self.samples.features.shape[1]
            return self.block_length * self.batch_size + 8 * d * (columns + self.batch_size)
        return self.block_length * self.draws_per_step

    def trainer(self, rule: AbstractRule) -> AbstractTrainer:
        shared = Model(self.source), rule, self.profiles, self.batch_size, self.block_length
        if isinstance(self.samples, Rows):
            return RowTrainer(*shared, self.samples).prepared()
        return gaussian.GaussianTrainer(*shared, self.samples)
