"""A short description of a sweep's inputs, which changes when its results would."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np

from hdline.problems import DataProblem


def traits(thing: Any) -> Any:
    """Plain values that stand for `thing`. A function is known only by its name."""
    if isinstance(thing, DataProblem):
        eigenvalues, _, error, teacher, _, noise_std = thing.basis
        arrays = eigenvalues, error**2, teacher**2, noise_std, thing.start
        held_out = thing.test_risk()
        test = held_out and (held_out.initial, held_out.slope**2, np.diag(held_out.curvature))
        return thing.n, thing.is_limit, traits(arrays), traits(test)
    if isinstance(thing, functools.partial):
        return traits((thing.func, thing.args, thing.keywords))
    if isinstance(thing, eqx.Module):
        fields = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        return type(thing).__name__, traits(fields)
    if isinstance(thing, Mapping):
        return traits(list(thing.items()))
    if isinstance(thing, list | tuple):
        return list(map(traits, thing))
    if hasattr(thing, "dtype") and thing.dtype.kind == "f":
        # Eight digits of two sums, since another machine may round differently.
        values = np.asarray(thing, float).ravel()
        sums = np.abs(values).sum(), values @ (2 + np.cos(np.arange(values.size)))
        return thing.shape, f"{sums[0]:.7e} {sums[1]:.7e}"
    if hasattr(thing, "dtype"):
        return np.asarray(thing).tolist()
    return getattr(thing, "__qualname__", type(thing).__name__) if callable(thing) else thing
