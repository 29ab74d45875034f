"""Every formulation of a mode product and a Gram matrix, against `einsum`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensornormal.linalg import compute_gram, invert_triangle, multiply_axis


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("structure", ["triangular", "one more entry", "rectangular"])
@pytest.mark.parametrize("shape", [(1, 50, 700), (5, 75, 90), (700, 131, 1), (90, 64, 7)], ids=str)
def test_a_product_skips_only_the_zeros_of_its_matrix(shape, structure, dtype):
    rng, size = np.random.default_rng(0), shape[1]
    x = rng.standard_normal(shape).astype(dtype)
    matrix = np.tril(rng.standard_normal((size - (structure == "rectangular"), size)))
    matrix[size // 2 - 9, -1] = structure == "one more entry"
    product = multiply_axis(x, matrix, -2)
    assert product.dtype == dtype
    expected = np.einsum("ij,ajb->aib", matrix, x)
    assert_allclose(product, expected, atol=1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize(
    "shape",
    [(1, 3, 8000), (4, 7, 1030), (3, 5, 1501), (900, 3, 4), (500, 11, 1), (9, 20, 30)],
    ids=str,
)
def test_the_gram_matrix_sums_over_all_fibers(shape, batch, step):
    x = np.random.default_rng(0).standard_normal((2, *shape[:-1], step * shape[-1]))[..., ::step]
    expected = np.einsum("maib,majb->mij", x, x)
    if not batch:
        x, expected = x[0], expected[0]
    assert_allclose(compute_gram(x, -2, batch), expected, atol=1e-9)


@pytest.mark.parametrize("shape", [(7, 7), (101, 101), (3, 45, 45), (20, 6, 6)], ids=str)
def test_the_inverse_of_a_triangle_has_exact_zeros(shape):
    loadings = np.random.default_rng(0).standard_normal((*shape[:-1], shape[-1] + 2))
    root = np.linalg.cholesky(loadings @ loadings.mT)
    inverse = invert_triangle(root)
    assert not np.triu(inverse, 1).any()
    assert abs(inverse @ root - np.eye(shape[-1])).max() < 1e-12
