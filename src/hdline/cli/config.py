"""Turn a config's tables into problems, rules and times."""

import copy
import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hdline.checks import SEED, check_count, check_scalar
from hdline.cli.files.arrays import read_array
from hdline.cli.files.config import KINDS, ConfigFile, Table
from hdline.cli.files.reading import checksum
from hdline.cli.learning.dataset import Dataset
from hdline.cli.times import save_times
from hdline.problems.source import AnyProblem
from hdline.rules import AbstractRule

_ARRAYS = ("eigenvalues", "covariance", "teacher", "start")
_DATA_FILES = ("file", "test")
FILE_KEYS = (*_ARRAYS, *_DATA_FILES)


@dataclass(frozen=True)
class Sgd:
    """The [sgd] table. With `runs = 0`, nothing is simulated."""

    batch_size: int = 1
    runs: int = 30
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_scalar("seed", self.seed, SEED)
        if self.runs != 0:
            check_count("runs", self.runs)


@dataclass(frozen=True)
class Tuning:
    """The [tune] table."""

    objective: Any = "final_risk"
    target: float | None = None
    frozen: tuple[str, ...] = ()
    bounds: Any = None


class Config:
    """Each part is built when it is first read, and enters the `record` then."""

    def __init__(self, file: ConfigFile) -> None:
        self.tables, self._folder = file
        self._resolved: dict[str, Table] = {}
        self._checksums: dict[str, str] = {}
        self.dataset: Dataset | None = None
        """What the last problem of the kind "data" was made from."""

    @functools.cached_property
    def problem(self) -> AnyProblem:
        return self.build_problem("problem", self.required("problem"))

    @functools.cached_property
    def rule(self) -> AbstractRule:
        return self.build_kind("rule", "rule", self.required("rule"))

    @functools.cached_property
    def sgd(self) -> Sgd:
        no_runs = {"runs": 0} if self.problem.d is None else {}
        return self.build("sgd", Sgd, no_runs | self.tables.get("sgd", {}))

    @functools.cached_property
    def times(self) -> np.ndarray:
        make = functools.partial(save_times, self.problem, self.sgd.batch_size)
        return self.build("time", make, self.tables.get("time", {}))

    @functools.cached_property
    def tuning(self) -> Tuning:
        return self.build("tune", Tuning, self.tables.get("tune", {}))

    def record(self) -> dict[str, Table]:
        """What has been built, with every default filled in, and a checksum of each file read."""
        return copy.deepcopy(self._resolved | {"provenance": self._checksums})

    def build(self, name: str, make: Callable[..., Any], table: Table, **given: Any) -> Any:
        """Call `make` with a table's keys."""
        hidden = {*given, "weights", "infinite"}
        known = {k: p for k, p in inspect.signature(make).parameters.items() if k not in hidden}
        values = {key: table.get(key, parameter.default) for key, parameter in known.items()}
        if missing := [key for key, value in values.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"[{name}] needs {' and '.join(missing)}.")
        resolved = self._resolved.setdefault(name, {})
        resolved |= {key: value for key, value in values.items() if value is not None}
        for key in FILE_KEYS:
            if isinstance(values.get(key), str):
                resolved[key], values[key] = self._read(values[key], key)
        if isinstance(inner := values.get("schedule"), dict):
            values["schedule"] = self.build_kind(f"{name}.schedule", "rule", inner)
            resolved["schedule"] = self._resolved.pop(f"{name}.schedule")
        try:
            return make(**values, **given)
        except (ValueError, TypeError) as error:
            raise ValueError(f"In [{name}], {error}") from None

    def build_kind(self, name: str, family: str, table: Table, **given: Any) -> Any:
        self._resolved[name] = {"kind": table["kind"]}
        make = pkgutil.resolve_name(f"hdline.{KINDS[family][table['kind']][0]}")
        return self.build(name, make, table, **given)

    def build_problem(self, name: str, table: Table) -> AnyProblem:
        if not isinstance(limit := table.get("limit", False), bool):
            raise ValueError(f"In [{name}], limit must be true or false, but it is {limit!r}.")
        loss = self.tables.get("loss", {"kind": "least_squares"})
        problem = self.build_kind(
            name, "problem", table, loss=self.build_kind("loss", "loss", loss)
        )
        if isinstance(problem, Dataset):
            self.dataset, problem = problem, problem.problem
        self._resolved[name]["limit"] = limit
        return problem.limit() if limit else problem

    def path_of(self, file: str) -> Path:
        return (self._folder / Path(file).expanduser()).resolve()

    def required(self, name: str) -> Table:
        if name not in self.tables:
            raise ValueError(f"[{name}] needs a kind, one of {', '.join(KINDS[name])}.")
        return self.tables[name]

    def _read(self, file: str, name: str) -> tuple[str, Any]:
        path = self.path_of(file)
        if name in _DATA_FILES:
            self._checksums[f"{name}_sha256"] = checksum(path)
            return str(path), path
        array = read_array(path, name)
        self._checksums[f"{name}_sha256"] = hashlib.sha256(array.tobytes()).hexdigest()
        return str(path), array
