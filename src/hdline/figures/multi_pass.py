"""Figure 6, on several passes over real images."""

import numpy as np

from hdline.figures.page import POINTS, Page, key_for
from hdline.plot import as_text, shades
from hdline.prediction.predict import predict
from hdline.problems import DataProblem
from hdline.problems.data.features import centred, random_relu, with_unit_rows
from hdline.rules import AdaGradNorm
from hdline.sgd.simulate import simulate

_D, _MOST_ROWS, _RUNS = 2000, 2**14, 2


def figure6(images: np.ndarray, labels: np.ndarray, name: str) -> Page:
    """AdaGrad-Norm on random features of the first two classes, for four sizes of training set.

    `images` has a row for each label, and colours, if any, along a fourth axis.
    """
    classes = np.unique(labels)[:2]
    chosen = np.flatnonzero(np.isin(labels, classes))[:_MOST_ROWS]
    if len(classes) < 2 or len(chosen) < 32:
        raise ValueError("Figure 6 needs two classes, with at least 32 images between them.")
    images, targets = images[chosen].astype(float), (labels[chosen] == classes[1]).astype(float)
    grey = (images.mean(axis=3) if images.ndim == 4 else images).reshape(len(chosen), -1)
    page, rule, times = Page(2), AdaGradNorm(0.1, 5.0), np.geomspace(1e-1, 1e3, POINTS)
    for halvings, color in zip((3, 2, 1, 0), shades(4), strict=True):
        n = len(chosen) >> halvings
        rows = with_unit_rows(centred(grey[:n], n))
        features = random_relu(rows, _D, np.random.default_rng(6))
        problem, series = DataProblem(features, centred(targets[:n], n)), f"n = {n}"
        curve = predict(problem, rule, times)
        runs = simulate(problem, rule, times, key=key_for(series), runs=_RUNS)
        for ax, quantity in zip(page.axes, ("risk", "step_size"), strict=True):
            both = (getattr(result, quantity) for result in (curve, runs))
            page.both(ax, series, times, *both, color=color)
            dots = np.mean(np.asarray(getattr(runs, quantity)), axis=0)
            ax.plot(times, dots, ".", color=color, ms=4, markevery=8)
    for ax, label in zip(page.axes, ("training risk", r"step size $\gamma$"), strict=True):
        page.finish(ax, "prediction (lines) and SGD (dots)", label, log_x=True)
    title = f"{name}: class {classes[0]} against {classes[1]}, {_D} ReLU features"
    page.figure.suptitle(as_text(title), fontsize="medium")
    return page
