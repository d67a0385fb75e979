"""Changes to a problem that must leave its curves alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

import hdline as hd
from tests.helpers import ACCURACY, assert_curves_close, bare

TIMES = np.array([0.0, 0.3, 3.0, 30.0, 300.0])
LOSS, D = hd.LeastSquares(), 200


@st.composite
def cases(draw):
    """Eigenvalues over up to eight decades with repeats and zeros, two vectors, and a rule."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    levels = 10 ** -rng.uniform(0, draw(st.floats(0.1, 8)), draw(st.integers(9, D)))
    eigenvalues = rng.permutation(np.resize(levels / levels.max(), D))
    eigenvalues[: draw(st.integers(0, 20))] = 0
    vectors = rng.standard_normal((2, D)) * (rng.uniform(size=D) < draw(st.floats(0.1, 1))) / 10
    rule = hd.AdaGradNorm(draw(st.floats(0.3, 3)), draw(st.floats(0.1, 1)))
    return eigenvalues, vectors, rule, rng


def predicted(eigenvalues, vectors, rule, **options):
    return bare(hd.Problem(LOSS, eigenvalues, *vectors, 0.2), rule, TIMES, **options)


@given(cases())
@pytest.mark.thorough
def test_permuting_modes(case):
    eigenvalues, vectors, rule, rng = case
    order = rng.permutation(D)
    assert_curves_close(
        predicted(eigenvalues[order], vectors[:, order], rule), predicted(*case[:3]), 1e-5
    )


@given(cases())
def test_compressed_against_exact(case):
    assert_curves_close(predicted(*case[:3]), predicted(*case[:3], compress=False), 1e-5)


@given(cases(), st.floats(0, 1))
@pytest.mark.thorough
def test_splitting_an_eigenspace_in_the_limit(case, share):
    eigenvalues, vectors, rule, _ = case
    halves = np.hstack([np.sqrt(share) * vectors, -np.sqrt(1 - share) * vectors])
    whole, split = (
        bare(hd.Problem(LOSS, lam, *parts, 0.2).limit(), rule, TIMES)
        for lam, parts in ((eigenvalues, vectors), (np.tile(eigenvalues, 2), halves))
    )
    assert_curves_close(split, whole, 1e-5)


@given(cases(), st.floats(-12, 12))
def test_rescaling_the_covariance_with_the_step_size(case, exponent):
    (eigenvalues, vectors, rule, _), scale = case, 10**exponent
    rescaled = hd.AdaGradNorm(rule.b * scale**0.5, rule.eta / scale**0.5)
    curve, expected = (
        predicted(scale * eigenvalues, vectors / scale**0.5, rescaled),
        predicted(*case[:3]),
    )
    np.testing.assert_allclose(curve.excess_risk, expected.excess_risk, rtol=1e-5)
    np.testing.assert_allclose(scale * curve.step_size, expected.step_size, rtol=1e-5)


@given(cases())
def test_rotating_a_dense_covariance(case):
    eigenvalues, vectors, rule, rng = case
    basis = ortho_group.rvs(D, random_state=rng)
    dense = hd.Problem.from_covariance(
        LOSS, basis * eigenvalues @ basis.T, *(vectors @ basis.T), 0.2
    )
    assert_curves_close(bare(dense, rule, TIMES), predicted(*case[:3]), 1e-5)


PROBLEM = hd.problems.two_level(50, noise_std=0.3)


def at(step_size, horizon):
    return bare(PROBLEM, hd.Constant(step_size), horizon * np.array([0.5, 1.0]))


batched = jax.jit(jax.vmap(at))


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 1e6)), min_size=3, max_size=3))
def test_a_batch_changes_no_members_result_or_status(members):
    together = batched(*np.transpose(members))
    for i, member in enumerate(members):
        alone = at(*member)
        assert jax.tree.map(lambda x, i=i: x[i], together.status) == alone.status
        np.testing.assert_allclose(together.risk[i], alone.risk, rtol=ACCURACY)


@pytest.mark.slow
def test_every_verb_in_single_precision():
    def results():
        problem, rule = (
            hd.problems.power_law(0.2, 0.3, d=300, noise_std=0.3),
            hd.AdaGradNorm(1.0, 1.0),
        )
        axes = {"eta": np.linspace(0.2, 1, 8)}
        return [
            hd.tune(problem, rule, 30.0).value,
            *(
                hd.sweep(problem, rule, TIMES[:4], axes, mode=mode).risk
                for mode in ("predict", "simulate")
            ),
        ]

    with jax.enable_x64(True):
        expected = results()
    with jax.enable_x64(False):
        for actual, wanted in zip(results(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3)
