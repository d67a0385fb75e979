import jax
import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits

import hdline as hd
from hdline.problems.data.features import standardised, with_unit_rows
from tests.catalogue import RULES
from tests.data.literal import adagrad_runs, exact_risks, risk
from tests.helpers import (
    ACCURACY,
    assert_curves_close,
    assert_same_law,
    bare,
    rounding,
    standard_error,
    thorough,
)

KEY = jax.random.key(0)
STEPS = np.array([0, 1, 3, 10, 30, 100, 400, 1500])


def digits(prepare):
    rows, labels = load_digits(return_X_y=True)
    rows, targets = prepare(rows), labels - 4.5
    return hd.DataProblem(rows[:1400], targets[:1400], test=(rows[1400:], targets[1400:]))


@pytest.fixture(scope="module")
def heavy():
    return digits(lambda rows: standardised(rows, 1400))


@pytest.mark.parametrize("batch", [1, 4])
def test_simulate_has_the_law_of_literal_sgd(uneven, batch):
    steps, rule = STEPS[:5], hd.AdaGradNorm(0.5, 1.0)
    runs = hd.simulate(uneven, rule, steps * batch / 12, key=KEY, runs=4000, batch_size=batch)
    x, gamma = adagrad_runs(uneven, 0.5, 1.0, batch, steps, 4000)
    assert_same_law(runs.step_size, gamma)
    assert_same_law(runs.risk, risk(uneven.train.features, uneven.train.targets, x))
    assert_same_law(runs.test_risk, risk(uneven.test.features, uneven.test.targets, x))
    assert_same_law(runs.distance_sq, np.sum((x - uneven.solution) ** 2, axis=(-1, -2)))
    np.testing.assert_allclose(runs.epochs, steps * batch / 60)


@pytest.mark.parametrize("batch", [1, 8, 32])
@pytest.mark.parametrize("case", ["raw", "z-scored", "wide", "square"])
def test_half_the_threshold_against_the_exact_mean(case, batch):
    rows, targets = load_diabetes(return_X_y=True, scaled=False)
    rows, n = (rows if case == "raw" else standardised(rows, 350)), 350
    if case in ("wide", "square"):
        rows, n = np.random.default_rng(0).standard_normal((442, 60)), 30 if case == "wide" else 60
    held_out = rows[n:], targets[n:]
    problem = hd.DataProblem(rows[:n], targets[:n], test=held_out)
    gamma = problem.threshold(batch) / 2
    curve = bare(problem, hd.Constant(gamma), STEPS * batch / problem.d, batch_size=batch)
    exact = exact_risks(rows[:n], targets[:n], held_out, gamma, batch, STEPS)
    resolved = exact > 1e-3 * exact[0, 0]
    errors = np.abs(np.array([curve.risk, curve.test_risk]) / exact - 1)[resolved]
    assert np.median(errors) < 0.03
    assert errors.max() < 0.15
    # Uneven rows are in doubt this near the threshold, but not below a quarter of it.
    assert bare(problem, hd.Constant(0.49 * gamma), curve.t, batch_size=batch).ok


@pytest.mark.parametrize(
    "rule",
    [
        *thorough(["adagrad", "polyak"], "adagrad"),
        *(pytest.param(n, marks=pytest.mark.slow) for n in RULES if n not in ("adagrad", "polyak")),
    ],
)
def test_every_rule_against_real_runs(rule):
    rng = np.random.default_rng(2)
    rows = rng.standard_normal((700, 150)) * rng.uniform(0.7, 1.2, (700, 1))
    targets = rows @ rng.standard_normal(150) / 12 + 0.4 * rng.standard_normal(700)
    problem = hd.DataProblem(rows[:500], targets[:500], test=(rows[500:], targets[500:]))
    arguments, options = (problem, RULES[rule], np.linspace(0, 16, 9)), {"batch_size": 2}
    curve, runs = (
        bare(*arguments, **options),
        hd.simulate(*arguments, key=KEY, runs=32, **options),
    )
    for name in ("risk", "test_risk", "step_size", "distance_sq"):
        real, predicted = np.asarray(getattr(runs, name)), getattr(curve, name)
        bound = 4.5 * standard_error(real) + 0.03 * predicted
        np.testing.assert_array_less(np.abs(real.mean(axis=0) - predicted), bound, name)


@pytest.mark.slow
def test_runs_under_jit_equal_direct_ones_on_a_large_table():
    rows = np.random.default_rng(5).standard_normal((4000, 1010), np.float32)
    problem = hd.DataProblem(rows[:, 10:], rows[:, :10])

    def risks(key):
        return hd.simulate(problem, hd.Polyak(), [0.0, 0.003], key=key, runs=2).risk

    np.testing.assert_allclose(
        jax.jit(risks)(KEY), risks(KEY), rtol=rounding(1e-6), equal_nan=False
    )


@pytest.mark.thorough
def test_the_limit_is_the_papers_recipe(uneven):
    rows, targets = uneven.train.features, uneven.train.targets[:, 0]
    solution, (residual_sq,), *_ = np.linalg.lstsq(rows, targets)
    gaussian = hd.Problem.from_covariance(
        hd.LeastSquares(), rows.T @ rows / 60, solution, noise_std=np.sqrt(residual_sq / 60)
    )
    # Holding out the training rows must give the training risk again.
    problem, rule = hd.DataProblem(rows, targets, test=(rows, targets)), hd.AdaGradNorm(1.0, 2.0)
    curve = bare(problem.limit(), rule, STEPS / 12)
    assert_curves_close(curve, bare(gaussian.limit(), rule, STEPS / 12), 1e-5)
    np.testing.assert_allclose(curve.test_risk, curve.risk, rtol=1e-5)


@pytest.mark.parametrize("share", [1.001, 3.0])
def test_no_curve_converges_above_the_true_threshold(heavy, share):
    gamma = share * heavy.threshold(1)
    assert gamma < 0.2 * hd.theory.stability_threshold(heavy.limit())
    for rule in (hd.Constant(gamma), hd.schedules.Linear(gamma, 1.0, final=gamma)):
        curve = bare(heavy, rule, STEPS / 64)
        assert curve.status == hd.Status.diverged
        assert np.all(np.isposinf(np.array([curve.risk, curve.test_risk])[:, 1:]))


@pytest.mark.thorough
def test_heavy_rows_are_flagged_and_unit_rows_help(heavy):
    def predicted(problem):
        rule = hd.AdaGradNorm(5.0, 3 * hd.theory.stability_threshold(problem.limit()))
        return bare(problem, rule, STEPS / 64)

    assert predicted(heavy).status == hd.Status.untrusted
    assert predicted(digits(lambda rows: with_unit_rows(standardised(rows, 1400)))).ok


@pytest.mark.parametrize("start", [1.0, 50.0])
@pytest.mark.slow
def test_a_pulse_between_the_saves_is_flagged(heavy, start):
    values = heavy.threshold(1) * np.array([0.1, 3.0, 0.1])
    curve = bare(heavy, hd.schedules.Piecewise(values, [start, start + 1]), [100.0])
    assert curve.status == hd.Status.untrusted


@pytest.mark.slow
def test_binned_modes_agree_with_all_of_them():
    rng = np.random.default_rng(3)
    rows, targets = (
        rng.standard_normal((900, 600)) * np.arange(1, 601) ** -0.4,
        rng.normal(size=900),
    )
    problem = hd.DataProblem(rows[:620], targets[:620], test=(rows[620:], targets[620:]))
    arguments = problem, hd.AdaGradNorm(1.0, problem.threshold(1) / 2), np.geomspace(0.01, 1e4, 30)
    binned, every = bare(*arguments), bare(*arguments, compress=False)
    assert_curves_close(binned, every, 1e-3)
    np.testing.assert_allclose(binned.test_risk, every.test_risk, rtol=1e-3)


@pytest.mark.slow
def test_single_precision_and_any_units(uneven):
    def curves(scale):
        train, test = ((scale * t.features, scale * t.targets) for t in (uneven.train, uneven.test))
        problem = hd.DataProblem(*train, test=test)
        arguments = problem, hd.Constant(0.3 / scale**2), np.geomspace(0.1, 300, 8)
        both = bare(*arguments), hd.simulate(*arguments, key=KEY)
        return np.vstack([c.test_risk for c in both]).astype(float) / scale**2

    expected = curves(1.0)
    with jax.enable_x64(False):
        for scale in (1e-5, 1e5):
            np.testing.assert_allclose(curves(scale), expected, rtol=1e-3)


@pytest.mark.slow
def test_the_gradient_of_the_held_out_risk(uneven):
    @jax.jit
    def final(problem, eta):
        rtol = 1e-9 if jax.config.jax_enable_x64 else None
        return bare(problem, hd.AdaGradNorm(2.0, eta), [150.0], rtol=rtol).test_risk[0]

    with jax.enable_x64(True):
        difference = (final(uneven, 0.1001) - final(uneven, 0.0999)) / 2e-4
    assert jax.grad(final, 1)(uneven, 0.1) == pytest.approx(float(difference), rel=10 * ACCURACY)


@pytest.mark.slow
def test_tuning_stays_below_the_threshold_and_matches_real_runs(heavy):
    best = hd.tune(heavy, hd.Constant(1.0), 20.0, objective="test_risk")
    assert best.rule.step_size < heavy.threshold(1)

    def real(rule):
        return hd.simulate(heavy, rule, [best.stop_time], key=KEY, runs=64).test_risk.mean()

    grid = (real(hd.Constant(g * heavy.threshold(1))) for g in np.geomspace(0.03, 1, 8))
    assert real(best.rule) < 1.02 * min(grid)


@pytest.mark.slow
def test_the_best_stopping_time_comes_before_overfitting():
    rng = np.random.default_rng(4)
    rows = rng.standard_normal((500, 50))
    targets = rows[:, 0] + rng.standard_normal(500)
    problem = hd.DataProblem(rows[:55], targets[:55], test=(rows[55:], targets[55:])).limit()
    best = hd.tune(
        problem, hd.Constant(1.0), 200.0, objective="test_risk", bounds={"step_size": (0.1, 1)}
    )
    curve = bare(problem, best.rule, np.linspace(0, 200, 2001))
    assert best.value == pytest.approx(float(curve.test_risk.min()), rel=2e-3)
    assert best.stop_time == pytest.approx(float(curve.t[curve.test_risk.argmin()]), rel=0.1)
    assert best.value < 0.8 * curve.test_risk[-1]
    with pytest.raises(ValueError, match="needs a DataProblem with test"):
        hd.tune(hd.DataProblem(rows, targets), best.rule, 1.0, objective="test_risk")


@pytest.mark.thorough
def test_a_brief_rise_past_the_threshold_is_no_divergence_whatever_is_saved(heavy):
    rule = hd.schedules.Piecewise(heavy.threshold(1) * np.array([0.1, 1.05]), [99.0])
    late, whole = (bare(heavy, rule, times) for times in ([100.0, 100.0], [0.0, 100.0]))
    assert late.status == whole.status == hd.Status.untrusted
    assert late.risk[-1] == pytest.approx(float(whole.risk[-1]))
