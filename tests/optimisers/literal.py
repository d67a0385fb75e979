"""Optimisers as their papers write them, in NumPy, sharing no code with the package.

`update(z, g, k)` gives the new buffers from the old ones and the mean gradient at z[0].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Literal(NamedTuple):
    update: Callable
    starts_at_x: tuple
    reported: int = 0


def sgd(rate, momentum=0.0, nesterov=False, decay=0.0, weight=None):
    """`rate` is a number or a function of the step, and `weight` the newest iterate's share."""

    def update(z, g, k):
        g = g + decay * z[0]
        y = momentum * z[1] + g
        x = z[0] - (rate(k) if callable(rate) else rate) * (g + momentum * y if nesterov else y)
        share = weight(k) if weight else 1
        return x, y, (1 - share) * z[2] + share * x

    return Literal(update, (1, 0, 1), 2)


def dana(rate, momentum_rate, delta=8.0, exponent=0.0):
    def update(z, g, k):
        y = k / (delta + k) * z[1] + g
        return z[0] - rate * g - momentum_rate / (1 + k) ** exponent * y, y

    return Literal(update, (1, 0))


def schedule_free(rate, momentum=0.9):
    def update(z, g, k):
        base = z[1] - rate * g
        mean = (k * z[2] + base) / (k + 1)
        return (1 - momentum) * base + momentum * mean, base, mean

    return Literal(update, (1, 1, 1), 2)


def matrices(literal, k=0):
    """A and b in z ← A·z + b·g."""
    probes = np.eye(len(literal.starts_at_x) + 1)
    response = np.array(literal.update(probes[:-1], probes[-1], k))
    return response[:, :-1], response[:, -1]


def exact_excess(literal, problem, batch, steps):
    """The mean excess risk on Gaussian least squares, from each mode's mean and covariance."""
    lam, teacher, start = (
        np.asarray(x, float) for x in (problem.eigenvalues, problem.teacher, problem.start)
    )
    anchor = np.array(literal.starts_at_x, float)
    mean = np.outer(start - teacher, anchor)
    covariance, risks, r = np.zeros((*mean.shape, len(anchor))), [], literal.reported
    for k in range(int(steps[-1]) + 1):
        risks.append(lam @ (mean[:, r] ** 2 + covariance[:, r, r]) / 2)
        a, b = matrices(literal, k)
        square = mean[:, 0] ** 2 + covariance[:, 0, 0]
        variance = lam * (lam @ square + float(problem.noise_std) ** 2 + lam * square) / batch
        step = a + lam[:, None, None] * np.outer(b, np.eye(len(b))[0])
        drag = np.where(np.abs(a @ anchor - anchor) > 1e-14, a @ anchor - anchor, 0)
        mean = np.einsum("mij,mj->mi", step, mean) + np.outer(teacher, drag)
        covariance = step @ covariance @ step.swapaxes(1, 2) + variance[:, None, None] * np.outer(
            b, b
        )
    return np.array(risks)[np.asarray(steps, int)]


def growth(literal, covariance, fourth, batch):
    """The factor by which a step grows the second moments in the end.

    `fourth` is the d² × d² matrix of a sample's fourth moments.
    """
    (a, b), d = matrices(literal), len(covariance)
    read, kick = np.kron(np.eye(len(b))[:1], np.eye(d)), np.kron(b[:, None], np.eye(d))
    step = np.kron(a, np.eye(d)) + kick @ covariance @ read
    noise = np.kron(kick, kick) @ (fourth - np.kron(covariance, covariance)) @ np.kron(read, read)
    return np.abs(np.linalg.eigvals(np.kron(step, step) + noise / batch)).max()


def gaussian_runs(literal, problem, batch, steps, runs):
    """The reported weights of real runs on least squares, of shape (runs, steps, d)."""
    lam, teacher, start = (
        np.asarray(x, float) for x in (problem.eigenvalues, problem.teacher, problem.start)
    )
    z = [np.tile(start * share, (runs, 1)) for share in literal.starts_at_x]
    rng, saved = np.random.default_rng(5), []
    for k in range(steps[-1] + 1):
        saved += [z[literal.reported]] * (k in steps)
        a = rng.standard_normal((runs, batch, len(lam))) * np.sqrt(lam)
        noise = float(problem.noise_std) * rng.standard_normal((runs, batch))
        residuals = np.einsum("rbd,rd->rb", a, z[0] - teacher) - noise
        z = literal.update(z, np.mean(residuals[..., None] * a, axis=1), k)
    return np.stack(saved, axis=1)
