"""Short descriptions of a sweep's inputs, which change when its results would."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from hdline.losses import AbstractLoss
from hdline.losses.law import Gaussian
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems import DataProblem
from hdline.problems.modes import Modes
from hdline.problems.observables import Batch, Observables
from hdline.problems.sources import GaussianSource
from hdline.results import Curve, Status
from hdline.support.failures import is_transient
from hdline.support.internals import nested_jaxprs
from hdline.sweeps.grid import Grid, Group
from hdline.tuning.objectives import POINTS


class WatchedGrid(Grid):
    """Remembers what each group was built from, since the caller's functions may be edited."""

    @functools.cached_property
    def _digests(self) -> dict[int, int]:
        return {}

    def build(self, group: int) -> Group:
        built = super().build(group)
        facts = traits(built), _training_code(built.problem.loss, built.rule)
        self._digests[group] = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])
        return built

    def digests(self, cells: np.ndarray) -> np.ndarray:
        """A number for each cell, which is zero if it cannot be built."""
        groups, index = np.unique(cells // self.group_size, return_inverse=True)
        for group in groups:
            if group not in self._digests:
                try:
                    self.build(group)
                except Exception as error:
                    if is_transient(error):
                        raise
                    self._digests[group] = 0
        return np.array([self._digests[group] for group in groups], np.int64)[index]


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


def objective_code(objective: Callable[[Curve], Any]) -> str:
    def score(values: jax.Array) -> Any:
        curves = dict.fromkeys((field.name for field in dataclasses.fields(Curve)), values)
        return objective(Curve(**curves | {"statistics": {}, "modes": None, "status": Status.ok}))  # pyright: ignore[reportArgumentType]

    return _code(jax.jit(score), jnp.ones(POINTS + 1))


def _training_code(loss: AbstractLoss, rule: AnyRule) -> str:
    arrays, static = eqx.partition((loss, rule), eqx.is_array)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (arrays, jnp.ones(())))
    leaves, structure = jax.tree.flatten((shapes, static))
    return _code_for(tuple(leaves), structure)


@functools.lru_cache(64)
def _code_for(leaves: tuple[Any, ...], structure: Any) -> str:
    shapes, static = jax.tree.unflatten(structure, leaves)

    def step(arrays: Any, x: jax.Array) -> Any:
        loss, rule = eqx.combine(arrays, static)
        optimiser, law = as_optimiser(rule), Gaussian(x, x, x, x, x)
        source = GaussianSource(loss=loss, modes=Modes(x, x, x, x), noise_std=x, d=x, batch_size=x)
        rule, obs, vectors = (
            optimiser.rule,
            Observables(source, lambda *_: x, x),
            optimiser.initial_vectors(x),
        )
        update = optimiser.changes(vectors, x, x, x), optimiser.reported_vector(vectors)
        means = loss.risk(law), loss.fisher(law), loss.slope(x, x, x, x)
        return means, update, optimiser.decide(rule.init(), None, obs, Batch(x, lambda: x), x)

    return _code(jax.jit(step), *shapes)


def _code(function: Any, *arguments: Any) -> str:
    """What a JAX function computes, with the values of everything that it closes over."""
    traced = function.trace(*arguments)
    digest = hashlib.sha256(traced.lower().as_text().encode())
    # The text leaves the large constants out.
    for values in (
        x for inner in nested_jaxprs(traced.jaxpr) for x in getattr(inner, "consts", ())
    ):
        is_key = jnp.issubdtype(jnp.result_type(values), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(values) if is_key else values).tobytes())
    return digest.hexdigest()
