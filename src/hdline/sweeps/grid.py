"""Named axes, and the problem and rule that each cell stands for.

Cells that differ only in numeric fields of their rule form a group, which is built once.
"""

import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from hdline.dynamics.inputs import check_problem, check_rule
from hdline.losses import AbstractLoss, LeastSquares
from hdline.optimisers import AnyRule
from hdline.problems import AnyProblem, Problem
from hdline.support.checks import (
    NON_NEGATIVE,
    as_floats,
    as_real,
    check_count,
    check_scalar,
    check_type,
    parameters,
)

MAX_CELLS = 10**7
_OWN_AXES = ("problem", "rule", "batch_size", "seed")


class Axis(NamedTuple):
    name: str
    labels: np.ndarray
    values: Sequence[Any]


class Group(NamedTuple):
    problem: AnyProblem
    rule: AnyRule
    batch_size: int
    seed: int | None


class Grid:
    """Cells are numbered group by group, with the rule's fields changing fastest."""

    def __init__(self, problem: Any, rule: Any, axes: Mapping[str, Any], batch_size: int) -> None:
        check_type("axes", axes, Mapping, '{"eta": [0.1, 1.0]}')
        given = {"problem": problem, "rule": rule}
        several = {
            name: value for name, value in given.items() if isinstance(value, Mapping | Sequence)
        }
        self.axes = [_axis(name, values) for name, values in (several | dict(axes)).items()]
        self.size = check_count(
            "the number of cells", math.prod(len(a.values) for a in self.axes), MAX_CELLS
        )
        named = {axis.name: axis.values for axis in self.axes}
        self._problems, self._rules = (named.get(name, [value]) for name, value in given.items())
        for each in self._problems:
            if not callable(each):
                check_problem(each)
        for each in self._rules:
            if not _is_recipe(each):
                check_rule(each)
        self._batch_size, self.inputs = batch_size, (problem, rule, batch_size)
        self.rule_fields = {name for each in self._rules for name in _fields(each)}
        self._owners = {axis.name: self._owner(axis) for axis in self.axes}

        swept = [(owner.replace("setting", "rule"), _field(n)) for n, owner in self._owners.items()]
        for owner, field in {pair for pair in swept if swept.count(pair) > 1}:
            raise ValueError(f"Two axes set the {owner}'s {field}.")
        self.swept_fields = [
            _field(name) for name, o in self._owners.items() if o in ("rule", "setting")
        ]

        def rank(axis: Axis) -> int:
            """What is dear to rebuild changes slowest."""
            return int(self._owners[axis.name] != "problem")

        self.settings = [axis for axis in self.axes if self._owners[axis.name] == "setting"]
        self.outer = sorted(
            (axis for axis in self.axes if self._owners[axis.name] != "setting"), key=rank
        )
        self._numbers = [np.array(axis.values, float) for axis in self.settings]
        self.group_size = math.prod(len(axis.values) for axis in self.settings)
        self.groups = self.size // self.group_size
        self.groups_per_problem = math.prod(len(axis.values) for axis in self.outer if rank(axis))
        self._made = functools.lru_cache(1)(self._make)

    def choices(self, group: int) -> dict[str, Any]:
        """A group's value on each of the outer axes."""
        return {
            axis.name: axis.values[i]
            for axis, i in zip(self.outer, self._indices(group), strict=True)
        }

    def build(self, group: int) -> Group:
        choices = self.choices(group)
        pairs = zip(self.outer, self._indices(group), strict=True)
        problem = self._made(
            tuple((a.name, i) for a, i in pairs if self._owners[a.name] == "problem")
        )
        batch_size = check_count("batch_size", choices.get("batch_size", self._batch_size))
        rule = choices.get("rule", self._rules[0])
        context = {"problem": problem, "batch_size": batch_size, "d": problem.d}
        rule = _apply(rule, self._owned_by("rule", choices), context)
        check_rule(rule)
        seed = choices["seed"] if self._owners.get("seed") == "seed" else None
        return Group(problem, rule, batch_size, seed)

    def setting_values(self, rule: AnyRule, cells: np.ndarray) -> dict[str, np.ndarray]:
        """For these cells of one group, the value of each swept field that the rule has."""
        shape = [1, *(len(axis.values) for axis in self.settings)]
        indices = np.unravel_index(cells % self.group_size, shape)[1:]
        names = (_field(axis.name) for axis in self.settings)
        swept = zip(names, self._numbers, indices, strict=True)
        return {name: numbers[i] for name, numbers, i in swept if name in _fields(rule)}

    def _indices(self, group: int) -> list[int]:
        shape = [1, *(len(axis.values) for axis in self.outer)]
        return list(map(int, np.unravel_index(group, shape)[1:]))

    def _make(self, indices: tuple[tuple[str, int], ...]) -> AnyProblem:
        axes = {axis.name: axis.values for axis in self.outer}
        choices = {name: axes[name][i] for name, i in indices}
        given = choices.get("problem", self._problems[0])
        values = self._owned_by("problem", choices)
        problem = _apply(given, values, {})
        check_problem(problem)
        # What a function does not take is set on the problem that it gives.
        rest = {n: v for n, v in values.items() if _is_of_any_problem(n) and n not in _names(given)}
        for name in rest.keys() - _fields(problem):
            raise ValueError(f"This problem has no field {name!r} to sweep.")
        if "d" not in _names(given) and values.get("d", problem.d) != problem.d:
            raise ValueError(f"This problem's d is {problem.d}, and cannot be swept.")
        problem = _apply(problem, rest, {})
        check_scalar("noise_std", problem.noise_std, NON_NEGATIVE)
        return problem

    def _owned_by(self, owner: str, choices: Mapping[str, Any]) -> dict[str, Any]:
        return {
            _field(name): v for name, v in choices.items() if self._owners[name] == owner != name
        }

    def _owner(self, axis: Axis) -> str:
        """What an axis changes: "problem", "rule", a rule's numeric "setting", or itself."""
        name, field = axis.name, _field(axis.name)
        if name in _OWN_AXES:
            return name
        families = {"problem": self._problems, "rule": self._rules}
        known = {
            owner: {n for each in family for n in _names(each)}
            for owner, family in families.items()
        }
        if _is_of_any_problem(field) and any(map(_is_recipe, self._problems)):
            known["problem"].add(field)
        owners = [o for o in families if field in known[o] and name in (field, f"{o}.{field}")]
        if field == "d":
            owners = owners[:1] if "d" in known["problem"] else []
        if len(owners) == 2:
            raise ValueError(
                f"The axis {name!r} is ambiguous: name it 'problem.{name}' or 'rule.{name}'."
            )
        if not owners:
            names = sorted({*_OWN_AXES, *known["problem"], *known["rule"] - {"d"}})
            hint = " To sweep d, give a function of d in place of the problem." * (field == "d")
            raise ValueError(
                f"Nothing has a field {name!r} to sweep. Choose from {', '.join(names)}.{hint}"
            )
        is_plain = not any(_is_recipe(rule) and field in _names(rule) for rule in self._rules)
        if owners == ["rule"] and is_plain and np.ndim(axis.values[0]) == 0:
            as_real(f"The axis {name!r}", axis.values)
            return "setting"
        return owners[0]


def with_fields(module: Any, values: Mapping[str, Any]) -> Any:
    getters = list(map(operator.attrgetter, values))
    if not getters:
        return module
    return eqx.tree_at(lambda m: [get(m) for get in getters], module, list(values.values()))


def rows_at(rules: AnyRule, index: Any) -> AnyRule:
    """Some of a stack of rules, whose arrays each have a row for every cell."""
    return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, rules)


def _axis(name: str, values: Any) -> Axis:
    """A mapping gives its keys as labels, and anything but plain values is labelled by its kind."""
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise ValueError(f"The axis {name!r} must list its values, but it is {values!r:.60}.")
    check_count(f"the length of the axis {name!r}", len(values), MAX_CELLS)
    if isinstance(values, Mapping):
        labels, values = list(map(str, values)), list(values.values())
    else:
        values = list(np.asarray(values) if hasattr(values, "dtype") else values)
        values = [v.item() if isinstance(v, np.generic) else v for v in values]
        if all(isinstance(value, int | float | str) for value in values):
            labels = values
        elif all(value is None or isinstance(value, int | float) for value in values):
            labels = [np.inf if value is None else value for value in values]  # As for d.
        else:
            labels = [getattr(value, "__name__", type(value).__name__) for value in values]
            labels = labels if len(set(labels)) == len(labels) else list(range(len(labels)))
    if len(set(labels)) < len(labels):
        raise ValueError(f"The axis {name!r} has a value twice.")
    # NumPy would round a mix of small and very large whole numbers to floats.
    is_huge = all(type(label) is int for label in labels) and max(map(abs, labels)) >= 2**63
    return Axis(name, np.array(labels, object if is_huge else None), values)


def _field(name: str) -> str:
    return name.removeprefix("problem.").removeprefix("rule.")


def _is_of_any_problem(field: str) -> bool:
    return field == "noise_std" or field.partition(".")[0] == "loss"


def _is_recipe(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, AnyRule)


def _fields(thing: Any) -> list[str]:
    """The dotted names that can be replaced in a built problem or rule."""
    if isinstance(thing, Problem):
        arrays = ["eigenvalues", "teacher", "start", "noise_std", "loss"]
        return arrays + [name for name, _, _ in parameters(thing)]
    return [name for name, _, _ in parameters(thing)] if isinstance(thing, AnyRule) else []


def _names(thing: Any) -> list[str]:
    return list(inspect.signature(thing).parameters) if _is_recipe(thing) else _fields(thing)


def _apply(thing: Any, values: Mapping[str, Any], context: Mapping[str, Any]) -> Any:
    """Call a function with the values that it takes, or put them in a module's fields."""
    names = _names(thing)
    if _is_recipe(thing):
        offered = {**context, **values}
        return thing(**{name: value for name, value in offered.items() if name in names})
    check_type("loss", values.get("loss", LeastSquares()), AbstractLoss, "hd.LeastSquares()")
    chosen = {n: v if n == "loss" else as_floats(v, n) for n, v in values.items() if n in names}
    return with_fields(thing, chosen)
