"""Ready-made schedules. Each is a rule whose fields can be tuned, and a function of t."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from hdline.problems.observables import Observables
from hdline.problems.sources import AbstractSource
from hdline.rules import AbstractRule, AbstractSchedule, Constant, Schedule
from hdline.rules.breaks import find_breaks
from hdline.rules.schedule import as_function
from hdline.support.checks import NON_NEGATIVE, Parameter, check_count, check_sorted, parameter
from hdline.support.numerics import Scalar, epsilon, ratio

__all__ = [
    "Cosine",
    "FreeForm",
    "FromOptax",
    "Linear",
    "Piecewise",
    "PowerDecay",
    "Warmup",
    "WarmupStableDecay",
]

Breaks = Float[Array, " breaks"]
MAX_KNOTS = 1024


def _progress(t: Scalar, duration: Scalar) -> Scalar:
    """Rises from 0 at t = 0 to 1 at `duration`, which may be zero."""
    return jnp.where(t >= duration, 1, jnp.where(t < 0, 0, ratio(t, duration)))


@final
class Cosine(AbstractSchedule):
    """Half a cosine from `peak` to `final` over `duration`, and `final` after that."""

    peak: Parameter = parameter(NON_NEGATIVE, unit="step_size")
    duration: Parameter = parameter(unit="time")
    final: Parameter = parameter(NON_NEGATIVE, unit="step_size", default=0.0)

    def __call__(self, t: Scalar) -> Scalar:
        remaining = jnp.sin(jnp.pi / 2 * (1 - _progress(t, self.duration))) ** 2
        return self.peak * remaining + self.final * (1 - remaining)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return self.duration[None]


@final
class Linear(AbstractSchedule):
    """A straight line from `peak` to `final` over `duration`, and `final` after that."""

    peak: Parameter = parameter(NON_NEGATIVE, unit="step_size")
    duration: Parameter = parameter(unit="time")
    final: Parameter = parameter(NON_NEGATIVE, unit="step_size", default=0.0)

    def __call__(self, t: Scalar) -> Scalar:
        done = _progress(t, self.duration)
        return self.peak * (1 - done) + self.final * done

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return self.duration[None]


@final
class PowerDecay(AbstractSchedule):
    """γ = peak·(1 + t/timescale)^(−exponent)."""

    peak: Parameter = parameter(NON_NEGATIVE, unit="step_size")
    timescale: Parameter = parameter(unit="time", default=1.0)
    exponent: Parameter = parameter(NON_NEGATIVE, default=0.5)

    def __call__(self, t: Scalar) -> Scalar:
        return self.peak * (1 + t / self.timescale) ** -self.exponent


@final
class WarmupStableDecay(AbstractSchedule):
    """Linearly up to `peak`, level, and linearly down to `final`, for the three given durations."""

    peak: Parameter = parameter(NON_NEGATIVE, unit="step_size")
    warmup: Parameter = parameter(NON_NEGATIVE, unit="time")
    stable: Parameter = parameter(NON_NEGATIVE, unit="time")
    decay: Parameter = parameter(NON_NEGATIVE, unit="time")
    final: Parameter = parameter(NON_NEGATIVE, unit="step_size", default=0.0)

    def __call__(self, t: Scalar) -> Scalar:
        done = _progress(t - (self.warmup + self.stable), self.decay)
        return _progress(t, self.warmup) * (self.peak * (1 - done) + self.final * done)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return jnp.cumsum(jnp.stack([self.warmup, self.stable, self.decay]))


def _as_schedule(schedule: Any) -> AbstractSchedule:
    if isinstance(schedule, AbstractSchedule):
        return schedule
    if isinstance(schedule, AbstractRule):
        raise TypeError(f"Warmup needs a number or a function of t, not {type(schedule).__name__}.")
    return Schedule(schedule) if callable(schedule) else Constant(schedule)


@final
class Warmup(AbstractSchedule):
    """A schedule, or a constant step size, times a ramp from 0 to 1 that lasts `duration`."""

    schedule: AbstractSchedule = eqx.field(converter=_as_schedule)
    duration: Parameter = parameter(NON_NEGATIVE, unit="time")

    def __call__(self, t: Scalar) -> Scalar:
        return _progress(t, self.duration) * self.schedule(t)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        inner = self.schedule.breaks(horizon, source)
        return self.duration[None] if inner is None else jnp.append(inner, self.duration)


@final
class Piecewise(AbstractSchedule):
    """Constant `values`, moving on to the next as t reaches each of the `switch_times`."""

    values: Parameter = parameter(NON_NEGATIVE, unit="step_size", vector=True)
    switch_times: Parameter = parameter(unit="time", vector=True)

    def __check_init__(self) -> None:
        shapes = self.values.shape, self.switch_times.shape
        if len(shapes[1]) != 1 or shapes[1] == (0,) or shapes[0] != (shapes[1][0] + 1,):
            raise ValueError(
                "Piecewise needs a vector of switch_times and one more of values, "
                f"but their shapes are {shapes[1]} and {shapes[0]}."
            )
        check_sorted("switch_times", self.switch_times)

    def __call__(self, t: Scalar) -> Scalar:
        return self.values[jnp.sum(jnp.asarray(t)[..., None] >= self.switch_times, axis=-1)]

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return self.switch_times


@final
class FreeForm(AbstractSchedule):
    """Straight lines through `values`, at knots spaced evenly in log(1 + t) up to `horizon`.

    Tuning moves the values and not the horizon. `FreeForm.flat` is a place to start.
    """

    values: Parameter = parameter(NON_NEGATIVE, unit="step_size", vector=True)
    horizon: Parameter = parameter(unit="time", tunable=False)

    def __check_init__(self) -> None:
        if self.values.ndim != 1 or not 2 <= self.values.size <= MAX_KNOTS:
            raise ValueError(
                f"FreeForm's values must be a vector of 2 to {MAX_KNOTS} numbers, "
                f"but it has shape {self.values.shape}."
            )

    @classmethod
    def flat(cls, horizon: ArrayLike, knots: int = 32, step_size: float = 1.0) -> FreeForm:
        return cls(np.full(check_count("knots", knots, MAX_KNOTS), step_size), horizon)

    @property
    def knots(self) -> Float[Array, " knots"]:
        inner = jnp.expm1(jnp.linspace(0, 1, self.values.size)[:-1] * jnp.log1p(self.horizon))
        return jnp.append(inner, self.horizon)

    def __call__(self, t: Scalar) -> Scalar:
        # A sum of tents has no search in it, and its transpose no scatter.
        knots, t = self.knots, jnp.asarray(t)[..., None]
        done = _progress(t - knots[:-1], jnp.diff(knots))
        ones = jnp.ones_like(t, float)
        tents = jnp.concatenate([ones, done], -1) - jnp.concatenate([done, 0 * ones], -1)
        return jnp.sum(tents * self.values, axis=-1)

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return self.knots[1:]


@final
class FromOptax(AbstractRule):
    """An Optax schedule in its own units: the learning rate on the mean gradient, by step count."""

    schedule: Callable[[Scalar], Any] = eqx.field(converter=as_function)

    def choose(self, state: Any, peak: Any, obs: Observables) -> Scalar:
        return self._learning_rate(obs.step) / obs.source.step_length

    def breaks(self, horizon: Scalar, source: AbstractSource) -> Breaks:
        return find_breaks(lambda t: self._learning_rate(t / source.step_length), horizon)

    def _learning_rate(self, step: Scalar) -> Scalar:
        """The schedule sees whole counts. Between them, a trend is followed and a jump is kept."""
        fixed = jax.lax.stop_gradient(step)
        # A step worked out from t may fall just short of its whole number.
        count = jnp.minimum(jnp.floor(fixed * (1 + 4 * epsilon())), jnp.ceil(fixed))
        stride = jnp.ceil(1e-4 * count + 0.5)  # Wide enough for the trend to outweigh rounding.
        before, now, after = (
            self.schedule(jnp.maximum(count + offset, 0).astype(int))
            for offset in (-stride, 0, stride)
        )
        behind, ahead = jnp.nan_to_num(now - before), jnp.nan_to_num(after - now)
        trend = jnp.where(abs(behind) < abs(ahead), behind, ahead) * (
            jnp.sign(behind) == jnp.sign(ahead)
        )
        return now + (step - count) * trend / stride
