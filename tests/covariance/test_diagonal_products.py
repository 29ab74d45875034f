"""Products with a vector that is repeated along short inner axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensornormal.covariance.factors.diagonal import Diagonal


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("observation_count", [3, 100])
def test_whitening_before_short_modes(batch, observation_count):
    rng = np.random.default_rng(0)
    deviations, x = rng.random((*batch, 7)) + 1, rng.random((*batch, observation_count, 7, 2, 3))
    expected = x / deviations[..., None, :, None, None]
    assert_allclose(Diagonal(deviations).whiten(x, -3), expected)
