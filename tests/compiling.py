"""Most of the tests' time is compilation. This plugin does less of it, and never twice.

With `--as-users-compile`, it leaves the compiler alone.
"""

import gc
import os
from pathlib import Path

import jax
import pytest

_LIGHTER = [
    "--xla_backend_optimization_level=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options="
    "-fast-isel,xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer",
]
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), 45_000
_compiled = []


def pytest_addoption(parser):
    parser.addoption("--as-users-compile", action="store_true", help="with XLA's own settings")


def pytest_configure(config):
    jax.monitoring.register_event_duration_secs_listener(_listen)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.rootpath / ".jax_cache")
    if config.option.as_users_compile:
        return
    # These go in the environment, so that workers and commands under test get them too.
    os.environ.setdefault("XLA_FLAGS", " ".join(_LIGHTER))
    os.environ.setdefault("EQX_ON_ERROR", "nan")  # A program with a callback is never cached.
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _listen(event, duration, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
        _compiled.append(fun_name)


@pytest.fixture
def compilations():
    """A list that gains a name whenever JAX compiles a program, or loads it from the disk."""
    jax.clear_caches()
    return _compiled


@pytest.fixture(autouse=True)
def _compile_lightly(request):
    """Unoptimised code compiles in half the time, and runs ten times slower."""
    is_brief = request.node.get_closest_marker("brief_runs") is not None
    is_allowed = not request.config.option.as_users_compile
    jax.config.update("jax_disable_most_optimizations", is_brief and is_allowed)
    _compiled.clear()
    yield
    # Compiled programs hold memory maps, of which Linux allows a process 65,530.
    if _compiled and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()
