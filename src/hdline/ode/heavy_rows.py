"""Judge a curve on a table by its step size, beside the threshold that the rows really have.

The model's own threshold is close to that of Gaussian rows. A few heavy rows make the true one
lower, and the model does not see it coming.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from hdline.dynamics.linear import conserves_something
from hdline.dynamics.stability import must_diverge, noise_gain
from hdline.ode.doubt import effective_rank
from hdline.ode.system import System
from hdline.optimisers import SGD
from hdline.problems.data.source import TableSource
from hdline.support.numerics import Scalar

SAFE_SHARE = 0.9
"""`tune` stays within this share of the threshold. Rows this even count as Gaussian."""
_SAMPLES = 64


class TableVerdict(NamedTuple):
    is_doubtful: Bool[Array, ""]
    diverges: Bool[Array, ""]
    is_safe: Bool[Array, ""]
    """Whether γ stayed within `SAFE_SHARE` of the threshold."""


def judge(system: System, highest: Scalar, last_step: Scalar) -> TableVerdict:
    """For a curve whose γ was never above `highest`."""
    source, optimiser = system.source, system.optimiser
    assert isinstance(source, TableSource)
    plain_threshold = source.plain_threshold
    assert plain_threshold is not None
    # This is 1 where the rows are as stable as Gaussian ones, and less where a few are heavy.
    evenness = noise_gain(source, SGD(0.0), plain_threshold)

    def is_above(share: ArrayLike) -> Bool[Array, ""]:
        """Where the threshold is not known, heavy rows are taken to lower it as for plain SGD."""
        scaled = highest / (share * (1 + 1e-6))
        if optimiser.is_plain:
            return scaled > plain_threshold
        estimate = noise_gain(source, optimiser, scaled, last_step) > jnp.minimum(evenness, 1)
        as_plain = scaled * optimiser.amplification > plain_threshold
        estimate = jnp.where(conserves_something(optimiser), as_plain, estimate)
        return jnp.where(source.threshold < jnp.inf, scaled > source.threshold, estimate)

    def is_missed(unseen: Scalar, part: float) -> Bool[Array, ""]:
        """Whether the model may miss this part of the noise, if it overlooks `unseen` of s.

        At a share s of the threshold, noise is multiplied by up to 1/(1 − s).
        """
        return is_above(part / (part + (1 - part) * unseen)) & (unseen > 1 - SAFE_SHARE)

    # With few directions the two thresholds can also agree by chance, which is the lesser risk.
    is_doubtful = is_missed(jnp.minimum(jnp.abs(1 - evenness), 1), 1 / 4)
    is_doubtful |= is_missed(effective_rank(source, 1) ** -0.5, 1 / 2)
    diverges = must_diverge(source, optimiser)
    if not system.is_adaptive:  # A schedule that stays at its highest is a constant rate.
        times = source.time_of(last_step) * jnp.linspace(0, 1, _SAMPLES)
        step_sizes = jax.vmap(system.step_size, (0, None))(times, system.initial_state().summary)
        is_constant = jnp.all(step_sizes >= (1 - 1e-6) * highest)
        diverges |= is_constant & must_diverge(source, optimiser, highest)
    return TableVerdict(is_doubtful, diverges, ~is_above(SAFE_SHARE) | system.is_adaptive)
