"""`predict` with its default settings, against closed forms and every mode solved finely."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from tests.helpers import (
    ACCURACY,
    DEPTH,
    DOUBLE_ONLY,
    assert_curves_close,
    bare,
    by_precision,
    random_problem,
    rounding,
    thorough,
)
from tests.reference import Reference

D = 1500
RANKS = np.arange(1.0, D + 1)
POWER_LAW = RANKS**-1.2 / np.mean(RANKS**-1.2)
UNIFORM = np.linspace(0.01, 2, D)
TEACHER, START = np.random.default_rng(1).standard_normal((2, D)) / np.sqrt(D)
ADAGRAD = hd.AdaGradNorm(1.0, 1.0)
TIMES = np.concatenate([[0], np.geomspace(1e-3, 1e9, 240)])


def case(lam, teacher=TEACHER, start=START, noise=0.0, rule=ADAGRAD, batch=1, loss=None):
    return (loss or hd.LeastSquares(), lam, teacher, start, noise), rule, batch


def near_threshold(lam, batch):
    low, high = 0.0, 2 * D / ((batch + 1) * lam.max())
    for _ in range(60):
        middle = (low + high) / 2
        stable = np.sum(middle * lam / (2 * D - (batch + 1) * middle * lam)) < 1
        low, high = (middle, high) if stable else (low, middle)
    return hd.Constant(0.99 * low)


def scaled(k, x):
    rule = hd.AdaGradNorm(k * x, x)
    return case(k * POWER_LAW, x * TEACHER, x * START, 0.01 * np.sqrt(k) * x, rule)


def logistic(norm, noise=0.0, start=None):
    rule = hd.AdaGradNorm(0.3, float(norm))
    return case(UNIFORM, norm * TEACHER, start, noise, rule, loss=hd.Logistic())


CASES = {
    "power law": case(POWER_LAW),
    "noise": case(POWER_LAW, noise=0.5),
    "faint noise": case(UNIFORM, noise=1e-3, rule=hd.Constant(1.0)),
    "zero eigenvalues": case(np.where(RANKS % 3 == 0, 0, UNIFORM)),
    "outlier": case(np.append(UNIFORM[1:], 1e4)),
    "six decades": case(np.geomspace(1e-6, 1, D)),
    "one mode, tiny rate": case(UNIFORM, 1.0 * (RANKS == 700), None, rule=hd.Constant(1e-6)),
    "one band, tiny rate": case(UNIFORM, TEACHER * (RANKS // 300 == 3), None, 0, hd.Constant(1e-7)),
    "large batch": case(UNIFORM, rule=near_threshold(UNIFORM, 30 * D), batch=30 * D),
    "tiny b": case(UNIFORM, rule=hd.AdaGradNorm(1e-4, 1.0)),
    "at the teacher": case(UNIFORM, start=TEACHER, noise=1.0),
    "zero teacher": case(UNIFORM, teacher=0 * TEACHER),
    "small K and teacher": scaled(1e-6, 1e-6),
    "large K and teacher": scaled(1e6, 1e6),
    "small K, large teacher": scaled(1e-6, 1e6),
    "logistic": logistic(1, start=START),
    "logistic, norm 30": logistic(30),
    "logistic, noise": logistic(6, noise=1.0),
    "logistic, zero teacher": case(UNIFORM, teacher=0 * TEACHER, loss=hd.Logistic()),
    "fifteen decades": case(np.geomspace(1e-15, 1, D)),
}


def run(name, limit, **options):
    arguments, rule, batch = CASES[name]
    problem = hd.Problem(*arguments)
    rule = jax.tree.map(lambda x: np.asarray(x, jax.numpy.result_type(float)), rule)
    return bare(problem.limit() if limit else problem, rule, TIMES, batch_size=batch, **options)


LIMITS = [False, pytest.param(True, marks=pytest.mark.slow)]
SQUARES = [name for name in CASES if "logistic" not in name]


@pytest.mark.parametrize("name", thorough(CASES, *SQUARES))
@pytest.mark.parametrize("limit", LIMITS)
@DOUBLE_ONLY
def test_five_digits_in_double_precision(name, limit):
    assert_curves_close(run(name, limit), run(name, limit, compress=False, rtol=1e-8), 1e-5, 1e-20)


@pytest.mark.parametrize(
    "name", thorough([name for name in CASES if name != "fifteen decades"], *SQUARES)
)
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.thorough
def test_three_digits_in_single_precision(name, limit):
    with jax.enable_x64(False):
        curve = run(name, limit)
    assert curve.risk.dtype == np.float32
    with jax.enable_x64(True):
        assert_curves_close(curve, run(name, limit), 1e-3, 1e-8)


@pytest.mark.parametrize("limit", [False, True])
@pytest.mark.parametrize(
    ("loss", "name", "noise"),
    [
        (hd.LeastSquares(), "squares", 0.5),
        (hd.Logistic(), "logistic", 0.0),
        pytest.param(hd.Logistic(), "logistic", 0.5, marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_matches_the_literal_ode(loss, name, noise, limit):
    problem = random_problem(300, loss, noise)
    problem, times = problem.limit() if limit else problem, [0, 0.004, 0.5, 6.8, 6.83, 12]
    curve = bare(problem, ADAGRAD, times, batch_size=2)
    expected = Reference(problem, ADAGRAD, name, batch_size=2).ode(times)
    np.testing.assert_allclose([curve.risk, curve.step_size, curve.distance_sq], expected, 1e-5)


@given(st.floats(1e-3, 1.9), st.floats(0, 2), st.floats(-3, 3))
def test_isotropic_limit_is_one_exponential(gamma, noise, log_norm):
    norm, rate = 10**log_norm, gamma * (2 - gamma)
    times = np.linspace(0, -np.log(DEPTH) / rate, 30)
    problem = hd.problems.isotropic(noise_std=noise, teacher_norm=norm)
    settled = gamma * noise**2 / (2 - gamma)
    expected = -settled * np.expm1(-rate * times) + norm**2 * np.exp(-rate * times)
    curve = bare(problem, hd.Constant(gamma), times)
    np.testing.assert_allclose(curve.distance_sq, expected, rtol=ACCURACY)


@given(st.integers(1, 40), st.integers(1, 100), st.floats(0.01, 0.99))
def test_isotropic_finite_d_is_a_geometric_sequence(d, batch, share):
    gamma, steps = share * 2 * d / (d + batch + 1), np.array([0, 1, 2, 7, 10])
    factor = 1 - 2 * gamma * batch / d + gamma**2 * batch * (d + batch + 1) / d**2
    problem = hd.problems.isotropic(d)
    curve = bare(problem, hd.Constant(gamma), steps * batch / d, batch_size=batch)
    np.testing.assert_array_equal(curve.steps, steps)
    floor = by_precision(0, 2 * np.finfo(np.float32).eps ** 2)  # Where the squared error stops.
    np.testing.assert_allclose(curve.risk, factor**steps / 2, by_precision(1e-9, ACCURACY), floor)
    np.testing.assert_allclose(curve.learning_rate, gamma * batch / d, rounding(1e-7))


@pytest.mark.parametrize(
    "loss", [hd.LeastSquares(), pytest.param(hd.Logistic(), marks=pytest.mark.slow)]
)
def test_the_optimum_is_a_fixed_point(loss):
    curve = bare(hd.Problem(loss, UNIFORM, TEACHER, TEACHER), ADAGRAD, TIMES)
    assert curve.ok
    np.testing.assert_array_equal(curve.excess_risk, 0)
    np.testing.assert_array_equal(curve.step_size, 1)


@pytest.mark.thorough
def test_a_zero_covariance_never_moves():
    curve = bare(hd.Problem(hd.LeastSquares(), 0 * UNIFORM, TEACHER), ADAGRAD, TIMES)
    np.testing.assert_allclose(curve.distance_sq, TEACHER @ TEACHER, rounding(1e-7))


def test_a_noiseless_run_rests_at_the_rounding_floor():
    curve = bare(hd.problems.isotropic(), hd.Constant(1.0), [1e3, 1e9])
    assert curve.ok
    assert np.all((curve.risk > 0) & (curve.risk < by_precision(1e-30, 1e-13)))
