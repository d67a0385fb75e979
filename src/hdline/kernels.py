"""Compile a loop of small operations into one CPU kernel.

XLA otherwise dispatches each operation on its own, which takes longer than the arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import subjaxprs

OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
}
"""For the outermost `jit`. A call into XLA's library of kernels cannot be part of another."""

_NEEDS_THE_HINT = jax.__version_info__ < (0, 11)
_FUSIBLE = frozenset(
    """abs add add_any and asin atan atan2 broadcast_in_dim clamp closed_call concatenate cond
    convert_element_type copy cos custom_jvp_call div dot_general dynamic_slice eq erf erf_inv erfc
    exp expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul
    ne neg not or pad pow reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape round
    rsqrt scan select_n shift_right_arithmetic shift_right_logical sign sin slice split sqrt square
    squeeze stack stop_gradient sub tanh transpose unstack while bitcast_convert_type le_to lt_to tile
    """.split()  # noqa: SIM905
)


def one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, fused if it can be. Only for programs compiled with `OPTIONS`."""
    if jax.default_backend() != "cpu" or not _NEEDS_THE_HINT:
        return function(*arguments)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    inputs = traced.consts, jax.tree.leaves(arguments)

    @jax.jit
    def kernel(consts: Any, leaves: Any) -> Any:
        # XLA aborts on a kernel with an unused parameter, so all of them are handed back.
        return eval_jaxpr(traced.jaxpr, consts, *leaves), consts, leaves

    results = kernel(*inputs)
    if set(_primitives(traced.jaxpr)) <= _FUSIBLE:
        results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        results = jax.lax.optimization_barrier(results)
    return jax.tree.unflatten(jax.tree.structure(shapes), results[0])


def _primitives(jaxpr: Any) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from _primitives(inner)
