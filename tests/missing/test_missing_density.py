"""A known distribution with missing cells, against the dense Gaussian of the observed cells."""

from typing import NamedTuple

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tensornormal as tn

SHAPE = (5, 4, 6)


def mask_cells(x, missing_fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < missing_fraction, np.nan, x)


class Reference(NamedTuple):
    """Expected values by observation. `covariance` is conditional, over the flattened cells."""

    logpdf: np.ndarray
    norm: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    covariance: np.ndarray


def compute_thin_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    is_positive = values > 1e-11
    return vectors[:, is_positive] * values[is_positive] ** 0.5 * (matrix.diagonal() > 0)[:, None]


def compute_reference(parameters, x):
    dense_covariance, rows = dense.build_covariance(parameters), []
    root = parameters.scale**0.5 * dense.compute_kronecker_product(
        [*map(compute_thin_root, parameters.covariances)]
    )
    for residual in dense.flatten_observations(x - parameters.mean):
        observed_mask = ~np.isnan(residual)
        left, values, right = np.linalg.svd(root[observed_mask], full_matrices=False)
        values = values[is_positive := values > 1e-9] ** 2
        whitened, cross_covariance = (
            residual[observed_mask] @ left[:, is_positive] / values**0.5,
            root @ right[is_positive].T,
        )
        covariance = (dense_covariance - cross_covariance @ cross_covariance.T) * np.outer(
            ~observed_mask, ~observed_mask
        )
        mean, variance = (
            cell_values.reshape(parameters.mean.shape, order="F")
            for cell_values in (cross_covariance @ whitened, covariance.diagonal())
        )
        logpdf = -(len(values) * dense.LOG_2PI + np.log(values).sum() + whitened @ whitened) / 2
        rows.append(
            (
                logpdf,
                whitened @ whitened,
                parameters.mean + mean,
                variance.clip(0) ** 0.5,
                covariance,
            )
        )
    return Reference(*map(np.array, zip(*rows, strict=True)))


def contract_other_modes(matrix, factors, mode):
    """Contract a matrix over pairs of cells with every factor except that of `mode`."""
    sizes = [len(factor) for factor in factors]
    others = [
        np.ones_like(factor) if index == mode else factor for index, factor in enumerate(factors)
    ]
    slices = np.eye(sizes[mode])[np.unravel_index(range(len(matrix)), sizes, order="F")[mode]]
    return slices.T @ (matrix * dense.compute_kronecker_product(others)) @ slices


def compute_expected_scatter(parameters, reference_values, mode):
    filled = dense.flatten_observations(reference_values.mean - parameters.mean)
    inverses = [np.linalg.pinv(factor, 1e-10) for factor in parameters.covariances]
    return (
        contract_other_modes(
            filled.T @ filled + reference_values.covariance.sum(axis=0), inverses, mode
        )
        / parameters.scale
    )


def compute_gradient(parameters, x):
    """Return the derivatives of the log-density in the mean and in the dense covariance."""
    dense_covariance = dense.build_covariance(parameters)
    mean_gradient, covariance_gradient = (
        np.zeros(len(dense_covariance)),
        np.zeros_like(dense_covariance),
    )
    for residual in dense.flatten_observations(x - parameters.mean):
        block = np.ix_(observed_mask := ~np.isnan(residual), observed_mask)
        precision = np.linalg.inv(dense_covariance[block])
        solved = precision @ residual[observed_mask]
        mean_gradient[observed_mask] += solved
        covariance_gradient[block] += (np.outer(solved, solved) - precision) / 2
    return mean_gradient.reshape(parameters.mean.shape, order="F"), covariance_gradient


def apply_missing_pattern(x, pattern):
    if not isinstance(pattern, str):
        return mask_cells(x, pattern)
    x, rng = x.copy(), np.random.default_rng(3)
    if pattern in ("fibers", "mixed"):
        x[rng.random(x.shape[:3]) < 0.3] = np.nan
    if pattern in ("slices", "mixed"):
        x[0, 1] = x[1, :, 2] = x[2, ..., 1:5] = x[3, 0] = x[3, :, 0] = np.nan
    if pattern in ("band", "mixed"):
        x[:, np.eye(5, 6, dtype=bool)[:, None].repeat(4, axis=1)] = np.nan
    if pattern in ("observations", "mixed"):
        x[[1, 4]] = np.nan
    if pattern == "shared slice":
        x[:, :, 1] = np.nan
    if pattern == "one cell left":
        x.reshape(len(x), -1)[:, 1:] = np.nan
    return x


def build_parameters(kind):
    parameters = dense.draw_parameters(SHAPE)
    first, second, third = parameters.covariances
    centered = (np.eye(4) - 1 / 4) @ second @ (np.eye(4) - 1 / 4)
    thin_root, is_varying = (
        np.diff(np.eye(6)) @ np.linalg.cholesky(first),
        np.array([1, 1, 0, 1, 1]),
    )
    factors = {
        "full": [first, second, third],
        "one diagonal": [first, np.diag([0.3, 1, 2, 5]), third],
        "all diagonal": [np.diag(factor.diagonal()) for factor in parameters.covariances],
        "structured": [dense.build_ar1(5, -0.6), np.eye(4), dense.build_exchangeable(6, 0.5)],
        "sums to zero": [first, centered, third],
        "two singular": [first, centered, thin_root @ thin_root.T],
        "constant slice": [first * np.outer(is_varying, is_varying), second, third],
        "singular diagonal": [np.diag(first.diagonal() * is_varying), centered, third],
    }
    return parameters._replace(covariances=factors[kind])


def draw_on_support(parameters, count):
    x = np.random.default_rng(1).standard_normal((count, *parameters.mean.shape))
    for mode, matrix in enumerate(parameters.covariances):
        root = compute_thin_root(matrix)
        x = dense.multiply_mode(x, np.pad(root, [(0, 0), (len(root) - root.shape[1], 0)]), mode)
    return parameters.mean + parameters.scale**0.5 * x


PATTERNS = [0.01, 0.1, 0.5, 0.95, "fibers", "slices", "band", "observations", "mixed"]
PATTERNS += ["shared slice", "one cell left"]
FULL_RANK_KINDS = ["full", "one diagonal", "all diagonal", "structured"]
SINGULAR_KINDS = ["sums to zero", "two singular", "constant slice", "singular diagonal"]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("kind", FULL_RANK_KINDS + SINGULAR_KINDS)
def test_density_and_moments_are_those_of_the_observed_cells(kind, pattern):
    parameters = build_parameters(kind)
    x, distribution = (
        apply_missing_pattern(draw_on_support(parameters, 5), pattern),
        tn.TensorNormal(*parameters),
    )
    expected, conditional = compute_reference(parameters, x), distribution.condition(x)
    assert_close(distribution.logpdf(x), expected.logpdf)
    assert_close(distribution.mahalanobis_squared(x), expected.norm)
    assert_close(conditional.mean, expected.mean)
    assert_close(conditional.std**2, expected.std**2)
    assert_close((distribution.whiten(x) ** 2).sum(axis=(1, 2, 3)), expected.norm)
    assert_close(distribution.colorize(distribution.whiten(x)), expected.mean)
    for mode in range(3):
        assert_close(
            distribution.scatter(x, mode), compute_expected_scatter(parameters, expected, mode)
        )


@pytest.mark.parametrize("missing_fraction", [0.2, 0.7])
@pytest.mark.parametrize("kind", ["full", "one diagonal", *SINGULAR_KINDS])
def test_many_copies_of_a_pattern_share_its_matrix(kind, missing_fraction):
    first, second, _ = build_parameters(kind).covariances
    factors = [first, second, dense.build_ar1(41, 0.6)]
    parameters = dense.Parameters(np.ones((5, 4, 41)), factors, 1.7)
    is_missing = np.random.default_rng(0).random((2, 5, 4, 1)) < missing_fraction
    x = np.where(is_missing, np.nan, draw_on_support(parameters, 2))
    expected, distribution = compute_reference(parameters, x), tn.TensorNormal(*parameters)
    means = distribution.condition(x).mean
    assert_close(means, expected.mean)
    assert_close(distribution.logpdf(x), expected.logpdf)
    assert_array_equal(means[~np.isnan(x)], x[~np.isnan(x)])


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("kind", FULL_RANK_KINDS)
def test_the_gradient_is_that_of_the_observed_density(kind, pattern):
    parameters = build_parameters(kind)
    x = apply_missing_pattern(draw_on_support(parameters, 5), pattern)
    actual, (mean_gradient, covariance_gradient) = (
        tn.TensorNormal(*parameters).gradient(x),
        compute_gradient(parameters, x),
    )
    assert_close(actual.mean, mean_gradient)
    assert_close(
        actual.scale,
        (covariance_gradient * dense.compute_kronecker_product(parameters.covariances)).sum(),
    )
    for mode in range(3):
        expected = parameters.scale * contract_other_modes(
            covariance_gradient, parameters.covariances, mode
        )
        assert_close(actual.covariances[mode], expected)


@pytest.mark.parametrize("missing_fraction", [0.2, 0.8])
@pytest.mark.parametrize("shape", [(7,), (1, 5), (4, 1), (3, 4), (2, 3, 1, 2, 3)])
def test_any_order_is_whitened_after_completion(shape, missing_fraction):
    parameters = dense.draw_parameters(shape)
    x, distribution = (
        mask_cells(dense.draw_observations(parameters, 6), missing_fraction),
        tn.TensorNormal(*parameters),
    )
    expected = compute_reference(parameters, x)
    assert_close(distribution.whiten(x), dense.whiten_observations(parameters, expected.mean))
    assert_close(distribution.logpdf(x.reshape(2, 3, *shape)), expected.logpdf.reshape(2, 3))
    assert_close(distribution.logpdf(x[0]), expected.logpdf[0])


@pytest.mark.parametrize(
    ("kind", "missing_fraction"),
    [("full", 0.1), ("full", 0.9), ("one diagonal", 0.5), ("sums to zero", 0.5)],
)
def test_draws_have_the_conditional_distribution(kind, missing_fraction):
    parameters, count = build_parameters(kind), 2000
    x = mask_cells(draw_on_support(parameters, 1), missing_fraction)
    expected, observed_mask = compute_reference(parameters, x), ~np.isnan(x[0])
    draws = tn.TensorNormal(*parameters).condition(x[0]).sample(count, rng=0)
    assert (draws[:, observed_mask] == x[0, observed_mask]).all()
    values, vectors = np.linalg.eigh(expected.covariance[0])
    rotated, is_free = dense.flatten_observations(draws - expected.mean) @ vectors, values > 1e-9
    whitened = rotated[:, is_free] / values[is_free] ** 0.5
    assert abs(rotated[:, ~is_free]).max() < 1e-8
    assert abs(whitened.mean(axis=0)).max() < 4.5 / count**0.5
    assert abs(whitened.T @ whitened / count - np.eye(is_free.sum())).max() < 6 / count**0.5


def test_observed_cells_outside_the_support_have_zero_density():
    parameters = build_parameters("sums to zero")
    x = draw_on_support(parameters, 2)
    x[:, 0, 0, 0] += 1
    x[0, 0, 1, 0] = x[1, 1, 1, 1] = np.nan  # only the first missing cell can offset the change
    with pytest.warns(tn.SupportWarning):
        actual = tn.TensorNormal(*parameters).logpdf(x)
    assert_close(actual, [compute_reference(parameters, x).logpdf[0], -np.inf])


@pytest.mark.parametrize("missing_fraction", [0.2, 0.8])
def test_slices_may_differ_in_units_by_twelve_orders(missing_fraction):
    parameters, units = build_parameters("full"), np.geomspace(1e-6, 1e6, 6)
    x = mask_cells(draw_on_support(parameters, 4), missing_fraction)
    factors = [*parameters.covariances[:2], parameters.covariances[2] * np.outer(units, units)]
    distribution, expected = (
        tn.TensorNormal(parameters.mean * units, factors, parameters.scale),
        compute_reference(parameters, x),
    )
    jacobian = (~np.isnan(x) * np.log(units)).sum(axis=(1, 2, 3))
    assert_close(distribution.logpdf(x * units) + jacobian, expected.logpdf)
    assert_close(distribution.condition(x * units).mean / units, expected.mean)
    assert_close(distribution.condition(x * units).std / units, expected.std)


@pytest.mark.parametrize("missing_fraction", [0.05, 0.9])
def test_a_long_ar1_mode_has_the_likelihood_of_a_markov_chain(missing_fraction):
    noise = np.random.default_rng(0).standard_normal(3000)
    x = mask_cells(np.convolve(noise, 0.9 ** np.arange(200), "valid"), missing_fraction)
    fit = tn.fit(x, mean="zero", covariance="ar1")
    rho, scale = fit.distribution.covariances[0][0, 1], fit.distribution.scale
    indices = np.flatnonzero(~np.isnan(x))
    coefficients = np.append(0, rho ** np.diff(indices))
    transitions = stats.norm(
        coefficients * np.roll(x[indices], 1), (scale * (1 - coefficients**2)) ** 0.5
    )
    assert rho == pytest.approx(0.9, abs=0.03)
    assert_close([fit.log_likelihood, fit.score(x)], transitions.logpdf(x[indices]).sum())


@pytest.mark.parametrize("fill_value", [0, -999, np.nan, np.inf])
def test_a_mask_is_the_same_as_nan(fill_value):
    parameters = build_parameters("full")
    x, distribution = mask_cells(draw_on_support(parameters, 3), 0.2), tn.TensorNormal(*parameters)
    masked = np.ma.array(np.nan_to_num(x, nan=fill_value), mask=np.isnan(x))
    assert_array_equal(distribution.logpdf(masked), distribution.logpdf(x))
    assert_array_equal(distribution.gradient(masked).mean, distribution.gradient(x).mean)
    assert_array_equal(
        distribution.condition(masked).sample(2, 0), distribution.condition(x).sample(2, 0)
    )


def test_labeled_data_with_missing_cells_is_aligned_by_name():
    parameters, x = dense.draw_parameters((4, 5)), dense.draw_labeled_data(6)
    x = x.copy(data=mask_cells(x.values, 0.3))
    distribution = tn.TensorNormal(
        x.isel(trial=0, drop=True).copy(data=parameters.mean), *parameters[1:]
    )
    transposed = x.isel(channel=[2, 0, 3, 1]).transpose("time", "trial", "channel")
    conditional, expected = (
        distribution.condition(transposed),
        compute_reference(parameters, x.values),
    )
    for actual, values in (conditional.mean, expected.mean), (conditional.std, expected.std):
        xr.testing.assert_allclose(actual.transpose(*x.dims).reindex_like(x), x.copy(data=values))
    xr.testing.assert_equal(
        conditional.sample(2, 0).isel(draw=1).where(transposed.notnull()), transposed
    )
    assert_close(distribution.logpdf(transposed), expected.logpdf)


def test_the_norm_check_is_exact_on_the_observed_cells():
    parameters = build_parameters("full")
    x = mask_cells(draw_on_support(parameters, 5), 0.3)
    norm, cell_count = compute_reference(parameters, x).norm.sum(), np.isfinite(x).sum()
    row = tn.diagnose(tn.TensorNormal(*parameters), x, n_simulations=19).table.loc["norm"]
    assert row["reference"] == "exact"
    assert_close([row["statistic"], row["p_value"]], [norm, stats.chi2.sf(norm, cell_count)])
