"""Turn a config's [sweep] table into a plan."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hdline.cli.config import FILE_KEYS, Config, Sgd
from hdline.cli.files.config import KINDS, NESTED, ConfigFile, Section, checked
from hdline.cli.files.names import reject_unknown
from hdline.cli.files.reading import checksum
from hdline.cli.times import shared_times
from hdline.optimisers import AnyRule
from hdline.support.checks import FINITE, POSITIVE, check_count, check_scalar
from hdline.sweeps.grid import MAX_CELLS, Grid
from hdline.sweeps.pictures import PICTURES
from hdline.sweeps.sweep import Sweep
from hdline.sweeps.units import Units

_WHOLE = ("d", "v", "batch_size", "seed", "relu_features")


class SweepConfig:
    def __init__(self, file: ConfigFile) -> None:
        self._config = config = Config(file)
        table = config.tables.get("sweep", {})
        if not any(map(table.get, ("axes", "problems", "rules"))):
            raise ValueError("A sweep needs a [sweep.axes] table, such as d = [100, 1000].")
        self._axes = dict(_axes(table.get("axes", {})))
        mode = str(table.get("mode", "predict")).lower()
        sgd = config.build("sgd", Sgd, config.tables.get("sgd", {}))
        problem, rule = self._each("problem", self._problem), self._each("rule", self._rule)
        times, time_unit = config.build("time", shared_times, config.tables.get("time", {}))
        options: dict[str, Any] = {}
        if mode == "simulate":
            options = {"key": jax.random.key(np.uint32(sgd.seed)), "runs": sgd.runs}
        elif mode == "tune":
            options = {
                name: value for name, value in vars(config.tuning).items() if value is not None
            }
        if mode != "simulate" and "predict" in config.tables:
            predicting = config.predicting
            options |= vars(predicting) if mode == "predict" else {"check": predicting.check}
        units = Units(time_unit, table.get("step_size_unit", "gamma"))
        self.plan = Sweep(
            Grid(problem, rule, self._built_axes(), sgd.batch_size), times, mode, units, options
        )
        usual = (
            ["optimum"] if mode == "tune" else ["curves", "heat_map"][: len(self.plan.grid.axes)]
        )
        self.plots = list(map(str, np.atleast_1d(table.get("plots", usual))))
        reject_unknown(self.plots, PICTURES, "plot", " in [sweep]")

    def record(self) -> dict[str, Section]:
        """The config with absolute paths, and a checksum of every file that any cell reads."""
        files: dict[str, str] = {}

        def located(value: Any, key: str) -> Any:
            if isinstance(value, Mapping):
                return {name: located(inner, name) for name, inner in value.items()}
            if key.removeprefix("problem.") not in FILE_KEYS:
                return value
            if isinstance(value, str):
                path = self._config.path_of(value)
                files[str(path)] = checksum(path)
                return str(path)
            return [located(entry, key) for entry in value] if isinstance(value, list) else value

        tables = {
            name: table for name, table in self._config.tables.items() if name != "provenance"
        }
        # As lists, since TOML writers move tables to the end, and the axes' order matters.
        axes = {
            name: [np.inf if v is None else v for v in values]
            for name, values in self._axes.items()
        }
        tables["sweep"] = tables["sweep"] | {"axes": axes}
        return located(tables, "") | {"provenance": {"files": files}}

    def _built_axes(self) -> dict[str, Any]:
        for family in self._axes.keys() & {"problem", "rule"}:
            raise ValueError(
                f"To sweep kinds of {family}, give each a [sweep.{family}s.NAME] table."
            )
        if not isinstance(kinds := self._axes.get("loss"), list):
            return self._axes
        tables = {str(kind): checked({"loss": {"kind": kind}})["loss"] for kind in kinds}
        losses = {kind: self._config.build_kind("loss", "loss", t) for kind, t in tables.items()}
        return self._axes | {"loss": losses}

    def _each(self, family: str, make: Any) -> Any:
        """What the family's own table gives, or a mapping if the sweep lists several."""
        several = self._config.tables["sweep"].get(f"{family}s")
        if several is None:
            return make(family, self._config.required(family))
        if family in self._config.tables:
            raise ValueError(f"Give either [{family}] or [sweep.{family}s], not both.")
        return {label: make(f"sweep.{family}s.{label}", table) for label, table in several.items()}

    def _problem(self, name: str, table: Section) -> Any:
        def make(**values: Any) -> Any:
            return self._config.build_problem(name, table | values)

        keys = [*KINDS["problem"][table["kind"]][1].split(), "limit"]
        make.__signature__ = inspect.Signature(  # pyright: ignore[reportFunctionMemberAccess]
            [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in keys]
        )
        return make

    def _rule(self, name: str, table: Section) -> AnyRule:
        """A field that an axis sets need not be in the table."""
        swept = {axis.removeprefix("rule.") for axis in self._axes}

        def filled(table: Section, family: str, prefix: str) -> Section:
            keys = KINDS[family][table["kind"]][1].split()
            # Any value in the field's range will do, since the axis replaces it.
            table = {key: 0.5 for key in keys if prefix + key in swept} | table
            inner = {key: value for key, value in table.items() if isinstance(value, dict)}
            return table | {
                key: filled(inner[key], family, f"{prefix}{key}.")
                for key, family in NESTED.items()
                if key in inner
            }

        return self._config.build_kind(name, "rule", filled(table, "rule", ""))


def _axes(table: Any, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """A dotted name, such as schedule.peak, arrives as nested tables."""
    if not isinstance(table, Mapping):
        raise ValueError(f"axes must be a table, written [sweep.axes], but it is {table!r:.60}.")
    for key, values in table.items():
        name = prefix + key.lower()
        if isinstance(values, Mapping) and not values.keys() & {"from", "to", "points"}:
            yield from _axes(values, f"{name}.")
            continue
        if isinstance(values, Mapping):
            values = _spread(name, values)
        if name.removeprefix("problem.") == "d" and isinstance(values, list):
            values = [None if value == np.inf else value for value in values]
        yield name, values


def _spread(name: str, table: Mapping[str, Any]) -> list[Any]:
    reject_unknown(table, ("from", "to", "points", "log"), "key", f" in the axis {name!r}")
    if not table.keys() >= {"from", "to", "points"}:
        raise ValueError(f"The axis {name!r} needs from, to and points, or a list of values.")
    for end in ("from", "to"):
        check_scalar(f"{name}.{end}", table[end], POSITIVE if table.get("log") else FINITE)
    spaced = np.geomspace if table.get("log") else np.linspace
    values = spaced(
        table["from"], table["to"], check_count(f"{name}.points", table["points"], MAX_CELLS)
    )
    if name.removeprefix("problem.") in _WHOLE:
        return list(dict.fromkeys(map(round, values)))
    return [float(f"{value:.14g}") for value in values]  # So that 0.3 is selected as 0.3.
