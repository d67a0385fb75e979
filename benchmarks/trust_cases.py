"""Random problems and rules that reach well past where the model holds."""

import itertools

import jax
import numpy as np

import hdline as hd

SINGLES, GROUPS = 16, 4
LOSSES = {
    "squares": hd.LeastSquares(),
    "logistic": hd.Logistic(),
    "sampled": hd.Logistic("sampled"),
    "huber": hd.Huber(0.5),
    "phase": hd.PhaseRetrieval(),
}
RULES = ("constant", "adagrad", "rmsprop", "polyak", "line_search", "dog", "d_adaptation")


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def spectrum(rng):
    """Eigenvalues that always give `simulate` the same shapes, so that it compiles once.

    A small d is padded with negligible eigenvalues, which only rescales t, γ and b.
    """
    d = round(log_uniform(rng, 2, 1500))
    if d < SINGLES + 12 * GROUPS:
        sizes = [1] * SINGLES + [12] * GROUPS
    else:
        spare = np.diff(np.geomspace(1, d - SINGLES - 12 * GROUPS + 1, GROUPS + 1)).astype(int)
        sizes = [1] * SINGLES + list(12 + spare)
    ranks = np.cumsum(sizes)
    levels = ranks ** -rng.choice([0.01, 0.01, 0.3, 0.6, 1.0, 1.5])
    if rng.random() < 0.25:
        levels[0] *= log_uniform(rng, 3, 1000)
    lam = np.repeat(np.where(ranks <= d, levels, 1e-30 * levels), sizes)
    return lam / lam.mean(), lam > 1e-25


def draw(rng, loss, rule, batch):
    lam, live = spectrum(rng)
    d = len(lam)
    teacher, start = (v / np.sqrt(lam @ v**2) for v in rng.standard_normal((2, d)) * live)
    if loss == "phase":
        start, noise = start + log_uniform(rng, 0.03, 2) * teacher, 0.0
    else:
        teacher = teacher * log_uniform(rng, 0.5, 1 if loss == "squares" else 8)
        start, noise = start * rng.integers(2), rng.choice([0, log_uniform(rng, 0.03, 1)])
    problem = hd.Problem(LOSSES[loss], lam, teacher, start, noise)

    safe = float(hd.theory.stability_threshold(hd.Problem(hd.LeastSquares(), lam, teacher), batch))
    safe *= 4 if loss in ("logistic", "sampled") else 1
    distance = np.linalg.norm(start - teacher)
    eta, first = distance * log_uniform(rng, 0.1, 5), distance * log_uniform(rng, 1e-4, 0.5)
    b = eta / (safe * log_uniform(rng, 0.1, 100))
    rules = {
        "constant": lambda: hd.Constant(safe * rng.uniform(0.1, 0.9)),
        "adagrad": lambda: hd.AdaGradNorm(b, eta),
        "rmsprop": lambda: hd.RMSpropNorm(b, eta, min(log_uniform(rng, 0.03, 2) * safe, d / batch)),
        "polyak": hd.Polyak,
        "line_search": hd.LineSearch,
        "dog": lambda: hd.DoG(first, log_uniform(rng, 0.003, 3)),
        "d_adaptation": lambda: hd.DAdaptation(first, log_uniform(rng, 0.003, 3)),
    }
    patience = 5 if rule in ("dog", "d_adaptation") else 1  # These start slowly.
    last = np.clip(patience * log_uniform(rng, 3, 40) / safe * d / batch, 20, 10_000 * patience)
    return problem, rules[rule](), np.append(0, np.geomspace(1, last, 23).round()) * batch / d


def cases(seed, each):
    """`each` cases for every loss, rule and batch size, and four times that for least squares."""
    rng = np.random.default_rng(seed)
    for loss, rule in itertools.product(LOSSES, RULES):
        if (loss, rule) == ("squares", "constant"):
            continue  # The model is exact there.
        for batch in (1, 8, 128) if loss == "squares" else (1, 32):
            for _ in range(each * (4 if loss == "squares" else 1)):
                yield (loss, rule), *draw(rng, loss, rule, batch), batch
        jax.clear_caches()


def gaps(prediction, runs):
    """The prediction's relative error in excess risk at each time, less two standard errors."""
    samples = np.asarray(runs.excess_risk)[np.asarray(runs.status != hd.Status.invalid)]
    predicted = np.asarray(prediction.excess_risk)
    with np.errstate(all="ignore"):
        mean, error = samples.mean(0), samples.std(0) / np.sqrt(len(samples))
        gap = np.maximum(np.abs(predicted - mean) - 2 * error, 0) / mean
    return np.where(predicted < 1e-20 * predicted[0], 0, np.nan_to_num(gap, nan=np.inf))
