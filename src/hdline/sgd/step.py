"""One step of real SGD."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from hdline.checks import Requirements, all_met
from hdline.numerics import Scalar, Total, epsilon, ratio
from hdline.observables import Kind, Observables, statistics_of
from hdline.problems.model import Model
from hdline.results import Readings
from hdline.rules import AbstractRule
from hdline.rules.base import Decision, blow_up_factor, decide, is_adaptive, requirements_of
from hdline.sgd.draws import chi_squares, normals

_LARGEST_LITERAL_BATCH = 2
_DRAWS_PER_BLOCK = 2**14
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 256


class State(NamedTuple):
    error: Total
    accumulators: Total
    peak: Scalar | None
    valid: Bool[Array, ""]


class Sample(NamedTuple):
    """A step's randomness: standard normals, and the squared norms in hidden directions."""

    directions: Float[Array, "rows coordinates"]
    per_example: Float[Array, "kinds batch"]
    hidden: Float[Array, " lengths"]


class Trainer(eqx.Module):
    """SGD on a model, in the model's units."""

    model: Model
    rule: AbstractRule
    hidden: Float[Array, " lengths"]
    profiles: dict[str, Array]
    batch_size: int = eqx.field(static=True)

    @property
    def _is_literal(self) -> bool:
        return self.batch_size <= _LARGEST_LITERAL_BATCH

    @property
    def _shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        rows, kinds = (self.batch_size, 2) if self._is_literal else (1, 4)
        return (rows, self.model.modes.error.size), (kinds, self.batch_size)

    @property
    def draws_per_step(self) -> int:
        return sum(rows * columns for rows, columns in self._shapes)

    @property
    def block_length(self) -> int:
        """The steps whose samples are drawn together: a power of two, so that blocks fit cache."""
        fitting = 1 << (_DRAWS_PER_BLOCK // self.draws_per_step).bit_length()
        return min(max(fitting, _SHORTEST_BLOCK), _LONGEST_BLOCK)

    def draw_block(self, key: PRNGKeyArray) -> Sample:
        keys, length = jax.random.split(key, 3), self.block_length
        directions, per_example = (
            normals(key, (length, *shape)) for key, shape in zip(keys, self._shapes, strict=False)
        )
        if self.hidden.size:
            return Sample(directions, per_example, chi_squares(keys[2], self.hidden, length))
        return Sample(directions, per_example, jnp.zeros((length, 0)))

    def initial_state(self) -> State:
        error, accumulators = Total.of(self.model.modes.error), Total.of(self.rule.init())
        peak = self.rule.watch(accumulators.value, self._observe(error, jnp.zeros(())))
        return State(error, accumulators, peak, jnp.asarray(True))

    def requirements(self) -> Requirements:
        state = self.initial_state()
        obs = self._observe(state.error, jnp.zeros(()))
        step_size = self._decide(state, obs, obs.grad_power).step_size
        return {**self.model.requirements, **requirements_of(self.rule, obs, step_size)}

    def step(self, state: State, step: Scalar, sample: Sample) -> State:
        setting = self.model.setting
        obs = self._observe(state.error, step)
        gradient, hidden_sq, grad_power = self._gradient(state.error.value, sample)
        decision = self._decide(state, obs, grad_power)
        rate = decision.step_size * setting.eigenvalue_unit / setting.dimension
        change = -rate * gradient
        if count := self.hidden.size:
            # √(ρ² + q) − ρ, in a form that keeps a tiny q. A length's sign means nothing.
            length, growth = state.error.value[-count:] + change[-count:], rate**2 * hidden_sq
            growth = ratio(growth, jnp.sqrt(length**2 + growth) + jnp.abs(length))
            change += jnp.pad(jnp.copysign(growth, length), (change.size - count, 0))
        accumulated = jax.tree.map(lambda rate: setting.step_length * rate, decision.rate)
        # After an overflow nothing is a number, which is no fault of the rule's.
        met = all_met(requirements_of(self.rule, obs, decision.step_size))
        valid = state.valid & (met | ~(grad_power < float(jnp.finfo(grad_power.dtype).max) ** 0.8))
        return State(
            state.error.add(change), state.accumulators.add(accumulated), decision.peak, valid
        )

    def read(self, state: State, step: Scalar, sample: Sample) -> Readings:
        """The state before a step, with the step size that the step will use."""
        error, teacher = state.error.value, self.model.modes.teacher
        obs = self._observe(state.error, step)
        step_size = self._decide(state, obs, self._gradient(error, sample)[2]).step_size
        moments = error**2, error * teacher, teacher**2
        return Readings.of(obs, step_size, statistics_of(obs.setting, self.profiles, moments), None)

    def squared_error(self, state: State) -> Scalar:
        return jnp.sum(self.model.modes.eigenvalues * state.error.value**2)

    def has_blown_up(self, state: State) -> Bool[Array, ""]:
        limit = blow_up_factor(is_adaptive(self.rule, self.model.setting))
        return ~(self.squared_error(state) <= limit)

    def _decide(self, state: State, obs: Observables, grad_power: Scalar) -> Decision:
        look_ahead = self.model.setting.step_length
        return decide(self.rule, state.accumulators.value, state.peak, obs, grad_power, look_ahead)

    def _observe(self, error: Total, step: Scalar) -> Observables:
        lam, _, start, teacher = self.model.modes

        def sums(kind: Kind, power: int) -> Scalar:
            if kind == "moved":
                moved = error.value - start + (0 if error.lost is None else error.lost)
                return jnp.sum(lam**power * moved**2)
            if kind in ("ee", "es"):
                return jnp.sum(
                    lam**power * error.value * (teacher if kind == "es" else error.value)
                )
            return self.model.fixed_sum(kind, power)

        return Observables(self.model.setting, sums, self.model.setting.time_of(step), step)

    def _gradient(self, error: Array, sample: Sample) -> tuple[Array, Array, Scalar]:
        """The batch's summed gradient, its hidden squared norms, and ‖g‖²/(Bd)."""
        setting, (lam, _, _, teacher) = self.model.setting, self.model.modes
        scale = jnp.sqrt(lam)
        directions, per_example = sample.directions.astype(float), sample.per_example.astype(float)
        if self._is_literal:
            examples = scale * directions
            errors, targets = (jnp.sum(examples * v, axis=1) for v in (error, teacher))
            slopes = self._slopes(errors, targets, per_example)
            gradient = jnp.sum(slopes[:, None] * examples, axis=0)
        else:
            # The slopes see only each example's components in the plane of the error and the
            # teacher. Given those, the rest of the gradient is a single Gaussian vector.
            plane, in_plane = _orthonormal(scale * error, scale * teacher), per_example[2:]
            errors, targets = (
                jnp.sum(jnp.sum(plane * scale * v, axis=1)[:, None] * in_plane, axis=0)
                for v in (error, teacher)
            )
            slopes = self._slopes(errors, targets, per_example)
            rest = jnp.sqrt(jnp.sum(slopes**2)) * directions[0]
            along = jnp.sum(in_plane * slopes, axis=1) - jnp.sum(plane * rest, axis=1)
            gradient = scale * (rest + jnp.sum(along[:, None] * plane, axis=0))
        hidden_sq = jnp.sum(slopes**2) * lam[lam.size - self.hidden.size :] * sample.hidden
        norm_sq = (jnp.sum(gradient**2) + jnp.sum(hidden_sq)) / (
            setting.batch_size * setting.dimension
        )
        return gradient, hidden_sq, norm_sq * setting.risk_unit * setting.eigenvalue_unit

    def _slopes(self, errors: Array, targets: Array, per_example: Array) -> Array:
        setting = self.model.setting
        unit = jnp.sqrt(setting.risk_unit)
        if not setting.loss.residual_only:
            errors = errors + (setting.optimum - 1) * targets
        noise = setting.noise_std * per_example[0]
        return setting.loss.slope(unit * errors, unit * targets, noise, per_example[1]) / unit


def _orthonormal(u: Array, v: Array) -> Float[Array, "2 coordinates"]:
    """Rows that span u and v. A row is zero where they span less than a plane."""
    first = ratio(u, jnp.linalg.norm(u))
    across = v - first * jnp.sum(first * v)
    across -= first * jnp.sum(first * across)
    length = jnp.linalg.norm(across)
    length = jnp.where(length > 8 * epsilon() * jnp.linalg.norm(v), length, 0)
    return jnp.stack([first, ratio(across, length)])
