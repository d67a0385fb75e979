import functools

import jax
import numpy as np
import pytest

import hdline as hd

CURVES = ("risk", "excess_risk", "step_size", "distance_sq")
IS_DOUBLE = jax.config.jax_enable_x64
DOUBLE_ONLY = pytest.mark.skipif(not IS_DOUBLE, reason="about digits that only float64 has")


bare = functools.partial(hd.predict, check=False)
"""For tests of the model's own equations, which real runs must not stand in for."""


def thorough(cases, *quick):
    """Parameters of which `make test` runs only the `quick` ones, and `make test-all` the rest."""
    return [c if c in quick else pytest.param(c, marks=pytest.mark.thorough) for c in cases]


def by_precision(double, single):
    return double if IS_DOUBLE else single


def rounding(double):
    """The tolerance for values that differ only by rounding: a hundred units in float32."""
    return by_precision(double, 1.2e-5)


ACCURACY, DEPTH = by_precision((1e-5, 1e-20), (1e-3, 1e-8))
"""What `predict` promises, and down to what share of the initial excess risk."""


def random_problem(d=60, loss=None, noise_std=0.0, eigenvalues=None, seed=0):
    rng = np.random.default_rng(seed)
    eigenvalues = rng.uniform(0.2, 1.8, d) if eigenvalues is None else eigenvalues
    teacher, start = rng.standard_normal((2, len(eigenvalues))) / np.sqrt(len(eigenvalues))
    return hd.Problem(loss or hd.LeastSquares(), eigenvalues, teacher, start, noise_std)


def assert_curves_close(curve, expected, rtol, depth=0.0):
    """Compare all four curves for as long as the excess risk is above `depth` of its start."""
    assert not np.any(curve.status == hd.Status.solver_failed)
    excess = np.asarray(expected.excess_risk)
    resolved = excess >= depth * excess[0]
    for name in CURVES:
        actual, wanted = (np.asarray(getattr(c, name))[resolved] for c in (curve, expected))
        np.testing.assert_allclose(actual, wanted, rtol=rtol, equal_nan=False, err_msg=name)


def standard_error(samples):
    return np.std(np.asarray(samples, float), axis=0, ddof=1) / np.sqrt(len(samples))


def assert_same_law(a, b, sigmas=4.5):
    """Means and variances agree. At 4.5 standard errors, 1000 comparisons pass 99% of the time."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    for u, v in ((a, b), ((a - a.mean(0)) ** 2, (b - b.mean(0)) ** 2)):
        error = np.hypot(standard_error(u), standard_error(v))
        slack = 1e-12 + rounding(0) * np.abs(v.mean(0))  # At the start, all runs are the same.
        np.testing.assert_array_less(np.abs(u.mean(0) - v.mean(0)), sigmas * error + slack)
