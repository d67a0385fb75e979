"""Public data sets, split and preprocessed in the ways that the tables in docs/data.md list."""

import gzip
from pathlib import Path

import numpy as np
from sklearn import datasets

import hdline as hd
from hdline.problems.data.features import centred, random_relu, standardised, with_unit_rows

SMALL = {
    "digits": datasets.load_digits,
    "diabetes": lambda **options: datasets.load_diabetes(scaled=False, **options),
    "breast cancer": datasets.load_breast_cancer,
}
SCALINGS = ("raw", "centred", "z-scored")


def fashion_mnist(folder):
    """The 60,000 training images and labels, from the folder of the data set's idx files."""

    def read(name, header):
        return np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8)[header:]

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, read("train-labels-idx1-ubyte.gz", 8)


def problem_from(features, targets, scaling, relu=0):
    """A fifth of the rows are held out. `relu` is a number of random features."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(features))
    features, targets = features[order].reshape(len(order), -1).astype(float), targets[order]
    n = len(order) * 4 // 5
    if relu:
        features = random_relu(features, relu, rng)
    if scaling != "raw":
        prepare = standardised if scaling == "z-scored" else centred
        features, targets = prepare(features, n), centred(targets, n)
    if scaling == "unit rows":
        features = with_unit_rows(features)
    return hd.DataProblem(features[:n], targets[:n], test=(features[n:], targets[n:]))
