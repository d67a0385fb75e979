"""How far a closure could go on heavy-tailed rows: python -m benchmarks.saturation.

This model of AdaGrad-Norm treats every row exactly, saturates its step as the rule does, and
carries the full covariance. It still ignores the spread of the accumulator between runs.
"""

import jax
import numpy as np

import hdline as hd
from benchmarks.datasets import SMALL, problem_from
from benchmarks.timing import heading

jax.config.update("jax_enable_x64", True)


def saturated_risks(rows, targets, b, eta, steps):
    (n, d), (nodes, weights) = rows.shape, np.polynomial.hermite_e.hermegauss(21)
    weights, norms = weights / weights.sum(), np.sum(rows**2, axis=1)[:, None] / d**2
    mean, covariance, accumulator, risks = np.zeros(d), np.zeros((d, d)), b**2, []
    for _ in range(steps[-1] + 1):
        centres, variances = rows @ mean - targets, np.abs(np.sum(rows @ covariance * rows, axis=1))
        risks.append(np.mean(centres**2 + variances) / 2)
        residuals = centres[:, None] + np.sqrt(variances)[:, None] * nodes
        ahead = accumulator + norms * residuals**2
        rates = eta / d / np.sqrt(ahead)
        pull = (rates * residuals) @ weights @ rows / n
        damping = covariance @ (rows.T * ((rates * accumulator / ahead) @ weights)) @ rows / n
        noise = (rows.T * ((rates * residuals) ** 2 @ weights)) @ rows / n
        mean, accumulator = mean - pull, np.mean(ahead @ weights)
        covariance += noise - np.outer(pull, pull) - damping - damping.T
    return np.array(risks)[steps]


if __name__ == "__main__":
    heading("z-scored data", "b", "hdline", "every row saturated")
    steps = np.unique(np.geomspace(1, 600, 20).round()).astype(int)
    for name in ("digits", "breast cancer"):
        problem = problem_from(*SMALL[name](return_X_y=True), "z-scored")
        rows, targets, times = problem.train.features, problem.train.targets, steps / problem.d
        gradient = np.mean(np.sum(rows**2, axis=1) * targets**2) ** 0.5 / problem.d
        for size in (1, 10, 100):
            b = size * gradient
            eta = b * float(hd.theory.stability_threshold(problem.limit()))
            rule = hd.AdaGradNorm(b, eta)
            real = hd.simulate(problem, rule, times, key=jax.random.key(0), runs=4096).risk.mean(0)
            models = (
                hd.predict(problem, rule, times).risk,
                saturated_risks(rows, targets, b, eta, steps),
            )
            gaps = (f"{np.max(np.abs(model / real - 1)):.0%}" for model in models)
            print(f"| {name} | {size} | {' | '.join(gaps)} |")
