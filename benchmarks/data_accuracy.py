"""Print the tables of docs/data.md: python -m benchmarks.data_accuracy curves|tuning FOLDER.

FOLDER holds Fashion-MNIST's idx files.
"""

import itertools
import sys

import jax
import numpy as np

import hdline as hd
from benchmarks.datasets import SCALINGS, SMALL, fashion_mnist, problem_from
from benchmarks.timing import heading

jax.config.update("jax_enable_x64", True)

BATCHES, KEY = (1, 8, 32), jax.random.key(0)


def problems(folder, scalings=SCALINGS):
    images, labels = fashion_mnist(folder)
    sets = {name: load(return_X_y=True) for name, load in SMALL.items()}
    sets["Fashion-MNIST"] = images[:5000], labels[:5000]
    for (name, data), relu, scaling in itertools.product(sets.items(), (0, 200), scalings):
        yield f"{name}{', ReLU' * bool(relu)}, {scaling}", problem_from(*data, scaling, relu)


def errors(problem, rule, batch, runs):
    """The status, and the median and largest relative error of the train and held-out risks."""
    times = np.geomspace(1, max(1500, 8000 // batch), 24).round() * batch / problem.d
    curve = hd.predict(problem, rule, times, batch_size=batch)
    real = hd.simulate(problem, rule, times, batch_size=batch, key=KEY, runs=runs)
    median = largest = 0.0
    for name in ("risk", "test_risk"):
        values = np.asarray(getattr(real, name))
        gap = np.abs(np.asarray(getattr(curve, name)) - values.mean(0))
        median = max(median, np.median(gap / values.mean(0)))
        largest = max(largest, np.max((gap - 2 * values.std(0) / runs**0.5) / values.mean(0)))
    return bool(curve.ok), median, largest


def curves(folder):
    def worst(cases):
        if not cases:
            return ""
        return f"{max(c[1] for c in cases):.1%} / {max(c[2] for c in cases):.0%}".replace("%", "")

    columns = [f"B = {batch}" for batch in BATCHES]
    heading("data", "threshold over 2/κ", *columns, "untrusted", "their error")
    for name, problem in problems(folder):
        paper = float(hd.theory.stability_threshold(problem.limit()))
        rows, cells, flagged = problem.train, [], []
        one_row = np.mean(np.sum(rows.features**2, axis=1) * rows.targets**2) ** 0.5 / problem.d
        for batch in BATCHES:
            half, gradient = problem.threshold(batch) / 2, one_row * batch**0.5
            rules = [hd.Constant(half / 4), hd.Constant(half)]
            rules += [hd.AdaGradNorm(b, half * b) for b in (gradient, 10 * gradient)]
            rules += [hd.AdaGradNorm(b, paper * b) for b in (gradient, 10 * gradient)]
            runs = max(1024 // batch, 128) // (4 if problem.d > 500 else 1)
            cases = [errors(problem, rule, batch, runs) for rule in rules]
            assert all(ok for ok, _, _ in cases[:4])
            cells.append(worst([case for case in cases if case[0]]))
            flagged += [case for case in cases if not case[0]]
        share = f"{problem.threshold(1) / paper:.2g}"
        print(
            f"| {' | '.join([name, share, *cells, str(len(flagged)), worst(flagged)])} |",
            flush=True,
        )


def tuning(folder):
    heading("data", "constant", "AdaGrad-Norm")
    for name, problem in problems(folder, ("centred", "z-scored")):
        if "ReLU" in name:
            continue
        horizon, cells = 5000 / problem.d, []
        times = np.linspace(0, 1, 21)[1:] ** 2 * horizon

        def real(rule, times=times):
            runs = hd.simulate(problem, rule, times, key=KEY, runs=16 if problem.d > 500 else 64)
            return np.nanmin(np.asarray(runs.test_risk).mean(axis=0))

        rates = np.geomspace(1e-3, 1, 13) * float(hd.theory.stability_threshold(problem.limit()))
        distance = np.sqrt(np.mean(problem.train.targets**2) / problem.basis.eigenvalues.mean())
        etas = distance * np.geomspace(0.01, 10, 7)
        grids = (
            [hd.Constant(rate) for rate in rates],
            [hd.AdaGradNorm(eta / rate, eta) for eta in etas for rate in 10 * rates[::2]],
        )
        for grid in grids:
            best = hd.tune(problem, grid[0], horizon, objective="test_risk")
            gap = real(best.rule, [best.stop_time]) / min(map(real, grid)) - 1
            cells.append(f"{gap:+.1%}{' *' * bool(best.status != hd.Status.ok)}")
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    {"curves": curves, "tuning": tuning}[sys.argv[1]](sys.argv[2])
