"""The values that arguments may take.

A bad concrete value raises a `ValueError`. A bad traced value cannot, so the same test returns a
flag, which the engines turn into the status `invalid`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from hdline.support.numerics import is_double, is_traced

MAX_TIMES, MAX_SAVED_VALUES = 10**7, 10**8

Parameter = Any
"""A field that is given as any number or array, and held as an array of floats."""
Requirements = Mapping[str, Bool[Array, ""] | bool]
"""Conditions that must hold, keyed by the message to give if one does not."""


class Domain(NamedTuple):
    description: str
    contains: Callable[[Any], Any]


FINITE = Domain("finite", lambda x: abs(x) < np.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
FRACTION = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
BELOW_ONE = Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))
COUNT = Domain("a whole number of at least 1", lambda x: (x >= 1) & (x < np.inf) & (x % 1 == 0))
SEED = Domain("a whole number from 0 to 2³² − 1", lambda x: (x >= 0) & (x < 2**32) & (x % 1 == 0))


def as_floats(value: Any, name: str = "a parameter") -> Array:
    """An array of JAX's default float, which stays concrete even inside `jit`."""
    dtype = jnp.result_type(float)
    if is_traced(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        return jax.device_put(as_real(name, value).astype(dtype))


def as_argument(value: Any) -> Any:
    """The same for a checked value on its way into `jit`, which moves it to the device faster."""
    if isinstance(value, jax.Array) or is_traced(value):
        return as_floats(value)
    return np.asarray(value, np.float64 if is_double() else np.float32)


def as_real(name: str, value: Any, kinds: str = "iuf") -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array of real numbers.") from None
    if array.dtype.kind == "V" and jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32)  # NumPy does not count bfloat16 and its kin as floats.
    if array.dtype.kind not in kinds:
        raise ValueError(f"{name} must hold real numbers, but got {value!r:.60}.")
    return array


def check(name: str, value: Any, domain: Domain) -> Array | bool:
    """Raise if a concrete value is outside the domain; say whether a traced one is inside."""
    if is_traced(value):
        return jnp.all(domain.contains(jnp.asarray(value)))
    array = as_real(name, value)
    if array.ndim == 0 and domain.contains(array.item()):
        return True
    with np.errstate(invalid="ignore"):
        inside = domain.contains(array)
    if not inside.all():
        index = np.unravel_index(np.argmin(inside), array.shape)
        where = f"{name}[{', '.join(map(str, index))}]" if index else "it"
        raise ValueError(f"{name} must be {domain.description}, but {where} is {array[index]}.")
    return True


def check_scalar(name: str, value: Any, domain: Domain) -> Array | bool:
    if not isinstance(value, int | float) and np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a single number, but it has shape {np.shape(value)}. "
            "In Python, jax.vmap tries several at once."
        )
    return check(name, value, domain)


def check_count(name: str, value: Any, limit: float = np.inf) -> int:
    """A concrete whole number that sets the shape of an array."""
    if is_traced(value):
        raise ValueError(f"{name} sets the shape of an array, so it cannot be traced.")
    check_scalar(name, value, COUNT)
    if value > limit:
        raise ValueError(f"{name} must be at most {limit:,.0f}, but it is {value:,.0f}.")
    return int(value)


def check_times(times: Any, name: str = "times") -> Array | bool:
    """Save times are a non-empty, sorted vector of non-negative numbers."""
    check_count(f"the number of {name}", max(getattr(times, "size", 1), 1), MAX_TIMES)
    inside = check(name, times, NON_NEGATIVE)
    times = jnp.asarray(times) if is_traced(times) else np.asarray(times)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(f"{name} must be a non-empty vector, but it has shape {times.shape}.")
    return inside & check_sorted(name, times)


def check_sorted(name: str, values: Any) -> Array | bool:
    if is_traced(values):
        return jnp.all(values[1:] >= values[:-1])
    values = np.asarray(values)
    for i in np.flatnonzero(values[1:] < values[:-1]):
        raise ValueError(
            f"{name} must be sorted in increasing order, but {name}[{i + 1}] = {values[i + 1]} "
            f"comes after {name}[{i}] = {values[i]}."
        )
    return True


def check_type(name: str, value: Any, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be something like {example}, but it is {value!r:.60}.")


def parameter(
    domain: Domain | None = None,
    *,
    unit: str | None = None,
    vector: bool = False,
    tunable: bool = True,
    optional: bool = False,
    **options: Any,
) -> Any:
    """A numeric field of a rule, optimiser or loss: an array leaf, checked against `domain`.

    `unit` tells `tune` where to look for a good value. It is "step_size", "distance", "gradient",
    "time" or "rate"; or in a training loop's terms "learning_rate", "steps", "weight_decay",
    "gradient_norm", "momentum" or "decay". Without one, `tune` searches around the given value. The
    last two lie from 0 to below 1, and any other field is positive unless `domain` says otherwise.

    A field that is not `tunable` is always frozen. An `optional` field may be a plain zero, which
    switches its feature off: see `is_off`. `options` go to `equinox.field`.
    """
    domain = domain or (BELOW_ONE if unit in ("momentum", "decay") else POSITIVE)
    metadata = {"domain": domain, "unit": unit, "vector": vector, "tunable": tunable}
    options.setdefault("converter", _off_or_floats if optional else as_floats)
    return eqx.field(metadata=metadata, **options)


class Off(float):
    """A zero that is no leaf of a pytree, so that `jit` and `vmap` leave it a known zero.

    Each field has one of its own, since `eqx.tree_at` tells fields apart by identity.
    """


jax.tree_util.register_pytree_node(Off, lambda _: ((), None), lambda *_: Off())


def _off_or_floats(value: Any) -> Array | float:
    return Off() if is_off(value) else as_floats(value)


def is_off(value: Parameter) -> bool:
    """Whether an optional field is a plain zero. That is known while compiling, so it is free."""
    return isinstance(value, int | float) and value == 0


def parameters(module: Any) -> Iterator[tuple[str, Parameter, Mapping[str, Any]]]:
    """The dotted name, value and metadata of each `parameter` in a module and those it holds."""
    for field in dataclasses.fields(module):
        value = getattr(module, field.name)
        if isinstance(value, eqx.Module):
            for name, inner, metadata in parameters(value):
                yield f"{field.name}.{name}", inner, metadata
        elif "domain" in field.metadata:
            yield field.name, value, field.metadata


def check_parameters(module: Any, *, allow_batch: bool = False) -> Array | bool:
    """Check every `parameter` of a module. A batch of values is allowed until the module is run."""
    inside = True
    for name, value, metadata in parameters(module):
        test = check if allow_batch or metadata["vector"] else check_scalar
        inside &= test(f"{type(module).__name__}'s {name}", value, metadata["domain"])
    return inside


def all_met(requirements: Requirements) -> Bool[Array, ""]:
    # On a GPU, `jnp.all` of a stack would be a kernel of its own in every step.
    return functools.reduce(jnp.logical_and, requirements.values(), jnp.asarray(True))


def enforce(requirements: Requirements) -> None:
    """Raise for the first concrete requirement that is not met."""
    for message, met in requirements.items():
        if not is_traced(met) and not np.asarray(met).all():
            raise ValueError(message)
