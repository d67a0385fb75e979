"""Coordinates that spare training most of a repeated eigenvalue's dimensions.

Inside an eigenspace, gradients are alike in every direction but those of X₀ − X* and X*. An
optimiser that is linear keeps n vectors, whose remaining parts span at most n directions. So n
coordinates hold them. A step adds one more direction, the `spare` one, which takes the length of
the gradient in all the hidden dimensions. A rotation then empties it again.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hdline.problems import Problem
from hdline.problems.modes import Modes, all_modes, cached, has_concrete_arrays, join, merge, sort
from hdline.support.checks import as_floats
from hdline.support.numerics import ratio


class Coordinates(NamedTuple):
    """The modes end with n + 1 groups, each with a coordinate for every large eigenspace.

    The last group is the spare one, and `hidden` counts the dimensions that it stands for.
    """

    modes: Modes
    hidden: Float[Array, " eigenspaces"]


def smallest_reduced(vectors: int) -> int:
    """In an eigenspace of fewer dimensions, plain coordinates cost less than a χ² draw."""
    return 11 + vectors


def coordinates_of(problem: Problem, vectors: int | None) -> Coordinates:
    """For a linear optimiser that keeps this many `vectors`. With None, every mode is kept."""
    if vectors is not None and has_concrete_arrays(problem):
        return cached(problem, reduced, vectors)
    every = cached(problem, Modes.on_device) if has_concrete_arrays(problem) else all_modes(problem)
    return Coordinates(every, as_floats(np.zeros(0)))


def reduced(modes: Modes, vectors: int) -> Coordinates:
    ordered, firsts, _ = sort(modes)
    sizes = np.diff(firsts, append=len(modes.eigenvalues))
    large = sizes >= smallest_reduced(vectors)
    if large.any():
        along, across = (axis.take(large) for axis in merge(ordered, firsts))
        empty = across._replace(teacher=np.zeros(large.sum()))
        modes = join(
            [ordered.take(np.repeat(~large, sizes)), along, across, *[empty] * (vectors + 1)]
        )
    return Coordinates(modes.on_device(), as_floats(sizes[large] - 2 - vectors))


def emptying_spare(vectors: list[Array], changes: list[Array], eigenspaces: int) -> list[Array]:
    """The changes, with Givens rotations added that leave vector j in the first j + 1 groups.

    Working with changes keeps a tiny growth in the error, which float32 would otherwise round away.
    """
    count = len(vectors)
    first = len(vectors[0]) - (count + 1) * eigenspaces
    old, change = (
        [list(v[first:].reshape(count + 1, -1)) for v in part] for part in (vectors, changes)
    )
    for j in range(count):
        for i in range(j + 1, count + 1):
            kept, emptied = old[j][j] + change[j][j], old[j][i] + change[j][i]
            length = jnp.sqrt(kept**2 + emptied**2)
            growth = ratio(emptied**2, length + jnp.abs(kept))
            sine, cosine_loss = (
                ratio(jnp.copysign(1, kept) * emptied, length),
                ratio(growth, length),
            )
            change[j][j], change[j][i] = change[j][j] + jnp.copysign(growth, kept), -old[j][i]
            for later in range(j + 1, count):
                a, b = (old[later][group] + change[later][group] for group in (j, i))
                change[later][j] += sine * b - cosine_loss * a
                change[later][i] -= sine * a + cosine_loss * b
    return [
        jnp.concatenate([c[:first], *groups]) for c, groups in zip(changes, change, strict=True)
    ]
