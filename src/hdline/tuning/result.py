"""What `tune` returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hdline.optimisers import AnyRule
from hdline.results import Status
from hdline.support.checks import is_off, parameters
from hdline.tuning.landscape import Landscape
from hdline.tuning.refinement import RealLandscape
from hdline.tuning.space import Space

_SHARE = 0.05
_FIRST_OFFSET, _BISECTIONS = 1e-3, 8


class Slice(NamedTuple):
    """The objective on a grid. `values` has one axis for each field in `axes`, in order."""

    axes: dict[str, Float[np.ndarray, " points"]]
    values: Float[np.ndarray, "..."]


@dataclass(frozen=True, repr=False)
class Tuned:
    """The best setting found.

    Attributes:
        rule: The tuned rule.
        value: The objective there.
        objective: What `value` measures, in words.
        history: The best value so far, after each evaluation of the gradient.
        converged: Whether a fresh descent from here gains nothing.
        on_bound: The fields that sit on one of their bounds.
        at_floor: Whether the final risk reached the floor of accuracy, so that the time to get
            there was minimised in its place.
        status: The prediction's status at this setting; the first that is not ok, if several.
        stop_time: For the objective "test_risk", the t at which to stop. Else the horizon.
        ranges: If asked for, each field's interval within 5% of the best, with the others fixed.
    """

    rule: AnyRule
    value: float
    objective: str
    history: Float[np.ndarray, " evaluations"]
    converged: bool
    on_bound: tuple[str, ...]
    at_floor: bool
    status: Status
    message: str
    stop_time: float
    ranges: dict[str, tuple[Any, Any]] | None
    _around: tuple[Landscape, Space, np.ndarray] = field(compare=False)

    def landscape(self, *names: str, points: int = 31, factor: float = 30.0) -> Slice:
        """The objective within `factor` of the optimum, along the named fields or the first two.

        It is the bare model's. A vector field is scaled as a whole, and its axis shows its largest
        entry.
        """
        landscape, space, best = self._around
        slices = {f.name: (f, part) for f, part in space.slices().items()}
        names = names or tuple(slices)[:2]
        if unknown := set(names) - set(slices):
            raise ValueError(f"{unknown.pop()!r} was not tuned. Choose from {', '.join(slices)}.")
        offsets = np.linspace(-1, 1, points) * np.log(factor)
        grid, axes = np.tile(best, (*[points] * len(names), 1)), {}
        for name, shift in zip(
            names, np.meshgrid(*[offsets] * len(names), indexing="ij"), strict=True
        ):
            tuned, part = slices[name]
            # A momentum cannot go below zero, so its window slides up where it would.
            slide = max(-(best[part].min() + offsets[0]), 0) if tuned.scale == "complement" else 0
            grid[..., part] += shift[..., None] + slide
            axes[name] = tuned.decode(best[part].max() + offsets + slide)
        scores = landscape.scores(grid.reshape(-1, len(best))).reshape(grid.shape[:-1])
        return Slice(axes, landscape.objective.value(scores))

    def __repr__(self) -> str:
        fields = (field for field in parameters(self.rule) if not is_off(field[1]))
        values = ", ".join(f"{name}={brief(value)}" for name, value, _ in fields)
        heading = f"{type(self.rule).__name__}({values})"
        return f"Tuned {heading}\n  {self.objective}: {self.value:.6g}\n  {self.message}"


def brief(value: Any) -> str:
    """A number or a vector, to five digits."""
    options = {"formatter": {"float_kind": "{:.5g}".format}, "threshold": 6, "edgeitems": 2}
    return np.array2string(np.asarray(value, float), separator=", ", **options)


def good_ranges(
    landscape: Landscape | RealLandscape, space: Space, best: np.ndarray
) -> dict[str, tuple[Any, Any]]:
    """Walk outwards along each coordinate until the score is 5% worse, then bisect."""
    limit = landscape.objective.worsened(float(landscape.scores(best[None])[0]), _SHARE)
    directions = np.vstack([-np.eye(len(best)), np.eye(len(best))])
    room = np.concatenate([best - space.low, space.high - best])
    good, bad = np.zeros(len(room)), np.full(len(room), np.inf)

    def probe(chosen: np.ndarray, offsets: np.ndarray) -> None:
        is_good = landscape.scores(best + (offsets[:, None] * directions)[chosen]) <= limit
        good[chosen] = np.where(is_good, offsets[chosen], good[chosen])
        bad[chosen] = np.where(is_good, bad[chosen], offsets[chosen])

    while (open_ended := np.isinf(bad) & (good < room)).any():
        probe(open_ended, np.minimum(np.maximum(4 * good, _FIRST_OFFSET), room))
    for _ in range(_BISECTIONS if np.isfinite(bad).any() else 0):
        probe(np.isfinite(bad), (good + np.minimum(bad, room)) / 2)

    ranges, (offsets, closed) = {}, (good.reshape(2, -1), np.isfinite(bad).reshape(2, -1))
    for tuned, part in space.slices().items():
        limited = closed[:, part] | space.bounded[tuned.name][:, None]
        ends = best[part] + np.array([[-1], [1]]) * np.where(limited, offsets[:, part], np.inf)
        low, high = tuned.decode(ends).reshape(2, *tuned.shape)
        ranges[tuned.name] = (low, high) if tuned.shape else (float(low), float(high))
    return ranges
