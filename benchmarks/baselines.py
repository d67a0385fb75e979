"""AdaGrad-Norm on least squares, as a competent user would write it without hdline."""

import functools

import diffrax
import jax
import jax.numpy as jnp


@jax.jit
def plain_diffrax(eigenvalues, error, b, eta, times):
    """The limit's risk by Tsit5 on all d modes at hdline's tolerance, and the number of steps."""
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
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-16),
        max_steps=None,
    )
    return solution.ys, solution.stats["num_steps"]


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
