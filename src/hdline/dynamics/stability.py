"""Where an optimiser settles on least squares at a constant step size, and whether it does.

Each mode turns gradient noise into squared error, and the squared error makes more noise. Training
is stable in mean square if every mode settles under a steady noise, and that loop has a gain
below 1.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, ArrayLike, Bool, Float

from hdline.dynamics.equations import (
    Motion,
    SecondMoments,
    inner,
    mean_rate,
    pairs,
    push_of,
    second_moment_rate,
    square_shares,
)
from hdline.dynamics.linear import (
    LinearUpdate,
    anchor_of,
    conserves_something,
    linear_update,
    linearity,
    reported_shares,
)
from hdline.losses import LeastSquares
from hdline.optimisers import AbstractOptimiser
from hdline.problems.data.source import TableSource
from hdline.problems.observables import Observables
from hdline.problems.sources import AbstractSource, PerMode
from hdline.rules.base import blow_up_factor
from hdline.support.checks import all_met
from hdline.support.numerics import Scalar, combine, epsilon, inverse, ratio


class _Loop(NamedTuple):
    """`response` is where each mode's second moments settle under a unit of noise."""

    update: LinearUpdate
    motion: Motion
    response: SecondMoments
    room: PerMode
    """One minus the share of a mode's noise that comes back to it through its own error."""
    gain: Scalar


def _loop(
    source: AbstractSource, optimiser: AbstractOptimiser, step_size: ArrayLike, step: ArrayLike
) -> _Loop:
    (lam, weights, _, _), zero = source.modes, jnp.zeros_like(source.modes.eigenvalues)
    update = linear_update(optimiser, source, jnp.asarray(step_size), jnp.asarray(step, float))
    # The null space has no noise and no risk. Any other curvature keeps its equations solvable.
    curvature = jnp.where(lam > 0, lam, jnp.max(lam))
    motion = Motion.of(update, curvature, None if source.is_limit else source.step_length)
    entries = pairs(size := len(update.kick))
    units = jnp.eye(len(entries))[..., None] + zero
    decay = jax.vmap(lambda unit: -second_moment_rate(motion, unit, None, zero), out_axes=1)(units)
    columns = inverse(decay)[0].swapaxes(0, 1)
    response = combine(second_moment_rate(motion, 0 * units[0], None, 1 + zero), columns)

    # Lyapunov's test: a mode settles if noise in every direction leaves it a positive covariance.
    spread = combine(jnp.asarray([float(i == j) for i, j in entries]), columns)
    index = [[entries.index((min(i, j), max(i, j))) for j in range(size)] for i in range(size)]
    settles = jnp.all(inverse(spread[np.array(index)])[1] > 0, axis=0)
    room = 1 - (0 if source.is_limit else lam**2 / source.dimension) * response[0]
    gain = jnp.sum(ratio(weights * lam**2 * response[0], room))
    is_stable = jnp.all(settles & (room > 0))
    gain = jnp.where((step_size == 0) | jnp.all(lam == 0), 0, jnp.where(is_stable, gain, jnp.inf))
    return _Loop(update, motion, response, room, gain)


def noise_gain(
    source: AbstractSource, optimiser: AbstractOptimiser, step_size: ArrayLike, step: ArrayLike = 0
) -> Scalar:
    """The share of Gaussian gradient noise that returns as error, with the update as at `step`."""
    return _loop(source, optimiser.without_average, step_size, step).gain


def threshold(source: AbstractSource, optimiser: AbstractOptimiser) -> Scalar:
    """The γ at which the noise gain is 1 on Gaussian data. It is infinite for K = 0."""
    lam = source.modes.eigenvalues * source.eigenvalue_unit
    mean = jnp.sum(source.modes.weights * lam)
    own = 0 if source.is_limit else (source.step_length + 1 / source.dimension) * jnp.max(lam)
    # Plain SGD's threshold is between one and two times this.
    scale = ratio(2.0, jax.lax.stop_gradient(mean + own))

    def excess(
        log_multiple: Scalar, args: tuple[AbstractSource, AbstractOptimiser, Scalar]
    ) -> Scalar:
        return jnp.minimum(noise_gain(args[0], args[1], jnp.exp(log_multiple) * args[2]), 2) - 1

    solution = optimistix.root_find(
        excess,
        optimistix.Bisection(rtol=epsilon(), atol=0, flip=False),  # pyright: ignore
        jnp.zeros(()),
        (source, optimiser, scale),
        {"lower": -24.0, "upper": 8.0},
        max_steps=60,
        throw=False,
    )
    return jnp.where(mean > 0, scale * jnp.exp(solution.value), jnp.inf)


def stationary_risk(
    source: AbstractSource, optimiser: AbstractOptimiser, step_size: ArrayLike
) -> Scalar:
    """The risk at which the reported weights settle on Gaussian data, or inf if they do not."""
    lam, weights, _, teacher = source.modes
    update, motion, response, room, gain = _loop(source, optimiser, step_size, 0)
    bias = jnp.zeros((len(update.kick), len(lam)))
    if optimiser.decays_weights:
        push = push_of(update, None, [entry * teacher for entry in anchor_of(optimiser)])
        units = jnp.eye(len(bias))[..., None] + 0 * lam
        pull = jax.vmap(lambda unit: mean_rate(motion, unit), out_axes=1)(units)
        bias = -jnp.linalg.solve(pull.transpose(2, 0, 1), jnp.stack(push or [], 1)[..., None]).T[0]

    label_noise = source.noise_std**2 / source.risk_unit
    fisher = ratio(label_noise + jnp.sum(ratio(lam * bias[0] ** 2, room)), 1 - gain)
    own = 0 if source.is_limit else lam**2 / source.dimension * bias[0] ** 2
    noise = ratio(weights * lam * fisher + own, room)
    shares = reported_shares(optimiser) or list(jnp.eye(len(bias))[0])
    square = inner(shares, bias) ** 2 + noise * combine(square_shares(shares), response)
    return jnp.where(
        gain < 1, source.risk_unit * (label_noise + jnp.sum(lam * square)) / 2, jnp.inf
    )


@eqx.filter_jit
def has_threshold(optimiser: AbstractOptimiser) -> Array | bool:
    """Whether one step size marks the edge of stability. It is a plain False where that is clear.

    The update must be linear, be the same at every step, and forget where it started.
    """
    optimiser = optimiser.without_average
    linear = linearity(optimiser)
    is_steady = optimiser.clip_norm is None and not optimiser.reads("step")
    if not is_steady or any(met is False for met in linear.values()):
        return False
    return all_met(linear) & ~jnp.asarray(conserves_something(optimiser))


def blow_up_level(source: AbstractSource, optimiser: AbstractOptimiser) -> Scalar | float:
    """The value of Σ λ_i E_i² that counts as a blow-up, in a rescaled source's units.

    The error starts at about 1. Weight decay can take it as far as the teacher's own size.
    """
    factor = blow_up_factor(optimiser.is_adaptive(source))
    return factor + 1e6 * source.fixed_sum("ss", 1) if optimiser.decays_weights else factor


def constant_step_size(source: AbstractSource, optimiser: AbstractOptimiser) -> Scalar:
    """γ, for an optimiser that `has_constant_rate`."""
    zero = jnp.zeros(())
    return optimiser.rule.choose((), None, Observables(source, lambda *_: zero, zero))


def must_diverge(
    source: AbstractSource, optimiser: AbstractOptimiser, step_size: Scalar | None = None
) -> Bool[Array, ""]:
    """Whether training is known to diverge, however slowly, at its own constant γ or this one."""
    is_constant = optimiser.has_constant_rate or step_size is not None
    applies = is_constant and isinstance(source.loss, LeastSquares) and has_threshold(optimiser)
    if applies is False:
        return jnp.asarray(False)
    step_size = constant_step_size(source, optimiser) if step_size is None else step_size
    if isinstance(source, TableSource):
        is_above = step_size > source.threshold
    else:
        is_above = noise_gain(source, optimiser, step_size) > 1 + 100 * epsilon()
    lam, _, error, teacher = source.modes
    is_displaced = (error != 0) | (optimiser.decays_weights & (teacher != 0))
    return applies & is_above & (jnp.any(is_displaced & (lam > 0)) | (source.noise_std > 0))


@eqx.filter_jit
def step_coefficients(
    source: AbstractSource, optimiser: AbstractOptimiser, step_size: ArrayLike
) -> tuple[Float[Array, "size size"], Float[Array, " size"]]:
    """A and b, where one step adds A·z + b·ḡ to a coordinate's weight and buffers z."""
    matrix, kick = linear_update(optimiser, source, jnp.asarray(step_size), jnp.zeros(()))
    return source.step_length * jnp.asarray(matrix), source.step_length * jnp.asarray(kick)
