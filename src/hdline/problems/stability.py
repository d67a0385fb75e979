"""The mean-square stability of least squares at a constant step size."""

from typing import Any

import jax.numpy as jnp
import optimistix

from hdline.numerics import Scalar, epsilon, ratio
from hdline.problems.modes import Modes


def self_coupling(d: Any, batch_size: Any, is_limit: bool) -> Any:
    """(B + 1)/d: how strongly a mode's own error feeds its gradient noise."""
    return 0.0 if is_limit else (batch_size + 1) / d


def noise_gain(modes: Modes, coupling: Any, step_size: Any) -> Scalar:
    """The share of the gradient noise that returns as error. SGD is stable where it is below 1."""
    rates = step_size * modes.eigenvalues
    room = 2 - coupling * rates
    return jnp.where(jnp.all(room > 0), jnp.sum(ratio(modes.weights * rates, room)), jnp.inf)


def threshold(modes: Modes, coupling: Any) -> Scalar:
    """The step size at which the noise gain is 1. It is infinite for K = 0."""
    mean, own = jnp.sum(modes.weights * modes.eigenvalues), coupling * jnp.max(modes.eigenvalues)
    # The threshold is between one and two times this.
    least = 2 / (mean + own)

    def excess(multiple: Scalar, args: tuple[Modes, Any, Scalar]) -> Scalar:
        return jnp.minimum(noise_gain(args[0], args[1], multiple * args[2]), 2) - 1

    solution = optimistix.root_find(
        excess,
        optimistix.Bisection(rtol=4 * epsilon(), atol=0, flip=False),  # pyright: ignore
        jnp.ones(()),
        (modes, coupling, least),
        {"lower": 0.5, "upper": 2.5},
        max_steps=60,
        throw=False,
    )
    return jnp.where(mean > 0, least * solution.value, jnp.inf)
