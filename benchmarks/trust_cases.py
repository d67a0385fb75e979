"""Random problems and rules that reach well past where the model holds."""

from typing import NamedTuple

import jax
import numpy as np

import hdline as hd

SINGLES, GROUPS = 16, 4
SECOND_LOOK = 16
"""Where rare runs carry the mean, a few hundred understate both it and its error. So a gap of over
10% is measured again with this many times the runs, and that second gap counts."""
LOSSES = {
    "squares": hd.LeastSquares(),
    "logistic": hd.Logistic(),
    "sampled": hd.Logistic("sampled"),
    "huber": hd.Huber(0.5),
    "phase": hd.PhaseRetrieval(),
}
KINDS = [
    (family, loss, rule, batch)
    for family, loss, rules, batches in [
        ("levels", "squares", "adagrad rmsprop polyak line_search dog clip", (1, 32)),
        ("levels", "squares", "d_adaptation short_memory adagrad_momentum clip_momentum", (1,)),
        ("levels", "logistic", "constant adagrad clip", (1,)),
        ("levels", "sampled", "adagrad", (32,)),
        ("levels", "huber", "constant polyak short_memory", (1,)),
        ("levels", "huber", "dog momentum", (32,)),
        ("levels", "phase", "constant adagrad", (1,)),
        ("power law", "squares", "adagrad rmsprop short_memory clip adagrad_momentum", (1,)),
        ("table", "squares", "constant adagrad clip", (1, 8)),
        ("table", "squares", "momentum rmsprop", (1,)),
    ]
    for rule in rules.split()
    for batch in batches
]


class Case(NamedTuple):
    kind: tuple
    problem: object
    rule: object
    times: np.ndarray
    batch_size: int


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


def gaussian(rng, family, loss):
    if family == "levels":
        lam, live = spectrum(rng)
    else:
        lam, live = np.arange(1.0, 401) ** -rng.uniform(0.2, 2), True
    teacher, start = (v / np.sqrt(lam @ v**2) for v in rng.standard_normal((2, len(lam))) * live)
    if loss == "phase":
        start, noise = start + log_uniform(rng, 0.03, 2) * teacher, 0.0
    else:
        teacher = teacher * log_uniform(rng, 0.5, 1 if loss == "squares" else 8)
        start, noise = start * rng.integers(2), rng.choice([0, log_uniform(rng, 0.03, 1)])
    problem = hd.Problem(LOSSES[loss], lam, teacher, start, noise)
    return problem, np.linalg.norm(start - teacher), lam.sum()


def table(rng):
    """Rows that may be heavy, and targets that may be heavy or have one mistyped."""
    n, d = round(log_uniform(rng, 300, 3000)), 24
    rows = rng.standard_normal((n, d)) * np.arange(1, d + 1) ** -rng.uniform(0, 0.8)
    rows *= np.exp(rng.choice([0, 0.3, 0.7]) * rng.standard_normal((n, 1)))
    targets = rows @ rng.standard_normal(d)
    targets = targets / targets.std() + log_uniform(rng, 0.05, 1) * rng.standard_normal(n)
    trouble = rng.integers(4)
    targets = np.exp(targets / targets.std()) if trouble == 0 else targets
    targets[0] += log_uniform(rng, 10, 300) * (trouble == 1)
    problem = hd.DataProblem(rows, targets)
    return problem, np.linalg.norm(problem.solution), np.sum(rows**2) / n


def draw(rng, family, loss, rule, batch):
    problem, distance, trace = table(rng) if family == "table" else gaussian(rng, family, loss)
    squares, d = problem, problem.d
    if family != "table":
        squares = hd.Problem(hd.LeastSquares(), problem.eigenvalues, problem.teacher)
    safe = float(hd.theory.stability_threshold(squares, batch))
    safe *= 4 if loss in ("logistic", "sampled") else 1
    eta, first = distance * log_uniform(rng, 0.1, 5), distance * log_uniform(rng, 1e-4, 0.5)
    b, m = eta / (safe * log_uniform(rng, 0.1, 100)), 1 - log_uniform(rng, 0.03, 0.5)
    constant, length = safe * rng.uniform(0.1, 0.9), batch / d
    clip = np.sqrt(trace / batch) * log_uniform(rng, 0.03, 2)
    rules = {
        "constant": lambda: hd.Constant(constant),
        "momentum": lambda: hd.SGD(constant * length * (1 - m), m),
        "clip": lambda: hd.SGD(constant * length * log_uniform(rng, 0.5, 4), clip=clip),
        "clip_momentum": lambda: hd.SGD(constant * length * (1 - m), m, clip=clip),
        "adagrad": lambda: hd.AdaGradNorm(b, eta),
        "adagrad_momentum": lambda: hd.SGD(hd.AdaGradNorm(b, eta * (1 - m)), m),
        "rmsprop": lambda: hd.RMSpropNorm(
            b, eta, min(log_uniform(rng, 0.03, 2) * safe, 1 / length)
        ),
        "short_memory": lambda: hd.RMSpropNorm(b, eta, min(log_uniform(rng, 0.03, 2), 1) / length),
        "polyak": hd.Polyak,
        "line_search": hd.LineSearch,
        "dog": lambda: hd.DoG(first, log_uniform(rng, 0.003, 3)),
        "d_adaptation": lambda: hd.DAdaptation(first, log_uniform(rng, 0.003, 3)),
    }
    patience = 5 if rule in ("dog", "d_adaptation") else 1  # These start slowly.
    # Only the first family ever finishes learning. The others may run for any length.
    span = log_uniform(rng, 3, 40 if family == "levels" else 1000)
    last = patience * span / (safe * trace / d) / length
    last = np.clip(last, 20, 20_000 if batch == 1 else 5000)
    times = np.append(0, np.geomspace(1, last, 23).round()) * length
    return problem, rules[rule](), times


def cases(seed, each, kinds=KINDS):
    """`each` cases of every kind. A case depends only on the seed, its kind and its number."""
    for kind in kinds:
        for i in range(each):
            rng = np.random.default_rng([seed, KINDS.index(kind), i])
            yield Case(kind, *draw(rng, *kind), kind[-1])
        jax.clear_caches()


def real_runs(case, times_as_many=1):
    """The excess risks of independent runs, on every coordinate or row."""
    (family, *_), problem, rule, times, batch_size = case
    key, runs = jax.random.key(1), {"power law": 128, "map": 1024}.get(family, 512)
    runs *= times_as_many
    real = hd.simulate(problem, rule, times, key=key, runs=runs, batch_size=batch_size)
    return np.asarray(real.excess_risk)[np.asarray(real.status != hd.Status.invalid)]


def gaps(predicted, samples, own_error=0.0):
    """The relative error in excess risk at each time, less three standard errors.

    These are the runs', with any `own_error` of the prediction added in quadrature.
    """
    predicted = np.asarray(predicted)
    with np.errstate(all="ignore"):
        mean, error = samples.mean(0), np.hypot(samples.std(0) / np.sqrt(len(samples)), own_error)
        gap = np.maximum(np.abs(predicted - mean) - 3 * error, 0) / mean
    is_deep = np.maximum(predicted, mean) < 1e-20 * mean[0]
    return np.where(is_deep | (predicted == mean), 0, np.nan_to_num(gap, nan=np.inf))
