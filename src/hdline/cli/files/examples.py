"""Features and targets from a .csv, .tsv, .parquet or .npz file."""

import itertools
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdline.cli.files.names import reject_unknown
from hdline.cli.files.reading import check_size, reading
from hdline.cli.files.sheets import Dialect, Sheet, first_lines

_NUMERIC = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_WRITTEN_BY_TOOLS = re.compile(
    r"unnamed: ?\d+(\.\d+)?|__index_level_\d+__|level_\d+|index|\.\.\.\d+|rownames"
)
_LIKE_AN_INDEX = re.compile(r"idx|id|row|row_?id|column0")


class Columns(NamedTuple):
    """Which columns to use. Names match in any letter case."""

    targets: Sequence[str]
    are_classes: bool = False
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    has_headings: bool = True


class Examples(NamedTuple):
    features: dict[str, np.ndarray]
    targets: list[np.ndarray]
    notes: list[str]


class _Archive:
    """A .npz file, with each array as a column."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            self.headings, self._arrays = list(arrays), list(map(np.atleast_1d, arrays.values()))

    def labels(self, column: int) -> np.ndarray:
        array = self._arrays[column]
        if array.size != len(array):
            raise ValueError(f"{self.headings[column]!r} must hold one class for each row.")
        return (self.numbers([column])[0] if array.dtype.kind == "f" else array).ravel().astype(str)

    def numbers(self, columns: list[int], hint: str = "") -> list[np.ndarray]:
        for name, array in ((self.headings[c], self._arrays[c]) for c in columns):
            if not array.size:
                raise ValueError(f"{name!r} is empty.")
            if array.dtype.kind not in "biuf":
                raise ValueError(f"{name!r} holds {array.dtype}, not real numbers{hint}.")
            for row, *column in np.argwhere(~np.isfinite(array))[:1].tolist():
                raise ValueError(f"row {row + 1} of {name!r} is not finite, at {[row, *column]}.")
        return [self._arrays[column] for column in columns]


def read_examples(
    path: Path, columns: Columns, dialect: Dialect, like: Examples | None = None
) -> Examples:
    """`like` is the training file's examples, whose features a held-out file must have."""
    with reading(path):
        sheet = _open(path, columns, dialect)

        def positions(names: Iterable[str]) -> list[int]:
            return [_position(sheet.headings, name) for name in names]

        targets = positions(columns.targets)
        if like is None:
            taken = {*targets, *positions(columns.drop)}
            chosen, notes = _features(sheet, taken, positions(columns.keep))
        else:
            chosen, dropped = positions(like.features), {name.casefold() for name in columns.drop}
            unused = [name for i, name in enumerate(sheet.headings) if i not in chosen + targets]
            notes = [
                f"left out column {name!r} of {path.name}"
                for name in unused
                if name and name.casefold() not in dropped
            ]
        features = sheet.numbers(chosen, ". Mend it, or drop the column")
        if columns.are_classes:
            values = [sheet.labels(column) for column in targets]
        else:
            values = sheet.numbers(targets, ". If these are classes, ask for one-hot targets")
        names = [sheet.headings[column] for column in chosen]
        for name, array in zip(names, features, strict=True):
            if len(array) != len(values[0]):
                raise ValueError(
                    f"{name!r} has {len(array):,} rows, but the target has {len(values[0]):,}. "
                    "Drop it if it is no feature."
                )
        return Examples(dict(zip(names, features, strict=True)), values, notes)


def read_images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The images X and labels Y of a .npz file."""
    with reading(path), np.load(path, allow_pickle=False) as arrays:
        names = list(arrays)
        images, labels = (arrays[names[_position(names, name)]] for name in "XY")
        if images.ndim not in (2, 3, 4) or labels.size != len(images):
            raise ValueError(
                "X must hold images, such as n×32×32×3, and Y their n labels, "
                f"but they have shapes {images.shape} and {labels.shape}."
            )
        return images, labels.ravel()


def _open(path: Path, columns: Columns, dialect: Dialect) -> Sheet | _Archive:
    if path.suffix.lower() == ".npz":
        return _Archive(path)
    if path.suffix.lower() in (".parquet", ".pq"):
        return Sheet.of_parquet(path)
    if path.suffix.lower() in (".xls", ".xlsx", ".npy", ".pkl", ".gz", ".zip"):
        raise ValueError("save the table as .csv, .tsv, .npz or .parquet.")
    if not columns.has_headings:
        return Sheet.of_text(path, 0, False, dialect)
    lines = first_lines(path, dialect.encoding)
    skip, delimiter = _find_headings(lines, columns.targets[0], dialect.delimiter or ",;\t|")
    return Sheet.of_text(
        path, skip, True, dialect._replace(delimiter=dialect.delimiter or delimiter)
    )


def _find_headings(lines: list[str], target: str, marks: str) -> tuple[int, str]:
    """The first of the widest lines that name the target, and the mark between its cells.

    DuckDB's own guess takes decimal commas for separators, and skips the headings as a title.
    """

    def cells(i: int, mark: str) -> list[str]:
        return [cell.strip(' \t"') for cell in lines[i].removeprefix("# ").split(mark)]

    def rank(place: tuple[int, str]) -> tuple[bool, int]:
        return sum(map(bool, cells(*place))) > 1, len(cells(*place))

    places = list(itertools.product(range(len(lines)), marks))
    naming = [p for p in places if target.strip().casefold() in map(str.casefold, cells(*p))]
    if not naming:
        named = [p for p in places if not any(map(_NUMERIC.fullmatch, cells(*p)))] or places
        reject_unknown([target], cells(*max(named, key=rank)) if named else [], "column")
    skip, mark = max(naming, key=rank)
    for i in range(skip):
        if rank((i, mark)) == rank((skip, mark)) and all(map(_NUMERIC.fullmatch, cells(i, mark))):
            raise ValueError(
                f"no heading is {target!r}: line {skip + 1} has that cell, but line {i + 1} holds "
                "numbers. If the table has no headings, say so."
            )
    return skip, mark


def _position(headings: list[str], name: str) -> int:
    exact = [i for i, heading in enumerate(headings) if heading == name]
    found = exact or [i for i, h in enumerate(headings) if h.casefold() == name.strip().casefold()]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are headed {name!r}.")
    if not found:
        reject_unknown([name], headings, "column")
    return found[0]


def _features(
    sheet: Sheet | _Archive, taken: set[int], kept: list[int]
) -> tuple[list[int], list[str]]:
    """Every other column but a saved row index, and a note for each one left out."""
    chosen, notes = [], []
    for i, name in enumerate(sheet.headings):
        if i in taken or (not name and isinstance(sheet, Sheet) and not any(sheet.cells(i))):
            continue
        if i not in kept and _is_index(sheet, i):
            notes.append(f"left out column {repr(name) if name else i + 1}, which numbers the rows")
        elif not name and i not in kept:
            assert isinstance(sheet, Sheet)
            row = int(np.argmax(sheet.cells(i) != ""))
            raise sheet.complaint(row, i, "has no heading, but is not empty")
        else:
            chosen.append(_position(sheet.headings, name))
            if i not in kept and _LIKE_AN_INDEX.fullmatch(name.casefold()):
                notes.append(f"took column {name!r} as a feature, since its values repeat")
    if not chosen:
        raise ValueError("there is no column of features beside the target.")
    return chosen, notes


def _is_index(sheet: Sheet | _Archive, column: int) -> bool:
    heading = sheet.headings[column]
    if _WRITTEN_BY_TOOLS.fullmatch(heading.casefold()) or (column, heading) == (0, ""):
        return True
    is_named_so = _LIKE_AN_INDEX.fullmatch(heading.casefold())
    if column > 1 and not is_named_so:
        return False
    try:
        labels = sheet.labels(column)
    except ValueError:
        return False
    # R calls an unnamed first column X.
    if is_named_so or ((column, heading) == (0, "X") and np.strings.isdigit(labels).all()):
        return len(set(labels)) == len(labels)
    counts = (np.arange(first, first + len(labels)).astype(str) for first in (0, 1))
    return len(labels) > 3 and any(np.array_equal(np.sort(labels), np.sort(c)) for c in counts)
