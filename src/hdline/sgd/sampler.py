"""The interface between real training and a source of samples."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from hdline.optimisers import AbstractOptimiser
from hdline.problems.observables import Batch, Kind
from hdline.problems.sources import AbstractSource
from hdline.rules import AbstractRule
from hdline.support.kernels import on_cpu
from hdline.support.numerics import Scalar

_DRAWS_IN_CACHE, _DRAWS_ON_ACCELERATOR = 2**14, 2**20
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 256

Sample = Any
"""A step's randomness, in a form that only its sampler reads."""


class AbstractSampler(eqx.Module):
    """Draws samples, and turns them into gradients. It is built on the host, and then `prepared`.

    A position is the weights less an `origin`, in coordinates that the sampler chooses. The origin
    keeps the digits that matter: those of a small error, or of a small move.
    """

    source: AbstractSource
    batch_size: int = eqx.field(static=True)

    @property
    @abc.abstractmethod
    def draws_per_step(self) -> int: ...

    @abc.abstractmethod
    def work_per_step(self, optimiser: AbstractOptimiser) -> float:
        """Roughly what a step of one run costs, in units of drawing and using a normal number."""

    @abc.abstractmethod
    def draw_block(self, key: PRNGKeyArray) -> Sample:
        """The samples of `block_length` steps, stacked."""

    @abc.abstractmethod
    def origin(self) -> Array: ...

    @abc.abstractmethod
    def start(self) -> Array:
        """The position of X₀."""

    @abc.abstractmethod
    def gradient(self, position: Array, sample: Sample) -> tuple[Array, Batch]:
        """The batch's summed gradient, and what a rule may know of the batch."""

    @abc.abstractmethod
    def error(self, position: Array) -> Float[Array, " modes"]:
        """X − cX* along the source's modes, in its units."""

    @abc.abstractmethod
    def examples(self, samples: Sample) -> Float[Array, "... batch coordinates"]: ...

    @abc.abstractmethod
    def slopes(self, outputs: Array, sample: Sample) -> Array:
        """f′ for each example, from its inner products with the position."""

    @property
    def has_examples(self) -> bool:
        """Whether a gradient is simply the sum of the `examples`, weighted by their `slopes`."""
        return True

    @property
    def block_length(self) -> int:
        """The steps whose samples are drawn together, as a power of two."""
        draws = _DRAWS_IN_CACHE if on_cpu() else _DRAWS_ON_ACCELERATOR
        fitting = 1 << (draws // self.draws_per_step).bit_length()
        return min(max(fitting, _SHORTEST_BLOCK), _LONGEST_BLOCK)

    @property
    def numbers_per_run(self) -> int:
        """Roughly how many numbers a run works on within a block."""
        return self.block_length * self.draws_per_step

    def batch_of(self, norm_sq: Scalar, loss: Callable[[], Scalar]) -> Batch:
        """For a summed gradient of this squared norm."""
        return Batch(norm_sq * (1 / (self.source.batch_size * self.source.dimension)), loss)

    def prepared(self, rule: AbstractRule) -> Self:
        """With what is worked out once on the device, before the first step."""
        return dataclasses.replace(self, source=self.source.rescaled())

    def rotated(self, vectors: list[Array], changes: list[Array]) -> list[Array]:
        """The changes to the position and the buffers, with any change of coordinates added."""
        return changes

    def test_risk(self, position: Array) -> Scalar | None:
        return None

    def sums(self, position: Array, moved: Array, kind: Kind, power: int) -> Scalar:
        """One of the `Sums`. `moved` is the position less the start."""
        lam, _, _, teacher = self.source.modes
        if kind == "moved":
            return jnp.sum(moved**2) / self.source.square_unit
        if kind in ("ee", "es"):
            error = self.error(position)
            return jnp.sum(lam**power * error * (teacher if kind == "es" else error))
        return self.source.fixed_sum(kind, power)
