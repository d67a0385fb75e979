import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp

import hdline as hd
from hdline.dynamics.inputs import gaussian_source
from hdline.ode.jacobian import Jacobian, Linearised, linearise
from hdline.ode.layout import Adder, Rates, State
from hdline.ode.rodas import Rodas
from hdline.ode.system import System
from hdline.problems.modes import all_modes
from tests.helpers import (
    ACCURACY,
    DOUBLE_ONLY,
    assert_curves_close,
    bare,
    by_precision,
    random_problem,
    rounding,
)

pytestmark = pytest.mark.brief_runs


def riccati(t, y, args=None):
    return jax.tree.map(lambda y: y**2 * jnp.cos(t), y)


def linearised_riccati(t, y, args):
    """Half of the Jacobian acts within the mode, and half through the summary."""
    half = (y.summary * jnp.cos(t)).reshape(1, 1, 1)
    through_summary = Rates({"y": half}, jnp.zeros((1, 0)))
    split = Jacobian(
        {"y": {"y": half}}, through_summary, Adder({("y", False): jnp.ones((1, 1))}, {})
    )
    return Linearised(riccati(t, y), split, jax.tree.map(lambda y: -(y**2) * jnp.sin(t), y))


@DOUBLE_ONLY
@pytest.mark.parametrize("lag", [None, 0.2])
def test_rodas_and_its_dense_output_have_order_five(lag):
    """The equation is (y + lag·f)′ = f, for f = y² cos t."""
    times, tau = jnp.linspace(0, 2, 61), lag or 0

    def slope(t, y):
        return y**2 * (np.cos(t) + tau * np.sin(t)) / (1 + 2 * tau * y * np.cos(t))

    exact = solve_ivp(slope, (0, 2), [0.5], "DOP853", times, rtol=3e-14, atol=0, max_step=0.01).y[0]

    @jax.jit
    def errors(step):
        start = State({"y": jnp.array([[0.5]])}, jnp.array([0.5]))
        solver, saveat = Rodas(linearised_riccati, lag), diffrax.SaveAt(ts=times + 2 * np.pi)
        span = 2 * np.pi, 2 * np.pi + 2
        y = diffrax.diffeqsolve(diffrax.ODETerm(riccati), solver, *span, step, start, saveat=saveat)
        error = jnp.abs(y.ys.moments["y"][:, 0, 0] - exact)
        return jnp.array([error[-1], error.max()])

    orders = np.log2(errors(1 / 16) / errors(1 / 32))
    if lag is None:
        np.testing.assert_allclose(orders, 5, atol=0.35)
    else:  # y is then an algebraic variable, whose dense output has one order less.
        np.testing.assert_array_less([5 - 0.35, 4 - 0.35], orders)


@pytest.mark.parametrize(
    ("loss", "optimiser"),
    [
        (hd.Logistic(), hd.SGD(hd.AdaGradNorm(0.5, 2.0))),
        (hd.LeastSquares(), hd.SGD(hd.DoG(0.5, 2.0), 0.7, True, 0.1, average=hd.Ema(0.9))),
    ],
)
@pytest.mark.thorough
def test_the_structured_solve_inverts_the_true_jacobian(loss, optimiser):
    problem = random_problem(5, loss, 0.3)
    source = gaussian_source(problem, all_modes(problem).on_device(), 3)

    @eqx.filter_jit
    def residual(source, optimiser):
        system = System(source.rescaled(), optimiser, with_means=True)
        t, y = jnp.ones(()), system.initial_state()

        def rates(y):
            return system.layout.state_of(system.rates(t, y))

        y = jax.tree.map(lambda y, rate: y + 0.1 * rate, y, rates(y))
        v = jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape), y)
        v = system.layout.adder.with_true_sums(v)
        x = linearise(t, y, system).jacobian.resolvent(7.0)(v)
        product = jax.jvp(rates, (y,), (x,))[1]
        return ravel_pytree(jax.tree.map(lambda x, p, v: x - 7 * p - v, x, product, v))[0]

    tolerance = rounding(1e-11) * (1 if optimiser.is_plain else 10)  # It adds more, larger terms.
    np.testing.assert_allclose(residual(source, optimiser), 0, atol=tolerance)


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
@pytest.mark.thorough
def test_any_diffrax_solver_agrees(solver):
    arguments = random_problem(8, noise_std=0.2).limit(), hd.AdaGradNorm(1.0, 1.0), [0, 1, 1, 3, 30]
    assert_curves_close(bare(*arguments, solver=solver), bare(*arguments), ACCURACY)


@pytest.mark.slow
def test_another_solver_keeps_the_running_maximum_too():
    arguments = random_problem(8, noise_std=0.2).limit(), hd.DoG(0.1, 0.1), [0, 1, 1, 3, 30]
    assert_curves_close(
        bare(*arguments, solver=diffrax.Tsit5()), bare(*arguments), max(1e-4, ACCURACY)
    )


def test_a_solver_without_an_error_estimate_is_given_one():
    times = np.array([0.5, 1.0])
    options = {"solver": diffrax.Euler(), "rtol": by_precision(None, 1e-5)}
    curve = bare(hd.problems.isotropic(), hd.Constant(1.0), times, **options)
    np.testing.assert_allclose(curve.risk, np.exp(-times) / 2, rtol=2e-3)


def test_a_solver_that_gives_up_returns_no_numbers():
    stiff = hd.problems.two_level(low=1e-9, noise_std=1.0)
    curve = bare(stiff, hd.Constant(1.0), [0.0, 1e9], solver=diffrax.Bosh3())
    assert curve.status == hd.Status.solver_failed
    np.testing.assert_allclose(curve.risk, [0.75, np.nan])
