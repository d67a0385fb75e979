import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from hdline.problems.data import table, whitened
from tests.data.literal import second_moment_map


@given(st.integers(1, 30), st.integers(1, 8), st.sampled_from([1, 2, 8, 500]), st.integers(0, 999))
def test_the_threshold_is_where_the_second_moment_starts_to_grow(n, d, batch, seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(2, (n, d)) * np.geomspace(1, 0.1, d)
    threshold = hd.DataProblem(rows, np.zeros(n)).threshold(batch)
    below, above = (
        np.abs(np.linalg.eigvalsh(second_moment_map(rows, share * threshold, batch))).max()
        for share in (1 - 1e-6, 1 + 1e-6)
    )
    assert below < 1 + 1e-12
    assert above > 1 + 1e-12


def test_rows_of_unit_norm_make_the_papers_threshold_exact():
    rows = np.random.default_rng(0).standard_t(2, (300, 20))
    problem = hd.DataProblem(rows / np.linalg.norm(rows, axis=1, keepdims=True), np.ones(300))
    assert hd.theory.stability_threshold(problem) == pytest.approx(40)
    assert hd.theory.stability_threshold(problem.limit()) == pytest.approx(40)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("heavy", [1, 4.6, 30])
def test_chunks_in_single_precision_give_the_same_set_up(monkeypatch, batch, heavy):
    rng = np.random.default_rng(1)
    rows, targets = rng.standard_normal((900, 40)), rng.standard_normal((900, 20))
    rows[500] *= heavy

    def set_up():
        problem = hd.DataProblem(rows, targets)
        return problem.threshold(batch), problem.nodes(True).moments.forcing[:, -1]

    expected = set_up()
    monkeypatch.setattr(table, "_CHUNK_ENTRIES", 2**17)
    monkeypatch.setattr(whitened, "_CHEAP_PASS", 0)
    monkeypatch.setattr(whitened, "_KEPT_ENTRIES", 0)
    for actual, wanted in zip(set_up(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4)


@pytest.mark.parametrize("n", [5, 12, 13, 40])
def test_the_solution_is_the_nearest_one_even_with_constant_and_duplicate_columns(n):
    rng = np.random.default_rng(n)
    rows = rng.integers(0, 200, (n, 12), dtype=np.uint8)
    rows[:, 0], rows[:, 1], rows[:, 2] = 0, 7, rows[:, 3]
    targets, start = rng.integers(0, 9, n), rng.standard_normal(12)
    problem = hd.DataProblem(rows, targets, start=start)
    move = np.linalg.lstsq(rows.astype(float), targets - rows @ start, rcond=1e-10)[0]
    np.testing.assert_allclose(problem.solution, start + move, atol=1e-8)
    residual = np.sqrt(np.mean((rows @ (start + move) - targets) ** 2))
    assert problem.noise_std == pytest.approx(residual, abs=1e-7)


def test_a_mapped_array_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_ENTRIES", 2**15)
    monkeypatch.setattr(whitened, "_KEPT_ENTRIES", 0)
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).standard_normal((40_000, 40)))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    tracemalloc.start()
    problem = hd.DataProblem(rows, rows[:, 0])
    problem.nodes(True), problem.threshold(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 3


def test_changing_the_callers_array_changes_nothing():
    rows = np.eye(3)
    problem = hd.DataProblem(rows, np.ones(3))
    rows *= 10
    assert problem.threshold(1) == pytest.approx(6)


ROWS = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": hd.Logistic()}, "must be LeastSquares, not Logistic"),
        ({"features": np.ones(3)}, "one row per example"),
        ({"features": [["a", "b"]] * 3}, "real numbers"),
        ({"features": 0 * ROWS}, "not all be zero"),
        ({"features": np.where(ROWS == 3, np.nan, ROWS)}, r"features\[1, 1\] is nan"),
        ({"targets": [1, np.inf, 2]}, r"targets\[1\] is inf"),
        ({"targets": np.ones(4)}, r"shape \(3,\) or \(3, columns\)"),
        ({"features": np.ma.masked_equal(ROWS, 3)}, "no masked entries"),
        ({"start": np.ones(3)}, r"start must have shape \(2,\)"),
        ({"test": ROWS}, "must be a pair"),
        ({"test": (np.ones((2, 3)), np.ones(2))}, "test must have 2 features"),
        ({"features": np.broadcast_to(1.0, (10**6, 10**5))}, "at most 10,000"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        hd.DataProblem(**{"features": ROWS, "targets": np.ones(3), **changes})


def test_traced_rows_are_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda rows: hd.DataProblem(rows, np.ones(3)).n)(ROWS)
