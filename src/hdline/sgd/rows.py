"""A table's rows, drawn with replacement. The position is X − X₀, with a row for each target."""

import dataclasses
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hdline.dynamics.linear import anchor_of
from hdline.optimisers import AbstractOptimiser
from hdline.problems import DataProblem
from hdline.problems.data.basis import Quadratic
from hdline.problems.observables import Batch, Kind
from hdline.rules import AbstractRule
from hdline.rules.base import read_by
from hdline.sgd.sampler import AbstractSampler
from hdline.support.checks import as_floats
from hdline.support.numerics import Scalar, dot, is_double


class Rows(NamedTuple):
    features: Any
    residuals: Float[Array, "n columns"]
    """At X₀."""
    norms: Float[Array, " n"]
    """‖f‖²."""
    vectors: Float[Array, "d rank"]
    held_out: Quadratic | None
    start: Float[Array, "columns d"]


def rows_of(problem: DataProblem) -> Rows:
    def on_device() -> Rows:
        features, held_out = problem.train.features, problem.test_risk()
        residuals = np.vstack([part for _, part in problem.train.chunks(problem.start)])
        # Narrow types stay narrow, and on a CPU a mapped file is not copied.
        if not features.dtype.isnative or features.itemsize > (8 if is_double() else 4):
            features = features.astype(jnp.result_type(float))
        with jax.ensure_compile_time_eval():
            features = jax.device_put(features, may_alias=True)
        norms = np.hstack([np.einsum("ji,ji->j", rows, rows) for rows in problem.train.rows()])
        rest = residuals, norms, problem.basis.vectors, held_out, problem.start.T
        return Rows(features, *jax.tree.map(as_floats, rest))

    return problem.keep(("rows", is_double()), on_device)


@final
class RowSampler(AbstractSampler):
    rows: Rows
    top_heavy: Float[Array, " n"] | None = None
    """⟨f, Kf⟩ for each row, which only a rule such as line search needs."""

    def prepared(self, rule: AbstractRule) -> Self:
        source, top_heavy = self.source.rescaled(), None
        if ("power", 1) in read_by(rule, source).sums:
            squares = dot(self.rows.features.astype(float), self.rows.vectors) ** 2
            top_heavy = dot(squares, source.modes.eigenvalues[1 :: len(self.rows.start)])
        return dataclasses.replace(self, source=source, top_heavy=top_heavy)

    @property
    def draws_per_step(self) -> int:
        return self.batch_size

    @property
    def numbers_per_run(self) -> int:
        columns, d = self.rows.start.shape
        return self.block_length * self.batch_size + 8 * d * (columns + self.batch_size)

    def work_per_step(self, optimiser: AbstractOptimiser) -> float:
        """A rule that reads the risk needs a product with K, and some need one with every row."""
        kinds = {kind for kind, _ in read_by(optimiser.rule, self.source).sums}
        products = self.batch_size + 2 * len(anchor_of(optimiser))
        products += self.rows.vectors.shape[1] * bool(kinds & {"ee", "es"}) / 4
        products += len(self.rows.norms) * ("power" in kinds) / 4
        return 6 * self.batch_size + products * self.rows.start.size / 8

    def draw_block(self, key: PRNGKeyArray) -> Int[Array, "steps batch"]:
        shape = self.block_length, self.batch_size
        return jax.random.randint(key, shape, 0, len(self.rows.features), jnp.uint32)

    def origin(self) -> Array:
        return self.rows.start

    def start(self) -> Array:
        # Not `zeros`: on a CPU, XLA's product with a constant matrix has been seen to give garbage.
        return 0 * self.rows.start

    def error(self, position: Array) -> Array:
        along = jnp.append(0, self._along_eigenvectors(position))
        return self.source.modes.error + along / jnp.sqrt(self.source.square_unit)

    def examples(self, samples: Array) -> Array:
        """Products are taken in single precision if the features are no more precise than that."""
        rows = _take(self.rows.features, samples)
        is_single = jnp.issubdtype(rows.dtype, jnp.floating) and rows.itemsize <= 4
        return rows.astype(jnp.float32 if is_single else float)

    def slopes(self, outputs: Array, sample: Array) -> Float[Array, "columns batch"]:
        return outputs + _take(self.rows.residuals, sample).T

    def gradient(self, position: Array, sample: Array) -> tuple[Array, Batch]:
        examples = self.examples(sample)
        slopes = self.slopes(dot(position.astype(examples.dtype), examples.T).astype(float), sample)
        if self.batch_size == 1:
            norm_sq = jnp.sum(slopes**2) * _take(self.rows.norms, sample)[0]
            gradient = slopes * examples.astype(float)
        else:
            gradient = dot(slopes.astype(examples.dtype), examples).astype(float)
            norm_sq = dot(gradient.ravel(), gradient.ravel())
        return gradient, self.batch_of(norm_sq, lambda: jnp.sum(slopes**2) / (2 * self.batch_size))

    def test_risk(self, position: Array) -> Scalar | None:
        held_out = self.rows.held_out
        return held_out and held_out.at(self._along_eigenvectors(position))

    def sums(self, position: Array, moved: Array, kind: Kind, power: int) -> Scalar:
        if kind != "power":
            return super().sums(position, moved, kind, power)
        source, norms = self.source, self.top_heavy if power else self.rows.norms
        assert norms is not None
        residuals = dot(self.rows.features.astype(float), position.T) + self.rows.residuals
        one_row = jnp.mean(norms * jnp.sum(residuals**2, axis=1))
        one_row /= source.risk_unit * source.eigenvalue_unit
        others = (source.batch_size - 1) * self.sums(position, moved, "ee", power + 2)
        return (one_row + others) / source.dimension

    def _along_eigenvectors(self, position: Array) -> Float[Array, "rank columns"]:
        return dot(position, self.rows.vectors).T


def _take(table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="promise_in_bounds")
