"""`predict` and `simulate` beside their baselines."""

import jax.numpy as jnp
import numpy as np

import hdline as hd
from benchmarks import baselines
from benchmarks.inputs import KEY, RULE, power_law, table, up_to
from benchmarks.timing import heading, once, row, times, warm
from hdline.dynamics.inputs import compressed_source


def predicting(problem, horizon):
    saves = up_to(horizon)
    return warm(lambda: hd.predict(problem, RULE, saves))


def predict(rng):
    heading("d", "t up to", "hdline", "Tsit5", "LSODA", "speed-up", "they differ by")
    jobs = (
        (100, 10),
        (1000, 0.1),
        (1000, 10),
        (1000, 100),
        (1000, 1e4),
        (10**4, 1),
        (10**4, 1e3),
        (10**5, 1e4),
    )
    for d, horizon in jobs:
        problem, saves = power_law(rng, d).limit(), up_to(horizon)
        arguments = problem.eigenvalues, problem.teacher, 1.0, 1.0, jnp.asarray(saves)
        risk, steps = baselines.plain_diffrax(*arguments)
        rivals = [warm(lambda: baselines.plain_diffrax(*arguments))]
        if d <= 1000:
            rivals.append(warm(lambda: baselines.lsoda(*map(np.asarray, arguments))))
        ours, gap = (
            predicting(problem, horizon),
            np.abs(hd.predict(problem, RULE, saves).risk / risk - 1).max(),
        )
        row(
            f"{d:,}",
            f"{horizon:,g}",
            ours,
            *[*rivals, ""][:2],
            times(min(rivals) / ours),
            f"{gap:.0e}",
        )

    heading("at d = 100,000", "time", "relative to")
    arrays = np.asarray(problem.eigenvalues), np.asarray(problem.teacher)
    building = warm(lambda: compressed_source(hd.Problem(problem.loss, *arrays), RULE, 1))
    row(
        "building and compressing",
        building,
        f"{times(building * int(steps) / rivals[0])} a step of Tsit5",
    )
    noisy = hd.Problem(problem.loss, *arrays, noise_std=1.0).limit()
    far, finite = predicting(noisy, 1e9), predicting(hd.Problem(problem.loss, *arrays), 1e4)
    row("t ≤ 1e9, with noise", far, f"{times(far / predicting(noisy, 1e4))} t ≤ 1e4")
    row("finite d", finite, f"{times(finite / ours)} the limit")


def precision(rng):
    """Draws work against precision, into work-precision.png."""
    axes = hd.plot.panels(2)
    for ax, (d, horizon) in zip(axes, ((1000, 100), (2000, 1e4)), strict=True):
        problem, saves = power_law(rng, d).limit(), up_to(horizon)
        arguments = problem.eigenvalues, problem.teacher, 1.0, 1.0, jnp.asarray(saves)
        exact = baselines.plain_diffrax(*arguments, 1e-12)[0]
        solvers = {
            "hdline": lambda rtol: hd.predict(problem, RULE, saves, rtol=rtol).risk,
            "diffrax Tsit5": lambda rtol: baselines.plain_diffrax(*arguments, rtol)[0],
            "SciPy LSODA": lambda rtol: baselines.lsoda(*map(np.asarray, arguments), rtol),
        }
        for name, solve in solvers.items():
            points = [
                (np.abs(solve(rtol) / exact - 1).max(), warm(lambda: solve(rtol), 0.1))
                for rtol in np.geomspace(1e-3, 1e-8, 6)
            ]
            ax.plot(*np.transpose(points), "o-", ms=3, label=name)
        hd.plot.label_axes(ax, "largest relative error in the risk", "seconds")
        ax.set_title(f"d = {d:,}, t ≤ {horizon:,g}", fontsize="medium")
    axes[0].legend(frameon=False, fontsize="small")
    axes[0].figure.savefig("work-precision.png")


def simulating(problem, runs, steps, batch=1, rule=RULE):
    """The cost of one step of all the runs. Like the baselines, it reports only the end."""
    saves = [steps * batch / problem.d]
    return (
        warm(lambda: hd.simulate(problem, rule, saves, key=KEY, runs=runs, batch_size=batch))
        / steps
    )


def simulate(rng):
    heading(
        "spectrum", "d", "runs", "B", "hdline", "plain scan", "NumPy", "bare normals", "speed-up"
    )
    normal = warm(lambda: baselines.bare_normals(KEY, 2**22)) / 2**22
    jobs = [("distinct", d, runs, 1) for d in (128, 1024, 16384) for runs in (1, 16, 256)]
    for kind, d, runs, batch in [*jobs, ("distinct", 1024, 30, 256), ("K = I", 16384, 30, 1)]:
        problem = (
            power_law(rng, d, 1.0)
            if kind == "distinct"
            else hd.problems.isotropic(d, noise_std=1.0)
        )
        arrays, steps = (problem.eigenvalues, problem.teacher), max(2**25 // (d * runs * batch), 8)
        ours = simulating(problem, runs, 10 * d if kind == "K = I" else max(8 * steps, 256), batch)
        plain = warm(lambda: baselines.plain_scan(*arrays, KEY, runs, steps, batch)) / steps
        few = max(steps // 8, 4)
        numpy = once(lambda: baselines.numpy_sgd(*map(np.asarray, arrays), runs, few))[0] / few
        best = plain if batch > 1 else min(plain, numpy)
        row(
            kind,
            f"{d:,}",
            runs,
            batch,
            ours,
            plain,
            "" if batch > 1 else numpy,
            normal * d * runs * batch,
            times(best / ours),
        )


def rows(rng):
    heading("n × d", "targets", "runs", "B", "hdline", "plain scan", "speed-up")
    jobs = [(64, (), 1, 1), (64, (), 32, 1), (1000, (), 1, 1), (1000, (), 32, 1)]
    for d, columns, runs, batch in [
        *jobs,
        (1000, (), 8, 32),
        (1000, (10,), 8, 1),
        (1000, (10,), 8, 32),
    ]:
        arrays = table(rng, 4000, d, columns)
        problem, steps = (
            hd.DataProblem(*arrays),
            2**28 // ((d + 200) * runs * batch * (4 if columns else 1)),
        )
        on_device, rule = list(map(jnp.asarray, arrays)), hd.AdaGradNorm(1.0, 0.1)
        ours = simulating(problem, runs, steps, batch, rule)
        plain = (
            warm(
                lambda: baselines.plain_scan_on_rows(*on_device, 1.0, 0.1, KEY, runs, steps, batch)
            )
            / steps
        )
        row(f"4,000 × {d:,}", (*columns, 1)[0], runs, batch, ours, plain, times(plain / ours))
