"""The tiled products and solves of banded matrices, against dense matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensornormal.linalg.banded import multiply_banded_matrix, solve_factorized_bands


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [0, 1, 4, 30])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 99, 11), -2), ((3, 99, 2), -2), ((3, 4, 99), -1), ((99, 3, 4), -3)]
)
def test_a_product_skips_only_zeros(shape, axis, width, dtype):
    rng = np.random.default_rng(0)
    matrix = np.triu(np.tril(rng.normal(size=(99, 99)), width), -width)
    x = rng.normal(size=shape).astype(dtype)
    actual = multiply_banded_matrix(x, matrix, width, axis)
    expected = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    assert actual.dtype == dtype
    assert_allclose(actual, expected, atol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("column_count", [3, 130])
@pytest.mark.parametrize(("size", "band_count"), [(5, 1), (64, 3), (101, 33), (101, 40)])
def test_a_solve_inverts_the_product_of_the_roots(size, band_count, column_count):
    rng = np.random.default_rng(0)
    root = np.eye(size) + np.triu(np.tril(rng.normal(0, 0.1, (size, size))), 1 - band_count)
    bands = np.array([np.pad(root.diagonal(-lag), (0, lag)) for lag in range(band_count)])
    x = rng.normal(size=(size, column_count))
    assert_allclose(solve_factorized_bands(root @ root.T @ x, bands, -2), x, atol=1e-10)
