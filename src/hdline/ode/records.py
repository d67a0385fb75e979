"""What is kept of the state at a save time, and how it becomes the values that the user reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from hdline.ode.layout import LIVE, Probe, State, Summary
from hdline.ode.system import System
from hdline.problems.observables import Kind, Observables, iterate_moments, statistics_of
from hdline.results import Readings
from hdline.support.numerics import Scalar, dot, ratio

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
        system, summaries = self._system, jax.vmap(self.summary)(records)
        watched, kept = jax.vmap(system.watched)(times, summaries), jax.vmap(system.peak)(summaries)
        highest = jax.lax.cummax(jax.lax.stop_gradient(jnp.maximum(watched, kept)))
        missed = jnp.where(highest > watched, highest - jax.lax.stop_gradient(kept), 0)

        def with_peak(record: Record, peak: Scalar) -> Record:
            snapshot = self._unravel(record)
            summary = system.layout.with_peak(snapshot.summary, peak)
            return ravel_pytree(snapshot._replace(summary=summary))[0]

        return jax.vmap(with_peak)(records, kept + missed)

    def read(self, record: Record, t: Scalar, step: Scalar | None, lead: Scalar) -> Readings:
        system, (summary, lengths, parts, modes, held_out) = self._system, self._unravel(record)
        carried = system.sums(summary, is_reported=True)

        def sums(kind: Kind, power: int) -> Scalar:
            return lengths[kind] if power == 0 and kind in lengths else carried(kind, power)

        reported = Observables(system.source, sums, t, step)
        obs = system.observe(t, summary, step) if system.layout.has_reported_point else reported
        statistics = {
            name: jax.lax.complex(*pair) if jnp.iscomplexobj(self._profiles[name]) else pair[0]
            for name, pair in parts.items()
        }
        statistics |= {} if self._probe is None else self._probe(obs)
        step_size = system.decide(summary, obs, lead).step_size
        test_risk = None if held_out is None else self._test_risk(*held_out)
        return Readings.of(reported, test_risk, step_size, statistics, modes)

    def _test_risk(self, shift: Array, variance: Scalar) -> Scalar:
        source = self._system.source
        assert source.held_out is not None
        removed = ratio(-jnp.sign(source.modes.error) * shift, jnp.abs(source.modes.error))
        return source.held_out.of_mean.at(removed) + source.risk_unit * variance / 2

    def _snapshot(self, y: State) -> _Snapshot:
        source, layout = self._system.source, self._system.layout
        lam, weights, start, teacher = source.modes
        reported = {name: layout.adder.at(y.moments, name, True) for name in y.moments}
        square, mean = reported["square"], reported.get("mean", jnp.zeros_like(teacher))
        lengths = {"ee": jnp.sum(square), "es": dot(mean, teacher)}
        if not (layout.has_reported_point or self._system.optimiser.decays_weights):
            # The error in K's null space never changes, and the rest is already added up.
            lengths["ee"] = layout.value(y.summary, LIVE) + jnp.sum(jnp.where(lam > 0, 0, start**2))
        if "mean" not in reported:
            lengths["es"] = jnp.zeros(())
        moments = square, mean * teacher, teacher**2
        statistics = statistics_of(source, self._profiles, moments)
        parts = {name: (value.real, value.imag) for name, value in statistics.items()}
        modes = iterate_moments(source, *moments) / weights[:, None, None]
        held_out = None
        if source.held_out is not None:
            held_out = reported["shift"], dot(lam * source.held_out.exposure, reported["variance"])
        return _Snapshot(y.summary, lengths, parts, modes if self._with_modes else None, held_out)
