"""The interface of `predict`: transformations, statistics, statuses and errors."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hdline as hd
from hdline.dynamics.inputs import compressed_source
from tests.helpers import (
    ACCURACY,
    assert_curves_close,
    bare,
    by_precision,
    random_problem,
    rounding,
)

pytestmark = pytest.mark.brief_runs

RULE = hd.AdaGradNorm(1.0, 1.0)
TIMES = np.array([0, 0.5, 3, 30, 100])


def test_jit_with_a_traced_problem():
    problem = random_problem(200, noise_std=0.1)
    assert_curves_close(jax.jit(hd.predict)(problem, RULE, TIMES), bare(problem, RULE, TIMES), 1e-5)


def test_a_new_d_or_value_compiles_nothing(compilations):
    bare(random_problem(100), RULE, TIMES)
    assert compilations
    compilations.clear()
    for d in (20, 3000, 100_000):
        problem = random_problem(d, noise_std=1 / d)
        bare(problem, hd.AdaGradNorm(d, 0.3), d * TIMES, batch_size=d // 10, rtol=ACCURACY / 100)
    assert not compilations


def test_an_edited_problem_is_not_answered_from_the_cache():
    problem = random_problem(100)
    before = bare(problem, RULE, TIMES)
    doubled = eqx.tree_at(lambda p: p.eigenvalues, problem, 2 * problem.eigenvalues)
    assert bare(doubled, RULE, TIMES).risk[0] == pytest.approx(2 * before.risk[0])

    mutable = np.array(problem.eigenvalues)
    edited = eqx.tree_at(lambda p: p.eigenvalues, problem, mutable)
    bare(edited, RULE, TIMES)
    mutable *= 3
    assert bare(edited, RULE, TIMES).risk[0] == pytest.approx(3 * before.risk[0])


@pytest.mark.parametrize("limit", [False, True])
def test_bad_members_of_a_batch_leave_the_others_alone(limit):
    problem = random_problem(100, noise_std=0.1)
    problem = problem.limit() if limit else problem
    rates = jnp.array([0.5, 50.0, -1.0, jnp.nan, by_precision(1e200, 1e30)])
    curves = jax.vmap(lambda rate: bare(problem, hd.Constant(rate), TIMES))(rates)
    alone = bare(problem, hd.Constant(0.5), TIMES)
    np.testing.assert_allclose(curves.risk[0], alone.risk, rtol=rounding(1e-10))
    np.testing.assert_array_equal(curves.status == hd.Status.diverged, [0, 1, 0, 0, 1])
    np.testing.assert_array_equal(curves.status == hd.Status.invalid, [0, 0, 1, 1, 0])
    assert curves.risk[1, 0] == pytest.approx(alone.risk[0])
    assert np.all(curves.risk[1, 2:] == np.inf)
    assert np.all(np.isnan(curves.risk[2:4]))
    assert curves.message.startswith("1 ok; 2 diverged")


def test_a_problem_and_its_limit_never_share_a_program():
    problem = random_problem(100)
    finite, limit = (
        jax.tree.structure(compressed_source(p, RULE, 1)) for p in (problem, problem.limit())
    )
    assert finite != limit


@pytest.mark.parametrize("batch", [1, 50])
def test_the_status_changes_at_the_threshold(batch):
    problem, threshold = hd.problems.isotropic(100), 200 / (101 + batch)
    below, above = (
        bare(problem, hd.Constant(factor * threshold), TIMES, batch_size=batch)
        for factor in (0.999, 1.001)
    )
    assert below.ok
    assert above.status == hd.Status.diverged


def test_bad_traced_arrays_and_times_set_the_status():
    @jax.jit
    def status(eigenvalues, times):
        problem = hd.Problem(hd.LeastSquares(), eigenvalues, np.ones(2)).limit()
        return bare(problem, RULE, times).status

    good = jnp.array([1.0, 2.0])
    assert status(good, good) == hd.Status.ok
    for bad in ((-good, good), (good * jnp.nan, good), (good, good[::-1]), (good, -good)):
        assert status(*bad) == hd.Status.invalid


def test_gradients_match_the_closed_form():
    def log_risk(gamma, adjoint=None):
        curve = bare(hd.problems.isotropic(), hd.Constant(gamma), [5.0], adjoint=adjoint)
        return jnp.log(curve.risk[0])

    assert jax.grad(log_risk)(0.3) == pytest.approx(5 * (2 * 0.3 - 2), rel=1e-5)
    assert jax.jacfwd(log_risk)(0.3, diffrax.ForwardMode()) == pytest.approx(-7, rel=1e-5)


@pytest.mark.thorough
def test_statistics_survive_compression_even_if_they_are_not_smooth():
    problem = random_problem(3000, noise_std=0.3)
    lam = np.asarray(problem.eigenvalues)
    statistics = {
        "covariance": lambda lam: lam,
        "band": lambda lam: (lam > 0.7) & (lam < 0.75),
        "resolvent": lambda lam: 1 / (lam - (1 + 0.01j)),
        "gram": lambda lam: 1,
    }
    curve = bare(problem, RULE, TIMES, statistics=statistics)
    modes = bare(problem, RULE, TIMES, modes=True).modes
    start = np.stack([problem.start, problem.teacher], axis=1)
    np.testing.assert_allclose(
        modes[0], 3000 * start[:, :, None] * start[:, None], atol=rounding(1e-12)
    )
    for name, p in statistics.items():
        expected = np.einsum("i,tiab->tab", p(lam) * np.ones(3000), modes) / 3000
        np.testing.assert_allclose(curve.statistics[name], expected, rtol=ACCURACY, err_msg=name)
    difference = np.einsum("tab,a,b->t", curve.statistics["covariance"], [1, -1], [1, -1])
    np.testing.assert_allclose(difference / 2, curve.excess_risk, rtol=rounding(1e-9))


def test_time_zero_alone():
    curve = bare(hd.problems.isotropic(10).limit(), RULE, [0])
    np.testing.assert_allclose([curve.risk, curve.step_size], [[0.5], [1.0]])
    assert "final risk: 0.5" in repr(curve)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": [2.0, 1.0]}, r"sorted.*times\[1\] = 1.0"),
        ({"times": [-1.0]}, "times must be non-negative"),
        ({"times": [1.0, np.nan]}, r"times\[1\] is nan"),
        ({"times": []}, "non-empty"),
        ({"times": [[1.0]]}, r"shape \(1, 1\)"),
        ({"times": ["1"]}, "real numbers"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"rtol": 0.0}, "rtol must be between"),
        ({"rule": hd.Constant([1.0, 2.0])}, "single number.*vmap"),
        ({"rule": 0.1}, "rule must be something like"),
        ({"solver": "tsit5"}, "solver must be something like"),
        ({"statistics": [np.sqrt]}, "statistics must map names"),
        ({"statistics": {"p": lambda lam: 1 / (lam - 1)}}, "not finite at the eigenvalue 1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"problem": hd.problems.isotropic(4), "rule": RULE, "times": [1.0]} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        bare(**arguments)
