"""Values that the observed cells do not determine are NaN, noted, and not counted as parameters."""

import tracemalloc

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_missing_density import compute_reference, mask_cells

import tensornormal as tn

FULL_PARAMETER_COUNT = 20 + 9 + 14 + 1  # a free mean and full factors for 4 x 5


def has_note_with(fit, *labels):
    return any(all(label in note for label in labels) for note in fit.notes)


def assert_same_fit(fit, expected):
    assert_allclose(fit.log_likelihood, expected.log_likelihood, atol=1e-4)
    assert fit.n_parameters == expected.n_parameters


def test_a_cell_that_is_never_observed_has_no_free_mean():
    x = dense.draw_labeled_data()
    x[:, 1, 3] = np.nan
    fit = tn.fit(x, "trial")
    conditional = fit.impute()
    for values in fit.fitted, conditional.mean, conditional.std, conditional.sample(1, 0)[0]:
        assert_array_equal(np.isnan(values), np.isnan(x))
    assert fit.n_parameters == FULL_PARAMETER_COUNT - 1
    assert has_note_with(fit, "Cz", "1.5")
    assert_allclose(fit.score(dense.draw_labeled_data()), fit.score(x))


@pytest.mark.parametrize("mean", ["constant", tn.Additive(), tn.CP(1), tn.Tucker(1)])
def test_a_structured_mean_determines_an_unobserved_cell(mean):
    x = dense.draw_labeled_data() + 10
    x[:, 1, 3] = np.nan
    fit = tn.fit(x, "trial", mean)
    expected = compute_reference(dense.get_parameters(fit.distribution), x.values)
    assert_allclose(fit.impute().mean, expected.mean, equal_nan=False)
    assert fit.n_parameters == tn.fit(dense.draw_labeled_data() + 10, "trial", mean).n_parameters
    assert has_note_with(fit, "Cz", "1.5")


@pytest.mark.parametrize("structure", ["full", "diagonal", "exchangeable", "shrunk", "auto"])
@pytest.mark.parametrize("mean", ["free", tn.Additive(), tn.CP(1), tn.Tucker(2)])
def test_a_slice_that_is_never_observed_is_left_out(mean, structure):
    x = dense.draw_labeled_data() + 3
    x[:, 1] = np.nan
    fit = tn.fit(x, "trial", mean, structure, max_iter=200)
    assert_array_equal(np.isnan(fit.fitted), np.isnan(x))
    assert_array_equal(np.isnan(fit.impute().mean), np.isnan(x))
    assert has_note_with(fit, "Never observed", "Cz")
    assert_same_fit(fit, tn.fit(x.drop_sel(channel="Cz"), "trial", mean, structure))


def test_the_variance_of_an_unobserved_slice_is_unknown():
    x = dense.draw_labeled_data()
    x[:, 1] = np.nan
    fit, unobserved_mask = tn.fit(x, "trial", "zero", "full"), np.arange(4) == 1
    assert_array_equal(
        np.isnan(fit.distribution.covariances[0]), unobserved_mask | unobserved_mask[:, None]
    )
    assert_array_equal(np.isnan(fit.impute().std), np.isnan(x))


def test_an_unobserved_slice_keeps_its_index_under_ar1():
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(60, 0.8), np.eye(3)), 40
    )
    x[:, np.random.default_rng(0).random(60) < 0.3] = np.nan
    fit = tn.fit(x, 0, "zero", ["ar1", "identity"])
    assert fit.distribution.covariances[0][0, 1] == pytest.approx(0.8, abs=0.02)
    assert np.isfinite(fit.impute().mean).all()


def test_ar1_is_estimated_when_no_adjacent_slices_are_observed():
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(40, 0.8), np.eye(3)), 30
    )
    x[:, ::2] = np.nan
    fit = tn.fit(x, 0, "zero", ["ar1", "identity"])
    compacted_fit = tn.fit(x[:, 1::2], 0, "zero", ["ar1", "identity"])
    assert_same_fit(fit, compacted_fit)


@pytest.mark.parametrize("structure", ["full", "ar1", "shrunk", "auto"])
def test_an_observation_that_is_never_observed_is_left_out(structure):
    x = dense.draw_labeled_data(12)
    x[7] = np.nan
    fit = tn.fit(x, "trial", covariance=structure)
    assert has_note_with(fit, "107")
    assert fit.score(x)[7] == 0
    assert_allclose(fit.impute().mean[7], fit.distribution.mean)
    assert_same_fit(fit, tn.fit(x.drop_sel(trial=107), "trial", covariance=structure))


@pytest.mark.parametrize("shape", [(7, 5), (4, 4)])
def test_empty_observations_do_not_make_a_maximum_exist(shape):
    x = dense.draw_data(10, shape)
    x[3:] = np.nan
    with pytest.raises(tn.IllPosedError):
        tn.fit(x, 0, covariance="full")


def test_slices_that_are_never_observed_together_have_no_covariance():
    x = dense.draw_labeled_data(60)
    x[:30, 0] = x[30:, 2] = np.nan
    fit = tn.fit(x, "trial", covariance="full")
    assert np.argwhere(np.isnan(fit.distribution.covariances[0].values)).tolist() == [
        [0, 2],
        [2, 0],
    ]
    assert fit.n_parameters == FULL_PARAMETER_COUNT - 1
    assert has_note_with(fit, "Fz", "Pz")
    # The conditional mean of either slice, given the other, depends on that covariance.
    assert_array_equal(np.isnan(fit.impute().mean), np.isnan(x))


def test_a_group_has_no_mean_where_it_is_never_observed():
    x, groups = dense.draw_labeled_data(), np.arange(30) % 2
    x[::2, 1, 3] = np.nan
    fit = tn.fit(x, "trial", tn.Groups(groups))
    assert_array_equal(np.isnan(fit.fitted), np.isnan(x))
    assert fit.n_parameters == FULL_PARAMETER_COUNT + 19
    assert has_note_with(fit, "Cz", "1.5")
    assert_allclose(fit.score(x, covariates=groups).sum(), fit.log_likelihood)


def test_one_value_determines_no_slope():
    x = dense.draw_labeled_data()
    x[1:, 1, 3] = np.nan
    fit = tn.fit(x, "trial", tn.Regression(np.arange(30.0)))
    assert_array_equal(np.isnan(fit.fitted), np.isnan(x))
    intercept, slope = fit.mean_model.coefficients[:, 1, 3]
    assert_allclose(intercept, fit.fitted[0, 1, 3])  # the one value lies at a covariate of zero
    assert np.isnan(slope)
    assert fit.n_parameters == FULL_PARAMETER_COUNT + 19


def test_a_term_that_is_nonzero_only_in_missing_cells_is_unknown():
    x, design = dense.draw_data(30, (4, 5)), np.ones((4, 5, 2))
    x[:, 0, :2] = np.nan
    design[..., 1] = np.isnan(x[0])
    fit = tn.fit(x, 0, tn.Linear(design))
    assert_array_equal(np.isnan(fit.fitted), np.isnan(x))
    assert_array_equal(np.isnan(fit.mean_model.coefficients), [False, True])
    assert_same_fit(fit, tn.fit(x, 0, "constant"))


@pytest.mark.parametrize("mean", [tn.Additive(), tn.CP(1)])
def test_unconnected_blocks_do_not_determine_the_cells_between_them(mean):
    x = 10 + np.random.default_rng(0).standard_normal((8, 10))
    x[:4, 5:] = x[4:, :5] = np.nan
    fit = tn.fit(x, mean=mean, covariance="identity")
    assert_array_equal(np.isnan(fit.fitted), np.isnan(x))
    assert fit.n_parameters == 2 * (4 + 5 - 1) + 1


@pytest.mark.parametrize("observed_count", [0, 1])
def test_a_slice_with_fewer_cells_than_components_has_no_scores(observed_count):
    rng = np.random.default_rng(0)
    x = np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 2)) for size in (6, 7, 8)))
    x += 0.05 * rng.standard_normal(x.shape)
    x[2].flat[observed_count:] = np.nan
    fit = tn.fit(x, mean=tn.CP(2), covariance="identity")
    assert np.isnan(fit.impute().mean[2]).sum() == 56 - observed_count
    assert fit.n_parameters == 2 * (5 + 7 + 8 - 2) + observed_count + 1
    assert np.isnan(fit.mean_model.factors[0][2]).all()


def test_a_slice_that_is_observed_once_is_not_treated_as_constant():
    x = dense.draw_labeled_data()
    x[1:, 1] = np.nan
    fit = tn.fit(x, "trial")
    assert np.isnan(fit.impute().std[1:, 1]).all()
    assert has_note_with(fit, "Cz", "rarely")
    assert np.isfinite(fit.score(dense.draw_labeled_data())).all()


def test_a_constant_slice_is_detected_with_missing_cells():
    x = dense.draw_labeled_data()
    x[:, 1] = 2.5
    x = x.copy(data=mask_cells(x.values, 0.2))
    fit = tn.fit(x, "trial")
    assert has_note_with(fit, "Cz")
    assert_allclose(fit.impute().mean[:, 1], 2.5)
    assert_allclose(fit.log_likelihood, tn.fit(x.drop_sel(channel="Cz"), "trial").log_likelihood)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("missing_fraction", [0.005, 0.1])
def test_channels_that_sum_to_zero_are_detected_with_missing_cells(missing_fraction, dtype):
    truth = dense.draw_data(40, (4, 5))
    truth -= truth.mean(axis=1, keepdims=True)
    x = mask_cells(truth, missing_fraction).astype(dtype)
    fit = tn.fit(x, 0, max_iter=200)
    assert abs(fit.distribution.covariances[0].sum(axis=0)).max() < 1e-4
    assert fit.n_parameters == tn.fit(truth, 0).n_parameters
    is_only_missing_cell = np.isnan(x) & (np.isnan(x).sum(axis=1, keepdims=True) == 1)
    assert_allclose(fit.impute().mean[is_only_missing_cell], truth[is_only_missing_cell], atol=1e-4)


def test_missing_cells_in_a_long_mode_need_no_matrix_of_its_size():
    x = mask_cells(np.random.default_rng(0).standard_normal((8000, 2)), 0.001)
    tracemalloc.start()
    try:
        tn.fit(x, mean="zero", covariance=["ar1", "identity"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000**2 / 2


def test_data_with_no_observed_cell_is_rejected():
    with pytest.raises(tn.InputError, match="missing"):
        tn.fit(np.full((5, 3, 4), np.nan), 0)


def draw_two_batches(mean):
    """Return the truth and the data of two batches that share slices only in the last mode."""
    rng = np.random.default_rng(0)
    factors = [rng.uniform(0.2, 1, (size, 2)) for size in (12, 20, 8)]
    truth = np.einsum("ir,jr,kr->ijk", *factors)
    if isinstance(mean, tn.Additive):
        truth = sum(np.ix_(*(factor[:, 0] for factor in factors)))
    x = truth + 0.01 * rng.normal(size=truth.shape)
    x[:7, 1::2] = x[7:, ::2] = np.nan
    return truth, x


@pytest.mark.parametrize("mean", [tn.Additive(), tn.CP(2), tn.Tucker(2)])
def test_blocks_that_share_only_one_mode_leave_the_cells_between_them_unknown(mean):
    truth, x = draw_two_batches(mean)
    fit = tn.fit(x, mean=mean, covariance="identity")
    assert_array_equal(np.isnan(fit.impute().mean), np.isnan(x))
    assert_allclose(fit.fitted[~np.isnan(x)], truth[~np.isnan(x)], atol=0.03)
    assert has_note_with(fit, "NaN", "[0, 1, 0]")
    model = fit.mean_model
    parameters = model.effects.values() if isinstance(mean, tn.Additive) else model.factors
    unknown_counts = [
        np.isnan(parameter).reshape(len(parameter), -1).all(axis=1).sum()
        for parameter in parameters
    ]
    assert unknown_counts == [5, 10, 0]


def test_one_shared_fiber_links_two_blocks():
    truth, x = draw_two_batches(tn.Additive())
    x[0, 1] = truth[0, 1]
    fit = tn.fit(x, mean=tn.Additive(), covariance="identity")
    assert_allclose(fit.fitted, truth, atol=0.03)


def test_blocks_leave_the_variance_between_them_unknown():
    x = dense.draw_data(30, (4, 6))
    x[:, :2, :3] = x[:, 2:, 3:] = np.nan
    fit = tn.fit(x, 0, "zero", "diagonal")
    assert_array_equal(np.isnan(fit.impute().std), np.isnan(x))
    assert fit.n_parameters == 2 * (2 + 3 - 1)
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood)


def test_factors_are_nan_outside_the_largest_linked_block():
    x = dense.draw_data(30, (5, 7))
    x[:, :3, 4:] = x[:, 3:, :4] = np.nan
    fit, block_fit = tn.fit(x, 0, "zero", "diagonal"), tn.fit(x[:, :3, :4], 0, "zero", "diagonal")
    for mode, size in enumerate((3, 4)):
        factor = fit.distribution.covariances[mode]
        assert np.isnan(factor[size:]).all()
        assert_allclose(factor[:size, :size], block_fit.distribution.covariances[mode], rtol=1e-3)
    assert fit.distribution.scale == pytest.approx(block_fit.distribution.scale, rel=1e-3)
    assert has_note_with(fit, "unlinked blocks")
