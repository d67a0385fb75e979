"""Figures 1, 3 and 4 and Table 1, on AdaGrad-Norm."""

from typing import Any

import numpy as np

from hdline import problems, theory
from hdline.figures.page import POINTS, Page, limit_and_runs
from hdline.losses import LeastSquares, Logistic
from hdline.plot import shades
from hdline.prediction.predict import predict
from hdline.problems import Problem
from hdline.rules import AdaGradNorm

_GAMMA = r"step size $\gamma$"
_DENSITY_EXPONENT = 0.2


def figure1() -> Page:
    """Bands of real runs close on the limit as d grows."""
    page = Page(2, 2)
    rows = (
        ("least squares", LeastSquares(), 1.0, 0.3, (8, 10, 12, 14), 10, "risk"),
        ("logistic regression", Logistic(), 0.0, 1.0, (4, 5, 6, 7), 20, "excess_risk"),
    )
    for i, (title, loss, noise_std, b, powers, horizon, risk) in enumerate(rows):
        rule, times = AdaGradNorm(b, 1.0), np.linspace(0, horizon, POINTS)
        panels = dict(zip((risk, "step_size"), page.axes[2 * i :], strict=False))
        for power, color in zip(powers, shades(4), strict=True):
            problem = problems.isotropic(2**power, loss=loss, noise_std=noise_std)
            name = f"d = {2**power}"
            limit, runs = limit_and_runs(problem, rule, times, 30, name)
            for quantity, ax in panels.items():
                values = getattr(runs, quantity)
                page.band(ax, name, times, values, color=color, alpha=0.55, label=name)
                if power == powers[-1]:
                    values = getattr(limit, quantity)
                    page.line(ax, "limit", "ode", times, values, color="crimson", label="limit")
        for ax, label in zip(panels.values(), (risk.replace("_", " "), _GAMMA), strict=True):
            page.finish(ax, title, label, log_y=label == "excess risk")
    return page


def figure3() -> Page:
    """With noise γ falls like 1/√t. Without, it ends at a value set by κ and ‖X₀ − X*‖."""
    page, rng = Page(3), np.random.default_rng(3)
    noisy, spectra, starts = page.axes

    teacher, start = rng.standard_normal((2, 500)) / np.sqrt(500)
    problem = Problem(LeastSquares(), np.ones(500), teacher, start, noise_std=1.0)
    rule, times = AdaGradNorm(1.0, 2.5), np.geomspace(1e-2, 1e3, POINTS)
    limit, runs = limit_and_runs(problem, rule, times, 10, "noise")
    page.both(noisy, "ODE and SGD", times, limit.step_size, runs.step_size, color="C0")
    law, label = (
        theory.adagrad_with_noise(problem, rule, times),
        r"$\eta/\sqrt{b^2+\kappa\omega^2t}$",
    )
    page.line(noisy, "asymptote", "law", times, law, color="black", ls="--", label=label)
    page.finish(noisy, "with noise", _GAMMA, log_x=True)

    rule, times = AdaGradNorm(0.5, 2.5), np.geomspace(1e-2, 1e2, POINTS)
    teacher, start = rng.standard_normal((2, 1000)) / np.sqrt(1000)

    def draw(ax: Any, name: str, color: Any, exponent: float, teacher: Any, start: Any) -> None:
        eigenvalues = problems.pareto(exponent, d=1000).eigenvalues
        problem = Problem(LeastSquares(), eigenvalues, teacher, start)
        limit, runs = limit_and_runs(problem, rule, times, 4, name)
        page.both(ax, name, times, limit.step_size, runs.step_size, color=color)
        final = theory.adagrad_limit(problem, rule)
        page.line(ax, name, "law", times, final, color=color, ls="--", lw=0.8)

    for exponent, color in zip((2.1, 3, 3.5, 4, 5.5), shades(5), strict=True):
        draw(spectra, f"s = {exponent}", color, exponent, teacher, start)
    page.finish(spectra, "no noise, any spectrum", _GAMMA, log_x=True)
    for size, color in zip((1, 2, 4, 8, 16), shades(5), strict=True):
        scaled = np.sqrt(size) * start / np.linalg.norm(start)
        draw(starts, f"‖X₀‖² = {size}", color, 5.5, 0 * teacher, scaled)
    page.finish(starts, "no noise, any start", _GAMMA, log_x=True)
    return page


def figure4() -> Page:
    """Power laws of the risk and γ, with Table 1's slopes dashed."""
    page, times = Page(2), np.geomspace(1e-1, 1e7, POINTS)
    exponents, late = (0.1, 0.4, 0.6, 1.0, 1.2, 1.4, 1.7), times >= 1e4
    for delta, color in zip(exponents, shades(len(exponents)), strict=True):
        curve = predict(problems.power_law(_DENSITY_EXPONENT, delta), AdaGradNorm(1.0, 1.0), times)
        slopes, name = theory.power_law_exponents(_DENSITY_EXPONENT, delta), f"δ = {delta}"
        for ax, quantity in zip(page.axes, ("risk", "step_size"), strict=True):
            values = np.asarray(getattr(curve, quantity))
            page.line(ax, name, "ode", times, values, color=color, label=name, lw=2)
            law = values[-1] * (times[late] / times[-1]) ** getattr(slopes, quantity)
            page.line(ax, name, "law", times[late], law, color="crimson", ls="--", lw=0.9)
    for ax, label in zip(page.axes, ("risk", _GAMMA), strict=True):
        page.finish(ax, f"power-law data, β = {_DENSITY_EXPONENT}", label, log_x=True)
    return page


def table1() -> dict[str, list[float]]:
    """The exponents of γ and the risk on t = 1e8…1e9, beside the predicted ones."""
    rows, times = [], np.geomspace(1e8, 1e9, POINTS)
    for delta in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.2, 1.4, 1.6):
        curve = predict(problems.power_law(_DENSITY_EXPONENT, delta), AdaGradNorm(1.0, 1.0), times)
        row = {"beta": _DENSITY_EXPONENT, "delta": delta}
        for name, slope in theory.power_law_exponents(_DENSITY_EXPONENT, delta)._asdict().items():
            values = np.asarray(getattr(curve, name))
            row |= {
                f"{name}_predicted": slope,
                f"{name}_measured": np.log10(values[-1] / values[0]),
            }
        rows.append(row)
    return {name: [float(row[name]) for row in rows] for name in rows[0]}
