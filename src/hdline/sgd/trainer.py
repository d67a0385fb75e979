"""A step of real training, from the sample to the update."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.dynamics.stability import blow_up_level
from hdline.optimisers import AbstractOptimiser, AnyRule, as_optimiser
from hdline.problems.observables import Batch, Observables, statistics_of
from hdline.results import Readings
from hdline.rules.base import Decision, any_batch, requirements_of
from hdline.sgd.sampler import AbstractSampler, Sample
from hdline.support.checks import Requirements, all_met
from hdline.support.numerics import Scalar, Total


class RuleState(NamedTuple):
    """The rule's accumulators and running maximum, and whether its requirements always held."""

    accumulators: Total
    peak: Scalar | None
    valid: Bool[Array, ""]


class Learner(NamedTuple):
    """`vectors` holds the position and then the optimiser's buffers, each less its own origin."""

    vectors: Total
    rule_state: RuleState

    @property
    def position(self) -> Array:
        return self.vectors.value[0]


class Trainer(eqx.Module):
    """An optimiser and its rule, fed by a sampler.

    `origins` are the true values from which a learner's vectors are measured. `profiles` holds each
    statistic's p(λ) at the modes.
    """

    sampler: AbstractSampler
    optimiser: AbstractOptimiser
    profiles: dict[str, Array]
    origins: list[Array]

    def __init__(self, sampler: AbstractSampler, rule: AnyRule, profiles: dict[str, Array]) -> None:
        self.optimiser, self.profiles = as_optimiser(rule), profiles
        self.sampler = sampler.prepared(self.optimiser.rule)
        self.origins = self.optimiser.initial_vectors(self.sampler.origin())

    def step(self, learner: Learner, step: Scalar, sample: Sample) -> Learner:
        vectors, sampler = learner.vectors, self.sampler
        gradient, batch = sampler.gradient(learner.position, sample)
        decision, rule_state = self.adapt(learner, self.observe(learner, step), batch)
        changes = self.changes(self.values(learner), gradient, decision, step)
        # With repeated eigenvalues, the sampler adds a rotation. See `sgd/coordinates.py`.
        return Learner(vectors.add(sampler.rotated(vectors.value, changes)), rule_state)

    def values(self, learner: Learner) -> list[Array]:
        """The weights and buffers themselves, with their origins added back."""
        pairs = zip(self.origins, learner.vectors.value, strict=True)
        return [origin + own for origin, own in pairs]

    def adapt(self, learner: Learner, obs: Observables, batch: Batch) -> tuple[Decision, RuleState]:
        """The step size and any clipping for this batch, and the rule's state after the step."""
        before, length = learner.rule_state, self.sampler.source.step_length
        decision = self.optimiser.decide(before.accumulators.value, before.peak, obs, batch, length)
        gained = jax.tree.map(lambda rate: length * rate, decision.rate)
        obs = obs.given(batch, decision.peak)
        met = all_met(requirements_of(self.optimiser.rule, obs, decision.step_size))
        # Once the gradient overflows, any rule gives nonsense. That is divergence, and not a fault
        # of the rule's.
        has_overflowed = ~(batch.grad_power < float(jnp.finfo(batch.grad_power.dtype).max) ** 0.8)
        valid = before.valid & (met | has_overflowed)
        return decision, RuleState(before.accumulators.add(gained), decision.peak, valid)

    def changes(
        self, values: list[Array], gradient: Array, decision: Decision, step: Scalar
    ) -> list[Array]:
        """The optimiser's update, for a batch's summed gradient."""
        mean_gradient = gradient * (decision.gradient_scale / self.sampler.batch_size)
        learning_rate = decision.step_size * self.sampler.source.step_length
        return self.optimiser.changes(values, mean_gradient, learning_rate, step)

    def initial_learner(self) -> Learner:
        start, rule = self.sampler.start(), self.optimiser.rule
        _, *buffers = self.optimiser.initial_vectors(self.origins[0] + start)
        buffers = [value - origin for value, origin in zip(buffers, self.origins[1:], strict=True)]
        rule_state = RuleState(Total.of(rule.init()), None, jnp.asarray(True))
        learner = Learner(Total.of([start, *buffers]), rule_state)
        obs = self.observe(learner, jnp.zeros(())).given(any_batch(), None)
        peak = rule.watch(rule_state.accumulators.value, obs)
        return learner._replace(rule_state=rule_state._replace(peak=peak))

    def requirements(self) -> Requirements:
        learner, rule = self.initial_learner(), self.optimiser.rule
        obs = self.observe(learner, jnp.zeros(()))
        # A rule may divide by the gradient, so it is shown a batch of the usual size.
        power = obs.fisher * obs.sums("count", 1) * obs.source.eigenvalue_unit
        obs = obs.given(batch := Batch(power, lambda: obs.risk), learner.rule_state.peak)
        step_size = self.adapt(learner, obs, batch)[0].step_size
        return {**self.sampler.source.requirements, **requirements_of(rule, obs, step_size)}

    def observe(self, learner: Learner, step: Scalar, position: Array | None = None) -> Observables:
        """The state of training where gradients are taken, or at another `position`."""
        sampler, (_, lost) = self.sampler, learner.vectors
        # In float32, `lost` holds the moves that were too small to change the position.
        moved = learner.position - sampler.start() + (0 if lost is None else lost[0])
        at = learner.position if position is None else position
        return Observables(
            sampler.source,
            lambda kind, power: sampler.sums(at, moved, kind, power),
            sampler.source.time_of(step),
            step,
        )

    def read(
        self, learner: Learner, step: Scalar, sample: Sample
    ) -> tuple[Readings, Bool[Array, ""]]:
        """The reported weights before a step, the γ that it will use, and whether that is valid."""
        sampler, obs = self.sampler, self.observe(learner, step)
        _, batch = sampler.gradient(learner.position, sample)
        (step_size, *_), rule_state = self.adapt(learner, obs, batch)
        reported = self._reported(learner)
        obs = obs if reported is learner.position else self.observe(learner, step, reported)
        error, teacher = sampler.error(reported), sampler.source.modes.teacher
        statistics = statistics_of(
            obs.source, self.profiles, (error**2, error * teacher, teacher**2)
        )
        readings = Readings.of(obs, sampler.test_risk(reported), step_size, statistics, None)
        return readings, rule_state.valid

    def _reported(self, learner: Learner) -> Array:
        """The reported weights, as a position. Only a linear map can skip the origins."""
        position = self.optimiser.reported_vector(learner.vectors.value)
        if position is learner.position or self.optimiser.is_known_linear:
            return position
        return self.optimiser.reported_vector(self.values(learner)) - self.origins[0]

    def squared_error(self, learner: Learner) -> Scalar:
        """Σ λ_i E_i² in the source's units, in which it starts at 1 or less."""
        return self.observe(learner, jnp.zeros(())).sums("ee", 1)

    def has_blown_up(self, learner: Learner) -> Bool[Array, ""]:
        return ~(self.squared_error(learner) <= blow_up_level(self.sampler.source, self.optimiser))
