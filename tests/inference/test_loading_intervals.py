"""The bootstrap of the CP loadings of one tensor over its sample mode."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import tensornormal as tn
from tensornormal.means.cp_components import match_components

DIMS = ("sample", "emission", "excitation")


def draw_tensor(count=40):
    """Return rank-1 data whose noise differs between emissions and is as smooth as the loadings."""
    rng = np.random.default_rng(0)
    scores, noise = rng.uniform(20, 60, count), rng.normal(size=(count, 5)) * [1, 1, 3, 1, 0.3]
    values = (scores[:, None] + noise)[..., None] + 0.01 * rng.normal(size=(count, 5, 4))
    return xr.DataArray(values, dims=DIMS)


def compute_loadings(data, rank=1, n_simulations=19, **options):
    fit = tn.fit(data, mean=tn.CP(rank), covariance="identity")
    table = fit.confidence_intervals(n_simulations=n_simulations, n_jobs=1, **options)
    return table.query("parameter == 'loading'").set_index("mode")


@pytest.mark.parametrize("dims", [DIMS, DIMS[::-1]])
def test_widths_match_a_jackknife_over_the_samples(dims):
    data = draw_tensor()
    table, matrix = compute_loadings(data.transpose(*dims), 1, 999), data.values.mean(axis=2)
    vectors = abs(np.array([np.linalg.svd(np.delete(matrix, i, 0)).Vh[0] for i in range(40)]))
    expected = 2 * stats.t.ppf(0.975, 30) * vectors.std(axis=0) * 39**0.5
    assert_allclose(table.loc["emission"].eval("upper - lower"), expected, rtol=0.1)
    assert (table.method == np.where(table.index == "sample", "simulation", "bootstrap")).all()


@pytest.mark.parametrize("unit", [1, 1e-120])
def test_an_unlabeled_tensor_with_missing_cells_needs_sample_mode(unit):
    values = draw_tensor().values * unit
    values[3], values[::2, 0, 0] = np.nan, np.nan
    assert (compute_loadings(values).method == "simulation").all()
    table = compute_loadings(values, sample_mode=0).loc[1]
    assert (table.method == "bootstrap").all()
    assert (table.upper - table.lower).between(0.002, 0.04).all()


def test_widths_allow_for_a_lack_of_fit_that_the_samples_share():
    """An omitted component with the same scores makes the loadings far more variable."""
    rng = np.random.default_rng(0)
    shared = np.diag([1, 0.8, 0])
    values = rng.uniform(20, 60, (60, 1, 1)) * shared + rng.normal(size=(60, 3, 3))

    def fit_loadings(samples):
        vector = np.linalg.svd(samples.reshape(-1, 9), full_matrices=False).Vh[0]
        return np.linalg.svd(vector.reshape(3, 3)).U[:, 0]

    vectors = np.array([fit_loadings(np.delete(values, index, 0)) for index in range(60)])
    vectors *= np.sign(vectors[:, :1])
    expected = 2 * stats.t.ppf(0.975, 40) * vectors.std(axis=0) * 59**0.5
    table = compute_loadings(values, 1, 999, sample_mode=0).loc[1]
    assert_allclose(table.eval("upper - lower").iloc[1:], expected[1:], rtol=0.15)


def test_estimated_sample_variances_do_not_undo_the_weights():
    data = draw_tensor()
    fit = tn.fit(data, mean=tn.CP(1), covariance=["diagonal", "identity", "identity"])
    variances = np.diag(np.diag(fit.distribution.covariances["sample"]))
    known = tn.fit(data, mean=tn.CP(1), covariance=[variances, "identity", "identity"])
    actual, expected = (
        each.confidence_intervals(n_simulations=499)
        .query("parameter == 'loading' and mode == 'emission'")
        .eval("upper - lower")
        for each in (fit, known)
    )
    assert_allclose(actual, expected, rtol=0.15)


def test_correlated_samples_keep_the_simulation():
    fit = tn.fit(draw_tensor(), mean=tn.CP(1), covariance=["ar1", "identity", "identity"])
    assert (fit.confidence_intervals(n_simulations=9).method == "simulation").all()


def test_intervals_of_noise_contain_the_estimate_and_stay_within_the_unit_range():
    table = compute_loadings(np.random.default_rng(0).normal(size=(4, 3, 3)), 1, 99)
    assert table.eval("-1 <= lower <= estimate <= upper <= 1").all()
    assert table.upper.max() == 1


def test_refits_are_matched_in_order_and_sign():
    rng = np.random.default_rng(0)
    reference = [rng.normal(size=(3, size)) for size in (6, 5, 4)]
    signs = np.array([[-1, 1, -1], [-1, -1, 1], [1, -1, -1]])[..., None]
    batch = [
        np.stack([rows, rows[[1, 2, 0]] * sign])
        for rows, sign in zip(reference, signs, strict=True)
    ]
    for actual, expected in zip(match_components(batch, reference), reference, strict=True):
        assert_allclose(actual, [expected, expected])


def test_too_few_samples_keep_the_simulation():
    assert (compute_loadings(draw_tensor(5)).method == "simulation").all()


def test_a_component_of_one_sample_has_at_least_the_simulated_width():
    data = draw_tensor()
    data[0] = np.outer([1, -1, 0, 1, -1], [1, -1, 2, -2]) * 20
    resampled, simulated = (
        compute_loadings(values, 2).eval("upper - lower").to_numpy()
        for values in (data, data.values)
    )
    is_rare = compute_loadings(data, 2)["column"].to_numpy() == 1
    assert (resampled >= simulated)[is_rare].all()
    assert (resampled < simulated)[~is_rare].any()


@pytest.mark.parametrize(
    ("options", "sample_mode", "message"),
    [
        ({"mean": tn.CP(1)}, "trial", "no mode 'trial'"),
        ({"mean": "constant"}, "sample", "CP mean"),
        ({"mean": tn.CP(1), "sample_dim": "sample"}, 0, "one tensor"),
    ],
)
def test_an_unusable_sample_mode_is_rejected(options, sample_mode, message):
    fit = tn.fit(draw_tensor(), covariance="identity", **options)
    with pytest.raises(tn.InputError, match=message):
        fit.confidence_intervals(sample_mode=sample_mode)


def test_one_outlying_sample_does_not_set_the_widths_on_sugar(real_data):
    """Split halves agree to 0.995, which is a distance of 0.1 between unit vectors."""
    fit = tn.fit(real_data("sugar"), mean=tn.CP(4, nonnegative=True), covariance="identity")
    loadings = fit.confidence_intervals(n_simulations=19).query("method == 'bootstrap'")
    assert 0.01 < (loadings.upper - loadings.lower).max() / 2 < 0.1
