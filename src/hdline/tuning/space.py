"""The coordinates in which a rule is tuned, and where in them to start looking."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.stats import qmc

from hdline.checks import FRACTION, NON_NEGATIVE, POSITIVE, parameters
from hdline.problems.model import Model
from hdline.problems.source import Source
from hdline.rules import AbstractRule

Bounds = Mapping[str, tuple[float | None, float | None]]

_BEYOND_STARTS = np.log(1e7)
"""How far past the range of its starts a field may move, unless the user bounds it."""


class Scales(NamedTuple):
    """A problem's own units, which make the search the same in any of the user's."""

    step_size: Any
    distance: Any
    excess_risk: Any


@eqx.filter_jit
def scales_of(source: Source, horizon: Array) -> Scales:
    model = Model(source)
    unit, (lam, _, error, _) = model.setting.eigenvalue_unit, model.modes
    stable = model.threshold() * unit
    stable = jnp.where(stable < jnp.inf, stable, 1)
    # Only the error that training can reach within the horizon counts.
    reachable = jnp.sum(error**2 * -jnp.expm1(-2 * stable * lam * horizon))
    distance_sq = model.setting.square_unit * jnp.where(reachable > 0, reachable, 1)
    return Scales(stable / unit, jnp.sqrt(distance_sq), model.setting.loss.excess_risk(model.start))


class Field(NamedTuple):
    """A field being tuned. Its coordinates are logarithms, unless it may be negative."""

    name: str
    shape: tuple[int, ...]
    unit: str | None
    is_logarithmic: bool

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def get(self, rule: AbstractRule) -> Any:
        return functools.reduce(getattr, self.name.split("."), rule)

    def encode(self, value: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(value) if self.is_logarithmic else np.asarray(value, float)

    def decode(self, x: Any) -> Any:
        return (np if isinstance(x, np.ndarray) else jnp).exp(x) if self.is_logarithmic else x


def with_values(rule: AbstractRule, fields: Sequence[Field], x: Any) -> AbstractRule:
    """The rule at the coordinates x."""
    values, first = [], 0
    for field in fields:
        value = field.decode(x[first : first + field.size]).reshape(field.shape)
        values.append(jnp.sort(value) if field.unit == "time" and field.shape else value)
        first += field.size
    return eqx.tree_at(lambda rule: [field.get(rule) for field in fields], rule, values)


class Space:
    """A box of coordinates for the rule's free fields."""

    def __init__(
        self,
        rule: AbstractRule,
        scales: Sequence[Scales],
        horizon: float,
        frozen: Iterable[str],
        bounds: Bounds,
        largest_step_size: float,
    ) -> None:
        known = {name: (value, metadata) for name, value, metadata in parameters(rule)}
        frozen = [frozen] if isinstance(frozen, str) else frozen
        if not isinstance(frozen, Iterable) or not isinstance(bounds, Mapping):
            raise ValueError("frozen must list names of fields, and bounds map them to pairs.")
        frozen = list(frozen)
        for name in (*frozen, *bounds):
            if str(name) not in known:
                choices = f"Its fields are {', '.join(known)}." if known else "It has none."
                raise ValueError(f"{type(rule).__name__} has no field {name!r}. {choices}")
        if both := set(frozen) & set(bounds):
            raise ValueError(f"{both.pop()!r} cannot be both frozen and bounded.")
        pinned = {
            metadata["unit"]: value for name, (value, metadata) in known.items() if name in frozen
        }
        ranges = _likely_ranges(scales, horizon, pinned)
        fields, boxes, self._likely, self.bounded = [], [], [], {}
        for name, (value, metadata) in known.items():
            if name in frozen or not metadata["tunable"]:
                continue
            domain = metadata["domain"]
            logarithmic = domain in (POSITIVE, NON_NEGATIVE, FRACTION)
            field = Field(name, value.shape, metadata["unit"], logarithmic)
            likely = field.encode(ranges.get(field.unit, _around(field, np.asarray(value))))
            ceiling = largest_step_size if field.unit == "step_size" else np.inf
            limits = _limits(field, bounds.get(name), 1.0 if domain is FRACTION else ceiling)
            margin = _BEYOND_STARTS if logarithmic else 100 * np.ptp(likely)
            likely = _moved_inside(likely, limits)
            fields.append(field)
            self._likely.append(likely)
            self.bounded[name] = np.isfinite(limits)
            box = np.where(np.isfinite(limits), limits, likely + np.array([-margin, margin]))
            boxes += [box] * field.size
        if not fields:
            raise ValueError(f"{type(rule).__name__} has no field left to tune.")
        self.fields, self.horizon = tuple(fields), horizon
        self.low, self.high = np.transpose(boxes)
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
    scales: Sequence[Scales], horizon: float, pinned: Mapping[str | None, Any]
) -> dict[str | None, np.ndarray]:
    """Where good values of each unit usually lie. `pinned` holds the frozen fields by unit."""
    step_size, distance, _ = np.array(scales, float).T
    steps = [min(1e-2, 1 / horizon) * step_size, 4 * step_size]
    distances = [distance / 50, 50 * distance]
    gradients = [distance / step_size / 50, 200 * distance / step_size]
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
    }
    return {unit: np.array([np.min(values), np.max(values)]) for unit, values in ranges.items()}


def _around(field: Field, value: np.ndarray) -> np.ndarray:
    size = np.abs(value).max() or 1.0
    return size * np.array([1 / 30, 30] if field.is_logarithmic else [-3, 3])


def _limits(field: Field, bound: Any, ceiling: float) -> np.ndarray:
    """The coordinates of a field's bounds, which are infinite where it has none."""
    floor = 0.0 if field.is_logarithmic else -np.inf
    try:
        low, high = (None, None) if bound is None else bound
        low, high = float(floor if low is None else low), float(ceiling if high is None else high)
    except (TypeError, ValueError):
        low = high = np.nan
    if not floor <= low < high:
        raise ValueError(
            f"bounds[{field.name!r}] must be a pair with {floor:g} ≤ low < high, but it is "
            f"{bound!r}. Use None for an open end, or `frozen` to fix a field."
        )
    if low >= ceiling:
        raise ValueError(f"{field.name} must stay below {ceiling:g}, but its bounds are {bound!r}.")
    return field.encode([low, min(high, ceiling)])


def _moved_inside(likely: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The part of a range within the limits, or as much of one as fits against the nearer."""
    if likely[1] <= limits[0] or likely[0] >= limits[1]:
        likely = likely + max(limits[0] - likely[0], 0) - max(likely[1] - limits[1], 0)
    return np.clip(likely, *limits)
