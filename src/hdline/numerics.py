"""Arithmetic whose values and derivatives stay finite at the edges of its domain."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

Scalar = Float[Array, ""]


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def epsilon() -> float:
    """The relative rounding error of JAX's current default float."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def is_double() -> bool:
    return jnp.result_type(float) == jnp.float64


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
    return jnp.matmul(a, b, precision="highest")
