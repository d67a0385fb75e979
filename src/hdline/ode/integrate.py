"""Follow the system in time: step by step at first, then as an ODE."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hdline.checks import all_met
from hdline.numerics import Scalar, ratio
from hdline.ode.control import Controlled, controller
from hdline.ode.rodas import Rodas
from hdline.ode.system import State, Summary, System

DISCRETE_STEPS = 1024
"""At finite d, this many steps are taken one by one before the ODE takes over."""
_BLOCK = 64
_MAX_STEPS, _MAX_STEPS_OF_OTHER_SOLVERS = 2**16, 2**20
_CHECKPOINTS = 256

Record = Callable[[State, Summary], Array]
"""What to keep of the state at a save time, as a vector."""


class Method(NamedTuple):
    rtol: Scalar
    solver: diffrax.AbstractSolver | None = None
    adjoint: diffrax.AbstractAdjoint | None = None


def take_steps(
    system: System, y: State, steps: Array, record: Record, go: Bool[Array, ""]
) -> tuple[State, Array]:
    """The state after the discrete steps, and a record for each save that falls among them."""
    steps = jnp.minimum(steps, DISCRETE_STEPS).astype(int)
    last = jnp.where(go, steps[-1], -1)
    # Each step writes to the first save that wants it, or else to a spare row.
    slots = jnp.full(DISCRETE_STEPS + 1, len(steps)).at[steps].min(jnp.arange(len(steps)))

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block(y: State, first: Array) -> tuple[State, Array]:
        def advance(y: State, step: Array) -> tuple[State, Array]:
            summary = system.summarise(y)
            stepped = system.sgd_step(step.astype(float), y, summary)
            moving = (step < last) & ~system.has_blown_up(summary)
            return jnp.where(moving, stepped, y), record(y, summary)

        return jax.lax.scan(advance, y, first + jnp.arange(_BLOCK))

    def run_block(carry: tuple[State, Array], first: Array) -> tuple[tuple[State, Array], None]:
        def run(y: State, saved: Array) -> tuple[State, Array]:
            y, records = block(y, first)
            return y, saved.at[jax.lax.dynamic_slice_in_dim(slots, first, _BLOCK)].set(records)

        needed = eqxi.unvmap_any(first <= last)
        return jax.lax.cond(needed, run, lambda y, saved: (y, saved), *carry), None

    saved = jnp.tile(record(y, system.summarise(y)), (len(steps) + 1, 1))
    (y, saved), _ = jax.lax.scan(run_block, (y, saved), jnp.arange(0, DISCRETE_STEPS, _BLOCK))
    return y, saved[slots[steps]]


def solve_ode(
    system: System, y: State, t0: Scalar, times: Array, record: Record, method: Method
) -> tuple[Array, State]:
    """A record at each time, which is infinite if the solver stopped short, and the last state."""
    stops = system.rule.breaks(times[-1])
    steps_to = None if method.solver is None else times  # Most interpolants are too coarse.
    control: Any = controller()
    if stops is not None or steps_to is not None:
        control = diffrax.ClipStepSizeController(control, step_ts=steps_to, jump_ts=stops)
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
                diffrax.SubSaveAt(ts=times, fn=lambda t, y, args: record(y, args.summarise(y))),
                diffrax.SubSaveAt(t1=True),
            ]
        ),
        stepsize_controller=control,
        adjoint=method.adjoint or diffrax.RecursiveCheckpointAdjoint(_CHECKPOINTS),
        event=diffrax.Event(_must_stop),
        max_steps=_MAX_STEPS if method.solver is None else _MAX_STEPS_OF_OTHER_SOLVERS,
        throw=False,
    )
    assert solution.ys is not None
    return solution.ys[0], solution.ys[1][0]


def _derivative(t: Any, y: State, system: System) -> State:
    return system.derivative(t, y)


def _must_stop(t: Scalar, y: State, args: System, **_: Any) -> Bool[Array, ""]:
    summary = args.summarise(y)
    return args.has_blown_up(summary) | ~all_met(args.requirements(t, summary))


def _first_step(system: System, t0: Scalar, t1: Scalar, y: State) -> Scalar:
    """A small fraction of the time in which the fastest summary would change entirely."""
    speed = jnp.max(ratio(jnp.abs(system.summarise(system.derivative(t0, y))), system.summarise(y)))
    span = t1 - t0
    return jnp.where(speed * span > 1, ratio(0.03, speed), 0.03 * span)
