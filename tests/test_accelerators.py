"""The algorithms chosen for an accelerator, run on whatever device is here."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import hdline as hd
from tests.helpers import ACCURACY, assert_same_law, by_precision, random_problem

RULE, TIMES = hd.AdaGradNorm(0.5, 1.0), np.array([0.0, 0.1, 1.0, 7.0])

EXPORT = """
import jax, numpy as np, hdline as hd
jax.default_backend = lambda: "gpu"
rows = np.random.default_rng(0).standard_normal((50, 9))
data = hd.DataProblem(rows[:40, 1:], rows[:40, 0], test=(rows[40:, 1:], rows[40:, 0]))
for problem in hd.problems.pareto(4.0, d=50), data:
    def risk(eta):
        return hd.predict(problem, hd.AdaGradNorm(1.0, eta), [1.0, 50.0]).risk[-1]
    def runs(eta):
        rule = hd.AdaGradNorm(1.0, eta)
        return hd.simulate(problem, rule, [1.0], key=jax.random.key(0), runs=4).risk
    for function in jax.value_and_grad(risk), runs:
        exported = jax.export.export(jax.jit(jax.vmap(function)), platforms=["cuda", "tpu"])
        text = exported(np.ones(3, np.float32)).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
        assert "xla_cpu" not in text
"""


@pytest.mark.slow
def test_programs_lower_for_cuda_and_tpu_with_every_product_in_full_precision():
    # JAX cannot export the callbacks behind Equinox's run-time errors.
    subprocess.run(
        [sys.executable, "-c", EXPORT], env=os.environ | {"EQX_ON_ERROR": "nan"}, check=True
    )


@pytest.mark.slow
def test_the_accelerators_algorithms_agree_with_the_cpus(monkeypatch):
    problem = random_problem(300, noise_std=0.3)

    def results():
        runs = hd.simulate(problem, RULE, TIMES, key=jax.random.key(0), runs=300)
        return runs, hd.sweep(problem, RULE, TIMES, {"eta": [0.5, 1.0, 2.0], "batch_size": [1, 4]})

    runs, swept = results()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    other_runs, other_swept = results()
    jax.clear_caches()
    np.testing.assert_allclose(other_swept.risk, swept.risk, rtol=by_precision(1e-9, ACCURACY))
    assert_same_law(other_runs.risk, runs.risk)
    assert_same_law(other_runs.step_size, runs.step_size)
