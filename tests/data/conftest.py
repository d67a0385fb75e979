import numpy as np
import pytest

import hdline as hd


@pytest.fixture(scope="session")
def uneven():
    """Rows with uneven norms, two targets, a start and held-out rows."""
    rng = np.random.default_rng(0)
    features = (
        rng.standard_normal((90, 12)) * rng.uniform(0.5, 1.5, (90, 1)) * np.geomspace(1, 0.3, 12)
    )
    targets = features @ rng.standard_normal((12, 2)) + rng.standard_normal((90, 2))
    test, start = (features[60:], targets[60:]), 0.3 * rng.standard_normal((12, 2))
    return hd.DataProblem(features[:60], targets[:60], start=start, test=test)
