"""Step sizes that depend on the batch they are applied to, against literal SGD and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import hdline as hd
from hdline.ode import averaging
from tests.catalogue import LOSSES, problem_for
from tests.helpers import bare, by_precision, standard_error, thorough
from tests.prediction.literal import literal_runs, rms_norm

D, STEPS, KEY = 200, np.array([0, 30, 150, 400, 800]), jax.random.key(0)
PROBLEM = hd.problems.isotropic(D, noise_std=0.3)


class Clipped(hd.AbstractRule):
    def choose(self, state, peak, obs):
        return 2.0 * jnp.minimum(1, 0.2 / jnp.sqrt(obs.grad_power))


class StochasticPolyak(hd.AbstractRule):
    def choose(self, state, peak, obs):
        return obs.batch_loss / (obs.batch_grad_norm**2 + 20) * D


class SumOfNorms(hd.AbstractRule):
    """Its `rate` is not linear in the gradient's power."""

    def init(self):
        return jnp.asarray(0.5)

    def rate(self, state, obs, grad_power, step_size):
        return jnp.sqrt(grad_power)

    def choose(self, state, peak, obs):
        return 1 / state


class DoWG(hd.AbstractRule):
    def init(self):
        return jnp.asarray(0.1)

    def watch(self, state, obs):
        return obs.moved_sq + 0.1

    def rate(self, state, obs, grad_power, step_size):
        return obs.peak * grad_power

    def choose(self, state, peak, obs):
        return peak / jnp.sqrt(state)


def sum_of_norms():
    total = 0.5

    def learning_rates(norms, losses, moved):
        nonlocal total
        total = total + norms / D**1.5
        return 1 / (D * total)

    return learning_rates


def dowg():
    total, peak = 0.1 * D**2, 0.0

    def learning_rates(norms, losses, moved):
        nonlocal total, peak
        peak = np.maximum(peak, moved**2 + 0.1)
        total = total + peak * norms**2
        return peak / np.sqrt(total)

    return learning_rates


def clipping(rate, clip):
    return lambda: lambda norms, losses, moved: rate * np.minimum(1, clip / norms)


CASES = {
    "clip": (hd.SGD(0.01, clip=3.0), clipping(0.01, 3.0), 1),
    "clip in batches": (hd.SGD(0.03, clip=2.0), clipping(0.03, 2.0), 4),
    "a user's clipping": (Clipped(), clipping(2 / D, 0.2 * D**0.5), 1),
    "normalised": (hd.RMSpropNorm(1, 0.03, D), lambda: rms_norm(1, 0.03, D, forgets=1), 1),
    "short memory": (hd.RMSpropNorm(1, 0.06, 60), lambda: rms_norm(1, 0.06, D, forgets=0.3), 1),
    "the batch's loss": (StochasticPolyak(), lambda: lambda n, loss, _: loss / (n**2 + 20), 1),
    "a rate that is not linear": (SumOfNorms(), sum_of_norms, 1),
    "DoWG": (DoWG(), dowg, 1),
}


@pytest.mark.parametrize("name", thorough(CASES, "clip", "normalised"))
@pytest.mark.brief_runs
def test_both_engines_follow_literal_sgd(name):
    rule, literal, batch = CASES[name]
    expected = literal_runs(PROBLEM, literal(), STEPS, 150, batch)
    mean, error = expected.mean(0), standard_error(expected)
    curve = bare(PROBLEM, rule, steps=STEPS, batch_size=batch)
    np.testing.assert_array_less(np.abs(curve.excess_risk - mean), 3 * error + 0.03 * mean)
    runs = hd.simulate(PROBLEM, rule, steps=STEPS, batch_size=batch, key=KEY, runs=150).excess_risk
    error = np.hypot(error, standard_error(runs))
    np.testing.assert_array_less(np.abs(runs.mean(0) - mean), 4 * error + 1e-5)


@pytest.mark.thorough
@pytest.mark.brief_runs
def test_in_the_limit_clipping_single_examples_is_the_huber_loss():
    times = np.linspace(0, 10, 6)
    clipped = hd.predict(PROBLEM.limit(), hd.SGD(hd.Constant(1.5), clip=0.4 * D**0.5), times)
    huber = hd.problems.isotropic(D, loss=hd.Huber(0.4), noise_std=0.3).limit()
    expected = hd.predict(huber, hd.Constant(1.5), times)
    np.testing.assert_allclose(clipped.distance_sq, expected.distance_sq, rtol=5e-3)


@given(st.integers(1, 5000))
def test_the_rule_for_chi_squares_gets_a_singular_mean(batch):
    sizes, weights = averaging.gamma_rule(jnp.asarray(2 / batch), averaging._BATCH_GRID)
    expected = special.poch(batch / 2, 0.5) / np.sqrt(batch / 2)
    assert np.sum(weights * sizes / np.sqrt(sizes)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_to_optax_clips_as_optax_does(momentum):
    parts = optax.add_decayed_weights(0.1), optax.sgd(0.05, momentum)
    theirs = optax.chain(optax.clip_by_global_norm(1.5), *parts)
    results = []
    for transformation in (hd.to_optax(hd.SGD(0.05, momentum, False, 0.1, 1.5)), theirs):
        params = {"w": jnp.cos(jnp.arange(6.0)), "b": jnp.asarray(1.4)}
        state, update = transformation.init(params), jax.jit(transformation.update)
        for _ in range(30):
            updates, state = update(params, state, params)
            params = optax.apply_updates(params, updates)
        results.append(params["w"])
    np.testing.assert_allclose(*results, rtol=by_precision(1e-12, 1e-4))


def test_to_optax_takes_the_batchs_loss_as_value():
    transformation, gradient = hd.to_optax(StochasticPolyak(), D), jnp.array([3.0, 4.0])
    state = transformation.init(gradient)
    updates, _ = transformation.update(gradient, state, value=9.0)
    np.testing.assert_allclose(updates, -gradient * 9 / 45, rtol=1e-6)
    with pytest.raises(ValueError, match="as `value`"):
        transformation.update(gradient, state)


@pytest.mark.parametrize("name", LOSSES)
def test_a_losss_value_has_its_slope_and_its_risk(name):
    loss, noise_std = LOSSES[name]
    error, target, noise, chance = np.random.default_rng(0).standard_normal((4, 100_000))
    arguments = jnp.asarray(0.5 * error), target, noise_std * noise, chance
    slopes = jax.grad(lambda e: jnp.sum(loss.value(e, *arguments[1:])))(arguments[0])
    np.testing.assert_allclose(slopes, loss.slope(*arguments), atol=1e-5)
    start = hd.Gaussian(*jnp.array([0.25, 0.0, 1.0, noise_std, 1.0]))
    c, values = loss.optimum(start), loss.value(*arguments)
    law = start._replace(ee=0.25 + (1 - c) ** 2, es=1 - c, optimum=c)
    assert abs(values.mean() - loss.risk(law)) < 4 * standard_error(values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hd.SGD(0.1, clip=0), "clip must be positive"),
        (lambda: hd.theory.stability_threshold(PROBLEM, 1, hd.SGD(0.1, clip=1)), "Clipping"),
        (lambda: hd.predict(problem_for("huber", 9).limit(), Clipped(), [1]), "at a finite d"),
        (
            lambda: hd.predict(hd.problems.isotropic(), hd.SGD(hd.Constant(1), clip=1), [1]),
            "finite d",
        ),
    ],
)
def test_what_has_no_answer_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
