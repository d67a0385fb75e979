"""Tell when the finite-d model is likely to be far from the mean of real runs.

The model ignores the spread between runs. That spread is large when few directions carry the
gradient, and it matters when it feeds back, through an adaptive rule or a loss that is not
quadratic. The exponents below are logistic regressions, for an excess risk more than 25% off, on
the map and random cases of `benchmarks/trust.py`. docs/trust.md gives their hit rate
on fresh cases.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from hdline.dynamics.linear import conserves_something
from hdline.dynamics.stability import must_diverge, noise_gain
from hdline.losses import LeastSquares
from hdline.ode.layout import Sum, Summary
from hdline.ode.system import System
from hdline.optimisers import SGD
from hdline.problems.data.source import TableSource
from hdline.problems.observables import Observables
from hdline.support.numerics import Scalar, ratio

SAFE_SHARE = 0.9
"""On a table the model does not see the true threshold coming. It holds up to this share of it."""
_DEEPEST = 46.0
"""The e-folds of decay beyond which no accuracy is claimed."""

# A time is doubted where a factor times these powers of the features exceeds one.
_GENERAL = 5.5, {
    "rank": -0.4, "batch": -0.25, "fall in risk": 1.7, "rise in noise": 1.9, "rise in γ": 1.0,
    "load": 0.9, "kick": 0.3,
}  # fmt: skip
_RUNNING_MAXIMUM = 1.2, {
    "rank": -0.26, "batch": -0.3, "fall in risk": 1.2, "rise in noise": 8.5, "rise in γ": 1.35,
    "gain": 0.8, "first kick": 0.26,
}  # fmt: skip
_TOP_HEAVY = 0.014, {"rank": 0.94, "rank of K²": -2.17, "fall in risk": 3.2}
"""For a rule that weighs the top of the spectrum as line search does."""


class Symptoms(NamedTuple):
    excess_risk: Array
    fisher: Array
    step_size: Array
    curvature: Array
    step_size_before: Array
    """γ before the accumulators take in the current gradient."""

    @classmethod
    def of(cls, system: System, summary: Summary, obs: Observables) -> "Symptoms":
        after, before = (system.decide(summary, obs, lead).step_size for lead in (1.0, 0.0))
        return cls(obs.excess_risk, obs.fisher, after, jnp.abs(obs.drift[0]), before)


def is_exact(system: System) -> bool:
    """Whether nothing can feed back. The limit is taken as asked for, whatever d is."""
    source = system.source
    return source.is_limit or (isinstance(source.loss, LeastSquares) and not system.is_adaptive)


def is_doubtful(system: System, start: Symptoms, now: Symptoms) -> Bool[Array, " times"]:
    source = system.source

    def e_folds(larger: Array, smaller: Array) -> Array:
        return jnp.log(jnp.clip(ratio(larger, smaller), 1, jnp.exp(_DEEPEST)))

    unit = source.eigenvalue_unit * system.optimiser.amplification
    pull, first_pull = (s.step_size * s.curvature * unit / 2 for s in (now, start))
    features = {
        "rank": _effective_rank(system, 1),
        "rank of K²": _effective_rank(system, 2),
        "batch": source.batch_size,
        "fall in risk": 1 + e_folds(start.excess_risk, now.excess_risk),
        "rise in noise": 1 + e_folds(now.fisher, start.fisher),
        "rise in γ": 1 + system.is_adaptive * e_folds(now.step_size, start.step_size),
        # γ over the limit's threshold, and over that of the top eigenvector alone.
        "gain": 1e-2 + pull * source.fixed_sum("count", 1),
        "load": 1e-3 + jnp.maximum(pull, first_pull) * (source.batch_size + 1) / source.dimension,
        # How much a single gradient changes γ.
        "kick": 1e-3 + e_folds(now.step_size_before, now.step_size),
        "first kick": 1e-2 + e_folds(start.step_size_before, start.step_size),
    }
    laws = [_RUNNING_MAXIMUM if system.layout.has_peak else _GENERAL]
    laws += [_TOP_HEAVY] if Sum("ee", 3) in system.layout.sums else []
    doubtful = _starts_on_a_saddle(system, features["rank"])
    for factor, exponents in laws:
        log_product = sum(p * jnp.log(features[name]) for name, p in exponents.items())
        doubtful |= log_product > -math.log(factor)
    return doubtful


class TableVerdict(NamedTuple):
    is_doubtful: Bool[Array, ""]
    diverges: Bool[Array, ""]
    is_safe: Bool[Array, ""]
    """Whether γ stayed within `SAFE_SHARE` of the threshold."""


def on_rows(
    system: System, highest: Scalar, step_sizes: Array, last_step: Scalar, doubtful: Array
) -> TableVerdict:
    """Judge a curve on a table by the `highest` γ that it used.

    The limits come from `benchmarks/data_accuracy.py`, for a risk within 15%.
    """
    source, optimiser, rank = system.source, system.optimiser, _effective_rank(system, 1)
    assert isinstance(source, TableSource)
    plain_threshold = source.plain_threshold
    assert plain_threshold is not None
    # This is 1 where the rows are as stable as Gaussian ones, and less where a few are heavy.
    evenness = noise_gain(source, SGD(0.0), plain_threshold)

    def is_above(share: ArrayLike, step_size: Scalar) -> Bool[Array, ""]:
        """Where the threshold is not known, heavy rows are taken to lower it as for plain SGD."""
        scaled = step_size / (share * (1 + 1e-6))
        if optimiser.is_plain:
            return scaled > source.threshold
        estimate = noise_gain(source, optimiser, scaled, last_step) > jnp.minimum(evenness, 1)
        as_plain = scaled * optimiser.amplification > plain_threshold
        estimate = jnp.where(conserves_something(optimiser), as_plain, estimate)
        return jnp.where(source.threshold < jnp.inf, scaled > source.threshold, estimate)

    share = jnp.where((rank >= 10) & (evenness >= 0.8), SAFE_SHARE, 0.5)
    is_like_gaussian = (rank >= 100) & (evenness >= 0.9) & ~doubtful
    is_too_high = is_above(share, highest) & ~is_like_gaussian
    is_constant = jnp.all(step_sizes == highest) & (not system.is_adaptive)
    diverges = must_diverge(source, optimiser) | (
        is_constant & must_diverge(source, optimiser, highest)
    )
    is_safe = ~is_above(SAFE_SHARE, highest) | system.is_adaptive
    return TableVerdict(is_too_high | _first_row_decides(system, is_above), diverges, is_safe)


def _first_row_decides(
    system: System, is_above: Callable[[float, Scalar], Array]
) -> Bool[Array, ""]:
    """Whether γ turns on the first gradient, in a step that removes much of the risk."""
    source, summary = system.source, system.initial_state().summary
    lam, _, error, _ = source.modes
    obs = system.observe(jnp.zeros(()), summary)
    after, before = (system.decide(summary, obs, lead).step_size for lead in (1.0, 0.0))
    pull = after * system.optimiser.amplification * source.eigenvalue_unit * lam / source.dimension
    left = jnp.sum(lam * (error * (1 - source.batch_size * pull)) ** 2)
    left += source.noise_std**2 / source.risk_unit
    kick = jnp.minimum(ratio(before, after) - 1, 1)
    spread_sq = kick**2 * jnp.sum(lam * (error * pull) ** 2)
    return is_above(0.5, before) & (spread_sq > 0.15 * left)


def _effective_rank(system: System, power: int) -> Array:
    """The number of directions that carry K to this power."""
    trace, square = (system.source.fixed_sum("count", p) for p in (power, 2 * power))
    return jnp.maximum(system.source.dimension * trace * ratio(trace, square), 1)


def _starts_on_a_saddle(system: System, rank: Array) -> Bool[Array, ""]:
    """Between X* and −X*, chance decides when a run leaves, and the model waits too long."""
    law = system.source.start
    assert law is not None
    overlap = law.optimum * law.ss + law.es
    output = law.optimum**2 * law.ss + 2 * law.optimum * law.es + law.ee
    cosine_sq = ratio(overlap, output) * ratio(overlap, law.ss)
    return system.source.loss.is_even & (law.ss > 0) & (1 - cosine_sq > 0.1 * rank * cosine_sq)
