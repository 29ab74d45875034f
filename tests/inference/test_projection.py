"""Scores of new samples on fitted loadings, and the test of whether they fit."""

from functools import reduce

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import nnls

import tensornormal as tn
from tensornormal.inference import projection as projection_module

SHAPE, RANK, NOISE = (11, 8), 3, 0.02
DIMS = ("sample", "emission", "excitation")


def build_peaks(size, centers):
    return np.exp(-(((np.linspace(0, 1, size)[:, None] - centers) / 0.25) ** 2))


LOADINGS = build_peaks(SHAPE[0], [0.1, 0.5, 0.9]), build_peaks(SHAPE[1], [0.6, 0.9, 0.1])


def build_ar1(size, rho):
    return rho ** abs(np.subtract.outer(np.arange(size), np.arange(size)))


def draw_samples(count, seed=0, missing_fraction=0.0, rho=0.0):
    """Return data and its noiseless signal. A third of the scores are zero."""
    rng = np.random.default_rng(seed)
    scores = (rng.random((count, RANK)) * [3, 2, 1.5] - 0.5).clip(0)
    signal = np.einsum("ir,jr,kr->ijk", scores, *LOADINGS)
    noise = np.linalg.cholesky(build_ar1(SHAPE[0], rho)) @ rng.normal(size=signal.shape)
    data = signal + NOISE * noise
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data), signal


def label_samples(data, prefix="s"):
    coords = {
        "sample": [f"{prefix}{index}" for index in range(len(data))],
        "emission": 300 + 10 * np.arange(SHAPE[0]),
        "excitation": 250 + 5 * np.arange(SHAPE[1]),
    }
    return xr.DataArray(data, coords, DIMS)


def fit_cp(data, covariance="identity", **options):
    return tn.fit(data, mean=tn.CP(RANK, **options), covariance=covariance)


def get_scores(fit, mode=0):
    return np.asarray(fit.mean_model.factors[mode] * fit.mean_model.weights)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("covariance", ["identity", ["identity", "ar1", "diagonal"]])
def test_scores_and_errors_match_dense_least_squares(covariance, nonnegative, monkeypatch):
    monkeypatch.setattr(projection_module, "MAX_BLOCK_SIZE", 1000)
    fit = fit_cp(draw_samples(15, rho=0.6)[0], covariance, nonnegative=nonnegative)
    new_data, _ = draw_samples(8, 1, 0.3, rho=0.6)
    new_data[[2, 5]] = draw_samples(2, 2)[0]
    projection = fit.project_samples(new_data)
    design = np.einsum("jr,kr->jkr", *fit.mean_model.factors[1:]).reshape(-1, RANK)
    matrix = reduce(np.kron, fit.distribution.covariances[1:])
    for index, sample in enumerate(new_data.reshape(8, -1)):
        mask = ~np.isnan(sample)
        whitener = np.linalg.inv(np.linalg.cholesky(matrix[np.ix_(mask, mask)]))
        left, right = whitener @ design[mask], whitener @ sample[mask]
        expected = nnls(left, right)[0] if nonnegative else np.linalg.lstsq(left, right)[0]
        variance = ((right - left @ expected) ** 2).sum() / (mask.sum() - RANK)
        errors = np.sqrt(variance * np.linalg.inv(left.T @ left).diagonal())
        np.testing.assert_allclose(projection.scores[index], expected, atol=1e-8)
        np.testing.assert_allclose(projection.standard_errors[index], errors, rtol=1e-6)
        np.testing.assert_allclose(projection.fitted[index].ravel(), design @ expected, atol=1e-8)
    assert (projection.scores.min() == 0) == nonnegative


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("covariance", ["auto", "identity", ["identity", "ar1", "diagonal"]])
@pytest.mark.parametrize("mean", [tn.CP(3), tn.CP(3, nonnegative=True), tn.Tucker((3, 3, 2))])
def test_training_samples_get_their_fitted_values(mean, covariance, missing_fraction):
    data, _ = draw_samples(12, 0, missing_fraction, rho=0.5)
    fit = tn.fit(data, mean=mean, covariance=covariance)
    np.testing.assert_allclose(fit.project_samples(data).fitted, fit.fitted, atol=1e-4)


def test_a_two_stage_fit_has_the_metric_of_its_components_and_sandwich_errors():
    data, _ = draw_samples(41)
    rng = np.random.default_rng(1)
    data = data + 0.03 * rng.normal(size=(41, SHAPE[0], 1)) * rng.normal(size=SHAPE[1])
    fit, sample = fit_cp(data[1:], "auto"), data[0].copy()
    assert fit.record.model.is_two_stage
    np.testing.assert_allclose(fit.project_samples(data[1:]).scores, get_scores(fit), atol=1e-4)

    sample[2:4, 3:] = np.nan
    mask, model = ~np.isnan(sample).ravel(), fit.record.model
    metric, noise = (
        reduce(np.kron, [x.build_matrix() for x in covariance.factors[1:]])[np.ix_(mask, mask)]
        for covariance in (model.first_stage.covariance, model.covariance)
    )
    design = np.einsum("jr,kr->jkr", *fit.mean_model.factors[1:]).reshape(-1, RANK)[mask]
    precision = np.linalg.inv(metric)
    estimator = np.linalg.solve(design.T @ precision @ design, design.T @ precision)
    form, values = precision - precision @ design @ estimator, sample.ravel()[mask]
    scale = values @ form @ values / np.trace(form @ noise)
    expected = np.sqrt(scale * (estimator @ noise @ estimator.T).diagonal())
    np.testing.assert_allclose(fit.project_samples(sample).standard_errors, expected, rtol=1e-6)


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_training_slices_of_any_mode_get_their_scores(mode):
    fit = fit_cp(data := draw_samples(12)[0])
    projection = fit.project_samples(data, mode)
    np.testing.assert_allclose(projection.scores, get_scores(fit, mode), atol=1e-4)
    np.testing.assert_allclose(projection.fitted, fit.fitted, atol=1e-4)
    assert np.all(projection.p_values > 0.001)


def test_tucker_scores_are_the_loadings_times_the_norms_of_the_core():
    data, _ = draw_samples(12)
    fit = tn.fit(data, mean=tn.Tucker((3, 3, 2)), covariance="identity")
    expected = fit.mean_model.factors[0] * np.linalg.norm(fit.mean_model.core, axis=(1, 2))
    np.testing.assert_allclose(fit.project_samples(data).scores, expected, atol=1e-4)


def test_labeled_data_is_aligned_and_one_sample_has_no_sample_axis():
    fit = fit_cp(label_samples(draw_samples(12)[0]).transpose("emission", "sample", ...))
    new_data = label_samples(draw_samples(4, 1, 0.1)[0], "new")
    expected = fit.project_samples(new_data, mode="sample")
    assert expected.scores.dims == ("sample", "component")
    shuffled = new_data.transpose(*DIMS[::-1]).isel(emission=slice(None, None, -1))
    actual = fit.project_samples(shuffled)
    xr.testing.assert_allclose(actual.scores, expected.scores)
    xr.testing.assert_allclose(actual.p_values, expected.p_values)
    xr.testing.assert_allclose(
        actual.fitted,
        expected.fitted.broadcast_like(shuffled)
        .sel(emission=shuffled.emission)
        .transpose(*shuffled.dims),
    )
    single = fit.project_samples(shuffled.sel(sample="new2"))
    xr.testing.assert_allclose(single.scores, expected.scores.sel(sample="new2"))
    assert single.p_values == pytest.approx(float(expected.p_values[2]))
    assert "new2" in actual.summary()
    with pytest.raises(tn.InputError, match="unknown labels 301"):
        fit.project_samples(new_data.assign_coords(emission=new_data.emission + 1))


def test_results_do_not_depend_on_units_or_on_the_order_of_training_samples():
    data, new_data = draw_samples(25)[0], draw_samples(6, 1, 0.2)[0]
    covariance = ["identity", "diagonal", "identity"]
    expected = fit_cp(data, covariance).project_samples(new_data)
    for unit in 1e-150, 1e150:
        actual = fit_cp(data[::-1] * unit, covariance).project_samples(new_data * unit)
        np.testing.assert_allclose(actual.scores / unit, expected.scores, atol=1e-3)
        np.testing.assert_allclose(actual.standard_errors / unit, expected.standard_errors, 1e-2)
        np.testing.assert_allclose(actual.p_values, expected.p_values, atol=1e-2)


def test_too_few_observed_cells_give_nan_for_that_sample_only():
    fit, new_data = fit_cp(draw_samples(12)[0]), draw_samples(4, 1)[0]
    expected = fit.project_samples(new_data[3])
    for index, cells in enumerate([[], [3, 50], [3, 50, 80]]):
        new_data[index].flat[np.setdiff1d(range(new_data[0].size), cells)] = np.nan
    projection = fit.project_samples(new_data)
    assert np.isnan(projection.scores).all(axis=1).tolist() == [True, True, False, False]
    assert np.isnan(projection.standard_errors).any(axis=1).tolist() == [True, True, True, False]
    assert np.isnan(projection.p_values).tolist() == [True, True, True, False]
    np.testing.assert_allclose(projection.fitted[:2], new_data[:2])
    np.testing.assert_allclose(projection.scores[3], expected.scores)
    assert "Too few cells are observed in sample 0, 1." in " ".join(projection.notes)


def test_slices_that_the_fit_has_not_observed_are_ignored():
    data, new_data = draw_samples(12)[0], draw_samples(3, 1)[0]
    data[:, 4] = data[7] = np.nan
    actual = fit_cp(data).project_samples(new_data)
    expected = fit_cp(np.delete(np.delete(data, 4, 1), 7, 0)).project_samples(
        np.delete(new_data, 4, 1)
    )
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(actual.p_values, expected.p_values, atol=0.03)
    assert np.isnan(actual.fitted[:, 4]).all()


def test_a_note_names_cells_that_no_training_sample_has_observed():
    data, _ = draw_samples(12)
    data[:, 0, :2] = np.nan
    projection = fit_cp(data).project_samples(draw_samples(1, 1)[0])
    assert "2 cells that no training sample" in " ".join(projection.notes)


def test_an_exact_fit_accepts_exact_samples_and_rejects_noisy_ones():
    fit, (noisy, exact) = fit_cp(draw_samples(12)[1]), draw_samples(3, 1)
    assert np.all(fit.project_samples(exact).p_values > 0.4)
    assert np.all(fit.project_samples(noisy).p_values < 1e-6)


@pytest.mark.parametrize("missing_fraction", [0, 0.5])
def test_the_level_and_the_coverage_hold_under_a_true_model(missing_fraction):
    rejections, coverages = [], []
    for seed in range(20):
        fit = fit_cp(draw_samples(20, seed)[0])
        new_data, signal = draw_samples(100, 100 + seed, missing_fraction)
        projection = fit.project_samples(new_data)
        errors = projection.scores - fit.project_samples(signal).scores
        rejections.append(projection.p_values <= 0.05)
        coverages.append(abs(errors) < 1.96 * projection.standard_errors)
    assert 0.03 <= np.mean(rejections) <= 0.07
    assert 0.93 <= np.mean(coverages) <= 0.97


def test_the_level_holds_if_samples_differ_in_their_noise():
    p_values = []
    for seed in range(10):
        data, signal = draw_samples(400, seed)
        deviations = np.random.default_rng(100 + seed).lognormal(0, 0.5, (400, 1, 1))
        data = signal + (data - signal) * deviations
        p_values.append(fit_cp(data[:100]).project_samples(data[100:]).p_values)
    assert 0.03 <= np.mean(np.array(p_values) <= 0.05) <= 0.07


@pytest.mark.parametrize("count", [5, 20])
def test_an_unmodeled_analyte_is_detected(count):
    analyte = 0.4 * np.outer(build_peaks(SHAPE[0], [0.3]), build_peaks(SHAPE[1], [0.3]))
    projection = fit_cp(draw_samples(count)[0]).project_samples(draw_samples(9, 1)[0] + analyte)
    assert projection.p_values.max() < 0.01


@pytest.mark.parametrize("data", [True, False])
def test_a_loaded_fit_gives_the_same_results(data, tmp_path):
    fit = fit_cp(label_samples(draw_samples(12, 0, 0.1)[0]), "auto", nonnegative=True)
    fit.save(tmp_path / "fit.tn", data=data)
    tn.load(tmp_path / "fit.tn").save(tmp_path / "copy.tn")
    loaded, new_data = tn.load(tmp_path / "copy.tn"), label_samples(draw_samples(4, 1, 0.1)[0])
    assert loaded.explained_variance_ratio == fit.explained_variance_ratio
    xr.testing.assert_allclose(loaded.component_variance_ratios, fit.component_variance_ratios)
    for name in "scores", "standard_errors", "fitted", "p_values":
        xr.testing.assert_allclose(
            *(getattr(source.project_samples(new_data), name) for source in (loaded, fit))
        )
    other = loaded.project_samples(fit.fitted, "emission")
    assert np.isfinite(other.p_values).all() == data
    assert ("saved without its data" in other.notes[0]) != data


@pytest.mark.parametrize("method", ["score", "impute"])
def test_the_error_for_unknown_labels_suggests_projection(method):
    fit = fit_cp(label_samples(draw_samples(6)[0]))
    with pytest.raises(tn.InputError, match=r"unknown labels new0.*project_samples"):
        getattr(fit, method)(label_samples(draw_samples(2)[0], "new"))


def test_fits_without_scores_are_refused():
    data = label_samples(draw_samples(6)[0])
    with pytest.raises(tn.InputError, match="the free mean has none"):
        tn.fit(data, "sample", covariance="identity").project_samples(data)
    with pytest.raises(tn.InputError, match="All observations share"):
        tn.fit(data, "sample", tn.CP(1), "identity").project_samples(data, "sample")


def test_replicates_of_a_low_rank_tensor_are_projected_along_a_mode():
    _, signal = draw_samples(12)
    data = signal + NOISE * np.random.default_rng(0).normal(size=(4, *signal.shape))
    fit = tn.fit(data, 0, tn.CP(RANK), "identity")
    projection = fit.project_samples(data)
    np.testing.assert_allclose(projection.scores.mean(axis=0), get_scores(fit), atol=1e-4)
    assert 0.3 < projection.p_values.mean() < 0.7


def test_projected_samples_of_dorrit_predict_the_concentrations(real_data):
    data = real_data("dorrit")
    data = data.isel(sample=~data.owner_excluded.values.astype(bool))
    reference = tn.fit(data, mean=tn.CP(4, nonnegative=True), covariance="identity")
    scores = reference.project_samples(data).scores
    for name in (name for name in data.coords if name.startswith("conc_")):
        assert xr.corr(scores, data[name], "sample").max() > 0.96
