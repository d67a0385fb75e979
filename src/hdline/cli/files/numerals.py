"""Cells of text as numbers, with either decimal mark."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?"])
_TRUTH = {"true": 1.0, "false": 0.0}
_THOUSANDS_MARK = {".": ",", ",": "."}
_GROUPED = {
    decimal: re.compile(rf"\s*[-+−]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d*)?\s*")
    for decimal, thousands in _THOUSANDS_MARK.items()
}
_SPACED = re.compile(r"\s*[-+−]?[1-9]\d{0,2}([ \xa0\u202f'’]\d{3})+([.,]\d*)?\s*")


def number(cell: str, decimal: str) -> float:
    """NaN if the cell is no number."""
    if (thousands := _THOUSANDS_MARK[decimal]) in cell:
        cell = cell.replace(thousands, "") if _GROUPED[decimal].fullmatch(cell) else ""
    elif _SPACED.fullmatch(cell):
        cell = re.sub(r"[\s'’]", "", cell)
    try:  # Python alone would read 2023_01 as 202301.
        return np.nan if "_" in cell else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return _TRUTH.get(cell.strip().lower(), np.nan)


def numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    if decimal == "." and not _have(cells, "_").any():
        with contextlib.suppress(ValueError):  # Most columns need no more than this.
            return cells.astype(float)
    return np.array([number(cell, decimal) for cell in cells.tolist()])


def decimal_mark(columns: Mapping[int, np.ndarray], delimiter: str) -> str | tuple[int, int]:
    """The table's decimal mark, or else the column and row of a cell that leaves it in doubt."""

    def marked(mark: str) -> Iterator[tuple[int, int]]:
        """The cells that hold the mark, and are numbers if it marks decimals."""
        for j, cells in columns.items():
            rows = np.flatnonzero(_have(cells, mark))
            yield from ((j, int(i)) for i in rows if np.isfinite(number(cells[i], mark)))

    def proves(mark: str, j: int, i: int) -> bool:
        return bool(np.isnan(number(columns[j][i], _THOUSANDS_MARK[mark])))

    proven = [mark for mark in ".," if any(proves(mark, *place) for place in marked(mark))]
    if len(proven) == 1:
        return proven[0]
    for place in marked(","):
        return place
    # Every point now stands as in 1.200. Semicolons go with decimal commas, and a program that
    # meant decimals would write 1.2 beside 7, and would seldom put them beside 950.
    largest_whole = {j: _largest_whole(cells) for j, cells in columns.items()}
    for j, i in marked("."):
        if delimiter == ";" or largest_whole[j] >= (1 if columns[j][i].endswith("0") else 10):
            return j, i
    return "."


def _largest_whole(cells: np.ndarray) -> float:
    return np.nanmax(np.abs(numbers(cells[~_have(cells, ".")], ".")), initial=0)


def _have(cells: np.ndarray, mark: str) -> np.ndarray:
    return np.strings.find(cells, mark) >= 0
