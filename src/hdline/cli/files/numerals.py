"""Tell when a comma or a point in a table could mark either decimals or thousands."""

import re
from collections.abc import Sequence

_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def doubtful_mark(rows: Sequence[str], delimiter: str | None) -> tuple[int, str] | None:
    """The first row that has such a mark, and the mark. A row is its numbers, between spaces."""
    used = [mark for mark in ",." if any(mark in row for row in rows)]
    # A point is in doubt only between semicolons, which go with decimal commas.
    if not used or (used == ["."] and delimiter != ";"):
        return None
    marked = (cell for row in rows for cell in row.split() if used[0] in cell)
    if len(used) == 1 and not all(map(_MAYBE_THOUSANDS.fullmatch, marked)):
        return None
    return next(i for i, row in enumerate(rows) if used[0] in row), used[0]
