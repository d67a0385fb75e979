"""A few minutes of the jobs that matter most, sized to whatever device JAX has."""

import jax
import jax.numpy as jnp
import numpy as np

import hdline as hd
from benchmarks import baselines
from benchmarks.engines import simulating
from benchmarks.inputs import KEY, RULE, power_law, table, up_to
from benchmarks.timing import duration, heading, once, row, times, warm


def headline(rng):
    size = 1 if jax.default_backend() == "cpu" else 16
    heading("job", "first call", "warm", "against")

    problem, saves = power_law(rng, 10**4).limit(), up_to(1000)
    arguments = problem.eigenvalues, problem.teacher, 1.0, 1.0, jnp.asarray(saves)
    first, later = cold_and_warm(lambda: hd.predict(problem, RULE, saves))
    plain = warm(lambda: baselines.plain_diffrax(*arguments))
    row("`predict`, d = 10,000, t ≤ 1,000", first, later, f"{times(plain / later)} plain diffrax")

    side = 32 if size == 1 else 256
    axes = {"b": np.geomspace(0.3, 3, side), "eta": np.geomspace(0.1, 3, side)}
    finite = power_law(rng, 1000, 0.3)
    for name, problem in (("in the limit", finite.limit()), ("at d = 1,000", finite)):
        first, later = cold_and_warm(lambda: hd.sweep(problem, RULE, up_to(100), axes, check=False))
        rate = f"{side**2 / later:,.0f} curves a second; a GPU's target is 100,000"
        row(f"`sweep`, {side**2:,} curves {name}", first, later, rate)

    for d, runs, batch in ((1024, 16, 1), (1024, 256, 1), (16384, 16, 1), (1024, 30, 256)):
        problem = power_law(rng, d, 1.0)
        steps = size * max(2**25 // (d * runs * batch), 8)
        arrays = problem.eigenvalues, problem.teacher
        plain = warm(lambda: baselines.plain_scan(*arrays, KEY, runs, steps, batch)) / steps
        report_steps(f"d = {d:,}", problem, runs, min(max(8 * steps, 256), 2**15), batch, plain)

    features, targets = table(rng, 4000, 1000)
    arrays, steps = (jnp.asarray(features), jnp.asarray(targets)), 8192
    plain = warm(lambda: baselines.plain_scan_on_rows(*arrays, 1.0, 1.0, KEY, 32, steps)) / steps
    report_steps("4,000 × 1,000 rows", hd.DataProblem(features, targets), 32, steps, 1, plain)

    first, later = cold_and_warm(lambda: hd.tune(finite, RULE, 100.0).value)
    row("`tune` b and η, d = 1,000", first, later, "")


def cold_and_warm(function):
    return once(function)[0], warm(function)


def report_steps(name, problem, runs, steps, batch, plain):
    saves = [steps * batch / problem.d]
    first = once(lambda: hd.simulate(problem, RULE, saves, key=KEY, runs=runs, batch_size=batch))[0]
    step = simulating(problem, runs, steps, batch)
    against = f"{times(plain / step)} a plain scan; a GPU's target is 3×"
    row(f"`simulate`, {name}, {runs} runs, B = {batch}", first, f"{duration(step)} a step", against)
