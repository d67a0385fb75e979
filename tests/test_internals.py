"""What hdline assumes of JAX and Equinox beyond their stable interfaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hdline.support import internals


def test_every_transformation_is_noticed():
    seen = []

    def function(x):
        seen.append((internals.is_outermost(), isinstance(x, internals.Tracer)))
        return x

    function(1.0), jax.jit(function)(1.0), jax.grad(function)(1.0), jax.vmap(function)(jnp.ones(1))
    assert seen == [(True, False)] + [(False, True)] * 3


def test_a_traced_program_can_be_walked_and_run():
    traced = jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), x))(1.0)
    names = {e.primitive.name for j in internals.nested_jaxprs(traced.jaxpr) for e in j.eqns}
    assert "sin" in names
    (value,) = internals.eval_jaxpr(traced.jaxpr, traced.consts, 1.0)
    assert value == pytest.approx(np.sin(np.sin(1)))


def test_an_unused_input_and_a_linear_function_are_told_apart():
    one = jnp.ones(())
    assert internals.uses_input(lambda x: x, one)
    assert not internals.uses_input(lambda _: jnp.sin(one), one)
    assert internals.is_linear(lambda x: 3 * x - x / 2, one)
    for function in (jnp.sqrt, jnp.square, lambda x: jnp.minimum(x, 2), lambda x: x * x):
        assert not internals.is_linear(function, one)


def test_a_search_shows_as_a_comparison_or_as_itself():
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda t: jnp.searchsorted(jnp.arange(3.0), t))(1.5)
    equations = traced.jaxpr.eqns
    assert any(internals.is_search(e) or e.primitive.name in ("le_to", "lt_to") for e in equations)


def test_random_words_are_the_two_halves_of_jaxs_own_bits():
    key = jax.random.key(3, impl="threefry2x32")
    first, second = internals.random_words(key, (2, 4)).reshape(2, 4)
    np.testing.assert_array_equal(first ^ second, jax.random.bits(key, (4,), jnp.uint32))


def test_a_whole_batch_can_share_one_decision():
    anywhere = jax.vmap(internals.unvmap_any, out_axes=None)
    assert anywhere(jnp.array([False, True]))
    assert not anywhere(jnp.array([False, False]))


def test_a_loop_of_unknown_length_has_a_gradient():
    def cubed(x):
        options = {"max_steps": 64, "kind": "checkpointed", "checkpoints": 2}
        return internals.while_loop(lambda y: y < 7, lambda y: y * x, x, **options)

    assert jax.grad(cubed)(2.0) == 12


def test_there_is_no_cluster_until_one_is_joined():
    assert internals.cluster_client() is None
