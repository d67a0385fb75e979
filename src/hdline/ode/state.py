"""The state of the ODE, and linear solves with its Jacobian in time proportional to the modes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.numerics import Scalar, combine, dot

Rows = dict[str, Float[Array, " modes"]]
Summary = Float[Array, " rank"]
"""The sums over modes that anything reads, then the accumulators, then any running maximum."""


class State(NamedTuple):
    """The sums are carried beside the rows, so that a stage or a save need not add them up."""

    rows: Rows
    summary: Summary
    highest_step_size: Scalar | None = None


class Rates(NamedTuple):
    """The rates of the rows, and of the part of the summary that follows the sums."""

    rows: Rows
    rest: Array


def summarise(weights: dict[str, Float[Array, "sums modes"]], rows: Rows, rest: Array) -> Summary:
    """The sums of these rows, followed by the rest of a summary."""
    sums = functools.reduce(jnp.add, (dot(w, rows[name]) for name, w in weights.items()))
    return jnp.concatenate([sums, rest])


def with_true_sums(weights: dict[str, Array], y: State) -> State:
    count = len(next(iter(weights.values())))
    return y._replace(summary=summarise(weights, y.rows, y.summary[count:]))


class Jacobian(NamedTuple):
    """Triangular within each mode, plus a term of low rank through the summary.

    `within[i][j]` is the diagonal of ∂(row i's rate)/∂(row j), for rows j up to i in order.
    `through_summary` holds the rates' derivative in each entry of the summary.
    """

    within: dict[str, Rows]
    through_summary: Rates
    weights: dict[str, Float[Array, "sums modes"]]

    def resolvent(self, h: Scalar) -> Callable[[State], State]:
        """The map v ↦ (I − hJ)⁻¹v, by Woodbury's identity."""
        pivots = {name: 1 / (1 - h * blocks[name]) for name, blocks in self.within.items()}

        def substitute(v: Rows) -> Rows:
            solved: Rows = {}
            for name, blocks in self.within.items():
                known = sum(h * blocks[earlier] * x for earlier, x in solved.items())
                solved[name] = pivots[name] * (v[name] + known)
            return solved

        left = substitute({name: h * rates for name, rates in self.through_summary.rows.items()})
        # One matrix–vector product for each sum: so small a matrix product is slow.
        sums = sum(jnp.stack([dot(left[name], w) for w in ws]) for name, ws in self.weights.items())
        response = jnp.concatenate([jnp.asarray(sums), h * self.through_summary.rest.T])
        coupling = _inverse(jnp.eye(len(response)) - response).T

        def solve(v: State) -> State:
            x = with_true_sums(self.weights, v._replace(rows=substitute(v.rows)))
            summary = combine(x.summary, coupling)
            rows = {name: x.rows[name] + combine(summary, left[name]) for name in left}
            return v._replace(rows=rows, summary=summary)

        return solve


def _inverse(matrix: Float[Array, "rank rank"]) -> Float[Array, "rank rank"]:
    """Gauss–Jordan elimination, which for so few rows is faster than a call to LAPACK.

    It does not pivot, so the units of the rows cannot matter. The matrix is the identity for a
    short step, and a bad pivot in a long one only gets that step rejected.
    """
    size = len(matrix)
    table = jnp.concatenate([matrix, jnp.eye(size)], axis=1)

    def eliminate(i: int, table: Array) -> Array:
        row = table[i] / table[i, i]
        return jnp.where(jnp.arange(size)[:, None] == i, row, table - table[:, i, None] * row[None])

    return jax.lax.fori_loop(0, size, eliminate, table)[:, size:]
