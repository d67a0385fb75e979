"""Compile the engines' programs, in the form that suits the device and the caller."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from hdline.support.internals import is_outermost

_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}

_is_forward_only = contextvars.ContextVar("is_forward_only", default=False)


def is_forward_only() -> bool:
    """Whether loops may be plain `while` loops, which are quicker but have no reverse mode."""
    return _is_forward_only.get()


@contextlib.contextmanager
def forward_only(flag: bool) -> Iterator[None]:
    with _is_forward_only.set(flag):
        yield


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class program[**P, R]:
    """`equinox.filter_jit`, except that an outermost call on a CPU is `forward_only`.

    The function must not call another program, since that trace would be shared with callers who
    need reverse mode. Use the other's `inline`.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        @functools.wraps(function)
        def own(arrays: list[Any], others: tuple[Any, ...], structure: Any) -> Any:
            leaves = (b if a is None else a for a, b in zip(arrays, others, strict=True))
            # An accelerator prefers loops of fixed length, which need not wait for the host.
            with forward_only(on_cpu()):
                return function(*jax.tree.unflatten(structure, leaves))  # pyright: ignore[reportCallIssue]

        del own.__wrapped__
        self.inline, self._nested = function, eqx.filter_jit(function)
        self._own = jax.jit(own, static_argnums=(1, 2), compiler_options=_OPTIONS)

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        if is_outermost():
            return self._own(*_split(arguments), **options)
        return self._nested(*arguments, **options)

    def shapes(self, *arguments: P.args, **options: P.kwargs) -> R:
        return self._own.eval_shape(*_split(arguments), **options)


def _split(arguments: Any) -> tuple[list[Any], tuple[Any, ...], Any]:
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [leaf if hasattr(leaf, "dtype") else None for leaf in leaves]
    return arrays, tuple(None if hasattr(leaf, "dtype") else leaf for leaf in leaves), structure


def map_wanted[R](function: Callable[[Any], R], members: Any, wanted: Any) -> R:
    """`function` over a batch. Members that are not wanted only pad it, and may give anything."""
    if not on_cpu():
        return jax.vmap(function)(members)
    # On a CPU nothing is gained by members waiting for each other's steps.
    first = jax.tree.map(lambda x: x[0], members)
    once = jax.jit(function)
    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), once.eval_shape(first))
    return jax.lax.map(lambda m: jax.lax.cond(m[1], once, lambda _: blank, m[0]), (members, wanted))
