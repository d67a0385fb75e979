"""Random numbers, which are most of what real SGD costs."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, PRNGKeyArray

from hdline.support.internals import random_words


def as_threefry(key: object) -> PRNGKeyArray:
    """A Threefry key, whose draws do not change under `vmap` or sharding."""
    is_key = isinstance(key, jax.Array) and (
        (jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ())
        or (key.dtype == jnp.uint32 and key.shape == (2,))
    )
    if not is_key:
        raise ValueError(f"key must be one key, such as jax.random.key(0), but it is {key!r:.60}.")
    assert isinstance(key, jax.Array)
    return _rekeyed(key)


@jax.jit
def _rekeyed(key: PRNGKeyArray) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def normals(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float32[Array, "..."]:
    return math.sqrt(2) * jax.lax.erf_inv(_signed_uniforms(key, shape))


def chi_squares(key: PRNGKeyArray, degrees: Float[Array, " n"], count: int) -> Float[Array, "_ n"]:
    """Exact χ² draws for at least two degrees of freedom, by Marsaglia and Tsang's rejection.

    `jax.random.chisquare` runs the same test in a loop of its own for every draw, which would
    take most of the time of a reduced step. Here the whole block retries together.
    """
    shape, mode = (count, degrees.size), degrees / 2 - 1 / 3

    def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, draws = carry
        first, second = _signed_uniforms(jax.random.fold_in(key, attempt), (2, *shape))
        normal = math.sqrt(2) * jax.lax.erf_inv(first).astype(float)
        x = normal * jax.lax.rsqrt(9 * mode)
        # The log of the acceptance probability. Its first three orders in x cancel.
        exact = 3 * (jnp.log1p(x) - x + x**2 / 2 - x**3 / 3)
        series = -3 * x**4 * (1 / 4 - x * (1 / 5 - x * (1 / 6 - x / 7)))
        log_chance = mode * jnp.where(jnp.abs(x) < 0.02, series, exact)
        accepted = jnp.log((second + 1) / 2).astype(float) < log_chance
        return attempt + 1, jnp.where((draws == 0) & accepted, 2 * mode * (1 + x) ** 3, draws)

    start = jnp.zeros((), jnp.uint32), jnp.zeros(shape)
    return jax.lax.while_loop(lambda carry: jnp.any(carry[1] == 0), retry, start)[1]


def _signed_uniforms(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float32[Array, "..."]:
    """Uniform draws, symmetric on the open interval (−1, 1)."""
    words = jax.lax.bitcast_convert_type(random_words(key, shape), jnp.int32)
    return (((words >> 8).astype(jnp.float32) + 0.5) * 2.0**-23).reshape(shape)
