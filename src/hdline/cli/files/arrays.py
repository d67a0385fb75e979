"""Read a vector or a matrix from a .npy file, or from a table as people save one."""

import re
from pathlib import Path

import numpy as np

from hdline.cli.files.reading import reading
from hdline.cli.files.sheets import Sheet, read_sheet
from hdline.cli.files.text import TEXT, Dialect

_HEADINGS = {
    "eigenvalues": ("eigenvalues", "eigenvalue", "lambda", "λ"),
    "teacher": ("teacher", "xstar", "x*"),
    "start": ("start", "x0"),
}


def read_array(path: Path, name: str) -> np.ndarray:
    """The "covariance" matrix in a file, or its vector of "eigenvalues", "teacher" or "start"."""
    with reading(path), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            array = np.lib.format.read_array(file, allow_pickle=False)
        else:
            array = _numbers(read_sheet(path, _role, Dialect(is_lenient=True)), name)
    if name != "covariance" and sum(size > 1 for size in array.shape) > 1:
        raise ValueError(
            f"{path} holds a table of shape {array.shape}, and it is not clear which part is "
            f"{name}. Use a file with one vector, or a CSV file with a column headed {name!r}."
        )
    return array if name == "covariance" else array.ravel()


def _role(heading: str) -> str | None:
    heading = re.sub(r"[\s_\-#]", "", heading).lower()
    return next((role for role, names in _HEADINGS.items() if heading in names), None)


def _numbers(sheet: Sheet, name: str) -> np.ndarray:
    roles = {j: role for j, heading in enumerate(sheet.headings) if (role := _role(heading))}
    if roles and list(roles.values()).count(name) != 1:
        raise ValueError(f"it must have one column headed {name!r}, but it has {sheet.headings}.")
    if not roles and _begins_with_numbering(sheet.columns):
        raise ValueError(
            "the table begins with 0, which could be a value or the heading that pandas writes. "
            "Write a value as 0.0, or save the table with header=False."
        )
    roles = roles or dict.fromkeys(range(len(sheet.columns)), name)
    columns = sheet.numbers(roles, None, "Write it without that mark, or with a fourth decimal.")
    wanted = {j: values for j, values in zip(roles, columns, strict=True) if roles[j] == name}
    for j, values in wanted.items():
        for row, *_ in np.argwhere(np.isnan(values)):
            raise ValueError(f"{sheet.quote(j, row)}, not a number.")
    return np.column_stack(list(wanted.values()))


def _begins_with_numbering(columns: list[np.ndarray]) -> bool:
    """pandas heads unnamed columns 0, 1, …, which would pass for a first row of values."""
    if not all(c.dtype == TEXT and len(c) > 1 and c[0] == str(j) for j, c in enumerate(columns)):
        return False
    return all(re.search("[.,e]", cell) for cells in columns for cell in cells[1:])
