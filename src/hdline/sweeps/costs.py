"""What each cell of a sweep is expected to cost, and so in what order to run them."""

import numpy as np

from hdline.ode.follow import PLAIN_STEPS
from hdline.sweeps.grid import Grid

_CELLS_PER_PAGE = 1024


class Costs:
    """Up to a common factor. Before anything is built, only d and the batch size are known."""

    def __init__(self, grid: Grid, mode: str, last_time: float, time_unit: str) -> None:
        self._grid = grid
        self._page = 1 if mode == "tune" else min(grid.group_size, _CELLS_PER_PAGE)
        d, batch_size = _along(grid, "d"), _along(grid, "batch_size")
        steps = last_time * (1.0 if time_unit == "steps" else d / batch_size)
        if mode == "simulate":
            cost = (steps + 1) * (d + batch_size)
        else:
            cost = 1 + np.minimum(steps / PLAIN_STEPS, 1)
        self.by_group = np.broadcast_to(cost, [len(axis.values) for axis in grid.outer]).ravel()
        """The cost of one cell in each group."""

    def of(self, cells: np.ndarray) -> float:
        return float(self.by_group[cells // self._grid.group_size].sum())

    def share(self, process: int, processes: int) -> np.ndarray:
        """This process's cells, dearest first, so that those that run together end together."""
        # Groups that share a problem stay together, so that it is built once.
        by_problem = self.by_group.reshape(-1, self._grid.groups_per_problem).max(axis=1)
        cells = np.arange(self._grid.size).reshape(len(by_problem), -1)
        cells = cells[np.argsort(-by_problem, kind="stable")].ravel()
        return cells[np.arange(len(cells)) // self._page % processes == process]


def _along(grid: Grid, name: str) -> np.ndarray:
    """An axis's numbers, shaped to broadcast over the groups. They are 1 where not known."""
    for axis in grid.outer:
        if axis.name.removeprefix("problem.") == name and axis.labels.dtype.kind in "iuf":
            values = np.nan_to_num(axis.labels, nan=1, posinf=1).clip(1).astype(float)
            return values.reshape([-1 if other is axis else 1 for other in grid.outer])
    return np.ones(())
