"""Follow the system as an ODE, with diffrax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.checks import Requirements, all_met
from hdline.kernels import may_fuse, one_kernel
from hdline.numerics import Scalar, ratio
from hdline.ode.control import Controlled, controller
from hdline.ode.rodas import Rodas
from hdline.ode.state import State
from hdline.ode.system import System

_MAX_STEPS, _MAX_STEPS_OF_OTHER_SOLVERS = 2**16, 2**20
_CHECKPOINTS = 256
_TOO_MANY_JUMPS = (
    "The schedule has more large jumps than a scan can list. "
    "Give their times to Schedule(fn, jumps=…), or use simulate."
)


class Method(NamedTuple):
    """The last two say whether a gradient may be taken in the save times, and in switch times."""

    rtol: Scalar
    solver: diffrax.AbstractSolver | None = None
    adjoint: diffrax.AbstractAdjoint | None = None
    times_move: bool = False
    breaks_move: bool = False


class _OneKernel(diffrax.ForwardMode):
    """For a solve that nothing differentiates."""

    def loop(self, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return one_kernel(lambda: diffrax.ForwardMode().loop(**options))


def solve_ode(
    system: System,
    y: State,
    t0: Scalar,
    times: Array,
    stops: Array | None,
    record: Callable[[State], Array],
    method: Method,
) -> tuple[Array, State, Requirements]:
    """A record at each time, infinite if the solver stopped short; the last state; what held."""
    listed = {}
    if stops is not None:
        can_follow = ~jnp.any(jnp.isnan(stops)) | (times[-1] == t0)
        listed, times = {_TOO_MANY_JUMPS: can_follow}, jnp.where(can_follow, times, t0)
        stops = jnp.where(stops < times[-1], stops, jnp.finfo(times.dtype).max / 2)
    steps_to = None if method.solver is None else times  # Most interpolants are too coarse.
    control: Any = controller()
    if stops is not None or steps_to is not None:
        control = diffrax.ClipStepSizeController(control, step_ts=steps_to, jump_ts=stops)
    adjoint = method.adjoint or diffrax.RecursiveCheckpointAdjoint(_CHECKPOINTS)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_derivative),
        Controlled(method.solver or Rodas(), method.rtol),
        t0,
        times[-1],
        jax.lax.stop_gradient(_first_step(system, t0, times[-1], y)),
        y,
        args=system,
        saveat=diffrax.SaveAt(
            subs=[
                diffrax.SubSaveAt(ts=times, fn=lambda t, y, args: record(y)),
                diffrax.SubSaveAt(t1=True),
            ]
        ),
        stepsize_controller=control,
        adjoint=_OneKernel() if may_fuse() else adjoint,
        event=diffrax.Event(_must_stop),
        max_steps=_MAX_STEPS if method.solver is None else _MAX_STEPS_OF_OTHER_SOLVERS,
        throw=False,
    )
    assert solution.ts is not None
    assert solution.ys is not None
    t, y = jax.tree.map(lambda values: values[0], (solution.ts[1], solution.ys[1]))
    excused = system.has_blown_up(y.summary) | (times[-1] == t0)
    met = {name: held | excused for name, held in system.requirements(t, y.summary).items()}
    return solution.ys[0], y, met | listed


def _derivative(t: Any, y: State, system: System) -> State:
    return system.derivative(t, y)


def _must_stop(t: Scalar, y: State, args: System, **_: Any) -> Bool[Array, ""]:
    return args.has_blown_up(y.summary) | ~all_met(args.requirements(t, y.summary))


def _first_step(system: System, t0: Scalar, t1: Scalar, y: State) -> Scalar:
    """A small fraction of the time in which the fastest summary would change entirely."""
    speed = jnp.max(ratio(jnp.abs(system.derivative(t0, y).summary), y.summary))
    span = t1 - t0
    return jnp.where(speed * span > 1, ratio(0.03, speed), 0.03 * span)
