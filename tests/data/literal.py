"""Multi-pass SGD and its exact moments in NumPy, sharing no code with the package."""

import numpy as np


def risk(rows, targets, x):
    """x has shape (..., d, columns)."""
    return np.sum((rows @ x - targets.reshape(len(rows), -1)) ** 2, axis=(-1, -2)) / (2 * len(rows))


def adagrad_runs(problem, b, eta, batch, steps, runs):
    rows, d, rng = problem.train.features, problem.d, np.random.default_rng(1)
    targets = problem.train.targets.reshape(len(rows), -1)
    x, total, iterates, gammas = np.tile(problem.start, (runs, 1, 1)), np.full(runs, b**2), [], []
    for step in range(steps[-1] + 1):
        chosen = rng.integers(len(rows), size=(runs, batch))
        gradient = np.swapaxes(rows[chosen], 1, 2) @ (rows[chosen] @ x - targets[chosen])
        total = total + np.sum(gradient**2, axis=(1, 2)) / d**2
        if step in steps:
            iterates.append(x)
            gammas.append(eta / np.sqrt(total))
        x = x - (eta / np.sqrt(total) / d)[:, None, None] * gradient
    return np.stack(iterates, axis=1), np.stack(gammas, axis=1)


def second_moment_map(rows, gamma, batch):
    """The matrix that one step applies to the flattened E xxᵀ, when every target is zero."""
    (n, d), rate = rows.shape, gamma / rows.shape[1]
    k, eye = rows.T @ rows / n, np.eye(d)
    outer = np.einsum("ji,jk->jik", rows, rows).reshape(n, -1)
    noise = outer.T @ outer / n + (batch - 1) * np.kron(k, k)
    return np.eye(d * d) - rate * batch * (np.kron(k, eye) + np.kron(eye, k) - rate * noise)


def exact_risks(rows, targets, held_out, gamma, batch, steps):
    """The mean train and held-out risks from zero. The target is a feature whose weight is −1."""
    full, test = np.column_stack([rows, targets]), np.column_stack(held_out)
    moved = np.column_stack([rows, 0 * targets]) * gamma / rows.shape[1]
    pull, moment = moved.T @ full / len(rows), np.diag(np.eye(full.shape[1])[-1])
    risks = []
    for _ in range(steps[-1] + 1):
        squares = np.sum(full @ moment * full, axis=1)
        risks.append([squares.mean() / 2, np.sum(test @ moment * test) / (2 * len(test))])
        noise = (moved.T * squares) @ moved / len(rows) + (batch - 1) * pull @ moment @ pull.T
        moment = moment + batch * (noise - pull @ moment - moment @ pull.T)
    return np.array(risks)[steps].T
