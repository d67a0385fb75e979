"""What both engines report."""

from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from hdline.support.numerics import is_traced

if TYPE_CHECKING:
    from hdline.problems.observables import Observables
    from hdline.problems.sources import AbstractSource


class Status(eqx.Enumeration):
    """How a prediction or a run ended."""

    ok = "ok"
    diverged = "diverged: the step size is above the threshold of stability"
    solver_failed = (
        "solver failed: the ODE solver gave up before the last time. "
        "Use the default solver or a larger rtol"
    )
    invalid = (
        "invalid: an input was out of range, or the rule has no meaning here. "
        "Call outside jit, vmap and grad for an error that names the cause"
    )
    untrusted = (
        "untrusted: single runs differ too much here for the model to follow their mean. "
        "A direct call to predict runs them for real, and gives NaN where that was not enough: "
        "raise its budget, or use simulate"
    )


STATUSES = ("ok", "diverged", "solver_failed", "invalid", "untrusted")
"""The names of `Status`'s members, in order."""
CURVES = ("risk", "excess_risk", "step_size", "learning_rate", "distance_sq", "test_risk")
"""The fields of a `Curve` that hold one number for each run and time."""


class Readings(NamedTuple):
    """The values that an engine reads at a save time."""

    risk: Array
    excess_risk: Array
    distance_sq: Array
    test_risk: Array | None
    step_size: Array
    statistics: dict[str, Array]
    modes: Array | None

    @classmethod
    def of(
        cls,
        obs: "Observables",
        test_risk: Array | None,
        step_size: Array,
        statistics: dict[str, Array],
        modes: Array | None,
    ) -> Readings:
        sizes = obs.risk, obs.excess_risk, obs.distance_sq, test_risk
        return cls(*sizes, step_size, statistics, modes)

    def masked(
        self, blown_up: Bool[ArrayLike, " times"], unknown: Bool[ArrayLike, " times"]
    ) -> Readings:
        """Risks and distances are infinite after a blow-up. What is not known is NaN."""

        def mask(values: Array, after_blow_up: float) -> Array:
            column = (slice(None),) + (None,) * (values.ndim - 1)
            values = jnp.where(jnp.asarray(blown_up)[column], after_blow_up, values)
            return jnp.where(jnp.asarray(unknown)[column], jnp.nan, values)

        sizes = jax.tree.map(lambda values: mask(values, jnp.inf), self[:4])
        return Readings(*sizes, *jax.tree.map(lambda values: mask(values, jnp.nan), self[4:]))


class RunState(NamedTuple):
    """Where a real run stands, in the terms that the ODE needs to continue it."""

    errors: Float[Array, "vectors modes"]
    """The weights and then each buffer along the modes, less its value at the optimum."""
    accumulators: Any
    peak: Array | None
    clock: Array
    """Γ = ∫γ dt so far, times the optimiser's amplification."""


class Curve(eqx.Module):
    """Training curves at the save times. From `simulate`, each has a leading axis of runs.

    Attributes:
        t: The save times, in samples per dimension.
        steps: The steps taken by then, as floats. None for a continuous spectrum.
        epochs: The passes over a `DataProblem`'s rows by then. None for other problems.
        risk: R(X), which is `inf` from a blow-up on.
        excess_risk: The risk above its minimum.
        distance_sq: ‖X − X*‖².
        test_risk: The risk on a `DataProblem`'s held-out rows, or None without any.
        step_size: γ. The update is X ← X − (γ/d)·(the batch's summed gradient).
        learning_rate: γB/d, the factor on the batch's mean gradient. None without steps.
        statistics: For each function p that was asked for, the 2×2 matrix (1/d) Σ p(λ_i) V_i.
        modes: If asked for, each mode's V_i = d·[[X_i², X_i X*_i], [X_i X*_i, X*_i²]].
        status: A `Status` for the prediction, or for each run.
        real_steps: For how many steps a prediction was run for real. None for `simulate`.
        standard_error: That of a prediction's risk, from those runs. It is zero without any.
    """

    t: Float[Array, " times"]
    steps: Float[Array, " times"] | None
    epochs: Float[Array, " times"] | None
    risk: Float[Array, "*runs times"]
    excess_risk: Float[Array, "*runs times"]
    distance_sq: Float[Array, "*runs times"]
    test_risk: Float[Array, "*runs times"] | None
    step_size: Float[Array, "*runs times"]
    learning_rate: Float[Array, "*runs times"] | None
    statistics: dict[str, Float[Array, "*runs times 2 2"]]
    modes: Float[Array, "*runs times d 2 2"] | None
    status: Status
    real_steps: Float[Array, ""] | None = None
    standard_error: Float[Array, " times"] | None = None

    @classmethod
    def of(
        cls,
        source: "AbstractSource",
        t: Any,
        steps: Any,
        readings: Readings,
        status: Status,
        **of_real_start: Any,
    ) -> Curve:
        d, batch_size, rows = source.d, source.batch_size, source.rows
        rate = None if d is None else readings.step_size * (batch_size / d)
        epochs = None if rows is None else steps * batch_size / rows
        fields = readings._asdict() | of_real_start
        return cls(t, steps, epochs, learning_rate=rate, status=status, **fields)

    def at(self, index: np.ndarray) -> Curve:
        """A prediction at some of its save times."""
        return jax.tree.map(lambda x: np.asarray(x)[index] if np.ndim(x) else x, self)

    @property
    def readings(self) -> Readings:
        return Readings(*(getattr(self, name) for name in Readings._fields))

    @property
    def real_start(self) -> str:
        """What real runs gave a prediction, in words. It is empty if there were none."""
        if self.real_steps is None or self.risk.ndim > 1 or not self.real_steps:
            return ""
        error = float(np.asarray(self.standard_error)[-1])
        end = f"; the final risk's standard error is {error:.2g}" if np.isfinite(error) else ""
        return f"the first {float(self.real_steps):,.0f} steps were run for real{end}"

    @property
    def ok(self) -> Bool[Array, "*runs"]:
        return self.status == Status.ok

    @property
    def message(self) -> str:
        """The status in words, with counts if there are several runs or batch members."""
        cases = [getattr(Status, name) for name in STATUSES]
        counts = {Status[case]: int(np.sum(np.asarray(self.status == case))) for case in cases}
        several = self.risk.ndim > 1
        return "; ".join(f"{n} {text}" if several else text for text, n in counts.items() if n)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Curve(traced, shape {self.risk.shape})"
        label = "final" if self.risk.ndim == 1 else "median final"
        finals = (
            f"  {label} {name}: {np.median(np.asarray(getattr(self, name))[..., -1]):.6g}\n"
            for name in ("risk", "excess_risk", "test_risk", "step_size")
            if getattr(self, name) is not None
        )
        span = f"t from {np.min(np.asarray(self.t)):g} to {np.max(np.asarray(self.t)):g}"
        notes = "; ".join(filter(None, [self.message, self.real_start]))
        return f"Curve of shape {self.risk.shape}, {span}\n{''.join(finals)}  {notes}"


def first_status(*cases: tuple[Array, Status]) -> Status:
    """The status of the first case whose condition holds, or `ok`."""
    status = Status.ok
    for condition, candidate in reversed(cases):
        status = Status.where(condition, candidate, status)
    return status


def steps_at(times: Any, d: Any, batch_size: Any) -> Any:
    """⌊t·d/B⌋, counting a time that is within rounding of a step as that step."""
    xp = jnp if is_traced(times, d, batch_size) else np
    times = xp.asarray(times)
    rounding = 2 * float(np.finfo(times.dtype if times.dtype.kind == "f" else float).eps)
    steps = xp.asarray(times, float) * d / batch_size
    nearest = xp.round(steps)
    return xp.where(abs(steps - nearest) <= 1e-9 + rounding * steps, nearest, xp.floor(steps))
