"""Write files whole or not at all, whatever stops the process or the machine."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def write_whole(
    folder: Path,
    files: Mapping[str, bytes | memoryview],
    last_check: Callable[[], object] = lambda: None,
) -> None:
    """The files appear, in order, once all are on the disk and `last_check` has not raised."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
        for name, content in files.items():
            try:
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(folder / name)) from None
        last_check()
        for name in files:
            Path(staging, name).replace(folder / name)


def check_writable(folder: Path) -> None:
    """Fail now, and leave nothing behind, if files could not be written to the folder later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".writing-") as trial:
            Path(trial, folder.name).mkdir(exist_ok=True)
    except NotADirectoryError:
        raise ValueError(f"{folder} must be a folder, but {nearest} is a file.") from None
    except OSError as error:
        raise ValueError(f"{folder} cannot be written to: {error.strerror}.") from None
