"""Error control in terms of what the user reads, for any diffrax solver."""

import functools
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from hdline.numerics import Scalar, dot, epsilon, is_double, ratio, root
from hdline.ode.state import State, Summary, with_true_sums
from hdline.ode.system import System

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
        system, before, after, error = _without_gradients((args, y0, y1, error))
        # At the floor of rounding there are no digits left to get right.
        at_floor = jnp.minimum(ratio(1e3 * system.floor, before.summary[1]), 1)
        tolerance = self.rtol + at_floor * jnp.sqrt(self.rtol)
        excess = _relative_error(system, before, after, error) / tolerance
        if args.has_peak:
            path = self.solver.interpolation_cls(t0=t0, t1=t1, **dense)
            peak, corner = _peak_and_corner(args, path, t0, t1, y0.summary, y1.summary)
            excess = jnp.maximum(excess, corner / (_PEAK_SLACK * tolerance))
            y1 = args.with_peak(y1, peak)
        # A step that rounding cannot shorten has to do.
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
    peak = jnp.maximum(y0[-1], jnp.max(jnp.append(inside, last)))
    # The step let γ follow the quantity down from any peak inside it.
    fall = peak - jnp.maximum(y0[-1], last)
    # Where γ starts to follow, the value only has a kink, but its gradient jumps.
    engages = system.follows_watched(t1, y1) & ~system.follows_watched(t0, y0)
    return peak, ratio(jnp.maximum(fall, jnp.where(engages, last - first, 0)), jnp.abs(peak))


def _without_gradients(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _relative_error(system: System, y0: State, y1: State, estimates: State) -> Scalar:
    """The largest relative error in any summary, with no credit for cancellation between modes."""
    estimates = jax.tree.map(lambda each, y: each.reshape(-1, *y.shape), estimates, y0)
    weights = jax.tree.map(jnp.abs, system.weights)
    size = jax.tree.map(lambda a, b: jnp.maximum(jnp.abs(a), jnp.abs(b)), y0, y1)
    error = jax.tree.map(lambda each: functools.reduce(jnp.maximum, jnp.abs(each)), estimates)
    sizes, errors = (with_true_sums(weights, y).summary for y in (size, error))
    # A cross term can pass through zero, so it is measured against its Cauchy–Schwarz bound.
    lam, square = system.model.modes.eigenvalues, size.rows["square"]
    for i, (kind, power) in enumerate(system.keys):
        if kind == "es":
            bound = root(dot(lam**power, square)) * root(system.fixed["ss", power])
            sizes = sizes.at[i].set(bound)
    negligible = 1e-3 * system.model.setting.loss.resolution
    # An error in γ is multiplied by every e-fold of decay that follows. It comes from the
    # accumulators, and from a burst of growth that feeds them.
    is_sum = np.arange(sizes.size) < len(system.keys)
    errors = jnp.where(is_sum, errors / (sizes + negligible), _STRICTNESS * ratio(errors, sizes))
    worst = jnp.max(errors[: sizes.size - system.has_peak])
    if system.is_adaptive and is_double():
        worst *= jnp.where(sizes[0] > 1.0001 * y0.summary[0], _STRICTNESS, 1)
    if system.model.setting.loss.residual_only:
        return worst

    # Near a large teacher the loss turns on two small differences of large sums: the variance of
    # the output, and of its part that the target does not explain.
    now, c = system.sums(y1.summary), system.model.setting.optimum
    ee, es, ss = (now(kind, 1) for kind in ("ee", "es", "ss"))
    slack = (1e-3 if is_double() else 1e-2) * sizes[0] + negligible
    for estimate in estimates.summary:
        change = system.sums(estimate)
        for shift in (c, -ratio(es, ss)):
            variance = jnp.abs(ee + 2 * shift * es + shift**2 * ss)
            error = jnp.abs(change("ee", 1) + 2 * shift * change("es", 1))
            worst = jnp.maximum(worst, error / (variance + slack))
    return worst


@final
class _Controller(diffrax.PIDController):
    def adapt_step_size(self, *arguments: Any, **options: Any) -> Any:
        keep, t0, t1, jumped, state, result = super().adapt_step_size(*arguments, **options)
        # If even a step of no length overflows, give up at once. A whole batch may be waiting.
        result = diffrax.RESULTS.where(keep | (t1 > t0), result, diffrax.RESULTS.dt_min_reached)
        # A step cut short by a jump moves with that jump. If later steps were multiples of it,
        # they would magnify that movement, and the solver's error with it.
        return keep, t0, jax.lax.stop_gradient(t1), jumped, state, result


def controller() -> diffrax.PIDController:
    """A step-size controller for errors that `Controlled` has already scaled."""
    return _Controller(rtol=0.0, atol=1.0, norm=_first)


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
