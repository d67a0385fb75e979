import gc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline as hd
from hdline.problems import modes
from hdline.problems.compression import compress

LOSS = hd.LeastSquares()


@given(st.integers(0, 2**32 - 1), st.integers(1, 5000), st.floats(0, 15), st.floats(0, 8))
def test_compression_keeps_every_exponential_sum(seed, d, decades, unevenness):
    rng = np.random.default_rng(seed)
    lam = rng.choice(np.append(10 ** rng.uniform(-decades, 0, d), [0] * (d // 9)), d)
    teacher, start = rng.standard_normal((2, d)) * 10 ** rng.uniform(-unevenness, 0, (2, d))
    full = modes.all_modes(hd.Problem(LOSS, lam, teacher, start))

    def sums(some):
        lam, weights, error, teacher = map(np.asarray, some)
        measures = np.stack([weights, error**2, teacher**2, (error + teacher) ** 2])
        return (measures * lam) @ np.exp(-np.outer(lam, np.geomspace(1e-2, 1e17, 120)))

    expected = sums(full)
    error = np.abs(sums(compress(full, False)) - expected)
    assert np.all(error[:3] <= 2e-6 * expected[:3] + 1e-26 * expected[:3, :1])
    assert np.all(error[3] <= 4e-6 * expected[1:3].sum(0) + 1e-26 * expected[1:3, 0].sum())


def test_compressed_modes_die_with_their_problem():
    before = len(modes._cache)
    problem = hd.problems.isotropic(5)
    assert modes.cached(problem, compress, False) is modes.cached(problem.limit(), compress, False)
    del problem
    gc.collect()
    assert len(modes._cache) <= before


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_dense_covariance_is_rotated_to_its_eigenbasis(transform):
    rng = np.random.default_rng(0)
    features, (teacher, start) = rng.standard_normal((4, 6)), rng.standard_normal((2, 6))
    covariance = features.T @ features
    problem = transform(hd.Problem.from_covariance)(LOSS, covariance, teacher, start)
    assert np.all(problem.eigenvalues >= 0)
    for power in range(3):
        expected = start @ np.linalg.matrix_power(covariance, power) @ teacher
        actual = np.sum(problem.eigenvalues**power * problem.start * problem.teacher)
        assert actual == pytest.approx(expected)


def test_the_limit_keeps_its_dimension_and_leaves_the_original_alone():
    problem = hd.problems.two_level(10, high=3.0, low=1.0, fraction=0.2, teacher_norm=2.0)
    assert (problem.limit().d, problem.limit().is_limit, problem.is_limit) == (10, True, False)
    np.testing.assert_array_equal(problem.eigenvalues, [3, 3] + [1] * 8)
    assert np.linalg.norm(problem.teacher) == pytest.approx(2)


def test_a_problem_keeps_its_own_copy():
    eigenvalues = np.ones(4096)
    problem = hd.Problem(LOSS, eigenvalues, eigenvalues)
    eigenvalues[:] = 2
    np.testing.assert_array_equal(problem.eigenvalues, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hd.Problem(LOSS, [1, -2], [1, 1]), r"non-negative.*eigenvalues\[1\] is -2"),
        (lambda: hd.Problem(LOSS, [1, 2], [np.nan, 1]), r"teacher\[0\] is nan"),
        (lambda: hd.Problem(LOSS, [1, 2], [1, 1], [1]), r"start must have .* \(2,\).* \(1,\)"),
        (lambda: hd.Problem(LOSS, np.eye(2), [1, 1]), "from_covariance"),
        (lambda: hd.Problem(LOSS, [], []), "eigenvalues must be a vector"),
        (lambda: hd.Problem(LOSS, [1j], [1]), "eigenvalues must hold real numbers"),
        (lambda: hd.Problem(LOSS, [1], [1], noise_std=-1), "noise_std must be non-negative"),
        (lambda: hd.Problem(hd.LeastSquares, [1], [1]), "loss must be something like"),
        (lambda: hd.Problem.from_covariance(LOSS, [[1, 1], [0, 1]], [1, 1]), "symmetric"),
        (lambda: hd.Problem.from_covariance(LOSS, [[1, 2], [2, 1]], [1, 1]), "semi-definite"),
        (lambda: hd.Problem.from_covariance(LOSS, np.ones((2, 3)), [1, 1]), "square"),
        (lambda: hd.Problem.from_covariance(LOSS, np.eye(2), [1]), "teacher must have shape"),
        (lambda: hd.problems.isotropic(10**12), "d must be at most"),
        (lambda: hd.AdaGradNorm(0.0, 1.0), "AdaGradNorm's b must be positive"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
