"""Error control in terms of what the user reads, for any diffrax solver."""

import functools
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from hdline.ode.layout import LIVE, RISK, State, Sum, Summary
from hdline.ode.system import System
from hdline.support.numerics import Scalar, dot, epsilon, is_double, ratio, root, without_gradients

_STRICTNESS = 10
_PEAK_SAMPLES = 16
_PEAK_SLACK = 10
"""How many times `rtol` the watched quantity may move in a step that cuts a corner."""


@final
class Controlled(diffrax.AbstractAdaptiveSolver):
    """Wraps a solver, to report its error in units of the tolerance and keep the running maximum.

    Use it with `controller()`, and with a `System` as `args`.
    """

    solver: diffrax.AbstractSolver
    rtol: Scalar

    def __init__(self, solver: diffrax.AbstractSolver, rtol: Scalar) -> None:
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            solver = _with_root_tolerances(solver)
        if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            solver = diffrax.HalfSolver(solver)
        self.solver, self.rtol = solver, rtol

    @property
    def term_structure(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # pyright: ignore
        return self.solver.interpolation_cls

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)

    # diffrax traces a step several times; `jit` makes the later traces free.
    @eqx.filter_jit
    def step(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: System, solver_state: Any, made_jump: Any
    ) -> tuple[Any, ...]:
        y1, error, dense, solver_state, result = self.solver.step(
            terms, t0, t1, y0, args, solver_state, made_jump
        )
        y1 = args.settled(y1, args.step_size(t1, y1.summary))
        system, before, after, error = without_gradients((args, y0, y1, error))
        # At the floor of rounding there are no digits left to get right.
        at_floor = jnp.minimum(
            ratio(1e3 * system.floor, system.layout.value(before.summary, LIVE)), 1
        )
        tolerance = self.rtol + at_floor * jnp.sqrt(self.rtol)
        excess = _relative_error(system, before, after, error) / tolerance
        if args.layout.has_peak:
            path = self.solver.interpolation_cls(t0=t0, t1=t1, **dense)
            peak, corner = _peak_and_corner(args, path, t0, t1, y0.summary, y1.summary)
            excess = jnp.maximum(excess, corner / (_PEAK_SLACK * tolerance))
            y1 = args.with_peak(y1, peak)
        # Accept a step that spans only a few floats, since it cannot be shortened.
        excess = jnp.where(t1 - t0 <= 4 * epsilon() * t0, 0.01 * jnp.minimum(excess, 1), excess)
        excess = jnp.where(jnp.all(jnp.isfinite(y1.summary)), excess, jnp.inf)
        error = jax.tree.map(lambda x: jnp.full_like(x, jax.lax.stop_gradient(excess)), y1)
        return y1, error, dense, solver_state, result


def _peak_and_corner(
    system: System, path: Any, t0: Scalar, t1: Scalar, y0: Summary, y1: Summary
) -> tuple[Scalar, Scalar]:
    """The running maximum after a step, and the relative size of any corner that the step cut."""
    times = t0 + (t1 - t0) * jnp.arange(1, _PEAK_SAMPLES) / _PEAK_SAMPLES
    inside = jax.vmap(lambda t: system.watched(t, path.evaluate(t).summary))(times)
    first, last = system.watched(t0, y0), system.watched(t1, y1)
    peak = jnp.maximum(system.peak(y0), jnp.max(jnp.append(inside, last)))
    # The step let γ follow the quantity down from any peak inside it.
    fall = peak - jnp.maximum(system.peak(y0), last)
    # Where γ starts to follow, the value only has a kink, but its gradient jumps.
    engages = system.follows_watched(t1, y1) & ~system.follows_watched(t0, y0)
    return peak, ratio(jnp.maximum(fall, jnp.where(engages, last - first, 0)), jnp.abs(peak))


def _relative_error(system: System, y0: State, y1: State, estimates: State) -> Scalar:
    """The largest relative error in any summary, with no credit for cancellation between modes."""
    estimates = jax.tree.map(lambda each, y: each.reshape(-1, *y.shape), estimates, y0)
    source, layout = system.source, system.layout
    adder = layout.adder

    def largest_sums(states: State) -> Summary:
        """For each entry of the summary, with each mode at its largest in a stack of states."""
        sums = 0
        for key, weights in adder.weights.items():
            each = jax.vmap(lambda moments, key=key: adder.at(moments, *key))(states.moments)
            sums += dot(jnp.abs(weights), functools.reduce(jnp.maximum, jnp.abs(each)))
        rest = functools.reduce(jnp.maximum, jnp.abs(states.summary[:, len(layout.sums) :]))
        return jnp.concatenate([jnp.asarray(sums), rest])

    ends = jax.tree.map(lambda a, b: jnp.stack([a, b]), y0, y1)
    sizes, errors = largest_sums(ends), largest_sums(estimates)
    # A cross term can pass through zero, so it is measured against its Cauchy–Schwarz bound.
    for i, (kind, power, is_reported) in enumerate(layout.sums):
        if kind == "es":
            square = jnp.maximum(*(adder.at(y.moments, "square", is_reported) for y in (y0, y1)))
            length = root(dot(source.modes.eigenvalues**power, square))
            sizes = sizes.at[i].set(length * root(layout.fixed[Sum("ss", power)]))
    negligible, risk = 1e-3 * source.loss.resolution, layout.value(sizes, RISK)
    # The rest of the summary sets γ, and every later e-fold of decay multiplies an error in γ.
    # So it is held to a stricter tolerance, and so is a burst of growth that feeds it.
    is_sum = np.arange(sizes.size) < len(layout.sums)
    errors = jnp.where(is_sum, errors / (sizes + negligible), _STRICTNESS * ratio(errors, sizes))
    worst = jnp.max(layout.with_peak(errors, jnp.zeros(())) if layout.has_peak else errors)
    if system.is_adaptive and is_double():
        worst *= jnp.where(risk > 1.0001 * layout.value(y0.summary, RISK), _STRICTNESS, 1)
    if source.loss.residual_only:
        return worst

    # Near a large teacher the loss turns on two small differences of large sums: the variance of
    # the output, and of its part that the target does not explain.
    now, c = system.sums(y1.summary), source.optimum
    ee, es, ss = (now(kind, 1) for kind in ("ee", "es", "ss"))
    slack = (1e-3 if is_double() else 3e-3) * risk + negligible
    for estimate in estimates.summary:
        change = system.sums(estimate)
        for shift in (c, -ratio(es, ss)):
            variance = jnp.abs(ee + 2 * shift * es + shift**2 * ss)
            error = jnp.abs(change("ee", 1) + 2 * shift * change("es", 1))
            worst = jnp.maximum(worst, error / (variance + slack))
    return worst


@final
class _Controller(diffrax.PIDController):
    """Stops if a step of at most `shortest` is rejected. Steps end on multiples of any `grid`."""

    grid: Scalar | None = None
    shortest: Scalar | float = 0.0

    def adapt_step_size(self, t0: Any, t1: Any, *arguments: Any, **options: Any) -> Any:
        keep, start, end, jumped, state, result = super().adapt_step_size(
            t0, t1, *arguments, **options
        )
        # Even where any length is allowed, a step can overflow at every length.
        is_stuck = ~keep & ((t1 - t0 <= 1.01 * self.shortest) | ~(end > start))
        result = diffrax.RESULTS.where(is_stuck, diffrax.RESULTS.dt_min_reached, result)
        if self.grid is not None:
            on_grid = self.grid * jnp.floor(
                jnp.maximum(end, start + self.shortest) / self.grid + 0.25
            )
            end = jnp.where(16 * epsilon() * end < self.grid, on_grid, end)
        # A step cut short by a jump moves with that jump. If later steps were multiples of it,
        # they would magnify that movement, and the solver's error with it.
        return keep, start, jax.lax.stop_gradient(end), jumped, state, result


def controller(grid: Scalar | None, shortest: Scalar) -> diffrax.PIDController:
    """A step-size controller for errors that `Controlled` has already scaled."""
    grid, shortest = jax.lax.stop_gradient((grid, shortest))
    return _Controller(rtol=0.0, atol=1.0, norm=_first, grid=grid, shortest=shortest)


def _first(errors: State) -> Scalar:
    return errors.summary[0]


def _with_root_tolerances(solver: Any) -> Any:
    """diffrax lends the controller's tolerances only to a solver that is not wrapped."""
    if isinstance(solver.root_finder.rtol, float | jax.Array):
        return solver
    return eqx.tree_at(
        lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
        solver,
        (epsilon() ** 0.5, epsilon() ** 2, optimistix.max_norm),
    )
