"""Finished chunks on disk, so that a sweep can be resumed and shared between processes."""

import contextlib
import errno
import hashlib
import io
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from hdline.support.disk import check_writable, write_whole
from hdline.sweeps.cells import Outcome

_LEASE_SECONDS = 20.0


@contextlib.contextmanager
def only_writer(folder: Path, process: int) -> Iterator[None]:
    """The lock is freed when its process ends, however that happens."""
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(folder / f".lock-{process}")
    except filelock.Timeout as error:
        raise ValueError(
            f"Another sweep is writing to {folder}, and holds {error.lock_file}. "
            "Wait for it, or stop it."
        ) from None
    with lock:
        yield


def _acquire(path: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # Some shared file systems have no locks. There the holder keeps renewing a lease, and any
    # host may take over one that has run out.
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)


class Store:
    """Each sweep's chunks lie in a folder named by its fingerprint, so two can never be mixed.

    `digests` tells what some cells are built from, where the fingerprint cannot cover that.
    """

    def __init__(
        self,
        folder: Path,
        fingerprint: bytes,
        digests: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
    ) -> None:
        name = hashlib.sha256(fingerprint).hexdigest()[:16]
        self._folder, self._read, self._digests = folder / f"chunks-{name}", set[Path](), digests

    def refuse_others(self) -> None:
        if self._others():
            raise self._clash()

    def save(self, outcome: Outcome) -> None:
        (cells, values, error), content = outcome, io.BytesIO()
        arrays = {"cells": cells, "error": error, "digests": self._digests(cells), **values}
        np.savez(content, allow_pickle=False, **arrays)
        name = f"{cells[0]}-{len(cells)}.npz"
        write_whole(self._folder, {name: content.getbuffer()})
        self._read.add(self._folder / name)

    def unread(self) -> Iterator[Outcome]:
        """A damaged file is deleted, so that its cells are computed again."""
        # In the order of their cells, so that each problem is built once to check them.
        paths = set(self._folder.glob("*.npz")) - self._read
        for path in sorted(paths, key=lambda path: path.name.partition("-")[0].zfill(9)):
            try:
                with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                    values = dict(arrays)
            except zipfile.BadZipFile, EOFError, FileNotFoundError:
                path.unlink(missing_ok=True)
                continue
            self._read.add(path)
            cells, error = values.pop("cells"), str(values.pop("error"))
            if not np.array_equal(values.pop("digests"), self._digests(cells)):
                raise self._clash()
            yield Outcome(cells, values, error)

    def clear_others(self) -> None:
        for path in self._others():
            shutil.rmtree(path)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _others(self) -> set[Path]:
        return set(self._folder.parent.glob("chunks-" + "[0-9a-f]" * 16)) - {self._folder}

    def _clash(self) -> ValueError:
        return ValueError(
            f"{self._folder.parent} holds chunks of a different sweep: an argument has changed, "
            "or what one of the functions computes. Choose another folder."
        )
