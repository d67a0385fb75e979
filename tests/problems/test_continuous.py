import jax
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import gamma

import hdline as hd
from tests.helpers import ACCURACY

pytestmark = pytest.mark.brief_runs

RULE = hd.Constant(0.5)


@pytest.mark.parametrize(("beta", "delta", "rate"), [(0.2, 0.5, 0.5), (0.9, 0.3, 15.0)])
@pytest.mark.thorough
def test_a_power_law_is_right_at_the_last_time_allowed(beta, delta, rate):
    curve = hd.predict(hd.problems.power_law(beta, delta), hd.Constant(rate), [1e12])
    # The Laplace transform of the initial risk's density, raised by the noise that returns.
    power, mean = 2 - beta - delta, (1 - beta) / (2 - beta)
    forcing = (1 - beta) / 2 * gamma(power) * (2e12 * rate) ** -power
    np.testing.assert_allclose(curve.risk, forcing / (1 - rate * mean / 2), rtol=ACCURACY)


def test_a_steep_density_in_single_precision(single_precision):
    curve = hd.predict(hd.problems.power_law(-5, 0), hd.Constant(0.5), [0.0])
    np.testing.assert_allclose(curve.risk, 6 / 7 / 2, rtol=1e-5)


def test_a_later_time_is_refused_unless_the_spectrum_has_a_gap():
    for problem in (hd.problems.power_law(0.2, 0.5), hd.problems.marchenko_pastur(1.0)):
        with pytest.raises(ValueError, match=r"at most 1e\+12"):
            hd.predict(problem, RULE, [1e15])
    assert hd.predict(hd.problems.marchenko_pastur(2.0, noise_std=1.0), RULE, [1e15]).ok


@pytest.mark.slow
def test_a_traced_later_time_is_invalid():
    curve = jax.jit(lambda t: hd.predict(hd.problems.power_law(0.2, 0.5), RULE, t[None]))(1e15)
    assert curve.status == hd.Status.invalid


@pytest.mark.parametrize(
    ("problem", "density", "ends"),
    [
        (hd.problems.power_law(0.5, 0.0), lambda x: 0.5 / np.sqrt(x), (0, 1)),
        (hd.problems.pareto(6.0), lambda x: 3 * (2 / 3) ** 3 / x**4, (2 / 3, np.inf)),
        (hd.problems.marchenko_pastur(1.0), lambda x: np.sqrt(4 / x - 1) / (2 * np.pi), (0, 4)),
    ],
)
def test_a_statistic_is_right_or_refused(problem, density, ends):
    def teacher_part(p):
        return hd.predict(problem, RULE, [0.0], statistics={"p": p}).statistics["p"][0, 1, 1]

    for p in (lambda x: x, lambda x: x**2, lambda x: np.exp(-30 * x**0.5), lambda x: 1 / (1 + x)):
        expected = quad(lambda x, p=p: p(x) * density(x), *ends, epsabs=0)[0]
        assert teacher_part(p) == pytest.approx(expected, rel=ACCURACY)
    for p in (lambda x: x > 0.8, lambda x: 1e-6 / ((x - 0.8) ** 2 + 1e-6)):
        with pytest.raises(ValueError, match="changes too sharply"):
            teacher_part(p)


def test_any_statistic_of_a_few_eigenvalues_is_exact():
    curve = hd.predict(hd.problems.two_level(), RULE, [0.0], statistics={"p": lambda x: x > 0.8})
    assert curve.statistics["p"][0, 1, 1] == pytest.approx(0.5)
