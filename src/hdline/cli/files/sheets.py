"""A text or Parquet table as DuckDB reads it, and its columns as numbers or labels."""

import glob
import itertools
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hdline.cli.files.numerals import doubtful_mark
from hdline.cli.files.reading import LINES_ABOVE

_LONGEST_LINE = 2**21
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_BLANK = '\ufeff \t\r\n,;|"'


class Dialect(NamedTuple):
    """What the user says about a text file. The rest is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"


def first_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    with path.open(encoding=encoding) as file:
        lines = [file.readline(_LONGEST_LINE) for _ in range(LINES_ABOVE)]
    return [line.strip("\ufeff\r\n") for line in lines if line]


class Sheet:
    """The rows that are not blank. Text is never given a type by guessing."""

    def __init__(self, path: Path, query: str, dialect: Dialect, skip: int, **options: Any) -> None:
        import duckdb  # Only now, since most configs name no table.

        self._path, self._dialect, self._skip = path, dialect, skip
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
        self._database = duckdb.connect(config=settings)
        self._database.execute("SET enable_progress_bar = false")
        self._database.execute(f"CREATE TABLE sheet AS {query}", options)
        described = self._run("DESCRIBE sheet").fetchall()
        self.headings: list[str] = [name for name, *_ in described]
        self._kinds: list[str] = [kind for _, kind, *_ in described]
        self._first_row = 0
        self._numeric: list[int] = []

    @classmethod
    def of_parquet(cls, path: Path) -> "Sheet":
        query = "FROM read_parquet($file, hive_partitioning = false)"
        return cls(path, query, Dialect(), -1, file=glob.escape(str(path.resolve())))

    @classmethod
    def of_text(cls, path: Path, skip: int, has_headings: bool, dialect: Dialect) -> "Sheet":
        """The table that begins after `skip` lines."""
        given = {"delim": dialect.delimiter} if dialect.delimiter else {}
        query = f"""
            FROM read_csv(
                $file, skip = {skip}, {"delim = $delim," * len(given)}
                header = false, all_varchar = true, comment = '', quote = '"', escape = '"',
                hive_partitioning = false, parallel = false, store_rejects = true
            ) WHERE trim(concat(*COLUMNS(*)), ' \t') != ''"""
        # Python reads any encoding and any mix of line endings, where DuckDB does not.
        with tempfile.TemporaryDirectory() as folder, path.open(encoding=dialect.encoding) as text:
            with (plain := Path(folder, "table.csv")).open("w", encoding="utf-8") as copy:
                shutil.copyfileobj(text, copy)
            sheet = cls(path, query, dialect, skip, file=str(plain), **given)
        sheet.headings = [str(i + 1) for i in range(len(sheet.headings))]
        if has_headings:
            cells = sheet._run("FROM sheet LIMIT 1").fetchone() or ()
            sheet.headings, sheet._first_row = [(cell or "").strip(' \t"') for cell in cells], 1
            # numpy.savetxt writes its headings as a comment.
            sheet.headings[:1] = [heading.removeprefix("# ") for heading in sheet.headings[:1]]
        rejects = "SELECT line, error_type, column_idx, csv_line FROM reject_errors ORDER BY ALL"
        for line, fault, cells, text in sheet._run(rejects).fetchall():
            if fault == "MISSING COLUMNS" and text.strip(_BLANK):
                heading = sheet.headings[min(cells, len(sheet.headings) - 1)]
                raise ValueError(f"line {line} ends before column {heading!r}.")
            if text.strip(_BLANK):
                cause = (
                    "it has more cells than there are headings"
                    if "MANY" in fault
                    else fault.lower()
                )
                raise ValueError(f"line {line} does not fit the table: {cause}.")
        return sheet

    def labels(self, column: int) -> np.ndarray:
        """A column's cells as text. A missing one is an error."""
        cells = self.cells(column).astype(str)
        for row in np.flatnonzero(np.isin(np.strings.lower(cells), _MISSING)):
            fault = (
                f"has {str(cells[row])!r}, which marks a missing class"
                if cells[row]
                else "is empty"
            )
            raise self.complaint(row, column, fault)
        return cells

    def numbers(self, columns: list[int], hint: str = "") -> list[np.ndarray]:
        """Each column as floats. A Parquet column of equally long lists gives a matrix."""
        values = self._select(map(self._as_number, columns))
        for i, column in enumerate(columns):
            if values[i].dtype == object:
                values[i] = self._stacked(values[i], column)
            is_bad = ~np.isfinite(values[i].reshape(len(values[i]), -1)).all(axis=1)
            for row in np.flatnonzero(is_bad):
                cell = self.cells(column)[row]
                fault = f"has {cell!r:.40}, not a finite number{hint}" if cell else "is empty"
                raise self.complaint(row, column, fault)
        self._numeric += [column for column in columns if self._kinds[column] == "VARCHAR"]
        self._check_marks(self._numeric)
        return values

    def _as_number(self, column: int) -> str:
        name, kind = self._name(column), self._kinds[column]
        if kind.endswith("]"):
            return f"list_transform(coalesce({name}::DOUBLE[], []), lambda x: coalesce(x, 'nan'))"
        if kind != "VARCHAR":
            return f"coalesce(try_cast({name} AS DOUBLE), 'nan')"
        decimal, text = self._dialect.decimal, f"translate(trim({name}, ' \t\"'), '−', '-')"
        if decimal is not None:  # The other mark may then stand only between thousands.
            other = "," if decimal == "." else "."
            grouped = rf"[-+]?(\d{{1,3}}([{other}]\d{{3}})+([{decimal}]\d*)?|[^{other}]*)"
            text = (
                f"if(regexp_full_match({text}, '{grouped}'), replace({text}, '{other}', ''), NULL)"
            )
        plain = f"try_cast({name} AS DOUBLE)," * (decimal != ",")
        rewritten = f"try_cast(replace({text}, ',', '.') AS DOUBLE)"
        truth = f"CASE lower(trim({name})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        return f"coalesce({plain} {rewritten}, {truth}, 'nan')"

    def _check_marks(self, columns: list[int]) -> None:
        """Refuse a table in which a mark could stand for either decimals or thousands."""
        if self._dialect.decimal or not columns:
            return
        (lines,) = self._select([f"concat_ws(' ', {', '.join(map(self._name, columns))})"])
        if doubt := doubtful_mark(list(lines), self._dialect.delimiter):
            row, mark = doubt
            column = next(c for c in columns if mark in self.cells(c)[row])
            cell = self.cells(column)[row]
            fault = f"has {cell!r}, where {mark!r} could mark decimals or thousands"
            raise self.complaint(row, column, f"{fault}. Give the decimal mark")

    def _stacked(self, lists: np.ndarray, column: int) -> np.ndarray:
        for row in np.flatnonzero([len(entries) != len(lists[0]) for entries in lists]):
            raise self.complaint(row, column, f"does not have {len(lists[0])} entries")
        return np.stack(list(lists))

    def complaint(self, row: int | np.integer, column: int, fault: str) -> ValueError:
        where = f"row {row + 1}"
        if self._skip >= 0:
            with self._path.open(encoding=self._dialect.encoding) as file:
                lines = itertools.islice(enumerate(file, 1), self._skip, None)
                filled = (number for number, line in lines if line.strip(_BLANK))
                line = next(itertools.islice(filled, int(row) + self._first_row, None), "?")
            where += f" (line {line})"
        heading = self.headings[column]
        return ValueError(f"{where}, column {repr(heading) if heading else column + 1} {fault}.")

    def cells(self, column: int) -> np.ndarray:
        return self._select([f"coalesce(trim({self._name(column)}::VARCHAR), '')"])[0]

    def _select(self, expressions: Iterable[str]) -> list[np.ndarray]:
        named = ", ".join(f"{expression} AS c{i}" for i, expression in enumerate(expressions))
        table = self._run(f"SELECT {named} FROM (FROM sheet OFFSET {self._first_row})").fetchnumpy()
        if not len(table["c0"]):
            raise ValueError("there is no row of numbers.")
        return [np.asarray(values) for values in table.values()]

    def _run(self, query: str) -> Any:
        return self._database.execute(query)

    def _name(self, column: int) -> str:
        return f"#{column + 1}"
