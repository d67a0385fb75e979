"""Whatever a file holds, the answer is a result or a `ValueError`."""

import contextlib
import inspect
import io
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import hdline as hd
from hdline.cli.config import Config, Sgd, Tuning
from hdline.cli.files.arrays import read_array
from hdline.cli.files.config import KEYS, KINDS, read_config
from hdline.cli.learning.dataset import load
from hdline.cli.sweep_config import SweepConfig
from hdline.cli.times import save_times

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))
VALUES = st.recursive(
    st.sampled_from(
        [0, 1, -1, 3, 0.5, 1e300, np.nan, np.inf, True, "", "x", "constant", 2**63 - 1]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "d", "from"]), inner)
    ),
    max_leaves=4,
)


def test_the_listed_keys_are_those_that_the_builders_take():
    builders = {
        pkgutil.resolve_name(f"hdline.{path}"): keys
        for kinds in KINDS.values()
        for path, keys in kinds.values()
    }
    builders |= {Sgd: KEYS["sgd"], Tuning: KEYS["tune"], save_times: f"batch_size {KEYS['time']}"}
    for make, keys in builders.items():
        given = {"loss", "weights", "infinite", "is_rotated", "problem"}
        taken = set(inspect.signature(make).parameters) - given
        assert taken == set(keys.split())


@pytest.mark.parametrize("text", ["[rule\n", "[rule]\nkind = 'constant'\nstepsize = 1", None])
def test_help_and_a_mistyped_config_import_no_jax(tmp_path, text):
    (tmp_path / "bad.toml").write_text(text or "")
    arguments = ["run", "bad.toml", "--out", "out"] if text else ["--help"]
    command = [
        sys.executable,
        "-X",
        "importtime",
        Path(sys.executable).with_name("hdline"),
        *arguments,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == bool(text)
    assert "argparse" in done.stderr
    assert "jax" not in done.stderr


def test_a_config_in_other_letter_case_and_line_ends(tmp_path):
    path = next(path for path in CONFIGS if path.stem == "quickstart")
    (tmp_path / "a.toml").write_bytes(
        path.read_text().upper().replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert read_config(tmp_path / "a.toml").tables == read_config(path).tables


def test_init_writes_a_config_that_runs_and_never_overwrites(command):
    assert command("init")[0] == 0
    assert command("sweep", "hdline.toml", "--out", "out", "--dry-run")[0] == 0
    assert Config(read_config(Path("hdline.toml"))).times[-1] == 300
    Path("hdline.toml").write_text("mine")
    assert "File exists" in command("init")[2]
    assert Path("hdline.toml").read_text() == "mine"


@settings(max_examples=400)
@given(st.sampled_from(CONFIGS), st.data())
def test_fuzzed_configs(tmp_path_factory, path, data):
    table = tables = read_config(path).tables
    while isinstance(table[key := data.draw(st.sampled_from(list(table)))], dict) and data.draw(
        st.integers(0, 9)
    ):
        table = table[key]
    table[key] = data.draw(VALUES)
    (fuzzed := tmp_path_factory.getbasetemp() / "fuzzed.toml").write_text(tomli_w.dumps(tables))
    with contextlib.suppress(ValueError, FileNotFoundError, IsADirectoryError):
        file = read_config(fuzzed)._replace(folder=path.parent)
        if "sweep" in file.tables:
            assert SweepConfig(file).plan.grid.size >= 1
        else:
            config = Config(file)
            assert isinstance(config.rule, hd.AbstractRule | hd.AbstractOptimiser)
            assert np.all(np.diff(config.times) > 0)


def saved(save, **arrays):
    save(content := io.BytesIO(), **arrays)
    return content.getvalue()


FILES = {
    "a.csv": b"Title\nx;teacher\n1,5;2\n-3;4e1\n5;6\n",
    "b.csv": b'"x","teacher"\r\n1.5,2\r\n-3,40\r\n',
    "a.npz": saved(np.savez, x=np.eye(3), teacher=np.ones(3)),
    "a.npy": saved(np.save, arr=np.ones(3)),
    "a.parquet": b"PAR1\x00\x00\x00\x00PAR1",
}
SCRAPS = st.binary(max_size=3) | st.sampled_from(
    [b"\n", b",", b";", b'"', b"\r", b"1e999", b"9" * 12]
)


@settings(max_examples=150)
@given(
    st.sampled_from(list(FILES)),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), SCRAPS), max_size=3),
)
def test_fuzzed_files(tmp_path_factory, name, edits):
    content = bytearray(FILES[name])
    for place, length, scrap in edits:
        first = int(place * len(content))
        content[first : first + length] = scrap
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(content)
    with contextlib.suppress(ValueError, OSError):
        assert read_array(path, "teacher").ndim == 1
    with contextlib.suppress(ValueError, OSError):
        assert np.isfinite(load(hd.LeastSquares(), path, "teacher").problem.solution).all()
