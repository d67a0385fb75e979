"""`hdline figures`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
lazy from sklearn.datasets import load_digits

from hdline.cli.files.output import Output, as_csv, as_image
from hdline.cli.files.reading import checksum, reading
from hdline.cli.files.sheets import read_sheet
from hdline.cli.files.text import Dialect
from hdline.figures import FIGURES, table1

_TABLE, _ON_DATA = "table1", "figure6"
_NO_DIGITS = "Figure 6 needs --data, or scikit-learn's digits: pip install scikit-learn."


def main(names: list[str], out: Path, force: bool, data: Path | None) -> None:
    outputs, chosen = {}, list(map(_full_name, names or [*FIGURES, _TABLE]))
    if _ON_DATA in chosen and data is None and not find_spec("sklearn"):
        if names:
            raise ValueError(_NO_DIGITS)
        print("Left out:", _NO_DIGITS)
        chosen.remove(_ON_DATA)
    for name in chosen:
        extensions = ("csv",) if name == _TABLE else ("png", "pdf", "csv")
        files = [f"{name}.{extension}" for extension in extensions]
        record: dict[str, Any] = {"name": name}
        if data and name == _ON_DATA:
            record["provenance"] = {"data_sha256": checksum(data)}
        outputs[name] = Output(out, files, f"{name}.toml", record, force)
    if data and _ON_DATA not in outputs:
        raise ValueError("--data is for Figure 6 alone.")
    inputs = {_ON_DATA: _images(data)} if _ON_DATA in outputs else {}
    for name, output in outputs.items():
        if name == _TABLE:
            table = table1()
            print(*(f"{heading:>19}" for heading in table))
            for row in zip(*table.values(), strict=True):
                print(*(f"{value:19.4f}" for value in row))
            output.write({f"{name}.csv": as_csv(table)})
        else:
            page = FIGURES[name](*inputs.get(name, ()))
            images = {f"{name}.{kind}": as_image(page.figure, kind) for kind in ("png", "pdf")}
            output.write({**images, f"{name}.csv": as_csv(page.data)})
            plt.close(page.figure)


def _images(data: Path | None) -> tuple[Any, Any, str]:
    if data is not None:
        return *_read_images(data), data.name
    images, labels = load_digits(return_X_y=True)
    return images, labels, "scikit-learn's digits, in place of CIFAR-5m"


def _read_images(path: Path) -> tuple[Any, Any]:
    with reading(path):
        sheet = read_sheet(path, lambda _: False, Dialect())
        images, labels = (sheet.columns[sheet.position(name)] for name in "XY")
        if images.ndim not in (2, 3, 4) or labels.size != len(images):
            raise ValueError(
                "X must hold images, such as n×32×32×3, and Y their n labels, "
                f"but they have shapes {images.shape} and {labels.shape}."
            )
        return images, labels.ravel()


def _full_name(name: str) -> str:
    """Accepts 1, fig1 and Figure1 alike."""
    for full in FIGURES:
        if name.lower() in (full, full[-1], f"fig{full[-1]}"):
            return full
    if name.lower() == _TABLE:
        return _TABLE
    raise ValueError(f"Unknown figure {name!r}. Choose from {', '.join(FIGURES)}, {_TABLE}.")
