"""The fields that `tune` moves, and their coordinates."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from hdline.optimisers import AnyRule
from hdline.optimisers.base import LONGEST_RINGING
from hdline.support.checks import is_off, parameters
from hdline.support.numerics import epsilon

Bounds = Mapping[str, tuple[float | None, float | None]]


class Field(NamedTuple):
    """A field being tuned, and the `scale` of its coordinates.

    They are logarithms, unless it may be negative. For a momentum or decay m they are the logarithm
    of its memory 1/(1 − m).
    """

    name: str
    shape: tuple[int, ...]
    unit: str | None
    scale: Literal["linear", "log", "complement"]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def get(self, rule: AnyRule) -> Any:
        return functools.reduce(getattr, self.name.split("."), rule)

    def encode(self, value: Any) -> np.ndarray:
        value = np.asarray(value, float)
        with np.errstate(divide="ignore"):
            if self.scale == "complement":
                return -np.log1p(-value)
            return np.log(value) if self.scale == "log" else value

    def decode(self, x: Any) -> Any:
        xp = jnp if isinstance(x, jax.Array) else np
        if self.scale == "complement":
            return -xp.expm1(-x)
        return xp.exp(x) if self.scale == "log" else x


def free_fields(rule: AnyRule, frozen: Iterable[str], bounds: Bounds) -> list[str]:
    """The names of the fields to tune."""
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
    free = [
        name
        for name, (value, metadata) in known.items()
        if metadata["tunable"] and name not in frozen and (name in bounds or not is_off(value))
    ]
    if not free:
        raise ValueError(f"{type(rule).__name__} has no field left to tune.")
    return free


def with_most_momentum(rule: AnyRule, free: list[str], bounds: Bounds) -> AnyRule:
    """The rule with each momentum that is being tuned as high as the search may take it."""
    for name, value, metadata in parameters(rule):
        if name in free and metadata["unit"] == "momentum":
            field = Field(name, np.shape(value), "momentum", "complement")
            rule = with_values(rule, [field], limits_of(field, bounds.get(name), value, np.inf)[1:])
    return rule


def with_values(rule: AnyRule, fields: Sequence[Field], x: Any) -> AnyRule:
    """The rule at the coordinates x."""
    values, first = [], 0
    for field in fields:
        value = field.decode(x[first : first + field.size]).reshape(field.shape)
        values.append(jnp.sort(value) if field.unit == "time" and field.shape else value)
        first += field.size
    return eqx.tree_at(lambda rule: [field.get(rule) for field in fields], rule, values)


def limits_of(field: Field, bound: Any, given: Any, ceiling: float) -> np.ndarray:
    """The coordinates of a field's bounds, which are infinite where it has none."""
    floor, usual = -np.inf if field.scale == "linear" else 0.0, ceiling
    if field.scale == "complement":
        ceiling = usual = 1 - 4 * epsilon()
    if field.unit == "momentum":
        usual = max(1 - 1 / LONGEST_RINGING, float(np.max(given)))
    try:
        low, high = (None, None) if bound is None else bound
        low, high = float(floor if low is None else low), float(usual if high is None else high)
    except TypeError, ValueError:
        low = high = np.nan
    if not floor <= low < high:
        raise ValueError(
            f"bounds[{field.name!r}] must be a pair with {floor:g} ≤ low < high, but it is "
            f"{bound!r}. Use None for an open end, or `frozen` to fix a field."
        )
    if low >= ceiling:
        raise ValueError(f"{field.name} must stay below {ceiling:g}, but its bounds are {bound!r}.")
    return field.encode([low, min(high, ceiling)])
