"""Follow the system as an ODE, with diffrax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.dynamics.inputs import has_memory
from hdline.ode.control import Controlled, controller
from hdline.ode.jacobian import linearise
from hdline.ode.layout import State
from hdline.ode.rodas import Rodas
from hdline.ode.system import System
from hdline.optimisers import AnyRule
from hdline.problems import AnyProblem
from hdline.problems.sources import AbstractSource
from hdline.support.checks import Domain, Requirements, all_met, check_scalar
from hdline.support.kernels import is_forward_only
from hdline.support.numerics import Scalar, epsilon, is_double, ratio

_MAX_STEPS, _MAX_STEPS_OF_OTHER_SOLVERS = 2**16, 2**20
_CHECKPOINTS = 256
_SHORTEST_STEP = 64
"""At a tolerance of 3e-5, an interpolating ODE is solved in steps of at least this many real ones.

What it can follow at that pace changes by under 1% in a real step, so its own error is below 1e-3.
"""


class Method(NamedTuple):
    """The last two say whether a gradient may be taken in the save times, and in switch times."""

    rtol: Scalar
    solver: diffrax.AbstractSolver | None = None
    adjoint: diffrax.AbstractAdjoint | None = None
    times_move: bool = False
    breaks_move: bool = False


def check_rtol(rtol: Any) -> Array | bool:
    lowest = 50 * epsilon()
    domain = Domain(f"between {lowest:.0e} and 0.1", lambda x: (x >= lowest) & (x <= 0.1))
    return check_scalar("rtol", rtol, domain)


def default_rtol(problem: AnyProblem | AbstractSource, rule: AnyRule) -> float:
    return 1e-6 if is_double() and not has_memory(problem, rule) else 3e-5


class Solved(NamedTuple):
    """Records are infinite past `t`, where the solver stopped in the state `y`."""

    records: Array
    t: Scalar
    y: State
    met: Requirements
    is_complete: Bool[Array, ""]
    has_failed: Bool[Array, ""]
    """Whether it stopped early for any reason but wanting too short a step."""


def solve_ode(
    system: System,
    start: tuple[State, Requirements],
    t0: Scalar,
    times: Array,
    stops: Array | None,
    record: Callable[[State], Array],
    method: Method,
) -> Solved:
    (y, met), lag, grid, shortest = start, None, None, jnp.zeros(())
    if system.is_interpolating:
        grid = system.source.step_length
        lag, shortest = (
            grid / 2,
            grid * jnp.ceil(_SHORTEST_STEP * (method.rtol / 3e-5) ** 0.2 - 0.01),
        )
    if stops is not None:
        stops = jnp.where(stops < times[-1], stops, jnp.finfo(times.dtype).max / 2)
    steps_to = None if method.solver is None else times  # Most interpolants are too coarse.
    control: Any = controller(grid, shortest)
    if stops is not None or steps_to is not None:
        control = diffrax.ClipStepSizeController(control, step_ts=steps_to, jump_ts=stops)
    first_step = _first_step(system, t0, times[-1], y)
    if grid is not None:
        first_step = jnp.maximum(shortest, 8 * epsilon() * t0)
    elif system.optimiser.reads("step"):  # A weight such as 1/step changes fastest at the start.
        first_step = jnp.minimum(first_step, system.source.update_length)
    adjoint = method.adjoint or diffrax.RecursiveCheckpointAdjoint(_CHECKPOINTS)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_rates if method.solver is None or lag is None else _interpolating_slope),
        Controlled(method.solver or Rodas(linearise, lag), method.rtol),
        t0,
        times[-1],
        jax.lax.stop_gradient(first_step),
        y,
        args=system,
        saveat=diffrax.SaveAt(
            subs=[
                diffrax.SubSaveAt(ts=times, fn=lambda t, y, args: record(y)),
                diffrax.SubSaveAt(t1=True),
            ]
        ),
        stepsize_controller=control,
        adjoint=diffrax.ForwardMode() if is_forward_only() else adjoint,
        event=diffrax.Event(_must_stop),
        max_steps=_MAX_STEPS if method.solver is None else _MAX_STEPS_OF_OTHER_SOLVERS,
        throw=False,
    )
    assert solution.ts is not None
    assert solution.ys is not None
    t, y = jax.tree.map(lambda values: values[0], (solution.ts[1], solution.ys[1]))
    excused = system.has_blown_up(y.summary) | (times[-1] == t0)
    now = system.requirements(t, y.summary)
    met = {name: held & (now[name] | excused) for name, held in met.items()}
    is_complete = solution.result == diffrax.RESULTS.successful
    has_failed = ~is_complete & (solution.result != diffrax.RESULTS.dt_min_reached)
    return Solved(solution.ys[0], t, y, met, is_complete, has_failed)


def _rates(t: Any, y: State, system: System) -> State:
    return system.layout.state_of(system.rates(t, y))


def _interpolating_slope(t: Any, y: State, system: System) -> State:
    """y′ in (y + lag·f)′ = f, for a solver that cannot take the equation in that form."""
    (rates, jacobian, in_time), lag = linearise(t, y, system), system.source.step_length / 2
    return jacobian.resolvent(-lag)(jax.tree.map(lambda f, f_t: f - lag * f_t, rates, in_time))


def _must_stop(t: Scalar, y: State, args: System, **_: Any) -> Bool[Array, ""]:
    return args.has_blown_up(y.summary) | ~all_met(args.requirements(t, y.summary))


def _first_step(system: System, t0: Scalar, t1: Scalar, y: State) -> Scalar:
    """A small fraction of the time in which the fastest summary would change entirely."""
    speed = jnp.max(ratio(jnp.abs(_rates(t0, y, system).summary), y.summary))
    span = t1 - t0
    return jnp.where(speed * span > 1, ratio(0.03, speed), 0.03 * span)
