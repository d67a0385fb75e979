"""Split a text table into cells, whatever separates them and whatever stands above them."""

import csv
import gzip
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdline.cli.files.reading import FOR_MORE, MAX_CELLS, MAX_FILE_BYTES, check_size

TEXT = np.dtypes.StringDType()
_DELIMITERS, _LINES_ABOVE, _CELLS_AT_ONCE = "\t;|, ", 200, 10**5
_NUMERAL = re.compile(r"\s*([-+−.,]*\d[\w.,+-]*|-?inf|nan|#?n/?a|\?|#\S+[!?])\s*", re.IGNORECASE)
"""A number, or what stands in the place of one: a mistyped, missing or failed value."""
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")
"""A spreadsheet's #N/A or #DIV/0! is a bad cell, whose row must not be dropped."""

Record = tuple[int, list[str]]
"""The number of the line on which a row ends, and its cells."""


class Dialect(NamedTuple):
    """What is known of a text file. A lenient one may have # comments, and rows that end early."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    is_lenient: bool = False


class Layout(NamedTuple):
    """`top` is the row of headings, or else the first row. `above` is the one before it."""

    delimiter: str
    top: Record
    has_headings: bool
    above: list[str]


def split(
    path: Path, is_heading: Callable[[str], object], dialect: Dialect
) -> tuple[Layout, np.ndarray, np.ndarray]:
    """The layout, a matrix of the cells below any headings, and each row's line."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        check_size(file.seek(MAX_FILE_BYTES + 1) if opener is gzip.open else 0)
    csv.field_size_limit(2**31 - 1)
    with opener(path, "rt", encoding=dialect.encoding) as file:
        head = [line.removeprefix("\ufeff") for line in itertools.islice(file, _LINES_ABOVE)]
        if any("\0" in line for line in head):  # UTF-16 can be valid UTF-8, and mean nothing.
            raise UnicodeError
        layout = _layout(head, is_heading, dialect.delimiter or _DELIMITERS)
        skipped, lines = layout.top[0], itertools.chain(head[layout.top[0] :], file)
        if dialect.is_lenient:
            lines = ("" if "#" in line and _COMMENT.match(line) else line for line in lines)
        records = _records(lines, layout.delimiter, skipped, strict=True)
        records = itertools.chain([layout.top] * (not layout.has_headings), records)
        return layout, *_matrix(records, layout, dialect.is_lenient and layout.delimiter != " ")


def _records(lines: Iterable[str], mark: str, skipped: int, strict: bool) -> Iterator[Record]:
    """The rows that are not blank."""
    if mark == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:  # Spaces after a closing quote only align the columns.
        padding = re.compile(rf'" +(?={re.escape(mark)}|$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader, line = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=strict), skipped
    try:
        for cells in reader:
            line = skipped + reader.line_num
            if any(map(str.strip, cells)):
                yield line, cells
    except csv.Error:
        raise ValueError(f"a quote on line {line + 1} is not closed where its cell ends.") from None


def _layout(head: list[str], is_heading: Callable[[str], object], marks: str) -> Layout:
    comments = {n for n, line in enumerate(head, 1) if _COMMENT.match(line)}
    head = [line.removeprefix("# ") for line in head]  # numpy.savetxt comments out its headings.
    named, unnamed = [], []
    for mark in marks:
        records = list(_records(head, mark, 0, strict=False))
        for i, (line, cells) in enumerate(records):
            if not any(map(is_heading, cells)):
                continue
            below = [r for n, r in records[i + 1 :] if n not in comments] or [records[-1][1]]
            fits = len(cells) == statistics.mode(map(len, below))
            # A title may hold a column's name too. Headings fit the rows, and stand right on them.
            if fits or (mark != " " and line not in comments):
                rank = (
                    fits and bool(_numerals(below[0])),
                    _width(cells) > 1,
                    mark != " ",
                    len(cells),
                )
                named.append((rank, Layout(mark, records[i], True, [])))
        if records := [record for record in records if record[0] not in comments] or records:
            last = records[-1][1]
            numeric = _numerals(last)
            is_row = (2 * len(numeric & _numerals(cells)) > len(numeric) for _, cells in records)
            first = next(itertools.compress(itertools.count(), is_row), 0)
            layout = Layout(mark, records[first], False, records[first - 1][1] if first else [])
            unnamed.append(((len(last) > 1 and len(numeric) / len(last), len(last) > 1), layout))
    if not unnamed:
        raise ValueError("there is no row of numbers.")
    return max(named or unnamed, key=lambda pair: pair[0])[1]


def _numerals(cells: list[str]) -> set[int]:
    return {j for j, cell in enumerate(cells) if _NUMERAL.fullmatch(cell)}


def _width(cells: list[str]) -> int:
    return max(j for j, cell in enumerate(cells, 1) if cell.strip())


def _matrix(records: Iterator[Record], layout: Layout, pad: bool) -> tuple[np.ndarray, np.ndarray]:
    top = layout.top[1]
    width, least, blocks, lines = len(top), 0 if pad else _width(top), [], []
    while block := list(itertools.islice(records, _CELLS_AT_ONCE // width + 1)):
        for line, cells in (record for record in block if len(record[1]) != width):
            if len(cells) < least:
                name = repr(top[len(cells)]) if layout.has_headings else len(cells) + 1
                raise ValueError(f"line {line} ends before column {name}.")
            if _width(cells) > width:
                raise ValueError(f"line {line} has {len(cells)} cells, but the table has {width}.")
            cells[:] = (cells + [""] * width)[:width]
        blocks.append(np.array([cells for _, cells in block], TEXT))
        lines += [line for line, _ in block]
        if len(lines) * width > MAX_CELLS:
            raise ValueError(f"a table may have at most {MAX_CELLS:.0e} cells. {FOR_MORE}")
    if not blocks:
        raise ValueError("there is no row of numbers.")
    return np.concatenate(blocks), np.array(lines)
