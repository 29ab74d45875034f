"""The uncertainty of imputations: exact for a distribution, calibrated for a fit."""

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tensornormal as tn
from tensornormal.inference import held_out_errors
from tensornormal.inference.error_distribution import ErrorDistribution

SHAPE = (4, 5)
FACTORS = [dense.build_ar1(4, 0.5), dense.build_ar1(5, 0.7)]
NOISE = tn.TensorNormal(np.zeros(SHAPE), FACTORS)


def hide_cells(data, fraction=0.1, seed=0):
    return np.where(np.random.default_rng(seed).random(data.shape) < fraction, np.nan, data)


def compute_coverage(conditional, truth, incomplete, level=0.95):
    lower, upper = conditional.interval(level)
    return ((lower <= truth) & (truth <= upper))[np.isnan(incomplete)].mean()


def load_without_data(fit, directory):
    fit.save(directory / "fit.tnfit", data=False)
    return tn.load(directory / "fit.tnfit")


@pytest.fixture
def refit_data(monkeypatch):
    """The data of each refit."""
    arrays, create_problem = [], held_out_errors.create_problem
    monkeypatch.setattr(
        held_out_errors, "create_problem", lambda data: arrays.append(data) or create_problem(data)
    )
    return arrays


@pytest.mark.parametrize("df", [0.5, 3, np.inf])
def test_interval_of_a_distribution_has_the_exact_quantiles(df):
    data = hide_cells(NOISE.sample(3, rng=0), 0.3)
    data[2] = np.nan
    distribution = NOISE if df == np.inf else tn.TensorT(np.zeros(SHAPE), FACTORS, df=df)
    bounds = np.reshape(distribution.condition(data).interval(0.9), (2, 3, -1))
    matrix = np.kron(*FACTORS)
    for index, row in enumerate(data.reshape(3, -1)):
        mask = ~np.isnan(row)
        precision = np.linalg.inv(matrix[np.ix_(mask, mask)])
        weights = matrix[~mask][:, mask] @ precision
        variances = np.diag(matrix[~mask][:, ~mask] - weights @ matrix[mask][:, ~mask])
        if df < np.inf:
            variances = variances * (df + row[mask] @ precision @ row[mask]) / (df + mask.sum())
        expected = stats.t.interval(0.9, df + mask.sum(), weights @ row[mask], np.sqrt(variances))
        assert_allclose(bounds[:, index, ~mask], expected)
        assert_array_equal(bounds[:, index, mask], [row[mask]] * 2)


@pytest.mark.parametrize("level", [0, 1, 95, np.nan, "high"])
def test_interval_rejects_an_invalid_level(level):
    with pytest.raises(tn.InputError, match="level"):
        NOISE.condition(np.zeros(SHAPE)).interval(level)


def test_intervals_are_labeled_and_nested():
    data = dense.draw_labeled_data()
    data = data.copy(data=hide_cells(data.values))
    conditional = tn.fit(data, "trial").impute()
    previous = conditional.mean
    for level in 0.01, 0.5, 0.95, 0.999, 1 - 1e-9:
        lower, upper = conditional.interval(level)
        xr.testing.assert_allclose((lower + upper) / 2, conditional.mean)
        xr.testing.assert_equal(upper > previous, data.isnull())
        previous = upper


def test_only_the_uncertainty_refits_and_only_once(refit_data):
    data = hide_cells(NOISE.sample(20, rng=0))
    fit = tn.fit(data, 0)
    conditional = fit.impute()
    assert_array_equal(conditional.mean, fit.distribution.condition(data).mean)
    assert not refit_data
    conditional.interval(), conditional.sample(1, rng=0)
    assert len(refit_data) == held_out_errors.FOLD_COUNT
    assert_array_equal(conditional.std, fit.impute().std)


def test_complete_data_needs_no_refit(refit_data):
    data = NOISE.sample(20, rng=0)
    conditional = tn.fit(data, 0).impute()
    assert_array_equal(conditional.std, 0)
    assert_array_equal(conditional.interval(), [data, data])
    assert_array_equal(conditional.sample(1, rng=0)[0], data)
    assert not refit_data


def test_folds_keep_clusters_whole(refit_data):
    data, clusters = NOISE.sample(18, rng=0), np.arange(18) % 6
    tn.fit(data, 0, clusters=clusters).impute(hide_cells(data)).interval()
    for cluster, training_data in zip(range(6), refit_data, strict=True):
        assert_array_equal(training_data, data[clusters != cluster])


@pytest.mark.parametrize(("has_data", "min_coverage"), [(True, 0.92), (False, 0.89)])
def test_intervals_cover_with_six_observations(has_data, min_coverage, tmp_path):
    truth = NOISE.sample(500, rng=0)
    incomplete, coverages = hide_cells(truth), []
    for seed in range(1, 26):
        fit = tn.fit(NOISE.sample(6, rng=seed), 0, covariance="full")
        fit = fit if has_data else load_without_data(fit, tmp_path)
        conditionals = fit.impute(incomplete), fit.distribution.condition(incomplete)
        coverages.append([compute_coverage(x, truth, incomplete) for x in conditionals])
    calibrated, plug_in = np.mean(coverages, axis=0)
    assert min_coverage < calibrated < 0.98
    assert plug_in < 0.87


def test_std_approaches_that_of_the_true_model():
    data = hide_cells(NOISE.sample(1000, rng=0))
    assert_allclose(tn.fit(data, 0).impute().std, NOISE.condition(data).std, rtol=0.12)


@pytest.mark.parametrize("family", ["normal", "t"])
def test_interval_follows_the_shape_of_the_errors(family):
    truth = np.random.default_rng(1).uniform(-1, 1, (300, *SHAPE))
    incomplete = hide_cells(truth, 0.2)
    conditional = tn.fit(incomplete, 0, covariance="identity", family=family).impute()
    for level in 0.5, 0.95:
        coverage = compute_coverage(conditional, truth, incomplete, level)
        assert coverage == pytest.approx(level, abs=0.035)


@pytest.mark.parametrize("sample_dim", [0, None])
def test_std_follows_slice_variances_that_the_model_lacks(sample_dim):
    deviations = np.array([1, 1, 1, 4.0])[:, None]
    data = hide_cells(np.random.default_rng(0).normal(size=(200, *SHAPE)) * deviations)
    std = tn.fit(data, sample_dim, "constant", "identity").impute().std
    assert_allclose(std.mean(axis=(0, 2), where=np.isnan(data)), deviations[:, 0], rtol=0.2)


def test_analytic_allowance_has_the_leverage_of_each_observation(tmp_path):
    rng, new_data = np.random.default_rng(0), np.full((2, *SHAPE), np.nan)
    data, covariates = NOISE.sample(12, rng=0), rng.normal(size=(12, 1))
    fit = load_without_data(tn.fit(data, 0, tn.Regression(covariates), "identity"), tmp_path)
    design, new_design = np.insert(covariates, 0, 1, axis=1), np.array([[1, 0.0], [1, 5.0]])
    leverages = np.diag(new_design @ np.linalg.inv(design.T @ design) @ new_design.T)
    variance = ((data - fit.fitted) ** 2).sum() / 200
    expected = stats.t(200, scale=np.sqrt(variance * (1 + leverages))).std()
    assert_allclose(fit.impute(new_data, new_design[:, 1:]).std[:, 0, 0], expected)

    data[0, 0, 0] = np.nan
    groups = np.repeat([0, 1], [3, 9])
    fit = load_without_data(tn.fit(data, 0, tn.Groups(groups), "identity"), tmp_path)
    variances = fit.impute(new_data, [0, 1]).std[:, 0, :2] ** 2
    expected = 1 + 1 / np.array([[2, 3], [9, 9]])
    assert_allclose(variances / variances[1, 1], expected / expected[1, 1])


@pytest.mark.parametrize("family", ["normal", "t"])
def test_draws_match_std_and_share_the_error_of_the_mean(family):
    data = NOISE.sample(6, rng=0)
    new_data = NOISE.sample(2, rng=1)
    new_data[:, 0, :2] = np.nan
    conditional = tn.fit(data, 0, covariance="ar1", family=family).impute(new_data)
    draws = conditional.sample(4000, rng=0)
    assert_allclose(draws.std(axis=0), conditional.std, rtol=0.05, atol=1e-9)
    assert_allclose(draws.mean(axis=0), conditional.mean, atol=0.06)
    assert np.corrcoef(draws[:, :, 0, 0].T)[0, 1] == pytest.approx(1 / 7, abs=0.05)


def test_one_tensor_includes_the_error_of_its_loadings():
    rng = np.random.default_rng(0)
    signal = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 10, 3)))
    truth = signal + 0.2 * rng.normal(size=signal.shape)
    incomplete = hide_cells(truth, 0.7)
    fit = tn.fit(incomplete, mean=tn.CP(3), covariance="identity")
    conditional, mask = fit.impute(), np.isnan(incomplete)
    assert 0.91 < compute_coverage(conditional, truth, incomplete) < 0.99
    assert (abs(truth - conditional.mean)[mask] < 1.96 * fit.distribution.scale**0.5).mean() < 0.85


@pytest.mark.parametrize("count", [2, 3])
def test_very_few_observations_give_finite_intervals(count):
    fit = tn.fit(NOISE.sample(count, rng=0), 0, covariance="ar1")
    assert np.isfinite(fit.impute(hide_cells(NOISE.sample(1, rng=1)[0], 0.3)).interval()).all()


def test_external_mean_is_not_refitted():
    data = NOISE.sample(20, rng=0)
    fit = tn.fit(hide_cells(data), mean=tn.External(0.1 * data), covariance="identity")
    assert_array_equal(fit.impute().std > 0, np.isnan(hide_cells(data)))


def test_the_errors_of_a_fold_are_relative_to_the_level_of_the_other_folds():
    count, levels = 4000, np.array([1, 1, 1, 1, 3.0])
    values = stats.halfnorm.ppf((np.arange(count) + 0.5) / count)
    categories = np.zeros((1, count), int)
    folds = [
        held_out_errors.HeldOutErrors(level * values, np.arange(count) + index * count, categories)
        for index, level in enumerate(levels)
    ]
    distribution = ErrorDistribution.from_folds(folds, categories[:, :1])
    ratios = levels / ((levels.sum() - levels) / 4)
    expected = levels.mean() * np.quantile(np.outer(ratios, values), 0.95)
    assert_allclose(
        distribution.multipliers * distribution.compute_quantile(0.95, np.inf), expected, rtol=0.01
    )


def test_extreme_errors_in_one_slice_leave_the_std_of_the_others_unchanged():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((3000, 4, 5))
    data[:, 0] *= np.where(rng.random((3000, 5)) < 0.02, 50, 0.1)  # like rainfall
    incomplete = hide_cells(data, 0.2)
    imputed = tn.fit(incomplete, 0, covariance="diagonal").impute()
    std = np.nanmean(np.where(np.isnan(incomplete), imputed.std, np.nan), axis=(0, 2))
    assert_allclose(std[1:], 1, rtol=0.1)
    assert_allclose(std[0], data[:, 0].std(), rtol=0.3)
