"""A loss given only as a function, with its Gaussian means by quadrature.

Derivatives come from Stein's identity, which sees the kinks that automatic differentiation
misses. Panels end at those kinks, so the means are smooth functions of the covariance.
"""

import math
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hdline.losses.base import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.losses.structure import Loss, Structure, probe
from hdline.support.checks import Requirements
from hdline.support.numerics import Scalar, epsilon, is_double, ratio
from hdline.support.quadrature import legendre_panels

_ORDER = 6
_NOISE_NODES = 16


def _mirrored(values: np.ndarray | list[float]) -> np.ndarray:
    return np.concatenate([-np.asarray(values)[::-1], values])


_BULK = _mirrored([0.75, 2.2, 3.7, 5.5, 8.0])
"""Panel edges in standard deviations."""
_TOWARDS_ZERO = np.union1d(_mirrored([0.0, 0.001, 0.004, 0.016, 0.06, 0.22]), _BULK)
"""The same for the target, where a sign or a steep link makes zero special."""
_BENDS, _RESIDUAL_BENDS = _mirrored([1.1, 3.3, 9.9]), _mirrored(np.geomspace(1.1e-3, 1.1e3, 16))
"""Further edges in the loss's own units, for smooth bends that a large variance would hide."""


class _Means(NamedTuple):
    risk: Scalar
    fisher: Scalar
    drift: tuple[Scalar, Scalar]
    fisher_hessian: tuple[Scalar, Scalar, Scalar]


def _normal_panels(edges: Array) -> tuple[Array, Array]:
    nodes, weights = legendre_panels(edges, _ORDER)
    weights *= jnp.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum(axis=-1, keepdims=True)


@final
class CustomLoss(AbstractLoss):
    """Any loss f(x, x_star, noise), written in JAX for single numbers. It may have kinks."""

    f: Loss = eqx.field(static=True)
    structure: Structure = eqx.field(static=True, repr=False)

    def __init__(self, f: Loss) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function f(x, x_star, noise), but it is {f!r:.60}.")
        self.f, self.structure = f, probe(f)

    @property
    def residual_only(self) -> bool:
        return self.structure.shift_invariant

    @property
    def is_even(self) -> bool:
        return self.structure.even

    @property
    def resolution(self) -> float:
        return epsilon() if is_double() else 1e-9

    def value(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        target = 0 * target if self.residual_only else target
        return jnp.vectorize(self.f)(target + error, target, noise)

    def slope(self, error: Array, target: Array, noise: Array, chance: Array) -> Array:
        target = 0 * target if self.residual_only else target
        return jnp.vectorize(jax.grad(self.f))(target + error, target, noise)

    def risk(self, law: Gaussian) -> Scalar:
        return self._means(law).risk

    def fisher(self, law: Gaussian) -> Scalar:
        return self._means(law).fisher

    def drift(self, law: Gaussian) -> tuple[Scalar, Scalar]:
        return self._means(law).drift

    def fisher_hessian(self, law: Gaussian) -> tuple[Scalar, Scalar, Scalar]:
        return self._means(law).fisher_hessian

    def excess_risk(self, law: Gaussian) -> Scalar:
        excess = super().excess_risk(law)
        if self.residual_only:
            return excess
        # With separable labels the risk falls all the way to c = ∞, and `optimum` stays at 1.
        here, far = jax.vmap(lambda c: self.risk(_on_ray(law, c)))(jnp.stack([law.optimum, 1e6]))
        return excess + jnp.where(far < here, here - far, 0)

    def optimum(self, start: Gaussian) -> Scalar:
        if self.residual_only:
            return jnp.ones(())
        start = jax.lax.stop_gradient(start)

        def halve(_: int, ends: Array) -> Array:
            middle = ends.mean()
            rising = self.drift(_on_ray(start, jnp.exp(middle)))[1] > 0
            return ends.at[rising.astype(int)].set(middle)

        reach = math.log(1e3)
        log_c = jax.lax.fori_loop(0, 44, halve, jnp.array([-reach, reach])).mean()
        c = jnp.where((abs(log_c) < 10 * epsilon() ** 0.5) | (log_c > reach - 1), 1, jnp.exp(log_c))
        c = jnp.where(start.ss > 0, c, 1)
        return jnp.where(self.structure.even & (start.ss + start.es < 0), -c, c)

    def requirements(self, start: Gaussian) -> Requirements:
        """A kink that the probe could not place shows as a dependence on the grid."""
        variance = start.ee + start.ss + start.noise_std**2

        def checked(share: Scalar, stretch: Scalar) -> Array:
            law = start._replace(ee=share * variance, es=jnp.zeros(()))
            means = self._means(law, stretch)
            return jnp.stack([means.fisher, means.drift[0] * jnp.sqrt(law.ee)])

        first, second = jax.vmap(jax.vmap(checked, (0, None)), (None, 0))(
            jnp.array([1.0, 0.01]), jnp.array([1.0, 1.07])
        )
        scale = jnp.stack([first[:, 0], abs(first[:, 1]) + 0.01 * jnp.sqrt(first[:, 0])], axis=1)
        message = (
            "CustomLoss cannot get three digits of this f's Gaussian means. It overflows, or its "
            "kinks are not planes in (x, x_star + noise). Smooth it, or subclass AbstractLoss."
        )
        return {message: jnp.all(abs(first - second) <= 1e-3 * scale + 1e-20)}

    @eqx.filter_jit
    def _means(self, law: Gaussian, stretch: Scalar | float = 1.0) -> _Means:
        # An even loss is the same near −X* as near X*, where small gaps keep their digits.
        sign = jnp.where(self.structure.even & (law.optimum < 0), -1.0, 1.0)
        law = law._replace(es=sign * law.es, optimum=sign * law.optimum)
        blurred = self.structure.noise == "on the label"
        dd, dy, yy = (law if blurred else law._replace(noise_std=jnp.zeros(()))).against_label()

        # The label is y = size·u, and the gap x − y is lean·u + spread·v, for standard u and v.
        tiny = 1e-60 if is_double() else 1e-30
        if self.residual_only:
            u, u_weights, size, lean = jnp.zeros(1), jnp.ones(1), jnp.ones(()), jnp.zeros(())
            spread = jnp.sqrt(dd + tiny)
        else:
            u, u_weights = _normal_panels(stretch * jnp.asarray(_TOWARDS_ZERO, float))
            size = jnp.sqrt(yy + epsilon() * jnp.abs(dd) + tiny)
            lean = ratio(dy, size)
            # Stein's identity divides by the spread, which vanishes where X is parallel to X*.
            least = epsilon() ** 0.5 * jnp.abs(dd) + 1e-2 * self.resolution * yy + tiny
            spread = jnp.sqrt(jnp.maximum(dd - lean**2, least))
        noise, noise_weights = self._noise_rule(law.noise_std, stretch)
        y, centre = (size * u)[:, None], (lean * u)[:, None]

        def given_noise(noise: Scalar) -> Array:
            """For each u, the means over v of f, and of f′ and f′² times Hermite polynomials."""
            planes = jnp.asarray(np.reshape(self.structure.kinks, (-1, 3)), float)
            kinks = planes[:, 0] + planes[:, 1] * y + planes[:, 2] * noise
            bends = stretch * jnp.asarray(_RESIDUAL_BENDS if self.residual_only else _BENDS, float)
            bulk = jnp.broadcast_to(stretch * jnp.asarray(_BULK, float), (len(u), len(_BULK)))
            gaps, reach = jnp.concatenate([kinks, bends - y], axis=1) - centre, bulk[0, -1]
            # Far marks are never divided, since their derivatives would overflow.
            is_near = jnp.abs(gaps) < reach * spread
            marks = jnp.where(is_near, ratio(gaps * is_near, spread), reach * jnp.sign(gaps))
            v, weights = _normal_panels(jnp.sort(jnp.concatenate([bulk, marks], axis=1)))
            value, slope = jnp.vectorize(jax.value_and_grad(self.f))(
                y + (centre + spread * v), y, noise
            )
            # Centred under the rule itself, so that a constant has exactly no derivative.
            first, second = (p - jnp.sum(weights * p, axis=1, keepdims=True) for p in (v, v**2))
            terms = value, slope, slope * first, slope**2, slope**2 * first, slope**2 * second
            return jnp.stack([jnp.sum(weights * term, axis=1) for term in terms])

        by_u = jnp.sum(noise_weights[:, None, None] * jax.vmap(given_noise)(noise), axis=0)
        value, slope, slope_v, square, square_v, square_vv = u_weights * by_u
        u_squared = u**2 - jnp.sum(u_weights * u**2)
        # Derivatives in the gap and the label first, and then in the error and the target.
        alpha, j_ee = ratio(slope_v.sum(), spread), ratio(square_vv.sum(), spread**2)
        if self.residual_only:
            # Exactly at the optimum, f′ can round to zero on every node.
            alpha = jnp.where(square.sum() == 0, jax.hessian(self.f)(*jnp.zeros(3)), alpha)
        in_y = ratio(jnp.sum(slope * u) - lean * alpha, size)
        j_dy = ratio(ratio(jnp.sum(square_v * u), spread) - lean * j_ee, size)
        j_yy = ratio(jnp.sum(square * u_squared) - lean**2 * j_ee - 2 * lean * size * j_dy, size**2)
        offset = law.optimum - 1
        return _Means(
            value.sum(),
            square.sum(),
            (alpha, sign * (offset * alpha + in_y)),
            (j_ee, sign * (offset * j_ee + j_dy), offset**2 * j_ee + 2 * offset * j_dy + j_yy),
        )

    def _noise_rule(self, noise_std: Scalar, stretch: Scalar | float) -> tuple[Array, Array]:
        if self.structure.noise != "general":
            return jnp.zeros(1), jnp.ones(1)
        if self.residual_only:
            nodes, weights = _normal_panels(stretch * jnp.asarray(_TOWARDS_ZERO, float))
            return noise_std * nodes, weights
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NOISE_NODES)
        weights = jnp.exp(nodes**2 * (1 - stretch**2) / 2) * weights
        return noise_std * stretch * nodes, weights / weights.sum()


def _on_ray(law: Gaussian, c: Scalar) -> Gaussian:
    """The law at X = cX*."""
    return law._replace(ee=jnp.zeros(()), es=jnp.zeros(()), optimum=c)
