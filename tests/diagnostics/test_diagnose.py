"""The norm check, and the whitened residual with its mode covariances."""

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import tensornormal as tn

PARAMETERS = dense.draw_parameters((4, 2, 3))


def run_checks(*arguments):
    return tn.diagnose(*arguments, n_simulations=19)


def assert_chi_squared(checks, statistic, df):
    row = checks.table.loc["norm"]
    assert row.reference == "exact"
    assert (row.statistic, row.expected) == pytest.approx((statistic, df))
    assert row.effect == pytest.approx(statistic / df)
    assert row.p_value == pytest.approx(stats.chi2.sf(statistic, df), rel=1e-6, abs=0)


@pytest.mark.parametrize("inflation", [0.5, 1, 2])
@pytest.mark.parametrize("observation_count", [1, 10])
def test_the_norm_is_chi_squared_under_known_parameters(observation_count, inflation):
    x = dense.draw_observations(
        PARAMETERS._replace(scale=inflation * PARAMETERS.scale), observation_count
    )
    checks = run_checks(tn.TensorNormal(*PARAMETERS), x[0] if observation_count == 1 else x)
    assert_chi_squared(checks, dense.compute_squared_norms(PARAMETERS, x).sum(), x.size)


@pytest.mark.parametrize(("mean", "parameter_count"), [("free", 24), ("constant", 1), ("zero", 0)])
def test_a_mean_fitted_under_a_known_covariance_reduces_the_degrees_of_freedom(
    mean, parameter_count
):
    x = dense.draw_observations(PARAMETERS._replace(mean=np.zeros_like(PARAMETERS.mean)), 10)
    fit = tn.fit(x, 0, mean, PARAMETERS.covariances, scale=PARAMETERS.scale)
    statistic = dense.compute_squared_norms(PARAMETERS._replace(mean=fit.fitted[0]), x).sum()
    assert_chi_squared(run_checks(fit), statistic, x.size - parameter_count)


def test_degrees_of_freedom_are_counted_on_the_support():
    distribution = tn.TensorNormal(np.zeros((4, 3)), [np.eye(4) - 1 / 4, np.eye(3)])
    x = distribution.sample(10, rng=0)
    assert_chi_squared(run_checks(distribution, x), (x**2).sum(), 90)


def test_data_outside_the_support_is_always_reported(recwarn):
    distribution = tn.TensorNormal(np.zeros((4, 3)), [np.eye(4) - 1 / 4, np.eye(3)])
    checks = run_checks(distribution, distribution.sample(10, rng=0) + 100)
    assert len(recwarn) or "support" in str(checks)


@pytest.mark.parametrize(
    "covariance", ["full", "shrunk", "ar1", "identity", PARAMETERS.covariances]
)
def test_the_norm_has_no_reference_if_the_scale_is_estimated(covariance):
    row = run_checks(
        tn.fit(dense.draw_observations(PARAMETERS, 10), 0, covariance=covariance)
    ).table.loc["norm"]
    assert row.reference == "none"
    assert np.isnan(row.p_value)
    assert row.note


def test_fitted_parameters_are_not_treated_as_known_for_held_out_data():
    fit = tn.fit(dense.draw_observations(PARAMETERS, 10), 0)
    new_data = dense.draw_observations(PARAMETERS, 5, seed=7)
    row = run_checks(fit, new_data).table.loc["norm"]
    assert row.reference == "simulated"
    expected = dense.compute_squared_norms(dense.get_parameters(fit.distribution), new_data).sum()
    assert row.statistic == pytest.approx(expected)


def test_whitened_residual_and_mode_covariances():
    x = dense.draw_data(10, (4, 2, 3), seed=8)
    checks = run_checks(tn.TensorNormal(*PARAMETERS), x)
    whitened = dense.whiten_observations(PARAMETERS, x)
    assert_allclose(checks.whitened, whitened, atol=1e-9)
    assert len(checks.mode_covariances) == 3
    for mode, actual in enumerate(checks.mode_covariances):
        fibers = dense.unfold_mode(whitened, mode)
        assert_allclose(actual, fibers @ fibers.T / fibers.shape[1], atol=1e-9)


def test_full_factors_whiten_their_modes_for_any_data():
    x = dense.draw_observations(PARAMETERS, 20) ** 3
    checks = run_checks(tn.fit(x, 0, covariance=["full", "full", "identity"]))
    assert (checks.whitened**2).sum() == pytest.approx(x.size, rel=1e-4)
    assert_allclose(checks.mode_covariances[0], np.eye(4), atol=1e-3)
    assert_allclose(checks.mode_covariances[1], np.eye(2), atol=1e-3)
    assert abs(checks.mode_covariances[2] - np.eye(3)).max() > 0.1


@pytest.mark.parametrize(
    "transform", [lambda x: x * 1e-150, lambda x: x * 1e150, lambda x: x + 1e9]
)
def test_p_values_are_invariant_to_units(transform):
    x = dense.draw_observations(PARAMETERS, 30)
    new_data = dense.draw_observations(PARAMETERS, 5, seed=7)
    baseline = run_checks(tn.fit(x, 0), new_data).table.loc["norm"]
    transformed = run_checks(tn.fit(transform(x), 0), transform(new_data)).table.loc["norm"]
    assert transformed.statistic == pytest.approx(baseline.statistic, rel=1e-3)
    assert transformed.p_value == baseline.p_value


def test_results_have_the_labels_of_the_data():
    x = dense.draw_labeled_data().transpose("time", "trial", "channel")
    fit = tn.fit(x, "trial")
    checks = run_checks(fit)
    xr.testing.assert_allclose(checks.whitened, fit.distribution.whiten(x))
    xr.testing.assert_equal(checks.mode_covariances[1].channel, x.channel)
    assert {"statistic", "expected", "effect", "p_value", "reference", "note"} <= {*checks.table}
