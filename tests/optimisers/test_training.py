"""`simulate` and `to_optax` with memory, against Optax and literal runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hdline as hd
from hdline.sgd.coordinates import coordinates_of
from tests.helpers import assert_same_law, by_precision, random_problem, thorough
from tests.optimisers import literal, own

KEY = jax.random.key(0)
COSINE = optax.cosine_decay_schedule(0.1, 30)
FREE = optax.contrib.schedule_free(optax.sgd(0.1), 0.1, b1=0.8)
PEERS = {
    "heavy ball": (hd.SGD(0.05, 0.9), optax.sgd(0.05, 0.9)),
    "Nesterov, decay and a cosine": (
        hd.SGD(COSINE, 0.9, True, 0.3),
        optax.chain(optax.add_decayed_weights(0.3), optax.sgd(COSINE, 0.9, True)),
    ),
    "schedule-free": (hd.ScheduleFree(0.1, 0.8), FREE),
    "a user's": (own.TwoPoint(0.05, 0.9), optax.sgd(0.05, 0.9)),
    "a user's sign descent": (
        own.of_gradient(own.NOT_LINEAR["sign"])(0.013),
        optax.sign_sgd(0.013),
    ),
}
# Optax's schedules and its schedule-free weights are worked out in float32.
ROUNDING = {name: 3e-6 if name[0] in "Ns" else by_precision(1e-12, 3e-6) for name in PEERS}


def trained(transformation, params, gradient_at, steps):
    state = transformation.init(params)

    @jax.jit
    def step(params, state):
        updates, state = transformation.update(gradient_at(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def by_optax(name, params, gradient_at, steps):
    params, state = trained(PEERS[name][1], params, gradient_at, steps)
    return (
        optax.contrib.schedule_free_eval_params(state, params)
        if name == "schedule-free"
        else params
    )


@pytest.mark.parametrize("name", PEERS)
def test_to_optax_takes_optaxs_steps(name):
    start = {"w": jnp.cos(jnp.arange(6.0)).reshape(2, 3), "b": (jnp.ones(4), jnp.asarray(0.4))}

    def gradient_at(params):
        return jax.tree.map(lambda x: jnp.sin(3 * x) + x - 0.2, params)

    params, state = trained(hd.to_optax(PEERS[name][0]), start, gradient_at, 25)
    ours, theirs = (
        hd.reported_params(PEERS[name][0], state, params),
        by_optax(name, start, gradient_at, 25),
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=ROUNDING[name])


@pytest.mark.parametrize("name", thorough(PEERS, "Nesterov, decay and a cosine"))
@pytest.mark.brief_runs
def test_simulate_takes_optaxs_steps(name):
    # With a single row, every batch gives the same gradient.
    size = 1 if "sign" in name else 3  # An update that is not linear needs independent features.
    row, test = np.array([0.8, -0.5, 0.3])[:size], np.array([[1.6, -1.0, 0.6]])[:, :size]
    problem = hd.DataProblem(row[None], [2.0], start=0.5 * row, test=(test, [1.0]))
    runs = hd.simulate(problem, PEERS[name][0], steps=[25], key=KEY, batch_size=2)
    x = by_optax(name, jnp.asarray(0.5 * row), lambda x: (jnp.sum(row * x) - 2) * row, 25)
    expected = (row @ x - 2) ** 2 / 2, (test[0] @ x - 1) ** 2 / 2
    np.testing.assert_allclose(
        [runs.risk[0, 0], runs.test_risk[0, 0]], expected, atol=10 * ROUNDING[name]
    )


def test_low_precision_parameters_keep_their_type_and_the_average_its_digits():
    optimiser, params = hd.SGD(0.5, average=hd.Ema(0.999)), jnp.ones(3, jnp.bfloat16)
    params, state = trained(hd.to_optax(optimiser), params, lambda x: x, 100)
    reported = hd.reported_params(optimiser, state, params)
    assert params.dtype == reported.dtype == jnp.bfloat16
    np.testing.assert_allclose(reported.astype(float), 0.999**100, rtol=5e-3)


def test_only_an_optimiser_that_reads_the_parameters_asks_for_them():
    heavy, decaying = (hd.to_optax(hd.SGD(0.5, 0.9, weight_decay=w)) for w in (0, 0.1))
    np.testing.assert_allclose(heavy.update(jnp.ones(2), heavy.init(jnp.ones(2)))[0], -0.5)
    with pytest.raises(ValueError, match="needs the parameters"):
        decaying.update(jnp.ones(2), decaying.init(jnp.ones(2)))
    doubled = optax.tree.map_params(heavy, lambda x: x + 2, heavy.init(jnp.ones(2)))
    np.testing.assert_array_equal(doubled.buffers, [[2, 2]])


LITERAL = {
    "everything": (
        hd.SGD(0.02, 0.8, True, 0.3, average=hd.TailAverage(5)),
        literal.sgd(0.02, 0.8, True, 0.3, lambda k: 1 / max(k - 4, 1)),
    ),
    "DANA": (hd.Dana(0.03, 0.01, 4.0, 0.5), literal.dana(0.03, 0.01, 4.0, 0.5)),
    "a user's": (own.TwoPoint(0.01, 0.8), own.two_point(0.01, 0.8)),
}


@pytest.mark.parametrize(
    ("name", "repeats", "batch"),
    [
        ("everything", 14, 1),
        pytest.param("everything", 2, 3, marks=pytest.mark.thorough),
        pytest.param("DANA", 14, 3, marks=pytest.mark.slow),
        pytest.param("a user's", 13, 2, marks=pytest.mark.slow),
    ],
)
def test_every_path_has_the_law_of_literal_training(name, repeats, batch):
    lam = np.array([1.0] * repeats + [0.3] * (repeats + 1) + [2.0, 0.0])
    problem, steps = random_problem(noise_std=0.4, eigenvalues=lam), [1, 2, 3, 10, 40]
    optimiser, reference = LITERAL[name]
    assert len(coordinates_of(problem, len(reference.starts_at_x)).hidden) == 2 * (repeats > 2)
    runs = hd.simulate(problem, optimiser, steps=steps, key=KEY, runs=10_000, batch_size=batch)
    squares = (
        literal.gaussian_runs(reference, problem, batch, steps, 10_000)
        - np.asarray(problem.teacher)
    ) ** 2
    assert_same_law(runs.excess_risk, squares @ lam / 2)
    assert_same_law(runs.distance_sq, squares.sum(axis=-1))


def test_an_update_that_depends_on_the_coordinates_is_never_run_in_other_ones():
    problem = hd.Problem.from_covariance(hd.LeastSquares(), [[2.0, 1], [1, 2]], [1.0, 0])

    def run(optimiser):
        return hd.simulate(problem, optimiser, steps=[1], key=KEY)

    for function in (run, jax.jit(run)):
        with pytest.raises(ValueError, match="depends on the model's coordinates"):
            function(PEERS["a user's sign descent"][0])


@pytest.mark.thorough
@pytest.mark.brief_runs
@pytest.mark.parametrize("is_table", [False, True])
def test_an_update_that_is_not_linear_has_no_threshold(is_table):
    rows = np.random.default_rng(0).standard_normal((50, 20))
    problem = hd.DataProblem(rows, rows[:, 0]) if is_table else random_problem(20)
    normalised = own.of_gradient(own.NOT_LINEAR["normalised"])(5.0)
    runs = hd.simulate(problem, normalised, steps=[0, 200], key=KEY)
    assert runs.ok.all()
    assert runs.risk[0, 1] > runs.risk[0, 0]


def test_the_average_is_found_inside_a_chain():
    optimiser = hd.SGD(0.5, average=hd.Ema(0.5))
    chain = optax.chain(optax.clip(1.0), hd.to_optax(optimiser))
    params, state = trained(chain, jnp.full(2, 4.0), lambda x: x, 1)
    np.testing.assert_allclose(hd.reported_params(optimiser, state, params), 3.75)


@pytest.mark.thorough
def test_sign_descent_keeps_every_coordinate_of_a_repeated_eigenvalue():
    problem = hd.problems.isotropic(50, teacher_norm=0, noise_std=1.0)
    runs = hd.simulate(problem, PEERS["a user's sign descent"][0], steps=[1], key=KEY)
    assert runs.distance_sq[0, 0] == pytest.approx(50 * 0.013**2, rel=1e-5)


def test_an_update_that_can_leave_the_span_of_the_rows_is_refused():
    rows = np.random.default_rng(0).standard_normal((5, 20))
    optimiser = own.of_gradient(own.NOT_LINEAR["sign"])(0.1)
    with pytest.raises(ValueError, match="outside the span of the rows"):
        hd.simulate(hd.DataProblem(rows, rows[:, 0]), optimiser, steps=[10], key=KEY)


@pytest.mark.thorough
@pytest.mark.brief_runs
def test_reported_sees_the_weights_themselves():
    class Clipped(own.of_gradient(lambda gradient, step: gradient)):
        def reported(self, x, buffers):
            return jnp.clip(x, -0.25, 0.25)

    problem = hd.Problem(hd.LeastSquares(), np.ones(3), np.full(3, 2.0), np.ones(3))
    runs = hd.simulate(problem, Clipped(0.1), steps=[0], key=KEY)
    assert runs.distance_sq[0, 0] == pytest.approx(3 * (2 - 0.25) ** 2)
