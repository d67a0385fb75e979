"""What ten times a large input costs, along each size that a user can raise."""

import tempfile
from pathlib import Path

import numpy as np

import hdline as hd
from benchmarks.inputs import KEY, RULE, power_law, table, up_to
from benchmarks.timing import heading, megabytes, once, peak_memory, row, times
from hdline.cli.files.arrays import read_array
from hdline.cli.learning.dataset import load


def growth(rng):
    problem = power_law(rng, 1000, 0.3)
    with tempfile.TemporaryDirectory() as folder:

        def saved(values, headings):
            path = Path(folder, f"{len(values)}.csv")
            np.savetxt(path, values, "%.8g", ",", header=",".join(headings), comments="")
            return path

        # Each job is the size, what is made ready for it, and the call that is timed.
        jobs = {
            "d, to build and predict": (
                10**6,
                int,
                lambda d: hd.predict(power_law(rng, d, 0.3), RULE, up_to(100)),
            ),
            "save times, to predict": (
                10**5,
                lambda count: np.linspace(0, 100, count),
                lambda saves: hd.predict(problem, RULE, saves),
            ),
            "steps, to simulate": (
                10**5,
                lambda steps: up_to(steps / 1000),
                lambda saves: hd.simulate(problem, RULE, saves, key=KEY),
            ),
            "runs, to simulate": (
                100,
                int,
                lambda runs: hd.simulate(problem, RULE, up_to(1), key=KEY, runs=runs),
            ),
            "save times, to simulate": (
                10**4,
                lambda count: np.linspace(0, 10, count),
                lambda saves: hd.simulate(problem, RULE, saves, key=KEY, runs=8),
            ),
            "rows of 100 features, to predict": (
                10**5,
                lambda n: table(rng, n, 100),
                lambda arrays: hd.predict(hd.DataProblem(*arrays), RULE, up_to(100), check=False),
            ),
            "rows of a CSV file of 20 features": (
                10**5,
                lambda n: saved(np.column_stack(table(rng, n, 20)), [f"x{i}" for i in range(21)]),
                lambda path: load(hd.LeastSquares(), path, "x20"),
            ),
            "lines of a spectrum file": (
                10**5,
                lambda d: saved(rng.uniform(size=(d, 2)), ["eigenvalue", "teacher"]),
                lambda path: read_array(path, "teacher"),
            ),
        }
        heading("size", "from", "time", "memory added", "tenfold: time", "memory added", "ratio")
        for name, (size, prepare, job) in jobs.items():
            seconds, cells = [], []
            for given in map(prepare, (size, 10 * size)):
                memory = peak_memory(lambda: job(given))[1]
                seconds.append(once(lambda: job(given))[0])
                cells += [seconds[-1], megabytes(memory)]
            row(name, f"{size:,}", *cells, times(seconds[1] / seconds[0]))
