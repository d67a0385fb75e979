"""From a user's file to a `DataProblem`: the split, and what is done to features and targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hdline.cli.files.reading import FOR_MORE, MAX_CELLS
from hdline.cli.files.text import Dialect
from hdline.cli.learning.columns import one_hot as as_one_hot
from hdline.cli.learning.examples import Choices, Examples, read_examples
from hdline.losses import AbstractLoss
from hdline.problems import DataProblem
from hdline.problems.data.basis import check_size
from hdline.problems.data.features import means, prepare, relu_weights, scales
from hdline.problems.data.table import MAX_TARGET_COLUMNS, MAX_VALUE
from hdline.support.checks import SEED, Domain, check_count, check_scalar, check_type


class Dataset(NamedTuple):
    """A problem, and all that is needed to make it again or to prepare new rows the same way."""

    problem: DataProblem
    rows: dict[str, np.ndarray]
    """The features and targets before they were prepared, with the training rows first."""
    preparation: dict[str, Any]
    notes: list[str]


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
    headings: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """The [problem] table of the kind "data". Means and spreads come from the training rows."""
    for flag in (one_hot, centre, standardise, normalise_rows, intercept):
        check_type("an option that is on or off", flag, bool, "true")
    check_type("headings", headings, bool | None, "true")
    check_type("file", file, Path, '"table.csv"')
    check_type("test", test, Path | None, '"table.csv"')
    check_scalar("holdout", holdout, Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1)))
    check_scalar("seed", seed, SEED)
    relu_features = relu_features and check_count("relu_features", relu_features)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but it is {decimal!r}.")
    if test and holdout:
        raise ValueError("give either a test file or a share to hold out, not both.")
    delimiter = delimiter and str(delimiter).replace(r"\t", "\t")
    if delimiter and len(delimiter) > 1:
        raise ValueError(f"delimiter must be one character, but it is {delimiter!r}.")
    choices = Choices(_names(target), one_hot, _names(drop), _names(keep), headings)
    if not choices.targets:
        raise ValueError("target must name a column.")
    dialect = Dialect(delimiter, decimal, encoding)
    parts = [read_examples(file, choices, dialect)]
    parts += [read_examples(test, choices, dialect, parts[0])] if test else []

    rng, n = np.random.default_rng(int(seed)), len(parts[0].targets[0])
    features, names, is_category = _features(parts, relu_features)
    targets, target_names = _targets(parts, choices)
    if holdout:
        order, n = rng.permutation(n), n - max(round(holdout * n), 1)
        if n < 1:
            raise ValueError(f"holdout = {holdout:g} leaves no rows to train on.")
        features, targets = features[order], targets[order]
    is_centred, width = centre or standardise, features.shape[1]
    scale = scales(features[:n]) if is_centred else np.ones(width)
    # Scaling up a rare category would make its rows heavy, and the safe rate tiny.
    scale = np.where((standardise & ~is_category) | np.isinf(scale), scale, 1)
    preparation = {
        "feature_names": names,
        "target_names": target_names,
        "shift": means(features[:n]) if is_centred else np.zeros(width),
        "scale": scale,
        "unit_rows": normalise_rows,
        "relu_weights": relu_weights(width, relu_features, rng),
        "intercept": intercept,
        # Centred features cannot fit the targets' mean, so without an intercept it goes too.
        "target_shift": means(targets[:n]) * (is_centred and not intercept),
    }
    notes = [note for part in parts for note in part.notes]
    for j in np.flatnonzero(np.isinf(scale)):
        notes.append(f"set {names[j]!r} to zero, since it is constant but for rounding")
    print(*notes, sep="\n", end="\n" * bool(notes))

    inputs, outputs = prepare(features, preparation), targets - preparation["target_shift"]
    _refuse_huge(inputs, names if not relu_features else [])
    held_out = (inputs[n:], outputs[n:]) if n < len(inputs) else None
    problem = DataProblem(inputs[:n], outputs[:n], loss=loss, test=held_out)
    return Dataset(problem, {"features": features, "targets": targets}, preparation, notes)


def _names(names: Any) -> list[str]:
    return list(map(str, names if isinstance(names, list | tuple) else [names]))


def _features(
    parts: list[Examples], relu_features: int
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Every file's features with the training rows first, their names, and which are one-hot."""
    train, names, is_category = parts[0], [], []
    for name, values in train.features.items():
        if (other := parts[-1].features[name][:1].size) != values[:1].size:
            raise ValueError(f"the test file's {name!r} has {other:,} features in each row.")
        made = _entry_names(name, values, train.categories.get(name))
        names += made
        is_category += [name in train.categories] * len(made)
    rows, width = sum(len(part.targets[0]) for part in parts), len(names)
    check_size(len(train.targets[0]), relu_features or width)
    if max(rows * width, max(rows, width) * relu_features) > MAX_CELLS:
        raise ValueError(f"the command holds at most {MAX_CELLS:.0e} features in all. {FOR_MORE}")
    columns = [
        _joined([part.features[name] for part in parts], train.categories.get(name))
        for name in train.features
    ]
    return np.hstack(columns, dtype=float), names, np.array(is_category)


def _targets(parts: list[Examples], choices: Choices) -> tuple[np.ndarray, list[str]]:
    columns, names = [], []
    for name, *pieces in zip(choices.targets, *(part.targets for part in parts), strict=True):
        classes = sorted(set(np.concatenate(pieces))) if choices.are_classes else None
        if classes and len(classes) > MAX_TARGET_COLUMNS:
            raise ValueError(
                f"the target has {len(classes):,} classes, and at most {MAX_TARGET_COLUMNS:,} can "
                "be made one-hot."
            )
        columns.append(_joined(pieces, classes))
        names += _entry_names(name, pieces[0], classes)
    return np.hstack(columns, dtype=float), names


def _joined(pieces: list[np.ndarray], categories: list[str] | None) -> np.ndarray:
    values = np.concatenate([piece.reshape(len(piece), -1) for piece in pieces])
    return values if categories is None else as_one_hot(values.ravel(), categories)


def _entry_names(name: str, values: np.ndarray, categories: list[str] | None) -> list[str]:
    """A name for each number that a column gives."""
    if categories is not None:
        return [f"{name:.200}={category:.200}" for category in categories]
    return [name] if values.ndim == 1 else [f"{name}[{j}]" for j in range(values[0].size)]


def _refuse_huge(inputs: np.ndarray, names: list[str]) -> None:
    largest = np.maximum(inputs.max(axis=0), -inputs.min(axis=0))
    if huge := [name for name, size in zip(names, largest, strict=False) if size >= MAX_VALUE]:
        raise ValueError(
            f"features must be below {MAX_VALUE:g}, unlike {', '.join(map(repr, huge))}. "
            "Pass --standardise."
        )
