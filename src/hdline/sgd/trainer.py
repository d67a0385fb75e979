"""The part of a step of real SGD that does not depend on where the samples come from."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from hdline.checks import Requirements, all_met
from hdline.numerics import Scalar, Total
from hdline.observables import Kind, Observables, statistics_of
from hdline.problems.model import Model
from hdline.results import Readings
from hdline.rules import AbstractRule
from hdline.rules.base import Decision, blow_up_factor, decide, is_adaptive, requirements_of


class Memory(NamedTuple):
    """What the rule keeps, and whether it has had a meaning so far."""

    accumulators: Total
    peak: Scalar | None
    valid: Bool[Array, ""]


class State(NamedTuple):
    position: Total
    memory: Memory


class AbstractTrainer(eqx.Module):
    """SGD on a model. A subclass chooses the coordinates of the position, and draws the samples."""

    model: Model
    rule: AbstractRule
    profiles: dict[str, Array]
    batch_size: int = eqx.field(static=True)
    block_length: int = eqx.field(static=True)

    @abc.abstractmethod
    def draw_block(self, key: PRNGKeyArray) -> Any:
        """The samples of `block_length` steps, stacked."""

    @abc.abstractmethod
    def start(self) -> Array: ...

    @abc.abstractmethod
    def error(self, position: Array) -> Float[Array, " modes"]:
        """X − cX* along the model's modes, in its units."""

    @abc.abstractmethod
    def shift(self, position: Total) -> Float[Array, " modes"]:
        """X − X₀, likewise."""

    @abc.abstractmethod
    def gradient(self, position: Array, sample: Any) -> tuple[Any, Scalar]:
        """The batch's summed gradient, in any form that `move` takes, and its squared norm."""

    def move(self, position: Array, gradient: Any, rate: Scalar) -> Array:
        """The change in the position from a step against the gradient."""
        return -rate * gradient

    @property
    def has_examples(self) -> bool:
        """Whether a gradient is simply the sum of the `examples`, weighted by their `slopes`."""
        return True

    @abc.abstractmethod
    def examples(self, samples: Any) -> Float[Array, "... batch coordinates"]: ...

    @abc.abstractmethod
    def slopes(self, outputs: Array, sample: Any) -> Array:
        """f′ for each example, from its inner products with the position."""

    @property
    def norm_unit(self) -> Scalar | float:
        """The squared norm of a gradient that is a unit vector in these coordinates."""
        return 1.0

    def in_own_units(self, rate: Scalar) -> Scalar:
        """The factor on the gradient in these coordinates, for γ/d."""
        return rate

    def test_risk(self, position: Total) -> Scalar | None:
        return None

    def initial_state(self) -> State:
        position, accumulators = Total.of(self.start()), Total.of(self.rule.init())
        peak = self.rule.watch(accumulators.value, self.observe(position, jnp.zeros(())))
        return State(position, Memory(accumulators, peak, jnp.asarray(True)))

    def requirements(self) -> Requirements:
        position, memory = self.initial_state()
        obs = self.observe(position, jnp.zeros(()))
        step_size = self._decide(memory, obs, jnp.zeros(())).step_size
        return {**self.model.requirements, **requirements_of(self.rule, obs, step_size)}

    def step(self, state: State, step: Scalar, sample: Any) -> State:
        position, memory = state
        gradient, norm_sq = self.gradient(position.value, sample)
        step_size, memory = self.adapt(memory, self.observe(position, step), norm_sq)
        rate = self.in_own_units(step_size / self.model.setting.dimension)
        return State(position.add(self.move(position.value, gradient, rate)), memory)

    def adapt(self, memory: Memory, obs: Observables, norm_sq: Scalar) -> tuple[Scalar, Memory]:
        """γ for a gradient of this squared norm, and the rule's memory after the step."""
        setting = self.model.setting
        grad_power = norm_sq * (self.norm_unit / (setting.batch_size * setting.dimension))
        decision = self._decide(memory, obs, grad_power)
        accumulated = jax.tree.map(lambda rate: setting.step_length * rate, decision.rate)
        # After an overflow nothing is a number, which is no fault of the rule's.
        met = all_met(requirements_of(self.rule, obs, decision.step_size))
        valid = memory.valid & (met | ~(grad_power < float(jnp.finfo(grad_power.dtype).max) ** 0.8))
        return decision.step_size, Memory(
            memory.accumulators.add(accumulated), decision.peak, valid
        )

    def read(self, state: State, step: Scalar, sample: Any) -> tuple[Readings, Bool[Array, ""]]:
        """The state before a step with the γ that it will use, and whether that is valid."""
        position, memory = state
        error, teacher = self.error(position.value), self.model.modes.teacher
        obs = self.observe(position, step)
        step_size, memory = self.adapt(memory, obs, self.gradient(position.value, sample)[1])
        moments = error**2, error * teacher, teacher**2
        statistics = statistics_of(obs.setting, self.profiles, moments)
        return Readings.of(obs, self.test_risk(position), step_size, statistics, None), memory.valid

    def squared_error(self, state: State) -> Scalar:
        return self.sums(state.position, "ee", 1)

    def has_blown_up(self, state: State) -> Bool[Array, ""]:
        limit = blow_up_factor(is_adaptive(self.rule, self.model.setting))
        return ~(self.squared_error(state) <= limit)

    def observe(self, position: Total, step: Scalar) -> Observables:
        setting = self.model.setting
        return Observables(
            setting, lambda kind, p: self.sums(position, kind, p), setting.time_of(step), step
        )

    def sums(self, position: Total, kind: Kind, power: int) -> Scalar:
        lam, _, _, teacher = self.model.modes
        if kind == "moved":
            return jnp.sum(lam**power * self.shift(position) ** 2)
        if kind in ("ee", "es"):
            error = self.error(position.value)
            return jnp.sum(lam**power * error * (teacher if kind == "es" else error))
        return self.model.fixed_sum(kind, power)

    def _decide(self, memory: Memory, obs: Observables, grad_power: Scalar) -> Decision:
        accumulators, look_ahead = memory.accumulators.value, self.model.setting.step_length
        return decide(self.rule, accumulators, memory.peak, obs, grad_power, look_ahead)
