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


@pytest.mark.parametrize(
    ("shapes", "d"),
    [
        ([(20,)], 20),
        ([(20, 3)], 20),
        ([(1, 20)], 20),
        ([(20, 3), (3,)], 21),
        ([(3, 20), (3,)], 21),
        ([(4, 5), (5, 2)], 30),
    ],
)
def test_the_default_d_counts_the_features_of_a_linear_model(shapes, d):
    optimiser, params = hd.to_optax(hd.Constant(2.0)), list(map(np.ones, shapes))
    updates, _ = optimiser.update(params, optimiser.init(params))
    np.testing.assert_allclose(updates[0], -2 / d, rtol=1e-6)


def test_weights_that_could_lie_either_way_need_a_d():
    with pytest.raises(ValueError, match="3 features or 20"):
        hd.to_optax(hd.Constant(2.0)).init(np.zeros((3, 20)))


def test_a_partition_may_leave_it_no_parameters():
    params, optimisers = (
        {"w": jnp.ones(3)},
        {"a": hd.to_optax(RULES["adagrad"]), "b": optax.sgd(0.1)},
    )
    optimiser = optax.partition(optimisers, {"w": "b"})
    updates, state = optimiser.update(params, optimiser.init(params), params)
    assert all(np.isfinite(leaf) for leaf in jax.tree.leaves(state))
    np.testing.assert_allclose(updates["w"], -0.1, rtol=1e-6)


@pytest.mark.parametrize("rule", [*PRACTICAL.values(), hd.RMSpropNorm(1.0, 1.0, 5.0)])
def test_optax_can_find_the_parameters_in_the_state(rule):
    optimiser = hd.to_optax(rule)
    state = optax.tree.map_params(optimiser, lambda x: 2 * x, optimiser.init(jnp.ones(9)))
    assert np.all(state.start == 2) == isinstance(rule, hd.DoG | hd.DAdaptation)


@pytest.mark.parametrize("name", PRACTICAL)
def test_the_state_has_one_structure_in_both_precisions(name):
    def structure(x64):
        with jax.enable_x64(x64):
            rule = jax.tree.map(lambda x: jnp.asarray(np.float32(x)), PRACTICAL[name])
            return jax.tree.structure(hd.to_optax(rule).init(np.ones(9, np.float32)))

    assert structure(True) == structure(False)


@pytest.mark.usefixtures("single_precision")
@pytest.mark.parametrize("boundary", [10**6, 3 * 10**6, 10**7])
def test_an_optax_schedule_switches_on_its_own_step(boundary):
    schedule = optax.piecewise_constant_schedule(1.0, {boundary: 0.1})
    optimiser, params = hd.to_optax(hd.schedules.FromOptax(schedule), 10), jnp.zeros(3)
    state = optimiser.init(params)
    state = state._replace(step=state.step.add(boundary - 6.0))
    for step in range(boundary - 6, boundary + 2):
        state = optimiser.update(params, state)[1]
        assert state.learning_rate == pytest.approx(float(schedule(step)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("make", "rate"),
    [
        (hd.Constant, 1 / 4),
        (lambda eta: hd.AdaGradNorm(1e4, eta), 1e-4 / 4),
        (lambda eta: hd.RMSpropNorm(1e4, eta, 0.0), 1e-4 / 4),
        (lambda peak: hd.schedules.PowerDecay(peak, exponent=0.0), 1 / 4),
    ],
)
def test_an_injected_warm_up_from_zero(dtype, make, rate):
    def build(value, d, batch_size):
        return hd.to_optax(make(value), d, batch_size=batch_size)

    optimiser = optax.inject_hyperparams(build)(optax.linear_schedule(0.0, 1.0, 2), 8, 2)
    params = jnp.ones(3, dtype)
    state = optimiser.init(params)
    for value in (0, 0.5, 1):
        update = jax.jit(optimiser.update) if value == 1 else optimiser.update
        updates, state = update(params, state, params)
        assert updates.dtype == dtype
        assert state.inner_state.learning_rate == pytest.approx(value * rate, rel=1e-6)
