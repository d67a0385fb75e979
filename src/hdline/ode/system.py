"""One mean step of training: the rule, the source and the modes' equations, put together."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.dynamics.equations import (
    Mean,
    Motion,
    inner,
    mean_rate,
    pairs,
    push_of,
    second_moment_rate,
)
from hdline.dynamics.inputs import has_memory
from hdline.dynamics.linear import anchor_of, linear_update
from hdline.dynamics.stability import blow_up_level
from hdline.ode import floor
from hdline.ode.averaging import MeanStep, Sway, mean_step
from hdline.ode.layout import LIVE, MEANS, RISK, Layout, Moments, Probe, Rates, State, Summary
from hdline.optimisers import AbstractOptimiser
from hdline.problems.observables import Observables, Sums
from hdline.problems.sources import AbstractSource, ErrorMoments, PerMode
from hdline.rules.base import is_at_peak, requirements_of
from hdline.support.checks import Requirements
from hdline.support.numerics import Scalar, ratio


class System(eqx.Module):
    """`rates` is the change over one step, divided by the step's length."""

    source: AbstractSource
    optimiser: AbstractOptimiser
    layout: Layout
    floor: Scalar
    blow_up_level: Scalar
    sway: Sway = eqx.field(static=True)
    is_adaptive: bool = eqx.field(static=True)
    is_interpolating: bool = eqx.field(static=True)
    """Whether the ODE passes through the discrete steps, to second order. See `ode/rodas.py`.

    If not, it takes `rates` as its derivative. That is exact in the limit, and the paper's model
    for plain SGD. But it would damp the oscillations that momentum keeps.
    """

    def __init__(
        self,
        source: AbstractSource,
        optimiser: AbstractOptimiser,
        with_means: bool,
        probe: Probe | None = None,
    ) -> None:
        self.source, self.optimiser, self.floor = source, optimiser, floor.floor_of(source)
        self.sway, self.is_adaptive = Sway.of(optimiser, source), optimiser.is_adaptive(source)
        self.layout = Layout(source, optimiser, self.sway, with_means, probe)
        self.blow_up_level = jnp.asarray(blow_up_level(source, optimiser), float)
        self.is_interpolating = has_memory(source, optimiser)

    def initial_state(self) -> State:
        layout, start = self.layout, self._start()
        square = jnp.stack([start[i] * start[j] for i, j in pairs(len(start))])
        given = {"mean": start, "square": square}
        moments = {n: given.get(n, 0 * (start if n in MEANS else square)) for n in layout.moments}
        y = layout.state_of(Rates(moments, layout.rest(self.optimiser.rule.init(), None)))
        return self.with_peak(y, self.watched(jnp.zeros(()), y.summary)) if layout.has_peak else y

    def rates(self, t: Scalar, y: State) -> Rates:
        obs = self.observe(t, y.summary)
        return self._rates(y, obs, self.decide(y.summary, obs, self.lead))

    def exact_step(self, step: Scalar, y: State) -> tuple[State, Requirements]:
        """The conditional mean of one step, and what held during it."""
        obs = self.observe(self.source.time_of(step), y.summary, step)
        decision = self.decide(y.summary, obs, 1.0)
        rates = self.layout.state_of(self._rates(y, obs, decision))
        y = jax.tree.map(lambda value, rate: value + self.source.step_length * rate, y, rates)
        y = y if decision.peak is None else self.with_peak(y, decision.peak)
        met = requirements_of(self.optimiser.rule, obs, decision.step_size)
        return self.settled(y, decision.step_size), met

    def _rates(self, y: State, obs: Observables, decision: MeanStep) -> Rates:
        source, optimiser, moments = self.source, self.optimiser, y.moments
        (lam, _, _, teacher), (alpha, beta) = source.modes, obs.drift
        alpha, beta = alpha * decision.drift_scale, beta * decision.drift_scale
        step = obs.t / source.update_length if source.d is None else obs.step
        update = linear_update(optimiser, source, decision.step_size, step)
        optimum = [entry * source.optimum * teacher for entry in anchor_of(optimiser)]
        push = push_of(
            update,
            None if source.loss.residual_only else lam * beta * teacher,
            optimum if optimiser.decays_weights else None,
        )
        motion = Motion.of(update, lam * alpha, None if source.is_limit else source.step_length)
        errors = (moments[n][0] if n in moments else None for n in ErrorMoments._fields)
        noise = source.noise(obs, ErrorMoments(*errors))  # pyright: ignore[reportArgumentType]
        noise *= decision.noise_scale

        shared = self.layout.read(y.summary)
        if optimiser.is_plain:
            rates = self._moment_rates(motion._replace(push=push), moments, noise)
            decay = -update.kick[0] * alpha * ratio(shared.sums[RISK], shared.sums[LIVE])
            rates = floor.held_up(source, moments, rates, decay, shared.sums[LIVE], self.floor)
        else:
            noise += floor.rounding_noise(source, self.floor)
            rates = self._moment_rates(motion._replace(push=push), moments, noise)

        # The clock is how far the optimiser has moved under a constant unit gradient. For plain
        # SGD that is Γ = ∫γ dt, and with weight decay w it levels off at 1/w, as a ridge fit does.
        clock = None
        if shared.clock is not None:
            rows = zip(*update, strict=True)
            pull = decision.drift_scale
            clock = jnp.stack([inner(row, shared.clock) - pull * kick for row, kick in rows])
        return Rates(rates, self.layout.rest(decision.rate, clock))

    def _moment_rates(self, motion: Motion, moments: Moments, noise: PerMode) -> Moments:
        def rate(name: str) -> Array:
            is_shifted = name in ("shift", "moved")
            own = motion.from_start(self._start()) if is_shifted else motion
            if name in MEANS:
                return mean_rate(own, moments[name])
            own = motion.around_mean() if name == "variance" else own
            mean = moments.get("shift" if is_shifted else "mean")
            return second_moment_rate(own, moments[name], mean, noise)

        return {name: rate(name) for name in self.layout.moments}

    def _start(self) -> Mean:
        return jnp.stack([entry * self.source.modes.error for entry in anchor_of(self.optimiser)])

    @property
    def lead(self) -> float:
        """How many steps ahead the rule reads its accumulators along the ODE.

        A real step reads one ahead. An ODE that does not interpolate is already half a step on.
        That matters less than giving the batch its full weight, where the batch sways the step.
        """
        return 1.0 if self.is_interpolating or self.sway.needs_average else 0.5

    def decide(
        self,
        summary: Summary,
        obs: Observables,
        lead: Scalar | float,
        magnified: Scalar | float = 1.0,
    ) -> MeanStep:
        """Run the rule, which at finite d reads its accumulators `lead` steps ahead."""
        look_ahead = None if self.source.is_limit else lead * self.source.step_length
        _, accumulators, _, peak = self.layout.read(summary)
        return mean_step(self.optimiser, self.sway, accumulators, peak, obs, look_ahead, magnified)

    def sums(self, summary: Summary, is_reported: bool = False) -> Sums:
        shared = self.layout.read(summary)
        carried = {key[:2]: value for key, value in shared.sums.items() if not key.is_reported}
        if is_reported:
            carried |= {key[:2]: value for key, value in shared.sums.items() if key.is_reported}
        if shared.clock is not None:
            carried["clock", 0] = shared.clock[0]
        return self.source.sums_from(carried)

    def observe(self, t: Scalar, summary: Summary, step: Scalar | None = None) -> Observables:
        return Observables(self.source, self.sums(summary), t, step)

    def step_size(self, t: Scalar, summary: Summary) -> Scalar:
        return self.decide(summary, self.observe(t, summary), self.lead).step_size

    def requirements(self, t: Scalar, summary: Summary) -> Requirements:
        obs = self.observe(t, summary)
        return requirements_of(self.optimiser.rule, obs, self.step_size(t, summary))

    def has_blown_up(self, summary: Summary) -> Bool[Array, ""]:
        return self.layout.value(summary, RISK) > self.blow_up_level

    def settled(self, y: State, step_size: Scalar) -> State:
        """The state with its sums worked out again from the moments, and any highest γ updated."""
        if y.highest_step_size is not None:
            highest = jnp.maximum(y.highest_step_size, step_size)
            y = y._replace(highest_step_size=jax.lax.stop_gradient(highest))
        return self.layout.adder.with_true_sums(y)

    def with_peak(self, y: State, peak: Scalar) -> State:
        return y._replace(summary=self.layout.with_peak(y.summary, peak))

    def peak(self, summary: Summary) -> Scalar:
        peak = self.layout.read(summary).peak
        assert peak is not None
        return peak

    def watched(self, t: Scalar, summary: Summary) -> Scalar:
        accumulators = self.layout.read(summary).accumulators
        watched = self.optimiser.rule.watch(accumulators, self.observe(t, summary))
        assert watched is not None
        return watched

    def follows_watched(self, t: Scalar, summary: Summary) -> Bool[Array, ""]:
        """Whether the watched quantity is at its running maximum, and γ responds to it."""
        watched, obs = self.watched(t, summary), self.observe(t, summary)
        rule, accumulators = self.optimiser.rule, self.layout.read(summary).accumulators

        def step_size(peak: Scalar) -> Scalar:
            return rule.choose(accumulators, peak, obs.given(obs.mean_batch, peak))

        _, slope = jax.jvp(step_size, (watched,), (jnp.ones(()),))
        return is_at_peak(watched, self.peak(summary)) & (slope != 0)
