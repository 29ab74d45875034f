"""Standard errors of linear means. `benchmarks/standard_errors.py` measures their coverage."""

import pickle
import re

import dask.array as da
import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tensornormal as tn
from tensornormal.inference.sandwich import (
    compute_incomplete_sandwich,
    compute_sandwich,
    moderate_variances,
)
from tensornormal.means.results import CellDesign

COUNT, SHAPE = 12, (3, 2)
CLUSTERS = np.array([0, 1, 2, 0, 1, 2, 3, 3, 4, 4, 4, 5])


def draw_data(count=COUNT):
    return np.random.default_rng(0).normal(size=(count, *SHAPE))


def compute_dense_cr2(design, values, clusters):
    """Return the variance and the degrees of freedom of each coefficient."""
    solver = np.linalg.pinv(design)
    annihilator, vectors = np.eye(len(design)) - design @ solver, []
    for cluster in np.unique(clusters):
        rows = clusters == cluster
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        root = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
        vectors.append(solver[:, rows] @ root @ annihilator[rows])
    vectors = np.swapaxes(vectors, 0, 1)
    eigenvalues = np.linalg.eigvalsh(vectors @ vectors.mT)
    return ((vectors @ values) ** 2).sum(1), eigenvalues.sum(1) ** 2 / (eigenvalues**2).sum(1)


@pytest.mark.parametrize("clusters", [None, CLUSTERS])
@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_the_sandwich_matches_a_dense_computation(clusters, missing_fraction):
    rng = np.random.default_rng(1)
    regressors, weights = rng.normal(size=(COUNT, 2)), rng.uniform(0.5, 2, COUNT)
    data, roots = rng.normal(size=(COUNT, 4)), np.sqrt(weights)[:, None]
    design = CellDesign(slice(None), regressors, np.eye(2))
    if missing_fraction:
        data[rng.random(data.shape) < missing_fraction] = np.nan
        sandwich = compute_incomplete_sandwich(design, data, weights, clusters)
    else:
        fitted = regressors @ np.linalg.lstsq(regressors * roots, data * roots)[0]
        sandwich = compute_sandwich(design, data, fitted, weights, clusters)
    labels = np.arange(COUNT) if clusters is None else clusters
    for cell, values in enumerate((data * roots).T):
        rows = ~np.isnan(values)
        expected = compute_dense_cr2((regressors * roots)[rows], values[rows], labels[rows])
        assert_allclose([sandwich.variances[:, cell], sandwich.df[:, cell]], expected)


def test_a_variance_for_each_cell_gives_welch_standard_errors():
    groups = np.arange(COUNT) % 3 == 0
    data = draw_data().reshape(COUNT, -1)
    model = tn.fit(data, 0, tn.Regression(groups * 1.0), "diagonal").mean_model
    assert_allclose(model.standard_errors[0], stats.sem(data[~groups]), rtol=0.25)
    model = tn.fit(data, 0, covariance="diagonal").mean_model
    assert_allclose(model.standard_errors, stats.sem(data))
    assert_allclose(model.degrees_of_freedom, COUNT - 1)


@pytest.mark.parametrize("df", [1, 3, 6, 18, 100])
def test_moderation_bounds_the_level_of_a_cell_with_a_large_variance(df):
    ratios = np.append(np.ones(10_000), 1e6)
    moderated, moderated_df = moderate_variances(ratios, np.full(len(ratios), float(df)), np.inf)
    limit = stats.t.ppf(0.975, moderated_df[-1]) * np.sqrt(moderated[-1] / ratios[-1])
    assert 0.05 < 2 * stats.t.sf(limit, df) < 0.105


@pytest.mark.parametrize("count", [COUNT, 200])
@pytest.mark.parametrize("varies", [False, True])
def test_a_constant_mean_has_the_standard_error_of_the_cluster_averages(count, varies):
    data, cluster_count = draw_data(count), 4
    mean = tn.Linear(np.ones((count, *SHAPE, 1))) if varies else "constant"
    model = tn.fit(data, 0, mean, "identity", clusters=np.arange(count) % cluster_count).mean_model
    averages = data.reshape(-1, cluster_count, 6).mean(axis=(0, 2))
    assert model.error_method == ("jackknife" if varies else "sandwich")
    assert_allclose(model.standard_errors, stats.sem(averages), rtol=0.02)
    assert_allclose(model.degrees_of_freedom, cluster_count - 1)


def test_a_group_of_one_observation_uses_the_model_and_one_of_one_cluster_is_nan():
    groups = tn.Groups(CLUSTERS == 5)
    fit = tn.fit(draw_data(), 0, groups, "identity")
    expected = np.sqrt(fit.distribution.scale * COUNT / (COUNT - 2))
    assert_allclose(fit.mean_model.standard_errors[1], expected)
    errors = tn.fit(draw_data(), 0, groups, clusters=CLUSTERS).mean_model.standard_errors
    assert np.isfinite(errors[0]).all()
    assert np.isnan(errors[1]).all()


def test_one_tensor_of_white_noise_has_the_t_interval():
    data = draw_data(1)[0]
    model = tn.fit(data, None, "constant", "identity").mean_model
    assert model.error_method == "model"
    assert_allclose(model.standard_errors, stats.sem(data, axis=None))
    assert_allclose(model.degrees_of_freedom, data.size - 1)


def test_the_t_family_limits_the_effect_of_an_outlier():
    data = draw_data(40)
    expected = tn.fit(data, 0).mean_model.standard_errors
    data[0] *= 1000
    assert_allclose(tn.fit(data, 0, family="t").mean_model.standard_errors, expected, rtol=0.3)


@pytest.mark.parametrize("mean", ["free", tn.Additive()])
@pytest.mark.parametrize("clusters", [None, CLUSTERS])
def test_chunked_data_and_saved_fits_give_the_same_errors(tmp_path, mean, clusters):
    fit = tn.fit(draw_data(), 0, mean, "ar1", clusters=clusters)
    chunked = tn.fit(da.from_array(draw_data(), (5, 3, 2)), 0, mean, "ar1", clusters=clusters)
    chunked.save(tmp_path / "first", data=False)
    tn.load(tmp_path / "first").save(tmp_path / "second")
    for model in (
        tn.load(tmp_path / "second").mean_model,
        pickle.loads(pickle.dumps(fit.mean_model)),
    ):
        assert_allclose(model.standard_errors, fit.mean_model.standard_errors, rtol=1e-2)
        assert_allclose(model.degrees_of_freedom, fit.mean_model.degrees_of_freedom)


def test_errors_are_labeled_and_computed_on_first_access():
    fit = tn.fit(dense.draw_labeled_data(), "trial")
    model = fit.mean_model
    assert "sampling_errors" not in vars(fit.record)
    for values in (model.standard_errors, model.degrees_of_freedom):
        assert values.coords.equals(model.coefficients.coords)


def test_the_summary_corrects_the_scale_for_the_mean():
    fit = tn.fit(draw_data(), 0, tn.Groups(np.arange(COUNT) // 2), "identity")
    scale = float(re.search(r"scale\s+(\S+)", str(fit))[1])
    assert scale == pytest.approx(2 * fit.distribution.scale, rel=1e-5)
