"""Gradients, tuning, sweeps and data, and every verb on every rule and loss."""

import functools
import tempfile
import tracemalloc
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import hdline as hd
from benchmarks import baselines
from benchmarks.engines import simulating
from benchmarks.inputs import KEY, RULE, power_law, table, up_to
from benchmarks.timing import duration, heading, megabytes, once, peak_memory, row, times, warm

RULES = {
    "AdaGrad-Norm": RULE,
    "constant": hd.Constant(1.0),
    "cosine": hd.schedules.Cosine(1.0, 100.0),
    "`Schedule(fn)`": hd.Schedule(lambda t: 1 / jnp.sqrt(1 + t)),
    "RMSprop-Norm": hd.RMSpropNorm(1.0, 0.1, 0.01),
    "DoG": hd.DoG(0.01, 1.0),
    "D-Adaptation": hd.DAdaptation(0.01, 1.0),
    "Polyak": hd.Polyak(),
    "line search": hd.LineSearch(),
}
LOSSES = {
    "least squares": hd.LeastSquares(),
    "logistic": hd.Logistic(),
    "Huber": hd.Huber(1.0),
    "phase retrieval": hd.PhaseRetrieval(),
    "custom log-cosh": hd.CustomLoss(
        lambda x, x_star, noise: jnp.logaddexp(x - x_star - noise, x_star + noise - x)
    ),
}


def catalogue(rng):
    """Each rule on least squares, and each loss under AdaGrad-Norm. Cells are cold / warm."""
    heading(
        "rule or loss",
        "predict",
        "at d = 100,000",
        "gradient",
        "simulate",
        "tune",
        "sweep, a cell",
        "memory",
    )
    cases = [(name, rule, LOSSES["least squares"]) for name, rule in RULES.items()]
    for name, rule, loss in cases + [(name, RULE, loss) for name, loss in list(LOSSES.items())[1:]]:
        noise, saves, cells = 0.0 if name == "phase retrieval" else 0.3, up_to(100), []
        small, large = (power_law(rng, d, noise, loss) for d in (500, 10**5))

        def both(function):
            return f"{duration(once(function)[0])} / {duration(warm(function, 0.2))}"

        def final(rule):
            return hd.predict(small, rule, [100.0], adjoint=diffrax.ForwardMode()).excess_risk[0]

        def every_verb():
            has_fields, gradient = bool(jax.tree.leaves(rule)), jax.jit(jax.jacfwd(final))
            cells.append(both(lambda: hd.predict(small, rule, saves, check=False)))
            cells.append(warm(lambda: hd.predict(large, rule, saves, check=False), 0.2))
            cells.append(both(lambda: gradient(rule)) if has_fields else "")
            cells.append(both(lambda: hd.simulate(small, rule, saves / 10, key=KEY, runs=8)))
            tuning = functools.partial(hd.tune, small, rule, 100.0, check=False)
            cells.append(both(tuning) if has_fields else "")
            axes = {"batch_size": range(1, 65)}
            cells.append(warm(lambda: hd.sweep(small, rule, saves, axes, check=False), 0) / 64)

        memory = peak_memory(every_verb)[1]
        row(name, *cells, megabytes(memory))
        jax.clear_caches()


def tune(rng):
    heading("at d = 2,000, t = 100", "time", "relative to")
    problem = power_law(rng, 2000, 0.5)
    for name, rule in (("(b, η)", RULE), ("64 knots", hd.schedules.FreeForm.flat(100.0, 64))):
        landscape, _, best = hd.tune(problem, rule, 100.0, check=False)._around
        points, first = np.tile(best, (2, 1)), np.array([True, False])
        gradient = warm(lambda: landscape.scores_and_gradients(points, first, 1.0))
        value = warm(lambda: landscape.scores(points[:1]))
        row(f"value and gradient in {name}", gradient, f"{times(gradient / value)} one solve")
    axes = {"b": np.geomspace(1e-3, 1e3, 64), "eta": np.geomspace(1e-2, 1e2, 64)}
    grid = warm(lambda: hd.sweep(problem, RULE, [100.0], axes, check=False))
    tuning = warm(lambda: hd.tune(problem, hd.AdaGradNorm(1e3, 1e-3), 100.0).value)
    row("tuning (b, η)", tuning, f"{times(grid / tuning)} faster than a 64×64 `sweep`")


def sweep(rng):
    heading("job", "time", "memory added", "relative to")
    betas, saves = np.sort(rng.uniform(0, 0.6, 10)), up_to(100)
    axes = {"d": np.geomspace(100, 10**6, 10).astype(int), "density_exponent": betas}
    make = functools.partial(hd.problems.power_law, error_exponent=0.3, noise_std=0.3)

    def swept(settings):
        etas = np.geomspace(0.1, 3, settings)
        return hd.sweep(make, RULE, saves, axes | {"eta": etas}, check=False)

    def loop(etas):
        for d in axes["d"]:
            for beta in betas:
                problem = make(beta, d=d)
                rules = (hd.AdaGradNorm(1.0, eta) for eta in etas)
                risks = [hd.predict(problem, rule, saves, check=False).risk for rule in rules]
        return risks

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiled.append(seconds) if "backend_compile" in event else None
    )
    swept(100)
    programs = sum(seconds > 0.2 for seconds in compiled)
    loop([1.0])
    (seconds, memory), looped = (
        peak_memory(lambda: swept(100)),
        once(lambda: loop(np.geomspace(0.1, 3, 100)))[0],
    )
    note = f"{times(looped / seconds)} faster than a loop over `predict`; {programs} compilations"
    row("10 d × 10 spectra × 100 settings", seconds, megabytes(memory), note)
    larger, memory = peak_memory(lambda: swept(1000))
    row(
        "the same with 1,000 settings",
        larger,
        megabytes(memory),
        f"{times(larger / seconds)} the time; its results take 480 MB",
    )

    problem, steps = power_law(rng, 1024, 1.0), 40_960
    for runs in (1, 8):
        arguments = (
            problem,
            RULE,
            np.linspace(0, steps / 1024, 20),
            {"eta": np.geomspace(0.1, 3, 64)},
        )
        job = functools.partial(hd.sweep, *arguments, mode="simulate", runs=runs)
        seconds, one = warm(lambda: job().risk.values), steps * simulating(problem, runs, steps)
        memory = peak_memory(lambda: job().risk.values)[1]
        row(
            f"64 simulated settings, d = 1,024, {runs} run(s)",
            seconds,
            megabytes(memory),
            f"{times(seconds / one)} one setting",
        )


def set_up(features, targets):
    problem = hd.DataProblem(features, targets)
    problem.nodes(True), problem.threshold(1)
    return problem


def data(rng):
    heading("job", "time", "relative to")
    features, targets = table(rng, 4000, 1000)
    double = features.astype(float)
    spectrum, seconds = (
        warm(lambda: np.linalg.eigh(double.T @ double / 4000)),
        warm(lambda: set_up(double, targets).d),
    )
    row(
        "set-up, n = 4,000, d = 1,000",
        seconds,
        f"{times(seconds / spectrum)} forming K and its eigenvectors",
    )
    problem, saves = set_up(features, targets), up_to(1000)
    rule, on_device = (
        hd.AdaGradNorm(1.0, problem.threshold(1) / 2),
        (jnp.asarray(features), jnp.asarray(targets)),
    )
    plain = warm(
        lambda: baselines.plain_scan_on_rows(*on_device, 1.0, float(rule.eta), KEY, 1, 10**6)
    )
    seconds = warm(lambda: hd.predict(problem, rule, saves, check=False))
    row(
        "then a curve to t = 1,000",
        seconds,
        f"{times(plain / seconds)} faster than one run of a plain scan",
    )
    with tempfile.TemporaryDirectory() as folder:
        mapped = np.lib.format.open_memmap(Path(folder, "rows.npy"), "w+", np.float32, (10**6, 500))
        for part in np.split(mapped, 50):
            part[:] = table(rng, len(part), 500)[0]
        tracemalloc.start()
        seconds = once(lambda: set_up(mapped, mapped[:, 0] + rng.standard_normal(10**6)).d)[0]
        row(
            "set-up, n = 1,000,000, d = 500, mapped",
            seconds,
            f"{megabytes(tracemalloc.get_traced_memory()[1])} beyond the data",
        )
        tracemalloc.stop()
