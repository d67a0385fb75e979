"""Read a vector or a matrix from a .npy file, or from a table as people save one."""

import csv
import re
from pathlib import Path

import numpy as np

from hdline.cli.files.sheets import MAYBE_THOUSANDS, reading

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
    rows = _split(path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-"))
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
            return _column(rows[i + 1 :], columns[0], len(cells))
    if first == len(rows):
        raise ValueError("there is no row of numbers.")
    width, below = len(rows[first][1]), [cells[0] for _, cells in rows[first + 1 :]]
    if rows[first][1] == ["0"] and below and all(re.search("[.e]", cell) for cell in below):
        print(
            f"read the 0 at the top of {path.name} as a value. "
            "If pandas put it there as a heading, remove it"
        )
    columns = range(width)
    filled = [j for j in columns if any(row[j : j + 1] != [""] for _, row in rows[first:])]
    return np.stack([_column(_data_below(rows, first), j, width) for j in filled], axis=1)


def _split(text: str) -> list[Row]:
    """The non-empty rows, split at the separator that the last of them uses."""
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;"')]
    data = [line for _, line in lines if not _COMMENT.match(line)] or [""]
    separator = next((mark for mark in "\t;|," if mark in data[-1]), " ")
    if separator == "," and any(_role(line) for line in data):
        separator = ";"  # Below a heading that stands alone, a comma is a decimal mark.
    rows = []
    for number, line in lines:
        is_comment = _COMMENT.match(line)
        bare = line.lstrip("# " if is_comment else " ")
        cells = next(csv.reader([bare], delimiter=separator, skipinitialspace=separator != "\t"))
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        # numpy.savetxt writes its heading as a comment.
        if not is_comment or (cells and all(map(_role, cells))):
            rows.append((number, cells))
    return rows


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


def _column(rows: list[Row], column: int, width: int) -> np.ndarray:
    cells = []
    for line, row in rows:
        if len(row) > width:
            raise ValueError(
                f"line {line} has {len(row)} cells, but the table has {width} columns."
            )
        cell = row[column] if column < len(row) else ""
        if not _NUMBER.fullmatch(cell):
            raise ValueError(f"line {line} has {cell!r} in column {column + 1}, not a number.")
        cells.append(cell)
    commas = [cell for cell in cells if "," in cell]
    if commas and (
        any("." in cell for cell in cells) or all(map(MAYBE_THOUSANDS.fullmatch, commas))
    ):
        raise ValueError(
            f"line {rows[cells.index(commas[0])][0]} has {commas[0]!r}, where the comma could "
            "mark decimals or thousands. Save the numbers with a decimal point and no commas."
        )
    return np.array([cell.replace(",", ".") for cell in cells], float)
