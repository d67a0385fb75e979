"""What is kept of the state at a save time, and how it becomes the values that the user reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from hdline.numerics import Scalar, dot, ratio
from hdline.observables import Kind, Observables, iterate_moments, statistics_of
from hdline.ode.state import State, Summary
from hdline.ode.system import Probe, System
from hdline.results import Readings

Record = Float[Array, " record"]


class _Snapshot(NamedTuple):
    summary: Summary
    lengths: dict[str, Scalar]
    statistics: dict[str, tuple[Array, Array]]
    """Real and imaginary parts, so that a snapshot flattens to one real vector."""
    modes: Array | None
    held_out: tuple[Array, Scalar] | None
    """Each mode's mean shift, and the variance that held-out rows see."""


class Recorder:
    """Keeps only sums, so that the loss and the rule are read later, at all times at once."""

    def __init__(
        self, system: System, profiles: dict[str, Array], with_modes: bool, probe: Probe | None
    ) -> None:
        self._system, self._profiles = system, profiles
        self._with_modes, self._probe = with_modes, probe
        self.initial, self._unravel = ravel_pytree(self._snapshot(system.initial_state()))

    def record(self, y: State) -> Record:
        return ravel_pytree(self._snapshot(y))[0]

    def summary(self, record: Record) -> Summary:
        return self._unravel(record).summary

    def with_rising_peak(self, records: Array, times: Array) -> Array:
        """A save inside a step does not know of a peak earlier in that step, so tell it."""
        summaries = jax.vmap(self.summary)(records)
        watched, kept = jax.vmap(self._system.watched)(times, summaries), summaries[:, -1]
        highest = jax.lax.cummax(jax.lax.stop_gradient(jnp.maximum(watched, kept)))
        missed = jnp.where(highest > watched, highest - jax.lax.stop_gradient(kept), 0)
        return records.at[:, summaries.shape[1] - 1].add(missed)

    def observe(self, record: Record, t: Scalar, step: Scalar | None) -> Observables:
        summary, lengths, *_ = self._unravel(record)
        known = self._system.sums(summary)

        def sums(kind: Kind, power: int) -> Scalar:
            return lengths[kind] if power == 0 and kind in lengths else known(kind, power)

        return Observables(self._system.model.setting, sums, t, step)

    def read(self, record: Record, obs: Observables, lead: Any) -> Readings:
        summary, _, parts, modes, held_out = self._unravel(record)
        statistics = {
            name: jax.lax.complex(*pair) if jnp.iscomplexobj(self._profiles[name]) else pair[0]
            for name, pair in parts.items()
        }
        statistics |= {} if self._probe is None else self._probe(obs)
        step_size = self._system.decide(summary, obs, lead).step_size
        test_risk = None if held_out is None else self._test_risk(*held_out)
        return Readings.of(obs, test_risk, step_size, statistics, modes)

    def _test_risk(self, shift: Array, variance: Scalar) -> Scalar:
        model = self._system.model
        assert model.held_out is not None
        removed = ratio(-jnp.sign(model.modes.error) * shift, jnp.abs(model.modes.error))
        return model.held_out.of_mean.at(removed) + model.setting.risk_unit * variance / 2

    def _snapshot(self, y: State) -> _Snapshot:
        model = self._system.model
        setting, (lam, weights, _, teacher) = model.setting, model.modes
        rows, summary, _ = y
        ee, mean = rows["square"], rows.get("mean", jnp.zeros_like(teacher))
        # Training leaves the error in K's null space as it was.
        null = jnp.sum(jnp.where(lam > 0, 0, model.modes.error**2))
        lengths = {
            "ee": summary[1] + null,
            "es": dot(mean, teacher) if "mean" in rows else 0 * null,
        }
        moments = ee, mean * teacher, teacher**2
        statistics = statistics_of(setting, self._profiles, moments)
        parts = {name: (value.real, value.imag) for name, value in statistics.items()}
        modes = iterate_moments(setting, *moments) / weights[:, None, None]
        held_out = None
        if model.held_out is not None:
            held_out = rows["shift"], dot(lam * model.held_out.exposure, rows["variance"])
        return _Snapshot(summary, lengths, parts, modes if self._with_modes else None, held_out)
