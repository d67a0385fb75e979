"""How one eigenvector's mean and second moments change. Every array has an entry for each mode.

Along an eigenvector of eigenvalue λ, an optimiser keeps a few numbers z: the weight at which the
gradient is taken, and then its buffers. The optimum there is cX*, a multiple of the teacher, where
c is 1 for most losses. We follow w = z − anchor·cX*. The `anchor` has a 1 for a buffer that is a
position and a 0 for one that is a velocity, so the first entry of w is the error E.

The update is linear, with the coefficients `matrix` and `kick`. In a step, which lasts Δ,

    w ← w + Δ·(matrix·z + kick·ḡ)

The gradient ḡ has the mean λ(αE + βX*). The loss gives α and β, which are 1 and 0 for least
squares. Δ times the gradient's variance is the mode's `noise`. Collecting terms,

    w ← w + Δ·v + Δ·kick·(the gradient's random part),    where v = pull·w + push

The functions here give the change over one step, divided by Δ. It is exact given α, β and the
noise. For plain SGD, w is E alone, pull is −γλα, push is −γλβX* and kick is −γ.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.dynamics.linear import LinearUpdate
from hdline.problems.sources import PerMode
from hdline.support.numerics import Scalar

Mean = Float[Array, "size modes"]
SecondMoments = Float[Array, "pairs modes"]
"""The upper triangle of E wwᵀ, row by row. So the first entry is the mean of E²."""


class Motion(NamedTuple):
    """`push` is None where it is known to be zero, and `step_length` is None in the limit."""

    pull: list[list[Array]]
    push: list[PerMode] | None
    kick: list[Scalar]
    step_length: Scalar | None

    @classmethod
    def of(cls, update: LinearUpdate, curvature: PerMode, step_length: Scalar | None) -> Motion:
        """With no push. The `curvature` λα turns the error into a mean gradient."""
        rows = zip(*update, strict=True)
        pull = [[first + kick * curvature, *rest] for (first, *rest), kick in rows]
        return cls(pull, None, update.kick, step_length)

    def velocity(self, w: Iterable[Array]) -> list[PerMode]:
        """v = pull·w + push."""
        w = list(w)
        pulled = [inner(row, w) for row in self.pull]
        return (
            pulled if self.push is None else list(map(operator.add, pulled, self.push, strict=True))
        )

    def from_start(self, start: Mean) -> Motion:
        """The motion of w − `start`, whose second moment gives the distance moved."""
        return self._replace(push=self.velocity(start))

    def around_mean(self) -> Motion:
        """The motion of w less its mean, whose second moment is the variance."""
        return self._replace(push=None)


def push_of(
    update: LinearUpdate, teacher_gradient: PerMode | None, optimum: list[PerMode] | None
) -> list[PerMode] | None:
    """v at zero error. It comes from the gradient λβX*, and from weight decay acting on anchor·cX*.

    Either cause may be None, if it is known to give nothing.
    """
    causes = []
    if teacher_gradient is not None:
        causes.append([kick * teacher_gradient for kick in update.kick])
    if optimum is not None:
        causes.append([inner(row, optimum) for row in update.matrix])
    return [_total(parts) for parts in zip(*causes, strict=True)] or None


def mean_rate(motion: Motion, mean: Mean) -> Mean:
    return jnp.stack(motion.velocity(mean))


def second_moment_rate(
    motion: Motion, moments: SecondMoments, mean: Mean | None, noise: PerMode
) -> SecondMoments:
    """E[vwᵀ + wvᵀ + Δ·vvᵀ] + noise·kick·kickᵀ. The `mean` is needed only with a push."""
    pull, push, kick, step_length = motion
    size = len(kick)
    entry = dict(zip(pairs(size), moments, strict=True))
    full = [[entry[min(i, j), max(i, j)] for j in range(size)] for i in range(size)]

    vw = [[inner(pull[i], full[j]) for j in range(size)] for i in range(size)]
    if push is not None:
        assert mean is not None
        vw = [[vw[i][j] + push[i] * mean[j] for j in range(size)] for i in range(size)]
    vv = {(i, j): inner(vw[i], pull[j]) for i, j in entry}
    if push is not None and mean is not None:
        v = motion.velocity(mean)
        vv = {(i, j): value + v[i] * push[j] for (i, j), value in vv.items()}

    def rate(i: int, j: int) -> PerMode:
        # With the noise multiplied first, a zero noise gives zero even if kick² would overflow.
        smooth = vw[i][j] + vw[j][i] + kick[i] * (kick[j] * noise)
        return smooth if step_length is None else smooth + step_length * vv[i, j]

    return jnp.stack([rate(i, j) for i, j in entry])


def pairs(size: int) -> list[tuple[int, int]]:
    """The row and column of each entry of `SecondMoments`."""
    return list(itertools.combinations_with_replacement(range(size), 2))


def square_shares(shares: list[Scalar]) -> Float[Array, " pairs"]:
    """The weight of each entry of `SecondMoments` in the mean of (shares·w)²."""
    return jnp.stack([(1 + (i != j)) * shares[i] * shares[j] for i, j in pairs(len(shares))])


def inner(a: Iterable[Array], b: Iterable[Array]) -> Array:
    return _total(map(operator.mul, a, b, strict=True))


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
