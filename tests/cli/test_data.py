import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hdline
from hdline.cli.learning import report
from hdline.cli.learning.dataset import load
from hdline.cli.learning.script import script_files
from tests.helpers import rounding, standard_error


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((500, 20)) * rng.pareto(3, (500, 1))
    cells = np.column_stack([rows, rows[:, 0] + 0.3 * rng.standard_normal(500)])
    headings = ",".join([*"abcdefghijklmnopqrst", "y"])
    np.savetxt(tmp_path / "table.csv", cells, delimiter=",", header=headings, comments="")
    return cells


def test_a_config_names_data_and_a_doubtful_curve_is_run_for_real(command, table):
    config = '[Problem]\nFile = "table.csv"\ntarget = "y"\n[time]\nepochs = 2\n[sgd]\nruns = 0\n'
    Path("config.toml").write_text(config + '[rule]\nkind = "adagrad_norm"\nb = 0.1\neta = 2\n')
    status, printed, _ = command("run", "config.toml", "--out", "out")
    curves = np.genfromtxt("out/curves.csv", delimiter=",", names=True)
    assert status == 0
    assert "the first 1,000 steps were run for real" in printed
    assert curves["standard_error"][-1] > 0
    assert (curves["epochs"][-1], curves["steps"][-1]) == (2, 1000)
    assert curves["risk"][0] == pytest.approx(np.mean(table[:, -1] ** 2) / 2)

    Path("config.toml").write_text(Path("config.toml").read_text() + "[predict]\ncheck = false\n")
    _, printed, _ = command("run", "config.toml", "--out", "bare")
    assert "untrusted" in printed
    assert "check = false" in Path("bare/resolved.toml").read_text()


@pytest.fixture
def houses(tmp_path):
    """Uneven units, a large mean price and a category. 401 rows leave a last batch of one."""
    rng = np.random.default_rng(1)
    rows, kinds = rng.standard_normal((501, 8)), rng.integers(2, size=501)
    prices = 500 + rows @ rng.standard_normal(8) + kinds + rng.standard_normal(501)
    rows = 100 + rows * np.geomspace(1, 1e4, 8)
    cells = np.column_stack([rows, np.array(["x", "y"])[kinds], prices])
    headings = 'a,b,c,d,e,f,g,"$n\n""""""import os",kind,price'
    np.savetxt(tmp_path / "houses.csv", cells, "%s", ",", header=headings, comments="")
    return np.column_stack([rows, kinds == 0, kinds == 1]), prices


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"centre": True, "intercept": True},
        {"standardise": True, "normalise_rows": True, "relu_features": 5},
    ],
)
def test_the_script_prepares_the_rows_as_the_command_did(houses, tmp_path, options):
    dataset = load(hdline.LeastSquares(), tmp_path / "houses.csv", "price", holdout=0.2, **options)
    for name, content in script_files(dataset, 4, {"constant": (hdline.Constant(1.0), 5)}).items():
        (tmp_path / name).write_bytes(content)
    script, parts = (
        runpy.run_path(tmp_path / "train.py"),
        (dataset.problem.train, dataset.problem.test),
    )
    for values, name in zip(script["load"](), ("features", "targets"), strict=True):
        np.testing.assert_allclose(
            values, np.vstack([getattr(p, name) for p in parts]), rounding(0)
        )
    assert "import os" not in (tmp_path / "train.py").read_text()
    first, second = script["epochs"](130, np.random.default_rng(0), False)
    assert (first.shape, second.shape, len(np.unique(first))) == ((100, 4), (30, 4), 400)


OPTIONS = ["--target", "price", "--epochs", 4, "--batch-size", 4, "--holdout", 0.2, "--runs", 64]


@pytest.mark.slow
@pytest.mark.parametrize("extras", [{}, {"momentum": 0.8, "weight_decay": 0.02}])
def test_the_script_trains_as_the_report_says(command, houses, extras):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in extras.items()]
    arguments = "houses.csv", *OPTIONS, *flags, "--standardise", "--out", "out"
    status, printed, _ = command("data", *arguments)
    assert status == 0
    assert Path("out/report.txt").read_text() in printed
    for condition in ("spread", "from the targets", "no bias", "zero weights", "short last"):
        assert condition in printed
    script = runpy.run_path("out/train.py")
    inputs, targets = map(np.asarray, script["load"]())
    safe = float(re.search(r"safe learning rate +(\S+)", printed)[1])
    problem = hdline.DataProblem(inputs[:401], targets[:401])
    threshold = hdline.theory.stability_threshold(problem, 4, hdline.SGD(0.1, **extras))
    assert safe == pytest.approx(float(threshold) * 4 / 10, rel=1e-3)
    assert list(script["ADVICE"]) == ["constant", "cosine", "adagrad_norm"]

    def held_out_risks(advice, with_replacement):
        rngs = map(np.random.default_rng, range(64))
        weights = np.array(
            [script["train"](*advice, inputs, targets, r, with_replacement) for r in rngs]
        )
        return np.mean((inputs[401:] @ weights - targets[401:]) ** 2, axis=(1, 2)) / 2, weights[0]

    alone = subprocess.check_output([sys.executable, "out/train.py"], text=True)
    sections = printed.split("\nBest ")[1:]
    for (kind, advice), section in zip(script["ADVICE"].items(), sections, strict=True):
        assert re.search(r"optimiser = (.*)", section)[1] in Path("out/train.py").read_text()
        mean, error = map(float, re.search(r"held-out.*runs (\S+) ± (\S+)", section).groups())
        (drawn, _), (shuffled, weights) = (held_out_risks(advice, flag) for flag in (True, False))
        assert abs(drawn.mean() - mean) < 4.5 * np.hypot(error, standard_error(drawn))
        assert shuffled.mean() < mean + 4.5 * np.hypot(error, standard_error(shuffled))
        said = float(re.search(rf"{kind}: held-out risk (\S+)", alone)[1])
        assert said == pytest.approx(shuffled[0], rel=1e-4)
        # The saved preparation serves the table's own rows, in their own units.
        with np.load("out/preparation.npz") as saved:
            prices = script["prepare"](houses[0], saved) @ weights + saved["target_shift"]
        assert np.mean((prices.ravel() - houses[1]) ** 2) / 2 < 1.5 * mean
    assert command("run", "out/constant.toml", "--out", "again")[0] == 0
    assert Path("again/curves.csv").read_text() == Path("out/constant.csv").read_text()


@pytest.mark.slow
def test_there_is_no_best_when_training_does_not_help(command):
    # A time stamp dwarfs the other features, so that no safe rate can learn from them.
    rng = np.random.default_rng(0)
    rows, stamps = rng.standard_normal((501, 9)), rng.uniform(1.6e9, 1.7e9, 501)
    held_out = np.random.default_rng(0).permutation(501)[401:]
    prices = rows[:, 0] - rows[held_out, 0].mean()
    np.savez("stamped.npz", x=rows, stamp=stamps, price=prices)
    Path("out").mkdir()
    Path("out/train.py").write_text("an earlier run's")
    status, printed, _ = command("data", "stamped.npz", *OPTIONS, "--out", "out", "--force")
    assert status == 0
    assert printed.count("Training did not help") == 3
    assert "--standardise, or --drop 'stamp'" in printed
    assert "best" not in printed.lower()
    assert not {"train.py", "constant.toml"} & {path.name for path in Path("out").iterdir()}


def test_even_features_need_no_remedy_unless_training_fails(table, tmp_path):
    dataset = load(hdline.LeastSquares(), tmp_path / "table.csv", "y", standardise=True)
    assert report.remedies(dataset, has_failed=False) == ""
    assert "--relu-features" in report.remedies(dataset, has_failed=True)
