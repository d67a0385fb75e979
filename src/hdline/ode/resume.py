"""Continue real runs by the ODE, each from its own state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hdline.dynamics.equations import Mean, SecondMoments, pairs
from hdline.dynamics.linear import anchor_of, as_followed
from hdline.ode import doubt
from hdline.ode.follow import follow
from hdline.ode.integrate import Method
from hdline.ode.layout import Rates, State
from hdline.ode.records import Recorder
from hdline.ode.solve import causes_along, without_lost
from hdline.ode.system import System
from hdline.optimisers import AnyRule, as_optimiser
from hdline.problems.modes import Modes
from hdline.problems.sources import AbstractSource
from hdline.results import Readings, RunState
from hdline.support.checks import all_met
from hdline.support.kernels import map_wanted, program
from hdline.support.numerics import ratio

_RTOL = 1e-3
"""Each run's error is then far below the spread between runs."""


class Model(NamedTuple):
    """What the runs are continued on.

    A table's runs have a coordinate for each of its `modes`, and `places` says which of the
    source's nodes take them. Otherwise the source's modes are the runs' own coordinates.
    """

    source: AbstractSource
    rule: AnyRule
    profiles: dict[str, Array]
    modes: Modes | None = None
    places: Int[Array, "2 modes"] | None = None


@program
def resume(
    model: Model, states: RunState, wanted: Any, first: Any, steps: Any, with_doubt: Any
) -> tuple[Readings, Float[Array, "runs intervals"]]:
    """Each wanted run's readings at the `steps`, from its state at the step `first`.

    Readings that the ODE could not reach are NaN. The doubt between the steps is worked out only
    if asked for.
    """
    source = model.source.rescaled()
    system = System(source, as_optimiser(model.rule), bool(model.profiles))
    recorder = Recorder(system, model.profiles, False, None)

    def one(state: RunState) -> tuple[Readings, Array]:
        y = _state_of(system, model, state)
        met = system.requirements(source.time_of(first), y.summary)
        method, times = Method(jnp.asarray(_RTOL)), source.time_of(steps)
        path, _, met = follow(system, recorder.record, times, method, met, (first, y))
        path, lost = without_lost(system, recorder, path)
        lost |= ~all_met(met)
        doubts = jnp.zeros(len(steps) - 1)
        if not doubt.is_exact(system):
            doubts = jax.lax.cond(
                with_doubt,
                lambda: doubt.doubt_of(causes_along(system, recorder, path)),
                lambda: doubts,
            )
        readings = jax.vmap(recorder.read)(*path).masked(jnp.zeros_like(lost), lost)
        return readings, jnp.where(lost[1:], jnp.inf, doubts)

    return map_wanted(one, states, wanted)


def _state_of(system: System, model: Model, state: RunState) -> State:
    """A single run has no variance, except among the modes that share one of a table's nodes."""
    source, layout = system.source, system.layout
    vectors = as_followed(system.optimiser, list(state.errors / jnp.sqrt(source.square_unit)))
    mean = jnp.stack(vectors)
    square = _products(mean)
    if model.places is not None:
        mean, square = _on_nodes(model, mean)
    start = jnp.stack([entry * source.modes.error for entry in anchor_of(system.optimiser)])
    variance = square - _products(mean)
    moments = {"mean": mean, "shift": mean - start, "variance": variance, "square": square}
    moments["moved"] = variance + _products(mean - start)

    clock = jnp.zeros(layout.clock_size).at[:1].set(state.clock * source.eigenvalue_unit)
    rest = layout.rest(state.accumulators, clock)
    y = layout.state_of(Rates({name: moments[name] for name in layout.moments}, rest))
    return y if state.peak is None else system.with_peak(y, state.peak)


def _on_nodes(model: Model, w: Mean) -> tuple[Mean, SecondMoments]:
    """A node's mean lies along its bin's initial error, or across that towards the teacher."""
    assert model.modes is not None
    assert model.places is not None
    (along, across), nodes = model.places, model.source.modes
    first = ratio(model.modes.error * jnp.sign(nodes.error[along]), jnp.abs(nodes.error[along]))
    rest = model.modes.teacher - first * nodes.teacher[along]
    second = jnp.where(across == along, 0, ratio(rest, nodes.teacher[across]))

    def totals(values: Array, places: Array) -> Array:
        return jnp.zeros((len(values), len(nodes.error))).at[:, places].add(values)

    sideways = totals(w * second, across)
    w = w - sideways[:, across] * second
    return totals(w * first, along) + sideways, totals(_products(w), along) + _products(sideways)


def _products(w: Mean) -> SecondMoments:
    return jnp.stack([w[i] * w[j] for i, j in pairs(len(w))])
