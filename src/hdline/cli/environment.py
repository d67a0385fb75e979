"""The process-wide settings that the command owns. JAX is imported only where it says so."""

import contextlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
lazy import jax

from hdline.support.cores import usable_cores

MAX_CACHE_BYTES = 2**29
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def tolerate_any_encoding() -> None:
    """A symbol that the output's encoding lacks is escaped, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def configure_libraries(command: str) -> None:
    """JAX, Equinox and Matplotlib read these when they are first imported."""
    os.environ["MPLBACKEND"] = "agg"  # Pictures go to files, whatever Jupyter has set.
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(user_cache_path("hdline")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # JAX never caches a program that holds one of Equinox's error callbacks.
        "EQX_ON_ERROR": "nan",
    }
    if command == "sweep" and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        defaults["JAX_NUM_CPU_DEVICES"] = str(usable_cores())
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def choose_precision() -> None:
    """float64, except on a TPU, which lacks it. This imports JAX and opens its devices."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")


@contextlib.contextmanager
def tended_cache() -> Iterator[None]:
    """Keeps the folder of compiled programs small, and free of damaged entries.

    JAX warns of an entry that it cannot read, but would never replace it. The warning names only
    the function, so all of that function's entries go, and JAX then writes this one afresh.
    """
    folder, show = Path(os.environ["JAX_COMPILATION_CACHE_DIR"]), warnings.showwarning

    def heal(message: Warning | str, *details: Any, **options: Any) -> None:
        if not (unreadable := _UNREADABLE.match(str(message))):
            return show(message, *details, **options)
        with contextlib.suppress(OSError):
            for path in folder.glob("*-cache"):
                if path.name.startswith(f"{unreadable[1]}-"):
                    path.unlink(missing_ok=True)

    if folder == user_cache_path("hdline"):  # A folder that the user chose is theirs to limit.
        _prune(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE.pattern)
        warnings.showwarning = heal
        yield


def _prune(folder: Path) -> None:
    """Delete the entries that were used longest ago. JAX's own limit reads all at each write."""
    with contextlib.suppress(OSError):  # Another process may be pruning too.
        entries, size = [(path.stat(), path) for path in folder.glob("*-cache")], 0
        for facts, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            if (size := size + facts.st_size) > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)
