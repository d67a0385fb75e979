"""Fresh Gaussian samples. The position is the error X − cX*, along K's eigenvectors."""

import dataclasses
from typing import NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from hdline.dynamics.linear import anchor_of
from hdline.optimisers import AbstractOptimiser
from hdline.problems.modes import Modes
from hdline.problems.observables import Batch
from hdline.rules import AbstractRule
from hdline.sgd.coordinates import emptying_spare
from hdline.sgd.draws import chi_squares, normals
from hdline.sgd.sampler import AbstractSampler
from hdline.support.numerics import dot, epsilon, ratio

_LARGEST_LITERAL_BATCH = 2


class Draws(NamedTuple):
    """A step's standard normals, and the length of one in each eigenspace's hidden dimensions."""

    directions: Float[Array, "rows coordinates"]
    per_example: Float[Array, "kinds batch"]
    hidden: Float[Array, " eigenspaces"]


@final
class GaussianSampler(AbstractSampler):
    hidden: Float[Array, " eigenspaces"]
    """For each reduced eigenspace, the dimensions that its χ² draw stands for."""
    unscaled: Modes
    """The source's modes in the user's units, once `prepared` with the error from the optimum."""

    def prepared(self, rule: AbstractRule) -> Self:
        source, (_, _, error, teacher) = self.source.rescaled(), self.unscaled
        unscaled = self.unscaled._replace(error=error + (1 - source.optimum) * teacher)
        return dataclasses.replace(self, source=source, unscaled=unscaled)

    def origin(self) -> Array:
        return self.source.optimum * self.unscaled.teacher

    def start(self) -> Array:
        return self.unscaled.error

    def error(self, position: Array) -> Array:
        return position * jax.lax.rsqrt(jnp.asarray(self.source.square_unit))

    @property
    def draws_per_step(self) -> int:
        return sum(rows * columns for rows, columns in self._shapes)

    def work_per_step(self, optimiser: AbstractOptimiser) -> float:
        """A χ² draw is by rejection, and costs as much as many normal ones."""
        draws = self.draws_per_step + 20 * self.hidden.size
        return draws + self.unscaled.error.size * len(anchor_of(optimiser)) ** 2 / 4

    def draw_block(self, key: PRNGKeyArray) -> Draws:
        keys, length = jax.random.split(key, 3), self.block_length
        directions, per_example = (
            normals(key, (length, *shape)) for key, shape in zip(keys, self._shapes, strict=False)
        )
        if not self.hidden.size:
            return Draws(directions, per_example, jnp.zeros((length, 0)))
        return Draws(directions, per_example, jnp.sqrt(chi_squares(keys[2], self.hidden, length)))

    def gradient(self, position: Array, sample: Draws) -> tuple[Array, Batch]:
        drawn, loss = self._drawn, self.source.loss
        scale, error = jnp.sqrt(self.unscaled.eigenvalues), position[:drawn]
        if self._is_literal:
            examples = self.examples(sample)
            arguments = self._loss_arguments(dot(examples, error), self._targets(sample), sample)
            slopes = loss.slope(*arguments)
            gradient = jnp.sum(slopes[:, None] * examples, axis=0)
        else:
            # The slopes see only each example's components in the plane of the error and the
            # teacher. Given those, the rest of the gradient is a single Gaussian vector.
            seen = [scale[:drawn] * v for v in (error, self.unscaled.teacher[:drawn])]
            seen = seen[: self._seen_directions]
            plane, in_plane = _orthonormal(*seen), sample.per_example[2:].astype(float)
            errors, *targets = (
                jnp.sum(jnp.sum(plane * v, axis=1)[:, None] * in_plane, axis=0) for v in seen
            )
            arguments = self._loss_arguments(errors, sum(targets, jnp.zeros_like(errors)), sample)
            slopes = loss.slope(*arguments)
            rest = jnp.sqrt(jnp.sum(slopes**2)) * sample.directions[0].astype(float)
            along = jnp.sum(in_plane * slopes, axis=1) - jnp.sum(plane * rest, axis=1)
            gradient = scale[:drawn] * (rest + jnp.sum(along[:, None] * plane, axis=0))
        if self.hidden.size:
            spare = jnp.sqrt(jnp.sum(slopes**2)) * scale[drawn:] * sample.hidden
            gradient = jnp.concatenate([gradient, spare])
        batch = self.batch_of(dot(gradient, gradient), lambda: jnp.mean(loss.value(*arguments)))
        return gradient, batch

    def rotated(self, vectors: list[Array], changes: list[Array]) -> list[Array]:
        return emptying_spare(vectors, changes, self.hidden.size) if self.hidden.size else changes

    @property
    def has_examples(self) -> bool:
        return self._is_literal and not self.hidden.size

    def examples(self, samples: Draws) -> Array:
        return jnp.sqrt(self.unscaled.eigenvalues[: self._drawn]) * samples.directions.astype(float)

    def slopes(self, outputs: Array, sample: Draws) -> Array:
        arguments = self._loss_arguments(outputs, self._targets(sample), sample)
        return self.source.loss.slope(*arguments)

    def _targets(self, sample: Draws) -> Array:
        return jnp.sum(self.examples(sample) * self.unscaled.teacher[: self._drawn], axis=1)

    def _loss_arguments(
        self, errors: Array, targets: Array, sample: Draws
    ) -> tuple[Array, Array, Array, Array]:
        source, (noise, chance, *_) = self.source, sample.per_example.astype(float)
        if not source.loss.residual_only:
            errors = errors + (source.optimum - 1) * targets
        return errors, targets, source.noise_std * noise, chance

    @property
    def _is_literal(self) -> bool:
        return self.batch_size <= _LARGEST_LITERAL_BATCH

    @property
    def _seen_directions(self) -> int:
        """That of the error, and that of the teacher if the loss needs it."""
        return 1 if self.source.loss.residual_only else 2

    @property
    def _drawn(self) -> int:
        """The coordinates that take an ordinary normal draw: all but the spare ones."""
        return self.unscaled.error.size - self.hidden.size

    @property
    def _shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        rows, kinds = (self.batch_size, 2) if self._is_literal else (1, 2 + self._seen_directions)
        return (rows, self._drawn), (kinds, self.batch_size)


def _orthonormal(u: Array, v: Array | None = None) -> Float[Array, "rows coordinates"]:
    """Rows that span u and v. A row is zero where they span less than a plane."""
    first = ratio(u, jnp.linalg.norm(u))
    if v is None:
        return first[None]
    across = v - first * jnp.sum(first * v)
    across -= first * jnp.sum(first * across)
    length = jnp.linalg.norm(across)
    length = jnp.where(length > 8 * epsilon() * jnp.linalg.norm(v), length, 0)
    return jnp.stack([first, ratio(across, length)])
