import os
import signal
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import hdline as hd
from hdline.sgd.coordinates import coordinates_of
from hdline.sgd.draws import chi_squares, normals
from tests.helpers import (
    assert_curves_close,
    assert_same_law,
    random_problem,
    rounding,
    standard_error,
)
from tests.reference import Reference

KEY = jax.random.key(0)
RULE = hd.AdaGradNorm(0.5, 1.0)
SPECTRA = {
    "distinct": np.array([0.0, 0.3, 1.0, 1.7, 4.0]),
    "repeated": np.array([1.0] * 12 + [0.3] * 13 + [4.0, 4.0]),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.slow), 5])
@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (hd.LeastSquares(), "squares"),
        pytest.param(hd.Logistic(), "logistic", marks=pytest.mark.thorough),
    ],
)
def test_every_path_has_the_law_of_literal_sgd(spectrum, batch, loss, name):
    problem = random_problem(loss=loss, noise_std=0.5, eigenvalues=SPECTRA[spectrum])
    assert len(coordinates_of(problem, 1).hidden) == (2 if spectrum == "repeated" else 0)
    steps, runs, lam = np.array([0, 1, 3, 25]), 20_000, SPECTRA[spectrum]
    curve = hd.simulate(
        problem, RULE, steps * batch / problem.d,
        key=KEY, runs=runs, batch_size=batch, statistics={"omega": lambda lam: lam},
    )  # fmt: skip
    x, gamma = Reference(problem, RULE, name, batch).sgd(steps, runs)
    assert_same_law(curve.step_size, gamma)
    assert_same_law(curve.distance_sq, np.sum((x - np.asarray(problem.teacher)) ** 2, axis=-1))
    assert_same_law(curve.statistics["omega"][..., 0, 0], x**2 @ lam)
    assert_same_law(curve.statistics["omega"][..., 0, 1], x @ (lam * np.asarray(problem.teacher)))


@pytest.mark.parametrize("d", [1, 12])
@pytest.mark.slow
def test_a_batch_when_the_error_lies_along_the_teacher(d):
    problem, steps = hd.problems.isotropic(d, noise_std=0.5), np.array([0, 1, 4])
    curve = hd.simulate(problem, RULE, steps * 4 / d, key=KEY, runs=20_000, batch_size=4)
    x, gamma = Reference(problem, RULE, batch_size=4).sgd(steps, 20_000)
    assert_same_law(curve.step_size, gamma)
    assert_same_law(curve.distance_sq, np.sum((x - np.asarray(problem.teacher)) ** 2, axis=-1))


@pytest.mark.parametrize("degrees", [2.0, 9.0, 1e4, 1e8])
def test_chi_squares(degrees):
    draws = chi_squares(KEY, jnp.array([degrees]), 200_000)[:, 0]
    assert stats.kstest(draws, stats.chi2(degrees).cdf).pvalue > 1e-3


def test_normals_are_normal_and_the_two_words_independent():
    draws = np.asarray(normals(KEY, (2, 200_000)), float)
    assert stats.kstest(draws.ravel(), stats.norm.cdf).pvalue > 1e-3
    assert stats.pearsonr(*draws**2).pvalue > 1e-3


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_run_depends_only_on_the_key(spectrum):
    problem = random_problem(noise_std=0.5, eigenvalues=SPECTRA[spectrum])
    times = np.array([0, 1, 1, 30, 256 / problem.d + 30, 200])
    many = hd.simulate(problem, RULE, times, key=KEY, runs=7)
    few = hd.simulate(problem, RULE, times[[1, 3]], key=KEY, runs=2)
    np.testing.assert_allclose(few.risk, many.risk[:2, [1, 3]], rtol=rounding(1e-12))
    np.testing.assert_allclose(few.step_size, many.step_size[:2, [1, 3]], rtol=rounding(1e-12))
    assert len(np.unique(many.risk[:, -1])) == 7
    legacy = hd.simulate(problem, RULE, times[[1, 3]], key=jax.random.PRNGKey(0), runs=2)
    np.testing.assert_array_equal(legacy.risk, few.risk)
    other = hd.simulate(problem, RULE, times[[1, 3]], key=jax.random.key(1), runs=2)
    assert np.all(other.risk != few.risk)


def test_jit_and_vmap_give_the_same_runs_and_isolate_bad_members():
    problem, times = hd.problems.two_level(40, noise_std=0.1), jnp.array([0.0, 2.0, 40.0])

    def run(rate, times):
        return hd.simulate(problem, hd.Constant(rate), times, key=KEY, runs=3)

    curves = jax.jit(jax.vmap(run, (0, None)))(jnp.array([0.5, 9.0, -1.0]), times)
    np.testing.assert_allclose(curves.risk[0], run(0.5, times).risk, rtol=rounding(1e-12))
    assert np.all(curves.ok[0])
    assert np.all((curves.status == hd.Status.diverged)[1])
    assert np.all(curves.risk[1, :, -1] == np.inf)
    assert np.all((curves.status == hd.Status.invalid)[2])


@pytest.mark.thorough
def test_a_traced_problem_takes_the_general_path():
    problem = random_problem(10)
    traced = eqx.filter_jit(hd.simulate)(problem, RULE, jnp.array([1.0]), key=KEY)
    assert_curves_close(traced, hd.simulate(problem, RULE, [1.0], key=KEY), rounding(1e-12))


def test_a_diverged_run_is_not_followed_to_the_end():
    curve = hd.simulate(hd.problems.isotropic(50), hd.Constant(5.0), [0, 1e9], key=KEY, runs=2)
    assert np.all(curve.status == hd.Status.diverged)
    np.testing.assert_allclose(curve.risk, [[0.5, np.inf]] * 2)
    np.testing.assert_allclose(curve.steps, [0, 5e10], rtol=rounding(0))


@pytest.mark.thorough
def test_the_reduced_path_loses_no_progress_in_single_precision(single_precision):
    curve = hd.simulate(hd.problems.isotropic(10**6), hd.Constant(0.01), [1.0], key=KEY, runs=8)
    progress = 1 - np.asarray(curve.distance_sq[:, 0], float)
    assert abs(progress.mean() + np.expm1(-0.0199)) < 4.5 * standard_error(progress) < 1e-4


@pytest.mark.thorough
def test_the_general_path_loses_no_progress_in_single_precision():
    def run():
        problem = hd.Problem(hd.LeastSquares(), np.linspace(1, 2, 200), np.ones(200))
        return hd.simulate(problem, hd.AdaGradNorm(1e6, 1.0), [0, 500], key=KEY)

    with jax.enable_x64(True):
        double = jax.device_get(run())
    with jax.enable_x64(False):
        single = run()
    # Each step moves a coordinate by about 1e-7 of itself, and the accumulator by far less.
    assert single.risk.dtype == np.float32
    np.testing.assert_allclose(np.diff(single.risk), np.diff(double.risk), rtol=1e-3)
    np.testing.assert_allclose(np.diff(single.step_size), np.diff(double.step_size), atol=2e-13)


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_steps():
    def memory(horizon):
        run = jax.jit(lambda key: hd.simulate(random_problem(), RULE, [horizon], key=key))
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert memory(1e9) < 2 * memory(1e2)


def test_ctrl_c_stops_the_workers_and_progress_is_shown(capsys, request):
    # A process started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    problem = random_problem(500)
    hd.simulate(problem, RULE, [1.0], key=KEY, runs=2)
    before = set(threading.enumerate())
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        hd.simulate(problem, RULE, [1e5], key=KEY, runs=2, progress=True)
    workers = [t for t in set(threading.enumerate()) - before if not t.daemon]
    for worker in workers:
        worker.join(30)
    assert not any(worker.is_alive() for worker in workers)
    assert "simulating" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": 0}, "key must be one key"),
        ({"runs": 0}, "runs must be a whole number"),
        ({"runs": 10**9}, "runs must be at most"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"times": [1e20]}, "at most .* steps"),
        ({"times": [2, 1]}, "sorted"),
        ({"problem": hd.problems.isotropic()}, "continuous spectrum cannot be simulated"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"problem": hd.problems.isotropic(4), "rule": RULE, "times": [1.0], "key": KEY}
    with pytest.raises(ValueError, match=message):
        hd.simulate(**arguments | changes)
