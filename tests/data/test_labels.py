"""Labeled inputs give labeled results, and modes are matched by name and coordinate."""

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tensornormal as tn


@pytest.fixture
def x():
    return dense.draw_labeled_data()


@pytest.fixture
def fit(x):
    return tn.fit(x, "trial")


def permute_labels(array):
    return array.isel(channel=[2, 0, 3, 1], time=[1, 2, 3, 4, 0]).transpose("time", ..., "channel")


def test_labels_change_no_number(x, fit):
    baseline = tn.fit(x.values, 0)
    assert fit.log_likelihood == baseline.log_likelihood
    assert type(baseline.fitted) is type(baseline.distribution.covariances[0]) is np.ndarray


@pytest.mark.parametrize("sample_dim", ["trial", 1, -2])
def test_results_are_labeled_like_the_data(x, sample_dim):
    x = x.assign_coords(group=("trial", np.arange(30) % 2), side=("channel", list("llrr")))
    x = x.transpose("time", "trial", "channel")
    fit = tn.fit(x, sample_dim)
    xr.testing.assert_allclose(fit.residuals, x - x.mean("trial"))
    xr.testing.assert_allclose(fit.fitted + fit.residuals, x)
    xr.testing.assert_allclose(fit.distribution.mean, x.mean("trial"))
    xr.testing.assert_equal(fit.score(x).trial, x.trial)
    factor = fit.distribution.covariances[1]
    assert factor.dims[0] == "channel"
    assert [list(factor[dim].values) for dim in factor.dims] == [list(x.channel.values)] * 2
    draws = fit.distribution.sample(2, rng=0)
    assert draws.dims[1:] == ("time", "channel")
    assert fit.score(draws).shape == (2,)


def test_new_data_is_aligned(fit):
    new_data, distribution = dense.draw_labeled_data(6, seed=3), fit.distribution
    permuted = permute_labels(new_data)
    assert_allclose(
        fit.score(permuted),
        dense.compute_log_densities(dense.get_parameters(distribution), new_data.values),
    )
    xr.testing.assert_allclose(distribution.logpdf(permuted), fit.score(new_data))
    xr.testing.assert_allclose(
        distribution.whiten(permuted), permute_labels(distribution.whiten(new_data))
    )
    xr.testing.assert_allclose(distribution.colorize(distribution.whiten(permuted)), permuted)
    xr.testing.assert_allclose(
        distribution.scatter(permuted, "time"), distribution.scatter(new_data, 1)
    )
    xr.testing.assert_allclose(
        distribution.gradient(permuted).mean, distribution.gradient(new_data).mean
    )
    assert float(fit.score(permuted.isel(trial=2))) == pytest.approx(float(fit.score(new_data)[2]))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x.assign_coords(channel=["Fz", "Cz", "Pz", "T7"]), "T7"),
        (lambda x: x.assign_coords(channel=["Fz", "Cz", "Pz", "Pz"]), "Pz"),
        (lambda x: x.reindex(channel=[*x.channel.values, "T8"], fill_value=0.0), "T8"),
        (lambda x: x.isel(channel=[0, 1, 2, 3, 1]), "Cz"),
        (lambda x: x.drop_sel(channel="Oz"), "Oz"),
        (lambda x: x.rename(channel="sensor"), "channel"),
    ],
)
def test_unknown_or_repeated_labels_are_rejected(x, fit, transform, message):
    with pytest.raises(tn.InputError, match=message):
        fit.score(transform(x))


def test_structures_are_matched_by_name(x):
    by_name = tn.fit(x.transpose(), "trial", covariance={"time": "ar1"})
    by_position = tn.fit(x.values, 0, covariance=["full", "ar1"])
    assert by_name.log_likelihood == pytest.approx(by_position.log_likelihood, abs=1e-6)


def test_known_means_and_factors_are_aligned(x, fit):
    mean, factor = fit.distribution.mean, fit.distribution.covariances[0]
    for known_mean in mean, fit.fitted.isel(trial=slice(None, None, -1)):
        other = tn.fit(
            x, "trial", permute_labels(known_mean), {"channel": factor[[2, 0, 3, 1], ::-1]}
        )
        assert other.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-6)


def test_a_known_mean_for_each_observation_is_aligned(x):
    mean = dense.draw_labeled_data(seed=4)
    fit = tn.fit(x.transpose(), "trial", permute_labels(mean).isel(trial=np.roll(np.arange(30), 7)))
    xr.testing.assert_allclose(fit.residuals, (x - mean).transpose())


def test_a_distribution_takes_its_factors_by_name(x, fit):
    distribution = fit.distribution
    channel, time = distribution.covariances
    for factors in [channel, time], {"channel": channel, "time": time}:
        rebuilt = tn.TensorNormal(permute_labels(distribution.mean), factors, distribution.scale)
        xr.testing.assert_allclose(rebuilt.logpdf(x), distribution.logpdf(x))


def test_divergence_aligns_the_other_distribution(fit):
    other = dense.draw_labeled_data(seed=3)
    baseline, permuted = (
        tn.fit(data, "trial").distribution for data in (other, permute_labels(other))
    )
    expected = dense.compute_kl_divergence(
        dense.get_parameters(fit.distribution), dense.get_parameters(baseline)
    )
    assert fit.distribution.kl_divergence(permuted) == pytest.approx(expected, rel=1e-3)


def test_dimensions_need_no_coordinates(x, fit):
    without_coordinates = xr.DataArray(x.values, dims=x.dims)
    assert_allclose(
        tn.fit(without_coordinates, "trial").score(without_coordinates.transpose()), fit.score(x)
    )


def test_a_stacked_dimension_can_be_a_mode_or_the_samples():
    x = xr.DataArray(dense.draw_data(20, (3, 2, 4)), dims=["trial", "row", "column", "time"])
    stacked = x.stack(location=["row", "column"])
    for sample_dim in "trial", "location":
        fit = tn.fit(stacked, sample_dim)
        xr.testing.assert_allclose(fit.fitted + fit.residuals, stacked)
        assert float(fit.score(stacked[..., ::-1]).sum()) == pytest.approx(fit.log_likelihood)
        assert fit.distribution.covariances[-1].ndim == 2


def test_pandas_labels_are_never_matched_by_position(x):
    x = x.isel(time=0, drop=True)
    fit = tn.fit(x, "trial")
    assert_allclose(fit.score(x.to_pandas().iloc[:, ::-1]), fit.score(x))
    known_fit = tn.fit(x, "trial", x.mean("trial").to_series()[::-1])
    xr.testing.assert_allclose(known_fit.distribution.mean, x.mean("trial"))
