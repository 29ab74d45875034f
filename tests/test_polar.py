import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import polar

from tensornormal.linalg import compute_polar_factor


@pytest.mark.parametrize("condition", [1, 1e3, 1e7])
@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (3, 9, 6)])
def test_the_polar_factor_on_a_device_matches_scipy(device, shape, condition):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    matrices = 1e5 * left * np.geomspace(1, condition, shape[-1]) @ right
    inverses = device.to_device(np.linalg.pinv(matrices))
    actual = device.to_numpy(compute_polar_factor(device.to_device(matrices), inverses))
    expected = [polar(matrix)[0] for matrix in matrices.reshape(-1, *shape[-2:])]
    assert_allclose(actual, np.reshape(expected, shape), atol=1e-14 * condition)
    assert_allclose(actual.mT @ actual - np.eye(shape[-1]), 0, atol=1e-13)
