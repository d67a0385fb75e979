import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import hdline as hd

PROBLEM, TIMES = hd.problems.isotropic(50, noise_std=0.3), np.linspace(0, 60, 21)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def both(rate):
    arguments = PROBLEM, hd.Constant(rate), TIMES
    return hd.predict(*arguments), hd.simulate(*arguments, key=jax.random.key(0), runs=10)


def test_the_prediction_and_band_are_drawn_on_the_callers_log_axes():
    prediction, runs = both(0.5)
    figure, axes = plt.subplots(2)
    assert hd.plot.curves(prediction, runs, axes=axes) is figure
    for ax, name in zip(axes, ("risk", "step_size"), strict=True):
        assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), getattr(prediction, name)[1:])
    band = axes[0].collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 60, 1]) == set(np.sort(np.asarray(runs.risk[:, -1]))[[0, 8]])


@pytest.mark.parametrize("label", [r"$\nonsense{$", "_private", "5$ and 6$"])
def test_a_label_is_plain_text_even_on_a_diverged_curve(label):
    figure = hd.plot.curves(*both(4.0), label=label)
    figure.canvas.draw()
    (text,) = figure.axes[0].get_legend().get_texts()
    assert text.get_text().replace(r"\$", "$").endswith(label)


def test_a_curve_of_zeros_is_drawn_without_a_warning():
    curve = hd.predict(hd.problems.isotropic(50, teacher_norm=0), hd.Constant(0.5), TIMES)
    figure = hd.plot.curves(curve)
    figure.canvas.draw()
    assert figure.axes[0].get_yscale() == "linear"


def test_swapped_arguments_are_named():
    prediction, runs = both(0.5)
    with pytest.raises(ValueError, match=r"prediction must have curves of shape \(times\)"):
        hd.plot.curves(runs, prediction)
