"""Fit the three `WEIGHTS` of `hdline.ode.doubt`: python -m benchmarks.doubt.

They doubt as few good cases as they can, while doubting every case that is more than `TOLERANCE`
off. `benchmarks/trust.py` scores them on cases from another seed.
"""

import itertools

import jax
import numpy as np

from benchmarks.trust_cases import KINDS, cases, gaps, real_runs
from hdline.dynamics.inputs import compressed_source
from hdline.ode.integrate import Method, default_rtol
from hdline.ode.solve import Extras, solve
from hdline.prediction.real_start import TOLERANCE
from hdline.results import Status

jax.config.update("jax_enable_x64", True)

MARGIN = 1.25
"""The least doubt for a bad case. Its excess over 1 is room for cases that the fit has not seen."""
GRID = np.geomspace(1, 10, 11) / (2 * TOLERANCE)
"""A variance v of the log risk moves its mean by v/2, so a lower weight would let too much pass."""


def fitting_cases():
    """Spectra of a few levels are the quickest to run, so there are more of them."""
    yield from cases(seed=0, each=8)
    for kind in KINDS:
        yield from cases(seed=2, each=16 if kind[0] == "levels" else 8, kinds=[kind])


def bare(case):
    """The model's prediction, with the causes of its doubt."""
    _, problem, rule, times, batch_size = case
    source = compressed_source(problem, rule, batch_size)
    method = Method(np.asarray(default_rtol(problem, rule)))
    return solve(source, rule, times, method, Extras({}), np.asarray(True))


def measure(case):
    """The model's largest error and its causes, or None if the weights have no say in the case."""
    curve, _, _, causes = bare(case)
    if causes is None or curve.status == Status.invalid:
        return None
    return gaps(curve.excess_risk, real_runs(case)).max(), np.asarray(causes)


def fit(errors, causes):
    """Of the weights that do best, those that doubt the bad cases by the widest margin."""

    def rank(weights):
        doubt = np.max(np.sum(causes * weights, axis=-1), axis=1)
        margin = doubt[errors > TOLERANCE].min()
        return margin < MARGIN, np.sum(doubt[errors <= TOLERANCE] > 1), -margin

    return min(itertools.product(GRID, repeat=3), key=rank)


if __name__ == "__main__":
    found = filter(None, map(measure, fitting_cases()))
    errors, causes = map(np.array, zip(*found, strict=True))
    print(f"WEIGHTS = {tuple(float(f'{w:.2g}') for w in fit(errors, causes))}")
