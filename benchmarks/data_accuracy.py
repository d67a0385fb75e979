"""Score hdline on real tables: python -m benchmarks.data_accuracy curves|tuning FOLDER.

FOLDER holds Fashion-MNIST's idx files.
"""

import itertools
import sys

import jax
import numpy as np

import hdline as hd
from benchmarks.datasets import SCALINGS, SMALL, fashion_mnist, problem_from
from benchmarks.timing import heading, row
from benchmarks.trust_cases import SECOND_LOOK, gaps

jax.config.update("jax_enable_x64", True)

BATCHES, KEY = (1, 32), jax.random.key(0)


def problems(folder, scalings=SCALINGS):
    images, labels = fashion_mnist(folder)
    sets = {name: load(return_X_y=True) for name, load in SMALL.items()}
    sets["Fashion-MNIST"] = images[:5000], labels[:5000]
    for (name, data), relu, scaling in itertools.product(sets.items(), (0, 200), scalings):
        yield f"{name}{', ReLU' * bool(relu)}, {scaling}", problem_from(*data, scaling, relu)


def errors(problem, rule, batch, runs):
    """The largest error of the bare model and of `predict`, and whether that made real runs."""
    steps = np.geomspace(1, max(1500, 8000 // batch), 24).round()
    arguments, options = (problem, rule), {"steps": steps, "batch_size": batch}
    bare, curve = (hd.predict(*arguments, **options, check=check) for check in (False, True))

    def largest(curve, real):
        pairs = ((getattr(curve, n), np.asarray(getattr(real, n))) for n in ("risk", "test_risk"))
        return max(gaps(*pair)[~np.isnan(curve.risk)].max(initial=0) for pair in pairs)

    real = hd.simulate(*arguments, **options, key=KEY, runs=runs)
    if largest(curve, real) > 0.1:
        real = hd.simulate(*arguments, **options, key=KEY, runs=SECOND_LOOK * runs)
    has_runs, has_nan = curve.real_steps > 0, np.isnan(curve.risk).any()
    return largest(bare, real), largest(curve, real), has_runs, has_nan


def curves(folder, chosen=slice(None)):
    heading("data", "threshold over 2/κ", "bare model", "`predict`", "with real runs", "with a NaN")
    for name, problem in list(problems(folder))[chosen]:
        paper = float(hd.theory.stability_threshold(problem.limit()))
        rows, cases = problem.train, []
        one_row = np.mean(np.sum(rows.features**2, axis=1) * rows.targets**2) ** 0.5 / problem.d
        for batch in BATCHES:
            half, gradient = problem.threshold(batch) / 2, one_row * batch**0.5
            rules = [hd.Constant(half), hd.AdaGradNorm(gradient, half * gradient)]
            rules += [hd.AdaGradNorm(b, paper * b) for b in (gradient, 10 * gradient)]
            runs = max(1024 // batch, 128) // (4 if problem.d > 500 else 1)
            cases += [errors(problem, rule, batch, runs) for rule in rules]
        bare, checked, has_runs, has_nan = np.array(cases, float).T
        share = f"{problem.threshold(1) / paper:.2g}"
        row(
            name,
            share,
            f"{bare.max():.0%}",
            f"{checked.max():.0%}",
            int(has_runs.sum()),
            int(has_nan.sum()),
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
            cells.append(f"{gap:+.1%}{' *' * ('real runs' in best.message)}")
        row(name, *cells)


if __name__ == "__main__":
    {"curves": curves, "tuning": tuning}[sys.argv[1]](sys.argv[2])
