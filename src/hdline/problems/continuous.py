"""What a continuous spectrum's quadrature nodes cannot stand for."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
lazy from scipy.interpolate import make_interp_spline

from hdline.problems.modes import Modes, Statistics, all_modes, evaluate, has_concrete_arrays
from hdline.problems.problem import Problem
from hdline.support.checks import Requirements, enforce
from hdline.support.numerics import is_traced

MAX_TIME = 1e12
_MOST_ATOMS = 12
"""So few distinct eigenvalues are the spectrum itself, and no quadrature of it."""


def resolves(modes: Modes, horizon: Array) -> Requirements:
    """A spectrum that reaches zero has its bottom lumped into one node, which shows in the end."""
    lam = modes.eigenvalues
    has_gap = jnp.all((lam == 0) | (lam > 1e-13 * jnp.max(lam)))
    message = (
        f"The last time must be at most {MAX_TIME:.0e} on a continuous spectrum that reaches zero. "
        "Give the problem a finite d."
    )
    return {message: has_gap | (horizon <= MAX_TIME * (1 + 1e-6))}


def check_statistics(problem: Problem, statistics: Statistics) -> None:
    if not has_concrete_arrays(problem):
        return
    modes = all_modes(problem)
    if "distance" in problem.infinite:
        for name, values in evaluate(statistics, modes.eigenvalues).items():
            vanishes = abs(values[modes.eigenvalues.argmin()]) <= 1e-8 * abs(values).max()
            reason = "since this teacher's norm is infinite"
            enforce({f"Statistic {name!r} must vanish at λ = 0, {reason}.": vanishes})
    live = modes.take(modes.eigenvalues > 0)
    nodes, index = np.unique(live.eigenvalues, return_inverse=True)
    if len(nodes) <= _MOST_ATOMS:
        return
    middles = np.sqrt(nodes[1:] * nodes[:-1])
    between, weights = evaluate(statistics, middles), np.bincount(index, live.weights)
    for name, values in evaluate(statistics, nodes).items():
        if not is_traced(values) and _is_rough(nodes, weights, values, middles, between[name]):
            raise ValueError(
                f"Statistic {name!r} changes too sharply for this continuous spectrum's nodes. "
                "Give the problem a large d, and use its limit()."
            )


def _is_rough(
    nodes: np.ndarray, weights: np.ndarray, values: Any, middles: np.ndarray, between: Any
) -> bool:
    """Whether the values at the nodes fail to tell those between them."""
    missed = np.abs(make_interp_spline(np.log(nodes), values, k=5)(np.log(middles)) - between)
    return bool(missed @ np.minimum(weights[1:], weights[:-1]) > 1e-4 * np.abs(values) @ weights)
