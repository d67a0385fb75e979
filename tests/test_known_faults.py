"""Faults that users of other ODE solvers and optimisers have reported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hdline as hd
from hdline.tuning.objectives import TimeToTarget
from tests.catalogue import RULES
from tests.helpers import ACCURACY, rounding

pytestmark = pytest.mark.brief_runs

ISOTROPIC = hd.problems.isotropic()


@pytest.mark.parametrize("horizon", [0.1 + 0.2, 1e9 / 3, 1e12])
def test_the_last_save_is_finite_at_a_long_horizon(horizon):
    noisy, times = hd.problems.isotropic(noise_std=1.0), jnp.geomspace(1e-3, horizon, 7)
    curve = hd.predict(noisy, hd.Constant(1.0), times)
    assert curve.ok
    np.testing.assert_allclose(curve.risk, 1, rtol=1e-5)  # It starts where it settles.


@pytest.mark.parametrize("switch", [0.3, 7.0])
@pytest.mark.parametrize("ulps", [-1, 0, 1])
def test_the_last_save_is_finite_on_a_break(switch, ulps):
    rule = hd.schedules.Piecewise([1.0, 0.1], [switch])
    curve = hd.predict(ISOTROPIC, rule, [0.0, switch + ulps * np.spacing(switch)])
    np.testing.assert_allclose(curve.risk, np.exp([0, -switch]) / 2, rtol=ACCURACY)


@pytest.mark.slow
def test_gradients_in_a_stopping_time_and_in_a_batch_of_unequal_horizons():
    def both(step_size, horizon):
        curve = hd.predict(ISOTROPIC, hd.Constant(step_size), horizon * np.linspace(0, 1, 50))
        crossing = jnp.exp(TimeToTarget(jnp.log(0.5) - 1).score(curve))
        return jnp.array([jnp.log(curve.risk[-1]), crossing])

    horizons = jnp.array([0.0, 2.0, 30.0])
    in_rate, in_horizon = jax.jit(jax.vmap(jax.jacrev(both, (0, 1)), (None, 0)))(0.5, horizons)
    # log R falls at the rate 2γ − γ², so the target is met at t = 1/(2γ − γ²).
    np.testing.assert_allclose(in_rate[:, 0], -horizons, rtol=max(1e-4, ACCURACY))
    np.testing.assert_allclose(in_horizon[1:, 0], -0.75, rtol=max(1e-4, ACCURACY))
    np.testing.assert_allclose(in_rate[1:, 1], -1 / 0.75**2, rtol=max(1e-4, ACCURACY))


@pytest.mark.parametrize(
    "rule", [n if n == "polyak" else pytest.param(n, marks=pytest.mark.slow) for n in RULES]
)
def test_a_zero_gradient_is_no_division_by_zero(rule):
    solved = hd.problems.isotropic(20, teacher_norm=0.0), RULES[rule], [0.0, 1.0, 100.0]
    for curve in (hd.predict(*solved), hd.simulate(*solved, key=jax.random.key(0))):
        assert np.all(curve.risk == 0)
        assert np.all(np.isfinite(curve.step_size))


class Peak(hd.AbstractRule):
    """γ is nearly constant, and shows the running maximum of the risk."""

    def watch(self, state, obs):
        return obs.risk * (2 + jnp.sin(3 * obs.t))

    def choose(self, state, peak, obs):
        return 0.1 + 0.01 * peak


@pytest.mark.slow
def test_a_running_maximum_never_falls():
    problem, times = (
        hd.problems.isotropic(200, noise_std=1.0, teacher_norm=0.0),
        np.linspace(0, 20, 400),
    )
    runs = hd.simulate(problem, Peak(), times, key=jax.random.key(0))
    for curve, slack in ((hd.predict(problem, Peak(), times), rounding(1e-13)), (runs, 0)):
        gamma = np.ravel(curve.step_size)
        assert np.all(gamma >= np.maximum.accumulate(gamma) * (1 - slack))
        assert gamma[-1] == pytest.approx(0.1 + 0.01 * 3 / (2 - 0.116), rel=2e-3)
