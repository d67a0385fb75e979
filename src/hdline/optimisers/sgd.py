"""SGD with momentum, weight decay and averaging."""

import dataclasses
from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hdline.optimisers.averages import AbstractAverage, TailAverage
from hdline.optimisers.base import AbstractOptimiser, AnyRule, Buffers
from hdline.problems.sources import AbstractSource
from hdline.support.checks import (
    NON_NEGATIVE,
    POSITIVE,
    Off,
    Parameter,
    as_floats,
    check,
    check_type,
    is_off,
    parameter,
)
from hdline.support.numerics import Scalar, is_traced


def _as_clip(value: object) -> Array | float:
    """None is the way to say no clipping. A zero would stop all training."""
    if value is None or isinstance(value, Off):
        return Off()
    check("clip", value, POSITIVE)
    return as_floats(value, "clip")


@final
class SGD(AbstractOptimiser):
    """SGD as PyTorch and Optax define it. For the mean gradient ḡ and the learning rate η:

        g = ḡ·min(1, clip/‖ḡ‖) + weight_decay·x
        y ← momentum·y + g
        x ← x − η·y, or with `nesterov`, x ← x − η·(g + momentum·y)

    The reported risk has no penalty for the weights' size, and a rule is fed the clipped ḡ alone.
    With an `average`, such as `Ema(0.999)` or `TailAverage()`, the risk is the averaged weights'.
    """

    momentum: Parameter = parameter(unit="momentum", optional=True, default=0.0)
    nesterov: bool = eqx.field(static=True, default=False)
    weight_decay: Parameter = parameter(
        NON_NEGATIVE, unit="weight_decay", optional=True, default=0.0
    )
    clip: Parameter = parameter(
        NON_NEGATIVE, unit="gradient_norm", optional=True, default=None, converter=_as_clip
    )
    average: AbstractAverage | None = eqx.field(default=None, kw_only=True)

    is_known_linear: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_type("nesterov", self.nesterov, bool, "True")
        check_type("average", self.average, AbstractAverage | None, "hd.Ema(0.999)")

    def init(self, x: Array) -> Buffers:
        velocity = None if is_off(self.momentum) else jnp.zeros_like(x)
        return velocity, None if self.average is None else x

    def update(
        self, x: Array, buffers: Buffers, gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> tuple[Array, Buffers]:
        (velocity, mean), velocity_change, mean_change = buffers, None, None
        if not is_off(self.weight_decay):
            gradient = gradient + self.weight_decay * x
        if velocity is not None:
            velocity_change = gradient - (1 - self.momentum) * velocity
            velocity = velocity + velocity_change
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        change = -learning_rate * gradient
        if self.average is not None:
            mean_change = self.average.weight(step) * (x - mean + change)
        return change, (velocity_change, mean_change)

    def reported(self, x: Array, buffers: Buffers) -> Array:
        return x if self.average is None else buffers[1]

    def limit(self, has_steps: bool) -> AbstractOptimiser:
        """Momentum's memory lasts a fixed count of steps, and so no time. Only its gain is left."""
        if not has_steps and self.average is not None and not self._averages_everything:
            raise ValueError(
                f"This {type(self.average).__name__} counts steps, so it has no limit on a "
                "continuous spectrum. Give the problem a finite d, or use TailAverage(0)."
            )
        if is_off(self.momentum):
            return self
        rest = dataclasses.replace(self, momentum=0.0)
        return _Amplified(self.learning_rate, inner=rest, gain=self.amplification)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Float[Array, " breaks"] | None:
        breaks = super().breaks(horizon, source)
        if not isinstance(self.average, TailAverage) or source.d is None:
            return breaks
        # The weight falls as 1/(steps since the start). One long solver step would miss all of
        # that fall, so the solver stops at growing distances from the start.
        since = jnp.append(0, 8.0 ** jnp.arange(18))
        own = source.time_of(self.average.start_step + since)
        return own if breaks is None else jnp.append(breaks, own)

    @property
    def clip_norm(self) -> Scalar | float | None:
        return None if is_off(self.clip) else self.clip

    @property
    def is_plain(self) -> bool:
        return is_off(self.momentum) and is_off(self.weight_decay) and self.average is None

    @property
    def decays_weights(self) -> bool:
        return not is_off(self.weight_decay)

    @property
    def ringing_steps(self) -> Scalar | float:
        return 0.0 if is_off(self.momentum) else self.amplification

    @property
    def amplification(self) -> Scalar | float:
        return 1 / (1 - self.momentum)

    @property
    def without_average(self) -> AbstractOptimiser:
        return self if self.average is None else dataclasses.replace(self, average=None)

    @property
    def _averages_everything(self) -> bool:
        if not isinstance(self.average, TailAverage):
            return False
        return is_traced(self.average) or not np.asarray(self.average.start_step).any()


@final
class _Amplified(AbstractOptimiser):
    """An optimiser run at `gain` times its learning rate."""

    inner: SGD = eqx.field(kw_only=True)
    gain: Scalar | float = eqx.field(kw_only=True)

    is_known_linear: ClassVar[bool] = True

    def init(self, x: Array) -> Buffers:
        return self.inner.init(x)

    def update(
        self, x: Array, buffers: Buffers, gradient: Array, learning_rate: Scalar, step: Scalar
    ) -> tuple[Array, Buffers]:
        return self.inner.update(x, buffers, gradient, self.gain * learning_rate, step)

    def reported(self, x: Array, buffers: Buffers) -> Array:
        return self.inner.reported(x, buffers)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Float[Array, " breaks"] | None:
        return self.inner.breaks(horizon, source)

    @property
    def clip_norm(self) -> Scalar | float | None:
        return self.inner.clip_norm

    @property
    def decays_weights(self) -> bool:
        return self.inner.decays_weights

    @property
    def without_average(self) -> AbstractOptimiser:
        return dataclasses.replace(self, inner=self.inner.without_average)


def as_optimiser(rule: AnyRule) -> AbstractOptimiser:
    return rule if isinstance(rule, AbstractOptimiser) else SGD(rule)
