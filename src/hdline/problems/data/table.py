"""Features and targets, checked, and read a chunk of rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from hdline.support.checks import as_real
from hdline.support.numerics import is_traced

MAX_TARGET_COLUMNS, MAX_TARGET_ENTRIES = 1000, 2 * 10**8
MAX_VALUE = 1e30
_CHUNK_ENTRIES = 2**23

Chunk = tuple[Float[np.ndarray, "rows d"], Float[np.ndarray, "rows columns"]]


class Table:
    """Arrays in the type they came in. A memory-mapped one is never loaded whole."""

    def __init__(self, features: Any, targets: Any, prefix: str = "") -> None:
        self._names = f"{prefix}features", f"{prefix}targets"
        if is_traced(features, targets):
            raise ValueError("A DataProblem is set up on the host: build it outside jit and vmap.")
        arrays = [
            as_real(*pair, "biuf") for pair in zip(self._names, (features, targets), strict=True)
        ]
        if np.ma.is_masked(features) or np.ma.is_masked(targets):
            raise ValueError(f"{' and '.join(self._names)} must have no masked entries.")
        self.headings = list(getattr(features, "columns", ()))
        _check_shapes(*self._names, *(array.shape for array in arrays))
        # A copy, since what is worked out from these arrays is kept.
        self.features, self.targets = (
            array if isinstance(given, np.memmap) else np.array(array, order="C")
            for array, given in zip(arrays, (features, targets), strict=True)
        )
        self.n, self.d = self.features.shape
        self.columns = self.targets[0].size

    def rows(self) -> Iterator[Float[np.ndarray, "rows d"]]:
        return self._pieces(self.features)

    def chunks(self, start: Float[np.ndarray, "d columns"]) -> Iterator[Chunk]:
        """Rows, each with its residual at the parameters `start`."""
        for rows, targets in zip(self.rows(), self._pieces(self.targets), strict=True):
            yield rows, (rows @ start - targets if start.any() else -targets)

    def _pieces(self, array: np.ndarray) -> Iterator[np.ndarray]:
        size = max(_CHUNK_ENTRIES // max(self.d, 1024 if self.columns > 1 else 64), 16)
        for first in range(0, self.n, size):
            piece = np.asarray(array[first : first + size], float)
            yield piece.reshape(len(piece), -1)

    def check_values(self) -> None:
        """Squares of these values get squared again, and summed."""
        for name, array in zip(self._names, (self.features, self.targets), strict=True):
            if not max(float(array.max()), -float(array.min())) < MAX_VALUE:
                for i, row in enumerate(array):
                    for j in np.flatnonzero(~(np.abs(row, dtype=float) < MAX_VALUE)):
                        where = f"{name}[{i}, {j}]" if array.ndim == 2 else f"{name}[{i}]"
                        raise ValueError(
                            f"{name} must be finite and below 1e30, but {where} is {row.flat[j]}."
                        )


def _check_shapes(features: str, targets: str, shape: tuple, target_shape: tuple) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"{features} must be a matrix with one row per example, but it has shape {shape}."
        )
    if len(target_shape) not in (1, 2) or target_shape[0] != shape[0] or 0 in target_shape:
        raise ValueError(
            f"{targets} must have shape ({shape[0]},) or ({shape[0]}, columns) to match the "
            f"{features}, but it has shape {target_shape}."
        )
    if (
        math.prod(target_shape[1:]) > MAX_TARGET_COLUMNS
        or math.prod(target_shape) > MAX_TARGET_ENTRIES
    ):
        raise ValueError(
            f"{targets} may have at most {MAX_TARGET_COLUMNS:,} columns and "
            f"{MAX_TARGET_ENTRIES:.0e} entries, but it has shape {target_shape}."
        )
