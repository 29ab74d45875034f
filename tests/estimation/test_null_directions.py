"""One rule for null directions: for every mean, rounding, unit and pattern of missing cells."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import tensornormal as tn

COUNT, SHAPE = 30, (5, 4)
GROUPS, REGRESSORS = np.arange(COUNT) % 3, np.random.default_rng(1).normal(size=(COUNT, 2))
DESIGN = np.stack([np.ones(SHAPE), np.random.default_rng(2).normal(size=SHAPE)], axis=-1)
MEANS = {
    "free": ("free", None),
    "constant": ("constant", None),
    "additive": (tn.Additive(), None),
    "linear": (tn.Linear(DESIGN), None),
    "groups": (tn.Groups(GROUPS), GROUPS),
    "regression": (tn.Regression(REGRESSORS), REGRESSORS),
    "zero": ("zero", None),
    "cp": (tn.CP(1), None),
}


def round_to_digits(x, digit_count):
    return np.char.mod(f"%.{digit_count}g", x).astype(float)


ROUNDINGS = {
    "float32": lambda x: x.astype("f4"),
    "float32, other units": lambda x: x.astype("f4").astype("f8") * 2.54e-6,
    "2 decimals, other units": lambda x: x.round(2) * 2.54,
    "2 decimals, other units, float32": lambda x: (x.round(2) * 1.8).astype("f4"),
    "10 digits": lambda x: round_to_digits(x, 10),
    "3 digits, other units": lambda x: round_to_digits(x, 3) / 7,
}


def get_ranks(fit):
    return fit.record.model.covariance.ranks


def draw_percentages(count=COUNT, shape=SHAPE):
    x = 3 * np.random.default_rng(0).normal(size=(count, *shape))
    return x + 100 / shape[0] - x.mean(axis=1, keepdims=True)


def draw_with_average_slice(count=COUNT, shape=SHAPE):
    x = np.exp(np.random.default_rng(0).normal(2, 0.7, (count, *shape)))
    x[:, 3] = (x[:, 0] + x[:, 1]) / 2
    return x


def mask_random_cells(x, fraction):
    return np.where(np.random.default_rng(3).random(x.shape) < fraction, np.nan, x).astype(x.dtype)


@pytest.mark.parametrize("missing_fraction", [0, 0.08])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mean", MEANS)
def test_rounding_and_missing_cells_keep_the_support(mean, rounding, missing_fraction):
    specification, covariates = MEANS[mean]
    x = mask_random_cells(ROUNDINGS[rounding](draw_with_average_slice()), missing_fraction)
    fit = tn.fit(x, 0, specification)
    assert fit.converged
    assert get_ranks(fit) == (4, 4)
    assert fit.score(x, covariates).sum() == pytest.approx(fit.log_likelihood, abs=1e-4)


@pytest.mark.parametrize("mean", [*MEANS][:6])
def test_one_missing_percentage_is_determined(mean):
    complete = draw_percentages()
    x = complete.copy()
    x[3, 2, 1] = np.nan
    fit, expected = (tn.fit(values, 0, MEANS[mean][0]) for values in (x, complete))
    assert fit.impute().mean[3, 2, 1] == pytest.approx(complete[3, 2, 1])
    # The complete fiber's density is on a hyperplane, whose Jacobian is sqrt(fiber length).
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood + np.log(5) / 2, abs=1e-4)


def test_rounded_relation_determines_no_unrelated_slice():
    x = draw_with_average_slice().round(2)
    x[5, 4, 0] = np.nan
    assert tn.fit(x, 0).impute().std[5, 4, 0] > 1


def test_relation_among_few_slices_needs_no_complete_fiber():
    complete = draw_with_average_slice(60, (24, 4))
    x = mask_random_cells(complete, 0.25)
    assert (~np.isnan(x).any(axis=1)).sum() < 3
    fit = tn.fit(x, 0, tol=1e-4)
    assert get_ranks(fit) == (23, 4)
    is_determined = np.isnan(x[:, 3]) & ~np.isnan(x[:, :2]).any(axis=1)
    assert_allclose(fit.impute().mean[:, 3][is_determined], complete[:, 3][is_determined])


def test_constant_sum_needs_few_complete_fibers():
    complete = draw_percentages(60, (24, 6))
    x = mask_random_cells(complete[:50], 0.13)
    is_complete = ~np.isnan(x).any(axis=1)
    assert 3 <= is_complete.sum() < 24
    assert not is_complete.any(axis=0).all()
    fit = tn.fit(x, 0, tol=1e-4)
    assert get_ranks(fit) == (23, 6)
    assert np.isfinite(fit.score(complete[50:])).all()


def test_imputed_cells_in_mixed_units_satisfy_the_relation():
    units = np.array([1e-6, 1e6, 1, 1e3, 1e-3])[:, None]
    x = mask_random_cells(draw_percentages(), 0.1)
    expected, imputed = (tn.fit(values, 0).impute() for values in (x, x * units))
    assert_allclose(imputed.mean / units, expected.mean, atol=1e-3)
    assert_allclose(imputed.std / units, expected.std, atol=1e-3)


def test_slice_constant_within_groups_has_zero_variance_with_missing_cells():
    x = dense.draw_data(COUNT, SHAPE)
    x[:, 2] = GROUPS[:, None] / 3
    fit = tn.fit(mask_random_cells(x, 0.1), 0, tn.Groups(GROUPS))
    assert get_ranks(fit) == (4, 4)
    assert_allclose(fit.impute().mean[:, 2], x[:, 2], atol=1e-12)


@pytest.mark.parametrize("mean", ["free", "zero", "constant", tn.Additive()], ids=str)
@pytest.mark.parametrize("size", [53, 54, 55, 59, 60])
def test_generic_noise_with_as_many_slices_as_fibers_has_no_null_direction(mean, size):
    x = np.random.default_rng(size).normal(size=(20, size, 6)) + 2
    assert np.isfinite(tn.fit(x[:10], 0, mean).score(x[10:])).all()


def test_noise_with_a_strong_signal_or_a_large_offset_is_not_null():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(40, *SHAPE))
    assert get_ranks(tn.fit(noise + 1e3 * rng.normal(size=(40, 1, 4)), 0)) == SHAPE
    assert get_ranks(tn.fit(noise + 1e5, 0, "zero")) == SHAPE


@pytest.mark.parametrize("size", [1e4, 1e6, 1e8])
@pytest.mark.parametrize("mean", ["free", "constant"])
def test_outlier_does_not_make_the_other_data_null(mean, size):
    x = dense.draw_data(60, (9, 4))
    x[7] *= size
    fit = tn.fit(x, 0, mean, "full")
    assert get_ranks(fit) == (9, 4)
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(("order", "cutoff"), [(4, 0.1), (8, 0.2), (6, 0.3)])
def test_filtered_epochs_have_equal_scores_in_float32_and_float64(order, cutoff):
    raw = np.random.default_rng(0).normal(size=(80, 8, 450))
    x = signal.sosfiltfilt(signal.butter(order, cutoff, output="sos"), raw)[..., 200:-200]
    x -= x[..., :10].mean(axis=-1, keepdims=True)
    fits = [tn.fit(x[:50].astype(dtype), 0) for dtype in ("f4", "f8")]
    scores = [fit.score(x[50:]).mean() for fit in fits]
    assert all(fit.converged for fit in fits)
    assert np.isfinite(scores).all()
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_darwin_has_two_derived_features(real_data_directory):
    fit = tn.fit(tn.read(real_data_directory / "as_saved" / "darwin.rda"), 2)
    assert get_ranks(fit) == (16, 25)


@pytest.mark.parametrize("offset", [0, 100, 1e9])
@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("structure", ["full", "shrunk", "diagonal"])
def test_collapsed_variance_is_never_a_converged_fit(structure, missing_fraction, offset):
    x = dense.draw_data(COUNT, SHAPE)
    x[:, 1] = 0.3
    with pytest.raises(tn.IllPosedError, match="slice 1 of mode 0"):
        tn.fit(mask_random_cells(x, missing_fraction) + offset, 0, "constant", structure)


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_auto_removes_a_collapsing_structure_at_any_offset(missing_fraction):
    x = dense.draw_data(COUNT, (1, 4))
    x[..., 0] = 0.3
    x = mask_random_cells(x, missing_fraction)
    first, second = (tn.fit(x + offset, 0, tn.Additive([0])) for offset in (0, 100))
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-4)


@pytest.mark.parametrize(("mean", "structure"), [("free", "exchangeable"), (tn.CP(1), "full")])
def test_variance_that_collapses_to_the_rounding_is_rejected(mean, structure):
    with pytest.raises(tn.IllPosedError, match="mode 0"):
        tn.fit(draw_percentages().round(3), 0, mean, structure)


@pytest.mark.parametrize("seed", range(12))
def test_discrete_data_with_missing_cells_has_no_null_direction(seed):
    rng = np.random.default_rng(seed)
    for shape, rate in ((40, 10), 0.3), ((40, 10, 3), 0.1):
        x = mask_random_cells((rng.random(shape) < rate).astype(float), 0.22)
        fit = tn.fit(x, 0, tol=1e-3)
        assert not any("Null" in note for note in fit.notes)


def test_disagreement_of_ordinal_ratings_is_not_rounding():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 8, (1000, 1, 3)) + (rng.random((1000, 2, 3)) < 0.02)
    assert get_ranks(tn.fit(x, 0)) == (2, 3)


def test_repeated_observations_make_no_null_direction():
    rng = np.random.default_rng(0)
    resampled = rng.normal(size=(20, 30))[rng.integers(20, size=150)]
    assert get_ranks(tn.fit(resampled, 0)) == (30,)
    assert get_ranks(
        tn.fit(mask_random_cells(np.repeat(rng.normal(size=(6, 8)), 5, 0), 0.08), 0)
    ) == (8,)


def test_support_of_mixed_roundings_does_not_depend_on_the_order():
    x = draw_percentages(2000)
    x = np.concat([x[:1000].round(2), x[1000:].round(3)])
    fits = [tn.fit(np.random.default_rng(seed).permutation(x), 0) for seed in range(5)]
    assert_allclose([fit.log_likelihood for fit in fits], tn.fit(x, 0).log_likelihood)


def test_rounded_relation_is_found_with_unequal_variances_and_units():
    x = draw_percentages(40, (5, 6)) * [30, 30, 30, 30, 30, 0.3]
    assert get_ranks(tn.fit(x.round(1), 0)) == (4, 6)
    x = draw_percentages(6, (5, 12)).round(2) * np.geomspace(0.1, 10, 12)
    assert get_ranks(tn.fit(x, 0)) == (4, 12)


def test_large_new_values_rounded_to_significant_digits_stay_on_the_support():
    x = np.exp(2 * np.random.default_rng(0).normal(size=(2020, *SHAPE)))
    x[:, 3] = x[:, 0] + x[:, 1]
    x = round_to_digits(x, 6)
    fit = tn.fit(x[:20], 0)
    assert get_ranks(fit) == (4, 4)
    assert np.isfinite(fit.score(x[20:])).all()


def test_known_singular_factor_accepts_rounded_data():
    x, factors = draw_percentages(), [np.eye(5) - 0.2, "full"]
    fit, expected = (tn.fit(values, 0, covariance=factors) for values in (x.round(3), x))
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.05)
    assert fit.score(x.round(3)).sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("missing_fraction", [0, 0.05])
@pytest.mark.parametrize("mean", ["constant", tn.CP(1)], ids=str)
def test_auto_excludes_slice_variances_if_a_slice_is_constant(mean, missing_fraction):
    x = np.random.default_rng(0).normal(size=(40, *SHAPE))
    x[:, 2] = 7
    fit = tn.fit(mask_random_cells(x, missing_fraction), 0, mean)
    assert fit.converged
    assert any("constant slice 2 of mode 0" in note for note in fit.notes)
