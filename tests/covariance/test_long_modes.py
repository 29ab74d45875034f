"""Operations that need no matrix of a structured mode: their values, and their peak memory."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from coordinate_factors import build_ar_factor, build_contract_factors
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.divergence import compute_kl_divergence
from tensornormal.covariance.factors.ar1 import AR1
from tensornormal.covariance.factors.diagonal import Diagonal
from tensornormal.covariance.factors.exchangeable import Exchangeable
from tensornormal.covariance.factors.subset import embed_factor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.covariance.nonseparable.scaling_basis import ScalingBasis
from tensornormal.inference.held_out_slices import _select_slices

SIZE, LONG_SIZE = 9, 2000
FACTORS = build_contract_factors(SIZE) | {
    "ar1": AR1(np.arange(SIZE), -0.7),
    "ar1 with alternating lags": AR1(np.arange(SIZE) * 3 // 2, 0.7),
    "diagonal": Diagonal(np.arange(1.0, SIZE + 1)),
    "exchangeable": Exchangeable(SIZE, 0.4),
}


def add_constant_slice(factor):
    return embed_factor(factor, np.delete(np.arange(SIZE + 1), 3), SIZE + 1)


@pytest.mark.parametrize("transform", [lambda factor: factor, add_constant_slice])
def test_divergence_matches_dense_matrices(transform):
    for factors in product(FACTORS.values(), repeat=2):
        first, second = (factor.build_matrix() for factor in factors)
        ratio = np.linalg.solve(second, first)
        expected = (ratio.trace() - SIZE - np.linalg.slogdet(ratio).logabsdet) / 2
        covariances = [Kronecker((transform(factor),)) for factor in factors]
        actual = compute_kl_divergence(np.zeros(covariances[0].shape), *covariances)
        assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("transform", [lambda factor: factor, add_constant_slice])
@pytest.mark.parametrize("name", FACTORS)
def test_scaling_basis_diagonalizes_the_information(name, transform):
    covariance = Kronecker((transform(FACTORS[name]), AR1(np.arange(4), 0.3)))
    matrix = np.kron(*(factor.build_matrix() for factor in covariance.factors))
    information = np.eye(len(matrix)) + np.linalg.pinv(matrix) * matrix
    basis = ScalingBasis.from_covariance(covariance)
    units = np.eye(basis.is_free.size).reshape(-1, *basis.is_free.shape)
    rows = basis.to_tensor(units).reshape(len(units), -1)
    assert_allclose(rows @ information @ rows.T, np.diag(basis.information.ravel()), atol=1e-9)
    assert_allclose(basis.to_coefficients(basis.to_tensor(units)), units * basis.is_free, atol=1e-9)


def test_windows_of_a_singular_autoregression_have_a_root():
    factor, windows = build_ar_factor(np.arange(30), [0.3, 1 - 1e-16]), np.arange(30)[None]
    expected = factor.compute_correlations(abs(windows - windows.T))
    assert_allclose(_select_slices(factor, windows).build_matrix()[0], expected, atol=1e-9)


def fit_cell_variances(data, fit):
    for structure in "ar1", "diagonal":
        tn.fit(data, 0, covariance=structure, nonseparable="cell_variance", tol=1e-3)


@pytest.mark.parametrize(
    "operation",
    [
        lambda data, fit: fit.distribution.kl_divergence(fit.distribution),
        lambda data, fit: tn.compare({"first": fit, "second": fit}, n_simulations=0),
        fit_cell_variances,
    ],
    ids=["kl_divergence", "compare", "cell_variance"],
)
def test_memory_stays_below_one_matrix_of_a_long_mode(operation):
    data = np.random.default_rng(0).standard_normal((6, LONG_SIZE, 2))
    data[:, 0] = 1
    operation(data[:, :10], tn.fit(data[:, :10], 0, covariance="ar1"))  # imports its modules
    fit = tn.fit(data, 0, covariance="ar1")
    tracemalloc.start()
    try:
        operation(data, fit)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * LONG_SIZE**2 / 2
