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
# The workers inherit this. They fill the cores already, so further threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000, 50, 100)  # Tracing makes millions of objects that live long.


@pytest.fixture(autouse=True)
def _restore_precision():
    """The docs' code turns float64 on, which must not reach the tests that follow."""
    yield
    jax.config.update("jax_enable_x64", _X64)


@pytest.fixture
def single_precision():
    with jax.enable_x64(False):
        yield
