"""Tell when the finite-d model is likely to be far from the mean of real runs.

The model ignores the spread between runs. That spread is large when few directions carry the
gradient, and it matters when it feeds back, through an adaptive rule or a loss that is not
quadratic. The exponents below are a logistic regression on the cases of `benchmarks/trust.py`,
for an excess risk more than 25% off. docs/trust.md gives its hit rate on fresh cases.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.losses import LeastSquares
from hdline.numerics import ratio
from hdline.observables import Observables
from hdline.ode.system import Summary, System

_DEEPEST = 46.0
"""The e-folds of decay beyond which no accuracy is claimed."""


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
    setting = system.model.setting
    return setting.is_limit or (isinstance(setting.loss, LeastSquares) and not system.is_adaptive)


def is_doubtful(system: System, start: Symptoms, now: Symptoms) -> Bool[Array, " times"]:
    model, setting = system.model, system.model.setting
    # (Tr K)²/Tr K², the number of directions that carry the gradient noise.
    rank = setting.dimension * ratio(model.fixed_sum("count", 1) ** 2, model.fixed_sum("count", 2))

    def e_folds(larger: Array, smaller: Array) -> Array:
        return jnp.log(jnp.clip(ratio(larger, smaller), 1, jnp.exp(_DEEPEST)))

    # How near one step comes to overshooting along the top eigenvector.
    load = jnp.maximum(start.step_size * start.curvature, now.step_size * now.curvature)
    load *= setting.eigenvalue_unit * model.coupling / 2
    # How much a single gradient changes γ.
    kick = e_folds(now.step_size_before, now.step_size)
    doubt = (
        5.5
        * jnp.maximum(rank, 1) ** -0.4
        * (1 + e_folds(start.excess_risk, now.excess_risk)) ** 1.7
        * (1 + e_folds(now.fisher, start.fisher)) ** 1.9
        * (1 + system.is_adaptive * e_folds(now.step_size, start.step_size))
        * (1e-3 + load) ** 0.9
        * (1e-3 + kick) ** 0.3
        * setting.batch_size**-0.25
    )
    return (doubt > 1) | _starts_on_a_saddle(system, rank)


def _starts_on_a_saddle(system: System, rank: Array) -> Bool[Array, ""]:
    """Between X* and −X*, chance decides when a run leaves, and the model waits too long."""
    law = system.model.start
    overlap = law.optimum * law.ss + law.es
    output = law.optimum**2 * law.ss + 2 * law.optimum * law.es + law.ee
    cosine_sq = ratio(overlap, output) * ratio(overlap, law.ss)
    return (
        system.model.setting.loss.is_even & (law.ss > 0) & (1 - cosine_sq > 0.1 * rank * cosine_sq)
    )
