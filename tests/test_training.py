import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hdline as hd
from tests.catalogue import RULES
from tests.helpers import by_precision, random_problem
from tests.reference import Reference

PRACTICAL = {name: rule for name, rule in RULES.items() if name not in ("polyak", "line_search")}
PRACTICAL |= {"piecewise": hd.schedules.Piecewise([0.5, 0.1], [1.2]), "small": hd.DoG(0.01, 0.1)}


@pytest.mark.parametrize("name", PRACTICAL)
def test_the_optimiser_takes_the_steps_of_literal_sgd(name):
    problem = random_problem(10, noise_std=0.3)
    literal = Reference(problem, PRACTICAL[name], batch_size=3)
    (iterates,), (step_sizes,) = literal.sgd(np.arange(41), runs=1)
    optimiser = hd.to_optax(PRACTICAL[name], batch_size=3)

    @jax.jit
    def train(params, state, samples, labels):
        def loss(params):
            outputs = samples @ jnp.concatenate([params["a"].ravel(), params["b"]])
            return optax.l2_loss(outputs, labels).mean()

        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params = {"a": problem.start[:6].reshape(2, 3), "b": problem.start[6:]}
    state = optimiser.init(params)
    assert (state.start is not None) == isinstance(PRACTICAL[name], hd.DoG | hd.DAdaptation)
    for step, ((samples,), (labels,)) in enumerate(literal.batches[:40]):
        params, state = train(params, state, samples, labels)
        flat = np.append(params["a"], params["b"])
        np.testing.assert_allclose(flat, iterates[step + 1], 1e-10, by_precision(0, 1e-6))
        assert state.learning_rate == pytest.approx(step_sizes[step] * 3 / 10)


@pytest.mark.usefixtures("single_precision")
def test_a_numpy_gradient_needs_no_float64():
    optimiser, gradient = hd.to_optax(hd.Constant(2.0), 8), np.ones(3)
    updates, _ = optimiser.update(gradient, optimiser.init(gradient))
    np.testing.assert_array_equal(updates, np.full(3, -0.25, np.float32), strict=True)


def test_low_precision_parameters_keep_their_type_and_an_explicit_d_sets_the_units():
    optimiser, gradient = hd.to_optax(hd.Constant(2.0), 8), jnp.ones(3, jnp.bfloat16)
    updates, _ = optimiser.update(gradient, optimiser.init(gradient))
    assert updates.dtype == jnp.bfloat16
    np.testing.assert_array_equal(updates, -0.25)


@pytest.mark.parametrize("rule", [hd.Polyak(), hd.LineSearch()])
def test_a_rule_that_knows_too_much_is_refused(rule):
    with pytest.raises(ValueError, match="needs to know K or X"):
        hd.to_optax(rule)


def test_a_distance_rule_asks_for_the_parameters():
    optimiser = hd.to_optax(hd.DoG(0.1, 1.0))
    with pytest.raises(ValueError, match="needs the parameters"):
        optimiser.update(jnp.ones(2), optimiser.init(jnp.ones(2)))


def test_a_negative_rate_never_climbs():
    optimiser = hd.to_optax(hd.Schedule(lambda t: t - 1))
    updates, _ = optimiser.update(jnp.ones(2), optimiser.init(jnp.ones(2)))
    np.testing.assert_array_equal(updates, 0)
