"""SGD on fresh Gaussian samples. The position is the error, in the model's units."""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from hdline.numerics import Scalar, Total, dot, epsilon, ratio
from hdline.sgd.draws import chi_squares, normals
from hdline.sgd.trainer import AbstractTrainer

_LARGEST_LITERAL_BATCH = 2


class Sample(NamedTuple):
    """A step's randomness: standard normals, and the squared norms in hidden directions."""

    directions: Float[Array, "rows coordinates"]
    per_example: Float[Array, "kinds batch"]
    hidden: Float[Array, " lengths"]


def sample_shapes(coordinates: int, batch_size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, kinds = (batch_size, 2) if batch_size <= _LARGEST_LITERAL_BATCH else (1, 4)
    return (rows, coordinates), (kinds, batch_size)


@final
class GaussianTrainer(AbstractTrainer):
    hidden: Float[Array, " lengths"]

    @property
    def _is_literal(self) -> bool:
        return self.batch_size <= _LARGEST_LITERAL_BATCH

    @property
    def norm_unit(self) -> Scalar:
        return self.model.setting.risk_unit * self.model.setting.eigenvalue_unit

    def in_own_units(self, rate: Scalar) -> Scalar:
        return rate * self.model.setting.eigenvalue_unit

    def draw_block(self, key: PRNGKeyArray) -> Sample:
        keys, length = jax.random.split(key, 3), self.block_length
        shapes = sample_shapes(self.model.modes.error.size, self.batch_size)
        directions, per_example = (
            normals(key, (length, *shape)) for key, shape in zip(keys, shapes, strict=False)
        )
        if self.hidden.size:
            return Sample(directions, per_example, chi_squares(keys[2], self.hidden, length))
        return Sample(directions, per_example, jnp.zeros((length, 0)))

    def start(self) -> Array:
        return self.model.modes.error

    def error(self, position: Array) -> Array:
        return position

    def shift(self, position: Total) -> Array:
        return position.value - self.start() + (0 if position.lost is None else position.lost)

    @property
    def has_examples(self) -> bool:
        return self._is_literal and not self.hidden.size

    def examples(self, samples: Sample) -> Array:
        return jnp.sqrt(self.model.modes.eigenvalues) * samples.directions.astype(float)

    def slopes(self, outputs: Array, sample: Sample) -> Array:
        targets = jnp.sum(self.examples(sample) * self.model.modes.teacher, axis=1)
        return self._slopes(outputs, targets, sample)

    def gradient(self, position: Array, sample: Sample) -> tuple[tuple[Array, Array], Scalar]:
        lam, _, _, teacher = self.model.modes
        if self._is_literal:
            examples = self.examples(sample)
            slopes = self.slopes(dot(examples, position), sample)
            gradient = jnp.sum(slopes[:, None] * examples, axis=0)
        else:
            # The slopes see only each example's components in the plane of the error and the
            # teacher. Given those, the rest of the gradient is a single Gaussian vector.
            scale, in_plane = jnp.sqrt(lam), sample.per_example[2:].astype(float)
            plane = _orthonormal(scale * position, scale * teacher)
            errors, targets = (
                jnp.sum(jnp.sum(plane * scale * v, axis=1)[:, None] * in_plane, axis=0)
                for v in (position, teacher)
            )
            slopes = self._slopes(errors, targets, sample)
            rest = jnp.sqrt(jnp.sum(slopes**2)) * sample.directions[0].astype(float)
            along = jnp.sum(in_plane * slopes, axis=1) - jnp.sum(plane * rest, axis=1)
            gradient = scale * (rest + jnp.sum(along[:, None] * plane, axis=0))
        hidden_sq = jnp.sum(slopes**2) * lam[lam.size - self.hidden.size :] * sample.hidden
        return (gradient, hidden_sq), dot(gradient, gradient) + jnp.sum(hidden_sq)

    def move(self, position: Array, gradient: tuple[Array, Array], rate: Scalar) -> Array:
        visible, hidden_sq = gradient
        change = -rate * visible
        if count := self.hidden.size:
            # √(ρ² + q) − ρ, in a form that keeps a tiny q. A length's sign means nothing.
            length, growth = position[-count:] + change[-count:], rate**2 * hidden_sq
            growth = ratio(growth, jnp.sqrt(length**2 + growth) + jnp.abs(length))
            change += jnp.pad(jnp.copysign(growth, length), (change.size - count, 0))
        return change

    def _slopes(self, errors: Array, targets: Array, sample: Sample) -> Array:
        setting, (noise, chance, *_) = self.model.setting, sample.per_example.astype(float)
        unit = jnp.sqrt(setting.risk_unit)
        if not setting.loss.residual_only:
            errors = errors + (setting.optimum - 1) * targets
        slopes = setting.loss.slope(
            unit * errors, unit * targets, setting.noise_std * noise, chance
        )
        return slopes / unit


def _orthonormal(u: Array, v: Array) -> Float[Array, "2 coordinates"]:
    """Rows that span u and v. A row is zero where they span less than a plane."""
    first = ratio(u, jnp.linalg.norm(u))
    across = v - first * jnp.sum(first * v)
    across -= first * jnp.sum(first * across)
    length = jnp.linalg.norm(across)
    length = jnp.where(length > 8 * epsilon() * jnp.linalg.norm(v), length, 0)
    return jnp.stack([first, ratio(across, length)])
