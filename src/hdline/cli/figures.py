"""`hdline figures`."""

from pathlib import Path

import matplotlib.pyplot as plt

from hdline.cli.output import Output, as_csv, as_image
from hdline.figures import FIGURES, table1

_TABLE = "table1"


def main(names: list[str], out: Path, force: bool) -> None:
    outputs = {}
    for name in map(_full_name, names or [*FIGURES, _TABLE]):
        extensions = ("csv",) if name == _TABLE else ("png", "pdf", "csv")
        files = [f"{name}.{extension}" for extension in extensions]
        outputs[name] = Output(out, files, f"{name}.toml", {"name": name}, force)
    for name, output in outputs.items():
        if name == _TABLE:
            table = table1()
            print(*(f"{heading:>19}" for heading in table))
            for row in zip(*table.values(), strict=True):
                print(*(f"{value:19.4f}" for value in row))
            output.write({f"{name}.csv": as_csv(table)})
        else:
            sheet = FIGURES[name]()
            images = {f"{name}.{kind}": as_image(sheet.figure, kind) for kind in ("png", "pdf")}
            output.write({**images, f"{name}.csv": as_csv(sheet.data)})
            plt.close(sheet.figure)


def _full_name(name: str) -> str:
    """Accepts 1, fig1 and Figure1 alike."""
    for full in FIGURES:
        if name.lower() in (full, full[-1], f"fig{full[-1]}"):
            return full
    if name.lower() == _TABLE:
        return _TABLE
    raise ValueError(f"Unknown figure {name!r}. Choose from {', '.join(FIGURES)}, {_TABLE}.")
