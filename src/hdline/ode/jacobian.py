"""Linear solves, in time proportional to the number of modes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.numerics import Scalar, combine, dot


class Jacobian(NamedTuple):
    """A block lower-triangular matrix of diagonal blocks, plus leftᵀ·right.

    `blocks[i][j]`, for j ≤ i, is the diagonal of block (i, j). Entries of the state beyond the
    last block appear only in the low-rank term.
    """

    blocks: list[list[Float[Array, " modes"]]]
    left: Float[Array, "rank state"]
    right: Float[Array, "rank state"]

    def resolvent(self, h: Scalar) -> Callable[[Array], Array]:
        """The map v ↦ (I − hJ)⁻¹v, by Woodbury's identity."""
        pivots = [1 / (1 - h * row[-1]) for row in self.blocks]
        n = pivots[0].size

        def substitute(v: Array) -> Array:
            solved: list[Array] = []
            for i, row in enumerate(self.blocks):
                known = sum(h * block * x for block, x in zip(row, solved, strict=False))
                solved.append(pivots[i] * (v[i * n : (i + 1) * n] + known))
            return jnp.concatenate([*solved, v[len(solved) * n :]])

        left = jax.vmap(substitute)(h * self.left)
        coupling = _inverse(jnp.eye(len(left)) - dot(left, self.right.T))

        def solve(v: Array) -> Array:
            x = substitute(v)
            return x + combine(combine(dot(self.right, x), coupling), left)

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
