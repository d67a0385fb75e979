"""Common ways to prepare features. Where `n` is given, the first n rows are for training."""

import numpy as np


def centred(values: np.ndarray, n: int) -> np.ndarray:
    """A constant column becomes exactly zero, which subtracting its rounded mean would not do."""
    return values - np.where(np.ptp(values[:n], axis=0) == 0, values[0], values[:n].mean(axis=0))


def standardised(values: np.ndarray, n: int) -> np.ndarray:
    values = centred(values, n)
    spread = values[:n].std(axis=0)
    return values / np.where(spread > 0, spread, 1)


def with_unit_rows(values: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(values, axis=1, keepdims=True)
    return values / np.where(norms > 0, norms, 1)


def random_relu(values: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    """relu(values·W) for W of independent N(0, 1/d) entries, as in the paper's Figure 6."""
    features = values @ (rng.standard_normal((values.shape[1], d)) / np.sqrt(d))
    return np.maximum(features, 0, out=features)
