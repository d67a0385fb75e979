"""A table's rows along K's eigenvectors, each scaled to unit variance."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from hdline.problems.data.basis import Basis
from hdline.problems.data.table import Table

_CHEAP_PASS = 10**8
"""With more products than this in a pass over the rows, single precision is worth its speed."""
_KEPT_ENTRIES = 5 * 10**7


class Whitened:
    """Iterate for the table's chunks. They are kept if they are small, and else made anew."""

    def __init__(self, table: Table, basis: Basis) -> None:
        self.table, self.basis, rank = table, basis, len(basis.eigenvalues)
        self.dtype = np.float64 if table.n * rank**2 < _CHEAP_PASS else np.float32
        self._kept = list(self._chunks()) if table.n * rank <= _KEPT_ENTRIES else None

    def __iter__(self) -> Iterator[Float[np.ndarray, "rows rank"]]:
        return iter(self._kept or self._chunks())

    def _chunks(self) -> Iterator[np.ndarray]:
        whitening = self.basis.vectors / np.sqrt(self.basis.eigenvalues)
        for rows in self.table.rows():
            yield (rows @ whitening).astype(self.dtype, copy=False)
