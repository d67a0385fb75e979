"""Read the coefficients of an optimiser's update, and test that it has any."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.optimisers import AbstractOptimiser
from hdline.problems.sources import AbstractSource
from hdline.support.checks import Requirements
from hdline.support.internals import is_linear, nested_jaxprs
from hdline.support.numerics import Scalar, dot, epsilon, inverse, ratio


class LinearUpdate(NamedTuple):
    """One coordinate's weight and buffers z change at the rate matrix·z + kick·ḡ per unit of t.

    The gradient ḡ is in the source's units.
    """

    matrix: list[list[Scalar]]
    kick: list[Scalar]


def linear_update(
    optimiser: AbstractOptimiser, source: AbstractSource, step_size: Scalar, step: Scalar
) -> LinearUpdate:
    """The update is linear, so its coefficients are its responses to one input at a time."""
    length, offsets = source.update_length, _offsets(optimiser)

    def response(*inputs: Scalar) -> list[Scalar]:
        vectors = _shifted(list(inputs[:-1]), offsets, 1)
        changes = optimiser.changes(vectors, inputs[-1], step_size * length, step)
        return [change * (1 / length) for change in _shifted(changes, offsets, -1)]

    *columns, kick = (response(*unit) for unit in _units(len(anchor_of(optimiser)) + 1))
    matrix = [list(row) for row in zip(*columns, strict=True)]
    return LinearUpdate(matrix, [entry * source.eigenvalue_unit for entry in kick])


def anchor_of(optimiser: AbstractOptimiser) -> list[Scalar]:
    """The weight and buffers at a start of 1. A position has a 1 here, and a velocity a 0."""
    return as_followed(optimiser, optimiser.initial_vectors(jnp.ones(())))


def as_followed(optimiser: AbstractOptimiser, vectors: list[Array]) -> list[Array]:
    """The weights and buffers, in the form that `linear_update` acts on."""
    return _shifted(vectors, _offsets(optimiser), -1)


def _offsets(optimiser: AbstractOptimiser) -> list[Scalar] | None:
    """How much of the weight to subtract from each buffer.

    A buffer such as the previous iterate stays so close to the weight that float32 would lose the
    gap, on which the update depends. So we follow the gap instead. A buffer that is reported is
    left alone, and the built-in optimisers already keep gaps.
    """
    if optimiser.is_known_linear:
        return None
    start = optimiser.initial_vectors(jnp.ones(()))
    shares = map(optimiser.reported_vector, _units(len(start)))
    return [jnp.where(share == 0, one, 0) for share, one in zip(shares, start, strict=True)][1:]


def _shifted(vectors: list[Scalar], offsets: list[Scalar] | None, sign: int) -> list[Scalar]:
    x, *buffers = vectors
    if offsets is None:
        return vectors
    return [x, *(z + sign * offset * x for z, offset in zip(buffers, offsets, strict=True))]


def reported_shares(optimiser: AbstractOptimiser) -> list[Scalar] | None:
    """The share of the weight and of each buffer in what is reported, or None if it is just x."""
    units = _units(len(anchor_of(optimiser)))
    if optimiser.reported_vector(units[0]) is units[0][0]:
        return None
    return [optimiser.reported_vector(unit) for unit in units]


def is_smooth(optimiser: AbstractOptimiser) -> bool:
    """Whether the update means something between whole steps, as an ODE needs.

    One that compares or rounds the step may do something on a few steps that an ODE never sees.
    """
    if optimiser.is_known_linear or not optimiser.reads("step"):
        return True
    one = jnp.ones(())
    traced = jax.make_jaxpr(lambda step: optimiser.changes(anchor_of(optimiser), one, one, step))(
        one
    )
    outputs = (v for j in nested_jaxprs(traced.jaxpr) for e in j.eqns for v in e.outvars)
    names = {e.primitive.name for j in nested_jaxprs(traced.jaxpr) for e in j.eqns}
    # Comparisons give booleans, and counts and indices are integers.
    is_continuous = all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in outputs)
    return is_continuous and not names & {"rem", "floor", "ceil", "round", "sign"}


def conserves_something(optimiser: AbstractOptimiser) -> Array | bool:
    """Whether some mix of the weight and buffers never changes, such as a copy of the start."""
    if optimiser.is_known_linear:
        return False
    units, rate = _units(len(anchor_of(optimiser)) + 1), jnp.asarray(0.3)
    rows = jnp.asarray([optimiser.changes(unit[:-1], unit[-1], rate, rate) for unit in units]).T
    rows = ratio(rows, jnp.linalg.norm(rows, axis=1, keepdims=True))
    return ~jnp.all(inverse(dot(rows, rows.T))[1] > 100 * epsilon())


def _units(size: int) -> list[list[Scalar]]:
    return [[jnp.asarray(float(i == j), float) for j in range(size)] for i in range(size)]


def linearity(optimiser: AbstractOptimiser) -> Requirements:
    """The requirement that the optimiser is linear, and treats each coordinate alone and alike.

    It is a plain False if the optimiser uses an operation that is not linear. Otherwise it is
    tested on numbers, which finds an added constant or a sum over coordinates.
    """
    if optimiser.is_known_linear:
        return {}
    message = (
        f"{type(optimiser).__name__} cannot be predicted: its init, update and reported must be "
        "linear in the weights, the buffers and the gradient, one coordinate at a time, and it "
        "must report its initial weights at the start. Use simulate."
    )

    def outputs(inputs: Array, step: Scalar) -> Array:
        *vectors, gradient = inputs
        changes = optimiser.changes(vectors, gradient, jnp.asarray(0.3), step)
        initial = optimiser.initial_vectors(gradient)
        return jnp.stack([*changes, *initial, optimiser.reported_vector(vectors)])

    size = len(anchor := anchor_of(optimiser)) + 1
    probe = jnp.asarray(np.random.default_rng(0).standard_normal((size, 3)), float)
    steps = jnp.asarray([0, 1, 7, 1e3, 1e6, 1e12], float)

    def matches(step: Scalar) -> Array:
        coefficients = jax.vmap(outputs, (0, None), 1)(jnp.eye(size)[..., None], step)
        terms = coefficients * probe[None]
        gap = jnp.abs(outputs(probe, step) - terms.sum(axis=1))
        return jnp.all(gap <= 1e3 * epsilon() * (1 + jnp.abs(terms).sum(axis=1)))

    if not is_linear(lambda inputs: outputs(inputs, steps[1]), probe):
        return {message: False}
    reports_start = jnp.abs(optimiser.reported_vector(anchor) - 1) <= 100 * epsilon()
    return {message: jnp.all(jax.vmap(matches)(steps)) & reports_start}
