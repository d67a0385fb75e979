"""Each law, against `predict`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import cumulative_simpson, simpson, solve_ivp

import hdline as hd
from hdline import theory
from tests.helpers import ACCURACY, DEPTH, by_precision, random_problem, rounding

pytestmark = pytest.mark.brief_runs

RULE = hd.AdaGradNorm(1.0, 1.0)


def test_the_risk_solves_the_volterra_equation():
    problem, times = random_problem(noise_std=0.5).limit(), np.linspace(0, 6, 601)
    curve = hd.predict(problem, RULE, times)
    clock = cumulative_simpson(curve.step_size, x=times, initial=0)
    fed_back = curve.step_size**2 * theory.volterra_kernel(problem, clock[-1] - clock) * curve.risk
    risk = 0.125 + theory.volterra_forcing(problem, clock[-1]) + simpson(fed_back, x=times)
    assert curve.risk[-1] == pytest.approx(float(risk), rel=1e-5)


@given(st.integers(1, 8), st.integers(1, 50), st.integers(0, 1000))
def test_the_threshold_is_where_the_exact_recursion_has_radius_one(d, batch, seed):
    lam = 10 ** np.random.default_rng(seed).uniform(-3, 3, 8) * (np.arange(8) < d)
    problem = random_problem(eigenvalues=lam)
    rate = float(theory.stability_threshold(problem, batch)) / 8 * lam
    step = np.diag(1 - 2 * batch * rate + batch * (batch + 1) * rate**2) + batch * np.outer(
        rate, rate
    )
    assert np.linalg.eigvalsh(step[:d, :d]).max() == pytest.approx(1, abs=rounding(1e-12))
    assert theory.stability_threshold(problem.limit(), batch) == pytest.approx(2 / lam.mean())


def test_the_threshold_can_be_differentiated():
    def threshold(batch):
        return theory.stability_threshold(hd.problems.isotropic(10), batch)

    assert jax.grad(threshold)(5.0) == pytest.approx(-20 / 16**2)


@pytest.mark.parametrize("limit", [False, True])
def test_a_constant_rate_settles_at_the_stationary_risk(limit):
    problem = random_problem(noise_std=0.5)
    problem = problem.limit() if limit else problem
    rate = 0.8 * theory.stability_threshold(problem, 20)
    curve = hd.predict(problem, hd.Constant(rate), [1e6], batch_size=20)
    expected = theory.stationary_risk(problem, np.array([1, 1.3]) * rate, 20)
    np.testing.assert_allclose(expected, [curve.risk[0], np.inf], rtol=1e-5)


@pytest.mark.thorough
def test_risk_and_distance_turn_where_the_step_size_crosses_their_thresholds():
    problem, times = hd.problems.two_level(low=0.1, noise_std=0.3), np.linspace(0, 9, 901)
    rule = hd.schedules.Warmup(4.0, 10.0)
    curve, limits = (
        hd.predict(problem, rule, times),
        theory.descent_thresholds(problem, rule, times),
    )
    for values, threshold in ((curve.risk, limits.risk), (curve.distance_sq, limits.distance)):
        crossing = np.argmax(curve.step_size > threshold)
        assert 0 < crossing < 900
        assert abs(np.argmin(values) - crossing) <= 1


def test_isotropic_adagrad_is_a_scalar_equation():
    def rates(t, state):
        gamma = 2 / np.sqrt(0.25 + 2 * state[1])
        return (gamma**2 - 2 * gamma) * state[0], state[0]

    times = np.linspace(0, 10, 11)
    expected = solve_ivp(rates, (0, 10), [0.5, 0], t_eval=times, rtol=1e-10, atol=1e-16).y[0]
    curve = hd.predict(hd.problems.isotropic(), hd.AdaGradNorm(0.5, 2.0), times)
    np.testing.assert_allclose(curve.risk, expected, rtol=ACCURACY)


@given(st.floats(-3, 2), st.floats(-2, 2), st.integers(0, 1000))
def test_adagrad_keeps_its_invariant_and_ends_at_its_limit_within_the_bounds(log_b, log_eta, seed):
    lam = np.append(np.random.default_rng(seed).uniform(0.1, 3, 30), 0)
    problem, rule = random_problem(eigenvalues=lam).limit(), hd.AdaGradNorm(10**log_b, 10**log_eta)
    curve = hd.predict(problem, rule, [0, 0.1, 1, 10, 1e9])
    u, kappa = 1 / np.asarray(curve.step_size), lam.mean()
    gained = rule.eta**2 / kappa * 4 * (u - u[0])
    lost = curve.distance_sq[0] - curve.distance_sq + 2 * rule.eta**2 * np.log(u / u[0])
    lost_digits = rounding(0) * rule.eta**2 / kappa * u[0]  # In u − u₀.
    np.testing.assert_allclose(
        gained, lost, ACCURACY, ACCURACY / 10 * curve.distance_sq[0] + lost_digits
    )
    limit, (lower, upper) = (
        theory.adagrad_limit(problem, rule),
        theory.adagrad_bounds(problem, rule),
    )
    assert curve.step_size[-1] == pytest.approx(float(limit), rel=ACCURACY)
    assert 0 <= lower <= limit <= upper
    assert (lower > 0) == (rule.eta / rule.b < 2 / kappa)


@pytest.mark.thorough
def test_the_lower_bound_holds_for_a_loss_that_is_not_quadratic():
    def bent(x, x_star, noise):  # Its curvature lies between 1 and 2.
        return (x - x_star) ** 2 / 2 + jax.numpy.sqrt(1 + (x - x_star) ** 2) - 1

    problem = hd.problems.two_level(loss=hd.CustomLoss(bent), teacher_norm=3.0)
    rule = hd.AdaGradNorm(3.0, 1.0)
    bound = theory.adagrad_lower_bound(problem, rule, smoothness=2.0, secant=1.0)
    assert bound == pytest.approx(1 / (3 + 0.75 * 4 * 9 / (4 * 0.5)))
    assert hd.predict(problem, rule, [1e4]).step_size[0] > bound


def test_with_noise_adagrad_decays_like_one_over_root_t():
    problem = random_problem(noise_std=0.5).limit()
    step_size = hd.predict(problem, RULE, [1e9]).step_size
    np.testing.assert_allclose(
        step_size, theory.adagrad_with_noise(problem, RULE, [1e9]), rtol=2e-4
    )


@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize(
    ("beta", "delta"),
    [(0.2, 0.0), (0.2, 0.3), (0.2, 0.7), (0.2, 0.9), (0.2, 1.2), (0.2, 1.6), (0.7, 0.8), (-1, 1.5)],
)
def test_table_one(beta, delta, adaptive):
    problem = hd.problems.power_law(beta, delta)
    curve = hd.predict(problem, RULE if adaptive else hd.Constant(1.0), [1e8, 1e9])
    slopes = np.diff(np.log10([curve.step_size, curve.risk])).ravel()
    expected = theory.power_law_exponents(beta, delta, adaptive=adaptive)
    np.testing.assert_allclose(slopes, expected, atol=0.01)
    assert np.isinf(curve.distance_sq[0]) == (beta + delta >= 1)


def test_at_the_boundary_of_table_one_the_step_size_falls_like_one_over_log_t():
    curve = hd.predict(hd.problems.power_law(0.2, 0.8), RULE, [1e5, 1e7, 1e9])
    first, second = np.diff(1 / curve.step_size)
    assert second == pytest.approx(first, rel=0.05)


@pytest.mark.parametrize("low", [0.5, 0.125, 1 / 32])
@pytest.mark.thorough
def test_line_search_reaches_its_limit_and_polyak_is_constant(low):
    problem, times = hd.problems.two_level(low=low), np.geomspace(1e-2, 1e5, 50)
    curve = hd.predict(problem, hd.LineSearch(), times)
    searched = by_precision(curve.step_size, curve.step_size[curve.risk >= DEPTH * curve.risk[0]])
    bound = theory.line_search_lower_bound(problem)
    assert np.all(searched >= bound)
    assert searched[-1] <= 2 * bound
    assert searched[-1] == pytest.approx(float(theory.line_search_limit(1.0, low)), rel=1e-5)
    polyak = hd.predict(problem, hd.Polyak(), times).step_size
    np.testing.assert_allclose(polyak, 2 / (1 + low), rounding(1e-7))


def test_the_two_eigenvalue_limit_has_its_known_value():
    assert theory.line_search_limit(1.0, 0.5) == pytest.approx(1.16775006)


def test_a_law_refuses_what_it_does_not_cover():
    with pytest.raises(ValueError, match="for LeastSquares, not Logistic"):
        theory.stability_threshold(random_problem(loss=hd.Logistic()))
    with pytest.raises(ValueError, match="without noise"):
        theory.adagrad_limit(random_problem(noise_std=1.0), RULE)


def test_adagrad_with_no_eta_stays_where_it_is():
    problem, rule = random_problem(), hd.AdaGradNorm(1.0, 0.0)
    curve = hd.predict(problem, rule, [0, 0.1, 1, 10, 1e9])
    assert curve.ok
    np.testing.assert_allclose(curve.risk, curve.risk[0], rtol=rounding(1e-12))
    laws = theory.adagrad_limit(problem, rule), *theory.adagrad_bounds(problem, rule)
    np.testing.assert_array_equal(laws, 0)
