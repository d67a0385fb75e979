"""Slow references in NumPy and SciPy, which share no code and no shortcut with hdline.

Losses are written as plain functions of (x, x_star, noise), means are taken by brute-force
quadrature, the ODE follows every mode in the paper's coordinates, and SGD draws every sample.
"""

from dataclasses import dataclass

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import expit, roots_genlaguerre, roots_hermitenorm

import hdline as hd

VALUES = {
    "squares": lambda x, y, noise: (x - y - noise) ** 2 / 2,
    "logistic": lambda x, y, noise: np.logaddexp(0, x) - x * expit(y + noise),
    "log_cosh": lambda x, y, noise: np.log(np.cosh(x - y - noise)),
}
SLOPES = {
    "squares": lambda x, y, noise: x - y - noise,
    "logistic": lambda x, y, noise: expit(x) - expit(y + noise),
    "log_cosh": lambda x, y, noise: np.tanh(x - y - noise),
    "phase": lambda x, y, noise: np.sign(x) * (np.abs(x) - np.abs(y)),
    "huber": lambda x, y, noise: np.clip(x - y - noise, -0.7, 0.7),
}


def gaussian_means(loss, xx, xy, yy, noise_std):
    """E f, E f′², the mean gradient of f′ and the mean Hessian of f′², in (x, x_star)."""
    if loss == "squares":
        fisher = xx - 2 * xy + yy + noise_std**2
        return fisher / 2, fisher, np.array([1.0, -1.0]), np.array([[2.0, -2.0], [-2.0, 2.0]])
    if loss == "phase":
        rho = xy / np.sqrt(xx * yy)
        sine = np.sqrt(1 - rho**2)
        risk = (xx + yy) / 2 - 2 / np.pi * np.sqrt(xx * yy) * (sine + rho * np.arcsin(rho))
        kinks = [
            [sine * np.sqrt(yy / xx), np.arcsin(rho)],
            [np.arcsin(rho), sine * np.sqrt(xx / yy)],
        ]
        hessian = np.eye(2) - 2 / np.pi * np.array(kinks)
        return risk, 2 * risk, hessian[0], 2 * hessian
    # The trapezoid rule, with Stein's identity for the derivatives.
    if loss == "log_cosh":  # A function of the residual alone, which is one Gaussian.
        z, spread = np.linspace(-9, 9, 201), np.sqrt(xx - 2 * xy + yy + noise_std**2)
        weights, signs = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum(), np.array([1.0, -1.0])
        value, slope = (table[loss](spread * z, 0, 0) for table in (VALUES, SLOPES))
        drift, curvature = (
            weights @ (z * slope) / spread,
            weights @ ((z**2 - 1) * slope**2) / spread**2,
        )
        return (
            weights @ value,
            weights @ slope**2,
            drift * signs,
            curvature * np.outer(signs, signs),
        )
    grid = np.linspace(-8, 8, 55)
    z = np.stack(np.meshgrid(grid, grid, grid[::2] if noise_std else [0.0])).reshape(3, -1)
    weights = np.exp(-np.sum(z**2, axis=0) / 2)
    weights /= weights.sum()
    factor = np.linalg.cholesky([[xx, xy], [xy, yy]])
    (x, y), score = factor @ z[:2], np.linalg.solve(factor.T, z[:2])
    slope = SLOPES[loss](x, y, noise_std * z[2])
    fisher = weights @ slope**2
    hessian = (score * weights * slope**2) @ score.T - fisher * np.linalg.inv(factor @ factor.T)
    return (
        weights @ VALUES[loss](x, y, noise_std * z[2]),
        fisher,
        score @ (weights * slope),
        hessian,
    )


@dataclass
class Reference:
    problem: hd.Problem
    rule: hd.AbstractRule
    loss: str = "squares"
    batch_size: int = 1

    def __post_init__(self):
        arrays = self.problem.eigenvalues, self.problem.teacher, self.problem.start
        self.lam, self.teacher, self.start = (np.asarray(a, float) for a in arrays)
        self.d, self.noise_std = len(self.lam), float(self.problem.noise_std)
        self.name = type(self.rule).__name__
        self.b, self.decay = (float(getattr(self.rule, name, 0)) for name in ("b", "decay"))

    def population(self, xx, xy, limit=False):
        """The risk, the drift, each mode's gradient power, and the two greedy step sizes."""
        lam, yy = self.lam, self.teacher**2
        means = gaussian_means(self.loss, lam @ xx, lam @ xy, lam @ yy, self.noise_std)
        risk, fisher, drift, hessian = means
        modes = np.array([[xx, xy], [xy, yy]])
        mean_sq = lam**2 * np.einsum("a,abi,b->i", drift, modes, drift)
        power = lam * fisher / self.d
        if not limit:
            power += (lam**2 * np.einsum("ab,abi->i", hessian, modes)) / self.d
            power += (self.batch_size - 1) * mean_sq / self.d
        toward = lam @ (drift[0] * (xx - xy) + drift[1] * (xy - yy))
        greedy = {
            "Polyak": lambda: max(toward, 0) / power.sum(),
            "LineSearch": lambda: mean_sq.sum() / (drift[0] * lam @ power),
        }
        return risk, drift, power, greedy.get(self.name, lambda: None)()

    def watched(self, moved_sq, path_sq):
        moved = np.sqrt(np.maximum(moved_sq, 1e-300))
        if self.name == "DAdaptation":
            return np.where(moved_sq > 1e-13, (moved_sq - path_sq) / (2 * moved), 0)
        return moved

    def step_size(self, t, accumulator, peak, greedy):
        if callable(self.rule):
            return float(self.rule(t))
        if self.name in ("Polyak", "LineSearch"):
            return greedy
        if self.name in ("DoG", "DAdaptation"):
            first = self.rule.r0 if self.name == "DoG" else self.rule.d0
            return np.maximum(float(first), peak) / np.sqrt(accumulator)
        return float(self.rule.eta) / np.sqrt(accumulator)

    def over_batches(self, t, accumulator, power, steady):
        """RMSprop-Norm's means of γ, γS and γ²S, over the batch's size S and the earlier ones."""
        batch, dt = self.batch_size, self.batch_size / self.d
        sizes, chances = roots_genlaguerre(20, batch / 2 - 1)
        sizes, chances, share = sizes * 2 / batch, chances / chances.sum(), self.decay * dt
        held = -np.expm1(-2 * self.decay * t) / (share * (2 - share))
        # With a long memory, the accumulator's Gamma law is as good as log-normal.
        spread = np.sqrt(np.log1p(held * 2 / batch * (dt * (power - steady) / accumulator) ** 2))
        scores, weights = roots_hermitenorm(8)
        past = accumulator * np.exp(spread * scores - spread**2 / 2)[:, None]
        now = (1 - share) * past + dt * (steady + (power - steady) * sizes)
        gamma, chances = float(self.rule.eta) / np.sqrt(now), np.outer(weights, chances)
        return [np.average(x, weights=chances) for x in (gamma, gamma * sizes, gamma**2 * sizes)]

    def ode(self, times):
        """Risk, step size and squared distance, as an array of shape (3, times)."""
        lam, d, limit = self.lam, self.d, self.problem.is_limit
        dt = 0 if limit else self.batch_size / d

        def look(t, state, peak, ahead):
            xx, mean, (accumulator, path_sq) = state[:d], state[d:-2], state[-2:]
            xy = mean * self.teacher
            risk, (hx, hy), power, greedy = self.population(xx, xy, limit)
            moved_sq = np.sum(xx - 2 * mean * self.start + self.start**2)
            peak = max(peak, self.watched(moved_sq, path_sq))
            growth = power.sum() - self.decay * accumulator
            gamma = self.step_size(t, accumulator + ahead * growth, peak, greedy)
            pull, kicks = gamma, gamma**2 * power
            if self.name == "RMSpropNorm" and not limit:
                shared = lam**2 * (hx**2 * xx + 2 * hx * hy * xy + hy**2 * self.teacher**2) * dt
                steady = shared.sum() * (1 - 1 / self.batch_size)
                gamma, pull, square = self.over_batches(t, accumulator, power.sum(), steady)
                kicks = square * (power - shared) + pull**2 * shared
            rates = (
                kicks - 2 * pull * lam * (hx * xx + hy * xy),
                -pull * lam * (hx * mean + hy * self.teacher),
                [growth, gamma**2 * power.sum()],
            )
            distance_sq = np.sum(xx - 2 * xy + self.teacher**2)
            return np.concatenate(rates), peak, (risk, gamma, distance_sq)

        state = np.concatenate([self.start**2, self.start, [self.b**2, 0]])
        rows, peak, now, step = [], 0.0, 0.0, 0
        for t in times:
            wanted = np.inf if limit else int(t / dt + 1e-9)
            while not limit and step < min(wanted, 1024):
                rate, peak, _ = look(now, state, peak, dt)
                state, step = state + dt * rate, step + 1
                now = step * self.batch_size / d
            if wanted < 1024:
                rows.append(look(now, state, peak, dt)[2])
                continue
            legs = 40 if self.name in ("DoG", "DAdaptation") else 1
            for stop in np.linspace(now, t, legs + 1)[1:]:
                leg = solve_ivp(
                    lambda t, y, peak=peak: look(t, y, peak, dt / 2)[0],
                    (now, stop), state, "DOP853", rtol=1e-9, atol=1e-14,
                )  # fmt: skip
                state, now = leg.y[:, -1], stop
                _, peak, row = look(now, state, peak, dt / 2)
            rows.append(row)
        return np.array(rows).T

    def sgd(self, steps, runs, seed=0):
        """The iterate and step size at each of `steps`, with the runs along the first axis."""
        rng, d, batch = np.random.default_rng(seed), self.d, self.batch_size
        x, accumulator = np.tile(self.start, (runs, 1)), np.full(runs, self.b**2)
        self.batches = []
        peak, path_sq, saved, greedy = np.zeros(runs), np.zeros(runs), [], None
        for step in range(max(steps) + 1):
            samples = np.sqrt(self.lam) * rng.standard_normal((runs, batch, d))
            noise = self.noise_std * rng.standard_normal((runs, batch))
            outputs, targets = np.einsum("rbi,ri->rb", samples, x), samples @ self.teacher
            if self.loss == "sampled":
                slopes = expit(outputs) - (rng.random(noise.shape) < expit(targets + noise))
            else:
                slopes = SLOPES[self.loss](outputs, targets, noise)
            gradient = np.einsum("rb,rbi->ri", slopes, samples)
            self.batches.append((samples, targets + noise))
            norm_sq = np.sum(gradient**2, axis=1) / d**2
            accumulator = accumulator * (1 - self.decay * batch / d) + norm_sq
            peak = np.maximum(peak, self.watched(np.sum((x - self.start) ** 2, axis=1), path_sq))
            if self.name in ("Polyak", "LineSearch"):
                greedy = np.array([self.population(v**2, v * self.teacher)[3] for v in x])
            gamma = self.step_size(step * batch / d, accumulator, peak, greedy) * np.ones(runs)
            if step in steps:
                saved.append((x, gamma))
            x, path_sq = x - gamma[:, None] / d * gradient, path_sq + gamma**2 * norm_sq
        return tuple(np.stack(values, axis=1) for values in zip(*saved, strict=True))
