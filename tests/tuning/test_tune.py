import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import hdline as hd
from hdline import schedules
from tests.helpers import DEPTH, IS_DOUBLE, bare, random_problem, standard_error

SLOW = pytest.mark.slow
NOISY = hd.problems.isotropic(noise_std=0.5)
QUIET = hd.problems.isotropic()
RATES = np.geomspace(1e-4, 1.99, 200_001)
RANKS = np.arange(1.0, 301)
HARD = {
    "noise": (random_problem(300, noise_std=0.7), 30.0, 1),
    "power law": (random_problem(noise_std=0.1, eigenvalues=RANKS**-1.2, seed=1), 30.0, 1),
    "few steps, B > d": (random_problem(300, noise_std=0.3, seed=2), 72.0, 600),
    "no noise": (random_problem(eigenvalues=RANKS**-0.6, seed=3), 30.0, 1),
    "logistic": (random_problem(300, hd.Logistic("sampled"), seed=4), 30.0, 4),
}


def constant_excess(rate, t, noise_std=0.5, scale=1.0):
    """The closed form for K = scale·I in the limit."""
    gamma = rate * scale
    settled = gamma * noise_std**2 / (2 - gamma)
    return (settled + (scale - settled) * np.exp(-gamma * (2 - gamma) * t)) / 2


def grid_around(problem, points):
    distance = np.linalg.norm(problem.start - problem.teacher)
    b = float(np.mean(problem.eigenvalues)) * distance * np.geomspace(1e-3, 1e3, points)
    return {"b": b, "eta": distance * np.geomspace(1e-2, 1e2, points)}


@pytest.mark.parametrize(
    ("name", "points"), [("power law", 12), *(pytest.param(name, 64, marks=SLOW) for name in HARD)]
)
@pytest.mark.thorough
def test_adagrad_beats_a_grid_from_starts_far_off(name, points):
    problem, horizon, batch = HARD[name]
    if name == "no noise" and not IS_DOUBLE:
        pytest.skip("the best final risk is below float32's floor")

    def final(rule):
        return bare(problem, rule, [horizon], batch_size=batch).excess_risk[0]

    axes = grid_around(problem, points)
    grid = hd.sweep(problem, hd.AdaGradNorm(1, 1), [horizon], axes, batch_size=batch, check=False)
    best_on_grid = float(grid.excess_risk.min())
    for start in (hd.AdaGradNorm(1e-3, 1e3), hd.AdaGradNorm(1e3, 1e-3)):
        tuned = hd.tune(problem, start, horizon, batch_size=batch, check=False)
        assert final(tuned.rule) <= 1.001 * best_on_grid
        assert tuned.value == pytest.approx(np.log(float(final(tuned.rule))))
        assert tuned.converged
        assert np.all(np.diff(tuned.history) <= 0)


@SLOW
@pytest.mark.parametrize("name", HARD)
def test_real_sgd_with_the_tuned_rule_is_as_good_as_with_a_grid_of_real_runs(name):
    problem, horizon, batch = HARD[name]

    def finals(rule, seed, runs):
        key = jax.random.key(seed)
        return hd.simulate(
            problem, rule, [horizon], key=key, runs=runs, batch_size=batch
        ).excess_risk

    options = {"mode": "simulate", "runs": 8, "batch_size": batch}
    grid = hd.sweep(problem, hd.AdaGradNorm(1, 1), [horizon], grid_around(problem, 13), **options)
    means = grid.excess_risk.mean(["run", "t"], skipna=False)
    winner = means.isel(means.argmin(...))
    # Fresh runs, since the winner's own were picked for being lucky.
    rival = finals(hd.AdaGradNorm(float(winner.b), float(winner.eta)), 1, 200)
    tuned = finals(hd.tune(problem, hd.AdaGradNorm(1, 1), horizon, batch_size=batch).rule, 2, 200)
    assert tuned.mean() < rival.mean() + 3 * np.hypot(standard_error(tuned), standard_error(rival))


@pytest.mark.slow
def test_finite_d_avoids_the_unstable_rate_that_the_limit_picks():
    problem = hd.Problem(hd.LeastSquares(), RANKS**-1.5, 1 / RANKS**0.25)
    threshold = hd.theory.stability_threshold(problem)
    in_limit = hd.tune(problem.limit(), hd.Constant(1e9), 50.0, check=False)
    finite = hd.tune(problem, hd.Constant(1e9), 50.0)
    assert finite.rule.step_size < threshold < in_limit.rule.step_size


@SLOW
def test_a_switch_among_the_discrete_steps_is_tuned():
    problem, batch = hd.problems.power_law(0.2, 0.5, d=500, noise_std=0.3), 32
    tuned = hd.tune(problem, schedules.Piecewise([1.0, 1.0], [3.0]), 50.0, batch_size=batch)
    switches = {"switch_times": {t: [t] for t in np.arange(1.0, 50)}}
    others = hd.sweep(problem, tuned.rule, [50.0], switches, batch_size=batch)
    assert np.exp(tuned.value) <= 1.001 * others.excess_risk.min()


@pytest.mark.parametrize("x64", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_the_answer_does_not_depend_on_units(x64):
    @jax.enable_x64(x64)
    def tuned(k, x):
        base = HARD["power law"][0]
        lam, teacher, start = map(np.asarray, (base.eigenvalues, base.teacher, base.start))
        arrays = k * lam, x * teacher, x * start, 0.5 * k**0.5 * x
        best = hd.tune(hd.Problem(base.loss, *arrays), hd.AdaGradNorm(1.0, 1.0), 30.0, check=False)
        return (
            np.exp(best.value) / (k * x**2),
            float(best.rule.eta) / x,
            float(best.rule.b) / (k * x),
        )

    for units in ((1e-6, 1e6), (1e6, 1e3), (1e-5, 1e-6)):
        np.testing.assert_allclose(tuned(*units)[0], tuned(1, 1)[0], rtol=1e-4)
        np.testing.assert_allclose(tuned(*units)[1:], tuned(1, 1)[1:], rtol=0.05)


@pytest.mark.parametrize("horizon", [3.0, 1e4])
def test_the_best_constant_and_its_five_percent_range(horizon):
    excess = constant_excess(RATES, horizon)
    tuned = hd.tune(NOISY, hd.Constant(1e6), horizon, ranges=True)
    assert tuned.value == pytest.approx(np.log(excess.min()), abs=1e-4)
    assert tuned.rule.step_size == pytest.approx(RATES[excess.argmin()], rel=1e-2)
    good = RATES[excess <= 1.05 * excess.min()]
    np.testing.assert_allclose(tuned.ranges["step_size"], good[[0, -1]], rtol=5e-3)
    assert (tuned.on_bound, tuned.at_floor) == ((), False)
    axes, values = tuned.landscape(points=5, factor=2)
    np.testing.assert_allclose(np.exp(values), constant_excess(axes["step_size"], horizon), 1e-4)


@pytest.mark.thorough
def test_at_the_floor_the_time_to_get_there_is_minimised():
    tuned = hd.tune(QUIET, hd.Constant(0.01), 1e3)
    assert tuned.at_floor
    assert "floor of accuracy" in repr(tuned)
    assert tuned.value == pytest.approx(-np.log(DEPTH), rel=1e-4)
    assert tuned.rule.step_size == pytest.approx(1, rel=1e-2)


@SLOW
def test_an_objective_without_a_gradient_has_not_converged():
    def objective(curve):
        return curve.risk[-1] + jnp.sqrt(0 * curve.risk[-1])

    assert not hd.tune(NOISY, hd.Constant(1.0), 3.0, objective=objective).converged


def test_time_to_a_target():
    settled = RATES * 0.25 / (2 - RATES)
    usable = settled < 0.02
    times = np.log((1 - settled[usable]) / (0.02 - settled[usable])) / (RATES * (2 - RATES))[usable]
    tuned = hd.tune(NOISY, hd.Constant(1.0), 1e3, objective="time_to_target", target=0.01)
    assert tuned.value == pytest.approx(times.min(), rel=1e-3)
    missed = hd.tune(NOISY, hd.Constant(1.0), 5.0, objective="time_to_target", target=0.01)
    assert (missed.value, missed.converged) == (np.inf, False)
    assert "no setting reaches the target" in missed.message


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("mean_log_risk", lambda excess: np.log(excess[1:]).mean(axis=0)),
        (lambda curve: 1e-9 * curve.excess_risk.mean(), lambda excess: 1e-9 * excess.mean(axis=0)),
    ],
)
@pytest.mark.thorough
def test_other_objectives(objective, expected):
    values = expected(constant_excess(RATES[::20], np.linspace(0, 20, 201)[:, None]))
    tuned = hd.tune(NOISY, hd.Constant(1.0), 20.0, objective=objective)
    np.testing.assert_allclose(tuned.value, values.min(), rtol=1e-4)


@pytest.mark.parametrize(("combine", "reduce"), [("mean", np.mean), ("worst", np.max)])
@pytest.mark.thorough
def test_one_setting_for_several_problems(combine, reduce):
    problems = [
        hd.problems.two_level(high=k, low=k, noise_std=w) for k, w in ((1, 1.0), (0.1, 0.1))
    ]
    logs = np.log([constant_excess(RATES, 20, 1.0), constant_excess(RATES, 20, 0.1, 0.1)])
    tuned = hd.tune(problems, hd.Constant(1.0), 20.0, combine=combine)
    assert tuned.value == pytest.approx(reduce(logs, axis=0).min(), abs=1e-3)


@pytest.mark.parametrize(("bound", "edge"), [((None, 1e-7), 1e-7), ((0.9, 1.5), 0.9)])
def test_a_bound_is_reached_and_reported(bound, edge):
    tuned = hd.tune(NOISY, hd.Constant(1.0), 1e3, bounds={"step_size": bound})
    assert tuned.on_bound == ("step_size",)
    assert tuned.rule.step_size == pytest.approx(edge, rel=1e-12)


@pytest.mark.parametrize(
    ("frozen", "rule"), [("eta", hd.AdaGradNorm(1, 1e5)), ("b", hd.AdaGradNorm(1e7, 1))]
)
@pytest.mark.thorough
def test_a_huge_frozen_field_makes_adagrad_the_best_constant(frozen, rule):
    tuned = hd.tune(NOISY, rule, 20.0, frozen=[frozen])
    assert tuned.value == pytest.approx(np.log(constant_excess(RATES, 20.0).min()), abs=1e-3)


def test_a_problem_at_its_floor_does_not_pull_on_the_others():
    alone, together = (hd.tune(p, hd.Constant(1.0), 1e3) for p in (NOISY, [NOISY, QUIET]))
    just_enough = 1 - np.sqrt(1 + np.log(DEPTH) / 1e3)
    assert alone.rule.step_size < just_enough
    assert together.rule.step_size == pytest.approx(just_enough, rel=1e-2)


@pytest.mark.thorough
def test_a_frozen_field_stays():
    tuned = hd.tune(NOISY, hd.AdaGradNorm(7.0, 1.0), 20.0, frozen=["b"])
    nearby = [
        hd.predict(NOISY, hd.AdaGradNorm(7.0, factor * tuned.rule.eta), [20.0]).excess_risk[0]
        for factor in (0.97, 1.0, 1.03)
    ]
    assert (tuned.rule.b, np.argmin(nearby)) == (7.0, 1)


@pytest.mark.parametrize(
    ("knots", "horizon", "noise_std"),
    [
        (16, 30.0, 0.5),
        pytest.param(16, 1e4, 0.05, marks=SLOW),
        pytest.param(64, 1e3, 2.0, marks=SLOW),
    ],
)
@pytest.mark.slow
def test_a_free_form_schedule_finds_the_known_optimum(knots, horizon, noise_std):
    optimal = solve_ivp(
        lambda t, d: -(d**2) / (d + noise_std**2), (0, horizon), [1.0], rtol=1e-10, atol=0
    )
    problem = hd.problems.isotropic(noise_std=noise_std)
    tuned = hd.tune(problem, schedules.FreeForm.flat(horizon, knots, 1e3), horizon)
    assert 1 - 1e-5 < np.exp(tuned.value) / (optimal.y[0, -1] / 2) < 1.01


@SLOW
@pytest.mark.parametrize("name", ["noise", "power law", "few steps, B > d", "no noise"])
def test_a_free_form_schedule_is_no_worse_than_constant_or_cosine(name):
    problem, horizon, batch = HARD[name]
    rules = schedules.FreeForm.flat(horizon, 16), hd.Constant(1.0), schedules.Cosine(1.0, horizon)
    free, *others = (hd.tune(problem, rule, horizon, batch_size=batch).value for rule in rules)
    assert free <= min(others)


@SLOW
@pytest.mark.parametrize(
    "rule",
    [
        hd.RMSpropNorm(1, 1, 1),
        hd.DoG(1, 1),
        schedules.Piecewise([1, 1, 1], [1, 2]),
        schedules.Warmup(schedules.Linear(1, 1), 1),
        schedules.WarmupStableDecay(1, 1, 1, 1),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_rules_that_contain_a_constant_beat_the_best_one(rule):
    assert hd.tune(NOISY, rule, 30.0).value < np.log(constant_excess(RATES, 30.0).min())


@SLOW
def test_tuning_in_single_precision(single_precision):
    tuned = hd.tune(hd.problems.isotropic(noise_std=0.5), hd.Constant(1e6), 30.0)
    assert tuned.value == pytest.approx(np.log(constant_excess(RATES, 30.0).min()), abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frozen": ["eta"]}, "no field 'eta'. Its fields are step_size"),
        ({"frozen": "step_size"}, "no field left to tune"),
        ({"rule": hd.Polyak()}, "no field left to tune"),
        ({"bounds": {"step_size": (2, 1)}}, "low < high"),
        ({"bounds": {"step_size": (3, 4)}}, "Every setting tried diverges"),
        ({"objective": "best"}, "objective must be"),
        ({"objective": lambda curve: jnp.ones(2)}, "one number"),
        ({"target": 0.1}, "if, and only if"),
        ({"objective": "time_to_target", "target": 3.0}, "below the initial excess risk"),
        ({"horizon": 0.0}, "horizon must be positive"),
        ({"problem": hd.problems.isotropic(2), "horizon": 0.1}, "at least one step"),
        ({"problem": hd.problems.isotropic(teacher_norm=0)}, "nothing to tune"),
        ({"frozen": ["step_size"], "bounds": {"step_size": (1, 2)}}, "both frozen and bounded"),
        ({"problem": []}, "non-empty"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        hd.tune(**{"problem": NOISY, "rule": hd.Constant(1.0), "horizon": 10.0} | changes)
