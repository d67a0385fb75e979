"""One instance of every rule and loss."""

import jax.numpy as jnp
import numpy as np

import hdline as hd
from tests.helpers import random_problem


def log_cosh(x, x_star, noise):
    residual = x - x_star - noise
    return jnp.logaddexp(residual, -residual) - jnp.log(2)


RULES = {
    "constant": hd.Constant(0.8),
    "schedule": hd.Schedule(lambda t: 1 / jnp.sqrt(1 + t)),
    "adagrad": hd.AdaGradNorm(0.7, 1.0),
    "rmsprop": hd.RMSpropNorm(0.7, 0.4, 0.3),
    "polyak": hd.Polyak(),
    "line_search": hd.LineSearch(),
    "dog": hd.DoG(0.3, 0.7),
    "d_adaptation": hd.DAdaptation(0.3, 0.7),
}
LOSSES = {
    "squares": (hd.LeastSquares(), 0.4),
    "logistic": (hd.Logistic(), 0.0),
    "sampled": (hd.Logistic("sampled"), 0.3),
    "phase": (hd.PhaseRetrieval(), 0.0),
    "huber": (hd.Huber(0.7), 0.4),
    "log_cosh": (hd.CustomLoss(log_cosh), 0.4),
}


def problem_for(loss, d=None, eigenvalues=None):
    """A random problem whose start is away from phase retrieval's saddle."""
    base = random_problem(d, eigenvalues=eigenvalues)
    start = np.asarray(base.start) + 0.6 * np.asarray(base.teacher)
    return hd.Problem(LOSSES[loss][0], base.eigenvalues, base.teacher, start, LOSSES[loss][1])
