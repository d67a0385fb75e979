"""Inputs drawn afresh for each run of the benchmarks."""

import jax
import numpy as np

import hdline as hd

RULE, KEY = hd.AdaGradNorm(1.0, 1.0), jax.random.key(0)


def power_law(rng, d, noise_std=0.0, loss=None):
    """Eigenvalues drawn from the density 0.8·λ^−0.2, and a Gaussian teacher."""
    eigenvalues = rng.uniform(size=d) ** 1.25
    teacher = rng.standard_normal(d) * eigenvalues**-0.15 / np.sqrt(d)
    start = 0.5 * teacher if isinstance(loss, hd.PhaseRetrieval) else None
    return hd.Problem(loss or hd.LeastSquares(), eigenvalues, teacher, start, noise_std)


def table(rng, n, d, columns=()):
    """Single-precision features with a decaying spectrum and uneven rows, and noisy targets."""
    scales = rng.uniform(0.6, 1.4, (n, 1)) * np.arange(1, d + 1) ** -0.4
    features = (rng.standard_normal((n, d)) * scales).astype(np.float32)
    targets = features @ rng.standard_normal((d, *columns)) + rng.standard_normal((n, *columns))
    return features, targets.astype(np.float32)


def up_to(horizon):
    return np.geomspace(1e-2, horizon, 100)
