"""The ODE for the modes and the rule's accumulators."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from hdline.checks import Requirements
from hdline.numerics import Scalar, is_double, ratio
from hdline.observables import Kind, Observables, Sums
from hdline.ode import table_noise
from hdline.ode.state import Jacobian, Rates, Rows, State, Summary, summarise, with_true_sums
from hdline.problems.model import Model
from hdline.rules import AbstractRule
from hdline.rules.base import (
    Decision,
    blow_up_factor,
    decide,
    is_adaptive,
    is_at_peak,
    requirements_of,
    sums_read,
)

Key = tuple[str, int]
Probe = Callable[[Observables], dict[str, Scalar]]
"""Further observables to report, beside the statistics."""

_ROWS = ("mean", "shift", "variance", "square", "moved")
"""Ē, M = Ē − E₀, N = Var E, D = E E² and T = E (E − E₀)². A row's rate reads those before it."""
_ROW_OF = {"ee": "square", "live": "square", "es": "mean", "moved": "moved"}
_FIXED = ("count", "ss")
_RISK, _LIVE = ("ee", 1), ("live", 0)
"""Σ λD, and Σ D outside K's null space."""


def _sums_needed(model: Model, rule: AbstractRule, probe: Probe | None) -> set[tuple[Kind, int]]:
    """The sums that the rule, the loss and the probe ask for. None of them may be infinite."""

    def read(obs: Observables) -> None:
        decide(rule, rule.init(), None, obs, obs.grad_power, None)
        rule.requirements(obs)
        if probe is not None:
            probe(obs)

    keys = sums_read(model.setting, read)
    needs = {
        "distance": any(power == 0 and kind != "count" for kind, power in keys),
        "second moment": ("count", 2) in keys,
    }
    for name in model.setting.infinite:
        if needs[name]:
            reader = type(rule).__name__ if probe is None else "This calculation"
            raise ValueError(
                f"{reader} has no meaning on this continuous spectrum, whose {name} is infinite. "
                "Give the problem a finite d."
            )
    return keys


class System(eqx.Module):
    """The right-hand side, holding only the rows and sums that this rule and loss need.

    Modes interact only through the `Summary`, a few linear functions of the state. So the
    Jacobian is triangular within each mode, plus a term of low rank.
    """

    model: Model
    rule: AbstractRule
    weights: dict[str, Float[Array, "sums modes"]]
    accumulator_units: Float[Array, " accumulators"]
    floor: Scalar
    fixed: dict[Key, Scalar]
    keys: tuple[Key, ...] = eqx.field(static=True)
    rows: tuple[str, ...] = eqx.field(static=True)
    has_peak: bool = eqx.field(static=True)
    is_adaptive: bool = eqx.field(static=True)

    def __init__(
        self, model: Model, rule: AbstractRule, with_means: bool, probe: Probe | None = None
    ) -> None:
        self.model, self.rule = model, rule
        lam, _, error, teacher = model.modes
        self.is_adaptive = is_adaptive(rule, model.setting)
        read = _sums_needed(model, rule, probe) - {_RISK}
        read |= table_noise.KEYS if model.setting.from_rows else set()
        self.keys = (_RISK, _LIVE, *sorted(key for key in read if key[0] not in _FIXED))
        self.fixed = {(kind, p): model.fixed_sum(kind, p) for kind in _FIXED for p in range(4)}

        def weights(kind: str) -> dict[str, Any]:
            if kind not in _ROW_OF:
                return table_noise.weights(model, kind)
            return {_ROW_OF[kind]: {"es": teacher, "live": (lam > 0).astype(float)}.get(kind, 1)}

        summed = [row for row in _ROWS if any(row in weights(kind) for kind, _ in self.keys)]
        rows = {*summed, "mean"} if with_means else set(summed)
        rows |= {"shift"} if "moved" in rows else set()
        rows |= set() if model.held_out is None else {"shift", "variance"}
        self.rows = tuple(row for row in _ROWS if row in rows)

        accumulators = ravel_pytree(rule.init())[0].astype(float)
        units = jax.lax.stop_gradient(jnp.abs(accumulators))
        self.accumulator_units = jnp.where(units > 0, units, 1)
        anywhere = Observables(model.setting, lambda kind, power: jnp.ones(()), jnp.ones(()))
        self.has_peak = rule.watch(rule.init(), anywhere) is not None
        self.weights = {
            row: jnp.stack([lam**power * weights(kind).get(row, 0) for kind, power in self.keys])
            for row in summed
        }
        live = jnp.sum(jnp.where(lam > 0, error**2, 0))
        self.floor = jax.lax.stop_gradient(model.setting.loss.resolution * live)

    def initial_state(self) -> State:
        error, zero = self.model.modes.error, jnp.zeros(())
        rows = {row: {"mean": error, "square": error**2}.get(row, 0 * error) for row in self.rows}
        y = self._as_state(Rates(rows, self._rest(self.rule.init(), zero)))
        return self.with_peak(y, self.watched(zero, y.summary)) if self.has_peak else y

    def with_peak(self, y: State, peak: Scalar) -> State:
        return y._replace(summary=jnp.append(y.summary[:-1], peak))

    def settled(self, y: State, step_size: Scalar) -> State:
        """The state after a step that ended at this γ, rid of rounding in its carried sums."""
        if y.highest_step_size is not None:
            highest = jnp.maximum(y.highest_step_size, step_size)
            y = y._replace(highest_step_size=jax.lax.stop_gradient(highest))
        return with_true_sums(self.weights, y)

    def sums(self, summary: Summary) -> Sums:
        known = self._known(summary)

        def read(kind: Kind, power: int) -> Scalar:
            if kind == "power":
                return table_noise.total_power(self.model, known, self._clock(summary), power)
            return known[kind, power]

        return read

    def decide(self, summary: Summary, obs: Observables, lead: Any) -> Decision:
        """Run the rule, which at finite d reads its accumulators `lead` steps ahead."""
        setting = self.model.setting
        look_ahead = None if setting.is_limit else lead * setting.step_length
        peak = summary[-1] if self.has_peak else None
        return decide(self.rule, self._accumulators(summary), peak, obs, obs.grad_power, look_ahead)

    def observe(self, t: Scalar, summary: Summary, step: Scalar | None = None) -> Observables:
        return Observables(self.model.setting, self.sums(summary), t, step)

    def watched(self, t: Scalar, summary: Summary) -> Scalar:
        watched = self.rule.watch(self._accumulators(summary), self.observe(t, summary))
        assert watched is not None
        return watched

    def follows_watched(self, t: Scalar, summary: Summary) -> Bool[Array, ""]:
        """Whether the watched quantity is at its running maximum, and γ responds to it."""
        watched = self.watched(t, summary)
        state, obs = self._accumulators(summary), self.observe(t, summary)
        _, slope = jax.jvp(lambda p: self.rule.choose(state, p, obs), (watched,), (jnp.ones(()),))
        return is_at_peak(watched, summary[-1]) & (slope != 0)

    def step_size(self, t: Scalar, summary: Summary) -> Scalar:
        return self.decide(summary, self.observe(t, summary), 0.5).step_size

    def requirements(self, t: Scalar, summary: Summary) -> Requirements:
        return requirements_of(self.rule, self.observe(t, summary), self.step_size(t, summary))

    def has_blown_up(self, summary: Summary) -> Bool[Array, ""]:
        return summary[0] > blow_up_factor(self.is_adaptive)

    def derivative(self, t: Scalar, y: State) -> State:
        return self._as_state(self._rates_at(t, y))

    def sgd_step(self, step: Scalar, y: State) -> tuple[State, Requirements]:
        """The conditional mean of one step of SGD, which is an Euler step."""
        setting = self.model.setting
        obs = self.observe(setting.time_of(step), y.summary, step)
        decision = self.decide(y.summary, obs, 1.0)
        rates = self._as_state(self._rates(y, obs, decision))
        y = jax.tree.map(lambda value, rate: value + setting.step_length * rate, y, rates)
        y = y if decision.peak is None else self.with_peak(y, decision.peak)
        met = requirements_of(self.rule, obs, decision.step_size)
        return self.settled(y, decision.step_size), met

    def linearise(self, t: Scalar, y: State) -> tuple[Jacobian, State]:
        """The derivative's Jacobian in the state, and its partial derivative in time."""

        def rates(t: Scalar, rows: Rows, summary: Summary) -> Rates:
            return self._rates_at(t, y._replace(rows=rows, summary=summary))

        def slope(function: Callable[[Any], Rates], at: Array, change: Array) -> Rates:
            return jax.jvp(function, (at,), (change,))[1]

        def along_row(name: str) -> Rows:
            row = y.rows[name]
            return slope(
                lambda x: rates(t, y.rows | {name: x}, y.summary), row, jnp.ones_like(row)
            ).rows

        def along_summary(change: Summary) -> Rates:
            return slope(lambda z: rates(t, y.rows, z), y.summary, change)

        responses = {name: along_row(name) for name in self.rows}
        within = {i: {j: responses[j][i] for j in self.rows} for i in self.rows}
        through_summary = jax.vmap(along_summary)(jnp.eye(y.summary.size))
        in_time = slope(lambda t: rates(t, y.rows, y.summary), t, jnp.ones_like(t))
        return Jacobian(within, through_summary, self.weights), self._as_state(in_time)

    def _rest(self, accumulators: Any, clock: Scalar) -> Array:
        """On data, Γ = ∫γ dt follows the rule's own accumulators."""
        flat = ravel_pytree(accumulators)[0].astype(float) / self.accumulator_units
        clocks = jnp.full(int(self.model.setting.from_rows), clock)
        return jnp.concatenate([flat, clocks, jnp.zeros(int(self.has_peak))])

    def _as_state(self, parts: Rates) -> State:
        highest = jnp.zeros(()) if self.model.setting.from_rows else None
        return State(parts.rows, summarise(self.weights, *parts), highest)

    def _rates_at(self, t: Scalar, y: State) -> Rates:
        obs = self.observe(t, y.summary)
        return self._rates(y, obs, self.decide(y.summary, obs, 0.5))

    def _known(self, summary: Summary) -> dict[Key, Scalar]:
        return {key: summary[i] for i, key in enumerate(self.keys)} | self.fixed

    def _clock(self, summary: Summary) -> Scalar:
        return summary[-1 - self.has_peak]

    def _accumulators(self, summary: Summary) -> Any:
        flat, unravel = ravel_pytree(self.rule.init())
        values = summary[len(self.keys) : len(self.keys) + flat.size] * self.accumulator_units
        return unravel(values.astype(flat.dtype))

    def _rates(self, y: State, obs: Observables, decision: Decision) -> Rates:
        setting, (lam, weights, start, teacher) = self.model.setting, self.model.modes
        (rows, summary, _), (alpha, beta) = y, obs.drift
        gamma = decision.step_size * setting.eigenvalue_unit
        square = rows["square"]
        cross = 0.0 if setting.loss.residual_only else rows["mean"] * teacher

        if setting.from_rows:
            power = table_noise.from_others(self.model, self._known(summary), self._clock(summary))
            power += sum(
                w * rows[row] for row, w in table_noise.weights(self.model, "power").items()
            )
        else:
            power = weights * lam * (obs.fisher / setting.risk_unit)
            if not setting.is_limit:
                ee, es, ss = obs.finite_size_terms
                power += lam**2 * (ee * square + es * cross + ss * teacher**2)

        # Without this, a noiseless run would decay until it underflows. Equal growth in every
        # mode holds it at the floor, and keeps the ratios that a rule may be reading.
        risk, live = summary[0], summary[1]
        hold = (lam > 0) * (gamma * alpha * ratio(risk, live) * ratio(self.floor, live))

        def pull(error: Array, overlap: Array | float) -> Array:
            return -gamma * lam * (alpha * error + beta * overlap)

        # Held that way alone, the slowest mode is neutral, and in single precision a long step
        # would be singular. Spreading a little of the growth evenly damps it.
        spread = 0.0 if is_double() else 0.1
        held = (1 - spread) * square + spread * live * weights
        # In this order, no noise has no derivative even where that of γ² overflows.
        noise = gamma * (gamma * power)
        rates = {"square": 2 * (pull(square, cross) + hold * held) + noise}
        if "mean" in rows:
            rates["mean"] = pull(rows["mean"], teacher) + (1 - spread) * hold * rows["mean"]
        if "shift" in rows:
            rates["shift"] = pull(rows["shift"] + start, teacher)
        if "variance" in rows:
            variance = rows["variance"]
            # The part of P that is the squared mean gradient spreads no runs apart.
            of_mean = 0 if setting.is_limit else setting.step_length * lam**2 * (square - variance)
            excess = gamma * (power - of_mean)
            held -= (1 - spread) * (square - variance)
            rates["variance"] = 2 * (pull(variance, 0) + hold * held) + gamma * excess
        if "moved" in rows:
            shift = rows["shift"]
            rates["moved"] = 2 * pull(rows["moved"] + shift * start, shift * teacher)
            rates["moved"] += noise
        return Rates(rates, self._rest(decision.rate, gamma))
