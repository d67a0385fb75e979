"""Common ways to prepare features. Where `n` is given, the first n rows are for training."""

from collections.abc import Mapping

import numpy as np

_ROUNDING_IN_DOUBLE, _ROUNDING_IN_SINGLE = 1e-13, 1e-6


def means(values: np.ndarray) -> np.ndarray:
    """A constant column gets exactly its value, which its rounded mean would miss."""
    unit = _units(values)
    is_constant = values.min(axis=0) == values.max(axis=0)
    return np.where(is_constant, values[0], (values / unit).mean(axis=0) * unit)


def scales(values: np.ndarray) -> np.ndarray:
    """What gives each column unit variance.

    It is 1 for a constant column. It is infinite for one that varies only by rounding, as a sum
    of shares does, since that noise must not be magnified into a feature.
    """
    unit = _units(values)
    scaled = values / unit
    extent, scale = np.ptp(scaled, axis=0), scaled.std(axis=0) * unit
    for j in np.flatnonzero((extent > 0) & (extent < _ROUNDING_IN_SINGLE)):
        levels = np.unique(values[:, j])
        is_exact = unit[j] < 2**53 and not np.any(levels % 1)  # Such as time stamps.
        # Single precision has only a few values within that distance.
        if not is_exact and (
            extent[j] < _ROUNDING_IN_DOUBLE or len(levels) <= min(16, len(values) / 2)
        ):
            scale[j] = np.inf
    return np.where(extent > 0, scale, 1)


def _units(values: np.ndarray) -> np.ndarray:
    """A power of two near each column's size. Dividing by it is exact, and keeps squares finite."""
    return np.ldexp(0.5, np.frexp(np.maximum(values.max(axis=0), -values.min(axis=0)))[1])


def centred(values: np.ndarray, n: int) -> np.ndarray:
    return values - means(values[:n])


def standardised(values: np.ndarray, n: int) -> np.ndarray:
    return centred(values, n) / scales(values[:n])


def with_unit_rows(values: np.ndarray) -> np.ndarray:
    """Rows of zeros stay as they are."""
    largest = np.abs(values).max(axis=1, keepdims=True)
    values = values / np.where(largest > 0, largest, 1)  # So that no square overflows.
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1)


def relu_weights(inputs: int, d: int, rng: np.random.Generator) -> np.ndarray:
    """Independent N(0, 1/d) entries, as in the paper's Figure 6."""
    return rng.standard_normal((inputs, d)) / np.sqrt(d)


def random_relu(values: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    return np.maximum(values @ relu_weights(values.shape[1], d, rng), 0)


def prepare(features: np.ndarray, preparation: Mapping[str, np.ndarray]) -> np.ndarray:
    """The model's inputs, for rows with the columns that preparation["feature_names"] lists."""
    inputs = (features - preparation["shift"]) / preparation["scale"]
    if preparation["unit_rows"]:
        inputs = with_unit_rows(inputs)
    if preparation["relu_weights"].size:
        inputs = np.maximum(inputs @ preparation["relu_weights"], 0)
    if preparation["intercept"]:
        inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return inputs
