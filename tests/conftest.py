import gc
import os

import jax
import matplotlib
import pytest
from hypothesis import settings

_X64 = os.environ.get("JAX_ENABLE_X64") != "0"
jax.config.update("jax_enable_x64", _X64)
matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _restore_precision():
    """The docs' code turns float64 on, which must not reach the tests that follow."""
    yield
    jax.config.update("jax_enable_x64", _X64)


@pytest.fixture
def single_precision():
    with jax.enable_x64(False):
        yield


_compile_seconds = []


def _listen(event, duration, **_):
    if event.endswith("backend_compile_duration"):
        _compile_seconds.append(duration)


jax.monitoring.register_event_duration_secs_listener(_listen)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles a program."""
    _compile_seconds.clear()
    jax.clear_caches()
    return _compile_seconds


@pytest.fixture(autouse=True)
def _release_programs():
    """Compiled programs hold memory maps, of which a process may have only so many."""
    yield
    if sum(_compile_seconds) > 60:
        _compile_seconds.clear()
        jax.clear_caches()
        gc.collect()
