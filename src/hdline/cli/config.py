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
import optax

from hdline.cli.files.arrays import read_array
from hdline.cli.files.config import KINDS, NESTED, ConfigFile, Section
from hdline.cli.files.reading import checksum
from hdline.cli.learning.dataset import Dataset
from hdline.cli.times import save_times
from hdline.optimisers import AnyRule
from hdline.prediction.real_start import BUDGET
from hdline.problems import AnyProblem
from hdline.schedules import FromOptax
from hdline.support.checks import (
    NON_NEGATIVE,
    POSITIVE,
    SEED,
    check_count,
    check_scalar,
    check_type,
)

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
class Predicting:
    """The [predict] table."""

    check: bool = True
    budget: float = BUDGET

    def __post_init__(self) -> None:
        check_type("check", self.check, bool, "false")
        check_scalar("budget", self.budget, POSITIVE)


@dataclass(frozen=True)
class Tuning:
    """The [tune] table."""

    objective: Any = "final_risk"
    target: float | None = None
    frozen: tuple[str, ...] = ()
    bounds: Any = None


def optax_cosine(
    peak: float, decay_steps: int, warmup_steps: int = 0, final: float = 0.0
) -> FromOptax:
    """Optax's warm-up and cosine, in learning rates. `decay_steps` includes the warm-up."""
    check_scalar("peak", peak, POSITIVE)
    check_scalar("final", final, NON_NEGATIVE)
    check_scalar("warmup_steps", warmup_steps, NON_NEGATIVE)
    if check_count("decay_steps", decay_steps) <= warmup_steps:
        raise ValueError("decay_steps includes the warm-up, so it must exceed warmup_steps.")
    return FromOptax(
        optax.warmup_cosine_decay_schedule(0.0, peak, warmup_steps, decay_steps, final)
    )


class Config:
    """Each part is built when it is first read, and enters the `record` then."""

    def __init__(self, file: ConfigFile) -> None:
        self.tables, self._folder = file
        self._resolved: dict[str, Section] = {}
        self._checksums: dict[str, str] = {}
        self.dataset: Dataset | None = None
        """What the last problem of the kind "data" was made from."""

    @functools.cached_property
    def problem(self) -> AnyProblem:
        return self.build_problem("problem", self.required("problem"))

    @functools.cached_property
    def rule(self) -> AnyRule:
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
    def predicting(self) -> Predicting:
        table = self.tables.get("predict")
        return Predicting() if table is None else self.build("predict", Predicting, table)

    @functools.cached_property
    def tuning(self) -> Tuning:
        return self.build("tune", Tuning, self.tables.get("tune", {}))

    def record(self) -> dict[str, Section]:
        """What has been built, with every default filled in, and a checksum of each file read."""
        return copy.deepcopy(self._resolved | {"provenance": self._checksums})

    def build(self, name: str, make: Callable[..., Any], table: Section, **given: Any) -> Any:
        """Call `make` with a table's keys."""
        hidden = {*given, "weights", "infinite", "is_rotated"}
        known = {k: p for k, p in inspect.signature(make).parameters.items() if k not in hidden}
        values = {key: table.get(key, parameter.default) for key, parameter in known.items()}
        if missing := [key for key, value in values.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"[{name}] needs {' and '.join(missing)}.")
        resolved = self._resolved.setdefault(name, {})
        resolved |= {key: value for key, value in values.items() if value is not None}
        for key in FILE_KEYS:
            if isinstance(values.get(key), str):
                resolved[key], values[key] = self._read(values[key], key)
        for key, family in NESTED.items():
            if isinstance(inner := values.get(key), dict):
                values[key] = self.build_kind(f"{name}.{key}", family, inner)
                resolved[key] = self._resolved.pop(f"{name}.{key}")
        try:
            return make(**values, **given)
        except (ValueError, TypeError) as error:
            raise ValueError(f"In [{name}], {error}") from None

    def build_kind(self, name: str, family: str, table: Section, **given: Any) -> Any:
        self._resolved[name] = {"kind": table["kind"]}
        make = pkgutil.resolve_name(f"hdline.{KINDS[family][table['kind']][0]}")
        return self.build(name, make, table, **given)

    def build_problem(self, name: str, table: Section) -> AnyProblem:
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

    def required(self, name: str) -> Section:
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
