"""The checks on observed cells, against dense conditioning and separate fits."""

import re
from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.nonseparable.two_terms import Nugget
from tensornormal.diagnostics import conditioner as conditioner_module
from tensornormal.diagnostics import matching
from tensornormal.diagnostics.conditioner import Conditioner
from tensornormal.diagnostics.matching import FitMatcher
from tensornormal.estimation.model import Model
from tensornormal.estimation.optimizer import OptimizerOptions
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit

SHAPE = (4, 2, 3)
CELL_COUNT = 24
PARAMETERS = dense.draw_parameters(SHAPE)
SEPARABLE = tn.fit(dense.draw_observations(PARAMETERS, 40), 0, covariance="full").record.model
# Full factors nearly absorb a nugget, so its estimate is tested with AR(1) factors.
SMOOTH = dense.build_centered_parameters(*(dense.build_ar1(size, 0.8) for size in SHAPE))
SMOOTH_MODEL = tn.fit(dense.draw_observations(SMOOTH, 40), 0, covariance="ar1").record.model
COVARIANCES = {
    "separable": SEPARABLE.covariance,
    "nugget": replace(Nugget.extend(SMOOTH_MODEL.covariance), weights=(1.0, 0.2)),
}
AR1_PARAMETERS = dense.build_centered_parameters(*(dense.build_ar1(size, 0.6) for size in (6, 5)))


def hide_cells(x, fraction=0.3):
    return np.where(np.random.default_rng(7).random(x.shape) < fraction, np.nan, x)


def build_matrix(operator):
    return operator(np.eye(CELL_COUNT).reshape(-1, *SHAPE)).reshape(CELL_COUNT, -1).T


def compute_observed_precisions(matrix, missing_mask):
    """Return the inverse of each observation's observed block, padded with zeros."""
    precisions = np.zeros((len(missing_mask), *matrix.shape))
    for precision, mask in zip(precisions, missing_mask, strict=True):
        index = np.ix_(~mask.ravel(), ~mask.ravel())
        precision[index] = np.linalg.inv(matrix[index])
    return precisions


@pytest.mark.parametrize("chunk_cell_count", [50, 1 << 18])
@pytest.mark.parametrize("name", COVARIANCES)
def test_the_conditioner_matches_dense_conditioning(name, chunk_cell_count, monkeypatch):
    monkeypatch.setattr(conditioner_module, "CHUNK_CELL_COUNT", chunk_cell_count)
    covariance, rng = COVARIANCES[name], np.random.default_rng(0)
    missing_mask = rng.random((5, *SHAPE)) < 0.3
    missing_mask[1], missing_mask[2] = True, False
    conditioner, residuals = Conditioner(missing_mask, covariance), rng.normal(size=(2, 5, *SHAPE))
    matrix, standardizer = build_matrix(covariance.apply), build_matrix(covariance.standardize)
    precisions = compute_observed_precisions(matrix, missing_mask)

    expected = np.matvec(matrix @ precisions, residuals.reshape(2, 5, -1)).reshape(residuals.shape)
    assert_allclose(conditioner.fill_missing_cells(residuals), expected, atol=1e-9)
    assert_allclose(conditioner.fill_observation(3, residuals[0, 3]), expected[0, 3], atol=1e-9)
    diagonals = precisions.diagonal(0, 1, 2) * matrix.diagonal()
    assert_allclose(conditioner.precision_diagonal.reshape(5, -1), diagonals, atol=1e-9)
    projections = standardizer @ matrix @ precisions @ matrix @ standardizer.T
    variances = conditioner.whitened_variances.reshape(5, -1)
    assert_allclose(variances, projections.diagonal(0, 1, 2), atol=1e-9)
    gram = np.einsum("iabcdbf->acdf", projections.reshape(5, *SHAPE, *SHAPE)).reshape(12, 12)
    missing_gram, scaler, scaled_diagonal = conditioner.gram_moments[0, 2]
    assert_allclose(missing_gram, 5 * SHAPE[1] * np.eye(12) - gram, atol=1e-9)
    assert_allclose(scaler @ gram @ scaler.T, np.diag(scaled_diagonal), atol=1e-9)


@pytest.mark.parametrize("observation_count", [3, 12])
def test_the_statistics_match_a_dense_calculation(observation_count):
    distribution = tn.TensorNormal(*PARAMETERS)
    covariance = distribution.record.covariance
    x = hide_cells(dense.draw_observations(PARAMETERS, observation_count))
    matrix, standardizer = build_matrix(covariance.apply), build_matrix(covariance.standardize)
    precisions = compute_observed_precisions(matrix, np.isnan(x))
    rows = np.nan_to_num(x - PARAMETERS.mean).reshape(len(x), -1)
    products = np.matvec(precisions, rows)
    products /= np.sqrt(np.vdot(products, rows) / np.isfinite(x).sum())
    diagonals, whitened = precisions.diagonal(0, 1, 2), products @ matrix @ standardizer.T
    variances = (standardizer @ matrix @ precisions @ matrix @ standardizer.T).diagonal(0, 1, 2)
    hermite = whitened**4 - 6 * variances * whitened**2 + 3 * variances**2
    excess = (whitened**2 - variances).sum(axis=0)
    expected = {
        "nugget": (products**2 @ matrix.diagonal()).sum() / (diagonals @ matrix.diagonal()).sum(),
        "cell": (abs(products[diagonals > 0]) / np.sqrt(diagonals[diagonals > 0])).max(),
        "tails": 3 + hermite.sum() / (variances**4).sum(),
        "cell_variance": excess @ excess / (2 * (variances**2).sum()),
    }
    table = tn.diagnose(distribution, x, 19).table
    assert table.statistic[[*expected]].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("name", COVARIANCES)
def test_matched_data_has_the_model_as_its_fit(name, monkeypatch):
    monkeypatch.setattr(matching, "REMAINING_FRACTION", 1e-6)
    monkeypatch.setattr(matching, "MAX_ITERATION_COUNT", 60)
    model, rng = Model(SEPARABLE.mean, COVARIANCES[name]), np.random.default_rng(0)
    missing_mask = rng.random((40, *SHAPE)) < 0.3
    residuals = model.covariance.colorize(rng.normal(size=(2, *missing_mask.shape)))
    filled = FitMatcher(model, Conditioner(missing_mask, model.covariance)).match_fit(residuals)
    data = np.where(missing_mask, np.nan, filled[1] + model.mean.get_values())
    refit = repeat_fit(create_problem(data), model, OptimizerOptions(1e-7)).model
    assert_allclose(refit.mean.get_values(), model.mean.get_values(), atol=0.01)
    relative = build_matrix(lambda x: model.covariance.solve(refit.covariance.apply(x)))
    assert_allclose(np.linalg.eigvals(relative), 1, atol=0.02)


def test_held_out_residuals_acquire_the_error_of_the_fit():
    model = tn.fit(dense.draw_observations(AR1_PARAMETERS, 10), 0, covariance="ar1").record.model
    fixed = tn.TensorNormal(*AR1_PARAMETERS).record.covariance
    rng = np.random.default_rng(0)
    missing_mask = rng.random((10, 6, 5)) < 0.3
    residuals = fixed.colorize(rng.normal(size=(1, 10, 6, 5)))
    model = Model(model.mean.shift_to_zero(), model.covariance)
    conditioner = Conditioner(missing_mask, model.covariance)
    matcher = FitMatcher(model, conditioner, residuals.copy(), model.mean)
    filled = matcher.match_fit(residuals)
    assert_allclose(matcher.held_out[:, ~missing_mask], filled[:, ~missing_mask], atol=1e-9)


def test_the_expected_norm_of_held_out_data_allows_for_the_training_pattern():
    """The first slice is observed twice, so its mean adds 1/2 of the variance, and others 1/20."""
    x, new_data = np.random.default_rng(0).normal(size=(2, 20, 4, 5))
    x[2:, 0] = np.nan
    fit = tn.fit(x, 0, covariance="identity", scale=1.0)
    row = tn.diagnose(fit, new_data, 399).table.loc["norm"]
    assert row.expected == pytest.approx(new_data.size * (1 + (1 / 2 + 3 / 20) / 4), rel=0.02)


@pytest.mark.parametrize("fraction", [0.005, 0.3])
def test_the_statistics_do_not_depend_on_the_seed(fraction):
    x = hide_cells(dense.draw_observations(AR1_PARAMETERS, 30), fraction)
    fit = tn.fit(x, 0, covariance="full")
    names = ["separability", "nugget", "cell_variance", "tails", "observation", "cell", "serial"]
    first, second = (tn.diagnose(fit, None, 19, seed).table.statistic[names] for seed in (0, 1))
    assert_allclose(first, second, rtol=0, equal_nan=False)


def test_the_statistics_do_not_depend_on_the_order_of_slices():
    x = hide_cells(dense.draw_observations(AR1_PARAMETERS, 30))
    first, second = (
        tn.diagnose(tn.fit(data, 0, covariance="full"), None, 19).table.statistic
        for data in (x, x[::-1, [3, 0, 5, 1, 4, 2]])
    )
    names = ["separability", "nugget", "cell_variance", "tails", "observation", "cell", "serial"]
    assert_allclose(first[names], second[names], rtol=1e-3, equal_nan=False)


@pytest.mark.parametrize("fraction", [0.0, 0.3])
def test_dependent_observations_are_reported_with_the_clusters_option(fraction):
    subjects, trials = (dense.draw_observations(AR1_PARAMETERS, n, seed=n) for n in (10, 60))
    x = hide_cells(subjects.repeat(6, axis=0) * 0.75 + trials, fraction)
    checks = tn.diagnose(tn.fit(x, 0, covariance="ar1"), n_simulations=199)
    (finding,) = (text for text in checks.findings if "observations are not independent" in text)
    assert "clusters=" in finding
    # Five of six neighbors share a subject, whose effect has 0.36 of the variance.
    assert float(re.search(r"correlate (\d\.\d+)", finding)[1]) == pytest.approx(0.28, abs=0.06)


def test_a_cell_outlier_is_sized_by_its_observed_neighbors():
    x = hide_cells(dense.draw_observations(AR1_PARAMETERS, 30))
    x[4, 2, 2] = 12.0
    checks = tn.diagnose(tn.TensorNormal(*AR1_PARAMETERS), x, 99)
    matrix = np.kron(*AR1_PARAMETERS.covariances)
    precision = compute_observed_precisions(matrix, np.isnan(x))[4, 12]
    (size,) = checks.outliers.query("kind == 'cell'")["size"]
    assert size == pytest.approx(precision @ np.nan_to_num(x[4]).ravel() / precision[12])
