"""Print docs/performance.md's tables: python -m benchmarks [predict simulate tune command]."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hdline as hd
from benchmarks.baselines import plain_diffrax, plain_scan
from benchmarks.timing import duration, heading, once, row, warm
from hdline.ode.predict import choose_modes

jax.config.update("jax_enable_x64", True)

RULE, KEY = hd.AdaGradNorm(1.0, 1.0), jax.random.key(0)


def power_law(d, noise_std=0.0):
    return hd.problems.power_law(0.2, 0.3, d=d, noise_std=noise_std)


def up_to(horizon):
    return np.geomspace(1e-2, horizon, 100)


def predicting(problem, horizon, rule=RULE):
    times = up_to(horizon)
    return warm(lambda: hd.predict(problem, rule, times))


def predict():
    heading("`predict` in the limit", "hdline", "plain diffrax", "ratio", "they differ by")
    for d, horizon in ((100, 10), (1000, 100), (1000, 1e4), (10**4, 1e3), (10**5, 1e4)):
        problem, times = power_law(d).limit(), jnp.asarray(up_to(horizon))

        def baseline():
            return plain_diffrax(problem.eigenvalues, problem.teacher, 1.0, 1.0, times)

        risk, steps = baseline()
        seconds = min(once(baseline)[0] for _ in range(1 if d == 10**5 else 20))
        gap = np.max(np.abs(hd.predict(problem, RULE, times).risk / risk - 1))
        row(f"d = {d:,}, t ≤ {horizon:,g}", predicting(problem, horizon), seconds, f"{gap:.0e}")

    heading("at d = 100,000", "time", "compared with", "ratio", "which is")
    arrays = np.asarray(problem.eigenvalues), np.asarray(problem.teacher)
    building = warm(lambda: choose_modes(hd.Problem(problem.loss, *arrays), 1))
    row(
        "building and compressing",
        building,
        seconds / int(steps),
        "one baseline step",
        inverse=True,
    )
    noisy = power_law(10**5, 1.0).limit()
    row(
        "t ≤ 1e9, with noise",
        predicting(noisy, 1e9),
        predicting(noisy, 1e4),
        "t ≤ 1e4",
        inverse=True,
    )
    finite, adagrad = power_law(10**5), predicting(problem, 1e4)
    row("finite d", predicting(finite, 1e4), adagrad, "the limit", inverse=True)
    others = {
        "RMSprop-Norm": (problem, hd.RMSpropNorm(1.0, 0.1, 0.01)),
        "Polyak": (problem, hd.Polyak()),
        "line search": (problem, hd.LineSearch()),
        "cosine": (problem, hd.schedules.Cosine(1.0, 1e4)),
        "`Schedule(fn)`": (problem, hd.Schedule(lambda t: 1 / jnp.sqrt(1 + t))),
        "DoG": (problem, hd.DoG(0.01, 1.0)),
        "D-Adaptation": (problem, hd.DAdaptation(0.01, 1.0)),
        "logistic": (hd.Problem(hd.Logistic(), *arrays).limit(), RULE),
    }
    for name, (other, rule) in others.items():
        row(name, predicting(other, 1e4, rule), adagrad, "AdaGrad-Norm", inverse=True)
    jax.clear_caches()
    print("\nfirst call:", duration(once(lambda: hd.predict(finite, RULE, up_to(1e4)))[0]))


def simulate():
    heading("`simulate`, per step of 30 runs", "hdline", "plain scan", "ratio")
    jobs = {
        "K = I, d = 16,384": (hd.problems.isotropic(16384, noise_std=1.0), 1, 163_840, 200),
        "K = I, d = 256": (hd.problems.isotropic(256, noise_std=1.0), 1, 25_600, 5000),
        "32 distinct eigenvalues": (power_law(32, 1.0), 1, 32_000, 32_000),
        "1,024 distinct": (power_law(1024, 1.0), 1, 10_240, 5000),
        "100,000 distinct": (power_law(10**5, 1.0), 1, 200, 50),
        "1,024 distinct, B = 256": (power_law(1024, 1.0), 256, 4000, 20),
    }
    for name, (problem, batch, steps, plain_steps) in jobs.items():
        times = np.linspace(0, steps * batch / problem.d, 50)
        ours = warm(lambda: hd.simulate(problem, RULE, times, key=KEY, runs=30, batch_size=batch))
        plain = warm(
            lambda: plain_scan(problem.eigenvalues, problem.teacher, KEY, 30, plain_steps, batch)
        )
        row(name, ours / steps, plain / plain_steps)


def tune():
    heading("at d = 2,000, t = 100", "time", "compared with", "ratio", "which is")
    problem = power_law(2000, 0.5)
    for name, rule in (("(b, η)", RULE), ("64 knots", hd.schedules.FreeForm.flat(100.0, 64))):
        landscape, _, best = hd.tune(problem, rule, 100.0)._around
        points, first = np.tile(best, (2, 1)), np.array([True, False])
        gradient = warm(lambda: landscape.scores_and_gradients(points, first, 1.0))
        value = warm(lambda: landscape.scores(points[:1]))
        row(f"value and gradient, {name}", gradient, value, "one solve", inverse=True)
    b, eta = np.meshgrid(np.geomspace(1e-3, 1e3, 64), np.geomspace(1e-2, 1e2, 64))
    grid = hd.AdaGradNorm(b.ravel(), eta.ravel())

    def final(rule):
        return hd.predict(problem, rule, [100.0]).excess_risk[0]

    sweeps = (jax.jit(lambda grid, n=n: jax.lax.map(final, grid, batch_size=n)) for n in (None, 64))
    on_grid = min(warm(lambda sweep=sweep: sweep(grid)) for sweep in sweeps)
    tuning = warm(lambda: hd.tune(problem, hd.AdaGradNorm(1e3, 1e-3), 100.0).value)
    row("tuning (b, η)", tuning, on_grid, "the 64×64 grid", inverse=True)


def command():
    heading("command", "first time", "with its cache of programs")
    program, configs = (
        Path(sys.executable).with_name("hdline"),
        Path(__file__).parents[1] / "configs",
    )
    for arguments in (
        ["run", configs / "quickstart.toml"],
        ["tune", configs / "tune.toml"],
        ["figures"],
    ):
        with tempfile.TemporaryDirectory() as folder:
            line = [program, *arguments, "--out", folder]
            options = {"env": os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}}
            times = [
                once(
                    lambda: (
                        subprocess.run(line, check=True, capture_output=True, **options).returncode
                    )
                )[0]
                for _ in range(2)
            ]
        print(f"| `hdline {arguments[0]}` | {' | '.join(map(duration, times))} |", flush=True)
    plain = 0
    for d in (2**8, 2**10, 2**12, 2**14):
        ones, steps = jnp.ones(d), 2**21 // d
        plain += 10 * d / steps * warm(lambda: plain_scan(ones, ones, KEY, 30, steps))
    print("\nFigure 1's least-squares runs by plain scan, from its cost per step:", duration(plain))


if __name__ == "__main__":
    print("JAX", jax.__version__, "on", jax.devices()[0].device_kind)
    parts = {part.__name__: part for part in (predict, simulate, tune, command)}
    for name in sys.argv[1:] or parts:
        parts[name]()
