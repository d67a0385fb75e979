"""Logistic regression, with its Gaussian means in closed form.

A logistic variable is a normal one with a random scale τ, twice a Kolmogorov variable. So
σ(x) = E Φ(x/τ), and Gaussian means of Φ are elementary. Only the mean over τ needs quadrature,
and that is as easy for a teacher of norm 30 as for one of norm 1.
"""

import functools
import math
from typing import Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.losses.base import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.support.numerics import Scalar, epsilon, root
from hdline.support.quadrature import gauss_rule, legendre_panels

_SCALES = 6
_LEAST_VARIANCE = -0.1
"""Only a solver's trial stage goes below zero, but X = 0 must keep its derivative."""
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@functools.cache
def _scale_rule() -> tuple[np.ndarray, np.ndarray]:
    """Values of τ² and their probabilities: a Gauss rule in log τ."""
    log_scale = np.linspace(-1.0, 2.5, 200)
    k, variance = np.arange(1, 40)[:, None], np.exp(2 * log_scale)
    density = np.sum((-1.0) ** (k + 1) * k**2 * variance * np.exp(-(k**2) * variance / 2), axis=0)
    weights = np.abs(density) / np.abs(density).sum()
    nodes, (amplitudes,) = gauss_rule(log_scale, np.sqrt(weights)[None], _SCALES)
    return np.exp(2 * nodes), amplitudes**2


def _scales() -> tuple[Array, Array]:
    variances, weights = _scale_rule()
    return jnp.asarray(variances, float), jnp.asarray(weights, float)


def _mean_sigmoid_slope(variance: Scalar) -> Scalar:
    """E σ′(x) for x ~ N(0, variance)."""
    scales, weights = _scales()
    return jnp.sum(weights * jax.lax.rsqrt(variance + scales)) / _ROOT_TWO_PI


def _output_variance(law: Gaussian) -> Scalar:
    variance = law.optimum**2 * law.ss + 2 * law.optimum * law.es + law.ee
    return jnp.maximum(variance, _LEAST_VARIANCE)


def _far_gap(dd: Scalar, dy: Scalar, yy: Scalar) -> Scalar:
    """E (σ(y + δ) − σ(y))², by Sheppard's formula for the mean of Φ·Φ."""
    scales, weights = _scales()
    first, second = scales[:, None], scales[None, :]
    xx = jnp.maximum(yy + 2 * dy + dd, _LEAST_VARIANCE)

    def angle(uu: Scalar, vv: Scalar, uv: Scalar, determinant: Scalar | float) -> Array:
        return jnp.arctan2(root(determinant + uu * second + vv * first + first * second), uv)

    mixed = angle(xx, yy, yy + dy, dd * yy - dy**2)
    angles = 2 * mixed - angle(xx, xx, xx, 0.0) - angle(yy, yy, yy, 0.0)
    return jnp.sum(weights[:, None] * weights[None, :] * angles) / (2 * math.pi)


def _near_gap(dd: Scalar, dy: Scalar, yy: Scalar) -> Scalar:
    """The same for small δ, as ∫∫ E δ² σ′(y + uδ) σ′(y + vδ) du dv, where nothing cancels."""
    scales, weights = _scales()
    nodes, shares = legendre_panels(jnp.arange(2.0), 2)
    along, scales = jnp.repeat(nodes, _SCALES), jnp.tile(scales, 2)
    weights = jnp.repeat(shares, _SCALES) * jnp.tile(weights, 2)
    u, v, first, second = along[:, None], along[None, :], scales[:, None], scales[None, :]
    spread = dd * yy - dy**2
    determinant = (
        (u - v) ** 2 * spread
        + second * (yy + 2 * u * dy + u**2 * dd)
        + first * (yy + 2 * v * dy + v**2 * dd)
        + first * second
    )
    # δ's variance, given noisy readings of y + uδ and y + vδ, is this over the determinant.
    remaining = spread * (first + second) + dd * first * second
    terms = remaining / determinant * jax.lax.rsqrt(determinant)
    return jnp.sum(weights[:, None] * weights[None, :] * terms) / (2 * math.pi)


@final
class Logistic(AbstractLoss):
    """f = log(1 + eˣ) − x·y, where the label y is σ(x* + ε).

    With `labels="sampled"`, y is instead 0 or 1, with that probability of being 1.
    """

    labels: Literal["soft", "sampled"] = eqx.field(static=True, default="soft")

    def __check_init__(self) -> None:
        if self.labels not in ("soft", "sampled"):
            raise ValueError(f"labels must be 'soft' or 'sampled', but it is {self.labels!r}.")

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        output, label = target + error, jax.nn.sigmoid(target + noise)
        if self.labels == "sampled":
            label = jax.scipy.special.ndtr(chance) < label
        return jax.nn.softplus(output) - output * label

    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        output, logit = target + error, target + noise
        if self.labels == "sampled":
            label = jax.scipy.special.ndtr(chance) < jax.nn.sigmoid(logit)
            return jnp.where(label, -jax.nn.sigmoid(-output), jax.nn.sigmoid(output))
        # σ(output) − σ(logit), factored so that a tiny gap keeps its digits.
        gap = error - noise
        sign = jnp.where(gap < 0, -1.0, 1.0)
        tails = jax.nn.sigmoid(sign * output) * jax.nn.sigmoid(-sign * logit)
        return -sign * jnp.expm1(-sign * gap) * tails

    def optimum(self, start: Gaussian) -> Scalar:
        """Noise blurs the labels, so the best model is the teacher shrunk."""
        scales, weights = _scales()
        noise = start.noise_std**2
        teacher = jnp.sqrt(start.ss + noise + scales)

        def improve(_: int, c: Scalar) -> Scalar:
            # c·E σ′(c·s) = E σ′(s + ε), rearranged as a fast contraction.
            model = jnp.sqrt(c**2 * start.ss + scales)
            shares = weights / (model * teacher * (c * teacher + model))
            return jax.lax.rsqrt(1 + noise * jnp.sum(shares) / jnp.sum(shares * scales))

        return jax.lax.fori_loop(0, 16, improve, jnp.ones_like(noise))

    def risk(self, law: Gaussian) -> Scalar:
        scales, weights = _scales()
        lowest = jnp.sum(weights * scales * jax.lax.rsqrt(law.optimum**2 * law.ss + scales))
        return lowest / _ROOT_TWO_PI + self.excess_risk(law)

    def excess_risk(self, law: Gaussian) -> Scalar:
        scales, weights = _scales()
        best, overlap = law.optimum**2 * law.ss + scales, law.optimum * law.es
        product, aligned = jnp.sqrt((_output_variance(law) + scales) * best), best + overlap
        conjugate = (law.ee * best - overlap**2) / (product + jnp.abs(aligned))
        gap = jnp.where(aligned > 0, conjugate, product - aligned)
        return jnp.sum(weights * gap * jax.lax.rsqrt(best)) / _ROOT_TWO_PI

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        scales, weights = _scales()
        c, variance = law.optimum, _output_variance(law)
        now, best = jnp.sqrt(variance + scales), jnp.sqrt(c**2 * law.ss + scales)
        falls = jnp.sum(weights / (now * best * (now + best))) / _ROOT_TWO_PI
        return _mean_sigmoid_slope(variance), -c * (2 * c * law.es + law.ee) * falls

    def fisher(self, law: Gaussian) -> Scalar:
        dd, dy, yy = law.against_label()
        # δ matters only where σ is steep, so its variance is taken given that y is near zero.
        where_steep = dd - dy**2 / (yy + math.pi**2 / 3)
        # Here the far form's rounding meets the near form's truncation.
        near = where_steep < 20 * epsilon() ** (1 / 3)
        soft = jnp.where(
            near,
            _near_gap(jnp.where(near, dd, 0), jnp.where(near, dy, 0), yy),
            _far_gap(dd, dy, yy),
        )
        return soft + _mean_sigmoid_slope(yy) if self.labels == "sampled" else soft
