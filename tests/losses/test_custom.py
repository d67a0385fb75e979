import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hdline as hd
from tests.helpers import ACCURACY, assert_curves_close, bare, by_precision, random_problem

pytestmark = pytest.mark.brief_runs

RULE, TIMES = hd.AdaGradNorm(0.5, 1.0), np.array([0, 0.1, 1, 3, 10, 30])
SLOW = pytest.mark.slow


class Absolute(hd.AbstractLoss):
    def slope(self, error, target, noise, chance):
        return jnp.sign(error - noise)

    def risk(self, law):
        return jnp.sqrt(2 / jnp.pi * (law.ee + law.noise_std**2))

    def fisher(self, law):
        return jnp.ones(())


def absolute(x, x_star, noise):
    return jnp.abs(x - x_star - noise)


def huber(x, x_star, noise):
    return optax.huber_loss(x, x_star + noise, delta=0.3)


def phase(x, x_star, noise):
    return (jnp.abs(x) - jnp.abs(x_star)) ** 2 / 2


def logistic(x, x_star, noise):
    return jax.nn.softplus(x) - x * jax.nn.sigmoid(x_star + noise)


def doubled_noise(x, x_star, noise):
    return jnp.abs(x - x_star - 2 * noise)


def problem(loss, noise_std, norm=1.0, lean=0.5):
    base = random_problem(300)
    teacher, start = norm * np.asarray(base.teacher), np.asarray(base.start)
    start = None if lean is None else start + lean * teacher
    return hd.Problem(loss, base.eigenvalues, teacher, start, noise_std)


@pytest.mark.parametrize(
    ("f", "closed_form", "settings", "rtol"),
    [
        pytest.param(absolute, Absolute(), (0.5,), 1e-5, marks=pytest.mark.thorough),
        (huber, hd.Huber(0.3), (0.2,), 1e-5),
        (huber, hd.Huber(0.3), (0.0, 100.0), 1e-5),
        pytest.param(phase, hd.PhaseRetrieval(), (0.0,), 1e-3, marks=pytest.mark.thorough),
        pytest.param(
            phase, hd.PhaseRetrieval(), (0.0, 1.0, -0.5), 1e-3, marks=pytest.mark.thorough
        ),
        pytest.param(logistic, hd.Logistic(), (0.0, 1.0, None), 1e-5, marks=SLOW),
        pytest.param(logistic, hd.Logistic(), (1.0, 2.0), 1e-5, marks=SLOW),
        pytest.param(logistic, hd.Logistic(), (0.0, 30.0), 1e-5, marks=SLOW),
        pytest.param(logistic, hd.Logistic(), (0.0, 0.0), 1e-5, marks=SLOW),
    ],
)
@pytest.mark.parametrize("limit", [True, pytest.param(False, marks=SLOW)])
def test_a_custom_loss_matches_its_closed_form(f, closed_form, settings, rtol, limit):
    problems = (problem(loss, *settings) for loss in (hd.CustomLoss(f), closed_form))
    custom, exact = (bare(p.limit() if limit else p, RULE, TIMES) for p in problems)
    assert_curves_close(custom, exact, max(rtol, ACCURACY), depth=by_precision(1e-10, 1e-5))


@pytest.mark.thorough
def test_noise_that_is_not_on_the_label():
    custom = bare(problem(hd.CustomLoss(doubled_noise), 0.1).limit(), RULE, TIMES)
    assert_curves_close(custom, bare(problem(Absolute(), 0.2).limit(), RULE, TIMES), 1e-3)


def test_a_hinge_has_kinks_that_depend_on_the_label():
    loss = hd.CustomLoss(lambda x, x_star, noise: jnp.maximum(0, 1 - x * jnp.sign(x_star)))
    # The output is independent of the target, with variance 4.
    law = hd.Gaussian(*jnp.array([5.0, -1.0, 1.0, 0.0, 1.0]))
    assert loss.fisher(law) == pytest.approx(stats.norm.cdf(0.5), rel=by_precision(1e-6, 1e-3))
    assert loss.drift(law)[0] == pytest.approx(stats.norm.pdf(0.5) / 2, rel=ACCURACY)


@pytest.mark.thorough
def test_a_kink_that_cannot_be_placed_is_refused():
    loss = hd.CustomLoss(lambda x, x_star, noise: jnp.abs(x**3 - x_star - noise) ** 0.6)
    with pytest.raises(ValueError, match="cannot get three digits"):
        bare(problem(loss, 0.1).limit(), RULE, TIMES)


@given(st.floats(-12, 6), st.floats(-2, 2))
def test_huber_matches_brute_force(log_variance, log_threshold):
    loss, z = hd.Huber(10**log_threshold), np.linspace(-9, 9, 400_001)
    residual, weights = 10 ** (log_variance / 2) * z, stats.norm.pdf(z) * (z[1] - z[0])
    law = hd.Gaussian(*jnp.array([10**log_variance, 0, 0, 0, 1]))
    value = optax.huber_loss(residual, delta=loss.threshold)
    slope = np.clip(residual, -loss.threshold, loss.threshold)
    np.testing.assert_allclose(loss.risk(law), weights @ value, rtol=1e-6)
    np.testing.assert_allclose(loss.fisher(law), weights @ slope**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (3, "must be a function"),
        (lambda x, x_star, noise: jnp.stack([x, x]), "one number"),
        (lambda x, x_star, noise: jnp.log(x), "must be finite"),
    ],
)
def test_a_bad_function_is_named(f, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hd.CustomLoss(f)
