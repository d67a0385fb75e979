"""Least squares by literal SGD in NumPy, with the step chosen from each batch."""

import numpy as np

import hdline as hd


def literal_runs(problem, learning_rates, steps, runs, batch_size=1):
    """Each run's excess risk at the `steps`, with the runs along the first axis.

    `learning_rates(norms, losses, moved)` is given each run's ‖mean gradient‖, its batch's mean
    loss and ‖X − X₀‖. It may keep a state of its own.
    """
    rng, is_table = np.random.default_rng(0), isinstance(problem, hd.DataProblem)
    if is_table:
        rows, labels = problem.train.features, problem.train.targets
        best, start = np.linalg.lstsq(rows, labels)[0], np.zeros(problem.d)
    else:
        lam, best, start = (
            np.asarray(x, float) for x in (problem.eigenvalues, problem.teacher, problem.start)
        )
    x, saved = np.tile(start, (runs, 1)), []
    for step in range(int(max(steps)) + 1):
        if step in steps:
            squares = ((x - best) @ rows.T) ** 2 / len(rows) if is_table else lam * (x - best) ** 2
            saved.append(squares.sum(axis=1) / 2)
        if is_table:
            chosen = rng.integers(len(rows), size=(runs, batch_size))
            examples, targets = rows[chosen], labels[chosen]
        else:
            examples = np.sqrt(lam) * rng.standard_normal((runs, batch_size, len(lam)), np.float32)
            noise = float(problem.noise_std) * rng.standard_normal((runs, batch_size))
            targets = examples @ best + noise
        residuals = np.einsum("rbi,ri->rb", examples, x) - targets
        gradients = np.einsum("rb,rbi->ri", residuals, examples) / batch_size
        norms, moved = (np.linalg.norm(v, axis=1) for v in (gradients, x - start))
        x = x - learning_rates(norms, np.mean(residuals**2, axis=1) / 2, moved)[:, None] * gradients
    return np.stack(saved, axis=1)


def rms_norm(b, eta, d, batch_size=1, forgets=0.0):
    """AdaGrad-Norm, or RMSprop-Norm that forgets this share at each step."""
    total = (b * d / batch_size) ** 2

    def learning_rates(norms, losses, moved):
        nonlocal total
        total = (1 - forgets) * total + norms**2
        return eta / np.sqrt(total)

    return learning_rates
