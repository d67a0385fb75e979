import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import expit

import hdline as hd
from tests.helpers import rounding

LOSS = hd.Logistic()
GRID = np.linspace(-8.5, 8.5, 1201)
WEIGHTS = np.exp(-(GRID**2) / 2) / np.exp(-(GRID**2) / 2).sum()


@jax.jit
def means(ee, es, ss, noise_std=0.0):
    law = hd.Gaussian(ee, es, ss, noise_std, 1.0)
    law = law._replace(optimum=LOSS.optimum(law))
    return law.optimum, LOSS.risk(law), LOSS.excess_risk(law), LOSS.fisher(law), *LOSS.drift(law)


def mean(values):
    return WEIGHTS @ values @ WEIGHTS


@given(st.floats(0, 30), st.floats(-12, 1.3), st.floats(-1, 1))
def test_means_match_brute_force_at_any_teacher_norm_and_any_error(norm, log_error, correlation):
    size = 10**log_error
    s = norm * GRID[:, None]
    e = size * (correlation * GRID[:, None] + np.sqrt(1 - correlation**2) * GRID[None, :])
    slope = np.expm1(e) * expit(s) * expit(-s - e)
    curvature = expit(s) * expit(-s)
    divergence = np.where(
        np.abs(e) < 1e-4,
        curvature * e**2 * (1 / 2 + (1 - 2 * expit(s)) * e / 6),
        np.logaddexp(0, s + e) - np.logaddexp(0, s) - e * expit(s),
    )
    with jax.enable_x64(True):
        found = jax.device_get(means(size**2, correlation * size * norm, norm**2))
    _, risk, excess, fisher, alpha, beta = found
    assert risk == pytest.approx(mean(np.logaddexp(0, s + e) - (s + e) * expit(s)), rel=1e-6)
    np.testing.assert_allclose(excess, mean(divergence), rtol=1e-6)
    np.testing.assert_allclose(fisher, mean(slope**2), rtol=1e-6)
    np.testing.assert_allclose(alpha, mean(expit(s + e) * expit(-s - e)), rtol=1e-6)
    expected = mean(slope * (1 - expit(s + e) - expit(s)))
    np.testing.assert_allclose(beta, expected, rtol=1e-6, atol=1e-7 * size * alpha)


def test_single_precision_keeps_four_digits_even_along_a_large_teacher():
    rng = np.random.default_rng(1)
    norm, size = 10 ** rng.uniform([[-1], [-3]], [[1.5], [1.3]], (2, 5000))
    correlation = np.tanh(rng.normal(0, 2, 5000))
    sums = np.float32([size**2, correlation * size * norm, norm**2])
    with jax.enable_x64(False):
        single = jax.device_get(jax.vmap(means)(*sums))
    with jax.enable_x64(True):
        double = jax.device_get(jax.vmap(means)(*sums.astype(float)))
    np.testing.assert_allclose(single[:5], double[:5], rtol=1e-4)
    assert np.all(np.abs(single[5] - double[5]) <= 1e-4 * (np.abs(double[5]) + size * double[4]))


@pytest.mark.parametrize(("norm", "noise_std"), [(0.1, 3.0), (2.0, 1.0), (30.0, 2.0), (1.0, 20.0)])
def test_label_noise_shrinks_the_optimum(norm, noise_std):
    s = norm * GRID[:, None]
    label = expit(s + noise_std * GRID[None, :])
    best = minimize_scalar(
        lambda c: mean(np.logaddexp(0, c * s) - c * s * label), (0, 1), tol=1e-12
    )
    optimum, risk, *_ = means(0.0, 0.0, norm**2, noise_std)
    assert optimum == pytest.approx(best.x, rel=1e-5)
    assert risk == pytest.approx(best.fun, rel=1e-6)


def test_the_slope_keeps_its_digits_and_never_overflows():
    error, target = jnp.array([1e-20, -1e-20, 1e4, -1e4]), jnp.array([2.0, 2.0, -900.0, 900.0])
    tiny = 1e-20 * expit(2) * expit(-2)
    np.testing.assert_allclose(
        LOSS.slope(error, target, 0 * error, 0 * error), [tiny, -tiny, 1, -1], rounding(1e-7)
    )


def test_unknown_labels():
    with pytest.raises(ValueError, match="'soft' or 'sampled'"):
        hd.Logistic("hard")
