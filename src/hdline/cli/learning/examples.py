"""Choose a table's features and targets, and the rows that can be used."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdline.cli.files.names import reject_unknown
from hdline.cli.files.reading import reading
from hdline.cli.files.sheets import Sheet, folded, read_sheet
from hdline.cli.files.text import TEXT, Dialect
from hdline.cli.learning import clues
from hdline.cli.learning.columns import Column

MOST_CATEGORIES = 64
_NO_HEADINGS = "--no-headings (headings = false in a config)"
_OTHER_ENCODINGS = (
    ", or name its --encoding: utf-16 for Excel's Unicode text, cp1252 for older Western files"
)


class Choices(NamedTuple):
    """What the user says about the columns. Names match in any letter case."""

    targets: Sequence[str]
    are_classes: bool = False
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    has_headings: bool | None = None


class Examples(NamedTuple):
    """Complete rows. A column holds numbers, or labels if it is a category or a class."""

    features: dict[str, np.ndarray]
    targets: list[np.ndarray]
    categories: dict[str, list[str]]
    notes: list[str]


def read_examples(
    path: Path, choices: Choices, dialect: Dialect, like: Examples | None = None
) -> Examples:
    """`like` is the training file's examples, whose features a held-out file must have."""
    with reading(path, _OTHER_ENCODINGS):
        sheet, notes = _open(path, choices, dialect)
        wanted = list(map(sheet.position, choices.targets))
        if like is None:
            taken = {*wanted, *map(sheet.position, choices.drop)}
            offered = [j for j in range(len(sheet.headings)) if j not in taken]
        else:
            offered = list(map(sheet.position, like.features))
            known = set(map(folded, [*like.features, *choices.targets, *choices.drop, ""]))
            notes += [f"left out column {h!r}" for h in sheet.headings if folded(h) not in known]
        columns = _columns(sheet, wanted, offered, choices.are_classes, dialect, notes)
        targets, features = columns[: len(wanted)], columns[len(wanted) :]
        if like is None:
            features, text = _features(features, set(map(sheet.position, choices.keep)), notes)
            names = [column.name for column in features]
        else:
            names, text = list(like.features), set(map(sheet.position, like.categories))
        text |= set(wanted if choices.are_classes else ())
        _refuse_words([c for c in (*features, *targets) if c.position not in text], wanted)
        rows = _complete_rows([*features, *targets], notes)

        def content(column: Column) -> np.ndarray:
            return (column.labels() if column.position in text else column.values)[rows]

        found = dict(zip(names, map(content, features), strict=True))
        categories = {n: sorted(set(cells)) for n, cells in found.items() if cells.dtype == object}
        for name, values in categories.items():
            if like is None:
                notes.append(f"made column {name!r} one-hot, with {len(values)} values")
            elif new := len(set(values) - set(like.categories[name])):
                notes.append(f"column {name!r} has {new} new value(s), which set no feature")
        notes = [f"{path.name}: {note}" for note in notes]
        return Examples(found, list(map(content, targets)), categories, notes)


def _open(path: Path, choices: Choices, dialect: Dialect) -> tuple[Sheet, list[str]]:
    """The sheet and any notes. Its headings are the line that names the first target."""
    target, has_headings = choices.targets[0], choices.has_headings
    wanted = None if has_headings is False else folded(target)
    sheet = read_sheet(path, lambda cell: folded(cell) == wanted, dialect)
    if sheet.layout is None:
        return sheet, []
    line = sheet.layout.top[0]
    if has_headings is False:
        return sheet, [f"the table begins on line {line}"] * (line > 1)
    if not sheet.layout.has_headings:
        if not sheet.layout.above:
            raise ValueError(
                f"no line of headings names {target!r}. If there are none, pass {_NO_HEADINGS}."
            )
        reject_unknown([target], map(str.strip, sheet.layout.above), "column")
    if has_headings is None and clues.headings_could_be_data(sheet):
        raise ValueError(
            f"{target!r} is on line {line}, which holds numbers as the rows do. To number the "
            f"columns from 1, pass {_NO_HEADINGS}. If that line names them, pass --headings."
        )
    return sheet, []


def _columns(
    sheet: Sheet,
    targets: list[int],
    features: list[int],
    are_classes: bool,
    dialect: Dialect,
    notes: list[str],
) -> list[Column]:
    """The targets and then the features, less any row of totals."""
    n, used = len(sheet.columns[targets[0]]), list(dict.fromkeys(targets + features))
    for name, cells in ((sheet.headings[j], sheet.columns[j]) for j in used):
        is_usable = cells.dtype.kind in "biuf" or (cells.dtype == TEXT and cells.ndim == 1)
        if not is_usable or not cells.size:
            raise ValueError(f"{name!r} must hold a word or equally many real numbers in each row.")
        if len(cells) != n:
            raise ValueError(f"{name!r} has {len(cells):,} rows, but the target has {n:,}.")
    classes, advice = targets if are_classes else [], "Name the decimal mark with --decimal."
    amounts = [j for j in used if j not in classes]
    values = dict(zip(amounts, sheet.numbers(amounts, dialect.decimal, advice), strict=True))
    values |= zip(classes, sheet.numbers(classes, ".", advice), strict=True)
    summaries = clues.summary_rows(sheet, list(values.values()))
    notes += [f"left out {sheet.place(row)}, which sums up the other rows" for row in summaries]
    rows = np.delete(np.arange(n), summaries)
    return [Column.of(sheet, j, rows, values[j]) for j in targets + features]


def _features(
    columns: list[Column], kept: set[int], notes: list[str]
) -> tuple[list[Column], set[int]]:
    """The columns that can be learnt from, and the positions of those that hold text."""
    features, text = [], set()
    for column in columns:
        sheet, j, name = column.sheet, column.position, column.name
        is_text, is_kept = column.is_text(), j in kept
        count = len(set(column.labels()[~column.is_missing])) if is_text else 0
        if not is_kept and clues.numbers_the_rows(name, j, column.cells, column.values):
            notes.append(f"left out column {name or j + 1!r}, which numbers the rows")
        elif column.is_missing.all():
            notes.append(f"left out column {name!r}, which is empty")
        elif not is_kept and count > min(MOST_CATEGORIES, len(column.rows) / 2):
            notes.append(f"left out column {name!r}, which is text with {count:,} different values")
        elif not name and not is_kept:
            raise ValueError(f"{sheet.quote(j, column.rows[np.argmin(column.is_missing)])}.")
        else:
            sheet.position(name)  # Refuses a heading that stands twice.
            features.append(column)
            text |= {j} if is_text else set()
            if not is_kept and not is_text and clues.is_named_like_an_index(name):
                notes.append(f"took column {name!r} as a feature, since its values repeat")
    if not features:
        raise ValueError("; ".join(["there is no column of features to --keep", *notes]) + ".")
    return features, text


def _refuse_words(columns: list[Column], targets: list[int]) -> None:
    if bad := [column for column in columns if column.is_word.any()]:
        has_classes = any(column.position in targets and column.is_text() for column in bad)
        raise ValueError(
            f"these are not finite numbers: {'; '.join(column.first_word() for column in bad)}. "
            "Mend or empty those cells, or --drop their columns."
            + " If the target holds classes, pass --one-hot."
            * has_classes
        )


def _complete_rows(columns: list[Column], notes: list[str]) -> np.ndarray:
    gappy = [column for column in columns if column.is_missing.any()]
    is_complete = np.ones(len(columns[0].rows), bool)
    for column in gappy:
        is_complete &= ~column.is_missing
    count = f"{np.sum(~is_complete):,} of {len(is_complete):,} rows"
    gaps = ", ".join(f"{column.is_missing.sum():,} in {column.name!r}" for column in gappy)
    if is_complete.mean() < 0.5:
        raise ValueError(f"{count} have a missing value: {gaps}. --drop the emptiest columns.")
    notes += [f"left out {count} for missing values: {gaps}"] * bool(gappy)
    return is_complete
