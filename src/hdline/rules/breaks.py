"""Find the jumps, kinks and pulses of a schedule that does not declare them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.support.internals import Equation, eval_jaxpr, is_search
from hdline.support.numerics import Scalar, ratio

_CELLS = 32_771
"""A pulse of 1e-4 of the horizon spans three cells. A prime, so as not to alias with a period."""
_MAX_BREAKS = 256
_DECISIONS = ("lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round")


def find_breaks(schedule: Callable[[Scalar], Any], horizon: Scalar) -> Float[Array, " breaks"]:
    """The times of the roughest spots, each exact if it is a jump.

    Spare entries are infinite. If there are too many large jumps to list, all are NaN.
    """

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

    # Enough to end on neighbouring floats, even for a jump very early in the first cell.
    halvings = jnp.finfo(jnp.result_type(float)).nmant + 32
    low, high = jax.lax.fori_loop(0, halvings, halve, (width * cells, width * (cells + 1)))
    times = jnp.where(heights > 0, _with_gradients(schedule, low, high), jnp.inf)
    large = jnp.sum(is_peak & (roughness > 0.01 * jnp.nanmax(on_grid)))
    return jnp.where(large > _MAX_BREAKS, jnp.nan, times)


def _with_gradients(schedule: Callable[[Scalar], Any], low: Array, high: Array) -> Array:
    """The times `high`, made to move with whatever the schedule compares t against.

    A search has no derivative. But a jump is where some comparison inside the schedule flips, so
    the implicit function theorem on that comparison gives one.
    """
    with jax.disable_jit():  # Inlines every nested function.
        traced = jax.make_jaxpr(lambda t: schedule(t))(low[0])
    tests = list(filter(_is_comparison, traced.jaxpr.eqns))
    if not tests:
        return high
    exposed = traced.jaxpr.replace(
        outvars=[v for test in tests for v in test.invars + test.outvars]
    )

    def margins_and_outcomes(t: Scalar) -> tuple[Array, Array]:
        values, pairs = iter(eval_jaxpr(exposed, traced.consts, t)), []
        for test in tests:
            sides = [next(values) for _ in test.invars]
            pairs.append(jnp.broadcast_arrays(sides[0] - sum(sides[1:]), next(values)))
        margins, outcomes = (
            jnp.hstack([x.ravel() for x in part]) for part in zip(*pairs, strict=True)
        )
        return margins, outcomes

    def moving(low: Scalar, high: Scalar) -> Scalar:
        margins, slopes, after = jax.jvp(
            margins_and_outcomes, (high,), (jnp.ones(()),), has_aux=True
        )
        slopes = jax.lax.stop_gradient(slopes)
        flips = (after != margins_and_outcomes(low)[1]) & (slopes != 0) & jnp.isfinite(margins)
        i = jnp.argmin(jnp.where(flips, jnp.abs(margins), jnp.inf))
        margin, slope = jnp.where(flips[i], margins[i], 0), jnp.where(flips[i], slopes[i], 1)
        return high - (margin - jax.lax.stop_gradient(margin)) / slope

    return jax.vmap(moving)(low, high)


def _is_comparison(equation: Equation) -> bool:
    if not (is_search(equation) or equation.primitive.name in _DECISIONS):
        return False
    return bool(jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating))
