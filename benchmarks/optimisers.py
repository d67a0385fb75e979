"""What memory costs beside plain SGD, and what compression does to its accuracy."""

import numpy as np

import hdline as hd
from benchmarks.engines import simulating
from benchmarks.timing import duration, heading, once, row, times, warm


def optimisers(rng):
    def problem_of(d, noise_std=0.01):
        ranks = np.arange(1.0, d + 1)
        teacher = ranks**-0.3 * rng.standard_normal(d)
        return hd.Problem(hd.LeastSquares(), ranks**-1.4, teacher, noise_std=noise_std)

    problem, small, large = problem_of(10**4), problem_of(1024), problem_of(10**5, 0.0)
    equal = hd.problems.isotropic(16384, noise_std=1.0)
    trace, steps = float(problem.eigenvalues.sum()), np.geomspace(1, 1e9, 100).round()

    def cases(rate):
        """Each optimiser and its batch size, for a rate that suits plain SGD."""
        return {
            "plain SGD": (hd.SGD(rate), 1),
            "momentum 0.9": (hd.SGD(rate / 10, 0.9), 1),
            "momentum 0.99": (hd.SGD(rate / 100, 0.99), 1),
            "momentum 0.99, B = 256": (hd.SGD(rate, 0.99), 256),
            "momentum 0.999, B = 1,024": (hd.SGD(rate / 2, 0.999), 1024),
            "DANA-decaying": (hd.Dana(rate, rate / 3.75, exponent=1 / 1.4), 1),
            "schedule-free": (hd.ScheduleFree(rate), 1),
            "a tail average": (hd.SGD(rate, average=hd.TailAverage(1000)), 1),
            "Nesterov, weight decay and `Ema`": (
                hd.SGD(rate / 10, 0.9, True, 1e-5, average=hd.Ema(0.999)),
                1,
            ),
        }

    columns = "`predict`", "over plain", "compression adds", "`simulate`", "over plain", "K = I"
    heading("optimiser", *columns)
    on_equal, plain_steps, plain = cases(0.375 / equal.d), {}, {}
    for name, (optimiser, batch) in cases(0.375 / trace).items():

        def predicting(problem=problem, optimiser=optimiser, steps=steps, **options):
            return hd.predict(problem, optimiser, steps=steps, batch_size=batch, **options)

        if batch not in plain:
            bare = hd.SGD(0.375 / trace)
            first = once(lambda: predicting(optimiser=bare))[0]
            plain[batch] = warm(lambda: predicting(optimiser=bare))
            plain_steps[batch] = simulating(small, 16, 4096, batch, bare)
        first = first if optimiser.is_plain else once(predicting)[0]
        later, step = warm(predicting), simulating(small, 16, 4096, batch, optimiser)
        early = np.geomspace(1, 2e4, 100).round()
        few, every = (predicting(large, steps=early, compress=flag) for flag in (True, False))
        row(
            name,
            f"{duration(first)} / {duration(later)}",
            times(later / plain[batch]),
            f"{np.abs(few.excess_risk / every.excess_risk - 1).max():.0e}",
            step,
            times(step / plain_steps[batch]),
            simulating(equal, 16, 16384, batch, on_equal[name][0]),
        )
