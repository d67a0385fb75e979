"""`hdline init`."""

from importlib import resources
from pathlib import Path


def main(file: Path) -> None:
    starter = resources.files("hdline.cli").joinpath("starter.toml").read_text(encoding="utf-8")
    with file.open("x", encoding="utf-8") as config:
        config.write(starter.replace("hdline.toml", file.name))
    print(f"wrote {file}. Next: hdline run {file} --out out")
