import errno
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray

import hdline as hd
from hdline.sweeps.store import only_writer
from tests.helpers import rounding

CONFIGS = Path(__file__).parents[2] / "configs"
CONFIG = """
[sweep.problems."_own $^$"]
eigenvalues = "spectrum.csv"
teacher = "spectrum.csv"
noise_std = 0.3
[sweep.problems.wishart]
kind = "marchenko_pastur"
ratio = 0.5
noise_std = 0.3
[rule]
kind = "adagrad_norm"
b = 1
[time]
horizon = 100
points = 3
[predict]
check = false
[sweep.axes]
eta = { from = 0.1, to = 10, points = 21, log = true }
d = [50, 200]
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "spectrum.csv").write_text((CONFIGS / "spectrum.csv").read_text())
    (tmp_path / "sweep.toml").write_text(CONFIG)
    return tmp_path / "sweep.toml"


def start(config, out, *options, devices=1):
    """The installed command, in a process of its own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    program = Path(sys.executable).with_name("hdline")
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([program, "sweep", config, "--out", out, *options], env=environment)
    signal.signal(signal.SIGINT, before)
    return process


def cluster_of(processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [
            "--coordinator",
            f"127.0.0.1:{free.getsockname()[1]}",
            "--processes",
            str(processes),
        ]


def results_in(folder):
    return xarray.load_dataset(Path(folder, "sweep.nc"))


def test_one_file_holds_the_cells_and_how_they_were_made(command, config):
    status, printed, _ = command("sweep", config, "--out", "out")
    results = results_in("out")
    assert status == 0
    assert "curves.png, heat_map.png" in printed
    assert results.format_version == 1
    assert "jax" in results.versions
    assert tomllib.loads(results.config)["sweep"]["axes"]["d"] == [50, 200]
    problem, cell = hd.problems.marchenko_pastur(0.5, d=200, noise_std=0.3), {"d": 200, "eta": 1.0}
    curve = hd.predict(problem, hd.AdaGradNorm(1.0, 1.0), results.t.values)
    np.testing.assert_allclose(results.risk.sel(problem="wishart", **cell), curve.risk, rtol=1e-9)
    assert results.status.sel(problem="wishart", **cell) == "ok"
    assert np.isfinite(results.risk.sel(problem="_own $^$", d=200)).all()
    assert (results.status.sel(problem="_own $^$", d=50) == "invalid").all()
    assert not list(Path("out").glob("chunks*"))
    assert command("sweep", "out/resolved.toml", "--out", "again")[0] == 0
    xarray.testing.assert_identical(results_in("again"), results)


def test_a_change_or_a_second_writer_is_refused(command, config):
    assert command("sweep", config, "--out", "out")[0] == 0
    before = Path("out/sweep.nc").read_bytes()
    with only_writer(Path("out"), 0):
        error = command("sweep", config, "--out", "out", "--force")[2]
        assert "Another sweep is writing to out, and holds out/.lock-0" in error
    with Path("spectrum.csv").open("a") as file:
        file.write("1.0,1.0\n")
    assert "spectrum.csv changed" in command("sweep", config, "--out", "out")[2]
    config.write_text(CONFIG.replace("b = 1", "b = 2"))
    assert "the config's rule.b and the data file" in command("sweep", config, "--out", "out")[2]
    assert Path("out/sweep.nc").read_bytes() == before
    Path("spectrum.csv").write_text((CONFIGS / "spectrum.csv").read_text())
    assert command("sweep", config, "--out", "out", "--force")[0] == 0
    Path("out/sweep.nc").write_bytes(before[:100])
    assert "is damaged" in command("sweep", config, "--out", "out")[2]
    assert command("sweep", config, "--out", "out", "--force")[0] == 0
    np.testing.assert_array_less(results_in("out").step_size.sel(eta=1.0, t=0, d=200), 0.5)


@pytest.mark.parametrize("writes", [0, 2])
@pytest.mark.thorough
def test_a_full_disk_loses_nothing(command, config, monkeypatch, writes):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, error = command("sweep", config, "--out", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert "No space left" in error
    assert len(list(Path("out").glob("chunks*/*"))) == max(writes - 1, 0)
    for out in ("out", "whole"):
        assert command("sweep", config, "--out", out)[0] == 0
    xarray.testing.assert_identical(results_in("out"), results_in("whole"))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(RuntimeError("Query interrupted"), 130, "interrupted"), (MemoryError(), 1, "out of memory")],
)
def test_a_failed_read_is_tried_again(command, config, monkeypatch, error, status, message):
    def read_sheet(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("hdline.cli.files.arrays.read_sheet", read_sheet)
        failed, _, said = command("sweep", config, "--out", "out")
    assert (failed, said.count("\n")) == (status, 1)
    assert message in said
    assert command("sweep", config, "--out", "out")[0] == 0
    assert (results_in("out").status.sel(d=200) != "invalid").all()


@pytest.mark.thorough
def test_a_large_seed_is_saved(command):
    Path("seeds.toml").write_text(
        '[problem]\nkind = "isotropic"\nd = 50\n[rule]\nkind = "constant"\nstep_size = 0.5\n'
        "[time]\nhorizon = 2\npoints = 4\n[sgd]\nruns = 2\n"
        '[sweep]\nmode = "simulate"\naxes = { seed = [1, 3000000000] }\n'
    )
    assert command("sweep", "seeds.toml", "--out", "out")[0] == 0
    cell = results_in("out").sel(seed=3_000_000_000)
    key = jax.random.key(np.uint32(3_000_000_000))
    runs = hd.simulate(hd.problems.isotropic(50), hd.Constant(0.5), cell.t.values, key=key, runs=2)
    np.testing.assert_allclose(cell.risk, runs.risk, rtol=rounding(1e-9))


def test_a_dry_run_writes_nothing(command, config):
    status, printed, _ = command("sweep", config, "--out", "out", "--dry-run")
    assert status == 0
    assert "cells: 84 (2 problem × 21 eta × 2 d)" in printed
    assert "estimated time" in printed
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("d = [", "dd = [", "Nothing has a field 'dd'"),
        ("log = true", "logs = true", "Did you mean 'log'?"),
        ("from = 0.1", "from = 0", "eta.from must be positive"),
        ("ratio", "ration", "Unknown key 'ration' in [sweep.problems.wishart]"),
        ("d = [50, 200]", "rule = ['dog']", "[sweep.rules.NAME]"),
        ("horizon = 100", "", "either horizon"),
        ("[rule]", "[sweep]\nplots = ['pie']\n[rule]", "Unknown plot 'pie'"),
    ],
)
def test_a_bad_sweep_gets_one_line(command, config, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    status, _, error = command("sweep", config, "--out", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_stopped_sweep_resumes_to_the_same_numbers(command, config, tmp_path):
    config.write_text(CONFIG.replace("points = 21", "points = 1500"))
    for stop, status, options in (
        (signal.SIGINT, 130, []),
        (signal.SIGKILL, -signal.SIGKILL, []),
        (signal.SIGTERM, -signal.SIGTERM, [*cluster_of(1), "--process-id", "0"]),
    ):
        earlier = len(list(tmp_path.glob("out/chunks*/*.npz")))
        process = start(config, tmp_path / "out", *options)
        while len(list(tmp_path.glob("out/chunks*/*.npz"))) < earlier + 3:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.wait() == status
        assert not (tmp_path / "out/sweep.nc").exists()
    assert [command("sweep", config, "--out", out)[0] for out in ("out", "whole")] == [0, 0]
    xarray.testing.assert_identical(results_in("out"), results_in("whole"))


@pytest.mark.parametrize("mode", ["predict", "simulate"])
@pytest.mark.slow
def test_two_processes_with_several_devices_agree_with_one(command, config, mode):
    checked = CONFIG.replace("check = false", "").replace("to = 10,", "to = 3,")
    config.write_text(f'[sweep]\nmode = "{mode}"\n[sgd]\nruns = 4\n{checked}')
    cluster = cluster_of(2)
    processes = [start(config, "split", *cluster, "--process-id", k, devices=3) for k in "01"]
    assert command("sweep", config, "--out", "whole")[0] == 0
    assert [process.wait(300) for process in processes] == [0, 0]
    xarray.testing.assert_allclose(results_in("split"), results_in("whole"), rtol=1e-9, atol=0)


@pytest.fixture
def ready(command):
    def run(name):
        status, printed, _ = command("sweep", CONFIGS / f"{name}.toml", "--out", name)
        assert status == 0
        assert "no " not in printed
        return results_in(name)

    return run


@pytest.mark.slow
def test_the_small_sweep(ready):
    final = ready("sweep").excess_risk.isel(t=-1)
    assert (final.sel(noise_std=0.03) < final.sel(noise_std=3.0)).all()


@pytest.mark.slow
def test_runs_concentrate_as_the_root_of_d(ready):
    spread = ready("sweep-concentration").risk.std("run").isel(t=slice(-30, None)).mean("t")
    assert np.polyfit(np.log(spread.d), np.log(spread), 1)[0] == pytest.approx(-0.5, abs=0.06)


@pytest.mark.slow
def test_the_phase_diagram_matches_table_one(ready):
    results = ready("sweep-phase-diagram")
    total = results.density_exponent + results.error_exponent
    assert ((results.status == "invalid") == (total >= 2)).all()
    # Near β + δ = 1 the slopes settle only logarithmically.
    settled = (abs(total - 1) > 0.17) & (total < 2)
    laws = {
        "risk": xarray.where(total < 1, total - 2, 1 - 2 / total),
        "step_size": xarray.where(total < 1, 0, 1 / total - 1),
    }
    for name, law in laws.items():
        assert abs(hd.sweeps.late_slope(results[name]) - law).where(settled, 0).max() < 0.01


@pytest.mark.slow
def test_steps_fall_as_one_over_the_batch_size_until_it_is_critical(ready):
    steps = ready("sweep-critical-batch").steps_to_target.sel(noise_std=0.1)
    assert steps.sel(batch_size=1) / steps.sel(batch_size=8) == pytest.approx(8, rel=0.02)
    assert steps.sel(batch_size=32768) / steps.sel(batch_size=65536) < 1.2


@pytest.mark.slow
def test_the_frontier_has_the_exponent_of_its_phase(ready):
    exponent = hd.sweeps.frontier(ready("sweep-frontier")).exponent
    assert exponent == pytest.approx(-(2 * 0.7 + 2 * 0.3 - 1) / (2 * 0.7 + 1), abs=0.02)
