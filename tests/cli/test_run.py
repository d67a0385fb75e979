import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

CONFIGS = Path(__file__).parents[2] / "configs"
CONFIG = """
[problem]
eigenvalues = "lambda.npy"
teacher = "teacher.csv"
noise_std = 0.5
[rule]
kind = "AdaGrad-Norm"
b = 1
eta = 1
[time]
steps = 2000
"""


@pytest.fixture
def config(tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    np.save(folder / "lambda.npy", np.linspace(0.5, 1.5, 200))
    np.savetxt(folder / "teacher.csv", np.full(200, 0.1))
    (folder / "config.toml").write_text(CONFIG)
    return folder / "config.toml"


def read_curves(path):
    return np.genfromtxt(path, delimiter=",", names=True)


def assert_prediction_lies_on_sgd(curves):
    for name in ("risk", "step_size"):
        bound = 4.5 * curves[f"sgd_{name}_se"] + 0.03 * curves[name]
        np.testing.assert_array_less(np.abs(curves[name] - curves[f"sgd_{name}_mean"]), bound)


def test_a_users_spectrum_gives_a_table_a_picture_and_a_config_that_repeats_it(command, config):
    status, printed, _ = command("run", config, "--out", "a")
    curves = read_curves("a/curves.csv")
    assert status == 0
    assert (curves["t"][-1], curves["steps"][-1]) == (10, 2000)
    assert curves["risk"][0] == pytest.approx((2 + 0.25) / 2)
    assert_prediction_lies_on_sgd(curves)
    assert f"{curves['risk'][-1]:.6g}" in printed
    assert f"{curves['sgd_risk_se'][-1]:.2g}" in printed
    assert Path("a/curves.png").read_bytes().startswith(b"\x89PNG")
    resolved = tomllib.loads(Path("a/resolved.toml").read_text())
    assert resolved["sgd"] == {"batch_size": 1, "runs": 30, "seed": 0}
    assert {"hdline", "jax", "teacher_sha256"} <= set(resolved["provenance"])
    assert command("run", "a/resolved.toml", "--out", "b")[0] == 0
    assert Path("a/curves.csv").read_text() == Path("b/curves.csv").read_text()


def test_only_the_same_run_or_force_replaces_results(command, config):
    assert command("run", config, "--out", "out")[0] == 0
    assert command("run", config, "--out", "out")[0] == 0
    first = Path("out/curves.csv").read_text()
    np.savetxt(config.parent / "teacher.csv", np.full(200, 0.2))
    status, _, error = command("run", config, "--out", "out")
    assert (status, Path("out/curves.csv").read_text()) == (1, first)
    assert "--force" in error
    assert "what was read for 'teacher' changed" in error
    assert command("run", config, "--out", "out", "--force")[0] == 0
    assert Path("out/curves.csv").read_text() != first
    assert sorted(os.listdir("out")) == ["curves.csv", "curves.png", "resolved.toml"]


@pytest.mark.thorough
def test_divergence_is_an_answer(command, config):
    config.write_text(CONFIG.replace('"AdaGrad-Norm"\nb = 1\neta = 1', '"constant"\nstep_size = 9'))
    status, printed, _ = command("run", config, "--out", "out")
    assert status == 0
    assert "prediction: diverged" in printed
    assert "runs: 30 diverged" in printed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eta = 1", "etta = 1", "Unknown key 'etta' in [rule]. Did you mean 'eta'?"),
        ("eta = 1", "", "[rule] needs eta"),
        ("eta = 1", "eta = nan", "eta must be non-negative"),
        ("eta = 1", "eta = 'one'", "real numbers"),
        ("eta = 1", "eta = [1, 2]", "single number"),
        ("[time]", "[times]", "Unknown table 'times'"),
        ("AdaGrad-Norm", "adam", "Unknown kind 'adam'"),
        ("steps = 2000", "steps = 2000\nhorizon = 1", "either horizon"),
        ("steps = 2000", "horizon = 1e-9", "at least one step"),
        ("steps = 2000", "steps = ", "not valid TOML"),
        ("steps = 2000", "steps = 9\n[sgd]\nruns = -1", "runs must be a whole number"),
        ("lambda.npy", "missing.npy", "missing.npy: No such file"),
        ('"lambda.npy"', "[1, -1]", "eigenvalues[1] is -1"),
        ('"lambda.npy"', "[1, 1]", "teacher must have the eigenvalues' shape"),
    ],
)
def test_a_bad_config_gets_one_line_and_writes_nothing(command, config, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    status, _, error = command("run", config, "--out", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert not Path("out").exists()


def test_the_installed_command_runs_the_quickstart_in_double_precision(tmp_path, monkeypatch):
    for name in ("JAX_ENABLE_X64", "XLA_FLAGS", "EQX_ON_ERROR"):
        monkeypatch.delenv(name, raising=False)
    program = Path(sys.executable).with_name("hdline")
    jupyter = {"MPLBACKEND": "module://a_notebooks_own_backend"}
    subprocess.run(
        [program, "run", CONFIGS / "quickstart.toml", "--out", tmp_path],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")} | jupyter,
        check=True,
    )
    assert_prediction_lies_on_sgd(read_curves(tmp_path / "curves.csv"))
    assert 'precision = "float64"' in (tmp_path / "resolved.toml").read_text()


def test_help_needs_no_jax_and_the_library_leaves_its_configuration_alone():
    code = (
        "import sys, hdline, hdline.cli.main; assert 'jax' not in sys.modules;"
        "import jax; before = dict(jax.config.values);"
        "hdline.predict, hdline.simulate, hdline.tune, hdline.DataProblem, hdline.theory;"
        "assert not {'matplotlib', 'xarray', 'pandas', 'duckdb', 'sklearn'} & set(sys.modules);"
        "[getattr(hdline, name) for name in hdline.__all__];"
        "assert before.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    sorted(set(CONFIGS.glob("*.toml")) - set(CONFIGS.glob("sweep*"))),
    ids=lambda path: path.stem,
)
def test_every_example_config(command, path):
    assert command("run", path, "--out", "out")[0] == 0
    assert np.all(np.isfinite(read_curves("out/curves.csv")["risk"]))
