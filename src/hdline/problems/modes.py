"""A problem as a list of weighted modes, and the exact merging of repeated eigenvalues."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hdline.problems.problem import Problem
from hdline.support.checks import FINITE, as_floats
from hdline.support.numerics import is_double, is_traced

Statistics = Mapping[str, Callable[[Any], Any]]
"""Functions p(λ) by name. Each acts elementwise on an array of eigenvalues."""

_cache: dict[tuple[Any, ...], Any] = {}


class Modes(NamedTuple):
    """Eigenvalues, each with its share of the dimensions and its part of X₀ − X* and of X*."""

    eigenvalues: Any
    weights: Any
    error: Any
    teacher: Any

    def take(self, index: Any) -> Modes:
        return Modes(*(values[index] for values in self))

    def on_device(self) -> Modes:
        return Modes(*map(as_floats, self))


def join(parts: list[Modes]) -> Modes:
    return Modes(*map(np.concatenate, zip(*parts, strict=True)))


def has_concrete_arrays(problem: Problem) -> bool:
    return not is_traced(problem.eigenvalues, problem.teacher, problem.start, problem.weights)


def all_modes(problem: Problem) -> Modes:
    """Every mode, in the problem's order: in NumPy if the arrays are concrete."""
    xp = np if has_concrete_arrays(problem) else jnp
    eigenvalues, teacher, start = (
        xp.asarray(values, float)
        for values in (problem.eigenvalues, problem.teacher, problem.start)
    )
    if problem.weights is None:
        weights = xp.full(len(eigenvalues), 1 / len(eigenvalues))
    else:
        weights = xp.asarray(problem.weights, float)
    return Modes(eigenvalues, weights, start - teacher, teacher)


def cached[T](problem: Problem, build: Callable[..., T], *options: Any) -> T:
    """`build(all_modes(problem), *options)`, kept for as long as the problem's arrays live.

    The key is the identity of the immutable arrays. Anything stored on the problem itself would
    survive `tree_at` and go stale.
    """
    arrays = jax.tree.leaves((problem.eigenvalues, problem.teacher, problem.start, problem.weights))
    key = (build, is_double(), *options, *map(id, arrays))
    if (known := _cache.get(key)) is not None:
        return known
    problem.check_arrays()
    result = build(all_modes(problem), *options)
    if all(isinstance(array, jax.Array) for array in arrays):
        _cache[key] = result
        for array in arrays:
            weakref.finalize(array, _cache.pop, key, None)
    return result


def sort(modes: Modes) -> tuple[Modes, np.ndarray, np.ndarray]:
    """The modes by increasing eigenvalue, where each distinct one begins, and where each was."""
    modes = modes.take(order := np.argsort(modes.eigenvalues, kind="stable"))
    return modes, np.flatnonzero(np.diff(modes.eigenvalues, prepend=-1.0)), order


def merge(modes: Modes, firsts: np.ndarray) -> tuple[Modes, Modes]:
    """Rotate each eigenspace so that two axes hold all of the error and the teacher.

    The first axis lies along the error and gets the eigenspace's whole weight. The second holds
    the rest of the teacher.
    """
    if len(firsts) == len(modes.eigenvalues):
        return modes, Modes(modes.eigenvalues, *np.zeros((3, len(firsts))))

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, firsts)

    def spread(values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(firsts, append=len(modes.error)))

    error = np.sqrt(total(modes.error**2))
    direction = modes.error / spread(np.where(error > 0, error, 1))
    along = total(direction * modes.teacher)
    across = np.sqrt(total((modes.teacher - direction * spread(along)) ** 2))
    across = np.where(across > 1e-13 * np.abs(along), across, 0)
    eigenvalues, zeros = modes.eigenvalues[firsts], np.zeros(len(firsts))
    first = Modes(eigenvalues, total(modes.weights), error, along)
    return first, Modes(eigenvalues, zeros, zeros, across)


def evaluate(statistics: Statistics | None, eigenvalues: Any) -> dict[str, Any]:
    """Each function p at the eigenvalues."""
    if statistics is None:
        return {}
    if not isinstance(statistics, Mapping) or not all(map(callable, statistics.values())):
        raise ValueError(
            "statistics must map names to functions of the eigenvalues, such as "
            f"{{'top': lambda lam: lam > 1}}, but it is {statistics!r:.60}."
        )
    values = {}
    for name, function in statistics.items():
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            value = function(eigenvalues)
        xp = jnp if is_traced(value) else np
        if xp.shape(value) not in ((), eigenvalues.shape):
            raise ValueError(
                f"Statistic {name!r} must give one number per eigenvalue, "
                f"but it gave shape {xp.shape(value)}."
            )
        value = xp.asarray(value, complex if xp.iscomplexobj(value) else float)
        values[name] = value = xp.broadcast_to(value, eigenvalues.shape)
        if not is_traced(value) and not np.all(finite := FINITE.contains(value)):
            where = eigenvalues[np.argmin(finite)]
            raise ValueError(f"Statistic {name!r} is not finite at the eigenvalue {where}.")
    return values
