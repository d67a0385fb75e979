"""The interface of an optimiser."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hdline.problems.observables import Batch, Observables
from hdline.problems.sources import AbstractSource
from hdline.rules import AbstractRule, Constant
from hdline.rules.base import Decision, decide, read_by
from hdline.rules.schedule import FixedRate
from hdline.schedules import FromOptax
from hdline.support.checks import NON_NEGATIVE, Parameter, as_floats, check_parameters, parameter
from hdline.support.internals import uses_input
from hdline.support.numerics import Scalar, ratio, root

Buffers = PyTree[Array]
"""What an optimiser keeps beside the weights: any pytree of arrays of the weights' shape."""

LONGEST_RINGING = 1000.0
"""In steps. This is 1/(1 − m) for m = 0.999, the highest momentum that `predict` is tested at."""


def _as_learning_rate(value: object) -> Array | AbstractRule:
    if isinstance(value, AbstractRule):
        return value
    if isinstance(value, AbstractOptimiser):
        raise TypeError("learning_rate must be a number, a schedule or a rule, not an optimiser.")
    return FromOptax(value) if callable(value) else as_floats(value, "learning_rate")


class AbstractOptimiser(eqx.Module):
    """A way to turn gradients into steps. One `update` serves every verb.

    `predict` needs that update to be linear in the weights, the buffers and the gradient, and to
    treat every coordinate alike. It may depend on the learning rate and the step in any way.

    Attributes:
        learning_rate: The factor on the batch's mean gradient, as a number or an Optax schedule.
            Or any rule, whose step size γ gives the learning rate γB/d.
    """

    learning_rate: Parameter = parameter(
        NON_NEGATIVE, unit="learning_rate", converter=_as_learning_rate
    )

    is_known_linear: ClassVar[bool] = False
    """Whether to skip the test that the update is linear."""

    def __check_init__(self) -> None:
        check_parameters(self, allow_batch=True)

    @abc.abstractmethod
    def update(
        self, x: Array, buffers: Buffers, gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> tuple[Array, Buffers]:
        """The changes in the weights and in the buffers, for the mean gradient at x.

        Changes keep digits that new values would lose: in float32, 1 − 1/step is soon just 1.
        `step` counts from zero, and is fractional along the ODE.
        """

    def init(self, x: Array) -> Buffers:
        """The buffers before the first step."""
        return ()

    def reported(self, x: Array, buffers: Buffers) -> Array:
        """The weights whose risk is reported: x, a buffer, or a fixed weighted mean of them."""
        return x

    def limit(self, has_steps: bool) -> AbstractOptimiser:
        """What this becomes as d grows. Without `has_steps`, d is not known at all."""
        if not has_steps:
            raise ValueError(
                f"{type(self).__name__} counts steps, so it has no limit on a continuous spectrum. "
                "Give the problem a finite d."
            )
        return self

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Float[Array, " breaks"] | None:
        """Times at which the update or its slope in time jumps."""
        return self.rule.breaks(horizon, source)

    @property
    def rule(self) -> AbstractRule:
        """The learning rate as a rule, which gives γ."""
        given = self.learning_rate
        return given if isinstance(given, AbstractRule) else FixedRate(given)

    @property
    def clip_norm(self) -> Scalar | float | None:
        """The norm to which a longer mean gradient is cut, before the rule or `update` sees it."""
        return None

    def decide(
        self,
        state: Any,
        peak: Scalar | None,
        obs: Observables,
        batch: Batch,
        look_ahead: Scalar | None,
    ) -> Decision:
        """Clip the batch's gradient, and run the rule on what is left."""
        if (clip := self.clip_norm) is None:
            return decide(self.rule, state, peak, obs, batch, look_ahead)
        norm = root(batch.grad_power / obs.source.step_length)
        scale = jnp.where(norm > clip, ratio(clip, norm), 1)
        batch = batch._replace(grad_power=scale**2 * batch.grad_power)
        return decide(self.rule, state, peak, obs, batch, look_ahead)._replace(gradient_scale=scale)

    def is_adaptive(self, source: AbstractSource) -> bool:
        """Whether the steps can respond to training, through clipping or through the rule."""
        return self.clip_norm is not None or self.has_adaptive_rule(source)

    def has_adaptive_rule(self, source: AbstractSource) -> bool:
        return bool(jax.tree.leaves(self.rule.init())) or any(read_by(self.rule, source))

    @property
    def has_constant_rate(self) -> bool:
        """Whether every gradient gets the same factor."""
        rate = self.learning_rate
        is_constant = isinstance(rate, Constant) or not isinstance(rate, AbstractRule)
        return is_constant and self.clip_norm is None

    @property
    def is_plain(self) -> bool:
        """Whether `update` is x ← x − learning_rate·gradient, and nothing else is kept."""
        return False

    @property
    def decays_weights(self) -> bool:
        """Whether the weights may move with no gradient. If not, `predict` has less to follow."""
        return self.reads("x")

    @property
    def ringing_steps(self) -> Scalar | float:
        """For how many steps an oscillation lasts. Compression has to resolve it for that long."""
        return LONGEST_RINGING

    @property
    def amplification(self) -> Scalar | float:
        """How much further a lasting gradient moves the weights than it would in plain SGD."""
        return 1.0

    @property
    def without_average(self) -> AbstractOptimiser:
        """The part of this optimiser that decides its stability."""
        return self

    def reads(self, argument: str) -> bool:
        """Whether `update` makes any use of "step", or of "x" or a buffer that starts at x."""
        one = jnp.ones(())

        def update(x: Array = one, step: Scalar = one) -> tuple[Array, Buffers]:
            return self.update(x, self.init(x), one, one, step)

        return uses_input(lambda value: update(**{argument: value}), one)

    def initial_vectors(self, x: Array) -> list[Array]:
        """The weights and then the buffers, as the flat list in which the engines hold them."""
        buffers = jax.tree.leaves(self.init(x))
        if any(jnp.shape(buffer) != jnp.shape(x) for buffer in buffers):
            raise ValueError(f"Each buffer of {type(self).__name__} must have the weights' shape.")
        return [x, *(jnp.asarray(buffer, x.dtype) for buffer in buffers)]

    def changes(
        self, vectors: list[Array], gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> list[Array]:
        """`update`, on such a list."""
        x, buffers = self._unflattened(vectors)
        changes = self.update(x, buffers, gradient, learning_rate, step)
        if jax.tree.structure(changes) != jax.tree.structure((x, buffers)):
            raise ValueError(
                f"{type(self).__name__}.update must return the change in x, and the changes in the "
                "buffers in the structure that `init` gives them."
            )
        return [jnp.broadcast_to(change, x.shape) for change in jax.tree.leaves(changes)]

    def reported_vector(self, vectors: list[Array]) -> Array:
        """`reported`, on such a list."""
        return self.reported(*self._unflattened(vectors))

    def _unflattened(self, vectors: list[Array]) -> tuple[Array, Buffers]:
        x, *buffers = vectors
        return x, jax.tree.unflatten(jax.tree.structure(self.init(x)), buffers)


AnyRule = AbstractRule | AbstractOptimiser
"""What the verbs take. A bare rule is plain SGD with that step size."""
