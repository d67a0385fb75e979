"""Give the cells that the model doubts the real start that `predict` would give them."""

import contextlib
import timeit
from collections.abc import Callable, Generator, Iterable, Iterator

import jax
import numpy as np
from tqdm.auto import tqdm

from hdline.prediction.cohort import Member
from hdline.prediction.engines import Engines
from hdline.prediction.real_start import Effort
from hdline.prediction.verdict import checked
from hdline.problems import DataProblem
from hdline.results import STATUSES, Curve, Readings
from hdline.support.kernels import on_cpu
from hdline.sweeps.cells import Batch, Outcome

_COHORT_ON_CPU, _COHORT_ON_ACCELERATOR = 8, 32


def with_checks(
    outcomes: Generator[Outcome],
    rebuild: Callable[[np.ndarray], Iterable[Batch | Outcome]],
    budget: float,
    progress: bool,
) -> Generator[Outcome]:
    """The cells that are not in doubt as they come, and then the others.

    Their problems are built again, since keeping them all could take far more memory.
    """
    doubted: dict[int, Outcome] = {}
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            is_doubted = _is_doubted(outcome)
            doubted |= _doubted_among([outcome])
            if not is_doubted.all():
                yield outcome.take(~is_doubted) if is_doubted.any() else outcome

    options = {"desc": "running doubtful cells", "unit": " cells", "leave": False}
    with tqdm(total=len(doubted), disable=not (progress and doubted), **options) as bar:
        for batch in rebuild(np.array(sorted(doubted), int)):
            for cell in _checked(batch, doubted, budget) if isinstance(batch, Batch) else [batch]:
                yield cell
                bar.update(len(cell.cells))


def seconds_to_check(batch: Batch, outcomes: list[Outcome], budget: float) -> float:
    """An estimate for all of the batch's doubtful cells, from a cohort in the middle."""
    doubted = _doubted_among(outcomes)
    if not doubted:
        return 0.0
    parts = np.array_split(sorted(doubted), max(len(doubted) // _cohort_size(batch), 1))
    sample = batch.take(np.isin(batch.cells, parts[len(parts) // 2]))
    timings = timeit.repeat(lambda: list(_checked(sample, doubted, budget)), number=1, repeat=2)
    return len(doubted) / len(sample.cells) * min(timings)


def _doubted_among(outcomes: list[Outcome]) -> dict[int, Outcome]:
    return {o.cells[i]: o.take(i) for o in outcomes for i in np.flatnonzero(_is_doubted(o))}


def _is_doubted(outcome: Outcome) -> np.ndarray:
    status = outcome.values.get("status", np.zeros(len(outcome.cells)))
    return status == STATUSES.index("untrusted")


def _cohort_size(batch: Batch) -> int:
    if not on_cpu():
        return _COHORT_ON_ACCELERATOR
    # Picking a table's rows costs next to nothing, so a CPU gains nothing by sharing them.
    return 1 if isinstance(batch.problem, DataProblem) else _COHORT_ON_CPU


def _checked(batch: Batch, bare: dict[int, Outcome], budget: float) -> Iterator[Outcome]:
    """A cohort always has the same size, so that it compiles once. A few cells go faster alone."""
    size, first_runs = _cohort_size(batch), Effort().wave(0)
    for part in batch.in_parts(size):
        count, cohort = len(part.cells), None
        for i, cell in enumerate(part.in_parts(1)):
            try:
                engines = Engines.of(cell.problem, cell.take(0).rules, int(cell.batch_size))
                if count > max(size // 2, 1):
                    cohort = cohort or engines.cohort(part.padded_rules(size), size, first_runs)
                    engines = engines._replace(first_runs=Member(cohort, i))
                curve = _checked_curve(bare[cell.cells[0]], engines, budget)
            except ValueError as error:
                yield Outcome.of_error(cell.cells, error)
            else:
                yield Outcome.of(cell.cells, jax.tree.map(lambda x: np.asarray(x)[None], curve))


def _checked_curve(bare: Outcome, engines: Engines, budget: float) -> Curve:
    values = {"test_risk": None, "statistics": {}, "modes": None, **bare.values}
    model = Readings(*(values[name] for name in Readings._fields))
    return checked(model, values["t"], values["steps"], engines, budget)
