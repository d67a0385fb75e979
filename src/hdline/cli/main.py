"""The `hdline` command. It owns JAX's global set-up, so nothing here imports JAX."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from platformdirs import user_cache_dir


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

    for command in (
        add("run", "predict a training curve, simulate SGD, and draw both"),
        add("tune", "find the rule's best settings, and confirm them with real SGD"),
    ):
        command.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    figures = add("figures", "reproduce the paper's Figures 1 to 5 and Table 1")
    figures.add_argument("names", nargs="*", metavar="NAMES", help="1 to 5 or table1; all if none")
    return parser


def _configure_jax() -> None:
    defaults = {
        "JAX_ENABLE_X64": "1",
        "JAX_COMPILATION_CACHE_DIR": user_cache_dir("hdline"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # JAX never caches a program that holds one of Equinox's error callbacks.
        "EQX_ON_ERROR": "nan",
        "MPLBACKEND": "agg",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    _configure_jax()
    try:
        importlib.import_module(f"hdline.cli.{options.pop('command')}").main(**options)
    except (ValueError, OSError) as error:
        has_path = isinstance(error, OSError) and error.filename is not None
        message = f"{error.filename}: {error.strerror}." if has_path else str(error)  # pyright: ignore
        print("hdline: error:", " ".join(message.split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hdline: interrupted", file=sys.stderr)
        return 130
    return 0
