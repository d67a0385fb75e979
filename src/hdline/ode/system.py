"""The ODE for the modes and the rule's accumulators."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from hdline.checks import Requirements
from hdline.numerics import Scalar, dot, is_double, ratio
from hdline.observables import Kind, Observables, Sums
from hdline.ode import table_noise
from hdline.ode.jacobian import Jacobian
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

State = Float[Array, " state"]
"""The rows of per-mode states end to end, then the accumulators, then the running maximum.

On data, the highest γ so far comes before the accumulators, and Γ = ∫γ dt after them."""
Summary = Float[Array, " rank"]
"""The sums over modes that anything reads, then the state from the accumulators on."""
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
    projection: Float[Array, "rank state"]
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

        rows = {row for kind, _ in self.keys for row in weights(kind)}
        rows |= {"mean"} if with_means else set()
        rows |= {"shift"} if "moved" in rows else set()
        rows |= set() if model.held_out is None else {"shift", "variance"}
        self.rows = tuple(row for row in _ROWS if row in rows)

        accumulators = ravel_pytree(rule.init())[0].astype(float)
        units = jax.lax.stop_gradient(jnp.abs(accumulators))
        self.accumulator_units = jnp.where(units > 0, units, 1)
        anywhere = Observables(model.setting, lambda kind, power: jnp.ones(()), jnp.ones(()))
        self.has_peak = rule.watch(rule.init(), anywhere) is not None
        extras = accumulators.size + self._on_data + self.has_peak

        def summing(kind: str, power: int) -> State:
            parts = [lam**power * weights(kind).get(row, 0) for row in self.rows]
            return jnp.concatenate([*parts, jnp.zeros(self._on_data + extras)])

        size = len(self.rows) * lam.size + self._on_data
        sums = jnp.stack([summing(*key) for key in self.keys])
        self.projection = jnp.concatenate([sums, jnp.eye(extras, size + extras, size)])
        live = jnp.sum(jnp.where(lam > 0, error**2, 0))
        self.floor = jax.lax.stop_gradient(model.setting.loss.resolution * live)

    @property
    def _on_data(self) -> int:
        return int(self.model.setting.from_rows)

    def initial_state(self) -> State:
        error = self.model.modes.error
        rows = [{"mean": error, "square": error**2}.get(row, 0 * error) for row in self.rows]
        accumulators = ravel_pytree(self.rule.init())[0].astype(float) / self.accumulator_units
        y = self._pack(rows, accumulators, jnp.zeros(()))
        return y.at[-1].set(self.watched(jnp.zeros(()), self.summarise(y))) if self.has_peak else y

    def unpack(self, y: State) -> dict[str, Array]:
        n = self.model.modes.eigenvalues.size
        return {row: y[i * n : (i + 1) * n] for i, row in enumerate(self.rows)}

    def highest_step_size(self, y: State) -> Scalar:
        return y[self._end_of_rows]

    def with_step_size(self, y: State, step_size: Scalar) -> State:
        """The state, having seen this γ."""
        if not self._on_data:
            return y
        highest = jnp.maximum(self.highest_step_size(y), step_size)
        return y.at[self._end_of_rows].set(jax.lax.stop_gradient(highest))

    def summarise(self, y: State) -> Summary:
        return dot(self.projection, y)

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
        return self._derivative(t, y, self.summarise(y))

    def sgd_step(self, step: Scalar, y: State, summary: Summary) -> tuple[State, Requirements]:
        """The conditional mean of one step of SGD, which is an Euler step."""
        setting = self.model.setting
        obs = self.observe(setting.time_of(step), summary, step)
        decision = self.decide(summary, obs, 1.0)
        y = y + setting.step_length * self._rates(y, summary, obs, decision)
        y = y.at[-1].set(decision.peak) if self.has_peak else y
        y = self.with_step_size(y, decision.step_size)
        return y, requirements_of(self.rule, obs, decision.step_size)

    def linearise(self, t: Scalar, y: State) -> tuple[Jacobian, State]:
        """The derivative's Jacobian in the state, and its partial derivative in time."""
        summary, n = self.summarise(y), self.model.modes.eigenvalues.size

        def along(dt: Scalar, change: Summary) -> State:
            return jax.jvp(lambda t, z: self._derivative(t, y, z), (t, summary), (dt, change))[1]

        basis = jnp.eye(1 + summary.size)
        columns = jax.vmap(along)(basis[0], basis[:, 1:])
        within: Callable[[State], State] = jax.linearize(
            lambda y: self._derivative(t, y, summary), y
        )[1]
        row_of_entry = jnp.arange(y.size) // n
        responses = [within((row_of_entry == j).astype(float)) for j in range(len(self.rows))]
        blocks = [
            [response[i * n : (i + 1) * n] for response in responses[: i + 1]]
            for i in range(len(self.rows))
        ]
        return Jacobian(blocks, columns[1:], self.projection), columns[0]

    @property
    def _end_of_rows(self) -> int:
        return len(self.rows) * self.model.modes.eigenvalues.size

    def _pack(self, rows: list[Array], accumulators: Array, clock: Scalar) -> State:
        before, after = jnp.zeros(self._on_data), jnp.full(self._on_data, clock)
        return jnp.concatenate([*rows, before, accumulators, after, jnp.zeros(int(self.has_peak))])

    def _known(self, summary: Summary) -> dict[Key, Scalar]:
        return {key: summary[i] for i, key in enumerate(self.keys)} | self.fixed

    def _clock(self, summary: Summary) -> Scalar:
        return summary[-1 - self.has_peak]

    def _accumulators(self, summary: Summary) -> Any:
        flat, unravel = ravel_pytree(self.rule.init())
        values = summary[len(self.keys) : len(self.keys) + flat.size] * self.accumulator_units
        return unravel(values.astype(flat.dtype))

    def _derivative(self, t: Scalar, y: State, summary: Summary) -> State:
        obs = self.observe(t, summary)
        return self._rates(y, summary, obs, self.decide(summary, obs, 0.5))

    def _rates(self, y: State, summary: Summary, obs: Observables, decision: Decision) -> State:
        setting, (lam, weights, start, teacher) = self.model.setting, self.model.modes
        rows, (alpha, beta) = self.unpack(y), obs.drift
        gamma = decision.step_size * setting.eigenvalue_unit
        square = rows["square"]
        cross = 0.0 if setting.loss.residual_only else rows["mean"] * teacher

        if setting.from_rows:
            power = table_noise.from_others(self.model, self._known(summary), self._clock(summary))
            power += sum(w * rows[row] for row, w in table_noise.weights(self.model, "power").items())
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
        rates = {"square": 2 * (pull(square, cross) + hold * held) + gamma**2 * power}
        if "mean" in rows:
            rates["mean"] = pull(rows["mean"], teacher) + (1 - spread) * hold * rows["mean"]
        if "shift" in rows:
            rates["shift"] = pull(rows["shift"] + start, teacher)
        if "variance" in rows:
            variance = rows["variance"]
            # The part of P that is the squared mean gradient spreads no runs apart.
            of_mean = 0 if setting.is_limit else setting.step_length * lam**2 * (square - variance)
            held -= (1 - spread) * (square - variance)
            rates["variance"] = 2 * (pull(variance, 0) + hold * held) + gamma**2 * (power - of_mean)
        if "moved" in rows:
            shift = rows["shift"]
            rates["moved"] = 2 * pull(rows["moved"] + shift * start, shift * teacher)
            rates["moved"] += gamma**2 * power
        accumulators = ravel_pytree(decision.rate)[0].astype(float) / self.accumulator_units
        return self._pack([rates[row] for row in self.rows], accumulators, gamma)
