import functools
import itertools
from typing import ClassVar

import duckdb
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import hdline as hd
from hdline.sweeps import predicting
from hdline.sweeps.cells import Outcome, batches
from hdline.sweeps.grid import Grid
from hdline.sweeps.sweep import Sweep
from hdline.sweeps.units import Units
from tests.helpers import CURVES, rounding

pytestmark = pytest.mark.brief_runs

RULE, KEY, TIMES = hd.AdaGradNorm(1.0, 1.0), jax.random.key(3), np.array([0.0, 0.5, 4.0, 30.0])
power_law = functools.partial(hd.problems.power_law, 0.2, noise_std=0.3)


def assert_cell_is(cell, curve):
    for name in (*CURVES, "learning_rate", "steps"):
        values = cell[f"{name}_curve" if f"{name}_curve" in cell else name]
        np.testing.assert_allclose(values, getattr(curve, name), rtol=rounding(1e-9), err_msg=name)
    np.testing.assert_array_equal(cell.ok, curve.ok)


def test_every_predicted_cell_equals_the_direct_call():
    axes = {"eta": [0.5, 2.0], "d": [40, 3000], "batch_size": [1, 8], "error_exponent": [0.1, 0.6]}
    results = hd.sweep(power_law, {"adaptive": RULE, "fixed": hd.Constant(0.7)}, TIMES, axes)
    assert results.risk.dims == ("rule", *axes, "t")
    for values in itertools.product(*axes.values()):
        eta, d, batch, delta = values
        for name, rule in (("adaptive", hd.AdaGradNorm(1.0, eta)), ("fixed", hd.Constant(0.7))):
            curve = hd.predict(power_law(delta, d=d), rule, TIMES, batch_size=batch)
            assert_cell_is(results.sel(rule=name, **dict(zip(axes, values, strict=True))), curve)


def test_a_bad_cell_is_reported_and_harms_no_other(caplog):
    axes = {"d": [0, 40], "step_size": [-1.0, 0.5, 1e3, np.nan]}
    results = hd.sweep(functools.partial(power_law, 0.1), hd.Constant(1.0), TIMES, axes)
    expected = [["invalid"] * 4, ["invalid", "ok", "diverged", "invalid"]]
    assert results.status.values.tolist() == expected
    assert "1 diverged, 6 invalid" in caplog.text
    assert "step_size must be non-negative" in results.errors
    assert "d must be a whole number" in results.errors
    assert_cell_is(
        results.isel(d=1, step_size=1), hd.predict(power_law(0.1, d=40), hd.Constant(0.5), TIMES)
    )
    assert np.isnan(results.risk.sel(d=0)).all()


@pytest.mark.slow
def test_units_and_rules_that_depend_on_the_problem():
    problem, axes = functools.partial(power_law, 0.1), {"d": [40, 90], "batch_size": [1, 5]}
    steps = np.array([0, 3, 50, 2000])

    def half(problem, batch_size):
        return hd.Constant(hd.theory.stability_threshold(problem, batch_size) / 2)

    relative = hd.sweep(
        problem, hd.Constant(0.5), steps, axes, time_unit="steps", step_size_unit="threshold"
    )
    xarray.testing.assert_allclose(
        relative, hd.sweep(problem, half, steps, axes, time_unit="steps")
    )
    np.testing.assert_allclose(relative.t.sel(d=40, batch_size=5), steps / 8)
    rates = hd.sweep(problem, hd.Constant(0.01), TIMES, axes, step_size_unit="learning_rate")
    np.testing.assert_allclose(rates.learning_rate, 0.01)


@pytest.mark.slow
def test_dimensions_and_spectra_share_a_program(compilations):
    spectra = {
        "a": functools.partial(power_law, 0.1),
        "b": functools.partial(hd.problems.pareto, 4.0),
    }
    hd.sweep(spectra, RULE, TIMES, {"d": [30, 500, 20_000], "eta": [0.5, 1.0, 2.0]}, check=False)
    assert sum("predict" in name for name in compilations) == 1


@pytest.mark.parametrize(
    ("settings", "batch", "rule"),
    [(2, 1, RULE), (9, 2, RULE), pytest.param(9, 1, hd.DoG(0.1, 1.0), marks=pytest.mark.slow)],
)
def test_every_simulated_cell_equals_the_direct_call(settings, batch, rule):
    problem, values = power_law(0.1, d=40, loss=hd.Logistic()), np.geomspace(0.3, 3, settings)
    options, axes = {"runs": 3, "batch_size": batch}, {"b": values, "seed": [0, 7]}
    results = hd.sweep(problem, rule, TIMES, axes, mode="simulate", **options)
    for b, seed in itertools.product(values, (0, 7)):
        setting = type(rule)(**{**vars(rule), "b": b})
        runs = hd.simulate(problem, setting, TIMES, key=jax.random.key(seed), **options)
        assert_cell_is(results.sel(b=b, seed=seed), runs)


class Broken(hd.AbstractRule):
    def choose(self, state, peak, obs):
        return np.ones(2)


@pytest.mark.slow
def test_kinds_of_rule_are_simulated_beside_one_that_fails():
    problem, options = power_law(0.1, d=40), {"key": KEY, "runs": 2}
    results = hd.sweep(problem, [Broken(), hd.Polyak()], TIMES, mode="simulate", **options)
    assert (results.status.sel(rule="Broken") == "invalid").all()
    assert_cell_is(results.sel(rule="Polyak"), hd.simulate(problem, hd.Polyak(), TIMES, **options))


@pytest.mark.slow
def test_ten_dimensions_are_simulated_with_one_compilation_each(compilations):
    def sweep(sizes):
        axes, problem = {"d": sizes, "step_size": [0.3, 1e3]}, functools.partial(power_law, 0.1)
        return hd.sweep(problem, hd.Constant(1.0), TIMES, axes, mode="simulate", key=KEY, runs=2)

    sweep([7])
    compilations.clear()
    results = sweep(range(20, 120, 10))
    assert len(compilations) == 10
    for d, gamma in itertools.product(range(20, 120, 10), (0.3, 1e3)):
        runs = hd.simulate(power_law(0.1, d=d), hd.Constant(gamma), TIMES, key=KEY, runs=2)
        assert_cell_is(results.sel(d=d, step_size=gamma), runs)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["predict", "simulate"])
def test_data_problems(mode):
    rows = np.random.default_rng(0).standard_normal((80, 12))
    problem = hd.DataProblem(rows[:60, 2:], rows[:60, :2], test=(rows[60:, 2:], rows[60:, :2]))
    options = {"key": KEY} if mode == "simulate" else {}
    results = hd.sweep(
        problem, RULE, TIMES, {"eta": np.linspace(0.1, 0.9, 9)}, mode=mode, **options
    )
    curve = getattr(hd, mode)(problem, hd.AdaGradNorm(1.0, 0.9), TIMES, **options)
    assert_cell_is(results.isel(eta=-1), curve)
    np.testing.assert_allclose(results.test_risk[-1], curve.test_risk, rtol=rounding(1e-9))


@pytest.mark.slow
def test_a_tuned_cell_equals_the_direct_call():
    results = hd.sweep(power_law(0.1, d=200), RULE, TIMES, {"b": [0.5, 3.0]}, mode="tune")
    best = hd.tune(power_law(0.1, d=200), hd.AdaGradNorm(3.0, 1.0), 30.0, frozen=["b"])
    cell = results.sel(b=3.0)
    np.testing.assert_allclose(
        [cell.tuned_b, cell.tuned_eta, cell.objective], [3, best.rule.eta, best.value]
    )
    np.testing.assert_allclose(np.log(cell.excess_risk[-1]), best.value, rtol=1e-5)


def test_a_folder_resumes_and_refuses_another_sweep(tmp_path, monkeypatch):
    def sweep(delta=0.1, **options):
        axes = {"d": [40, 50, 60], "eta": np.linspace(0.1, 2, 30)}
        return hd.sweep(functools.partial(power_law, delta), RULE, TIMES, axes, **options)

    whole = sweep(folder=tmp_path)
    chunks = sorted(tmp_path.glob("chunks-*/*.npz"))
    lost = sum(len(np.load(path)["cells"]) for path in chunks[:2])
    chunks[0].unlink()
    chunks[1].write_bytes(chunks[1].read_bytes()[:200])
    solved, solve = [], predicting.Predictor._solve
    monkeypatch.setattr(
        predicting.Predictor, "_solve", lambda *a: solved.append(solve(*a)) or solve(*a)
    )
    xarray.testing.assert_identical(sweep(folder=tmp_path), whole)
    assert sum(len(outcome.cells) for outcome in solved) == lost
    with pytest.raises(ValueError, match="different sweep"):
        sweep(0.2, folder=tmp_path)


class Scaled(hd.AbstractRule):
    factor: ClassVar[float] = 1.0

    def choose(self, state, peak, obs):
        return self.factor / (1 + obs.t)


def squares_times(factor):
    return hd.CustomLoss(lambda x, x_star, noise: factor * (x - x_star) ** 2)


def schedule_with(late, wrap=lambda function: function):
    table = jnp.array([0.5] * 999 + [late])
    return hd.Schedule(wrap(lambda t: table[jnp.minimum(40 * t, 999).astype(int)]), [])


def random_schedule(late):
    keys = jax.random.split(jax.random.key(round(100 * late)), 1000)
    return hd.Schedule(lambda t: jax.random.uniform(keys[t.astype(int)]), [])


@pytest.mark.parametrize(
    "inputs",
    [
        lambda v: (lambda d: power_law(v if d == 41 else 0.1, d=d), RULE, {"d": range(40, 46)}),
        lambda v: (power_law(0.1, d=40), schedule_with(v), {}),
        lambda v: (power_law(0.1, d=40), schedule_with(v, jax.jit), {}),
        lambda v: (power_law(0.1, d=40), random_schedule(v), {}),
        lambda v: (power_law(0.1, d=40), type("Scaled", (Scaled,), {"factor": v})(), {}),
        lambda v: (power_law(0.1, d=40, loss=squares_times(v)), RULE, {}),
    ],
)
def test_a_folder_is_refused_after_a_function_is_edited(tmp_path, monkeypatch, inputs):
    def answer(self, work):
        return (Outcome(batch.cells, {"risk": np.ones((len(batch.cells), 4))}) for batch in work)

    def sweep(value):
        problem, rule, axes = inputs(value)
        return hd.sweep(problem, rule, TIMES, axes, folder=tmp_path)

    monkeypatch.setattr(predicting.Predictor, "run", answer)
    xarray.testing.assert_identical(sweep(0.2), sweep(0.2))
    with pytest.raises(ValueError, match="different sweep"):
        sweep(0.21)


def test_an_edited_objective_changes_the_fingerprint():
    grid, units = Grid(power_law(0.1, d=9), RULE, {}, 1), Units("t", "gamma")
    first, same, other = (
        Sweep(grid, TIMES, "tune", units, {"objective": lambda c, i=i: c.risk[i]}).fingerprint()
        for i in (100, 100, 101)
    )
    assert first == same != other


@pytest.mark.thorough
def test_labelled_values_and_no_axes_at_all():
    problem = power_law(0.1, d=40)
    labelled = hd.sweep(problem, RULE, TIMES, {"eta": {"low": 0.1, "high": 1.0}})
    assert_cell_is(labelled.sel(eta="high"), hd.predict(problem, RULE, TIMES))
    assert_cell_is(hd.sweep(problem, RULE, TIMES), hd.predict(problem, RULE, TIMES))


@pytest.mark.parametrize(
    "inputs",
    [
        lambda v: (power_law(0.1, d=9), [hd.Constant(x) for x in (0.1, v, 0.3, 0.4)], {}),
        lambda v: (power_law(0.1, d=9), RULE, {"noise_std": {"a": 0, "b": v, "c": 0.5, "d": 1}}),
        lambda v: (functools.partial(power_law, v), RULE, {"d": [0, 9, -1, -2]}),
        lambda v: (hd.DataProblem(np.eye(2), [1, 2], test=(np.eye(2), [1, v])), RULE, {}),
    ],
)
def test_any_change_to_the_inputs_changes_the_fingerprint(inputs):
    first, same, other = (
        Sweep(Grid(*inputs(v), 1), TIMES, "predict", Units("t", "gamma"), {}).fingerprint()
        for v in (0.2, 0.2, 0.21)
    )
    assert first == same != other


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": {"etta": [1]}}, "Nothing has a field 'etta'"),
        ({"axes": {"d": [10]}}, "give a function of d"),
        ({"axes": {"eta": 1.0}}, "must list its values"),
        ({"axes": {"eta": []}}, "at least 1"),
        ({"axes": {"eta": [1, 1]}}, "a value twice"),
        ({"axes": {"eta": ["fast"]}}, "real numbers"),
        ({"axes": {"eta": [-1]}}, "No cell could be run. eta must be non-negative"),
        ({"axes": {"seed": [1]}}, "for simulations"),
        ({"axes": {"eta": range(1, 10**4), "b": range(1, 10**4)}}, "cells must be at most"),
        ({"axes": {"eta": [1], "rule.eta": [2]}}, "Two axes set the rule's eta"),
        ({"mode": "train"}, "mode must be one of"),
        ({"runs": 3}, "an option of the mode 'predict'"),
        ({"mode": "simulate", "runs": 10**9}, "save times must be at most"),
        ({"mode": "tune", "frozen": ["bb"]}, "no field 'bb'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        hd.sweep(**{"problem": power_law(0.1, d=40), "rule": RULE, "times": TIMES, **changes})


@pytest.mark.parametrize("rule", [RULE, hd.DoG(0.2, 0.5), hd.schedules.Linear(0.3, 5.0)])
@pytest.mark.parametrize("unit", ["learning_rate", "threshold"])
def test_a_unit_rescales_the_first_step_size_of_any_rule(rule, unit):
    problem, zeros = power_law(0.1, d=40), np.zeros(40)

    def first_rate(unit):
        (batch,) = batches(Grid(problem, rule, {}, 4), np.arange(1), TIMES, Units("t", unit))
        optimiser = hd.to_optax(batch.take(0).rules, batch_size=4)
        return optimiser.update(zeros, optimiser.init(zeros), zeros)[1].learning_rate

    factor = 10 if unit == "learning_rate" else hd.theory.stability_threshold(problem, 4)
    assert first_rate(unit) / first_rate("gamma") == pytest.approx(float(factor), rel=1e-6)


def test_adagrad_in_a_training_loops_units():
    axes = {"d": [40, 90], "batch_size": [1, 5]}
    rule, problem = hd.AdaGradNorm(1e4, 2.0), functools.partial(power_law, 0.1)
    results = hd.sweep(problem, rule, TIMES, axes, step_size_unit="learning_rate")
    np.testing.assert_allclose(results.learning_rate.isel(t=0), 2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "rule", [Scaled(), hd.Schedule(jnp.cos), hd.schedules.Warmup(hd.Schedule(jnp.cos), 1.0)]
)
def test_a_unit_that_cannot_apply_is_refused(rule):
    with pytest.raises(ValueError, match="cannot rescale"):
        hd.sweep(power_law(0.1, d=40), rule, TIMES, step_size_unit="learning_rate")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Query interrupted"),
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."),
        duckdb.OutOfMemoryException("Out of Memory Error: failed to allocate data"),
    ],
)
def test_a_failure_of_the_moment_is_not_kept(tmp_path, error):
    failures = [error]

    def problem(d):
        if d == 50 and failures:
            raise failures.pop()
        return power_law(0.1, d=d)

    with pytest.raises(type(error)):
        hd.sweep(problem, RULE, TIMES, {"d": [40, 50]}, folder=tmp_path)
    assert np.isfinite(hd.sweep(problem, RULE, TIMES, {"d": [40, 50]}, folder=tmp_path).risk).all()


@pytest.mark.parametrize("large", [2**31, 3 * 10**9, 2**53 + 1, 2**63 + 1, 10**30])
def test_any_whole_number_on_an_axis_can_be_saved(tmp_path, large):
    results = hd.sweep(lambda tag: power_law(0.1, d=40), RULE, TIMES, {"tag": [1, large]})
    results.to_netcdf(tmp_path / "sweep.nc", engine="scipy")
    assert list(map(int, xarray.load_dataset(tmp_path / "sweep.nc").tag.values)) == [1, large]
