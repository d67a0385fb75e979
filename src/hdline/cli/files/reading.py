"""What reading any data file involves: a limit on its size, one-line errors, and a checksum."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 4 * 2**30
LINES_ABOVE = 200
"""How far down a table's headings are looked for."""


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds {size / 2**30:.1f} GiB, and the limit is {MAX_FILE_BYTES // 2**30} GiB. "
            "For more, pass a memory-mapped array to hdline.DataProblem."
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Gives any reader's error as one line that names the file."""
    try:
        check_size(path.stat().st_size)
        yield
    except UnicodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it so, or give its encoding, such as cp1252."
        ) from None
    except OSError:
        raise
    except Exception as error:  # Each format's reader has error types of its own.
        cause = re.split(r"\s*(Possible|The search space|LINE 1)", str(error))[0]
        raise ValueError(f"{path}: {cause:.400}") from None


def checksum(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
