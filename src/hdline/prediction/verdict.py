"""Turn a curve that is in doubt into one that real runs have confirmed or replaced."""

from typing import Any

import jax
import numpy as np

from hdline.ode.doubt import deepest_fall
from hdline.prediction.engines import Engines
from hdline.prediction.real_start import MOST_STEPS, TOLERANCE, Effort, Estimate, real_start
from hdline.results import Curve, Readings, Status
from hdline.support.checks import as_argument

CLOSE = 0.03
"""A gap this small confirms the model, however precise the runs are."""


def estimate_at(engines: Engines, steps: np.ndarray, effort: Effort) -> Estimate | None:
    """A real start for any sorted steps. Of very many, most are interpolated."""
    chosen = _thinned(np.union1d(0, steps))
    if (estimate := real_start(engines, chosen, effort)) is None:
        return None
    after = np.searchsorted(chosen, steps)
    between = np.flatnonzero(chosen[after] != steps)
    before = after[between] - 1
    share = (steps[between] - chosen[before]) / np.diff(chosen)[before]

    def spread(values: np.ndarray) -> np.ndarray:
        """Geometrically where it can be, since risks fall exponentially."""
        result = values[after]
        low, high = values[before].T, result[between].T
        with np.errstate(all="ignore"):
            geometric, linear = low * (high / low) ** share, low + (high - low) * share
        result[between] = np.where((low > 0) & (high > 0), geometric, linear).T
        return result

    is_vouched = estimate.is_vouched[after]
    is_vouched[between] &= estimate.is_vouched[before]
    mean, error = jax.tree.map(spread, estimate[:2])
    return Estimate(mean, error, is_vouched, estimate.real_steps)


def _thinned(steps: np.ndarray) -> np.ndarray:
    """At most `MOST_STEPS`: half spread evenly, and half geometrically for the quick start."""
    if len(steps) <= MOST_STEPS:
        return steps
    even = np.linspace(0, len(steps) - 1, MOST_STEPS // 2).round().astype(int)
    early = np.searchsorted(steps, np.geomspace(steps[1], steps[-1], MOST_STEPS // 2))
    return steps[np.union1d(even, np.minimum(early, len(steps) - 1))]


def checked(model: Readings, t: Any, save_steps: Any, engines: Engines, budget: float) -> Curve:
    """The model's own curve if the runs confirm it, and else theirs."""
    steps, model = np.asarray(save_steps, float), jax.device_get(model)
    estimate = estimate_at(engines, steps, Effort(budget))
    if estimate is None:
        estimate = Estimate(model, model._replace(risk=0 * steps), steps == 0, 0)
    mean, error, is_vouched, real_steps = estimate
    readings, status = model, Status.ok
    if not (is_vouched.all() and _confirms(estimate, model)):
        # Bins leave no single modes to report.
        mean = mean._replace(modes=None if model.modes is None else np.nan * model.modes)
        has_blown_up = np.cumsum(np.isinf(np.asarray(mean.risk))) > 0
        readings = jax.tree.map(lambda x, like: x.astype(like.dtype), mean, model)
        readings = Readings(*readings).masked(has_blown_up, ~is_vouched & ~has_blown_up)
        status = Status.ok if is_vouched.all() else Status.untrusted
        status = Status.diverged if has_blown_up.any() else status
    of_runs: dict[str, Any] = {
        "real_steps": as_argument(real_steps),
        "standard_error": as_argument(np.where(is_vouched, error.risk, np.nan)),
    }
    return jax.device_put(
        Curve.of(engines.model.source, t, save_steps, readings, status, **of_runs)
    )


def _confirms(estimate: Estimate, model: Readings) -> bool:
    """Whether every gap is within the runs' own error, and that error is small."""
    excess = estimate.mean.excess_risk
    matters = np.maximum(excess, model.excess_risk) > deepest_fall() * excess[0]
    for name in ("excess_risk", "distance_sq", "test_risk", "step_size"):
        if (values := getattr(model, name)) is None:
            continue
        mean, error = getattr(estimate.mean, name), getattr(estimate.error, name)
        # Among hundreds of values, some would be three standard errors off by chance.
        allowed = np.clip(4 * error, CLOSE * mean, TOLERANCE * mean)
        with np.errstate(invalid="ignore"):
            if not np.all((np.abs(values - mean) <= allowed)[matters]):
                return False
    return bool(np.isfinite(np.stack([model.risk, excess])).all())
