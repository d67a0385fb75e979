"""AdaGrad-Norm on least squares, as a competent user would write it without hdline."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp


@jax.jit
def plain_diffrax(eigenvalues, error, b, eta, times, rtol=1e-6):
    """The limit's risk by Tsit5 on all d modes, and the number of steps."""
    mean = eigenvalues.mean()

    def rates(t, state, args):
        squares, accumulator = state
        fisher, gamma = eigenvalues @ squares, eta * jax.lax.rsqrt(accumulator)
        return eigenvalues * (gamma**2 * fisher / len(error) - 2 * gamma * squares), mean * fisher

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(rates),
        diffrax.Tsit5(),
        0.0,
        times[-1],
        None,
        (error**2, jnp.asarray(b**2)),
        saveat=diffrax.SaveAt(ts=times, fn=lambda t, state, args: eigenvalues @ state[0] / 2),
        stepsize_controller=diffrax.PIDController(rtol=rtol, atol=1e-16),
        max_steps=None,
    )
    return solution.ys, solution.stats["num_steps"]


def lsoda(eigenvalues, error, b, eta, times, rtol=1e-6):
    """The same by SciPy. Its stiff mode forms a dense Jacobian, so d must be modest."""
    mean = eigenvalues.mean()

    def rates(t, state):
        fisher, gamma = eigenvalues @ state[:-1], eta / np.sqrt(state[-1])
        squares = eigenvalues * (gamma**2 * fisher / len(error) - 2 * gamma * state[:-1])
        return np.append(squares, mean * fisher)

    start = np.append(error**2, b**2)
    solution = solve_ivp(rates, (0, times[-1]), start, "LSODA", times, rtol=rtol, atol=1e-16)
    return eigenvalues @ solution.y[:-1] / 2


def numpy_sgd(eigenvalues, error, runs, steps):
    """Final risks with b = η = ω = 1, for all runs at once."""
    scale, d, rng = np.sqrt(eigenvalues, dtype=np.float32), len(error), np.random.default_rng(0)
    error, accumulator = np.tile(error.astype(np.float32), (runs, 1)), np.ones(runs, np.float32)
    for _ in range(steps):
        samples = scale * rng.standard_normal((runs, d), np.float32)
        slopes = np.einsum("ri,ri->r", samples, error) - rng.standard_normal(runs, np.float32)
        accumulator += slopes**2 * np.einsum("ri,ri->r", samples, samples) / d**2
        error -= (slopes / np.sqrt(accumulator) / d)[:, None] * samples
    return (np.sum((scale * error) ** 2, axis=1) + 1) / 2


@functools.partial(jax.jit, static_argnames="count")
def bare_normals(key, count):
    return jax.random.normal(key, (count,), jnp.float32)


@functools.partial(jax.jit, static_argnames=("runs", "steps", "batch_size"))
def plain_scan_on_rows(features, targets, b, eta, key, runs, steps, batch_size=1):
    """Final parameters, in the precision of the arrays."""
    n, d = features.shape

    def step(state, chosen):
        x, accumulator = state
        rows = features[chosen]
        gradient = rows.T @ (rows @ x - targets[chosen])
        accumulator += jnp.sum(gradient**2) / d**2
        return (x - eta * jax.lax.rsqrt(accumulator) / d * gradient, accumulator), None

    def run(key):
        start = jnp.zeros((d, *targets.shape[1:]), features.dtype), jnp.array(b**2, features.dtype)
        return jax.lax.scan(step, start, jax.random.randint(key, (steps, batch_size), 0, n))[0][0]

    return jax.vmap(run)(jax.random.split(key, runs))


@functools.partial(jax.jit, static_argnames=("runs", "steps", "batch_size"))
def plain_scan(eigenvalues, error, key, runs, steps, batch_size=1):
    """Final risks with b = η = ω = 1, all in single precision, which is the faster choice."""
    scale, d = jnp.sqrt(eigenvalues).astype(jnp.float32), len(error)

    def step(state, key):
        error, accumulator = state
        sample_key, noise_key = jax.random.split(key)
        samples = scale * jax.random.normal(sample_key, (batch_size, d), jnp.float32)
        slopes = (samples * error).sum(1) - jax.random.normal(noise_key, (batch_size,), jnp.float32)
        gradient = (slopes[:, None] * samples).sum(0)
        accumulator += gradient @ gradient / d**2
        return (error - jax.lax.rsqrt(accumulator) / d * gradient, accumulator), None

    def run(key):
        start = error.astype(jnp.float32), jnp.float32(1)
        final = jax.lax.scan(step, start, jax.random.split(key, steps))[0][0]
        return (jnp.sum((scale * final) ** 2) + 1) / 2

    return jax.vmap(run)(jax.random.split(key, runs))
