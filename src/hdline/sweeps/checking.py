"""Give the cells that the model doubts the real start that `predict` would give them."""

import contextlib
import timeit
from collections.abc import Callable, Generator, Iterable

import jax
import numpy as np
from tqdm.auto import tqdm

from hdline.prediction.engines import Engines
from hdline.prediction.verdict import checked
from hdline.results import STATUSES, Readings
from hdline.sweeps.cells import Batch, Outcome


def with_checks(
    outcomes: Generator[Outcome],
    rebuild: Callable[[np.ndarray], Iterable[Batch | Outcome]],
    budget: float,
    progress: bool,
) -> Generator[Outcome]:
    """The cells that are not in doubt as they come, and then the others one by one.

    Their problems are built again, since keeping them all could take far more memory.
    """
    doubted: dict[int, Outcome] = {}
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            is_doubted = _is_doubted(outcome)
            doubted |= {outcome.cells[i]: outcome.take(i) for i in np.flatnonzero(is_doubted)}
            if not is_doubted.all():
                yield outcome.take(~is_doubted) if is_doubted.any() else outcome

    options = {"desc": "running doubtful cells", "unit": " cells", "leave": False}
    with tqdm(total=len(doubted), disable=not (progress and doubted), **options) as bar:
        for batch in rebuild(np.array(sorted(doubted), int)):
            for cell in batch.in_parts(1) if isinstance(batch, Batch) else [batch]:
                if isinstance(cell, Batch):
                    cell = _checked(cell, doubted.pop(cell.cells[0]), budget)
                yield cell
                bar.update(len(cell.cells))


def seconds_to_check(batch: Batch, outcomes: list[Outcome], budget: float) -> float:
    """An estimate for all of the batch's doubtful cells, from the middle one."""
    doubted = [each.take(i) for each in outcomes for i in np.flatnonzero(_is_doubted(each))]
    if not doubted:
        return 0.0
    bare = doubted[len(doubted) // 2]
    cell = batch.take(batch.cells == bare.cells)
    timings = timeit.repeat(lambda: _checked(cell, bare, budget), number=1, repeat=2)
    return len(doubted) * min(timings)


def _is_doubted(outcome: Outcome) -> np.ndarray:
    status = outcome.values.get("status", np.zeros(len(outcome.cells)))
    return status == STATUSES.index("untrusted")


def _checked(cell: Batch, bare: Outcome, budget: float) -> Outcome:
    values = {"test_risk": None, "statistics": {}, "modes": None, **bare.values}
    model = Readings(*(values[name] for name in Readings._fields))
    try:
        engines = Engines.of(cell.problem, cell.take(0).rules, int(cell.batch_size))
        curve = checked(model, values["t"], values["steps"], engines, budget)
    except ValueError as error:
        return Outcome.of_error(cell.cells, error)
    return Outcome.of(cell.cells, jax.tree.map(lambda x: np.asarray(x)[None], curve))
