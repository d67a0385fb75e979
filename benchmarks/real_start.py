"""What a real start costs beside the bare model, and beside real runs of the whole length."""

import numpy as np

import hdline as hd
from benchmarks.engines import simulating
from benchmarks.timing import duration, heading, once, row, times, warm


def real_start(rng):
    """`simulate` is timed over its first steps, and scaled to the same standard error."""
    columns = "first call", "later", "over the bare model", "real steps", "`simulate`", "speed-up"
    heading("d", "steps", *columns)
    for d, last in ((1000, 1e5), (10**4, 1e7), (10**6, 1e9)):
        ranks = np.arange(1.0, d + 1)
        teacher = ranks**-0.3 * rng.standard_normal(d)
        problem = hd.Problem(hd.LeastSquares(), ranks**-1.4, teacher, noise_std=0.1)
        rule = hd.AdaGradNorm(2 / (30 * float(hd.theory.stability_threshold(problem))), 2.0)

        def predict(problem=problem, rule=rule, last=last, check=True):
            return hd.predict(problem, rule, steps=np.geomspace(1, last, 100).round(), check=check)

        first, curve = once(predict)
        later, bare = warm(predict), warm(lambda: predict(check=False))
        # A real start has at least 256 runs, so `simulate` needs as many for the same error.
        whole = simulating(problem, 8, 10**7 // d, rule=rule) * last * 256 / 8
        real_steps = f"{float(curve.real_steps):,.0f}"
        row(
            f"{d:,}",
            f"{last:.0e}",
            first,
            later,
            times(later / bare),
            real_steps,
            duration(whole),
            times(whole / later),
        )
        if d == 10**4:
            swept = problem, rule, np.geomspace(1, last, 100).round()

    problem, rule, steps = swept
    values = float(rule.b) * np.geomspace(0.3, 3, 16)
    together = warm(lambda: hd.sweep(problem, rule, axes={"b": values}, steps=steps))
    alone = once(
        lambda: [hd.predict(problem, hd.AdaGradNorm(b, 2.0), steps=steps) for b in values]
    )[0]
    heading("a sweep at d = 10,000", "for each cell", "over a loop of `predict`")
    row(f"{len(values)} doubtful cells", together / len(values), times(alone / together))
