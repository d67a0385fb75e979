"""`predict` with memory, against the exact recursion and against real runs."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from tests.catalogue import LOSSES, RULES, problem_for
from tests.helpers import (
    CURVES,
    DOUBLE_ONLY,
    bare,
    by_precision,
    random_problem,
    standard_error,
    thorough,
)
from tests.optimisers import literal, own

SLOW, THOROUGH = pytest.mark.slow, pytest.mark.thorough
RANKS = np.arange(1.0, 41)
TRACE = np.sum(RANKS**-1.4)
DEPTH = by_precision(1e-10, 1e-6)


def power_law(noise_std=0.0):
    return hd.Problem(hd.LeastSquares(), RANKS**-1.4, RANKS**-0.3, noise_std=noise_std)


def narrow(noise_std=0.0):
    """Every mode rings, and none is slow enough to hide the others."""
    return random_problem(40, noise_std=noise_std, eigenvalues=np.linspace(0.9, 1.1, 40))


def up_to(last, *also):
    steps = np.concatenate([np.geomspace(1, last, 40), np.linspace(0, last, 60 - len(also)), also])
    return np.sort(steps.round())


def assert_is_exact(optimiser, reference, problem, batch, steps, rtol=3e-3, **options):
    curve = bare(problem, optimiser, steps=steps, batch_size=batch, **options)
    exact = literal.exact_excess(reference, problem, batch, steps)
    assert curve.ok
    np.testing.assert_array_equal(curve.steps, steps)
    resolved = exact > DEPTH * exact[0]
    np.testing.assert_allclose(curve.excess_risk[resolved], exact[resolved], rtol=rtol)


@pytest.mark.parametrize(
    ("problem", "rate", "momentum", "batch", "last"),
    [
        (power_law(0.1), 0.02, 0.99, 32, 6000),
        (power_law(), 1e-4, 0.999, 1, 20_000),
        (power_law(), 0.05, 0.999, 256, 20_000),
        (narrow(), 0.02, 0.99, 256, 4000),
        (narrow(), 0.01, 0.999, 1024, 30_000),
        (narrow(), 2e-5, 0.999, 1024, 30_000),
        (narrow(1e-3), 3e-4, 0.99, 8, 8000),
        (narrow(), 2.3, 0.5, 1024, 2000),
    ],
)
@pytest.mark.thorough
def test_heavy_ball_ringing_included(problem, rate, momentum, batch, last):
    optimiser, reference = hd.SGD(rate, momentum), literal.sgd(rate, momentum)
    assert_is_exact(optimiser, reference, problem, batch, up_to(last))


@pytest.mark.parametrize("first", [157, 256, 500])
def test_a_save_at_the_step_where_the_ode_takes_over(first):
    # Exact steps come in stretches of 256, and here the ODE can take over after the first.
    optimiser, steps = hd.SGD(0.01, 0.5), np.append(first + np.arange(99), 3000)
    assert_is_exact(optimiser, literal.sgd(0.01, 0.5), power_law(0.1), 1, steps)


@given(st.floats(0, 3), st.floats(-3, -0.01), st.integers(0, 10), st.sampled_from([0, 0.3]))
def test_any_stable_heavy_ball(digits, share, log_batch, noise_std):
    momentum, batch = 1 - 0.9 * 10**-digits, 2**log_batch
    problem = hd.problems.isotropic(40, noise_std=noise_std)
    rate = (
        10**share * 2 * batch * (1 - momentum**2) / (41 * (1 + momentum) + batch * (1 - momentum))
    )
    optimiser, reference = hd.SGD(rate, momentum), literal.sgd(rate, momentum)
    assert_is_exact(optimiser, reference, problem, batch, up_to(1500))


def tail(start):
    return lambda k: 1 / max(k - start + 1, 1)


COSINE = optax.warmup_cosine_decay_schedule(0.0, 0.02, 3000, 8000)
COSINE_RATES = np.asarray(COSINE(np.arange(8001)), float)
DROPS = optax.piecewise_constant_schedule(0.1, {3000: 0.1, 5000: 5.0})
CASES = {
    "Nesterov, decay and a cosine": (
        hd.SGD(COSINE, 0.99, True, 0.01),
        literal.sgd(COSINE_RATES.__getitem__, 0.99, True, 0.01),
    ),
    "DANA-decaying": (
        hd.Dana(0.375 / TRACE, 0.1 / TRACE, exponent=1 / 1.4),
        literal.dana(0.375 / TRACE, 0.1 / TRACE, exponent=1 / 1.4),
    ),
    "DANA-constant": (
        hd.Dana(0.375 / TRACE, 0.1 / (40 * TRACE), 6.0, jnp.zeros(())),
        literal.dana(0.375 / TRACE, 0.1 / (40 * TRACE), 6.0),
    ),
    "drops": (
        hd.SGD(DROPS, 0.99),
        literal.sgd(lambda k: 0.1 if k < 3000 else 0.01 if k < 5000 else 0.05, 0.99),
    ),
    "a switch between steps": (
        hd.SGD(hd.schedules.Piecewise([0.1, 0.01], [2999.5 * 64 / 40]), 0.9),
        literal.sgd(lambda k: (0.1 if k < 3000 else 0.01) * 64 / 40, 0.9),
    ),
    "schedule-free": (hd.ScheduleFree(0.8, 0.95), literal.schedule_free(0.8, 0.95)),
    "schedule-free, m = 0.999": (hd.ScheduleFree(0.05, 0.999), literal.schedule_free(0.05, 0.999)),
    "weight decay alone": (hd.SGD(0.5, weight_decay=1e-3), literal.sgd(0.5, decay=1e-3)),
    "a tail average": (
        hd.SGD(0.5, average=hd.TailAverage(3000)),
        literal.sgd(0.5, weight=tail(3000)),
    ),
    "everything": (
        hd.SGD(0.05, 0.9, True, 1e-3, average=hd.Ema(0.998)),
        literal.sgd(0.05, 0.9, True, 1e-3, lambda k: 0.002),
    ),
    "a user's": (own.TwoPoint(0.05, 0.95), own.two_point(0.05, 0.95)),
    "a user's with a constant buffer": (own.Tethered(0.05), own.tethered(0.05)),
    "a user's with rare events": (own.Lookahead(0.05), own.lookahead(0.05)),
}


@pytest.mark.parametrize("name", thorough(CASES, "DANA-decaying", "Nesterov, decay and a cosine"))
@pytest.mark.parametrize("noise_std", [0.0, 0.2])
@pytest.mark.brief_runs
def test_every_optimiser_matches_the_exact_recursion(name, noise_std):
    steps = up_to(8000, 2999, 3000, 3001, 3002, 3010, 3030, 3100, 3300, 5001, 5020, 5100)
    assert_is_exact(*CASES[name], power_law(noise_std), 64, steps)


@SLOW
@pytest.mark.brief_runs
def test_another_solver_follows_the_same_equation():
    optimiser, reference = hd.SGD(1e-4, 0.995), literal.sgd(1e-4, 0.995)
    assert_is_exact(optimiser, reference, narrow(), 64, up_to(5000), solver=diffrax.Tsit5())


@SLOW
@pytest.mark.parametrize(
    ("optimiser", "batch"),
    [
        (hd.SGD(0.15, 0.999), 1024),
        (hd.SGD(0.3, 0.99, True), 256),
        (hd.Dana(0.375 / 3.1, 0.1 / 3.1, exponent=1 / 1.4), 1),
        (hd.ScheduleFree(1.0, 0.98), 16),
    ],
)
def test_compression_keeps_the_ringing(optimiser, batch):
    ranks, rng = np.arange(1.0, 5001), np.random.default_rng(0)
    problem = hd.Problem(hd.LeastSquares(), ranks**-1.4, rng.standard_normal(5000))
    risks = (
        bare(problem, optimiser, steps=up_to(2e4), batch_size=batch, compress=flag).excess_risk
        for flag in (True, False)
    )
    np.testing.assert_allclose(*risks, rtol=1e-3)


@SLOW
@pytest.mark.parametrize("optimiser", [hd.Dana(0.005, 0.001, 2.0), hd.ScheduleFree(1.0, 0.99)])
def test_compression_where_every_mode_rings(optimiser):
    problem = random_problem(eigenvalues=np.linspace(0.1, 1, 1500))
    few, every = (
        bare(problem, optimiser, steps=up_to(3000), batch_size=1024, compress=flag).excess_risk
        for flag in (True, False)
    )
    resolved = every > DEPTH * every[0]
    np.testing.assert_allclose(few[resolved], every[resolved], rtol=1e-3)


@THOROUGH
@pytest.mark.brief_runs
@pytest.mark.parametrize("limit", [False, pytest.param(True, marks=SLOW)])
def test_an_average_that_starts_late_is_as_one_that_starts_early(limit):
    # By step 3,000 the iterate is stationary, so only the steps since the start matter.
    problem, since = narrow(0.3), np.array([10, 100, 1e3, 1e4, 1e6])
    early, late = (
        bare(
            problem.limit() if limit else problem,
            hd.SGD(0.01, average=hd.TailAverage(start)),
            steps=start + since,
        ).excess_risk
        for start in (3000, by_precision(1e9, 1e6))
    )
    np.testing.assert_allclose(late, early, rtol=3e-3)


@THOROUGH
@pytest.mark.brief_runs
def test_a_previous_iterate_serves_as_well_as_a_velocity_in_single_precision(single_precision):
    ranks = np.arange(1.0, 3001)
    problem = hd.Problem(hd.LeastSquares(), ranks**-2, ranks**-0.1, noise_std=1e-3)
    velocity, previous = (
        bare(problem, optimiser, steps=np.logspace(0, 9, 10))
        for optimiser in (hd.SGD(0.02, 0.9), own.TwoPoint(0.02, 0.9))
    )
    assert previous.status == hd.Status.ok
    np.testing.assert_allclose(previous.excess_risk, velocity.excess_risk, rtol=1e-3)


@THOROUGH
@pytest.mark.brief_runs
def test_weight_decay_may_carry_the_error_far_above_its_start():
    teacher = np.ones(40)
    problem = hd.Problem(hd.LeastSquares(), teacher, teacher, teacher * (1 + 2.0**-22))
    reference = literal.sgd(0.01, decay=0.3)
    assert_is_exact(hd.SGD(0.01, weight_decay=0.3), reference, problem, 1, up_to(1000))


def test_a_feature_that_is_off_stays_off_under_jit_and_vmap():
    seen = []
    optimisers = hd.SGD(jnp.array([0.1, 0.2]), jnp.array([0.5, 0.9]))
    jax.jit(jax.vmap(lambda o: seen.append((o.decays_weights, o.momentum.shape))))(optimisers)
    assert seen == [(False, ())]


def pairs():
    """Each loss and each rule at least once, with momentum and weight decay."""
    losses = [*LOSSES, "squares", "squares"]
    return [
        pytest.param(rule, loss, marks=THOROUGH if rule == "polyak" else SLOW)
        for rule, loss in zip(RULES, losses, strict=True)
    ]


@pytest.mark.parametrize(("rule", "loss"), pairs())
@pytest.mark.brief_runs
def test_other_losses_and_rules_match_real_runs(rule, loss):
    problem = problem_for(loss, eigenvalues=np.repeat([0.4, 1.0, 1.6], 128))
    average = hd.Ema(0.995) if rule in ("schedule", "dog") else None
    optimiser = hd.SGD(RULES[rule], 0.3, True, 0.1, average=average)
    arguments = problem, optimiser, [0, 0.1, 1, 2.5, 5, 8]
    curve, runs = bare(*arguments), hd.simulate(*arguments, key=jax.random.key(0), runs=100)
    assert curve.ok
    for name in CURVES:
        samples, predicted = np.asarray(getattr(runs, name)), getattr(curve, name)
        bound = 3 * standard_error(samples) + 0.03 * predicted
        np.testing.assert_array_less(np.abs(samples.mean(0) - predicted), bound, err_msg=name)


@pytest.mark.parametrize(
    "optimiser",
    [
        pytest.param(hd.SGD(2e-3, 0.9, weight_decay=0.05), marks=THOROUGH),
        pytest.param(hd.SGD(hd.AdaGradNorm(20.0, 0.2), 0.9, True), marks=SLOW),
        pytest.param(hd.ScheduleFree(0.02), marks=SLOW),
        pytest.param(hd.Dana(0.02, 1e-4), marks=SLOW),
    ],
)
def test_tables_match_real_runs(optimiser):
    rng = np.random.default_rng(0)
    rows = (
        rng.standard_normal((400, 30)) * rng.uniform(0.5, 1.5, (400, 1)) * np.geomspace(1, 0.1, 30)
    )
    targets = rows @ rng.standard_normal((30, 2)) + rng.standard_normal((400, 2))
    problem = hd.DataProblem(rows[:300], targets[:300], test=(rows[300:], targets[300:]))
    options = {"steps": [0, 10, 100, 500, 2000, 6000], "batch_size": 4}
    curve = bare(problem, optimiser, **options)
    runs = hd.simulate(problem, optimiser, key=jax.random.key(0), runs=100, **options)
    assert curve.ok
    for name in (*CURVES, "test_risk"):
        samples, predicted = np.asarray(getattr(runs, name)), getattr(curve, name)
        bound = 3 * standard_error(samples) + 0.03 * predicted
        np.testing.assert_array_less(np.abs(samples.mean(0) - predicted), bound, err_msg=name)


@pytest.mark.brief_runs
def test_in_the_limit_momentum_only_raises_the_step_size():
    problem, times = hd.problems.isotropic(noise_std=0.5), np.array([0.5, 3.0])
    curve = bare(problem, hd.SGD(hd.Constant(0.1), 0.9), times)
    # At γ = 1, the squared error obeys D′ = −D + ω².
    np.testing.assert_allclose(curve.excess_risk, (0.25 + 0.75 * np.exp(-times)) / 2, rtol=1e-3)
    np.testing.assert_allclose(curve.step_size, 0.1, rtol=1e-6)


@THOROUGH
@pytest.mark.brief_runs
def test_a_uniform_average_reaches_the_statistical_limit():
    optimiser = hd.SGD(hd.Constant(0.01), average=hd.TailAverage())
    curve = bare(hd.problems.isotropic(teacher_norm=0, noise_std=0.5), optimiser, [1e6])
    assert curve.excess_risk[0] == pytest.approx(0.25 / 2e6 / (1 - 0.01 / 2), rel=2e-3)


@THOROUGH
@pytest.mark.brief_runs
def test_a_uniform_average_is_right_from_the_start_in_the_limit():
    # With so small a step size the noise is negligible, and the error is exp(−γt).
    decays = np.array([1e-2, 0.1, 1, 3])
    optimiser = hd.SGD(hd.Constant(1e-5), average=hd.TailAverage())
    curve = bare(hd.problems.isotropic(), optimiser, decays / 1e-5)
    np.testing.assert_allclose(curve.excess_risk, (np.expm1(-decays) / decays) ** 2 / 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("optimiser", "message"),
    [
        (hd.SGD(0.1), "no learning rate for each step"),
        (hd.Dana(hd.Constant(1.0), 0.1), "Dana counts steps"),
        (hd.SGD(hd.Constant(1.0), average=hd.Ema(0.9)), "Ema counts steps"),
        (hd.SGD(hd.Constant(1.0), average=hd.TailAverage(5)), "TailAverage counts steps"),
        (own.TwoPoint(hd.Constant(1.0), 0.5), "TwoPoint counts steps"),
    ],
)
def test_what_has_no_limit_is_refused_on_a_continuous_spectrum(optimiser, message):
    with pytest.raises(ValueError, match=message):
        bare(hd.problems.isotropic(), optimiser, [1.0])


@pytest.mark.parametrize("name", own.NOT_LINEAR)
def test_an_update_that_is_not_linear_is_refused(name):
    with pytest.raises(ValueError, match="cannot be predicted"):
        bare(narrow(), own.of_gradient(own.NOT_LINEAR[name])(0.01), steps=[10])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hd.SGD(0.1, 1.0), "momentum must be at least 0 and below 1"),
        (lambda: hd.SGD(-0.1), "learning_rate must be non-negative"),
        (lambda: hd.SGD("fast"), "learning_rate must hold real numbers"),
        (lambda: hd.SGD(hd.SGD(0.1)), "not an optimiser"),
        (lambda: hd.SGD(0.1, 0.9, 1e-4), "nesterov must be"),
        (lambda: hd.SGD(0.1, average=0.99), "hd.Ema"),
        (lambda: hd.Ema(1.0), "decay must be"),
        (lambda: bare(narrow(), hd.SGD(0.1)), "either times"),
        (lambda: bare(narrow(), hd.SGD(0.1), [1.0], steps=[1]), "either times"),
        (lambda: bare(narrow(), hd.SGD(0.1), steps=[5, 1]), "steps must be sorted"),
        (lambda: bare(hd.problems.isotropic(), hd.Constant(1), steps=[1]), "has no steps"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@THOROUGH
@pytest.mark.brief_runs
def test_members_of_a_batch_are_as_they_are_alone():
    problem, steps, momenta = narrow(0.1), up_to(1500), jnp.array([0.0, 0.95, 0.9999, 1.0])
    curves = jax.vmap(lambda m: bare(problem, hd.SGD(0.01, m), steps=steps, batch_size=8))(momenta)
    for i in (0, 1):
        exact = literal.exact_excess(literal.sgd(0.01, float(momenta[i])), problem, 8, steps)
        np.testing.assert_allclose(curves.excess_risk[i], exact, rtol=3e-3)
    assert curves.message.startswith("2 ok; 1 diverged")
    assert np.all(np.isnan(curves.risk[3]))


@SLOW
@DOUBLE_ONLY
@pytest.mark.brief_runs
@pytest.mark.parametrize(
    ("optimiser", "mode"),
    [
        (hd.SGD(hd.schedules.Cosine(0.02, 700.0, 1e-3), 0.95, True, 1e-3), "reverse"),
        (hd.SGD(hd.AdaGradNorm(1.0, 0.05), 0.9, average=hd.Ema(0.99)), "forward"),
        (hd.Dana(0.1, 0.01, 7.0, 0.6), "forward"),
        (hd.SGD(0.2, average=hd.TailAverage(1500.3)), "forward"),
    ],
)
def test_gradients_match_finite_differences(optimiser, mode):
    problem, (arrays, static) = power_law(0.2), eqx.partition(optimiser, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    @eqx.filter_jit
    def score(logs, adjoint=None, rtol=None):
        fields = jax.tree.unflatten(structure, list(jnp.array(leaves) * jnp.exp(logs)))
        options = {"steps": [100, 1000, 4000], "batch_size": 8, "adjoint": adjoint, "rtol": rtol}
        return jnp.log(bare(problem, eqx.combine(fields, static), **options).excess_risk).sum()

    zero = jnp.zeros(len(leaves))
    gradient = (
        jax.grad(score)(zero)
        if mode == "reverse"
        else jax.jacfwd(score)(zero, diffrax.ForwardMode())
    )
    differences = [
        (score(h, None, 1e-11) - score(-h, None, 1e-11)) / 2e-5 for h in 1e-5 * jnp.eye(len(zero))
    ]
    np.testing.assert_allclose(gradient, differences, rtol=1e-4, atol=1e-5)
