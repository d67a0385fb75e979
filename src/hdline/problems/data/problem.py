"""A learning problem on a user's own rows."""

import copy
import threading
from collections.abc import Callable
from typing import Any, final

import jax
import numpy as np

from hdline.losses import AbstractLoss, LeastSquares
from hdline.problems.data.basis import Quadratic, basis_of, check_size, risk_of
from hdline.problems.data.moments import moments_of
from hdline.problems.data.nodes import Nodes, nodes_of
from hdline.problems.data.table import Table
from hdline.problems.data.threshold import exact_threshold
from hdline.problems.data.whitened import Whitened
from hdline.support.checks import FINITE, check, check_count, check_type
from hdline.support.numerics import is_double, is_traced

_LEAST_SQUARES = LeastSquares()
_SETTING_UP = threading.RLock()


@final
@jax.tree_util.register_static
class DataProblem:
    """Minimise the mean of ½‖⟨f_j, X⟩ − y_j‖² over rows that SGD draws with replacement.

    What is worked out from the rows is kept, so build a problem once and reuse it.

    Args:
        features: An n×d matrix of any real type. A `numpy.memmap` is read in chunks.
        targets: n numbers, or n rows of them such as one-hot classes.
        loss: Only `LeastSquares()`.
        start: X₀, of shape (d,) or (d, columns) as the targets are. None is zero.
        test: Held-out features and targets. Curves then have a `test_risk`.
    """

    infinite = ()

    def __init__(
        self,
        features: Any,
        targets: Any,
        *,
        loss: AbstractLoss = _LEAST_SQUARES,
        start: Any = None,
        test: tuple[Any, Any] | None = None,
    ) -> None:
        check_type("loss", loss, AbstractLoss, "hd.LeastSquares()")
        if not isinstance(loss, LeastSquares):
            raise ValueError(
                f"A DataProblem's loss must be LeastSquares, not {type(loss).__name__}."
            )
        if len(shape := getattr(features, "shape", ())) == 2:
            check_size(*shape)  # Before anything is copied.
        self.train = Table(features, targets)
        check_size(self.train.n, self.train.d)
        self.test = None if test is None else _held_out(test, self.train)
        for table in filter(None, (self.train, self.test)):
            table.check_values()
        self.loss, self.is_limit = loss, False
        self.start = _start(start, self.train)
        self.basis = basis_of(self.train, self.start)
        self._kept: dict[Any, Any] = {}

    @property
    def n(self) -> int:
        """The number of training rows. An epoch lasts t = n/d."""
        return self.train.n

    @property
    def d(self) -> int:
        """The number of features."""
        return self.train.d

    @property
    def noise_std(self) -> float:
        """ω, the root mean squared residual of the solution."""
        return self.basis.noise_std

    @property
    def solution(self) -> np.ndarray:
        """X*, the least-squares solution nearest to the start."""
        solution = self.start - self.basis.vectors @ self.basis.error
        return solution.reshape(self.d, *self.train.targets.shape[1:])

    def limit(self) -> DataProblem:
        """The paper's recipe: its limit ODE for this K, X* and ω, which ignores uneven rows."""
        return self._as_limit(True)

    def finite(self) -> DataProblem:
        """The problem that this is the limit of."""
        return self._as_limit(False)

    def _as_limit(self, is_limit: bool) -> DataProblem:
        other = copy.copy(self)
        other.is_limit = is_limit
        return other

    def keep[T](self, name: Any, build: Callable[[], T]) -> T:
        """`build()`, worked out once for this problem and its limit."""
        with _SETTING_UP:
            if name not in self._kept:
                self._kept[name] = build()
        return self._kept[name]

    def threshold(self, batch_size: Any) -> float:
        """The constant γ above which real SGD diverges in mean square."""
        if is_traced(batch_size):
            raise ValueError("A DataProblem's batch_size cannot be traced: loop over it, or sweep.")
        size = check_count("batch_size", batch_size)
        return self.keep(("threshold", size), lambda: exact_threshold(self.whitened(), size))

    def test_risk(self) -> Quadratic | None:
        """The held-out risk, for moves along K's eigenvectors."""
        test, vectors = self.test, self.basis.vectors
        return test and self.keep("test risk", lambda: risk_of(test, self.start, vectors))

    def nodes(self, compress: bool) -> Nodes:
        def build() -> Nodes:
            moments = None if self.is_limit else self.keep("moments", measure)
            return nodes_of(self.basis, moments, self.test_risk(), compress)

        def measure() -> Any:
            return moments_of(self.whitened(), self.start)

        return self.keep(("nodes", self.is_limit, compress, is_double()), build)

    def whitened(self) -> Whitened:
        return self.keep("whitened", lambda: Whitened(self.train, self.basis))

    def __repr__(self) -> str:
        held_out = "" if self.test is None else f", {self.test.n:,} held out"
        sizes = f"{self.n:,} rows{held_out}, {self.d:,} features, {self.train.columns} target(s)"
        return f"DataProblem({sizes}){'.limit()' * self.is_limit}"


def _held_out(test: Any, train: Table) -> Table:
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise ValueError(f"test must be a pair (features, targets), but it is {test!r:.60}.")
    table = Table(*test, prefix="test ")
    if (table.d, table.columns) != (train.d, train.columns):
        raise ValueError(
            f"test must have {train.d} features and {train.columns} target column(s), as the "
            f"training rows do, but it has {table.d} and {table.columns}."
        )
    if table.headings and train.headings and table.headings != train.headings:
        raise ValueError("test must have the training rows' columns, in the same order.")
    return table


def _start(start: Any, train: Table) -> np.ndarray:
    shape = (train.d, *train.targets.shape[1:])
    if start is None:
        return np.zeros((train.d, train.columns))
    if is_traced(start):
        raise ValueError("A DataProblem is set up on the host: build it outside jit and vmap.")
    check("start", start, FINITE)
    if np.shape(start) != shape:
        raise ValueError(f"start must have shape {shape}, but it has shape {np.shape(start)}.")
    return np.array(start, float).reshape(train.d, -1)
