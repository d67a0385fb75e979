"""Optimisers in `tune` and `sweep`."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize

import hdline as hd
from tests.helpers import by_precision, rounding, thorough
from tests.optimisers import literal, own

RANKS = np.arange(1.0, 31)
PROBLEM = hd.Problem(hd.LeastSquares(), RANKS**-2, RANKS**-0.2, noise_std=0.02)


@pytest.mark.parametrize(
    ("optimiser", "reference", "start"),
    [
        pytest.param(
            hd.SGD(1.0, 0.5),
            lambda a, b: literal.sgd(np.exp(a), 1 - np.exp(b)),
            [-1, -2],
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            hd.SGD(1.0, average=hd.Ema(0.5)),
            lambda a, b: literal.sgd(np.exp(a), weight=lambda k: np.exp(b)),
            [0, -2],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_tuning_finds_the_best_of_the_exact_recursion(optimiser, reference, start):
    def score(x):
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                np.log(literal.exact_excess(reference(*x), PROBLEM, 16, [400])[0]), nan=np.inf
            )

    best = hd.tune(PROBLEM, optimiser, steps=400, batch_size=16)
    found = minimize(score, start, method="Nelder-Mead", bounds=[(-9, 2), (-9, 0)], tol=1e-3)
    assert best.converged
    assert best.value == pytest.approx(found.fun, abs=5e-3)
    assert best.rule.weight_decay == 0


@pytest.mark.slow
def test_tuning_finds_the_weight_decay_that_a_small_table_needs():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((300, 40))
    targets = rows @ rng.standard_normal(40) / 6 + rng.standard_normal(300)
    problem = hd.DataProblem(rows[:50], targets[:50], test=(rows[50:], targets[50:]))
    options = {"steps": 3000, "batch_size": 8, "objective": lambda curve: curve.test_risk[-1]}
    optimiser, frozen = hd.SGD(1e-3, 0.5), ["learning_rate", "momentum"]
    best = hd.tune(problem, optimiser, frozen=frozen, bounds={"weight_decay": (0, None)}, **options)

    def ridge(w):
        x = np.linalg.solve(
            rows[:50].T @ rows[:50] / 50 + w * np.eye(40), rows[:50].T @ targets[:50] / 50
        )
        return np.mean((rows[50:] @ x - targets[50:]) ** 2)

    assert ridge(float(best.rule.weight_decay)) < 1.002 * min(
        map(ridge, np.geomspace(0.01, 10, 200))
    )


@pytest.mark.thorough
@pytest.mark.brief_runs
def test_a_sweep_switches_momentum_on_and_scales_by_each_cells_threshold():
    axes, steps = {"momentum": [0.0, 0.9, 1.0], "learning_rate": [0.5, 1.01]}, [10, 700]
    results = hd.sweep(PROBLEM, hd.SGD(1.0), axes=axes, steps=steps, step_size_unit="threshold")
    assert results.status.values.tolist() == [["ok", "diverged"]] * 2 + [["invalid"] * 2]
    for momentum in (0.0, 0.9):
        rate = float(hd.theory.stability_threshold(PROBLEM, 1, hd.SGD(1.0, momentum))) / 60
        exact = literal.exact_excess(literal.sgd(rate, momentum), PROBLEM, 1, steps)
        cell = results.excess_risk.sel(momentum=momentum, learning_rate=0.5)
        np.testing.assert_allclose(cell, exact, rtol=3e-3)


@pytest.mark.slow
def test_a_users_optimiser_is_swept_by_simulation_and_resumed(tmp_path):
    options = {"steps": [50], "mode": "simulate", "runs": 2, "folder": tmp_path}
    axes = {"momentum": np.linspace(0, 0.9, 9)}
    results = hd.sweep(PROBLEM, own.TwoPoint(0.01, 0.5), axes=axes, **options)
    direct = hd.simulate(PROBLEM, hd.SGD(0.01, 0.9), steps=[50], key=jax.random.key(0), runs=2)
    np.testing.assert_allclose(results.risk[-1], direct.risk, rtol=by_precision(1e-9, 1e-4))
    assert results.identical(hd.sweep(PROBLEM, own.TwoPoint(0.01, 0.5), axes=axes, **options))


WITH_MEMORY = {
    "every field": lambda rate: hd.SGD(rate, 0.8, True, 0.05, average=hd.Ema(0.9), clip=2.0),
    "DANA": lambda rate: hd.Dana(rate, rate / 4),
    "schedule-free": hd.ScheduleFree,
    "a tail average": lambda rate: hd.SGD(rate, average=hd.TailAverage(20)),
}


@pytest.mark.brief_runs
@pytest.mark.parametrize("name", thorough(WITH_MEMORY, "every field"))
@pytest.mark.parametrize("on_rows", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_settings_that_share_samples_train_as_they_do_alone(name, on_rows):
    rows = np.random.default_rng(0).standard_normal((40, 7)) / 2
    problem = hd.DataProblem(rows[:, :5], rows[:, 5:] + rows[:, :2]) if on_rows else PROBLEM
    rates, build = np.geomspace(0.01, 0.08, 8), WITH_MEMORY[name]
    options = {"steps": [0, 1, 7, 7, 50, 300], "key": jax.random.key(0), "runs": 2, "batch_size": 2}
    axes = {"learning_rate": rates}
    together = hd.sweep(problem, build(rates[-1]), axes=axes, mode="simulate", **options)
    alone = hd.simulate(problem, build(rates[-1]), **options)
    np.testing.assert_allclose(together.excess_risk[-1], alone.excess_risk, rtol=rounding(1e-9))
