import numpy as np
import pytest
from scipy import special

import hdline as hd
from hdline import problems, theory
from tests.helpers import by_precision, rounding

pytestmark = pytest.mark.brief_runs

X = np.geomspace(1e-2, 1e10, 25)
CLOSE = {"rtol": rounding(1e-6), "atol": by_precision(0, 1e-35)}  # Near there, float32 underflows.


@pytest.mark.parametrize(("beta", "delta"), [(0.2, 0.3), (0.2, 0.8), (0.9, 1.05), (-2, 0)])
def test_a_continuous_power_law_has_its_incomplete_gamma_functions(beta, delta):
    def expected(power):
        return (1 - beta) * special.gamma(power) * special.gammainc(power, 2 * X) / (2 * X) ** power

    problem = problems.power_law(beta, delta)
    forcing, kernel = theory.volterra_forcing(problem, X), theory.volterra_kernel(problem, X)
    np.testing.assert_allclose(forcing, expected(2 - beta - delta) / 2, **CLOSE)
    np.testing.assert_allclose(kernel, expected(3 - beta), **CLOSE)


@pytest.mark.parametrize("ratio", [0.01, 0.5, 0.999, 1.0, 3.0])
def test_marchenko_pastur_has_its_bessel_function(ratio):
    x = np.geomspace(1e-2, min(2e8, 25 / ((1 - ratio**0.5) ** 2 + 1e-30)), 25)
    z = 4 * x * ratio**0.5
    expected = special.i1e(z) / z * np.exp(-2 * x * (1 - ratio**0.5) ** 2)
    forcing = theory.volterra_forcing(problems.marchenko_pastur(ratio), x)
    np.testing.assert_allclose(forcing, expected, **CLOSE)


@pytest.mark.parametrize("exponent", [4, 6, 50])
def test_pareto_has_its_exponential_integral(exponent):
    lowest, x = 1 - 2 / exponent, np.append(0, np.geomspace(1e-8, 25, 25))
    expected = exponent / 4 * lowest * special.expn(exponent // 2, 2 * lowest * x)
    forcing = theory.volterra_forcing(problems.pareto(exponent), x)
    np.testing.assert_allclose(forcing, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "family",
    [
        lambda d: problems.pareto(7.5, d=d, start_norm=2.0, overlap=0.3),
        lambda d: problems.marchenko_pastur(2.0, d=d, noise_std=0.5),
        lambda d: problems.power_law(0.2, 0.3, d=d),
        pytest.param(
            lambda d: problems.two_level(d, fraction=0.3, loss=hd.Logistic(), start_norm=1.0),
            marks=pytest.mark.thorough,
        ),
    ],
)
@pytest.mark.thorough
def test_a_large_d_is_close_to_the_continuous_spectrum(family):
    finite, continuous = (
        hd.predict(family(d).limit(), hd.AdaGradNorm(1.0, 1.0), [0, 1, 10]) for d in (10**5, None)
    )
    np.testing.assert_allclose(finite.risk, continuous.risk, rtol=3e-3)
    assert continuous.steps is None
    assert continuous.learning_rate is None


@pytest.mark.parametrize("d", [7, None])
def test_the_start_has_its_norm_and_overlap(d):
    problem = problems.pareto(3.0, d=d, teacher_norm=3.0, start_norm=2.0, overlap=-0.25)
    vectors = np.stack([problem.start, problem.teacher])
    np.testing.assert_allclose(vectors @ vectors.T, [[4, -1.5], [-1.5, 9]], rounding(1e-7))


@pytest.mark.parametrize("v", [8, 60])
def test_power_law_features_is_the_projected_model(v):
    problem = problems.power_law_features(0.7, 0.4, d=12, v=v, seed=3, noise_std=0.1)
    ranks = np.arange(1.0, v + 1)
    features = ranks[:, None] ** -0.7 * np.random.default_rng(3).standard_normal((v, 12)) / 12**0.5
    target = ranks**-1.1
    best = np.linalg.lstsq(features, target)[0]
    np.testing.assert_allclose(
        problem.eigenvalues, np.linalg.eigvalsh(features.T @ features)[::-1], atol=1e-12
    )
    assert problem.noise_std**2 == pytest.approx(0.01 + np.sum((target - features @ best) ** 2))
    assert problem.eigenvalues @ problem.teacher**2 == pytest.approx(np.sum((features @ best) ** 2))


def test_a_statistic_that_would_be_infinite_is_refused():
    with pytest.raises(ValueError, match="must vanish at λ = 0"):
        hd.predict(problems.power_law(0.2, 1.0), hd.Polyak(), [1], statistics={"p": lambda lam: 1})
