"""Arithmetic whose values and derivatives stay finite at the edges of its domain."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from hdline.support.internals import Tracer

Scalar = Float[Array, ""]


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def without_gradients(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def epsilon() -> float:
    """The relative rounding error of JAX's current default float."""
    return 2.0**-52 if is_double() else 2.0**-23


def is_double() -> bool:
    return jax.enable_x64.value


@jax.custom_jvp
def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """The quotient where the denominator is positive, and zero elsewhere."""
    vanishes = jnp.less_equal(denominator, 0)
    return jnp.where(vanishes, 0, numerator / jnp.where(vanishes, 1, denominator))


@ratio.defjvp
def _ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule squares the denominator, which overflows long before the quotient does.
    quotient = ratio(*primals)
    vanishes = primals[1] <= 0
    change = (tangents[0] - quotient * tangents[1]) / jnp.where(vanishes, 1, primals[1])
    return quotient, jnp.where(vanishes, 0, change)


def root(x: ArrayLike) -> Array:
    """The square root, which is zero with zero slope where x ≤ 0."""
    vanishes = jnp.less_equal(x, 0)
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, x)))


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """A matrix product in full precision, which accelerators do not give by default."""
    is_small = jnp.ndim(b) == 1 and jnp.size(a) <= 16 * jnp.size(b)
    # On a CPU, XLA would add a few rows' products with a vector one by one.
    if is_small and jax.default_backend() == "cpu":
        # The barrier keeps XLA from computing the vector again for every row.
        terms = jnp.multiply(a, jax.lax.optimization_barrier(b))
        # Four chains of additions can overlap, where one must wait for itself.
        chains = jnp.split(terms, math.gcd(jnp.size(b), 4), axis=-1)
        return functools.reduce(jnp.add, chains).sum(axis=-1)
    return jnp.matmul(a, b, precision="highest")


def combine(weights: Array, rows: Array) -> Array:
    """Σ weights[i]·rows[i] for a few rows. Under `vmap` this fuses, where a `dot` transposes."""
    return functools.reduce(jnp.add, (weights[i] * rows[i] for i in range(len(rows))))


def inverse(matrix: Float[Array, "size size *batch"]) -> tuple[Array, Array]:
    """Inverses of small matrices, and their pivots, by Gauss–Jordan elimination.

    For so few rows this is faster than a call to LAPACK. It never exchanges rows, so their units
    cannot matter.
    """
    size = len(matrix)
    if size == 1:
        return 1 / matrix, matrix[0]
    positions = jnp.arange(size).reshape(size, *[1] * (matrix.ndim - 1))
    identity = jnp.broadcast_to(positions == positions.swapaxes(0, 1), matrix.shape)

    def eliminate(table: Array, i: Array) -> tuple[Array, Array]:
        row = table[i] / table[i, i]
        return jnp.where(positions == i, row[None], table - table[:, i, None] * row[None]), table[
            i, i
        ]

    table = jnp.concatenate([matrix, identity.astype(matrix.dtype)], axis=1)
    table, pivots = jax.lax.scan(eliminate, table, jnp.arange(size))
    return table[:, size:], pivots


class Total(NamedTuple):
    """A running sum. In single precision it also carries what rounding lost (Kahan)."""

    value: Any
    lost: Any

    @classmethod
    def of(cls, value: Any) -> Total:
        value = jax.tree.map(lambda x: jnp.asarray(x, float), value)
        return cls(value, None if is_double() else jax.tree.map(jnp.zeros_like, value))

    def add(self, change: Any) -> Total:
        if self.lost is None:
            return Total(jax.tree.map(jnp.add, self.value, change), None)
        change = jax.tree.map(jnp.add, change, self.lost)
        value = jax.tree.map(jnp.add, self.value, change)
        lost = jax.tree.map(lambda c, new, old: c - (new - old), change, value, self.value)
        return Total(value, lost)
