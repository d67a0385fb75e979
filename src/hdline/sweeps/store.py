"""Finished chunks on disk, so that a sweep can be resumed and shared between processes."""

import contextlib
import hashlib
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from hdline.sweeps.cells import Outcome


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """The file appears complete or not at all, whatever stops the process or the machine."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def only_writer(folder: Path, process: int) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / f".lock-{process}", is_singleton=False).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"Another sweep is writing to {folder}. Wait for it, or stop it."
        ) from None
    with lock:
        yield


class Store:
    """Each sweep's chunks lie in a folder named by its fingerprint, so two can never be mixed."""

    def __init__(self, folder: Path, fingerprint: bytes) -> None:
        name = hashlib.sha256(fingerprint).hexdigest()[:16]
        self._folder, self._read = folder / f"chunks-{name}", set[Path]()

    def others(self) -> list[Path]:
        return [
            path
            for path in self._folder.parent.glob("chunks-" + "[0-9a-f]" * 16)
            if path != self._folder
        ]

    def save(self, outcome: Outcome) -> None:
        content, path = io.BytesIO(), self._folder / f"{outcome.cells[0]}-{len(outcome.cells)}.npz"
        np.savez(
            content, allow_pickle=False, cells=outcome.cells, error=outcome.error, **outcome.values
        )
        self._folder.mkdir(exist_ok=True)
        write_whole(path, content.getbuffer())
        self._read.add(path)

    def unread(self) -> Iterator[Outcome]:
        """A damaged file is deleted, so that its cells are computed again."""
        for path in set(self._folder.glob("*.npz")) - self._read:
            try:
                with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                    values = dict(arrays)
            except (zipfile.BadZipFile, EOFError, FileNotFoundError):
                path.unlink(missing_ok=True)
                continue
            self._read.add(path)
            cells, error = values.pop("cells"), str(values.pop("error"))
            yield Outcome(cells, values, error)

    def clear_others(self) -> None:
        for path in self.others():
            shutil.rmtree(path)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
