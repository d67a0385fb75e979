import subprocess
import sys

import pytest

TOO_LARGE = """
import resource, sys, pathlib, jax, numpy as np, hdline as hd
from hdline.cli.main import main
small, rule, key = hd.problems.pareto(4.0, d=10**4), hd.Constant(1.0), jax.random.key(0)
table = hd.DataProblem(np.eye(500), np.ones(500))
hd.sweep, jax.numpy.ones(9) + 1
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**31, size + 2**31))
for call in (
    lambda: hd.problems.isotropic(10**12),
    lambda: hd.problems.power_law_features(0.5, 0.5, d=10**6),
    lambda: hd.DataProblem(np.broadcast_to(1.0, (10**6, 10**6)), np.ones(10**6)),
    lambda: hd.predict(small, rule, np.broadcast_to(1.0, 10**10)),
    lambda: hd.predict(small, rule, np.arange(10**6), modes=True),
    lambda: hd.simulate(small, rule, [1.0], key=key, runs=10**10),
    lambda: hd.simulate(small, rule, [1e12], key=key),
    lambda: hd.simulate(small, rule, [1.0], key=key, batch_size=10**10),
    lambda: hd.simulate(table, hd.AdaGradNorm(1.0, 1.0), [1.0], key=key, batch_size=10**7),
    lambda: hd.sweep(small, rule, [1.0], {"step_size": range(10**12)}),
):
    try:
        call()
    except ValueError as error:
        assert "at most" in str(error), error
    else:
        sys.exit("not refused")
with open("huge.csv", "wb") as file:
    file.truncate(2**33)
assert main("data huge.csv --target y --steps 1 --out out".split()) == 1
assert main("run huge.csv --out out".split()) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", TOO_LARGE], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "the limit is 4 GiB" in done.stderr
    assert "over 64 MiB" in done.stderr
