"""Probe a user's loss for the symmetries and kinks that its quadrature should respect."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.support.numerics import is_traced

Loss = Callable[[Any, Any, Any], Any]
Plane = tuple[float, float, float]
"""The points where x − x* = p[0] + p[1]·x* + p[2]·ε."""

_MAX_KINKS = 12


class Structure(NamedTuple):
    noise: Literal["ignored", "on the label", "general"]
    shift_invariant: bool
    even: bool
    kinks: tuple[Plane, ...]


def probe(f: Loss) -> Structure:
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), np.errstate(all="ignore"):
        return _probe(f)


def _probe(f: Loss) -> Structure:
    rng = np.random.default_rng(0)
    x, y, noise, shift = rng.standard_normal((4, 512)) * np.geomspace(1e-4, 1e4, 512)
    values = jax.vmap(f)(x, y, noise)
    if is_traced(values):
        raise ValueError("CustomLoss's f cannot depend on a traced value; subclass AbstractLoss.")
    if values.shape != x.shape:
        raise ValueError(f"f must give one number, but it gave shape {values.shape[1:]}.")
    values = np.asarray(values)
    if not np.all(np.isfinite(values[:256])):
        i = np.argmin(np.isfinite(values))
        raise ValueError(f"f must be finite, but f({x[i]:g}, {y[i]:g}, {noise[i]:g}) is not.")

    def same(*arguments: np.ndarray) -> bool:
        others = np.asarray(jax.vmap(f)(*arguments))
        return not np.any(
            np.abs(others - values) > 1e-9 * np.abs(values) + 1e-14 * abs(values[255])
        )

    if same(x, y, 0 * noise):
        kind = "ignored"
    elif same(x, y + noise, 0 * noise) or same(x, y - noise, 0 * noise):
        kind = "on the label"
    else:
        kind = "general"
    invariant = same(x + shift, y + shift, noise)
    return Structure(kind, invariant, same(-x, y, noise), _kinks(f, kind == "general"))


def _kinks(f: Loss, with_noise: bool) -> tuple[Plane, ...]:
    """Planes through the kinks in x, on each side of x* = 0. A needless one does no harm."""
    slopes = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(f)), (0, None, None)))
    planes, nudge = set(), 2.0**-7
    for y in (0.625, -0.625):
        here, beside = _kinks_in_x(slopes, y, 0.0), _kinks_in_x(slopes, y + nudge, 0.0)
        noisy = _kinks_in_x(slopes, y, nudge) if with_noise else here
        if len(here) == len(beside) == len(noisy):
            tilt = (beside - here) / nudge
            found = np.stack([here - tilt * y, tilt - 1, (noisy - here) / nudge], axis=1)
            planes |= {tuple(float(f"{v:.9g}") + 0.0 for v in row) for row in found.round(11)}
    return tuple(sorted(planes))[:_MAX_KINKS]


def _kinks_in_x(slopes: Callable[..., tuple[Array, Array]], y: float, noise: float) -> np.ndarray:
    """Where f′ or f″ jumps, by bisecting every cell of a wide grid towards its rougher half."""
    offsets = np.geomspace(1e-6, 1e6, 700) * np.array([[-1.0], [1.0]]) * 1.0123
    grid = np.sort(np.concatenate([offsets, y + offsets], axis=None))
    low, high = np.tile(grid[:-1], (2, 1)), np.tile(grid[1:], (2, 1))

    def sample(x: np.ndarray) -> np.ndarray:
        """f′ on the first row of x, and f″ on the second."""
        both = np.asarray(slopes(jnp.asarray(x.ravel()), y, noise)).reshape(2, *x.shape)
        return np.stack([both[0, 0], both[1, 1]])

    scale = np.nanmedian(np.abs(sample(low)), axis=1, keepdims=True) + 1e-6
    for _ in range(44):
        middle, fractions = (low + high) / 2, np.linspace(0, 1, 5)[:, None]
        points = sample(low[:, None] + fractions * (high - low)[:, None])
        bends = np.abs(np.diff(points, 2, axis=1))
        in_first = bends[:, 0] > bends[:, 2]
        low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
    margin = 1e-12 * (np.abs(low) + 1e-3)
    before, after = sample(low - margin), sample(high + margin)
    found = np.sort(low[np.abs(after - before) > 1e-5 * (np.abs(after) + np.abs(before) + scale)])
    return found[np.diff(found, prepend=-np.inf) > 1e-9 * (1 + np.abs(found))]
