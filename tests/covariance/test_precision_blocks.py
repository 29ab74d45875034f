"""Blocks of the precision of a sum of two terms, against one solve for each cell."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.base import Covariance
from tensornormal.covariance.nonseparable import precision_blocks


@pytest.mark.parametrize("has_constant_slices", [False, True])
@pytest.mark.parametrize("first_structure", ["diagonal", "full"])
def test_blocks_by_fibers_match_the_solves(first_structure, has_constant_slices, monkeypatch):
    monkeypatch.setattr(precision_blocks, "MIN_PRODUCT_ENTRY_COUNT", 0)
    data = dense.draw_data(40, (3, 12, 4))
    if has_constant_slices:
        data[:, 1], data[:, :, 5], data[..., 0] = 0, 0, 0
    structures = [first_structure, "ar1", "full"]
    fit = tn.fit(data, 0, covariance=structures, nonseparable="nugget", tol=1e-2)
    covariance, rng = fit.record.model.covariance, np.random.default_rng(0)
    parts = np.arange(144).reshape(3 if first_structure == "diagonal" else 1, -1)
    cells = rng.permuted(parts, axis=1)[:, : parts.shape[1] // 2]
    actual = precision_blocks.compute_blocks(covariance._basis, covariance._deviations**-2, cells)
    assert_allclose(actual, Covariance.compute_precision_blocks(covariance, cells), atol=1e-10)
