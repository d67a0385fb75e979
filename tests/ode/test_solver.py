import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hdline as hd
from hdline.ode.rodas import Rodas
from hdline.ode.state import Jacobian, Rates, State, with_true_sums
from hdline.ode.system import System
from hdline.problems.model import Model
from hdline.problems.modes import all_modes
from hdline.problems.source import Source
from tests.helpers import (
    ACCURACY,
    DOUBLE_ONLY,
    assert_curves_close,
    by_precision,
    random_problem,
    rounding,
)

pytestmark = pytest.mark.brief_runs


class Riccati(eqx.Module):
    """y′ = y² cos t, whose solution from y(0) = ½ is 1/(2 − sin t)."""

    def linearise(self, t, y):
        half = y.summary * jnp.cos(t)
        through_summary = Rates({"y": half[None]}, jnp.zeros((1, 0)))
        split = Jacobian({"y": {"y": half}}, through_summary, {"y": jnp.ones((1, 1))})
        return split, jax.tree.map(lambda y: -(y**2) * jnp.sin(t), y)


@DOUBLE_ONLY
def test_rodas_and_its_dense_output_have_order_five():
    times = jnp.linspace(0, 2, 61)

    @jax.jit
    def errors(step):
        term = diffrax.ODETerm(lambda t, y, args: jax.tree.map(lambda y: y**2 * jnp.cos(t), y))
        start = State({"y": jnp.array([0.5])}, jnp.array([0.5]))
        saveat = diffrax.SaveAt(ts=times)
        y = diffrax.diffeqsolve(term, Rodas(), 0, 2, step, start, Riccati(), saveat=saveat)
        error = jnp.abs(y.ys.rows["y"][:, 0] - 1 / (2 - jnp.sin(times)))
        return jnp.array([error[-1], error.max()])

    np.testing.assert_allclose(np.log2(errors(1 / 16) / errors(1 / 32)), 5, atol=0.35)


def test_the_structured_solve_inverts_the_true_jacobian():
    problem = random_problem(5, hd.Logistic(), 0.3)
    source = Source.of(problem, all_modes(problem).on_device(), 3, is_limit=False)

    @eqx.filter_jit
    def residual(source, rule):
        system = System(Model(source), rule, with_means=True)
        t, y = jnp.ones(()), system.initial_state()
        y = jax.tree.map(lambda y, rate: y + 0.1 * rate, y, system.derivative(t, y))
        v = with_true_sums(system.weights, jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)), y))
        x = system.linearise(t, y)[0].resolvent(7.0)(v)
        product = jax.jvp(lambda y: system.derivative(t, y), (y,), (x,))[1]
        return jnp.concatenate(
            jax.tree.leaves(jax.tree.map(lambda x, p, v: x - 7 * p - v, x, product, v))
        )

    np.testing.assert_allclose(residual(source, hd.AdaGradNorm(0.5, 2.0)), 0, atol=rounding(1e-11))


@pytest.mark.parametrize(
    "solver",
    [
        diffrax.Tsit5(),
        pytest.param(diffrax.Kvaerno5(), marks=pytest.mark.slow),
        pytest.param(diffrax.Dopri8(), marks=pytest.mark.slow),
        pytest.param(diffrax.Heun(), marks=pytest.mark.slow),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_any_diffrax_solver_agrees(solver):
    arguments = random_problem(8, noise_std=0.2).limit(), hd.AdaGradNorm(1.0, 1.0), [0, 1, 1, 3, 30]
    assert_curves_close(hd.predict(*arguments, solver=solver), hd.predict(*arguments), ACCURACY)


@pytest.mark.slow
def test_another_solver_keeps_the_running_maximum_too():
    arguments = random_problem(8, noise_std=0.2).limit(), hd.DoG(0.1, 0.1), [0, 1, 1, 3, 30]
    assert_curves_close(
        hd.predict(*arguments, solver=diffrax.Tsit5()), hd.predict(*arguments), max(1e-4, ACCURACY)
    )


def test_a_solver_without_an_error_estimate_is_given_one():
    times = np.array([0.5, 1.0])
    options = {"solver": diffrax.Euler(), "rtol": by_precision(None, 1e-5)}
    curve = hd.predict(hd.problems.isotropic(), hd.Constant(1.0), times, **options)
    np.testing.assert_allclose(curve.risk, np.exp(-times) / 2, rtol=2e-3)


def test_a_solver_that_gives_up_returns_no_numbers():
    stiff = hd.problems.two_level(low=1e-9, noise_std=1.0)
    curve = hd.predict(stiff, hd.Constant(1.0), [0.0, 1e9], solver=diffrax.Bosh3())
    assert curve.status == hd.Status.solver_failed
    np.testing.assert_allclose(curve.risk, [0.75, np.nan])
