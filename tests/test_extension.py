"""A factor and a mean that are each one class and one registration work everywhere."""

from dataclasses import dataclass

import dense
import numpy as np
import pytest
import xarray as xr
from custom_components import PoweredExponential, ScaledPattern
from numpy.testing import assert_allclose
from scipy import optimize, stats

import tensornormal as tn

TIMES = np.array([0.0, 0.5, 2.0, 2.4, 4.0, 7.0])
PATTERN = np.random.default_rng(0).standard_normal((3, len(TIMES)))
AMPLITUDE, RANGE, POWER, SCALE = 1.5, 2.0, 1.5, 0.8


def build_parameters(amplitude=AMPLITUDE, correlation_range=RANGE, scale=SCALE):
    correlation = np.exp(-((abs(TIMES - TIMES[:, None]) / correlation_range) ** POWER))
    return dense.Parameters(amplitude * PATTERN, [np.eye(3), correlation], scale)


def draw_data(missing_fraction=0.0, seed=1):
    values = dense.draw_observations(build_parameters(), 40, seed)
    values[np.random.default_rng(seed).random(values.shape) < missing_fraction] = np.nan
    return xr.DataArray(values, {"time": TIMES}, ("trial", "channel", "time"))


def fit_data(data, **options):
    covariance = {"channel": "identity", "time": PoweredExponential(POWER)}
    return tn.fit(data, "trial", ScaledPattern(PATTERN), covariance, **options)


def compute_observed_log_densities(parameters, data):
    matrix, mean = dense.build_covariance(parameters), parameters.mean.ravel(order="F")
    rows = dense.flatten_observations(data)
    return np.array(
        [
            stats.multivariate_normal.logpdf(row[mask], mean[mask], matrix[np.ix_(mask, mask)])
            for row, mask in zip(rows, ~np.isnan(rows), strict=True)
        ]
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_fit_reaches_the_dense_maximum(missing_fraction):
    data = draw_data(missing_fraction)

    def compute_loss(logs):
        return -compute_observed_log_densities(build_parameters(*np.exp(logs)), data).sum()

    expected = optimize.minimize(compute_loss, np.log([AMPLITUDE, RANGE, SCALE]), tol=1e-4)
    fit = fit_data(data)
    assert fit.converged
    assert fit.n_parameters == 3
    assert fit.log_likelihood == pytest.approx(-expected.fun, abs=1e-4)
    assert "powered exponential (range" in str(fit)


def test_score_and_imputation_match_the_dense_distribution():
    data = draw_data(0.15)
    fit, new_data = fit_data(data), draw_data(0.15, seed=2)
    parameters = dense.get_parameters(fit.distribution)
    assert_allclose(fit.score(new_data), compute_observed_log_densities(parameters, new_data))
    matrix, mean = dense.build_covariance(parameters), parameters.mean.ravel(order="F")
    rows, imputed_rows = map(dense.flatten_observations, (data, fit.impute().mean))
    for row, imputed in zip(rows, imputed_rows, strict=True):
        mask = ~np.isnan(row)
        weights = np.linalg.solve(matrix[np.ix_(mask, mask)], (row - mean)[mask])
        assert_allclose(imputed, mean + matrix[:, mask] @ weights, atol=1e-9)


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_checks_accept_the_model_and_find_an_outlier(missing_fraction, tmp_path):
    data = draw_data(missing_fraction)
    fits = [fit_data(draw_data(missing_fraction, seed)) for seed in range(5)]
    assert np.median([tn.diagnose(fit, n_simulations=39).p_value for fit in fits]) > 0.1
    data[3, 1, 2] = 30
    checks = tn.diagnose(fit_data(data), n_simulations=99)
    assert checks.p_value <= 0.05
    assert any("channel=1, time=2" in finding for finding in checks.findings)
    checks.to_html(tmp_path / "report.html")
    assert "powered exponential" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("family", ["normal", "t"])
def test_intervals_contain_the_true_parameters(missing_fraction, family):
    fit = fit_data(draw_data(missing_fraction), family=family)
    table = fit.confidence_intervals(0.999, n_simulations=30).set_index("parameter")
    for name, expected in {"scale": SCALE, "range": RANGE, "coefficient": AMPLITUDE}.items():
        lower, upper = table.loc[name, ["lower", "upper"]]
        assert expected / 2 < lower < expected < upper < expected * 2


def test_saved_fit_gives_the_same_scores(tmp_path):
    fit, new_data = fit_data(draw_data(0.15)), draw_data(seed=2)
    fit.save(tmp_path / "model.tnfit")
    loaded = tn.load(tmp_path / "model.tnfit")
    assert_allclose(loaded.score(new_data), fit.score(new_data), rtol=1e-13)
    assert str(loaded) == str(fit)


def test_saving_an_unregistered_subclass_is_refused(tmp_path):
    @dataclass(eq=False)
    class UnregisteredMean(ScaledPattern):
        pass

    fit = tn.fit(draw_data(), "trial", UnregisteredMean(PATTERN))
    with pytest.raises(tn.InputError, match=r"UnregisteredMean.*not registered"):
        fit.save(tmp_path / "model.tnfit")
    assert not list(tmp_path.iterdir())


def test_likelihood_ratio_test_rejects_white_noise():
    data = draw_data()
    white_fit = tn.fit(data, "trial", ScaledPattern(PATTERN), "identity")
    assert (
        tn.compare({"white": white_fit, "kernel": fit_data(data)}, n_simulations=39).p_value.min()
        == 1 / 40
    )
