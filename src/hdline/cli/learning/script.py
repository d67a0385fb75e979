"""A script that trains as the report advises, with the files that it reads.

Only numbers go into the script. Names from the user's table are kept in the arrays.
"""

import inspect
import io
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hdline.cli.learning.dataset import Dataset
from hdline.numerics import is_double
from hdline.problems.data.features import prepare, with_unit_rows
from hdline.rules import AbstractRule, AdaGradNorm, Constant

SCRIPT_FILES = ("train.py", "rows.npz", "preparation.npz")


def optimiser_code(rule: AbstractRule, d: int, batch_size: int) -> str:
    if isinstance(rule, Constant):
        return f"optax.sgd(learning_rate={float(rule.step_size) * batch_size / d:.6g})"
    assert isinstance(rule, AdaGradNorm)
    fields = f"b={float(rule.b):.6g}, eta={float(rule.eta):.6g}"
    return f"hdline.to_optax(hdline.AdaGradNorm({fields}), d={d}, batch_size={batch_size})"


def script_files(
    dataset: Dataset, batch_size: int, advice: Mapping[str, tuple[AbstractRule, int]]
) -> dict[str, bytes]:
    """`advice` has a tuned rule and its number of steps for each kind."""
    template = Path(__file__).with_name("train.py.template").read_text("utf-8")
    entries = (
        f'    "{kind}": ({optimiser_code(rule, dataset.problem.d, batch_size)}, {steps}),'
        for kind, (rule, steps) in advice.items()
    )
    script = string.Template(template).substitute(
        is_double=is_double(),
        batch_size=batch_size,
        n=dataset.problem.n,
        advice="\n".join(entries),
        # The very functions that prepared the rows, so that the two cannot drift apart.
        preparing="\n\n".join(map(inspect.getsource, (with_unit_rows, prepare))),
    )
    contents = script.encode(), _as_npz(dataset.rows), _as_npz(dataset.preparation)
    return dict(zip(SCRIPT_FILES, contents, strict=True))


def _as_npz(arrays: Mapping[str, Any]) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()
