"""A direct call is right, or NaN, also where the bare model is far off."""

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from benchmarks.trust_cases import table
from hdline.prediction.engines import Engines
from hdline.prediction.real_start import Effort, real_start
from hdline.prediction.tally import Tally
from hdline.problems.modes import Modes
from hdline.results import Readings
from hdline.sgd.binning import binned
from tests.helpers import bare, by_precision, random_problem, standard_error, thorough
from tests.prediction.literal import literal_runs, rms_norm

KEY, STEPS = jax.random.key(0), np.append(0, np.geomspace(4, 4000, 15).round())
ADAGRAD = hd.AdaGradNorm(0.3, 1.0)
SPIKED = hd.problems.two_level(200, high=170, low=0.17, fraction=0.005, noise_std=0.1)
RANKS = np.arange(1.0, 501)
POWER_LAW = hd.Problem(hd.LeastSquares(), RANKS**-1.4, RANKS**-0.3, noise_std=0.1)
LONG = np.append(0, np.geomspace(4, 2e4, 15).round())
FAR_OFF = {
    "dominant eigenvalue": (SPIKED, ADAGRAD, STEPS),
    "tiny d": (hd.problems.isotropic(3, noise_std=0.1), hd.AdaGradNorm(0.1, 2.0), STEPS),
    "tiny r0": (hd.problems.isotropic(50, noise_std=0.1), hd.DoG(1e-2, 0.01), STEPS),
    "line search on an outlier": (
        hd.problems.two_level(1000, high=100, low=1, fraction=0.001),
        hd.LineSearch(),
        STEPS,
    ),
    "saddle": (
        hd.problems.isotropic(300, loss=hd.PhaseRetrieval(), start_norm=1.0),
        hd.Constant(0.5),
        STEPS,
    ),
    "a power law, handed over": (POWER_LAW, hd.AdaGradNorm(1e-4, 2.0), LONG),
    "momentum, handed over": (POWER_LAW, hd.SGD(hd.AdaGradNorm(1e-4, 3.0), 0.5), LONG),
}


def gaps(predicted, runs):
    """Relative to the runs' mean, and beyond three of its standard errors."""
    runs = np.asarray(runs, float)
    return (np.abs(predicted - runs.mean(0)) - 3 * standard_error(runs)) / runs.mean(0)


def mistyped(columns=()):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1000, 6))
    targets = rows @ rng.standard_normal((6, *columns)) + 0.3 * rng.standard_normal(
        (1000, *columns)
    )
    targets[3] = 999
    return hd.DataProblem(rows[:800], targets[:800], test=(rows[800:], targets[800:]))


@pytest.mark.parametrize("name", thorough(FAR_OFF, "dominant eigenvalue"))
def test_a_direct_call_is_right_where_the_model_is_far_off(name):
    problem, rule, steps = FAR_OFF[name]
    # Rare runs carry the mean, and a few hundred would understate both it and its error.
    runs = hd.simulate(
        problem, rule, steps=steps, key=KEY, runs=256 if problem is POWER_LAW else 2048
    )
    model, curve = bare(problem, rule, steps=steps), hd.predict(problem, rule, steps=steps)
    assert model.status == hd.Status.untrusted
    assert model.real_steps == 0
    assert gaps(model.excess_risk, runs.excess_risk).max() > 0.2
    assert curve.ok
    assert (curve.real_steps < steps[-1]) == ("handed over" in name)
    for quantity in ("excess_risk", "step_size", "distance_sq"):
        assert gaps(getattr(curve, quantity), getattr(runs, quantity)).max() < 0.1, quantity
    # Two independent means of runs differ by no more than their standard errors say.
    error = np.hypot(curve.standard_error, standard_error(runs.excess_risk))
    slack = 0.03 * curve.excess_risk
    np.testing.assert_array_less(
        abs(curve.excess_risk - runs.excess_risk.mean(0)), 4 * error + slack
    )


@pytest.mark.thorough
def test_one_mistyped_target_against_literal_sgd():
    problem, rule, steps = mistyped(), hd.AdaGradNorm(1.0, 1.0), np.array([0, 80, 240, 800, 2400])
    expected = literal_runs(problem, rms_norm(1.0, 1.0, 6), steps, 2000)
    assert gaps(bare(problem, rule, steps=steps).excess_risk, expected).max() > 0.5
    assert gaps(hd.predict(problem, rule, steps=steps).excess_risk, expected).max() < 0.1


@pytest.mark.thorough
def test_heavy_rows_that_carry_the_noise_are_doubted_far_below_the_threshold():
    # This table has log-normal row norms and targets.
    problem, *_ = table(np.random.default_rng([4, 33, 2]))
    rule, steps = hd.Constant(0.4 * problem.threshold(8)), np.array([0, 100, 300])
    runs = hd.simulate(problem, rule, steps=steps, batch_size=8, key=KEY, runs=8192)
    model = bare(problem, rule, steps=steps, batch_size=8)
    assert gaps(model.excess_risk, runs.excess_risk).max() > 0.1
    assert model.status == hd.Status.untrusted


@pytest.mark.parametrize(
    "problem",
    [
        hd.problems.two_level(d=1000, high=1.5, low=0.05, noise_std=0.3),
        hd.problems.isotropic(1000, teacher_norm=0, noise_std=1),
        SPIKED.limit(),
    ],
)
def test_a_model_that_is_not_in_doubt_makes_no_runs(problem):
    curve = hd.predict(problem, hd.AdaGradNorm(0.2, 1.0), steps=75 * STEPS)
    assert curve.ok
    assert curve.real_steps == 0
    np.testing.assert_array_equal(curve.standard_error, 0)


def with_top(top, d, loss=None, noise_std=0.0):
    """These eigenvalues and then ones, scaled to a mean of one, from a risk of a half."""
    lam = np.append(top, np.ones(d - len(top)))
    return hd.Problem(
        loss or hd.LeastSquares(), lam / lam.mean(), np.full(d, d**-0.5), None, noise_std
    )


EASILY_MISSED = {
    # The effective rank is over 100, but the one unstable mode soon carries the whole gradient.
    "a top mode past its own threshold": (
        hd.problems.two_level(400, high=20, low=1, fraction=1 / 400, noise_std=0.4),
        hd.AdaGradNorm(1.0, 2.2),
        32,
    ),
    # The accumulator hardly varies by itself, but the runs that burst fill it and are tamed.
    "a short burst of growth": (
        with_top([270, 135], 1200, noise_std=0.7),
        hd.RMSpropNorm(0.435, 1.46, 1.96),
        1,
    ),
    # Runs pass through the trough at different steps, so their mean stays above it.
    "a trough under momentum": (with_top([], 3, hd.Huber(0.5)), hd.SGD(0.25, 0.75), 32),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", EASILY_MISSED)
def test_a_model_that_is_off_for_only_a_few_steps_is_doubted(name):
    *arguments, batch_size = EASILY_MISSED[name]
    options = {"steps": range(32), "batch_size": batch_size}
    runs, model = (
        hd.simulate(*arguments, key=KEY, runs=2048, **options),
        bare(*arguments, **options),
    )
    assert gaps(model.excess_risk, runs.excess_risk).max() > 0.1
    assert model.status == hd.Status.untrusted


@pytest.mark.slow
@pytest.mark.parametrize("step_size", [1.6, 1.8])
def test_lingering_near_a_saddle_or_drifting_back_to_it_is_doubted(step_size):
    teacher, across = np.eye(50)[:2]
    problem = hd.Problem(hd.PhaseRetrieval(), np.ones(50), teacher, 0.7 * teacher + across)
    arguments, steps = (problem, hd.Constant(step_size)), np.linspace(0, 600, 16)
    runs, model = (
        hd.simulate(*arguments, steps=steps, key=KEY, runs=512),
        bare(*arguments, steps=steps),
    )
    assert gaps(model.excess_risk, runs.excess_risk).max() > 0.1
    assert model.status == hd.Status.untrusted


@pytest.mark.slow
def test_a_small_error_that_would_add_up_stops_the_hand_over():
    # Clipping's mean step is a little off here, by too little to show in one octave.
    lam = RANKS**-1.57
    problem = hd.Problem(hd.LeastSquares(), lam, np.full(len(lam), lam.sum() ** -0.5))
    rule = hd.SGD(1.0, clip=0.05)
    runs = hd.simulate(problem, rule, steps=LONG, key=KEY, runs=128).excess_risk
    assert gaps(bare(problem, rule, steps=LONG).excess_risk, runs).max() > 0.15
    assert gaps(hd.predict(problem, rule, steps=LONG).excess_risk, runs).max() < 0.1


def test_the_doubt_does_not_depend_on_the_save_times():
    model = bare(SPIKED, ADAGRAD, steps=0 * STEPS + 1e7)
    assert model.status == hd.Status.untrusted


def test_the_same_call_gives_the_same_numbers_and_says_what_it_ran():
    first, second = (hd.predict(SPIKED, ADAGRAD, steps=STEPS) for _ in range(2))
    np.testing.assert_array_equal(first.risk, second.risk)
    assert "the first 4,000 steps were run for real" in repr(first)


@pytest.mark.thorough
def test_a_curve_that_the_runs_confirm_is_the_models_own():
    arguments = hd.problems.isotropic(200, noise_std=0.3), hd.RMSpropNorm(1, 0.06, 60)
    model, curve = bare(*arguments, steps=STEPS), hd.predict(*arguments, steps=STEPS)
    assert model.status == hd.Status.untrusted
    assert curve.ok
    assert curve.real_steps > 0
    np.testing.assert_array_equal(curve.risk, model.risk)


@pytest.mark.thorough
def test_under_jit_the_model_is_bare_and_says_so():
    curve = jax.jit(lambda rule: hd.predict(SPIKED, rule, steps=STEPS))(ADAGRAD)
    assert curve.status == hd.Status.untrusted
    expected = bare(SPIKED, ADAGRAD, steps=STEPS).risk
    np.testing.assert_allclose(curve.risk, expected, rtol=by_precision(1e-6, 1e-3))


@pytest.mark.thorough
@pytest.mark.parametrize("budget", [1.0, 3e7])
def test_what_the_budget_cannot_vouch_for_is_nan(budget):
    problem, rule, _ = FAR_OFF["line search on an outlier"]
    curve = hd.predict(problem, rule, steps=STEPS, budget=budget)
    assert curve.status == hd.Status.untrusted
    assert (curve.real_steps > 0) == (budget > 1)
    is_known = (curve.real_steps > STEPS) | (STEPS == 0)
    assert not is_known[-1]
    for values in (curve.risk, curve.learning_rate, curve.standard_error):
        np.testing.assert_array_equal(np.isfinite(values), is_known)


@pytest.mark.slow
def test_a_larger_budget_finds_a_mean_that_rare_runs_carry():
    # Only one run in 200 has met the mistyped row by the fourth step.
    problem, rule, steps = mistyped(), hd.Constant(0.3), np.array([0.0, 4, 16, 64])
    engines = Engines.of(problem, rule, 1)
    few, many = (real_start(engines, steps, Effort(budget)) for budget in (3e8, 1e10))
    assert not few.is_vouched[1]
    assert many.is_vouched.all()
    expected = bare(problem, rule, steps=steps).excess_risk
    np.testing.assert_array_less(
        abs(many.mean.excess_risk - expected)[1:], 4 * many.error.excess_risk[1:]
    )


@given(st.lists(st.integers(1, 5), max_size=6), st.integers(0, 2**32 - 1))
def test_waves_of_any_lengths_add_up_to_the_mean_and_error_of_all_their_runs(lengths, seed):
    rng = np.random.default_rng(seed)
    waves = [1e8 + rng.normal(size=(4, length, 2)) for length in (5, *lengths)]
    tally = Tally(Readings(*[None] * len(Readings._fields))._replace(risk=waves[0]))
    for wave in waves[1:]:
        tally.add(tally.mean._replace(risk=wave))
    for i in range(5):
        runs = np.concatenate([wave[:, i] for wave in waves if i < wave.shape[1]])
        np.testing.assert_allclose(tally.mean.risk[i], runs.mean(0), rtol=1e-14)
        np.testing.assert_allclose(tally.error.risk[i], scipy.stats.sem(runs), rtol=1e-6)


@pytest.mark.slow
def test_many_save_times_statistics_and_modes():
    steps, top = np.arange(4001), {"top": lambda lam: lam > 1}
    curve = hd.predict(SPIKED, ADAGRAD, steps=steps, statistics=top)
    runs = hd.simulate(SPIKED, ADAGRAD, steps=STEPS, statistics=top, key=KEY, runs=2048)
    chosen = STEPS.astype(int)
    assert gaps(curve.excess_risk[chosen], runs.excess_risk).max() < 0.1
    tops = curve.statistics["top"][chosen[1:], 0, 0], runs.statistics["top"][:, 1:, 0, 0]
    assert gaps(*tops).max() < 0.1
    assert np.all(np.isnan(hd.predict(SPIKED, ADAGRAD, steps=STEPS, modes=True).modes))


RICH = hd.SGD(optax.cosine_decay_schedule(3e-4, 3000), 0.8, True, 0.1, average=hd.Ema(0.99))
HANDED_OVER = {
    "a spectrum": lambda: (random_problem(600, noise_std=0.3), hd.Constant(0.8)),
    "with memory": lambda: (random_problem(600, noise_std=0.3), RICH),
    "a table": lambda: (mistyped((3,)), hd.Constant(0.005)),
    "a table with memory": lambda: (mistyped((3,)), RICH),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", HANDED_OVER)
def test_runs_continued_by_an_exact_model_have_its_mean(name):
    problem, rule = HANDED_OVER[name]()
    engines, later = Engines.of(problem, rule, 1), np.array([512.0, 600, 1000, 2500])
    ensemble = engines.ensemble(range(512))
    ensemble.advance(512, np.array([0.0, 7, 63, 255, 511]))
    continued, expected = (
        engines.continued(ensemble.states(), 512, later),
        bare(problem, rule, steps=later),
    )
    for quantity in ("excess_risk", "distance_sq", "test_risk"):
        if (values := getattr(continued, quantity)) is not None:
            assert gaps(getattr(expected, quantity), values).max() < 0.02, quantity


@given(st.floats(0.05, 3), st.integers(1, 20_000), st.integers(1, 3), st.integers(0, 2**32 - 1))
def test_bins_keep_the_trace_the_start_and_every_rate_of_decay(power, d, vectors, seed):
    lam, (error, teacher) = (
        np.arange(1.0, d + 1) ** -power,
        np.random.default_rng(seed).normal(size=(2, d)),
    )
    (few, _), _ = binned(whole := Modes(lam, np.full(d, 1 / d), error, teacher), vectors, True)
    few = Modes(*(np.asarray(x, float) for x in few))
    assert len(few.error) <= 100 + 96 * (vectors + 3)

    def sums(modes):
        lam, weights, error, teacher = modes
        return lam @ np.transpose([weights, error**2, (error + teacher) ** 2, teacher**2])

    np.testing.assert_allclose(sums(few), sums(whole), rtol=1e-5)
    x = np.geomspace(0.1, 10 / lam[-1], 20)[:, None]
    noise = [np.exp(-x * m.eigenvalues) @ (m.weights * m.eigenvalues) for m in (few, whole)]
    np.testing.assert_allclose(*noise, rtol=0.02)


@pytest.mark.thorough
def test_a_sweeps_doubtful_cells_equal_the_direct_calls(capsys):
    axes = {"b": [100.0, 0.3]}
    results = hd.sweep(SPIKED, ADAGRAD, axes=axes, steps=STEPS, progress=True)
    assert "running doubtful cells" in capsys.readouterr().err
    assert list(results["real_steps"]) == [0, 4000]
    assert results["ok"].all()
    direct = hd.predict(SPIKED, ADAGRAD, steps=STEPS)
    for name in ("risk", "standard_error"):
        np.testing.assert_allclose(results[name][1], getattr(direct, name), rtol=1e-6)
    unchecked = hd.sweep(SPIKED, ADAGRAD, axes=axes, steps=STEPS, check=False)
    assert list(unchecked["status"]) == ["ok", "untrusted"]


@pytest.mark.slow
def test_cells_that_share_their_first_runs_equal_the_direct_calls():
    axes = {"momentum": [0.2, 0.5], "learning_rate": [0.01, 0.03, 0.2]}
    steps = np.append(0, np.geomspace(4, 8000, 15).round())
    results = hd.sweep(POWER_LAW, hd.SGD(1.0, 0.5, clip=0.1), axes=axes, steps=steps)
    assert len(np.unique(results["real_steps"])) > 1
    assert results["real_steps"].min() > 0
    for i, j in np.ndindex(2, 3):
        rule = hd.SGD(axes["learning_rate"][j], axes["momentum"][i], clip=0.1)
        direct = hd.predict(POWER_LAW, rule, steps=steps)
        for name in ("risk", "step_size", "standard_error", "real_steps"):
            np.testing.assert_allclose(results[name][i, j], getattr(direct, name), rtol=1e-4)


@pytest.mark.slow
def test_tune_finds_the_best_of_real_runs_where_the_model_is_off():
    problem, steps = mistyped(), np.linspace(0, 1, 21)[1:] ** 2 * 2400
    options = {"key": KEY, "runs": 256}

    def real(rule, steps):
        return hd.simulate(problem, rule, steps=steps, **options).test_risk.mean(axis=0).min()

    grid = [hd.AdaGradNorm(b, eta) for b in (0.1, 1, 10, 100) for eta in (0.1, 0.3, 1, 3)]
    best_of_grid = min(real(rule, steps) for rule in grid)
    checked, unchecked = (
        hd.tune(problem, grid[0], steps=2400, objective="test_risk", check=check)
        for check in (True, False)
    )
    assert "real runs" in checked.message
    assert real(checked.rule, 0 * steps + 6 * checked.stop_time) < 1.05 * best_of_grid
    assert real(unchecked.rule, 0 * steps + 6 * unchecked.stop_time) > 1.5 * best_of_grid


@pytest.mark.slow
def test_tune_looks_past_the_rates_at_which_heavy_rows_blow_the_model_up():
    # On this table the model's optimum is three times worse than the grid's.
    rng = np.random.default_rng(1)
    rows = np.exp(2 * rng.standard_normal((1000, 6)))
    targets = rows @ rng.standard_normal(6) + 0.3 * rng.standard_normal(1000)
    problem = hd.DataProblem(rows[:800], targets[:800], test=(rows[800:], targets[800:]))

    def real(rule):
        return hd.simulate(problem, rule, steps=[2400], key=KEY, runs=256).test_risk.mean()

    grid = [hd.AdaGradNorm(b, eta) for b in (0.1, 10, 1000) for eta in (0.1, 0.3, 1, 3)]
    best = hd.tune(problem, grid[0], steps=2400, objective="test_risk")
    assert real(best.rule) < 1.05 * min(map(real, grid))


@pytest.mark.slow
def test_tune_on_a_limit_never_chooses_a_rate_that_diverges_at_the_problems_size():
    threshold = hd.theory.stability_threshold(POWER_LAW, 16)
    checked, unchecked = (
        hd.tune(POWER_LAW.limit(), hd.Constant(1.0), 5.0, batch_size=16, check=check)
        for check in (True, False)
    )
    assert checked.rule.step_size < threshold < unchecked.rule.step_size
    assert "at that d" in checked.message
