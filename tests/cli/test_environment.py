import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from hdline.cli import environment

COMPILING = """
from hdline.cli import environment
environment.configure_libraries("run")
import jax, pathlib, os
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
def double(x):
    return 2 * x
def was_cached():
    jax.clear_caches(), hits.clear()
    with environment.tended_cache():
        assert jax.jit(double)(2).item() == 4
    return any(hits)
assert not was_cached() and was_cached()
(entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_double-*")
entry.write_bytes(entry.read_bytes()[:100])
assert not was_cached() and was_cached()
"""


def test_a_truncated_program_is_replaced(tmp_path):
    settings = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    settings["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path)
    subprocess.run([sys.executable, "-W", "error", "-c", COMPILING], env=settings, check=True)


@pytest.mark.parametrize(("is_default", "left"), [(True, "cd"), (False, "abcd")])
def test_the_default_cache_keeps_the_programs_used_last(tmp_path, monkeypatch, is_default, left):
    for time, name in enumerate("abcd"):
        (path := tmp_path / f"{name}-cache").write_bytes(bytes(100))
        os.utime(path, (time, 0))
    monkeypatch.setattr(environment, "MAX_CACHE_BYTES", 250)
    monkeypatch.setattr(
        environment, "user_cache_path", lambda _: tmp_path if is_default else Path()
    )
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    with environment.tended_cache():
        assert "".join(sorted(path.name[0] for path in tmp_path.iterdir())) == left


@pytest.mark.parametrize(("backend", "is_double"), [("cpu", True), ("gpu", True), ("tpu", False)])
def test_the_default_precision_is_one_that_the_device_has(monkeypatch, backend, is_double):
    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    jax.config.update("jax_enable_x64", not is_double)
    environment.choose_precision()
    assert jax.config.jax_enable_x64 == is_double


def test_help_is_printed_in_any_encoding():
    program, settings = Path(sys.executable).with_name("hdline"), {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.check_output([program, "data", "--help"], env=os.environ | settings)
    assert rb"1, 2, \u2026" in b" ".join(printed.split())


@pytest.mark.parametrize("out", ["file/out", "file", "dangling", "x" * 300, "/proc/hdline/out"])
@pytest.mark.skipif(sys.platform != "linux", reason="even root cannot write to /proc")
def test_an_unwritable_folder_is_refused_before_any_work(command, out):
    Path("file").touch()
    Path("dangling").symlink_to("nowhere")
    status, _, error = command("data", "unread.csv", "--target", "y", "--steps", 1, "--out", out)
    assert status == 1
    assert error.startswith(f"hdline: error: {out} ")
    assert sorted(os.listdir()) == ["dangling", "file"]
