"""The moments of a normal variable are recovered from those of its positive part."""

import numpy as np
import pytest
from scipy import stats

from tensornormal.inference.censoring import uncensor_moments


@pytest.mark.parametrize("mean", [-1.0, 0.0, 3.0, 100.0])
def test_moments_are_recovered(mean):
    values = stats.norm(mean, 2).ppf((np.arange(100_000) + 0.5) / 100_000).clip(0)
    assert uncensor_moments(values.mean(), values.std()) == pytest.approx((mean, 2), abs=0.01)
