"""What reading any data file involves: a limit on its size, one-line errors, and a checksum."""

import contextlib
import gzip
import hashlib
from collections.abc import Iterator
from pathlib import Path

from hdline.support.failures import is_transient

MAX_FILE_BYTES, MAX_CELLS = 4 * 2**30, 5 * 10**8
FOR_MORE = "For more, pass a memory-mapped array to hdline.DataProblem."


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is too large: the limit is {MAX_FILE_BYTES >> 30} GiB. {FOR_MORE}")


@contextlib.contextmanager
def reading(path: Path, other_encodings: str = "") -> Iterator[None]:
    """Gives any reader's error as one line that names the file."""
    try:
        check_size(path.stat().st_size)
        yield
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8{other_encodings}.") from None
    except Exception as error:  # Each format's reader has error types of its own.
        if is_transient(error) and not isinstance(error, gzip.BadGzipFile):
            raise
        raise ValueError(f"{path}: {str(error).partition('LINE 1')[0].strip()}") from None


def checksum(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
