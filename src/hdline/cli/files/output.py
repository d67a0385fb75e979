"""Write a command's results, all or nothing, and never over another run's."""

import csv
import io
import platform
import tempfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tomli_w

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
        self._folder, self._force, self._record_name = folder, force, record_name
        self._record = as_record(record)
        self.names = [*names, record_name]
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"--out must be a folder, but {folder} is a file.")
        self._refuse_to_overwrite()

    def write(self, files: Mapping[str, bytes]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".writing-") as staging:
            for name, content in {**files, self._record_name: self._record}.items():
                Path(staging, name).write_bytes(content)
            self._refuse_to_overwrite()  # Another run may have finished in the meantime.
            for name in self.names:
                Path(staging, name).replace(self._folder / name)
        print(f"wrote {', '.join(self.names)} in {self._folder}")

    def _refuse_to_overwrite(self) -> None:
        record = self._folder / self._record_name
        if self._force or (record.is_file() and record.read_bytes() == self._record):
            return
        if taken := [name for name in self.names if (self._folder / name).exists()]:
            raise ValueError(
                f"{self._folder} holds {taken[0]} from another run. "
                "Choose another --out, or pass --force to replace it."
            )


def as_record(tables: Mapping[str, Any]) -> bytes:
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
