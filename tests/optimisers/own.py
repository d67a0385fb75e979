"""Optimisers as users would write them."""

import jax.numpy as jnp

import hdline as hd
from tests.optimisers.literal import Literal


class TwoPoint(hd.AbstractOptimiser):
    """Heavy ball in Polyak's own form, which keeps the previous iterate."""

    momentum: float = hd.parameter(unit="momentum")

    def init(self, x):
        return {"previous": x}

    def update(self, x, buffers, gradient, learning_rate, step):
        last_move = x - buffers["previous"]
        return self.momentum * last_move - learning_rate * gradient, {"previous": last_move}


def two_point(rate, momentum):
    return Literal(lambda z, g, k: (z[0] + momentum * (z[0] - z[1]) - rate * g, z[0]), (1, 1))


class Lookahead(hd.AbstractOptimiser):
    """On every 700th step, go halfway back to where the last such step ended."""

    def init(self, x):
        return x

    def update(self, x, slow, gradient, learning_rate, step):
        change, is_due = -learning_rate * gradient, step % 700 == 699
        halfway = jnp.where(is_due, (x + change - slow) / 2, 0)
        return change - halfway, halfway


def lookahead(rate):
    def update(z, g, k):
        x = z[0] - rate * g
        return ((x + z[1]) / 2,) * 2 if k % 700 == 699 else (x, z[1])

    return Literal(update, (1, 1))


class Tethered(hd.AbstractOptimiser):
    """Weight decay towards the start."""

    def init(self, x):
        return x

    def update(self, x, start, gradient, learning_rate, step):
        return -learning_rate * (gradient + 0.1 * (x - start)), 0 * start


def tethered(rate):
    return Literal(lambda z, g, k: (z[0] - rate * (g + 0.1 * (z[0] - z[1])), z[1]), (1, 1))


def of_gradient(function):
    """The optimiser that steps against `function(gradient, step)`."""

    class Own(hd.AbstractOptimiser):
        def update(self, x, buffers, gradient, learning_rate, step):
            return -learning_rate * function(gradient, step), ()

    return Own


NOT_LINEAR = {
    "sign": lambda g, k: jnp.sign(g),
    "clipped far out": lambda g, k: jnp.clip(g, -1e9, 1e9),
    "normalised": lambda g, k: g / jnp.linalg.norm(g),
    "cubed now and then": lambda g, k: jnp.where(k % 97 == 50, g**3, g),
    "centred": lambda g, k: g - jnp.mean(g),
    "with an offset": lambda g, k: g + 0.01,
}
