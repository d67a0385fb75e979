import matplotlib.pyplot as plt
import numpy as np
import pytest

import hdline as hd
from hdline.sweeps import pictures

pytestmark = pytest.mark.brief_runs


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0532348, 1.7782794, 1024.0], ["0.0532", "1.78", "1024"]),
        ([1.00001, 1.00002, 2.0], ["1.00001", "1.00002", "2"]),
    ],
)
@pytest.mark.thorough
def test_a_legend_tells_its_curves_apart_and_covers_none(values, expected):
    problem, times = hd.problems.isotropic(50), np.geomspace(0.1, 10, 5)
    figure, _ = pictures.curves(hd.sweep(problem, hd.AdaGradNorm(1.0, 1.0), times, {"b": values}))
    figure.canvas.draw()
    plt.close(figure)
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == [f"b = {v}" for v in expected]
    assert not any(legend.get_window_extent().overlaps(ax.bbox) for ax in figure.axes)
