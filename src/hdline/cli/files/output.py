"""Write a command's results, all or nothing, and never over another run's."""

import csv
import io
import platform
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tomli_w

from hdline.support.disk import write_whole

_PACKAGES = ("hdline", "jax", "diffrax", "equinox", "numpy")


class Output:
    """A folder for the named files, beside a record of the run that made them.

    Only the run with that same record may replace them, unless it is forced.
    """

    def __init__(
        self,
        folder: Path,
        names: Iterable[str],
        record_name: str,
        record: Mapping[str, Any],
        force: bool,
    ) -> None:
        self.folder, self._force, self._record_name = folder, force, record_name
        self.record = _as_record(record)
        self._names = [*names, record_name]
        for path in filter(Path.is_dir, map(folder.joinpath, self._names)):
            raise ValueError(f"{path} is a folder, where a result must go. Choose another --out.")
        self.refuse_to_overwrite()

    @property
    def is_repeat(self) -> bool:
        """Whether the folder holds this same run, and is to be built upon."""
        return not self._force and self._earlier_record() == self.record

    def write(self, files: Mapping[str, bytes]) -> None:
        # Another run may have finished in the meantime.
        files = {**files, self._record_name: self.record}
        write_whole(self.folder, files, self.refuse_to_overwrite)
        for name in set(self._names) - set(files):  # These would be a replaced run's.
            (self.folder / name).unlink(missing_ok=True)
        print(f"wrote {', '.join(name for name in self._names if name in files)} in {self.folder}")

    def refuse_to_overwrite(self) -> None:
        taken = [name for name in self._names if (self.folder / name).exists()]
        if taken and not (self._force or self.is_repeat):
            changes = _changes(self._earlier_record(), self.record)
            cause = f": {changes} changed" if changes else ""
            raise ValueError(
                f"{self.folder} holds {taken[0]} from another run{cause}. "
                "Choose another --out, or pass --force to replace it."
            )

    def _earlier_record(self) -> bytes:
        path = self.folder / self._record_name
        return path.read_bytes() if path.is_file() else b""


def _changes(earlier: bytes, record: bytes) -> str:
    """What differs between two records, in words."""
    try:
        old, new = (dict(_entries(tomllib.loads(text.decode()))) for text in (earlier, record))
    except ValueError:
        return ""
    keys = [key for key in old | new if old and old.get(key) != new.get(key)]
    named = " and ".join(map(_plainly, keys[:2]))
    return f"{named}, and {len(keys) - 2} more," if keys[2:] else named


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, repr(value)


def _plainly(key: str) -> str:
    table, _, name = key.partition(".")
    if table != "provenance":
        return f"the config's {key}"
    if name.startswith("files."):
        return f"the data file {name.removeprefix('files.')}"
    if name.endswith("_sha256"):
        return f"what was read for {name.removesuffix('_sha256')!r}"
    return "the precision" if name == "precision" else f"the version of {name}"


def _as_record(tables: Mapping[str, Any]) -> bytes:
    """The tables as TOML, with the versions and precision that the results depend on."""
    provenance = {package: version(package) for package in _PACKAGES} | {
        "python": platform.python_version(),
        "precision": str(jax.numpy.result_type(float)),
        **tables.get("provenance", {}),
    }
    return tomli_w.dumps({**tables, "provenance": provenance}).encode()


def as_csv(columns: Mapping[str, Any]) -> bytes:
    text = io.StringIO()
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    csv.writer(text, lineterminator="\n").writerows([list(columns), *rows])
    return text.getvalue().encode()


def as_image(figure: Any, extension: str = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=extension, dpi=200)
    return image.getvalue()
