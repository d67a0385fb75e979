"""Families of spectra: d eigenvalues, or a quadrature rule for the continuous limit.

The rules are graded so that they integrate exp(−xλ) for every x up to about 1e14.
"""

from typing import NamedTuple

import numpy as np

from hdline.support.quadrature import legendre_panels

_ORDER = 6
_LOWEST, _HIGHEST = 1e-17, 1e10
"""Beyond these, a continuous spectrum is lumped into one node."""


class Spectrum(NamedTuple):
    eigenvalues: np.ndarray
    weights: np.ndarray | None = None


def _midpoints(d: int) -> np.ndarray:
    """Quantile levels, from the top of the spectrum down."""
    return 1 - (np.arange(d) + 0.5) / d


def two_level(high: float, low: float, fraction: float, d: int | None) -> Spectrum:
    if d is None:
        weights = np.array([fraction, 1.0 - fraction])
        return Spectrum(np.array([high, low])[weights > 0], weights[weights > 0])
    is_high = np.arange(d) < round(fraction * d)
    return Spectrum(high * is_high + low * ~is_high)


def pareto(exponent: float, d: int | None) -> Spectrum:
    if d is not None:
        eigenvalues = np.arange(1.0, d + 1) ** (-2 / exponent)
        return Spectrum(eigenvalues / eigenvalues.mean())
    # x = log(λ/λ_min) is exponential with this rate.
    rate = exponent / 2
    lowest, top = 1 - 1 / rate, min(np.log(_HIGHEST), 60 / max(rate - 2, 1e-9))
    step = min(1.0, 3 / rate)
    edges = np.concatenate([[0], step * 2.0 ** np.arange(-6, 0), np.arange(step, top + step, step)])
    x, weights = legendre_panels(edges, _ORDER)
    # The tail's node keeps its trace, and its second moment where that is finite.
    order = 2 if rate > 2 else 1
    tail = np.exp(edges[-1]) * (rate - order + 1) / (rate - order)
    trace = rate / (rate - 1) * np.exp((1 - rate) * edges[-1])
    weights = np.append(weights * rate * np.exp(-rate * x), trace / tail)
    return Spectrum(lowest * np.append(np.exp(x), tail), weights)


def marchenko_pastur(ratio: float, d: int | None) -> Spectrum:
    # In this angle the density is smooth at both edges, even the hard one at ratio 1.
    lowest, null = (1 - np.sqrt(ratio)) ** 2, max(0.0, 1 - 1 / ratio)

    def at(angle: np.ndarray) -> np.ndarray:
        return lowest + 4 * np.sqrt(ratio) * np.sin(angle / 2) ** 2

    def rule(panels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        finest = max(1e-7, min(0.03, 0.03 * np.sqrt(lowest)))
        edges = np.union1d(np.geomspace(finest, 0.3, panels), np.linspace(0, np.pi, panels // 3))
        angles, weights = legendre_panels(edges, _ORDER)
        return edges, angles, weights * 2 / np.pi * np.sin(angles) ** 2 / at(angles)

    if d is None:
        _, angles, weights = rule(32)
        if null > 0:
            return Spectrum(np.append(at(angles), 0), np.append(weights, null))
        return Spectrum(at(angles), weights)
    edges, _, weights = rule(30_000)
    levels = null + np.append(0, np.cumsum(weights.reshape(-1, _ORDER).sum(axis=1)))
    return Spectrum(at(np.interp(_midpoints(d), levels, edges)) * (_midpoints(d) > null))


def power_law(beta: float, delta: float, d: int | None) -> tuple[Spectrum, np.ndarray]:
    """The spectrum, and the teacher's part at each eigenvalue."""
    if d is not None:
        eigenvalues = _midpoints(d) ** (1 / (1 - beta))
        return Spectrum(eigenvalues), np.sqrt(eigenvalues**-delta / d)
    x, widths = legendre_panels(np.linspace(np.log(_LOWEST), 0, 40), _ORDER)
    weights = widths * (1 - beta) * np.exp((1 - beta) * x)
    # The tail's node keeps the first two finite moments of the teacher's part.
    power = 1 - beta - delta + (beta + delta >= 1)
    tail = _LOWEST * power / (power + 1)
    tail_part = (1 - beta) * _LOWEST**power / power / tail ** (beta + delta >= 1)
    spectrum = Spectrum(np.append(np.exp(x), tail), np.append(weights, _LOWEST ** (1 - beta)))
    return spectrum, np.sqrt(np.append(weights * np.exp(-delta * x), tail_part))
