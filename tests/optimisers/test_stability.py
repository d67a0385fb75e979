"""Thresholds and stationary risks with memory, against closed forms and dense linear algebra."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from tests.helpers import by_precision, random_problem
from tests.optimisers import literal, own

pytestmark = pytest.mark.brief_runs

RTOL = by_precision(1e-9, 1e-3)
PAIRS = {
    "Nesterov with decay": (hd.SGD(1.0, 0.8, True, 0.2), lambda r: literal.sgd(r, 0.8, True, 0.2)),
    "a user's": (own.TwoPoint(1.0, 0.9), lambda r: own.two_point(r, 0.9)),
}


@given(st.floats(0.01, 0.999), st.integers(1, 1024))
def test_heavy_balls_threshold_on_equal_eigenvalues(m, batch):
    gamma = hd.theory.stability_threshold(hd.problems.isotropic(30), batch, hd.SGD(1.0, m))
    expected = 2 * batch * (1 - m**2) / (31 * (1 + m) + batch * (1 - m))
    assert gamma * batch / 30 == pytest.approx(expected, rel=RTOL)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("batch", [1, 200])
@pytest.mark.parametrize("is_table", [False, True])
def test_second_moments_start_to_grow_at_the_threshold(name, batch, is_table):
    optimiser, reference = PAIRS[name]
    if is_table:
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((30, 4)) * rng.pareto(3, (30, 1)) * [2, 1, 0.5, 0.3]
        problem, k = hd.DataProblem(rows, rows[:, 0]), rows.T @ rows / 30
        fourth = np.einsum("ra,rb,rc,rd->abcd", *[rows] * 4) / 30
    else:
        k = np.diag([2.0, 1.0, 0.3, 0.1])
        problem = random_problem(eigenvalues=np.diag(k))
        fourth = sum(np.einsum(f"{pairing}->abcd", k, k) for pairing in ("ab,cd", "ac,bd", "ad,bc"))
    rate = float(hd.theory.stability_threshold(problem, batch, optimiser)) * batch / 4
    margin = by_precision(1e-6, 1e-3)
    below, above = (
        literal.growth(reference(rate * factor), k, fourth.reshape(16, 16), batch)
        for factor in (1 - margin, 1 + margin)
    )
    assert below < 1 < above


@pytest.mark.parametrize("is_table", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("batch", [1, 512])
def test_the_status_changes_at_the_threshold(is_table, batch):
    rows = np.random.default_rng(0).standard_normal((200, 40))
    problem = hd.DataProblem(rows, rows[:, 0]) if is_table else random_problem(40)
    rate = float(hd.theory.stability_threshold(problem, batch, hd.SGD(1.0, 0.9))) * batch / 40
    below, above = (
        hd.predict(problem, hd.SGD(factor * rate, 0.9), steps=np.arange(100), batch_size=batch)
        for factor in (0.999, 1.001)
    )
    assert below.status in (hd.Status.ok, hd.Status.untrusted)
    assert above.status == hd.Status.diverged


@pytest.mark.parametrize(
    ("optimiser", "reference"),
    [
        (hd.SGD(0.02, 0.9), literal.sgd(0.02, 0.9)),
        (
            hd.SGD(0.05, 0.7, True, 0.3, average=hd.Ema(0.9)),
            literal.sgd(0.05, 0.7, True, 0.3, lambda k: 0.1),
        ),
    ],
)
def test_the_stationary_risk_is_where_the_exact_recursion_ends(optimiser, reference):
    problem = random_problem(noise_std=0.5, eigenvalues=np.array([0, 0.3, 0.5, 1, 1, 2.0]))
    expected = literal.exact_excess(reference, problem, 3, [1500])[0] + 0.125
    assert hd.theory.stationary_risk(problem, optimiser, 3) == pytest.approx(expected, rel=RTOL)


def test_the_threshold_has_a_gradient_in_the_momentum():
    problem = hd.problems.isotropic(30).limit()
    slope = jax.grad(lambda m: hd.theory.stability_threshold(problem, 1, hd.SGD(1.0, m)))(0.9)
    assert slope == pytest.approx(-2, rel=1e-3)  # In the limit it is 2(1 − m)/κ.


@pytest.mark.parametrize("optimiser", [hd.Dana(0.1, 0.01), hd.ScheduleFree(0.1)])
def test_an_update_that_changes_has_no_threshold(optimiser):
    with pytest.raises(ValueError, match="changes from step to step"):
        hd.theory.stability_threshold(random_problem(), 1, optimiser)
