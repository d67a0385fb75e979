"""Score `predict` against independent real runs, where the bare model fails.

    python -m benchmarks.trust map FILE
    python -m benchmarks.trust score [SEED]

The doubt's weights were fitted on the random cases of seeds 0 and 2. The score uses another.
"""

import contextlib
import sys
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.colors import LogNorm

import hdline as hd
from benchmarks.timing import heading, once, row
from benchmarks.trust_cases import SECOND_LOOK, Case, cases, gaps, real_runs

jax.config.update("jax_enable_x64", True)

DIMENSIONS = (2, 5, 20, 50, 200, 1000)
OUTLIERS = (1, 10, 100, 1000)
FIRST_DISTANCES = (1e-1, 1e-2, 1e-3, 1e-4)


class Result(NamedTuple):
    """Errors are the largest along the curve, among the values that are not NaN."""

    bare_error: float
    error: float
    unexplained: float
    """The error that is left once the standard error that `predict` states is counted too."""
    is_doubted: bool
    has_nan: bool
    solves: float
    """The time of the default call, over that of the bare one."""


def compare(case):
    _, problem, rule, times, batch_size = case

    def predict(check):
        return hd.predict(problem, rule, times, batch_size=batch_size, check=check)

    bare, curve, samples = predict(False), predict(True), real_runs(case)
    is_doubted, is_known = bool(bare.status == hd.Status.untrusted), ~np.isnan(curve.excess_risk)
    if gaps(curve.excess_risk, samples)[is_known].max(initial=0) > 0.1:
        samples = real_runs(case, SECOND_LOOK)
    solves = 1.0
    if is_doubted:
        solves = once(lambda: predict(True))[0] / min(
            once(lambda: predict(False))[0] for _ in "abc"
        )
    return Result(
        gaps(bare.excess_risk, samples).max(),
        gaps(curve.excess_risk, samples)[is_known].max(initial=0),
        gaps(curve.excess_risk, samples, curve.standard_error)[is_known].max(initial=0),
        is_doubted,
        not is_known.all(),
        solves,
    )


def spiked(d, outlier, loss=None, noise_std=0.1):
    eigenvalues = np.append(outlier, np.ones(d - 1))
    teacher = np.full(d, d**-0.5)
    return hd.Problem(
        loss or hd.LeastSquares(), eigenvalues / eigenvalues.mean(), teacher, None, noise_std
    )


BY_OUTLIER = "top eigenvalue over the rest", OUTLIERS
PANELS = {
    "AdaGrad-Norm(1, 1)": (*BY_OUTLIER, lambda d, x: (spiked(d, x), hd.AdaGradNorm(1, 1))),
    "RMSprop-Norm(1, 0.3, 0.3)": (
        *BY_OUTLIER,
        lambda d, x: (spiked(d, x), hd.RMSpropNorm(1, 0.3, 0.3)),
    ),
    "Polyak": (*BY_OUTLIER, lambda d, x: (spiked(d, x), hd.Polyak())),
    "line search": (*BY_OUTLIER, lambda d, x: (spiked(d, x), hd.LineSearch())),
    "logistic, constant 2": (
        *BY_OUTLIER,
        lambda d, x: (spiked(d, x, hd.Logistic()), hd.Constant(2)),
    ),
    "DoG(r₀, 0.01), K = I": (
        "r₀",
        FIRST_DISTANCES,
        lambda d, x: (spiked(d, 1), hd.DoG(x, 0.01)),
    ),
}
TIMES = np.append(0, np.geomspace(0.02, 30, 23))


def percent(error):
    return f"{error:.0%}" if error < 10 else ">10×"


def draw_map(path):
    axes, worst, with_nan = hd.plot.panels(3, 2), 0.0, 0
    for ax, (title, (label, rows, build)) in zip(axes, PANELS.items(), strict=True):
        results = [
            [compare(Case(("map",), *build(d, x), TIMES, 1)) for d in DIMENSIONS] for x in rows
        ]
        bare = np.array([[result.bare_error for result in line] for line in results])
        options = {"cmap": "YlOrRd", "norm": LogNorm(0.01, 30), "origin": "lower", "aspect": "auto"}
        ax.imshow(bare.clip(0.01, 3), **options)
        for y, x in np.ndindex(bare.shape):
            result = results[y][x]
            after = f"\n→ {percent(result.error)}{'*' * result.has_nan}" * result.is_doubted
            text = percent(result.bare_error) + after
            ax.text(x, y, text, ha="center", va="center", fontsize="x-small")
            worst, with_nan = max(worst, result.error), with_nan + result.has_nan
        ax.set_xticks(range(len(DIMENSIONS)), DIMENSIONS)
        ax.set_yticks(range(len(rows)), [f"{x:g}" for x in rows])
        ax.set(title=title, xlabel="d", ylabel=label)
        jax.clear_caches()
    axes[0].figure.savefig(path)
    print(f"The largest error is {worst:.1%}, and {with_nan} cells have a NaN.")


def summarise(results):
    *errors, is_doubted, has_nan, solves = map(np.array, zip(*results, strict=True))
    bare = errors[0]
    heading(f"of {len(results)} cases", "the bare model", "`predict`", "with its own error counted")
    for name, limit in (("over 10% off", 0.1), ("over 25% off", 0.25)):
        row(name, *(np.sum(each > limit) for each in errors))
    row("with a NaN", "", has_nan.sum(), "")
    print(f"\nDoubted: {is_doubted[bare > 0.1].mean():.0%} of the cases over 10% off,", end=" ")
    print(f"and {is_doubted[bare <= 0.1].mean():.0%} of the others.")
    print(f"A real start took {np.median(solves[is_doubted]):.0f} bare solves in the median.")


def score(seed=5):
    results = []
    for case in cases(int(seed), each=5):
        with contextlib.suppress(ValueError):  # The rule has no meaning on this problem.
            results.append(compare(case))
    summarise(results)


if __name__ == "__main__":
    {"map": draw_map, "score": score}[sys.argv[1]](*sys.argv[2:])
