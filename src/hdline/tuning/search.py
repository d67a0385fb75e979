"""Run Optimistix's BFGS from a batch of starts, inside a box.

The host hands the solver each value and gradient. So the ODE is compiled once, outside the
optimiser, and the search can show progress and hear Ctrl-C.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, Float

from hdline.tuning.space import Space

Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Scores and gradients at a batch of points, of which only the flagged ones are wanted."""

_SOLVER = optimistix.BFGS(rtol=0.0, atol=0.0)
STARTS = 2
_MAX_REJECTIONS = 12
_MAX_ROUNDS = 12


class Found(NamedTuple):
    point: Float[np.ndarray, " n"]
    converged: bool


def search(evaluate: Evaluate, space: Space, starts: np.ndarray, tolerance: float) -> Found:
    """The best point found. It has converged if a fresh descent from it gains under `tolerance`."""
    middle, half = (space.high + space.low) / 2, (space.high - space.low) / 2

    # A sine maps all of u onto the box, and makes a bound an ordinary smooth minimum.
    def in_box(u: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, gradients = evaluate(middle + half * np.sin(u / half), wanted)
        return scores, gradients * np.cos(u / half)

    # Exactly on a bound the gradient in u vanishes, so start just inside.
    points = half * np.arcsin(np.clip((starts - middle) / half, -0.9999, 0.9999))
    # The batch always has one size, so that it is compiled once.
    points, active = np.resize(points, (STARTS, len(half))), np.arange(STARTS) < len(starts)
    before, converged = np.inf, False
    for _ in range(_MAX_ROUNDS):
        points, scores, slopes = _descend(in_box, points, active, tolerance)
        best = np.argmin(scores)
        if scores[best] == np.inf:  # No start has a gradient.
            break
        # BFGS never lengthens a step, so it can stall on a plateau. A restart takes a long one.
        converged = bool(slopes[best] < 3 * tolerance or before - scores[best] < 3 * tolerance)
        points, active, before = np.roll(points, -best, 0), np.arange(STARTS) == 0, scores[best]
        if converged:
            break
    return Found(middle + half * np.sin(points[0] / half), converged)


def _descend(
    evaluate: Evaluate, points: np.ndarray, active: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Descend until each member stalls. Gives their points, scores and gradient norms."""
    count, n = points.shape
    patience = 2 + n // 3
    iterates, states = _initialise(points)
    best, slopes = np.full(count, np.inf), np.zeros(count)
    stalls, rejections, first = np.zeros(count), np.zeros(count), None
    for _ in range(100 + 10 * n):
        trials = np.asarray(states.y_eval, float)
        scores, gradients = evaluate(trials, active)
        norms = np.linalg.norm(gradients, axis=1)
        if first is None:  # Scaled so that the first step has length one.
            first = np.where(np.isfinite(scores), scores, 0), np.maximum(norms, 1e-3 * tolerance)
        scaled = (scores - first[0]) / first[1], gradients / first[1][:, None]
        iterates, states = _step(iterates, states, *scaled)

        improved = active & (scores < best)
        gains = np.where(improved, best - np.where(improved, scores, 0), 0)
        stalls = np.where(gains > tolerance, 0, stalls + improved)
        rejections = np.where(improved, 0, rejections + 1)
        points = np.where(improved[:, None], trials, points)
        best, slopes = np.where(improved, scores, best), np.where(improved, norms, slopes)
        active = active & (stalls < patience) & (rejections < _MAX_REJECTIONS) & (best < np.inf)
        if not active.any():
            break
    return points, best, slopes


@eqx.filter_jit
@eqx.filter_vmap
def _initialise(point: Any) -> tuple[Array, Any]:
    score = jax.ShapeDtypeStruct((), point.dtype)
    return point, _SOLVER.init(
        lambda y, _: (y.sum(), None), point, None, {}, score, None, frozenset()
    )


@eqx.filter_jit
@eqx.filter_vmap
def _step(point: Array, state: Any, score: Any, gradient: Any) -> tuple[Array, Any]:
    def tangent_plane(y: Array, _: None) -> tuple[Array, None]:
        return score + jnp.sum(gradient * (y - state.y_eval)), None

    return _SOLVER.step(tangent_plane, point, None, {}, state, frozenset())[:2]
