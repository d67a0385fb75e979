from pathlib import Path

import numpy as np
import pytest

CONFIG = """
[problem]
kind = "isotropic"
d = 200
noise_std = 0.5
[time]
steps = 500
[sgd]
batch_size = 4
"""


def table(path):
    return np.genfromtxt(path, delimiter=",", names=True)


@pytest.mark.parametrize(
    ("rule", "field", "factor"),
    [
        ('kind = "adagrad_norm"\nb = 100\neta = 0.1\n[tune]\nbounds = {b = [0.5, inf]}', "b", 50),
        pytest.param(
            'kind = "warmup"\nschedule = 9.0\nduration = 1\n[tune]\nfrozen = ["duration"]',
            "schedule.step_size",
            1 / 50,
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.thorough
def test_tuning_is_confirmed_by_sgd_and_can_be_run_again(command, rule, field, factor):
    Path("config.toml").write_text(f"{CONFIG}[rule]\n{rule}")
    status, printed, progress = command("tune", "config.toml", "--out", "tuned")
    before, after = table("tuned/before.csv")[-1], table("tuned/after.csv")[-1]
    assert status == 0
    assert "tuning" in progress
    assert after["sgd_excess_risk_mean"] < before["sgd_excess_risk_mean"] / 3
    assert (
        abs(after["excess_risk"] - after["sgd_excess_risk_mean"])
        < 4.5 * after["sgd_excess_risk_se"]
    )
    _, value, _, _, _, in_loop, *_ = next(
        x for x in printed.splitlines() if x.startswith(field + " ")
    ).split()
    assert float(in_loop) == pytest.approx(factor * float(value), rel=1e-4)
    landscape = table("tuned/landscape.csv")["objective"]
    assert landscape[len(landscape) // 2] == pytest.approx(np.log(after["excess_risk"]), abs=1e-4)
    assert Path("tuned/landscape.png").read_bytes().startswith(b"\x89PNG")
    assert command("run", "tuned/tuned.toml", "--out", "again")[0] == 0
    assert Path("again/curves.csv").read_text() == Path("tuned/after.csv").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frozn = []", "Did you mean 'frozen'"),
        ("frozen = 3", "must list"),
        ("bounds = {eta = 1}", "a pair"),
    ],
)
def test_a_bad_tune_table_gets_one_line(command, line, message):
    Path("config.toml").write_text(
        f'{CONFIG}[rule]\nkind = "adagrad_norm"\nb = 1\neta = 1\n[tune]\n{line}'
    )
    status, _, error = command("tune", "config.toml", "--out", "out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
