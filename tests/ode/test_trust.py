import jax
import numpy as np
import pytest

import hdline as hd
from tests.helpers import standard_error, thorough

TIMES = np.append(0, np.geomspace(0.02, 20, 15))
ADAGRAD = hd.AdaGradNorm(0.3, 1.0)
SPIKED = hd.problems.two_level(200, high=170, low=0.17, fraction=0.005, noise_std=0.1)
OUTLIER = hd.problems.two_level(1000, high=100, low=1, fraction=0.001)
SADDLE = hd.problems.isotropic(1000, loss=hd.PhaseRetrieval(), start_norm=1.0)
CASES = {
    "tiny d": (hd.problems.isotropic(3), ADAGRAD, True),
    "dominant eigenvalue": (SPIKED, ADAGRAD, True),
    "tiny r0": (hd.problems.isotropic(50), hd.DoG(1e-2, 0.01), True),
    "line search on an outlier": (OUTLIER, hd.LineSearch(), True),
    "saddle": (SADDLE, hd.Constant(0.5), True),
    "wide": (hd.problems.isotropic(200), ADAGRAD, False),
    "wide, from the optimum": (
        hd.problems.isotropic(200, teacher_norm=0, noise_std=1),
        ADAGRAD,
        False,
    ),
    "exact at any d": (hd.problems.isotropic(3, noise_std=1.0), hd.Constant(0.3), False),
}


@pytest.mark.parametrize("name", thorough(CASES, "dominant eigenvalue", "wide", "exact at any d"))
def test_the_status_says_whether_real_sgd_is_far_off(name):
    problem, rule, far_off = CASES[name]
    curve = hd.predict(problem, rule, TIMES)
    runs = np.asarray(
        hd.simulate(problem, rule, TIMES, key=jax.random.key(0), runs=400).excess_risk
    )
    gap = np.abs(curve.excess_risk - runs.mean(0)) - 3 * standard_error(runs)
    assert np.any(gap > 0.25 * runs.mean(0)) == far_off
    assert curve.status == (hd.Status.untrusted if far_off else hd.Status.ok)
    assert ("Use simulate" in curve.message) == far_off


def test_the_limit_is_taken_as_asked_for():
    assert hd.predict(SPIKED.limit(), ADAGRAD, TIMES).ok
