import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import hdline as hd
from hdline import schedules
from tests.helpers import ACCURACY, by_precision
from tests.reference import Reference

pytestmark = pytest.mark.brief_runs

ISOTROPIC = hd.problems.isotropic()
LATE_PULSE = ACCURACY + by_precision(0, 4 * float(np.spacing(np.float32(1e4))))
"""A pulse of γ = 1 near t = 1e4 also loses a few rounding units of t."""
CASES = [
    (schedules.Cosine(1.0, 4.0, 0.2), [1, 0.6 + 0.4 / 2**0.5, 0.6, 0.2, 0.2]),
    (schedules.Linear(1.0, 4.0), [1, 0.75, 0.5, 0, 0]),
    (schedules.PowerDecay(1.0, 2.0, 2.0), [1, 4 / 9, 1 / 4, 1 / 9, 1 / 25]),
    (schedules.Warmup(0.5, 2.0), [0, 0.25, 0.5, 0.5, 0.5]),
    (schedules.Warmup(schedules.Linear(1.0, 8.0), 2.0), [0, 7 / 16, 0.75, 0.5, 0]),
    (schedules.WarmupStableDecay(1.0, 2.0, 1.0, 2.0, 0.5), [0, 0.5, 1, 0.75, 0.5]),
    (schedules.WarmupStableDecay(1.0, 0.0, 4.0, 0.0), [1, 1, 1, 0, 0]),
    (schedules.Piecewise([1.0, 0.1, 0.5], [2.0, 8.0]), [1, 1, 0.1, 0.1, 0.5]),
    (schedules.FreeForm([0.2, 1.0, 0.4], 8.0), [0.2, 0.6, 1, 0.8, 0.4]),
]


@pytest.mark.parametrize(("schedule", "expected"), CASES, ids=lambda x: type(x).__name__)
def test_a_schedule_has_its_values_and_its_closed_form_risk(schedule, expected):
    times = np.array([0.0, 1, 2, 4, 8])
    np.testing.assert_allclose(schedule(times), expected, atol=1e-14)
    curve = hd.predict(ISOTROPIC, schedule, times)
    np.testing.assert_allclose(curve.step_size, expected, atol=1e-14)
    exponent = quad(lambda t: (schedule(t) - 2) * schedule(t), 0, 8, points=range(1, 8))[0]
    assert curve.risk[-1] == pytest.approx(np.exp(exponent) / 2, rel=ACCURACY)


def pulse(start, width, t):
    return jnp.where((t >= start) & (t < start + width), 1.0, 1e-4)


@given(st.floats(0, 0.9999), st.floats(1e-4, 2e-4))
def test_a_short_pulse_is_found_and_taken_exactly(place, share):
    start, width = 1e4 * place, 1e4 * share
    rule = hd.Schedule(jax.tree_util.Partial(pulse, jnp.array(start), jnp.array(width)))
    inside = min(width, 1e4 - start)
    expected = np.exp(-inside - (1e4 - inside) * 1e-4 * (2 - 1e-4)) / 2
    assert hd.predict(ISOTROPIC, rule, [1e4]).risk[0] == pytest.approx(expected, rel=LATE_PULSE)


def test_a_smooth_pulse_and_an_infinite_slope():
    def schedule(t):
        return 1e-6 * jnp.sqrt(t) + jnp.exp(-(((t - 6180.3) / 0.3) ** 2))

    exponent = quad(lambda t: (schedule(t) - 2) * schedule(t), 0, 1e4, points=[6178, 6183])[0]
    curve = hd.predict(ISOTROPIC, hd.Schedule(schedule), [1e4])
    assert curve.risk[0] == pytest.approx(np.exp(exponent) / 2, rel=LATE_PULSE)


def test_a_stiff_system_follows_its_schedule_between_steps():
    rule, times = schedules.Cosine(1.0, 1e9, 0.01), np.linspace(1e6, 1e9, 200)
    curve = hd.predict(hd.problems.isotropic(noise_std=1.0), rule, times)
    np.testing.assert_allclose(curve.distance_sq, rule(times) / (2 - rule(times)), rtol=ACCURACY)


@pytest.mark.slow
def test_an_optax_schedule_keeps_its_own_units_in_both_engines():
    rates = optax.join_schedules(
        [optax.linear_schedule(0, 0.02, 30), optax.piecewise_constant_schedule(0.02, {2000: 0.1})],
        [30],
    )
    steps = np.array([0, 7, 29, 30, 2029, 2030, 2100])
    arguments = hd.problems.isotropic(70, noise_std=1.0), schedules.FromOptax(rates), steps * 3 / 70
    curve = hd.predict(*arguments, batch_size=3)
    runs = hd.simulate(*arguments, batch_size=3, key=jax.random.key(0))
    for learning_rate in (curve.learning_rate, runs.learning_rate[0]):
        np.testing.assert_allclose(learning_rate, rates(steps), rtol=1e-6)


def test_a_schedule_that_changes_at_every_step_is_followed_or_refused():
    rates = np.where(np.arange(4001) % 10 == 0, 0.012, 0.001)
    rule = schedules.FromOptax(lambda count: jnp.asarray(rates)[count])
    problem = hd.problems.isotropic(200)
    exact = np.prod(1 - 2 * rates[:1200] + 202 * rates[:1200] ** 2) / 2
    assert hd.predict(problem, rule, [6.0]).risk[0] == pytest.approx(exact, rel=2e-3)
    with pytest.raises(ValueError, match="more large jumps"):
        hd.predict(problem, rule, [20.0])


@pytest.mark.thorough
def test_a_fractional_power_may_end_at_zero():
    arguments = hd.problems.isotropic(100), hd.Schedule(lambda t: (1 - t / 20) ** 1.5), [20.0]
    curve, runs = hd.predict(*arguments), hd.simulate(*arguments, key=jax.random.key(0))
    assert curve.risk[0] == pytest.approx(Reference(*arguments[:2]).ode([20.0])[0, 0], rel=ACCURACY)
    near_zero = by_precision(1e-20, 1e-6**1.5)  # In float32, 1 − t/20 is a few rounding units.
    np.testing.assert_allclose([curve.step_size, runs.step_size[0]], 0, atol=near_zero)


def test_the_last_step_size_of_a_run_is_checked_too():
    rule = hd.Schedule(lambda t: 0.95 - t)
    runs = hd.simulate(hd.problems.isotropic(10), rule, [1.0], key=jax.random.key(0))
    assert np.all(runs.status == hd.Status.invalid)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: schedules.Piecewise([1.0], [1.0]), "one more of values"),
        (lambda: schedules.Piecewise([1, 2, 3], [2, 1]), "switch_times must be sorted"),
        (lambda: schedules.Cosine(1.0, -1.0), "duration must be positive"),
        (lambda: schedules.Warmup(hd.Polyak(), 1.0), "function of t, not Polyak"),
        (lambda: hd.Schedule(0.1), "must be a function"),
    ],
)
def test_bad_schedules_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.thorough
def test_with_momentum_a_short_run_takes_every_one_of_too_many_pulses():
    rates = np.full(1001, 1e-5)
    rates[:300:2], rates[700] = 1e-3, 0.02
    optimiser = hd.SGD(lambda count: jnp.asarray(rates)[count], 0.5)
    # E x², E xv and E v² for K = I in 4 dimensions, where E‖g‖² is 6‖x‖².
    xx, xv, vv = 1.0, 0.0, 0.0
    for rate in rates[:1000]:
        xv, vv = 0.5 * xv + xx, 0.25 * vv + xv + 6 * xx
        xx, xv = xx - 2 * rate * xv + rate**2 * vv, xv - rate * vv
    curve = hd.predict(hd.problems.isotropic(4), optimiser, steps=[1000])
    assert curve.risk[0] == pytest.approx(xx / 2, rel=1e-4)
