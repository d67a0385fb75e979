"""Map where `predict` stops agreeing with real SGD, and score the status `untrusted`.

    python -m benchmarks.trust map docs/images/trust.png
    python -m benchmarks.trust score

The status was fitted on the map and on random cases from other seeds. The score uses fresh ones.
"""

import sys
from collections import defaultdict

import jax
import numpy as np
from matplotlib.colors import LogNorm

import hdline as hd
from benchmarks.trust_cases import cases, gaps

jax.config.update("jax_enable_x64", True)

DIMENSIONS = (2, 5, 20, 50, 200, 1000)
OUTLIERS = (1, 10, 100, 1000)
FIRST_DISTANCES = (1e-1, 1e-2, 1e-3, 1e-4)


def compare(problem, rule, times, batch_size=1, seed=0, runs=256):
    """The largest gap along the curve, and whether the prediction was flagged."""
    prediction = hd.predict(problem, rule, times, batch_size=batch_size)
    key = jax.random.key(seed)
    real = hd.simulate(problem, rule, times, key=key, runs=runs, batch_size=batch_size)
    return gaps(prediction, real).max(), bool(prediction.status == hd.Status.untrusted)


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


def draw_map(path):
    axes = hd.plot.panels(3, 2)
    for ax, (title, (label, rows, build)) in zip(axes, PANELS.items(), strict=True):
        results = np.array(
            [[compare(*build(d, x), TIMES, runs=1024) for d in DIMENSIONS] for x in rows]
        )
        ax.imshow(
            results[..., 0].clip(0.01, 3),
            cmap="YlOrRd",
            norm=LogNorm(0.01, 10),
            origin="lower",
            aspect="auto",
        )
        for (row, column), gap in np.ndenumerate(results[..., 0]):
            text = (f"{gap:.0%}" if gap < 10 else ">10×") + "*" * int(results[row, column, 1])
            ax.text(column, row, text, ha="center", va="center", fontsize="small")
        ax.set_xticks(range(len(DIMENSIONS)), DIMENSIONS)
        ax.set_yticks(range(len(rows)), [f"{x:g}" for x in rows])
        ax.set(title=title, xlabel="d", ylabel=label)
        jax.clear_caches()
    axes[0].figure.savefig(path)


def score():
    flags = defaultdict(list)
    for seed, (_, problem, rule, times, batch_size) in enumerate(cases(seed=1, each=3)):
        try:
            gap, flagged = compare(problem, rule, times, batch_size, seed)
        except ValueError:  # Line search, where the curvature is not positive.
            continue
        lam = np.asarray(problem.eigenvalues)
        size = "over 25%" if gap > 0.25 else "10% to 25%" if gap > 0.1 else "under 10%"
        flags[size, lam.sum() ** 2 / np.sum(lam**2) > 100].append(flagged)
    print("| error | effective rank | cases | flagged |\n|---|---|---|---|")
    for (size, is_wide), flagged in sorted(flags.items()):
        rank = "over 100" if is_wide else "up to 100"
        print(f"| {size} | {rank} | {len(flagged)} | {sum(flagged)} |")


if __name__ == "__main__":
    {"map": draw_map, "score": score}[sys.argv[1]](*sys.argv[2:])
