"""Find the jumps, kinks and pulses of a schedule that does not declare them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.numerics import Scalar, ratio

_CELLS = 2**15
"""A pulse of 1e-4 of the horizon spans three cells."""
_MAX_BREAKS = 256


def find_breaks(schedule: Callable[[Scalar], Any], horizon: Scalar) -> Float[Array, " breaks"]:
    """The times of the roughest spots, each exact if it is a jump. Spare entries are infinite."""

    def values(times: Array) -> Array:
        return jax.lax.stop_gradient(jnp.asarray(jax.vmap(schedule)(times), float))

    width = jax.lax.stop_gradient(horizon) / _CELLS
    on_grid = values(width * jnp.arange(_CELLS + 1))
    rises = jnp.diff(on_grid)
    beside = jnp.pad(rises, 1, "reflect")
    trend = (beside[:-2] + beside[2:]) / 2
    roughness = jnp.abs(rises - trend)
    around = jnp.pad(roughness, 1)
    is_peak = (roughness > around[:-2]) & (roughness >= around[2:])
    relative = ratio(roughness, jnp.abs(on_grid[:-1]) + jnp.abs(on_grid[1:])).astype(jnp.float32)
    # Many schedules compute in single precision, whose rounding is no feature.
    heights, cells = jax.lax.top_k(jnp.where(is_peak & (relative > 2e-6), relative, 0), _MAX_BREAKS)
    slope = ratio(trend[cells], width)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + (high - low) / 2
        at_low, at_middle, at_high = values(jnp.concatenate([low, middle, high])).reshape(3, -1)
        in_first = jnp.abs(at_middle - at_low - slope * (middle - low)) > jnp.abs(
            at_high - at_middle - slope * (high - middle)
        )
        return jnp.where(in_first, low, middle), jnp.where(in_first, middle, high)

    halvings = jnp.finfo(jnp.result_type(float)).nmant + 8
    _, times = jax.lax.fori_loop(0, halvings, halve, (width * cells, width * (cells + 1)))
    return jnp.where(heights > 0, times, jnp.inf)
