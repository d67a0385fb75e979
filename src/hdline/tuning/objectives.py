"""What `tune` can minimise. The built-in scores are logarithms, so differences are relative."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hdline.results import Curve
from hdline.support.checks import as_floats
from hdline.support.numerics import Scalar, ratio

POINTS = 200


def _log(excess_risk: Array) -> Array:
    return jnp.log(jnp.maximum(excess_risk, jnp.finfo(excess_risk.dtype).tiny))


class AbstractObjective(eqx.Module):
    description: ClassVar[str]

    @abc.abstractmethod
    def score(self, curve: Curve) -> Scalar:
        """What the search lowers."""

    def times(self, horizon: float) -> Float[np.ndarray, " times"]:
        return np.linspace(0, horizon, POINTS + 1)

    def value(self, score: np.ndarray) -> np.ndarray:
        """A score in the terms that the user asked for."""
        return score

    def worsened(self, score: float, share: float) -> float:
        """The score of a setting that is worse by this share."""
        return score + np.log1p(share)


@final
class FinalRisk(AbstractObjective):
    description: ClassVar[str] = "log of the final excess risk"
    floor: Scalar = eqx.field(converter=as_floats, default=-np.inf)
    """Lower scores are not accurate, so a problem that is there must not pull on the others."""

    def times(self, horizon: float) -> np.ndarray:
        return np.array([horizon])

    def score(self, curve: Curve) -> Scalar:
        return jnp.maximum(_log(curve.excess_risk[-1]), self.floor)


@final
class MeanLogRisk(AbstractObjective):
    description: ClassVar[str] = "mean over time of the log excess risk"

    def score(self, curve: Curve) -> Scalar:
        return jnp.mean(_log(curve.excess_risk[1:]))


@final
class TimeToTarget(AbstractObjective):
    """The time from which the excess risk stays below a target."""

    description: ClassVar[str] = "time to reach the target excess risk"
    log_target: Scalar
    focus: Scalar = eqx.field(converter=as_floats, default=0.0)
    """A time near the answer, around which to place the save times, or zero."""

    def times(self, horizon: float) -> np.ndarray:
        if float(self.focus) == 0:
            inner = np.geomspace(min(1e-2, 1e-3 * horizon), horizon, POINTS - 1)
        else:
            inner = np.linspace(0, min(2 * float(self.focus), horizon), POINTS)[1:]
        return np.concatenate([[0], inner, [horizon]])

    def score(self, curve: Curve) -> Scalar:
        above, t = _log(curve.excess_risk) - self.log_target, curve.t
        last = jnp.max(jnp.where(above[:-1] > 0, jnp.arange(len(t) - 1), 0))
        share = ratio(above[last], above[last] - above[last + 1])
        crossing = t[last] + jnp.clip(share, 0, 1) * (t[last + 1] - t[last])
        # Short of the target, the distance still to go leads the search towards it.
        shortfall = jnp.log(t[-1]) + jnp.log1p(jnp.maximum(above[-1], 0))
        return jnp.where(above[-1] > 0, shortfall, _log(crossing))

    def value(self, score: np.ndarray) -> np.ndarray:
        return np.exp(score)


@final
class TestRisk(AbstractObjective):
    description: ClassVar[str] = "held-out risk at the best stopping time"

    def times(self, horizon: float) -> np.ndarray:
        """Evenly spaced in a root of t, so that an early stop is resolved too."""
        return horizon * np.linspace(0, 1, POINTS // 2 + 1)[1:] ** 3

    def score(self, curve: Curve) -> Scalar:
        assert curve.test_risk is not None
        return jnp.min(_log(curve.test_risk))

    def value(self, score: np.ndarray) -> np.ndarray:
        return np.exp(score)


@final
class OwnObjective(AbstractObjective):
    description: ClassVar[str] = "given objective"
    function: Callable[[Curve], Any]

    def score(self, curve: Curve) -> Scalar:
        score = jnp.asarray(self.function(curve), float)
        if score.shape != ():
            raise ValueError(f"objective must give one number, but it gave shape {score.shape}.")
        return score

    def worsened(self, score: float, share: float) -> float:
        return score + share * abs(score)
