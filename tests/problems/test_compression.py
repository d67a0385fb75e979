import numpy as np

from hdline.problems.compression import compress
from hdline.problems.modes import all_modes
from tests.helpers import random_problem, rounding


def test_panels_compressed_in_pieces_keep_every_laplace_transform():
    def transforms(modes):
        lam, weights, error, teacher = np.array(modes, float)
        decay = np.exp(-np.outer(lam, np.geomspace(0.01, 100, 9)))
        return np.stack([weights, error**2, error * teacher, teacher**2]) @ decay

    modes = all_modes(random_problem(400_000))
    nodes = compress(modes, large_batch=False)
    assert len(nodes.eigenvalues) <= 384
    np.testing.assert_allclose(transforms(nodes), transforms(modes), rtol=rounding(1e-6))
