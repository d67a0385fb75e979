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
from hdline.optimisers import SGD, AnyRule, as_optimiser
from hdline.problems.data.features import prepare, with_unit_rows
from hdline.rules import AdaGradNorm, Constant
from hdline.schedules import Cosine
from hdline.support.checks import is_off
from hdline.support.numerics import is_double

SCRIPT_FILES = ("train.py", "rows.npz", "preparation.npz")


def optimiser_code(tuned: AnyRule, d: int, batch_size: int) -> str:
    """In Optax's own terms, wherever it has them."""
    optimiser, length = as_optimiser(tuned), batch_size / d
    assert isinstance(optimiser, SGD)
    rule, decay = optimiser.rule, f"{float(optimiser.weight_decay):.15g}"
    momentum = "" if is_off(optimiser.momentum) else f", momentum={float(optimiser.momentum):.15g}"
    momentum += ", nesterov=True" * optimiser.nesterov
    if isinstance(rule, AdaGradNorm):
        code = f"hdline.AdaGradNorm(b={float(rule.b):.6g}, eta={float(rule.eta):.6g})"
        extras = momentum + f", weight_decay={decay}" * optimiser.decays_weights
        code = f"hdline.SGD({code}{extras})" if extras else code
        return f"hdline.to_optax({code}, d={d}, batch_size={batch_size})"
    if isinstance(rule, Cosine):
        peak, steps = float(rule.peak) * length, round(float(rule.duration) / length)
        rate = f"optax.cosine_decay_schedule({peak:.6g}, {steps})"
    else:
        assert isinstance(rule, Constant)
        rate = f"{float(rule.step_size) * length:.6g}"
    code = f"optax.sgd(learning_rate={rate}{momentum})"
    return (
        f"optax.chain(optax.add_decayed_weights({decay}), {code})"
        if optimiser.decays_weights
        else code
    )


def script_files(
    dataset: Dataset, batch_size: int, advice: Mapping[str, tuple[AnyRule, int]]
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
