"""The one reader of tables: text, Parquet and .npz files, as named columns."""

import glob
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import duckdb

from hdline.cli.files import numerals
from hdline.cli.files.names import reject_unknown
from hdline.cli.files.reading import check_size
from hdline.cli.files.text import TEXT, Dialect, Layout, split

_NUMERIC_TYPE = re.compile(r"(BOOLEAN|FLOAT|DOUBLE|DECIMAL\(.*\)|U?[A-Z]*INT(EGER)?)(\[\d*\])?")


class Sheet(NamedTuple):
    """A column holds text, or numbers with NaN for a missing one, and has an entry for each row."""

    headings: list[str]
    columns: list[np.ndarray]
    layout: Layout | None = None
    lines: np.ndarray | None = None

    def position(self, name: str) -> int:
        """Letter case matters only where it tells two headings apart."""
        exact = [j for j, heading in enumerate(self.headings) if heading == name]
        found = exact or [j for j, h in enumerate(self.headings) if folded(h) == folded(name)]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are headed {name!r}.")
        reject_unknown([] if found else [name], self.headings, "column")
        return found[0]

    def numbers(self, chosen: Iterable[int], decimal: str | None, advice: str) -> list[np.ndarray]:
        """These columns, with NaN for a cell that is no number. They share one decimal mark."""
        columns = {j: self.columns[j] for j in chosen}
        text = {j: cells for j, cells in columns.items() if cells.dtype == TEXT}
        mark = decimal or numerals.decimal_mark(text, self.layout.delimiter if self.layout else "")
        if not isinstance(mark, str):
            doubt = "where the mark could stand for decimals or thousands"
            raise ValueError(f"{self.quote(*mark)}, {doubt}. {advice}")
        return [
            numerals.numbers(cells, mark) if j in text else cells for j, cells in columns.items()
        ]

    def place(self, row: int | np.integer) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def quote(self, column: int, row: int | np.integer) -> str:
        name, cell = self.headings[column], str(self.columns[column][row]).strip()
        where = f"column {name!r}" if name else "a column with no heading"
        return f"{self.place(row)} has {cell!r:.40} in {where}"


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def read_sheet(path: Path, is_heading: Callable[[str], object], dialect: Dialect) -> Sheet:
    """A text file's headings are the row with a cell that `is_heading`, or else 1, 2, …"""
    if (suffix := path.suffix.lower()) in (".xls", ".xlsx", ".npy", ".pkl", ".zip"):
        raise ValueError("save the table as .csv, .tsv, .npz or .parquet.")
    if suffix in (".npz", ".parquet", ".pq"):
        pairs = list(_npz_columns(path) if suffix == ".npz" else _parquet_columns(path))
        return Sheet([name for name, _ in pairs], [column for _, column in pairs])
    layout, cells, lines = split(path, is_heading, dialect)
    names = [" ".join(cell.split()) * layout.has_headings for cell in layout.top[1]]
    used = [j for j, name in enumerate(names) if name or any(map(str.strip, cells[:, j]))]
    headings = [names[j] if layout.has_headings else str(j + 1) for j in used]
    return Sheet(headings, [cells[:, j] for j in used], layout, lines)


def _npz_columns(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        for name, array in arrays.items():
            yield name, np.atleast_1d(array.astype(TEXT) if array.dtype.kind in "US" else array)


def _parquet_columns(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
    database.execute("SET enable_progress_bar = false")
    table = database.read_parquet(file := glob.escape(str(path.resolve())), hive_partitioning=False)
    # DuckDB renames a column that differs from another only in case, so read the stored names.
    schema = database.execute("SELECT name, num_children FROM parquet_schema(?)", [file]).fetchall()
    names, nested = [], 0
    for name, children in schema[1:]:
        names += [name] * (nested == 0)
        nested = max(nested - 1, 0) + (children or 0)

    def cast(j: int, kind: str) -> str:
        if not _NUMERIC_TYPE.fullmatch(kind):
            return f"coalesce(#{j}::VARCHAR, '')"
        if kind.endswith("]"):
            return f"[coalesce(x, 'nan') FOR x IN coalesce(#{j}::DOUBLE[], [])]"
        return f"coalesce(#{j}::DOUBLE, 'nan')"

    casts = (f"{cast(j, str(kind))} AS c{j}" for j, kind in enumerate(table.types, 1))
    for name, values in zip(
        names, table.project(", ".join(casts)).fetchnumpy().values(), strict=True
    ):
        values = np.asarray(values)
        if values.dtype == object and all(isinstance(cell, str) for cell in values[:1]):
            values = values.astype(TEXT)
        elif values.dtype == object and len(sizes := set(map(len, values)) - {0}) == 1:
            missing = np.full(sizes.pop(), np.nan)
            values = np.stack([entries if len(entries) else missing for entries in values])
        yield name, values
