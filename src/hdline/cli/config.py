"""Turn a TOML config into problems, rules and times."""

import copy
import difflib
import hashlib
import inspect
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hdline import losses, problems, rules, schedules
from hdline.checks import POSITIVE, SEED, check_count, check_scalar
from hdline.cli.arrays import read_array
from hdline.problems import Problem
from hdline.results import steps_at

Table = dict[str, Any]

LOSSES = {
    "least_squares": losses.LeastSquares,
    "logistic": losses.Logistic,
    "phase_retrieval": losses.PhaseRetrieval,
    "huber": losses.Huber,
}
RULES = {
    "constant": rules.Constant,
    "adagrad_norm": rules.AdaGradNorm,
    "rmsprop_norm": rules.RMSpropNorm,
    "polyak": rules.Polyak,
    "line_search": rules.LineSearch,
    "dog": rules.DoG,
    "d_adaptation": rules.DAdaptation,
    "warmup": schedules.Warmup,
    "cosine": schedules.Cosine,
    "linear": schedules.Linear,
    "power_decay": schedules.PowerDecay,
    "warmup_stable_decay": schedules.WarmupStableDecay,
    "piecewise": schedules.Piecewise,
    "free_form": schedules.FreeForm,
}
PROBLEMS = {
    "isotropic": problems.isotropic,
    "two_level": problems.two_level,
    "pareto": problems.pareto,
    "power_law": problems.power_law,
    "marchenko_pastur": problems.marchenko_pastur,
    "power_law_features": problems.power_law_features,
}

_TABLES = ("problem", "loss", "rule", "time", "sgd", "tune", "provenance")
_ARRAYS = ("eigenvalues", "covariance", "teacher", "start")
_MAX_POINTS = 10**5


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


class Config:
    """A checked config."""

    def __init__(self, path: Path) -> None:
        try:
            self._tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
        _reject_unknown(self._tables, _TABLES, "table", "")
        self._folder = path.parent
        self._resolved: dict[str, Table] = {}
        self._checksums: dict[str, str] = {}
        loss = self._build_kind("loss", {"kind": "least_squares"} | self.table("loss"), LOSSES)
        self.problem = self._problem(loss)
        self.rule: rules.AbstractRule = self._build_kind("rule", self.table("rule"), RULES)
        no_runs = {"runs": 0} if self.problem.d is None else {}
        self.sgd: Sgd = self.build("sgd", Sgd, no_runs | self.table("sgd"))
        self.times: np.ndarray = self.build("time", self._times, self.table("time"))

    def record(self) -> dict[str, Table]:
        """The config with every default filled in, and a checksum of each array read."""
        return copy.deepcopy(self._resolved | {"provenance": self._checksums})

    def table(self, name: str) -> Table:
        table = self._tables.get(name, {})
        if not isinstance(table, dict):
            raise ValueError(f"{name} must be a table, written [{name}], but it is {table!r}.")
        return dict(table)

    def build(self, name: str, make: Callable[..., Any], table: Table, **given: Any) -> Any:
        """Call `make` with a table's keys, which must be among its parameters."""
        hidden = {*given, "weights", "infinite"}
        known = {k: p for k, p in inspect.signature(make).parameters.items() if k not in hidden}
        _reject_unknown(table, known, "key", f" in [{name}]")
        values = {key: table.get(key, parameter.default) for key, parameter in known.items()}
        if missing := [key for key, value in values.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"[{name}] needs {' and '.join(missing)}.")
        resolved = self._resolved.setdefault(name, {})
        resolved |= {key: value for key, value in values.items() if value is not None}
        if name == "problem":
            for key in _ARRAYS:
                if isinstance(values.get(key), str):
                    resolved[key], values[key] = self._read(values[key], key)
        if isinstance(inner := values.get("schedule"), dict):
            values["schedule"] = self._build_kind(f"{name}.schedule", dict(inner), RULES)
            resolved["schedule"] = self._resolved.pop(f"{name}.schedule")
        try:
            return make(**values, **given)
        except (ValueError, TypeError) as error:
            raise ValueError(f"In [{name}], {error}") from None

    def _build_kind(self, name: str, table: Table, kinds: Mapping[str, Any], **given: Any) -> Any:
        if "kind" not in table:
            raise ValueError(f"[{name}] needs a kind, one of {', '.join(kinds)}.")
        spelling = {kind.replace("_", ""): kind for kind in kinds}
        written = str(table.pop("kind"))
        kind = spelling.get("".join(filter(str.isalnum, written.lower())), written)
        _reject_unknown([kind], kinds, "kind", f" in [{name}]")
        self._resolved[name] = {"kind": kind}
        return self.build(name, kinds[kind], table, **given)

    def _problem(self, loss: losses.AbstractLoss) -> Problem:
        table = self.table("problem")
        limit = table.pop("limit", False)
        if not isinstance(limit, bool):
            raise ValueError(f"In [problem], limit must be true or false, but it is {limit!r}.")
        if "kind" in table or not table:
            problem = self._build_kind("problem", table, PROBLEMS, loss=loss)
        else:
            make = Problem.from_covariance if "covariance" in table else Problem
            problem = self.build("problem", make, table, loss=loss)
        self._resolved["problem"]["limit"] = limit
        return problem.limit() if limit else problem

    def _read(self, file: str, name: str) -> tuple[str, np.ndarray]:
        path = (self._folder / Path(file).expanduser()).resolve()
        array = read_array(path, name)
        self._checksums[f"{name}_sha256"] = hashlib.sha256(array.tobytes()).hexdigest()
        return str(path), array

    def _times(
        self, horizon: float | None = None, steps: int | None = None, points: int = 100
    ) -> np.ndarray:
        """Zero, then times spaced evenly in log t. At finite d they are whole steps."""
        d, batch_size = self.problem.d, self.sgd.batch_size
        points = check_count("points", points, _MAX_POINTS)
        if (horizon is None) == (steps is None):
            raise ValueError("give either horizon (as t, in samples per dimension) or steps.")
        if horizon is not None:
            check_scalar("horizon", horizon, POSITIVE)
            if d is None:
                return np.append(0, np.geomspace(horizon, min(1e-2, 1e-3 * horizon), points)[::-1])
            if (steps := int(steps_at(horizon, d, batch_size))) == 0:
                raise ValueError(f"horizon must last at least one step, t = {batch_size / d:g}.")
        if d is None:
            raise ValueError("steps needs a problem with a dimension d.")
        last = float(check_count("steps", steps))
        first = max(1.0, min(1e-2 * d / batch_size, 1e-3 * last))
        return np.union1d(0, np.geomspace(last, first, points).round()) * batch_size / d


def _reject_unknown(given: Iterable[str], known: Iterable[str], what: str, where: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            choices = f"Choose from {', '.join(known)}." if known else "It takes no others."
            hint = f"Did you mean {close[0]!r}?" if close else choices
            raise ValueError(f"Unknown {what} {name!r}{where}. {hint}")
