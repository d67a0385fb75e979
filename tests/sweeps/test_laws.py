import numpy as np
import pytest
import xarray

import hdline as hd

D, STEPS = np.geomspace(10, 1e4, 31), np.geomspace(1, 1e10, 300)


def swept(scale=1.0):
    """steps^−½ + 1/d is least at steps ∝ d², where it falls as flops^−⅓."""
    d, steps = (xarray.DataArray(v, {name: v}) for name, v in (("d", D), ("steps", STEPS)))
    rate = xarray.DataArray([1.0, 2.0], {"rate": [1.0, 2.0]})
    risk = scale * (1 / d + steps**-0.5) * rate
    status = xarray.full_like(d * rate, "ok", object)
    return xarray.Dataset({"risk": risk, "t": steps / d + 0 * rate, "status": status})


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_fits_do_not_depend_on_the_scale_of_the_curve(scale):
    results = swept(scale)
    assert hd.sweeps.frontier(results).exponent == pytest.approx(-1 / 3, abs=1e-3)
    pure = scale * results.steps**-0.7 + 0 * results.d
    np.testing.assert_allclose(hd.sweeps.late_slope(pure), -0.7, rtol=1e-9)


def test_fits_find_time_by_its_name():
    results = swept().transpose("steps", "rate", "d")
    assert hd.sweeps.frontier(results).exponent == pytest.approx(-1 / 3, abs=1e-3)
    pure = results.steps**-0.7 / results.d
    np.testing.assert_allclose(hd.sweeps.late_slope(pure), np.full(31, -0.7), rtol=1e-9)
    with pytest.raises(ValueError, match="one dimension of time"):
        hd.sweeps.late_slope(pure.isel(steps=-1))
    assert hd.sweeps.late_slope(pure.isel(steps=-1), dim="d") == pytest.approx(-1)


@pytest.mark.parametrize(
    ("failed", "status", "factor", "kept"),
    [
        ({"rate": 1}, "diverged", np.inf, {"rate": [0]}),
        ({"rate": 1}, "diverged", STEPS**0.4, {"rate": [0]}),
        ({"rate": 1, "d": slice(9)}, "diverged", np.inf, {"rate": [0]}),
        ({"d": -1}, "invalid", np.nan, {"d": slice(-1)}),
        ({"d": 7}, "solver_failed", np.nan, {"d": np.delete(np.arange(31), 7)}),
    ],
)
def test_a_frontier_leaves_out_failed_cells_aloud(caplog, failed, status, factor, kept):
    results = swept().transpose(..., "steps")
    expected = hd.sweeps.frontier(results.isel(kept))
    assert not caplog.text
    results["risk"][failed] *= factor
    results["status"][failed] = status
    np.testing.assert_equal(hd.sweeps.frontier(results), expected)
    assert "The frontier leaves out" in caplog.text


def test_a_frontier_names_the_cells_that_leave_it_no_setting():
    results = swept()
    for cell in ({"d": 0, "rate": 0}, {"d": 30, "rate": 1}):
        results["status"][cell] = "diverged"
    with pytest.raises(ValueError, match=r"d = 10.0, rate = 1.0; d = 10000.0, rate = 2.0"):
        hd.sweeps.frontier(results)
