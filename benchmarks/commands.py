"""New processes: the command, and a library's first call."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.inputs import table
from benchmarks.timing import heading, megabytes, process, row, times

PROGRAM, CONFIGS = Path(sys.executable).with_name("hdline"), Path(__file__).parents[1] / "configs"
FIRST_CALL = """
import time, jax, numpy as np
jax.config.update("jax_enable_x64", True)
import hdline as hd
from benchmarks.baselines import plain_diffrax
p, rule = hd.problems.power_law(0.2, 0.3, d=1000), hd.AdaGradNorm(1.0, 1.0)
t = np.linspace(0, 100, 100)
predict, began = hd.predict, time.perf_counter()
jax.block_until_ready({})
print(time.perf_counter() - began)
"""


def fastest(*arguments):
    return min(process(*arguments) for _ in range(3))


def command(rng):
    heading("first call in a new process", "time", "relative to plain diffrax")
    calls = {
        "plain diffrax": "plain_diffrax(p.eigenvalues, p.teacher, 1.0, 1.0, t)",
        "`predict` in the limit": "predict(p.limit(), rule, t)",
        "`predict` at finite d": "predict(p, rule, t)",
    }
    firsts = {
        n: float(fastest(sys.executable, "-c", FIRST_CALL.format(c))[2]) for n, c in calls.items()
    }
    for name, seconds in firsts.items():
        row(name, seconds, times(seconds / firsts["plain diffrax"]))

    imports = fastest(sys.executable, "-c", "import jax, diffrax, matplotlib.pyplot")[0]
    heading(
        "command", "first time", "second time", "over importing JAX, diffrax and pyplot", "memory"
    )
    with tempfile.TemporaryDirectory() as folder:
        file, headings = Path(folder, "table.csv"), ",".join([*map("x{}".format, range(100)), "y"])
        np.savetxt(
            file, np.column_stack(table(rng, 5000, 100)), "%.6g", ",", header=headings, comments=""
        )
        jobs = {
            "`run configs/quickstart.toml`": ["run", CONFIGS / "quickstart.toml"],
            "`tune configs/tune.toml`": ["tune", CONFIGS / "tune.toml"],
            "`sweep configs/sweep.toml`": ["sweep", CONFIGS / "sweep.toml"],
            "`data`, 5,000 × 100, 20 epochs": [
                "data",
                file,
                *["--target", "y", "--epochs", "20", "--holdout", "0.2"],
            ],
        }
        for name, job in jobs.items():
            cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/{job[0]}"}
            (cold, memory, _), (again, _, _) = (
                process(PROGRAM, *job, "--out", f"{folder}/{job[0]}{i}", **cache) for i in "12"
            )
            row(name, cold, again, times(again / imports), megabytes(memory))
    seconds, memory, _ = fastest(PROGRAM, "--help")
    row("`--help`", seconds, seconds, times(seconds / imports), megabytes(memory))
