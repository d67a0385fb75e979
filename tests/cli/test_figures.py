import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import by_precision


def curves(path):
    """The rows of a figure's data by panel, series and source, as arrays of t, value, q10, q90."""
    groups = defaultdict(list)
    for panel, series, source, *numbers in list(csv.reader(Path(path).read_text().splitlines()))[
        1:
    ]:
        groups[panel, series, source].append([float(x or "nan") for x in numbers])
    return {key: np.transpose(rows) for key, rows in groups.items()}


@pytest.mark.thorough
def test_figure_four_and_the_table(command):
    assert command("figures", "Fig4", "table1", "--out", "out")[0] == 0
    assert Path("out/figure4.pdf").read_bytes().startswith(b"%PDF")
    data = curves("out/figure4.csv")
    np.testing.assert_allclose(
        data["a", "δ = 0.4", "ode"][1, -20:], data["a", "δ = 0.4", "law"][1, -20:], 0.01
    )
    table = np.genfromtxt("out/table1.csv", delimiter=",", names=True)
    table = table[table["delta"] != 0.8]
    for name in ("risk", "step_size"):
        np.testing.assert_allclose(table[f"{name}_measured"], table[f"{name}_predicted"], atol=0.01)


@pytest.mark.slow
def test_figure_six_takes_colour_images(command):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 400)
    images = rng.integers(0, 200, (400, 8, 8, 3)) + 20 * labels[:, None, None, None]
    np.savez("_part$0$.npz", X=images.astype(np.uint8), Y=labels)
    assert command("figures", "6", "--data", "_part$0$.npz", "--out", "out")[0] == 0
    data, n = curves("out/figure6.csv"), np.sum(labels < 2)
    predicted, real = (data["a", f"n = {n}", source][1] for source in ("ode", "sgd"))
    np.testing.assert_allclose(real, predicted, rtol=0.1)
    assert predicted[-1] < predicted[0] / 2


@pytest.mark.thorough
def test_only_figure_six_needs_scikit_learn(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    status, _, error = command("figures", "6", "--out", "out")
    assert status == 1
    assert "pip install scikit-learn" in error
    monkeypatch.setattr("hdline.cli.figures.FIGURES", {"figure6": None})
    status, printed, _ = command("figures", "--out", "out")
    assert status == 0
    assert "Left out: Figure 6" in printed
    assert Path("out/table1.csv").exists()


def test_an_unknown_figure(command):
    status, _, error = command("figures", "9", "--out", "out")
    assert status == 1
    assert "Unknown figure '9'" in error


@pytest.mark.slow
def test_every_figure_shows_what_the_paper_says(command):
    assert command("figures", "--out", "out")[0] == 0
    one, two, three, five = (curves(f"out/figure{i}.csv") for i in (1, 2, 3, 5))
    widths = [np.mean(np.diff(one["a", f"d = {2**k}", "sgd"][2:], axis=0)) for k in (8, 10, 12, 14)]
    assert np.all(np.diff(widths) < 0)
    polyak, search = (two["a", f"{r}, s = 3.5", "ode"][1, -1] for r in ("Polyak", "line search"))
    # In float32, a risk stops falling at the square of a few rounding units.
    assert polyak < by_precision(1e-5 * search, (4 * np.finfo(np.float32).eps) ** 2)
    for data, series in ((three, "‖X₀‖² = 4"), (five, "λ₂ = 1/8")):
        assert data["c", series, "ode"][1, -1] == pytest.approx(
            data["c", series, "law"][1, -1], rel=1e-4
        )
        assert data["c", series, "sgd"][1, -1] == pytest.approx(
            data["c", series, "law"][1, -1], rel=0.1
        )
