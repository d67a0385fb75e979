"""Optimisers in configs."""

from pathlib import Path

import numpy as np
import optax
import pytest
import xarray

import hdline as hd
from hdline.cli.config import Config
from hdline.cli.files.config import read_config

CONFIGS = Path(__file__).parents[2] / "configs"
PROBLEM = (
    '[problem]\nkind = "isotropic"\nd = 20\nnoise_std = 0.3\n[time]\nsteps = 300\n[sgd]\nruns = 0\n'
)


def test_nested_tables_build_the_optimiser(tmp_path):
    text = """
        [Optimizer]
        kind = "SGD"
        momentum = 0.9
        average = {kind = "Tail average", start_step = 7}
        learning_rate = {kind = "optax_cosine", peak = 0.1, decay_steps = 50, warmup_steps = 5}
    """
    (tmp_path / "a.toml").write_text(PROBLEM + text)
    optimiser, steps = Config(read_config(tmp_path / "a.toml")).rule, np.arange(60)
    assert isinstance(optimiser, hd.SGD)
    assert (optimiser.momentum, optimiser.average.start_step) == pytest.approx((0.9, 7))
    expected = optax.warmup_cosine_decay_schedule(0.0, 0.1, 5, 50)(steps)
    np.testing.assert_array_equal(optimiser.learning_rate.schedule(steps), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rate = 0.1\nmomentun = 0.9", "Did you mean 'momentum'"),
        ("momentum = 0.9", "needs learning_rate"),
        ("learning_rate = 0.1\nmomentum = 90", "below 1"),
        ("learning_rate = 0.1\naverage = 0.99", "must be a table"),
        ('learning_rate = {kind = "sgd", learning_rate = 0.1}', "not an optimiser"),
    ],
)
def test_a_bad_optimiser_gets_one_line(command, line, message):
    Path("a.toml").write_text(f'{PROBLEM}[rule]\nkind = "sgd"\n{line}')
    status, _, error = command("run", "a.toml", "--out", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error


@pytest.mark.slow
def test_nesterov_with_decay_and_a_cosine_lies_on_real_runs(command):
    assert command("run", CONFIGS / "nesterov.toml", "--out", "out")[0] == 0
    curves = np.genfromtxt("out/curves.csv", delimiter=",", names=True)
    gap = np.abs(curves["risk"] - curves["sgd_risk_mean"])
    np.testing.assert_array_less(gap, 4.5 * curves["sgd_risk_se"] + 3e-3 * curves["risk"])


@pytest.mark.slow
@pytest.mark.brief_runs
def test_a_tuned_optimiser_runs_again_and_can_be_swept(command):
    rule = '[rule]\nkind = "sgd"\nlearning_rate = 0.01\naverage = {kind = "ema", decay = 0.5}\n'
    Path("a.toml").write_text(f'{PROBLEM}{rule}[sweep.axes]\n"average.decay" = [0.5, 0.99]')
    status, printed, _ = command("tune", "a.toml", "--out", "tuned")
    assert (status, "average.decay" in printed, "momentum" in printed) == (0, True, False)
    assert command("run", "tuned/tuned.toml", "--out", "again")[0] == 0
    assert Path("again/curves.csv").read_text() == Path("tuned/after.csv").read_text()
    assert command("sweep", "a.toml", "--out", "swept")[0] == 0
    before = np.genfromtxt("tuned/before.csv", delimiter=",", names=True)
    risks = xarray.load_dataset("swept/sweep.nc").risk
    np.testing.assert_allclose(risks[:, -1][0], before["risk"][-1], rtol=1e-6)
