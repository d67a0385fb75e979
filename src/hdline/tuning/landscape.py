"""An objective as a function of a rule's coordinates, for batches of settings."""

from collections.abc import Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import logsumexp, softmax

from hdline.ode.integrate import Method, default_rtol
from hdline.ode.solve import Extras, solve
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems.sources import AbstractSource
from hdline.results import Status, steps_at
from hdline.support.checks import as_floats
from hdline.support.kernels import forward_only, map_wanted, on_cpu, program
from hdline.support.numerics import Scalar
from hdline.tuning.fields import Field, with_values
from hdline.tuning.objectives import AbstractObjective

_SEARCH_RTOL = 1e-5
_MOST_IN_FORWARD_MODE = 4
_BATCH_ON_CPU, _BATCH_ON_ACCELERATOR = 16, 1024


class _Task(eqx.Module):
    """One problem's score."""

    source: AbstractSource
    rule: AnyRule
    objective: AbstractObjective
    times: Float[Array, " times"]
    fields: tuple[Field, ...] = eqx.field(static=True)

    def score(self, x: Float[Array, " n"], method: Method) -> Scalar:
        rule = with_values(self.rule, self.fields, x)
        curve, _, is_safe, _ = solve.inline(
            self.source, rule, self.times, method, Extras({}, with_doubt=False)
        )
        score = self.objective.score(curve)
        usable = (curve.ok | (curve.status == Status.untrusted)) & jnp.isfinite(score)
        # On a table, the box bounds plain SGD's step sizes. With momentum, the bound moves.
        usable &= is_safe | as_optimiser(rule).is_plain
        return jnp.where(usable, score, jnp.inf)

    def score_and_gradient(
        self, x: Float[Array, " n"], rtol: Scalar
    ) -> tuple[Scalar, Float[Array, " n"]]:
        method = Method(rtol, breaks_move=any(field.unit == "time" for field in self.fields))
        if x.size > _MOST_IN_FORWARD_MODE:
            with forward_only(False):
                return jax.value_and_grad(self.score)(x, method)
        forward = method._replace(adjoint=diffrax.ForwardMode())

        def along(direction: Array) -> tuple[Scalar, Scalar]:
            return jax.jvp(lambda x: self.score(x, forward), (x,), (direction,))

        # One direction at a time keeps every product on a CPU a small, fast one.
        scores, gradient = map_wanted(along, jnp.eye(x.size), jnp.ones(x.size, bool))
        return scores[0], gradient


@program
def _evaluate(
    task: _Task, points: Any, wanted: Any, rtol: Any, with_gradient: bool
) -> tuple[Array, Array]:
    def compute(x: Array) -> tuple[Array, Array]:
        if with_gradient:
            return task.score_and_gradient(x, rtol)
        return task.score(x, Method(rtol)), 0 * x

    scores, gradients = map_wanted(compute, points, wanted)
    return jnp.where(wanted, scores, jnp.inf), gradients


class Landscape:
    """The mean or the worst score over some problems, each with its own objective."""

    def __init__(
        self,
        sources: Sequence[AbstractSource],
        rule: AnyRule,
        fields: tuple[Field, ...],
        objectives: Sequence[AbstractObjective],
        horizons: Sequence[float],
        worst_case: bool,
    ) -> None:
        self.objectives, self.objective = objectives, objectives[0]
        self.worst_case = worst_case and len(sources) > 1
        self._tasks = [
            _Task(source, rule, objective, _times(source, objective, horizon), fields)
            for source, objective, horizon in zip(sources, objectives, horizons, strict=True)
        ]

    @property
    def times(self) -> list[np.ndarray]:
        """Each problem's save times."""
        return [np.asarray(task.times) for task in self._tasks]

    def each(self, points: Float[np.ndarray, "m n"]) -> Float[np.ndarray, "problems m"]:
        """Every problem's score. A setting that diverges or has no meaning scores infinity."""
        size = _BATCH_ON_CPU if on_cpu() else _BATCH_ON_ACCELERATOR
        count, total = len(points), -(-len(points) // size) * size
        padded = np.resize(points, (total // size, size, points.shape[1]))
        wanted = (np.arange(total) < count).reshape(-1, size)
        parts = [self._run(x, flags, False)[0] for x, flags in zip(padded, wanted, strict=True)]
        return np.hstack(parts)[:, :count]

    def combined(self, each: Float[np.ndarray, "problems m"]) -> Float[np.ndarray, " m"]:
        return each.max(axis=0) if self.worst_case else each.mean(axis=0)

    def scores(self, points: Float[np.ndarray, "m n"]) -> Float[np.ndarray, " m"]:
        return self.combined(self.each(points))

    def scores_and_gradients(
        self, points: Float[np.ndarray, "m n"], wanted: Bool[np.ndarray, " m"], softness: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """`softness` rounds off the worst case's corners, by about that much in the score."""
        scores, gradients = self._run(points, wanted, True)
        usable = np.isfinite(scores).all(axis=0) & np.isfinite(gradients).all(axis=(0, 2))
        scores, gradients = (
            np.where(usable, scores, 0),
            np.where(np.expand_dims(usable, 1), gradients, 0),
        )
        if self.worst_case:
            shares = softmax(scores / softness, axis=0)
            score = softness * np.asarray(logsumexp(scores / softness, axis=0))
        else:
            shares, score = np.full_like(scores, 1 / len(scores)), scores.mean(axis=0)
        return np.where(usable, score, np.inf), np.sum(shares[..., None] * gradients, axis=0)

    def _run(self, points: np.ndarray, wanted: np.ndarray, with_gradient: bool) -> list[np.ndarray]:
        rtol = min(default_rtol(task.source, task.rule) for task in self._tasks)
        rtol = np.asarray(max(rtol, _SEARCH_RTOL))
        results = [_evaluate(task, points, wanted, rtol, with_gradient) for task in self._tasks]
        return [np.array(part, float) for part in zip(*results, strict=True)]


def _times(source: AbstractSource, objective: AbstractObjective, horizon: float) -> Array:
    """At finite d, whole steps, so that interpolating between them follows no staircase."""
    times = objective.times(horizon)
    if not source.is_limit:
        d, batch_size = np.asarray(source.d, float), np.asarray(source.batch_size, float)
        times[:-1] = steps_at(times[:-1], d, batch_size) * batch_size / d
    return as_floats(times)
