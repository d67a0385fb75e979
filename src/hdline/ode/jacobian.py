"""The Jacobian of a system's rates, and linear solves with it in time proportional to the modes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hdline.ode.layout import Adder, Moments, Rates, State, Summary
from hdline.ode.system import System
from hdline.support.numerics import Scalar, combine, dot, inverse

Block = Float[Array, "inputs outputs modes"]


class Jacobian(NamedTuple):
    """Small dense blocks within each mode, plus a term of low rank through the summary.

    `within[a][b]` is the derivative of moment a's rate in moment b, for each b up to a.
    `through_summary` holds the rates' derivative in each entry of the summary.
    """

    within: dict[str, dict[str, Block]]
    through_summary: Rates
    adder: Adder

    def resolvent(self, h: Scalar) -> Callable[[State], State]:
        """The map v ↦ (I − hJ)⁻¹v, by Woodbury's identity.

        Rows are never exchanged. These matrices are the identity for a short step, and a bad
        pivot in a long one only gets that step rejected.
        """
        inverses = {
            name: inverse(jnp.eye(len(blocks[name]))[..., None] - h * blocks[name])[0]
            for name, blocks in self.within.items()
        }

        def within_modes(v: Moments) -> Moments:
            solved: Moments = {}
            for name, blocks in self.within.items():
                known = sum(h * combine(x, blocks[earlier]) for earlier, x in solved.items())
                solved[name] = combine(v[name] + known, inverses[name])
            return solved

        through = self.through_summary
        left = jax.vmap(within_modes)({name: h * rates for name, rates in through.moments.items()})
        # One matrix–vector product for each sum: so small a matrix product is slow.
        sums = sum(
            jnp.stack([dot(jax.vmap(lambda x: self.adder.at(x, *key))(left), w) for w in weights])  # noqa: B023
            for key, weights in self.adder.weights.items()
        )
        response = jnp.concatenate([jnp.asarray(sums), h * through.rest.T])
        coupling = inverse(jnp.eye(len(response)) - response)[0].T

        def solve(v: State) -> State:
            x = self.adder.with_true_sums(v._replace(moments=within_modes(v.moments)))
            summary = combine(x.summary, coupling)
            moments = {name: x.moments[name] + combine(summary, left[name]) for name in left}
            return v._replace(moments=moments, summary=summary)

        return solve


class Linearised(NamedTuple):
    rates: State
    jacobian: Jacobian
    in_time: State
    """The rates' partial derivative in t."""


def linearise(t: Scalar, y: State, system: System) -> Linearised:
    layout = system.layout

    def rates(t: Scalar, moments: Moments, summary: Summary) -> Rates:
        return system.rates(t, y._replace(moments=moments, summary=summary))

    def slopes(function: Callable[[Array], Rates], at: Array) -> Rates:
        """Along each entry of the first axis. Modes do not meet here, so all move at once."""
        units = jnp.eye(len(at)).reshape(len(at), len(at), *[1] * (at.ndim - 1))
        changes = jnp.broadcast_to(units, (len(at), *at.shape))
        return jax.vmap(lambda change: jax.jvp(function, (at,), (change,))[1])(changes)

    def along(name: str) -> Moments:
        return slopes(lambda x: rates(t, y.moments | {name: x}, y.summary), y.moments[name]).moments

    responses = {name: along(name) for name in layout.moments}
    within = {a: {b: responses[b][a] for b in layout.moments} for a in layout.moments}
    through_summary = slopes(lambda summary: rates(t, y.moments, summary), y.summary)
    now, in_time = jax.jvp(lambda t: rates(t, y.moments, y.summary), (t,), (jnp.ones_like(t),))
    jacobian = Jacobian(within, through_summary, layout.adder)
    return Linearised(layout.state_of(now), jacobian, layout.state_of(in_time))
