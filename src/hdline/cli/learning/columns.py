"""One column of a table, and how it becomes features or targets."""

import re
from typing import Any, NamedTuple

import numpy as np

from hdline.cli.files.numerals import MISSING
from hdline.cli.files.sheets import Sheet, folded
from hdline.cli.files.text import TEXT

_AMOUNT = re.compile(r"(?!\d+\.\d\d?\.\d+$)[-+−(]*[$€£¥]? ?[-+−]?\d[\d.,'’ ]*[%$€£¥)]?")
"""A number in dress, such as $1,200 or 12%, which must not pass for text. 4.3.2021 is a date."""


class Column(NamedTuple):
    """Every array has an entry for each of `rows`, which are positions in the sheet."""

    sheet: Sheet
    position: int
    rows: np.ndarray
    values: np.ndarray
    is_missing: np.ndarray
    is_word: np.ndarray
    """Whether a cell holds something other than a finite number."""

    @classmethod
    def of(cls, sheet: Sheet, position: int, rows: np.ndarray, values: np.ndarray) -> Column:
        cells, values = sheet.columns[position], values[rows]
        is_word: Any = ~np.isfinite(values).reshape(len(rows), -1).all(axis=1)
        is_missing: Any = np.isnan(values).reshape(len(rows), -1).any(axis=1)
        if cells.dtype == TEXT:
            is_missing[is_word] = [folded(cell) in MISSING for cell in cells[rows[is_word]]]
        return cls(sheet, position, rows, values, is_missing, is_word & ~is_missing)

    @property
    def name(self) -> str:
        return self.sheet.headings[self.position]

    @property
    def cells(self) -> np.ndarray:
        return self.sheet.columns[self.position][self.rows]

    def is_text(self) -> bool:
        """Whether words outnumber numbers. Otherwise each word is a mistake."""
        if self.sheet.columns[self.position].dtype != TEXT or not self.is_word.any():
            return False
        words = sum(not _AMOUNT.fullmatch(folded(cell)) for cell in self.cells[self.is_word])
        return bool(2 * words > np.sum(~self.is_missing))

    def labels(self) -> np.ndarray:
        """Each cell as a category. 1 and 1.0 are the same one, and so are "Cat" and "cat"."""
        if self.values[0].size > 1:
            raise ValueError(f"{self.name!r} must hold one class for each row.")
        cells = (folded(str(cell)) for cell in self.cells.ravel().tolist())
        return np.array([cell.removesuffix(".0").removesuffix(",0") for cell in cells], object)

    def first_word(self) -> str:
        """Where the column first fails to be a number, or nothing if it never does."""
        rows = self.rows[self.is_word]
        more = f" (and {len(rows) - 1:,} more)" * (len(rows) > 1)
        return self.sheet.quote(self.position, rows[0]) + more if len(rows) else ""


def one_hot(labels: np.ndarray, categories: list[str]) -> np.ndarray:
    """A column for each category. A label that is none of them gives a row of zeros."""
    index = {category: j for j, category in enumerate(categories)}
    return np.array([index.get(label, -1) for label in labels])[:, None] == np.arange(len(index))
