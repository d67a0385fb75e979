"""Gradients of `predict`, against central differences and closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hdline as hd
from hdline import schedules
from tests.catalogue import LOSSES, problem_for
from tests.helpers import ACCURACY, bare, by_precision

pytestmark = pytest.mark.brief_runs

SLOW = pytest.mark.slow
MODES = ["forward", "reverse"]
RULES = {
    "adagrad": hd.AdaGradNorm(0.7, 1.0),
    "rmsprop": hd.RMSpropNorm(0.7, 0.4, 0.3),
    "dog": hd.DoG(0.3, 0.7),
    "d_adaptation": hd.DAdaptation(0.3, 0.7),
    "constant": hd.Constant(0.6),
    "piecewise": schedules.Piecewise([0.9, 0.3, 0.6], [4.1, 6.2]),
    # The warm-up ends between two steps. On one, the curve has a corner and no gradient.
    "warmup_stable_decay": schedules.WarmupStableDecay(0.9, 1.101, 3.0, 2.7, 0.1),
    "warm_cosine": schedules.Warmup(schedules.Cosine(0.9, 7.1, 0.1), 3.3),
    "power_decay": schedules.PowerDecay(0.9, 2.0, 0.7),
    "free_form": schedules.FreeForm([0.5, 0.9, 0.7, 0.2], 7.5),
}
DIFFERENCES = {}


def assert_gradient_matches_differences(case, predict, inputs, mode):
    """`predict(inputs, **options)` gives a curve. Every leaf of the inputs is checked.

    Both modes of one `case` are checked against the same differences.
    """
    x, unravel = ravel_pytree(inputs)

    def score(x, **options):
        curve = predict(unravel(x), **options)
        return jnp.log(curve.excess_risk[-1]) + 0.3 * curve.step_size[-1] + 0.1 * curve.risk[0]

    if mode == "forward":
        gradient = jax.jit(jax.jacfwd(lambda x: score(x, adjoint=diffrax.ForwardMode())))(x)
    else:
        gradient = jax.jit(jax.grad(score))(x)
    if case not in DIFFERENCES:
        with jax.enable_x64(True):
            fine, x = jax.jit(lambda x: score(x, rtol=1e-11)), np.asarray(x, float)
            steps = 1e-5 * np.eye(len(x))
            DIFFERENCES[case] = np.array([(fine(x + h) - fine(x - h)) / 2e-5 for h in steps])
    differences = DIFFERENCES[case]
    floor = ACCURACY / 10 * np.abs(differences).max()
    np.testing.assert_allclose(np.asarray(gradient), differences, 10 * ACCURACY, floor)


def quick(case, *chosen):
    return pytest.param(*case, marks=() if case in chosen else SLOW)


@pytest.mark.parametrize(
    ("name", "mode", "limit"),
    [
        quick(
            (name, mode, limit),
            ("adagrad", "reverse", False),
            ("piecewise", "forward", True),
            ("dog", "forward", True),
        )
        for name in RULES
        for mode in MODES
        for limit in (True, False)
    ],
)
@pytest.mark.thorough
def test_rule_fields_noise_and_horizon(name, mode, limit):
    def predict(inputs, **options):
        rule, noise_std, horizon = inputs
        problem = hd.problems.two_level(400, low=0.2, noise_std=noise_std)
        # Among the discrete steps, a small difference sees only the flat of a stair.
        times = jnp.array([0.1 * horizon if limit else 0.801, horizon])
        return bare(problem.limit() if limit else problem, rule, times, **options)

    assert_gradient_matches_differences((name, limit), predict, (RULES[name], 0.4, 8.0), mode)


@pytest.mark.parametrize(
    ("loss", "mode", "rule"),
    [
        quick((loss, mode, rule), ("squares", "reverse", "adagrad"), ("huber", "forward", "polyak"))
        for loss in LOSSES
        for mode, rule in zip(
            MODES * 2, ["adagrad", "adagrad", "polyak", "line_search"], strict=True
        )
        if rule == "adagrad" or loss in ("squares", "huber", "logistic")
    ],
)
@pytest.mark.slow
def test_eigenvalues_teacher_and_start_with_repeats_and_from_zero(loss, mode, rule):
    base = problem_for(loss, eigenvalues=np.array([1.0, 1.0, 0.5, 0.2]))
    make = {"polyak": hd.Polyak, "line_search": hd.LineSearch}.get(rule)
    start = base.start if loss == "phase" else 0 * base.start

    def predict(inputs, **options):
        problem = hd.Problem(base.loss, *inputs, base.noise_std)
        rule = make() if make else hd.AdaGradNorm(0.7, 1.0)  # In the precision now in force.
        return bare(problem.limit() if mode == "forward" else problem, rule, [0, 3], **options)

    assert_gradient_matches_differences(
        (loss, mode, rule), predict, (base.eigenvalues, base.teacher, start), mode
    )


SWITCHES = {
    "declared": lambda at, late: hd.Schedule(lambda t: jnp.where(t < at, 0.5, late), jumps=at),
    "where": lambda at, late: hd.Schedule(lambda t: jnp.where(t**2 < at**2, 0.5, late)),
    "floor": lambda at, late: hd.Schedule(
        lambda t: 0.5 + (late - 0.5) * jnp.floor(t / at).clip(0, 1)
    ),
    "search": lambda at, late: hd.Schedule(
        lambda t: jnp.array([9, 0.5, late])[jnp.searchsorted(jnp.array([-1, at]), t)]
    ),
}


@pytest.mark.parametrize(
    ("mode", "written"),
    [
        quick((mode, written), ("reverse", "where"), ("forward", "search"))
        for mode in MODES
        for written in SWITCHES
    ],
)
@pytest.mark.slow
def test_analytic_gradients_in_a_switch_time_and_a_far_horizon(mode, written):
    def log_distance(x):
        switch, horizon, late, noise_std = x
        rule = SWITCHES[written](switch, late)
        adjoint = diffrax.ForwardMode() if mode == "forward" else None
        problem = hd.problems.isotropic(noise_std=noise_std)
        curve = bare(problem, rule, jnp.array([horizon, 1e8 * horizon]), adjoint=adjoint)
        return jnp.log(curve.distance_sq).sum()

    def closed_form(x):
        switch, horizon, late, noise_std = x
        settled = noise_std**2 * jnp.array([0.5, late]) / (2 - jnp.array([0.5, late]))
        at_switch = settled[0] + (1 - settled[0]) * jnp.exp(-0.75 * switch)
        decay = jnp.exp(-late * (2 - late) * (horizon - switch))
        return jnp.log(settled[1] + (at_switch - settled[1]) * decay) + jnp.log(settled[1])

    x = jnp.array([2.0, 5.0, 0.2, 0.3])
    gradient = (jax.jacfwd if mode == "forward" else jax.grad)(log_distance)(x)
    np.testing.assert_allclose(gradient, jax.grad(closed_form)(x), rtol=ACCURACY)


@pytest.mark.parametrize(
    ("mode", "written"),
    [quick((m, w), ("forward", "declared")) for m in MODES for w in ("declared", "where")],
)
def test_a_time_among_the_discrete_steps_has_the_slope_of_one_step(mode, written):
    def risks(x):
        rule, times = SWITCHES[written](x[0], 0.2), jnp.array([0.0, x[1], x[1], 6.0])
        adjoint = diffrax.ForwardMode() if mode == "forward" else None
        return bare(hd.problems.isotropic(100), rule, times, adjoint=adjoint).risk

    # Each step multiplies the risk by a factor. Of the 500 steps to t = 5.005, 201 are early.
    early, late = (1 - 2 * gamma / 100 + gamma**2 * 102 / 100**2 for gamma in (0.5, 0.2))
    at_five, at_six = (early**201 * late**steps / 2 for steps in (299, 399))
    in_switch, in_time = 100 * (1 - late / early), 100 * (late - 1)
    expected = [[0, 0], *[[in_switch * at_five, in_time * at_five]] * 2, [in_switch * at_six, 0]]
    jacobian = (jax.jacfwd if mode == "forward" else jax.jacrev)(risks)(jnp.array([2.005, 5.005]))
    np.testing.assert_allclose(jacobian, expected, rtol=by_precision(1e-9, ACCURACY))


@pytest.mark.parametrize("limit", [pytest.param(True, marks=SLOW), False])
@pytest.mark.slow
def test_gradients_stay_finite_beside_diverged_members(limit):
    problem = hd.problems.isotropic(200)
    problem, rate = problem.limit() if limit else problem, 0.5

    def total(rate):
        def member(factor):
            curve = bare(problem, hd.Constant(factor * rate), [20.0])
            return jnp.where(curve.ok, jnp.log(jnp.where(curve.ok, curve.risk[0], 1)), 0)

        return jax.vmap(member)(jnp.array([1.0, 7.0, 1e6])).sum()

    expected = 20 * (2 * rate * (1 if limit else 1.01) - 2)
    assert jax.grad(total)(rate) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_reverse_mode_memory_does_not_grow_with_the_horizon():
    def memory(horizon):
        def risk(rate):
            return bare(hd.problems.isotropic(), hd.Constant(rate), [horizon]).risk[0]

        return jax.jit(jax.grad(risk)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert memory(1e9) < 2 * memory(10.0)
