"""Read a vector or a matrix from a .npy file, or from a table as people save one."""

import csv
import re
from pathlib import Path

import numpy as np

from hdline.cli.files.numerals import doubtful_mark
from hdline.cli.files.reading import LINES_ABOVE, reading

_HEADINGS = {
    "eigenvalues": ("eigenvalues", "eigenvalue", "lambda", "λ"),
    "teacher": ("teacher", "xstar", "x*"),
    "start": ("start", "x0"),
}
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")
"""A spreadsheet's #N/A or #DIV/0! is a bad cell, whose row must not be dropped."""

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_array(path: Path, name: str) -> np.ndarray:
    """The "covariance" matrix in a file, or its vector of "eigenvalues", "teacher" or "start"."""
    with reading(path):
        array = _read_npy(path) if path.suffix.lower() == ".npy" else _read_table(path, name)
    if name == "covariance":
        return array
    if sum(size > 1 for size in array.shape) > 1:
        raise ValueError(
            f"{path} holds a table of shape {array.shape}, and it is not clear which part is "
            f"{name}. Use a file with one vector, or a CSV file with a column headed {name!r}."
        )
    return array.ravel()


def _read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_table(path: Path, name: str) -> np.ndarray:
    rows, separator = _split(path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-"))
    first = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), len(rows))
    # Anything may stand above the data, but the heading that names a column is nearest to it.
    for i in reversed(range(first)):
        line, cells = rows[i]
        named = {j: role for j, cell in enumerate(cells) if (role := _role(cell))}
        if named:
            columns = [j for j, role in named.items() if role == name]
            if len(columns) != 1:
                raise ValueError(
                    f"line {line} must have one column headed {name!r}, but it has {cells}."
                )
            return _numbers(rows[i + 1 :], len(cells), columns, list(named), separator)
    if first == len(rows):
        raise ValueError("there is no row of numbers.")
    _refuse_numbered_headings(rows[first:])
    width = len(rows[first][1])
    filled = [j for j in range(width) if any(row[j : j + 1] != [""] for _, row in rows[first:])]
    return _numbers(_data_below(rows, first), width, filled, filled, separator)


def _split(text: str) -> tuple[list[Row], str]:
    """The non-empty rows, split at the separator that the last of them uses; and that separator."""
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;"')]
    last = next((line for _, line in reversed(lines) if not _COMMENT.match(line)), "")
    separator = next((mark for mark in "\t;|," if mark in last), " ")
    if separator == "," and any(_role(line) for _, line in lines[:LINES_ABOVE]):
        separator = "\t"  # Below a heading that stands alone, a comma is a decimal mark.
    dialect = csv.reader((), delimiter=separator, skipinitialspace=separator != "\t").dialect
    rows = []
    for number, line in lines:
        is_comment = "#" in line and _COMMENT.match(line)
        cells = next(csv.reader([line.lstrip("# " if is_comment else " ")], dialect))
        cells = list(map(str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        # numpy.savetxt writes its heading as a comment.
        if not is_comment or (cells and all(map(_role, cells))):
            rows.append((number, cells))
    return rows, separator


def _role(heading: str) -> str | None:
    heading = re.sub(r'[\s_\-"]', "", heading).lower()
    return next((role for role, names in _HEADINGS.items() if heading in names), None)


def _is_data(cells: list[str]) -> bool:
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers > 0 and not any(map(_role, cells)) and 2 * numbers > sum(map(bool, cells))


def _data_below(rows: list[Row], first: int) -> list[Row]:
    """The rows from `first` on, and any just above that look like mistyped numbers."""
    while first and re.fullmatch(r"[-+.]?\d\S*|#?N/?A", rows[first - 1][1][0]):
        first -= 1
    return rows[first:]


def _refuse_numbered_headings(rows: list[Row]) -> None:
    """pandas heads unnamed columns 0, 1, …, which would pass for a first row of values."""
    (line, top), below = rows[0], (cell for _, cells in rows[1:] for cell in cells)
    is_numbering = len(rows) > 1 and top == list(map(str, range(len(top))))
    if is_numbering and all(re.search("[.,e]", cell) for cell in below):
        raise ValueError(
            f"line {line} begins with 0, which could be a value or the heading that pandas writes. "
            "Write a value as 0.0, or save the table with header=False."
        )


def _numbers(
    rows: list[Row], width: int, columns: list[int], numeric: list[int], separator: str
) -> np.ndarray:
    """These columns as a matrix. All the `numeric` ones help to tell what a mark means."""
    for line, row in rows:
        if len(row) > width:
            raise ValueError(
                f"line {line} has {len(row)} cells, but the table has {width} columns."
            )
        row += [""] * (width - len(row))
    cells = {j: [row[j] for _, row in rows] for j in numeric}
    for j in columns:
        if not all(map(_NUMBER.fullmatch, cells[j])):
            line, row = next(pair for pair in rows if not _NUMBER.fullmatch(pair[1][j]))
            raise ValueError(f"line {line} has {row[j]!r} in column {j + 1}, not a number.")
        doubt = doubtful_mark(cells[j], separator)
        if doubt and doubtful_mark(list(map(" ".join, cells.values())), separator):
            (line, row), mark = rows[doubt[0]], doubt[1]
            raise ValueError(
                f"line {line} has {row[j]!r}, where {mark!r} could mark decimals or thousands. "
                "Save the numbers with a decimal point, between commas or tabs."
            )
    return np.array([[float(cell.replace(",", ".")) for cell in cells[j]] for j in columns]).T
