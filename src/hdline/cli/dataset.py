"""From a user's file to a `DataProblem`: the split, and what is done to features and targets."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hdline.checks import SEED, Domain, check_count, check_scalar, check_type
from hdline.cli.files.examples import Columns, Examples, read_examples
from hdline.cli.files.sheets import Dialect
from hdline.losses import AbstractLoss
from hdline.problems import DataProblem
from hdline.problems.data.basis import check_size
from hdline.problems.data.features import centred, random_relu, standardised, with_unit_rows
from hdline.problems.data.table import MAX_TARGET_COLUMNS

MAX_ENTRIES = 5 * 10**8


def load(
    loss: AbstractLoss,
    file: Path,
    target: str | Sequence[str],
    test: Path | None = None,
    holdout: float = 0.0,
    one_hot: bool = False,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    centre: bool = False,
    standardise: bool = False,
    normalise_rows: bool = False,
    relu_features: int = 0,
    intercept: bool = False,
    seed: int = 0,
    headings: bool = True,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> DataProblem:
    """The [problem] table of the kind "data". Means and spreads come from the training rows."""
    for flag in (one_hot, centre, standardise, normalise_rows, intercept, headings):
        check_type("an option that is on or off", flag, bool, "true")
    check_type("file", file, Path, '"table.csv"')
    check_type("test", test, Path | None, '"table.csv"')
    check_scalar("holdout", holdout, Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1)))
    check_scalar("seed", seed, SEED)
    relu_features = relu_features and check_count("relu_features", relu_features)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but it is {decimal!r}.")
    if test and holdout:
        raise ValueError("give either a test file or a share to hold out, not both.")
    columns = Columns(_names(target), one_hot, _names(drop), _names(keep), headings)
    if not columns.targets:
        raise ValueError("target must name a column.")
    dialect = Dialect(delimiter and delimiter.replace(r"\t", "\t"), decimal, encoding)
    parts = [read_examples(file, columns, dialect)]
    parts += [read_examples(test, columns, dialect, parts[0])] if test else []
    for note in (note for part in parts for note in part.notes):
        print(note)

    rng, n = np.random.default_rng(int(seed)), len(parts[0].targets[0])
    features, targets = _joined(parts, relu_features, one_hot)
    if holdout:
        order, n = rng.permutation(n), n - max(round(holdout * n), 1)
        if n < 1:
            raise ValueError(f"holdout = {holdout:g} leaves no rows to train on.")
        features, targets = features[order], targets[order]
    if centre or standardise:
        features = (standardised if standardise else centred)(features, n)
        # Centred features cannot fit the targets' mean, so without an intercept it goes too.
        targets = targets if intercept else centred(targets, n)
    if normalise_rows:
        features = with_unit_rows(features)
    if relu_features:
        features = random_relu(features, relu_features, rng)
    if intercept:
        features = np.column_stack([features, np.ones(len(features))])
    held_out = (features[n:], targets[n:]) if n < len(features) else None
    return DataProblem(features[:n], targets[:n], loss=loss, test=held_out)


def _names(names: Any) -> list[str]:
    return list(map(str, names if isinstance(names, list | tuple) else [names]))


def _joined(parts: list[Examples], relu_features: int, one_hot: bool) -> tuple[np.ndarray, ...]:
    """The features and the targets of every file, with the training rows first."""
    rows = sum(len(part.targets[0]) for part in parts)
    widths = [sum(array[0].size for array in part.features.values()) for part in parts]
    if widths[0] != widths[-1]:
        raise ValueError(f"the test file has {widths[-1]:,} features, and not {widths[0]:,}.")
    check_size(len(parts[0].targets[0]), relu_features or widths[0])
    if max(rows * widths[0], max(rows, widths[0]) * relu_features) > MAX_ENTRIES:
        raise ValueError(
            f"the command holds at most {MAX_ENTRIES:.0e} features over all rows. "
            "For more, pass a memory-mapped array to hdline.DataProblem."
        )

    def matrix(arrays: Any) -> np.ndarray:
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1, dtype=float)

    targets = map(np.concatenate, zip(*(part.targets for part in parts), strict=True))
    features = functools.reduce(
        lambda *both: np.vstack(both), (matrix(p.features.values()) for p in parts)
    )
    return features, matrix(map(_one_hot, targets) if one_hot else targets)


def _one_hot(labels: np.ndarray) -> np.ndarray:
    """A column for each class. 1 and 1.0 are one class, and so are "Cat" and "cat"."""
    names = np.strings.lower(labels)
    is_whole = np.strings.endswith(names, ".0") | np.strings.endswith(names, ",0")
    names[is_whole] = [name[:-2] for name in names[is_whole]]
    classes, index = np.unique(names, return_inverse=True)
    if len(classes) > MAX_TARGET_COLUMNS:
        raise ValueError(
            f"the target has {len(classes):,} classes, and at most {MAX_TARGET_COLUMNS:,} can be "
            "made one-hot."
        )
    return index[:, None] == np.arange(len(classes))
