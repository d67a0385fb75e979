"""Figures 2 and 5, on exact line search and Polyak's step."""

import numpy as np

from hdline import problems, theory
from hdline.figures.page import POINTS, Page, limit_and_runs
from hdline.losses import LeastSquares
from hdline.plot import shades
from hdline.problems import Problem
from hdline.results import Curve
from hdline.rules import LineSearch, Polyak

_D, _RUNS = 400, 10
_TIMES = np.linspace(0, 60, POINTS)


def _from_random_start(family: Problem) -> Problem:
    start = np.random.default_rng(2).standard_normal(_D) / np.sqrt(_D)
    return Problem(LeastSquares(), family.eigenvalues, family.teacher, start)


def figure2() -> Page:
    """Line search slows down on a spread spectrum, where Polyak's step does not."""
    page = Page(3)
    risks, steps, ratios = page.axes
    ratios.axhspan(1, 2, color="black", alpha=0.07, lw=0)
    for exponent, color in zip((3.5, 4, 5.5, 7.5), shades(4), strict=True):
        problem, name = _from_random_start(problems.pareto(exponent, d=_D)), f"s = {exponent}"
        for title, rule, dashes in (("line search", LineSearch(), "-"), ("Polyak", Polyak(), "--")):
            series = f"{title}, {name}"
            limit, runs = limit_and_runs(problem, rule, _TIMES, _RUNS, series)
            style = {"color": color, "ls": dashes}
            page.both(risks, series, _TIMES, limit.risk, runs.risk, **style)
            page.both(steps, series, _TIMES, limit.step_size, runs.step_size, label=None, **style)
            if isinstance(rule, LineSearch):
                bound = theory.line_search_lower_bound(problem)
                scaled = limit.step_size / bound, runs.step_size / bound
                page.both(ratios, name, _TIMES, *scaled, color=color)
    page.finish(risks, "line search against Polyak", "risk")
    page.finish(steps, "their step sizes", r"step size $\gamma$")
    label = r"$\gamma\,/\,[\lambda_{\min}/(\mathrm{Tr}\,K^2/d)]$"
    page.finish(ratios, "line search over its lower bound", label, log_y=False)
    return page


def figure5() -> Page:
    """On two eigenvalues, line search settles at a known step size."""
    page = Page(3)
    risks, ratios, steps = page.axes
    for power, color in zip(range(1, 6), shades(5), strict=True):
        low, name = 2.0**-power, f"λ₂ = 1/{2**power}"
        problem = _from_random_start(problems.two_level(_D, low=low))
        both = limit_and_runs(problem, LineSearch(), _TIMES, _RUNS, name)
        page.both(risks, name, _TIMES, *(curve.risk for curve in both), color=color)
        page.both(ratios, name, _TIMES, *(_share(c, low) for c in both), color=color, label=None)
        page.both(steps, name, _TIMES, *(c.step_size for c in both), color=color, label=None)
        final = theory.line_search_limit(1.0, low)
        page.line(steps, name, "law", _TIMES, final, color="black", ls="--", lw=0.7)
    page.finish(risks, "line search on two eigenvalues", "risk")
    page.finish(ratios, "where the error lies", r"$D(\lambda_2)\,/\,D(\lambda_1)$")
    page.finish(steps, "the step size and its limit", r"step size $\gamma$")
    return page


def _share(curve: Curve, low: float) -> np.ndarray:
    """D(λ₂)/D(λ₁), from the distance D(λ₁) + D(λ₂) and twice the risk, D(λ₁) + λ₂·D(λ₂)."""
    distance_sq, weighted = np.asarray(curve.distance_sq), 2 * np.asarray(curve.risk)
    return (distance_sq - weighted) / (weighted - low * distance_sq)
