"""What the ODE's state holds, and where.

Each mode has a few moments of its error and buffers. Modes interact only through the summary: some
sums of those moments, and what the rule keeps. Only what something reads is held.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from hdline.dynamics.equations import square_shares
from hdline.dynamics.linear import anchor_of, reported_shares
from hdline.ode.averaging import Sway, mean_step
from hdline.optimisers import AbstractOptimiser
from hdline.problems.data.source import TableSource
from hdline.problems.observables import Kind, Observables
from hdline.problems.sources import AbstractSource, PerMode
from hdline.rules.base import any_batch, reads_of
from hdline.support.checks import as_floats
from hdline.support.numerics import Scalar, combine, dot

MEANS = ("mean", "shift")
"""The means of w and of w − w₀, where w is as in `dynamics/equations.py`."""
SECOND_MOMENTS = ("variance", "square", "moved")
"""The second moments of w around its mean, around zero and around w₀."""

Moments = dict[str, Float[Array, "entries modes"]]
"""By name. A moment's rate reads only itself and those that are named before it above."""
Summary = Float[Array, " rank"]
"""The fields of `Shared` that training changes, as one vector. A `Layout` reads and writes it."""
Probe = Callable[[Observables], dict[str, Scalar]]
"""Further observables to report, beside the statistics."""

_FIXED = ("count", "ss")


class State(NamedTuple):
    """The sums are carried beside the moments, so that a stage or a save need not add them up."""

    moments: Moments
    summary: Summary
    highest_step_size: Scalar | None = None


class Rates(NamedTuple):
    """The rates of the moments, and of the part of the summary that follows the sums."""

    moments: Moments
    rest: Array


class Sum(NamedTuple):
    """One of the sums that `problems/observables.py` lists.

    It is at the point where gradients are taken, unless it is at the one that is reported.
    """

    kind: Kind
    power: int
    is_reported: bool = False


RISK, LIVE = Sum("ee", 1), Sum("live", 0)


class Shared(NamedTuple):
    """What the modes have in common. `clock` is None unless the source reads one."""

    sums: dict[Sum, Scalar]
    accumulators: Any
    clock: Float[Array, " size"] | None
    peak: Scalar | None


class Adder(NamedTuple):
    """The linear map from the moments to the sums.

    `weights` are by moment and by `is_reported`. `shares` combine a moment's entries into the
    reported point's. The other point's is simply the first entry.
    """

    weights: dict[tuple[str, bool], Float[Array, "sums modes"]]
    shares: dict[str, Float[Array, " entries"]]

    def at(self, moments: Moments, name: str, is_reported: bool) -> PerMode:
        if is_reported and self.shares:
            return combine(self.shares[name], moments[name])
        return moments[name][0]

    def sums(self, moments: Moments) -> Float[Array, " sums"]:
        parts = (dot(weights, self.at(moments, *key)) for key, weights in self.weights.items())
        return functools.reduce(jnp.add, parts)

    def with_true_sums(self, y: State) -> State:
        sums = self.sums(y.moments)
        return y._replace(summary=jnp.concatenate([sums, y.summary[len(sums) :]]))


class Layout(eqx.Module):
    adder: Adder
    fixed: dict[Sum, Scalar]
    initial_accumulators: Any
    """They also give each accumulator its unit."""
    sums: tuple[Sum, ...] = eqx.field(static=True)
    moments: tuple[str, ...] = eqx.field(static=True)
    clock_size: int = eqx.field(static=True)
    has_peak: bool = eqx.field(static=True)
    is_on_table: bool = eqx.field(static=True)
    """A curve on a table is judged by its highest step size, so the state then keeps that."""

    def __init__(
        self,
        source: AbstractSource,
        optimiser: AbstractOptimiser,
        sway: Sway,
        with_means: bool,
        probe: Probe | None,
    ) -> None:
        rule, shares = optimiser.rule, reported_shares(optimiser)
        read = _sums_needed(source, optimiser, sway, probe) | source.shared_sums
        sums = {Sum(kind, power) for kind, power in read if kind not in (*_FIXED, "clock")}
        if shares is not None:
            kinds: list[Kind] = ["ee"] if source.loss.residual_only else ["ee", "es"]
            sums |= {Sum(kind, 1, is_reported=True) for kind in kinds}
        self.sums = (RISK, LIVE, *sorted(sums - {RISK}))
        self.fixed = {Sum(kind, p): source.fixed_sum(kind, p) for kind in _FIXED for p in range(4)}

        lam = source.modes.eigenvalues
        terms = [
            {(name, key.is_reported): lam**key.power * weight for name, weight in weights.items()}
            for key, weights in ((key, source.weights_of(key.kind)) for key in self.sums)
        ]
        summed = sorted(set().union(*terms))
        weights = {key: jnp.stack([term.get(key, 0 * lam) for term in terms]) for key in summed}
        by_name: dict[str, Array] = {}
        if shares is not None:
            by_name = dict.fromkeys(MEANS, jnp.stack(shares))
            by_name |= dict.fromkeys(SECOND_MOMENTS, square_shares(shares))
        self.adder = Adder(weights, by_name)

        names = {name for name, _ in summed}
        if with_means or optimiser.decays_weights or not source.loss.residual_only:
            names.add("mean")
        if "moved" in names:
            names.add("shift")
        if source.held_out is not None:
            names |= {"shift", "variance"}
        self.moments = tuple(name for name in (*MEANS, *SECOND_MOMENTS) if name in names)

        self.initial_accumulators = jax.lax.stop_gradient(rule.init())
        self.clock_size = len(anchor_of(optimiser)) if ("clock", 0) in read else 0
        self.is_on_table = isinstance(source, TableSource)
        anywhere = Observables(source, lambda kind, power: jnp.ones(()), jnp.ones(()))
        self.has_peak = rule.watch(rule.init(), anywhere.given(any_batch(), None)) is not None

    def read(self, summary: Summary) -> Shared:
        sums = {key: summary[i] for i, key in enumerate(self.sums)} | self.fixed
        flat, unravel = ravel_pytree(self.initial_accumulators)
        first, last = len(self.sums), len(self.sums) + flat.size
        accumulators = unravel((summary[first:last] * self._accumulator_units).astype(flat.dtype))
        clock = summary[last : last + self.clock_size] if self.clock_size else None
        return Shared(sums, accumulators, clock, summary[-1] if self.has_peak else None)

    def rest(self, accumulators: Any, clock: Array | None) -> Array:
        """The part of a summary that follows the sums, with a zero for any running maximum."""
        flat = ravel_pytree(accumulators)[0].astype(float) / self._accumulator_units
        clock = jnp.zeros(self.clock_size) if clock is None else clock
        return jnp.concatenate([flat, clock, jnp.zeros(int(self.has_peak))])

    def with_peak(self, summary: Summary, peak: Scalar) -> Summary:
        return jnp.append(summary[:-1], peak)

    def state_of(self, parts: Rates) -> State:
        """Sums are linear in the moments, so this serves for values and for rates."""
        summary = jnp.concatenate([self.adder.sums(parts.moments), parts.rest])
        return State(parts.moments, summary, jnp.zeros(()) if self.is_on_table else None)

    def value(self, summary: Summary, key: Sum) -> Scalar:
        return summary[self.sums.index(key)]

    @property
    def has_reported_point(self) -> bool:
        return bool(self.adder.shares)

    @property
    def _accumulator_units(self) -> Array:
        units = jnp.abs(ravel_pytree(self.initial_accumulators)[0].astype(float))
        return jnp.where(units > 0, units, 1)


def _sums_needed(
    source: AbstractSource, optimiser: AbstractOptimiser, sway: Sway, probe: Probe | None
) -> set[tuple[Kind, int]]:
    """The sums that the rule, the loss and the probe ask for. None of them may be infinite."""
    rule = optimiser.rule

    def read(obs: Observables) -> None:
        mean_step(optimiser, sway, jax.tree.map(as_floats, rule.init()), None, obs, None)
        rule.requirements(obs)
        if probe is not None:
            probe(obs)

    keys = reads_of(source, read).sums
    needs = {
        "distance": any(power == 0 and kind != "count" for kind, power in keys),
        "second moment": ("count", 2) in keys,
    }
    for name in source.infinite:
        if needs[name]:
            reader = type(rule).__name__ if probe is None else "This calculation"
            raise ValueError(
                f"{reader} has no meaning on this continuous spectrum, whose {name} is infinite. "
                "Give the problem a finite d."
            )
    return keys
