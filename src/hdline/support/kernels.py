"""Compile a loop of small operations into one CPU kernel.

XLA otherwise dispatches each operation on its own, which takes longer than the arithmetic.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from hdline.support.internals import Equation, as_one_call, eval_jaxpr, is_outermost, nested_jaxprs

_P = ParamSpec("_P")
_R = TypeVar("_R")

_TAKES_THE_HINT = jax.__version_info__ < (0, 12)
"""The hint is internal to XLA. Later versions ignore it, and fuse some loops by themselves."""
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if _TAKES_THE_HINT:
    # A call into XLA's library of kernels cannot be part of another kernel.
    _OPTIONS |= {"xla_cpu_experimental_ynn_fusion_type": ""}
_FUSIBLE = frozenset(
    """
    abs add add_any and argmax asin atan atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    closed_call concatenate cond convert_element_type copy cos custom_jvp_call custom_vjp_call div
    dot_general dynamic_slice eq erf erf_inv erfc exp expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg nextafter nonbatchable
    nondifferentiable nondifferentiable_backward not or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape round rsqrt scan select_if_vmap select_n shift_right_arithmetic
    shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub tanh tile
    transpose unstack unvmap_all unvmap_any unvmap_max while
    """.split()  # noqa: SIM905
)
_WRITES = frozenset(["dynamic_update_slice", "maybe_set", "scatter"])

_in_own_program = contextvars.ContextVar("in_own_program", default=False)


def may_fuse() -> bool:
    return _in_own_program.get()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class program(Generic[_P, _R]):
    """`equinox.filter_jit`, except that an outermost call on a CPU may use `one_kernel`.

    The function must not call another jitted one that does, since that trace would be shared.
    To call a program from another, use its `inline`.
    """

    def __init__(self, function: Callable[_P, _R]) -> None:
        @functools.wraps(function)
        def own(arrays: list[Any], others: tuple[Any, ...], structure: Any) -> Any:
            leaves = (b if a is None else a for a, b in zip(arrays, others, strict=True))
            with fusing(_TAKES_THE_HINT and on_cpu()):
                return function(*jax.tree.unflatten(structure, leaves))  # pyright: ignore[reportCallIssue]

        del own.__wrapped__
        self.inline, self._nested = function, eqx.filter_jit(function)
        self._own = jax.jit(own, static_argnums=(1, 2), compiler_options=_OPTIONS)

    def __call__(self, *arguments: _P.args, **options: _P.kwargs) -> _R:
        if is_outermost():
            return self._own(*_split(arguments), **options)
        return self._nested(*arguments, **options)

    def shapes(self, *arguments: _P.args, **options: _P.kwargs) -> _R:
        return self._own.eval_shape(*_split(arguments), **options)


def _split(arguments: Any) -> tuple[list[Any], tuple[Any, ...], Any]:
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [leaf if hasattr(leaf, "dtype") else None for leaf in leaves]
    return arrays, tuple(None if hasattr(leaf, "dtype") else leaf for leaf in leaves), structure


@contextlib.contextmanager
def fusing(allowed: bool) -> Iterator[None]:
    token = _in_own_program.set(allowed)
    try:
        yield
    finally:
        _in_own_program.reset(token)


def one_kernel(function: Callable[[], Any], *, under_vmap: bool = False) -> Any:
    """`function()`, as one kernel if this is a `program` and all of its operations allow that."""
    if not may_fuse():
        return function()
    traced, shapes, static = eqx.filter_make_jaxpr(function)()

    equations = (equation for jaxpr in nested_jaxprs(traced.jaxpr) for equation in jaxpr.eqns)
    if not all(_is_fusible(equation, under_vmap) for equation in equations):
        outputs = eval_jaxpr(traced.jaxpr, traced.consts)
    else:
        # XLA aborts on a kernel with an unused parameter. So every input is handed back, and the
        # barriers keep XLA from dropping it, or from replacing it by a constant.
        @jax.jit
        def kernel(inputs: list[Any]) -> Any:
            given = iter(inputs)
            values = [
                next(given) if np.size(x) else jnp.zeros(x.shape, x.dtype) for x in traced.consts
            ]
            return eval_jaxpr(traced.jaxpr, values), inputs

        # Each input has its own barrier. Under `jvp`, a shared one would give constant inputs a
        # zero tangent, which turns into NaN if it meets an infinite value.
        results = kernel([jax.lax.optimization_barrier(x) for x in traced.consts if np.size(x)])
        outputs, _ = jax.lax.optimization_barrier(as_one_call(results))
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outputs), static)


def map_wanted(function: Callable[[Any], _R], members: Any, wanted: Any) -> _R:
    """`function` over a batch. Members that are not wanted only pad it, and may give anything."""
    if not on_cpu():
        return jax.vmap(function)(members)
    # On a CPU nothing is gained by members waiting for each other's steps.
    first = jax.tree.map(lambda x: x[0], members)
    once = jax.jit(function)
    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), once.eval_shape(first))
    return jax.lax.map(lambda m: jax.lax.cond(m[1], once, lambda _: blank, m[0]), (members, wanted))


def _is_fusible(equation: Equation, under_vmap: bool) -> bool:
    name = equation.primitive.name
    if name == "dot_general":  # Inside a kernel, a product of two matrices is a naive loop.
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        shapes = [operand.aval.shape for operand in equation.invars]
        shared = math.prod(shapes[0][axis] for axis in (*summed, *batch))
        return min(map(math.prod, shapes)) <= shared or shared <= 16
    if name not in _WRITES:
        return name in _FUSIBLE
    # A write must go to one place. Under `vmap` it may become one to many.
    return not under_vmap and (name != "scatter" or equation.invars[1].aval.size == 1)
