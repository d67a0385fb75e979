"""Everything that hdline uses of JAX and Equinox beyond their stable interfaces.

Each name here has a test in tests/test_internals.py that fails if its behaviour changes.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any, while_loop
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import find_top_trace, subjaxprs
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, PRNGKeyArray, UInt32

__all__ = ["Tracer", "eval_jaxpr", "unvmap_any", "while_loop"]

type Jaxpr = Any
type Equation = Any
"""JAX moves these classes between versions."""


def is_outermost() -> bool:
    """Whether no `jit`, `vmap` or `grad` is in progress."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def nested_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """A traced program, and every loop body, branch and call inside it."""
    yield jaxpr
    for inner in subjaxprs(jaxpr):
        yield from nested_jaxprs(inner)


def uses_input(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether a function makes any use of its argument."""
    traced = jax.make_jaxpr(function)(argument).jaxpr
    used = [*traced.outvars, *(value for equation in traced.eqns for value in equation.invars)]
    return any(value is given for value in used for given in traced.invars)


def is_linear(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether a function uses only linear operations. It may still add a constant."""
    example = function(argument)
    try:  # Only a linear function has a transpose. Each other operation fails in its own way.
        jax.linear_transpose(function, argument)(example)
    except Exception:
        return False
    return True


def is_search(equation: Equation) -> bool:
    """Whether this is `searchsorted` for one value, which is a single operation."""
    names = (type(value).__name__ for value in equation.params.values())
    return "SearchSorted" in names and equation.invars[1].aval.shape == ()


def random_words(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, " size"]:
    """Both words of each Threefry hash. `jax.random.bits` keeps one, and so costs twice as much."""
    size = math.prod(shape)
    counters = jnp.arange((size + 1) // 2, dtype=jnp.uint32)
    words = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(counters), counters)
    return jnp.concatenate(words)[:size]


def cluster_client() -> Any:
    """The key–value store of `jax.distributed`. Its public ways to share data open every GPU."""
    from jax._src.distributed import global_state

    return global_state.client
