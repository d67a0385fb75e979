"""Every rule with every loss: against the literal ODE, literal SGD, and each other."""

import itertools

import jax
import numpy as np
import pytest

import hdline as hd
from tests.catalogue import LOSSES, RULES, problem_for
from tests.helpers import ACCURACY, CURVES, DEPTH, assert_same_law, bare, standard_error
from tests.reference import Reference

KEY = jax.random.key(0)
TIMES = [0, 0.1, 1, 2.5, 5, 8]
LITERAL = ["squares", "logistic", "phase", "log_cosh"]


def pairs(losses, marks):
    return [
        pytest.param(rule, loss, marks=marks(rule, loss))
        for rule, loss in itertools.product(RULES, losses)
    ]


def on_diagonal(rule, loss):
    """Each loss once, and on least squares the rules that are left over."""
    i = list(RULES).index(rule)
    if list(LOSSES).index(loss) != (i if i < len(LOSSES) else 0):
        return pytest.mark.slow
    return pytest.mark.thorough if loss in ("logistic", "log_cosh") else ()


@pytest.mark.parametrize(
    ("rule", "loss"), pairs(LITERAL, lambda _, loss: () if loss == "squares" else pytest.mark.slow)
)
@pytest.mark.parametrize("limit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.brief_runs
def test_predict_matches_the_literal_ode(rule, loss, limit):
    problem = problem_for(loss, 400)
    problem = problem.limit() if limit else problem
    curve = bare(problem, RULES[rule], TIMES)
    np.testing.assert_allclose(
        [curve.risk, curve.step_size, curve.distance_sq],
        Reference(problem, RULES[rule], loss).ode(TIMES),
        rtol=1e-3 if rule in ("dog", "d_adaptation") else ACCURACY,
    )


@pytest.mark.parametrize(("rule", "loss"), pairs(LOSSES, on_diagonal))
@pytest.mark.brief_runs
def test_predict_matches_the_mean_of_simulate(rule, loss):
    # The other problems here compress to 384 modes, so this one shares their programs.
    problem = problem_for(loss, eigenvalues=np.repeat([0.4, 1.0, 1.6], 128))
    arguments = problem, RULES[rule], TIMES
    curve = hd.predict(*arguments, compress=False)
    runs = hd.simulate(*arguments, key=KEY, runs=100)
    assert curve.ok
    assert np.all(runs.ok)
    for name in CURVES:
        samples, predicted = np.asarray(getattr(runs, name)), getattr(curve, name)
        bound = 3 * standard_error(samples) + 0.03 * predicted
        np.testing.assert_array_less(np.abs(samples.mean(0) - predicted), bound, err_msg=name)


@pytest.mark.parametrize(
    ("rule", "loss"),
    [
        *((rule, "squares") for rule in RULES),
        *(("adagrad", loss) for loss in ("sampled", "phase", "huber", "log_cosh")),
        ("polyak", "phase"),
    ],
)
@pytest.mark.slow
def test_simulate_has_the_law_of_literal_sgd(rule, loss):
    problem = problem_for(loss, eigenvalues=np.array([1.0] * 12 + [0.3, 2.0]))
    steps, runs = np.array([0, 1, 2, 20]), 1500 if rule in ("polyak", "line_search") else 10_000
    curve = hd.simulate(problem, RULES[rule], steps * 3 / 14, key=KEY, runs=runs, batch_size=3)
    x, gamma = Reference(problem, RULES[rule], loss, batch_size=3).sgd(steps, runs)
    assert_same_law(curve.step_size, gamma)
    assert_same_law(curve.distance_sq, np.sum((x - np.asarray(problem.teacher)) ** 2, axis=-1))


@pytest.mark.parametrize(("rule", "loss"), list(itertools.product(RULES, LOSSES)))
@pytest.mark.slow
@pytest.mark.brief_runs
def test_starting_at_the_optimum_gives_no_nan(rule, loss):
    base = problem_for(loss, 400)
    problem = hd.Problem(base.loss, base.eigenvalues, base.teacher, base.teacher)
    curve = bare(problem, RULES[rule], [0, 0.1, 1, 2.5, 5, 1e4])
    assert not np.any(np.isnan([getattr(curve, name) for name in CURVES]))
    if loss != "sampled":  # Sampled labels are noise of their own.
        assert np.all(curve.excess_risk[:5] < DEPTH)


@pytest.mark.parametrize("rule", ["polyak", "line_search", "dog", "d_adaptation"])
@pytest.mark.brief_runs
def test_sgd_stays_at_the_optimum(rule):
    problem = hd.problems.isotropic(14, start_norm=1.0, overlap=1.0)
    runs = hd.simulate(problem, RULES[rule], [0, 5], key=KEY)
    np.testing.assert_array_equal(runs.risk, 0)
    assert np.all(np.isfinite(runs.step_size))


@pytest.mark.thorough
def test_single_runs_approach_the_limit_like_one_over_root_d():
    dimensions, times, spreads = [2**8, 2**10, 2**12, 2**14], np.linspace(0.5, 4, 8), []
    limit = bare(hd.problems.two_level(noise_std=1.0), RULES["adagrad"], times)
    for d in dimensions:
        problem = hd.problems.two_level(d, noise_std=1.0)
        runs = hd.simulate(problem, RULES["adagrad"], times, key=jax.random.key(d), runs=200)
        spreads.append(np.max(np.abs(runs.risk - limit.risk), axis=1))
    gaps = np.transpose(spreads)
    weights = gaps.mean(0) / standard_error(gaps)
    fit, covariance = np.polyfit(
        np.log(dimensions), np.log(gaps.mean(0)), 1, w=weights, cov="unscaled"
    )
    assert abs(fit[0] + 0.5) < 4 * np.sqrt(covariance[0, 0]) < 0.05


@pytest.mark.parametrize(
    ("problem", "rule", "message"),
    [
        (hd.problems.power_law(0.2, 1.0), hd.DoG(0.1, 1.0), "DoG .* distance is infinite"),
        (hd.problems.pareto(3.5), hd.LineSearch(), "second moment is infinite"),
        (hd.problems.isotropic(10), hd.RMSpropNorm(1, 1, 11), "at most d/B"),
        (hd.problems.isotropic(), hd.schedules.FromOptax(lambda step: 0.1), "has no steps"),
        (hd.problems.isotropic(), hd.Schedule(lambda t: 1 - t), "negative"),
        (hd.problems.isotropic(), hd.Schedule(lambda t: t**-0.5), "infinite"),
        (hd.problems.isotropic(9), hd.Schedule(lambda t: abs(t - 1) - 0.2), "negative"),
        (hd.problems.isotropic(loss=hd.PhaseRetrieval()), hd.Polyak(), "no gradient at X = 0"),
        (
            hd.problems.isotropic(loss=hd.PhaseRetrieval(), start_norm=0.1),
            hd.LineSearch(),
            "curvature α is not positive",
        ),
    ],
)
@pytest.mark.brief_runs
@pytest.mark.thorough
def test_a_pair_with_no_meaning_says_so(problem, rule, message):
    with pytest.raises(ValueError, match=message):
        bare(problem, rule, [2.0])
