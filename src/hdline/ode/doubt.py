"""Tell when the spread between runs may move their mean away from the model's.

The model follows means. That is exact until the spread feeds back: through an accumulator, through
a sum that the rule reads, through the batch in hand, or through a loss that is not quadratic. The
model itself says how large each spread is, and nudging its state says how much the step responds.
A bias is of second order, so it goes as the square of spread times response.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from hdline.losses import LeastSquares
from hdline.ode.layout import Sum, Summary
from hdline.ode.system import System
from hdline.problems.data.source import TableSource
from hdline.problems.observables import Observables
from hdline.problems.sources import AbstractSource
from hdline.results import steps_at
from hdline.support.numerics import Scalar, is_double, ratio, root

WEIGHTS = (5.0, 7.9, 7.9)
"""On the three `causes`, so that a sum above 1 is doubt. `benchmarks/doubt.py` fits them."""
PROBES = 20
_NUDGE = 0.01
_HIGH_POWER = 8
"""K to this power sees only the top of the spectrum."""


def deepest_fall() -> float:
    """The share of the initial excess risk below which no accuracy is claimed."""
    return 1e-20 if is_double() else 1e-10


def is_exact(system: System) -> bool:
    """Whether nothing can feed back. The limit is taken as asked for, whatever d is."""
    source = system.source
    return source.is_limit or (isinstance(source.loss, LeastSquares) and not system.is_adaptive)


def probe_times(source: AbstractSource, horizon: Scalar) -> Float[Array, " probes"]:
    """Where to look, from the start on. The verdict then does not depend on the save times."""
    last = steps_at(horizon, source.d, source.batch_size)
    steps = jnp.round(jnp.expm1(jnp.log1p(last) * jnp.linspace(0, 1, PROBES)))
    return jnp.minimum(source.time_of(steps), horizon)


class _Local(NamedTuple):
    """What is known at one probe. Variances are of logarithms."""

    levels: Float[Array, "3"]
    """The excess risk, the noise I and γ, all of which magnify an error as they change."""
    gains: Float[Array, " accumulators"]
    """What a batch of the mean size adds to each accumulator."""
    forgetting: Float[Array, " accumulators"]
    """The share of itself that each loses in a step."""
    responses: Float[Array, " accumulators"]
    """The slope of log γ in each."""
    of_step: Scalar
    """The variance of γ that comes from the sums and from the batch in hand."""
    of_loss: Scalar
    """That of the loss's curvature, and the bias that comes straight from its shape."""
    of_risk: Scalar
    """That of the excess risk, from the few directions that its noise lies in."""
    of_overlap: Scalar
    """That of the overlap with X*, for a loss that has a saddle."""
    of_batch: Scalar
    """That of a batch's ‖g‖²."""
    of_growth: Scalar
    """That of the risk which a batch adds. It lies in fewer directions than ‖g‖² does."""


def causes(system: System, summaries: Array, steps: Array) -> Float[Array, "intervals 3"]:
    """For each interval between probes, the bias from accumulators, from the step and the loss.

    Only the spread that has arisen since the first probe counts.
    """
    local = jax.vmap(lambda summary, step: _local(system, summary, step))(summaries, steps)

    # Changing γ by a factor is like changing time by it. So the risk responds to γ as it does to
    # the step count, which is strongly during a steep fall or a burst of growth.
    logs = jnp.log(jnp.maximum(local.levels, jnp.finfo(local.levels.dtype).tiny))
    changes = jnp.diff(logs, axis=0) * jnp.array([-1, 1, int(system.is_adaptive)])
    leverage = 1 + ratio(jnp.maximum(jnp.max(changes, axis=1), 0), jnp.diff(jnp.log1p(steps)))

    counts = jnp.diff(steps)
    spreads, bursts = _spreads(local, counts, changes[:, 1])
    shift = leverage * jnp.sum(jnp.abs(local.responses[1:]) * spreads, axis=1)
    # A run with a high risk fills its accumulators sooner, so the two spreads also go together.
    of_accumulators = shift * (shift + 2 * root(_larger(local.of_risk) + bursts))
    of_loss = _larger(local.of_loss) * leverage**2 + _larger(local.of_overlap)
    terms = jnp.stack([of_accumulators, _larger(local.of_step) * leverage**2, of_loss], 1)
    start = system.source.start
    assert start is not None
    matters = local.levels[:-1, 0] >= deepest_fall() * system.source.loss.excess_risk(start)
    return jnp.where((matters & (counts > 0))[:, None], jnp.nan_to_num(terms, nan=jnp.inf), 0)


def _larger(values: Array) -> Array:
    return jnp.maximum(values[:-1], values[1:])


def _spreads(local: _Local, counts: Array, growths: Array) -> tuple[Array, Array]:
    """After each interval, the accumulators' standard deviations and the variance from bursts.

    In a burst, each batch multiplies the noise I by a factor of its own. A run that has got ahead
    then adds more to its accumulators at every step, which does not average out as batches do.
    """

    def gather(so_far: tuple[Array, ...], interval: tuple[Array, Array, _Local]) -> tuple[Any, Any]:
        (of_batches, of_bursts, burst), (count, growth, here) = so_far, interval

        def steps_held(rate: Array) -> Array:
            return jnp.where(rate > 0, ratio(-jnp.expm1(-rate * count), rate), count)

        kept, is_growing = jnp.exp(-here.forgetting * count), growth > 0
        added = ratio(growth**2, count) * here.of_growth
        burst = jnp.where(is_growing, burst + added, burst * jnp.exp(2 * growth))
        from_batches = here.gains * root(here.of_batch * steps_held(2 * here.forgetting))
        from_bursts = here.gains * root(is_growing * burst) * steps_held(here.forgetting)
        of_batches = jnp.hypot(kept * of_batches, from_batches)
        of_bursts = kept * of_bursts + from_bursts
        return (of_batches, of_bursts, burst), (jnp.hypot(of_batches, of_bursts), burst)

    between, none = jax.tree.map(lambda x: (x[:-1] + x[1:]) / 2, local), 0 * local.gains[0]
    return jax.lax.scan(gather, (none, none, jnp.zeros(())), (counts, growths, between))[1]


def doubt_of(terms: Float[Array, "intervals 3"]) -> Float[Array, " intervals"]:
    return jnp.sum(terms * jnp.asarray(WEIGHTS), axis=-1)


def _local(system: System, summary: Summary, step: Scalar) -> _Local:
    source, layout, t = system.source, system.layout, system.source.time_of(step)
    flat = ravel_pytree(layout.read(summary).accumulators)[0].astype(float)
    squares = [i for i, key in enumerate(layout.sums) if key.kind in ("ee", "moved", "power")]
    squares = [i for i in squares if not layout.sums[i].is_reported]
    places = [*squares, *range(len(layout.sums), len(layout.sums) + flat.size)]

    def nudged(summary: Summary, magnified: Scalar) -> tuple[Array, ...]:
        obs = system.observe(t, summary, step)
        mean = system.decide(summary, obs, 1.0, magnified)
        gained = source.step_length * ravel_pytree(mean.rate)[0].astype(float)
        pace, levels = (
            mean.step_size * mean.drift_scale,
            [obs.excess_risk, obs.fisher, mean.step_size],
        )
        return pace, obs.drift[0], gained, jnp.stack(levels)

    # Row 0 is the state itself, row 1 has larger gradients, and each other row one larger entry.
    nudges = 1 + _NUDGE * np.eye(len(summary) + 2, len(summary), -2)[[0, 1, *np.add(places, 2)]]
    magnified = 1 + _NUDGE * (np.arange(len(nudges)) == 1)
    paces, alphas, gains, levels = jax.vmap(nudged)(summary * nudges, jnp.asarray(magnified, float))
    of_pace, of_alpha, of_excess = (
        ratio(jnp.abs(x - x[0]), _NUDGE * jnp.abs(x[0])) for x in (paces, alphas, levels[:, 0])
    )
    of_gains, own = (gains - gains[0]) / _NUDGE, slice(2, 2 + len(squares))

    speed = paces[0] * source.eigenvalue_unit * system.optimiser.amplification
    noise, relaxation = speed * levels[0, 1] / source.risk_unit, 2 * jnp.abs(alphas[0])
    # Noise fills the top modes first, so early on it lies in far fewer directions than K does.
    lam, weights = source.modes.eigenvalues, source.modes.weights
    filled = -jnp.expm1(-t * speed * relaxation * lam) / relaxation

    def variance_of(index: int) -> Scalar:
        """Only the part of a sum that noise has put there differs between runs."""
        kind, power, _ = layout.sums[index]
        power += 2 * (kind == "power")
        fed = lam**power * filled
        mean, square = jnp.sum(weights * fed), jnp.sum(weights * fed**2)
        total = layout.value(summary, Sum("ee", 1) if kind == "power" else layout.sums[index])
        share = jnp.minimum(ratio(noise * mean, total), 1)
        directions = jnp.maximum(source.dimension * mean * ratio(mean, square), 1)
        return 2 * share * (2 - share) / directions

    variances = jnp.stack([variance_of(index) for index in squares])
    of_loss = jnp.sum(of_alpha[own] ** 2 * variances)
    if not source.loss.residual_only:
        # The model takes the spread of the overlap with X* for an error across X*.
        of_loss += of_excess[own][0] * variances[0] / 4
    of_directions = _variance_of_directions(source, paces[0] * jnp.abs(alphas[0]))
    of_batch = _variance_of_example(source) / source.batch_size + of_directions
    is_modelled = system.sway.needs_average and _has_chi_squared_batches(system)
    unmodelled = of_directions if is_modelled else of_batch
    return _Local(
        levels[0],
        jnp.abs(of_gains[1]),
        jnp.clip(ratio(-jnp.diag(of_gains[own.stop :]) * jnp.sign(flat), jnp.abs(flat)), 0, 1),
        ratio(of_pace[own.stop :], jnp.abs(flat)),
        jnp.sum(of_pace[own] ** 2 * variances) + of_pace[1] * unmodelled,
        of_loss,
        variances[0],
        _variance_of_overlap(system.observe(t, summary, step), t * speed),
        of_batch,
        of_batch + (1 + of_batch) * 2 / effective_rank(source, 2),
    )


def _variance_of_directions(source: AbstractSource, pace: Scalar) -> Scalar:
    """That of ‖g‖² over its mean, from the few directions that carry it.

    As γ nears the threshold of the top modes, they grow until they carry all of it.
    """
    top = jnp.max(source.modes.eigenvalues) * source.eigenvalue_unit
    share = jnp.minimum(pace * top * (source.batch_size + 1) / (2 * source.dimension), 1)
    usual, of_top = (2 / effective_rank(source, power) for power in (1, _HIGH_POWER))
    return usual + share**_HIGH_POWER * (of_top - usual)


def _variance_of_example(source: AbstractSource) -> Scalar:
    """That of one example's ‖g‖² over its mean, from its slope and its norm."""
    moments = source.moments if isinstance(source, TableSource) else None
    return 2 + 4 / effective_rank(source, 1) if moments is None else moments.unevenness


def _has_chi_squared_batches(system: System) -> bool:
    """Whether `ode/averaging.py` has the right law, and the update is as it assumes."""
    source, optimiser, sway = system.source, system.optimiser, system.sway
    is_gaussian = isinstance(source.loss, LeastSquares) and not isinstance(source, TableSource)
    only_clips = not optimiser.has_adaptive_rule(source)
    return is_gaussian and not sway.is_watched and (optimiser.is_plain or only_clips)


def _variance_of_overlap(obs: Observables, clock: Scalar) -> Scalar:
    """Between X* and −X*, chance decides when a run leaves, or whether it drifts back.

    While a run lingers at an angle to X*, its overlap takes a random walk. `clock` is about ∫γ dt.
    """
    if not obs.source.loss.is_even:
        return jnp.zeros(())
    law = obs.gaussian
    overlap = law.optimum * law.ss + law.es
    output = law.optimum**2 * law.ss + 2 * law.optimum * law.es + law.ee
    cosine_sq = ratio(overlap, output) * ratio(overlap, law.ss)
    lingered = 1 + clock * obs.source.fixed_sum("count", 1) * (1 - cosine_sq)
    return jnp.where(law.ss > 0, lingered * (1 / cosine_sq - 1) / effective_rank(obs.source, 1), 0)


def effective_rank(source: AbstractSource, power: int) -> Array:
    """The number of directions that carry K to this power."""
    trace, square = (source.fixed_sum("count", p) for p in (power, 2 * power))
    return jnp.maximum(source.dimension * trace * ratio(trace, square), 1)
