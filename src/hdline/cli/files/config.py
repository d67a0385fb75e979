"""Read a TOML config, and refuse any name that is not known. This needs no JAX, so it is quick."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hdline.cli.files.names import reject_unknown

Section = dict[str, Any]

MAX_CONFIG_BYTES = 2**26
_SPREAD = "d noise_std teacher_norm start_norm overlap"
_FEATURES = "centre standardise normalise_rows relu_features intercept"

KINDS = {
    "loss": {
        "least_squares": ("losses.LeastSquares", ""),
        "logistic": ("losses.Logistic", "labels"),
        "phase_retrieval": ("losses.PhaseRetrieval", ""),
        "huber": ("losses.Huber", "threshold"),
    },
    "rule": {
        "sgd": ("optimisers.SGD", "learning_rate momentum nesterov weight_decay clip average"),
        "dana": ("optimisers.Dana", "learning_rate momentum_rate delta exponent"),
        "schedule_free": ("optimisers.ScheduleFree", "learning_rate momentum"),
        "optax_cosine": ("cli.config.optax_cosine", "peak decay_steps warmup_steps final"),
        "constant": ("rules.Constant", "step_size"),
        "adagrad_norm": ("rules.AdaGradNorm", "b eta"),
        "rmsprop_norm": ("rules.RMSpropNorm", "b eta decay"),
        "polyak": ("rules.Polyak", ""),
        "line_search": ("rules.LineSearch", ""),
        "dog": ("rules.DoG", "r0 b"),
        "d_adaptation": ("rules.DAdaptation", "d0 b"),
        "warmup": ("schedules.Warmup", "schedule duration"),
        "cosine": ("schedules.Cosine", "peak duration final"),
        "linear": ("schedules.Linear", "peak duration final"),
        "power_decay": ("schedules.PowerDecay", "peak timescale exponent"),
        "warmup_stable_decay": ("schedules.WarmupStableDecay", "peak warmup stable decay final"),
        "piecewise": ("schedules.Piecewise", "values switch_times"),
        "free_form": ("schedules.FreeForm", "values horizon"),
    },
    "average": {
        "ema": ("optimisers.Ema", "decay"),
        "tail_average": ("optimisers.TailAverage", "start_step"),
    },
    "problem": {
        "isotropic": ("problems.isotropic", _SPREAD),
        "two_level": ("problems.two_level", f"high low fraction {_SPREAD}"),
        "pareto": ("problems.pareto", f"exponent {_SPREAD}"),
        "power_law": ("problems.power_law", "density_exponent error_exponent d noise_std"),
        "marchenko_pastur": ("problems.marchenko_pastur", f"ratio {_SPREAD}"),
        "power_law_features": ("problems.power_law_features", "alpha beta d v seed noise_std"),
        "eigenvalues": ("problems.Problem", "eigenvalues teacher start noise_std"),
        "covariance": ("problems.Problem.from_covariance", "covariance teacher start noise_std"),
        "data": (
            "cli.learning.dataset.load",
            f"file target test holdout one_hot drop keep {_FEATURES} seed "
            "headings delimiter decimal encoding",
        ),
    },
}
"""For each kind, what builds it and the keys that it takes.

The keys repeat the builders' arguments, so that a typing error is found before JAX is imported.
A test keeps the two the same.
"""
NESTED = {"schedule": "rule", "learning_rate": "rule", "average": "average"}
"""The keys whose value may be a table of its own, and the family of its kind."""

KEYS = {
    "time": "horizon steps epochs points",
    "sgd": "batch_size runs seed",
    "predict": "check budget",
    "tune": "objective target frozen bounds",
    "sweep": "mode axes problems rules plots step_size_unit",
}
_SPELLINGS = {
    "center": "centre",
    "standardize": "standardise",
    "normalize_rows": "normalise_rows",
    "optimiser": "rule",
    "optimizer": "rule",
}


class ConfigFile(NamedTuple):
    tables: dict[str, Section]
    folder: Path
    """The folder that its paths are relative to."""


def read_config(path: Path) -> ConfigFile:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB. Put arrays in .npy files.")
    try:
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    return ConfigFile(checked(tables), path.parent)


def checked(tables: Mapping[str, Any]) -> dict[str, Section]:
    """The tables with their names in lower case, and each kind in its own spelling."""
    tables = _lowered(tables, "")
    reject_unknown(tables, ["loss", "rule", "problem", *KEYS, "provenance"], "table")
    for name, table in tables.items():
        if name in KINDS:
            tables[name] = _with_kind(table, name, name)
        else:
            tables[name] = table = _lowered(table, name)
            reject_unknown(table, KEYS.get(name, "").split() or table, "key", f" in [{name}]")
    for family in ("problem", "rule"):
        if (members := tables.get("sweep", {}).get(f"{family}s")) is not None:
            where = f"sweep.{family}s"
            _lowered(members, where)
            for label, table in members.items():
                members[label] = _with_kind(table, family, f"{where}.{label}")
    return tables


def _with_kind(table: Any, family: str, where: str) -> Section:
    table, kinds = _lowered(table, where), KINDS[family]
    implied = {"covariance": "covariance", "file": "data"}
    default = {
        "loss": "least_squares",
        "problem": next((implied[key] for key in table if key in implied), "eigenvalues"),
    }.get(family)
    if "kind" not in table and (default is None or (family == "problem" and not table)):
        raise ValueError(f"[{where}] needs a kind, one of {', '.join(kinds)}.")
    written = str(table.pop("kind", default))
    spelling = {kind.replace("_", ""): kind for kind in kinds}
    kind = spelling.get("".join(filter(str.isalnum, written.lower())), written)
    reject_unknown([kind], kinds, "kind", f" in [{where}]")
    keys = kinds[kind][1].split() + ["limit"] * (family == "problem")
    reject_unknown(table, keys, "key", f" in [{where}]")
    for key, inner_family in NESTED.items():
        if isinstance(table.get(key), dict) or (key == "average" and key in table):
            table[key] = _with_kind(table[key], inner_family, f"{where}.{key}")
    return {"kind": kind, **table}


def _lowered(table: Any, name: str) -> Section:
    if not isinstance(table, Mapping):
        raise ValueError(f"{name} must be a table, written [{name}], but it is {table!r:.60}.")
    lowered = {str(_SPELLINGS.get(key.lower(), key.lower())): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ValueError(f"[{name}] gives a name twice, in two spellings: {', '.join(table)}.")
    return lowered
