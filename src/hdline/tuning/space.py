"""The box in which a rule is tuned, and where in it to start looking."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.stats import qmc

from hdline.dynamics.stability import threshold
from hdline.optimisers import SGD, AnyRule, as_optimiser
from hdline.problems.data.source import TableSource
from hdline.problems.sources import AbstractSource
from hdline.support.checks import BELOW_ONE, FRACTION, NON_NEGATIVE, POSITIVE, parameters
from hdline.support.numerics import Scalar
from hdline.tuning.fields import Bounds, Field, limits_of

_BEYOND_STARTS = np.log(1e7)
"""How far past the range of its starts a field may move, unless the user bounds it."""


class Scales(NamedTuple):
    """A problem's own units, which make the search the same in any of the user's."""

    step_size: Scalar
    distance: Scalar
    excess_risk: Scalar
    step_length: Scalar
    gradient_norm: Scalar
    """Of a batch's mean gradient at the start, from its noise alone."""


@eqx.filter_jit
def scales_of(source: AbstractSource, horizon: Array) -> Scales:
    source = source.rescaled()
    assert source.start is not None
    unit, (lam, _, error, _) = source.eigenvalue_unit, source.modes
    stable = source.plain_threshold if isinstance(source, TableSource) else None
    stable = (threshold(source, SGD(0.0)) if stable is None else stable) * unit
    stable = jnp.where(stable < jnp.inf, stable, 1)
    # Only the error that training can reach within the horizon counts.
    reachable = jnp.sum(error**2 * -jnp.expm1(-2 * stable * lam * horizon))
    distance = jnp.sqrt(source.square_unit * jnp.where(reachable > 0, reachable, 1))
    power = source.loss.fisher(source.start) * source.fixed_sum("count", 1) * unit
    excess_risk, length = source.loss.excess_risk(source.start), source.update_length
    return Scales(stable / unit, distance, excess_risk, length, jnp.sqrt(power / length))


class Space:
    """A box of coordinates for the rule's free fields."""

    def __init__(
        self,
        rule: AnyRule,
        scales: Sequence[Scales],
        horizon: float,
        free: list[str],
        bounds: Bounds,
        largest_step_size: float,
    ) -> None:
        known = {name: (value, metadata) for name, value, metadata in parameters(rule)}
        pinned = {data["unit"]: value for name, (value, data) in known.items() if name not in free}
        amplification = float(np.asarray(as_optimiser(rule).amplification))
        ranges = _likely_ranges(scales, horizon, pinned, amplification)
        step_length = min(float(scale.step_length) for scale in scales)
        ceilings = {
            "step_size": largest_step_size,
            "learning_rate": largest_step_size * step_length,
        }
        fields, boxes, self._likely, self.bounded = [], [], [], {}
        for name in free:
            value, metadata = known[name]
            domain = metadata["domain"]
            scale = "log" if domain in (POSITIVE, NON_NEGATIVE, FRACTION) else "linear"
            scale = "complement" if domain is BELOW_ONE else scale
            field = Field(name, np.shape(value), metadata["unit"], scale)
            likely = field.encode(ranges.get(field.unit, _around(field, np.asarray(value))))
            ceiling = 1.0 if domain is FRACTION else ceilings.get(field.unit or "", np.inf)
            limits = limits_of(field, bounds.get(name), value, ceiling)
            margin = 100 * np.ptp(likely) if scale == "linear" else _BEYOND_STARTS
            likely = _moved_inside(likely, limits)
            fields.append(field)
            self._likely.append(likely)
            self.bounded[name] = np.isfinite(limits)
            box = np.where(np.isfinite(limits), limits, likely + np.array([-margin, margin]))
            boxes += [box] * field.size
        self.fields, self.horizon = tuple(fields), horizon
        self.low, self.high = np.array(boxes)[:, 0], np.array(boxes)[:, 1]
        given = np.concatenate([field.encode(field.get(rule)).ravel() for field in fields])
        self.given = np.clip(given, self.low, self.high)

    def slices(self) -> dict[Field, slice]:
        ends = np.cumsum([field.size for field in self.fields])
        return {f: slice(end - f.size, end) for f, end in zip(self.fields, ends, strict=True)}

    def candidates(self, count: int) -> Float[np.ndarray, "count n"]:
        """The given rule, and others spread evenly over the likely ranges."""
        spread = qmc.Halton(2 * len(self.fields), scramble=False).random(count)[1:]
        levels, tilts = np.split(spread, 2, axis=1)
        columns = []
        for i, (field, (low, high)) in enumerate(zip(self.fields, self._likely, strict=True)):
            level, along = low + (high - low) * levels[:, i, None], np.linspace(0, 1, field.size)
            if field.unit == "step_size":  # From level to falling like 1/t.
                columns.append(level - tilts[:, i, None] * np.log1p(self.horizon) * along)
            elif field.unit == "time":
                columns.append(level + np.log(np.arange(1, field.size + 1) / field.size))
            else:
                columns.append(level + 0 * along)
        return np.vstack([self.given, np.clip(np.hstack(columns), self.low, self.high)])


def _likely_ranges(
    scales: Sequence[Scales], horizon: float, pinned: Mapping[str | None, Any], amplification: float
) -> dict[str | None, np.ndarray]:
    """Where good values of each unit usually lie. `pinned` holds the frozen fields by unit."""
    step_size, distance, _, step_length, gradient_norm = np.array(scales, float).T
    count = max(horizon / step_length.max(), 2)
    steps = [min(1e-2, 1 / horizon) * step_size / amplification, 4 * step_size]
    distances = [distance / 50, 50 * distance]
    gradients = [distance / step_size / 50, 200 * amplification * distance / step_size]
    # A step size is a distance over a gradient, so freezing either moves the other's range.
    if np.any(pinned.get("distance", 0)):
        gradients += [np.max(np.asarray(pinned["distance"])) / step for step in steps]
    if "gradient" in pinned:
        distances += [np.max(np.asarray(pinned["gradient"])) * step for step in steps]
    ranges = {
        "step_size": steps,
        "distance": distances,
        "gradient": gradients,
        "time": [horizon / 100, 1.5 * horizon],
        "rate": [0.1 / horizon, 3.0],
        "learning_rate": [step * step_length for step in steps],
        "steps": [count / 20, 0.9 * count],
        "weight_decay": [1e-3 / (step_size * horizon), 3 / (step_size * horizon)],
        "gradient_norm": [gradient_norm / 100, 3 * gradient_norm],
        "momentum": [0.3, 0.99],
        "decay": [1 - min(300 / count, 0.9), 1 - min(2 / count, 0.5)],
    }
    return {unit: np.array([np.min(values), np.max(values)]) for unit, values in ranges.items()}


def _around(field: Field, value: np.ndarray) -> np.ndarray:
    if field.scale == "complement":
        return np.array([0.3, 0.99])
    size = np.abs(value).max() or 1.0
    return size * np.array([1 / 30, 30] if field.scale == "log" else [-3, 3])


def _moved_inside(likely: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The part of a range within the limits, or as much of one as fits against the nearer."""
    if likely[1] <= limits[0] or likely[0] >= limits[1]:
        likely = likely + max(limits[0] - likely[0], 0) - max(likely[1] - limits[1], 0)
    return np.clip(likely, *limits)
