"""The `hdline` command. It sets JAX up before importing it, so nothing here imports JAX."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from hdline.cli import environment
from hdline.cli.files.config import read_config
from hdline.support.disk import check_writable
from hdline.support.failures import is_interrupt, is_out_of_memory

_CLUSTER_OPTIONS = ("distributed", "coordinator", "processes", "process_id")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hdline", description="Predict how SGD will train, without running it.")
    parser.add_argument("--version", action="version", version=f"hdline {version('hdline')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument(
            "--out", type=Path, required=True, metavar="DIR", help="the folder for the results"
        )
        command.add_argument("--force", action="store_true", help="replace another run's results")
        return command

    sweep = add("sweep", "run a grid of settings; the same command resumes it")
    for command in (
        sweep,
        add("run", "predict a training curve, simulate SGD, and draw both"),
        add("tune", "find the rule's best settings, and confirm them with real SGD"),
    ):
        command.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    sweep.add_argument("--dry-run", action="store_true", help="only estimate the memory and time")
    machines = sweep.add_argument_group("several machines, which all see DIR")
    machines.add_argument(
        "--distributed", action="store_true", help="let JAX find the others, as under Slurm"
    )
    machines.add_argument("--coordinator", metavar="HOST:PORT", help="or give process 0's address,")
    machines.add_argument("--processes", type=int, metavar="N", help="the number of processes,")
    machines.add_argument("--process-id", type=int, metavar="K", help="and this one's, from 0")
    _add_data_options(add("data", "find safe and good learning rates for a table of your own"))
    figures = add("figures", "reproduce the paper's Figures 1 to 6 and Table 1")
    figures.add_argument("names", nargs="*", metavar="NAMES", help="1 to 6 or table1; all if none")
    figures.add_argument(
        "--data", type=Path, metavar="FILE", help="for Figure 6: a .npz of images X and labels Y"
    )
    init = commands.add_parser("init", help="write a commented starter config")
    init.add_argument(
        "file", type=Path, nargs="?", default=Path("hdline.toml"), help="(default hdline.toml)"
    )
    return parser


def _add_data_options(command: argparse.ArgumentParser) -> None:
    names = {"action": "append", "metavar": "COLUMN"}
    flag = {"action": "store_true"}
    groups: dict[str, list[tuple[str, dict[str, Any], str]]] = {
        "what to learn": [
            ("file", {"metavar": "FILE"}, "a text table, which may be .gz; .npz; or .parquet"),
            ("--target", {**names, "required": True}, "the column to predict; may be repeated"),
            ("--one-hot", flag, "the target holds classes"),
            ("--drop", names, "a column that is no feature; may be repeated"),
            ("--keep", names, "a feature that would be left out; may be repeated"),
            ("--test", {"metavar": "FILE"}, "held-out rows, with the same columns"),
            ("--holdout", {"type": float, "metavar": "SHARE"}, "or hold out this share, at random"),
        ],
        "features, prepared in this order": [
            ("--centre --center", flag, "subtract means; the targets' too, without --intercept"),
            ("--standardise --standardize", flag, "centre, and give each feature unit variance"),
            ("--normalise-rows --normalize-rows", flag, "give each row unit norm"),
            ("--relu-features", {"type": int, "metavar": "D"}, "use D random ReLU features"),
            ("--intercept", flag, "add a constant feature"),
        ],
        "training": [
            ("--batch-size", {"type": int, "metavar": "B"}, "rows per step (default 1)"),
            ("--momentum", {"type": float, "metavar": "M"}, "heavy-ball momentum, such as 0.9"),
            ("--nesterov", flag, "make it Nesterov's momentum"),
            ("--weight-decay", {"type": float, "metavar": "W"}, "add W·weights to each gradient"),
            ("--runs", {"type": int, "default": 8}, "real runs to check against (default 8)"),
            ("--seed", {"type": int, "default": 0}, "for the split, the features and the runs"),
        ],
        "text files, if they are misread": [
            ("--delimiter", {"metavar": "MARK"}, "what separates cells"),
            ("--decimal", {"choices": ".,", "metavar": "MARK"}, "the decimal mark: . or ,"),
            ("--encoding", {"metavar": "NAME"}, "such as cp1252 or utf-16 (default utf-8)"),
            (
                "--headings",
                {"action": argparse.BooleanOptionalAction},
                "a row of numbers names the columns; or none does, and they are 1, 2, …",
            ),
        ],
    }
    length = command.add_mutually_exclusive_group(required=True)
    length.add_argument("--steps", type=float, metavar="N", help="how long to train")
    length.add_argument("--epochs", type=float, metavar="N", help="or in passes over the rows")
    for title, options in groups.items():
        group = command.add_argument_group(title)
        for flags, settings, purpose in options:
            group.add_argument(*flags.split(), help=purpose, **settings)


def main(arguments: Sequence[str] | None = None) -> int:
    environment.tolerate_any_encoding()
    options = vars(_parser().parse_args(arguments))
    try:
        _run(options.pop("command"), options)
    except (Exception, KeyboardInterrupt) as error:
        if is_interrupt(error):
            print("hdline: interrupted", file=sys.stderr)
            return 130
        if is_out_of_memory(error):
            message = f"out of memory. {error}"
        elif isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}."
        elif isinstance(error, ValueError | OSError):
            message = str(error)
        else:
            raise
        print("hdline: error:", " ".join(message.split()), file=sys.stderr)
        return 1
    return 0


def _run(command: str, options: dict[str, Any]) -> None:
    """What can be refused quickly is refused before JAX is imported."""
    environment.configure_libraries(command)
    if "config" in options:
        options["file"] = read_config(options.pop("config"))
    if "out" in options and not options.get("dry_run"):
        check_writable(options["out"])
    if command == "sweep":
        importlib.import_module("hdline.cli.cluster").join(*map(options.pop, _CLUSTER_OPTIONS))
    if command != "init":
        environment.choose_precision()
    with environment.tended_cache():
        importlib.import_module(f"hdline.cli.{command}").main(**options)
