"""Keep a run without noise from decaying until it underflows.

The squared error stops at the `floor`, where real weights would stop too: at the rounding error of
their precision. Above it, nothing here changes a digit.
"""

import jax
import jax.numpy as jnp

from hdline.ode.layout import Moments
from hdline.problems.sources import AbstractSource, PerMode
from hdline.support.numerics import Scalar, is_double, ratio


def floor_of(source: AbstractSource) -> Scalar:
    lam, _, error, _ = source.modes
    return jax.lax.stop_gradient(source.loss.resolution * jnp.sum(jnp.where(lam > 0, error**2, 0)))


def rounding_noise(source: AbstractSource, floor: Scalar) -> PerMode:
    """For an optimiser with memory: a trace of label noise, under which its ringing dies out."""
    return source.modes.weights * source.modes.eigenvalues * floor


def held_up(
    source: AbstractSource,
    moments: Moments,
    rates: Moments,
    decay: Scalar,
    live: Scalar,
    floor: Scalar,
) -> Moments:
    """For plain SGD: the rates, with a growth that cancels the error's `decay` at the floor.

    Every mode grows alike, which keeps the ratios that a rule such as Polyak's is reading.
    """
    lam, weights, _, _ = source.modes
    growth = (lam > 0) * (decay * ratio(floor, live))
    # The slowest mode would then neither grow nor decay, which makes a long step singular in
    # float32. Spreading a little of the growth over all modes prevents that.
    even_share = 0.0 if is_double() else 0.1

    def extra(name: str) -> PerMode | float:
        if name == "mean":
            return (1 - even_share) * growth * moments[name]
        if name in ("square", "variance"):
            return 2 * growth * ((1 - even_share) * moments[name] + even_share * live * weights)
        return 0.0

    return {name: rate + extra(name) for name, rate in rates.items()}
