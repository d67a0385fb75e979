"""Recognise the rows and columns of a table that are not data."""

import re
from collections.abc import Sequence

import numpy as np

from hdline.cli.files.numerals import MISSING, number
from hdline.cli.files.sheets import Sheet, folded
from hdline.cli.files.text import TEXT

_WRITTEN_BY_TOOLS = re.compile(
    r"unnamed: ?\d+(\.\d+)?|__index_level_\d+__|level_\d+|index|\.\.\.\d+|rownames"
)
_LIKE_AN_INDEX = re.compile(r"idx|(.*[ _])?id|rowid|row|column0")
_SUMMARY = re.compile(r"(grand |sub-?)?totals?:?|(sum|average|mean)s?:?")


def headings_could_be_data(sheet: Sheet) -> bool:
    """Whether every column of numbers is headed by a number too, other than as in 0, 1, 2, …"""
    tops = [cells[:20].tolist() for cells in sheet.columns]
    pairs = zip(sheet.headings, tops, strict=True)
    numeric = [(name, top) for name, top in pairs if any(map(_is_number, top))]
    names = [name for name, _ in numeric if name.casefold() not in MISSING]
    if not names or not all(map(_is_number, names)):
        return False
    is_numbering = all(map(str.isdecimal, names)) and set(np.diff(list(map(int, names)))) == {1}
    has_decimals = any(re.search("[.,]", cell) for _, top in numeric for cell in top)
    return not (is_numbering and (has_decimals or sheet.headings[0] == ""))


def _is_number(cell: str) -> bool:
    return any(np.isfinite(number(cell, decimal)) for decimal in ".,")


def summary_rows(sheet: Sheet, numbers: Sequence[np.ndarray]) -> list[int]:
    """The last rows that are labelled as totals or means, or a first or last row of sums."""
    n, found = len(numbers[0]), []
    text = [cells for cells in sheet.columns if cells.dtype == TEXT and cells.shape == (n,)]
    for row in range(n - 1, max(n - 5, 1), -1):
        # A label that other rows have too is an ordinary category.
        if not any(_SUMMARY.fullmatch(folded(c[row])) and np.sum(c == c[row]) == 1 for c in text):
            break
        found.append(row)
    n -= len(found)
    columns = [v[:n].astype(float) for v in numbers if v.ndim == 1 and np.isfinite(v[:n]).any()]
    for row in (0, n - 1) if n > 3 else ():
        if sum(_is_sum(values, row) for values in columns) >= max(len(columns) / 2, 2):
            found.append(row)
    return sorted(found)


def _is_sum(values: np.ndarray, row: int) -> bool:
    """The tolerance allows for rounded cells. A value that recurs would match by chance."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_close = abs(np.nansum(values) - 2 * values[row]) < 2e-3 * abs(values[row])
    return bool(is_close and np.sum(values == values[row]) == 1)


def numbers_the_rows(heading: str, position: int, cells: np.ndarray, values: np.ndarray) -> bool:
    """Whether a column is a saved index, an identifier or a row counter, with or without gaps."""
    if _WRITTEN_BY_TOOLS.fullmatch(folded(heading)) or (position, heading) == (0, ""):
        return True
    if cells.ndim > 1:
        return False
    if is_named_like_an_index(heading):
        return len(set(cells.tolist())) == len(cells)
    counts = values[np.isfinite(values)].astype(float)
    is_placed_so = position < 2 or (len(counts) >= 20 and np.all(counts[1:] > counts[:-1]))
    if not is_placed_so or np.any(counts % 1) or not 3 < len(counts) == len(np.unique(counts)):
        return False
    n, first, span = len(counts), counts.min(), np.ptp(counts) + 1
    if (position, heading) == (0, "X") or (first in (0, 1) and span == n):
        return True  # R calls an unnamed first column X.
    # A short run that starts elsewhere is more likely to be years or ages.
    return bool(n >= 20 and span <= 2 * n and (0 <= first <= n / 10 or n >= 200))


def is_named_like_an_index(heading: str) -> bool:
    return bool(_LIKE_AN_INDEX.fullmatch(folded(heading)))
