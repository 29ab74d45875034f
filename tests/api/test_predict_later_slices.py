"""New slices of one tensor in `score`, `diagnose` and `predict`, given the training data."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from station_data import COVARIANCE, SPATIAL, build_covariance, draw_stations, hide_cells, krige

import tensornormal as tn


def condition_densely(fit, full, training, new_data):
    """Return the observed cells' prediction errors, and their covariance."""
    residual, later = (
        x.reindex(station=full.station, date=full.date).values.ravel() - fit.mean_model.level
        for x in (training, new_data)
    )
    mean, covariance = krige(build_covariance(fit, full), residual)
    is_scored = ~np.isnan(later)
    return (later - mean)[is_scored], covariance[is_scored][:, is_scored]


@pytest.mark.parametrize("fraction", [0, 0.1])
@pytest.mark.parametrize("nonseparable", [None, "nugget"])
@pytest.mark.parametrize("indices", [{"date": [29, 27, 28]}, {"station": [2]}])
def test_score_is_the_conditional_density(indices, nonseparable, fraction):
    full = hide_cells(draw_stations(noise=0.5), fraction)
    training, new_data = full.drop_isel(indices), full.isel(indices)
    fit = tn.fit(training, None, "constant", COVARIANCE, nonseparable=nonseparable, tol=1e-4)
    errors, covariance = condition_densely(fit, full, training, new_data)
    expected = stats.multivariate_normal(cov=covariance).logpdf(errors)
    assert fit.score(new_data.T[::-1, ::-1]) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("structure", "indices"),
    [
        (tn.AR(2), {"date": [89, 86, 0, 88, 87, 40]}),
        ("ar1", {"date": range(70, 90)}),
        (tn.Matern(), {"date": range(70, 90)}),
        ("identity", {"date": [89]}),
        ("ar1", {"station": [1, 3]}),
    ],
)
def test_checks_whiten_by_the_conditional_covariance(structure, indices):
    full = draw_stations(5, 90)
    training, new_data = full.drop_isel(indices), full.isel(indices)
    fit = tn.fit(training, mean="constant", covariance=[SPATIAL, structure])
    errors, covariance = condition_densely(fit, full, training, new_data)
    checks, norm = tn.diagnose(fit, new_data, 19), errors @ np.linalg.solve(covariance, errors)
    assert checks.table.statistic["norm"] == pytest.approx(norm)
    assert (checks.whitened**2).sum() == pytest.approx(norm)
    xr.testing.assert_equal(checks.whitened.date, new_data.date)
    assert checks.table.expected["norm"] == pytest.approx(new_data.size, rel=0.4)
    assert "given the data of the fit" in checks.notes[0]


def test_checks_find_a_jump_that_the_marginal_distribution_allows(tmp_path):
    rng = np.random.default_rng(0)
    walk = rng.normal(size=(6, 203)).cumsum(axis=1)
    data = xr.DataArray(walk, {"day": range(203)}, ["site", "day"])
    fit = tn.fit(hide_cells(data[:, :200], 0.02), mean="constant", covariance=["identity", "ar1"])
    later = data[:, 200:].copy()
    later[0, 1] = np.nan
    assert tn.diagnose(fit, later, 99).p_value > 0.05
    checks = tn.diagnose(fit, later + 6, 99)
    assert checks.p_value <= 0.05
    pytest.importorskip("matplotlib")
    checks.to_html(tmp_path / "report.html")


def test_later_data_updates_the_forecast():
    full = hide_cells(draw_stations(), 0.05)
    fit = tn.fit(full[:, :20], mean="constant", covariance=COVARIANCE)
    level = fit.mean_model.level
    residual = full[:, :28].reindex(date=full.date).values.ravel() - level
    expected = level + krige(build_covariance(fit, full), residual)[0].reshape(7, 30)
    prediction = fit.predict({"date": full.date[26:]}, full[:, 20:28])
    assert_allclose(prediction.mean, expected[:, 26:], atol=1e-8)
    assert (prediction.std[:, 2] < prediction.std[:, 3]).all()
    assert fit.score(full[:, 20]) == fit.score(full[:, 20:21])


def test_errors_for_unknown_labels():
    full = draw_stations(observation_count=3)
    fit = tn.fit(full[0, :, :20], mean="constant", covariance=["full", "ar1"])
    with pytest.raises(tn.InputError, match=r"unknown labels 2024-01-21.*fit\.predict.*alone"):
        fit.score(full[0, :, 15:])
    with pytest.raises(tn.InputError, match=r"unknown labels a, .*full factor of mode 'station'"):
        tn.diagnose(fit, full[0, :, :20].assign_coords(station=[*"abcdefg"]))
    fit = tn.fit(full[0, :, :20], None, "constant", "ar1", nonseparable="nugget", tol=1e-3)
    with pytest.raises(tn.InputError, match="need a separable covariance"):
        tn.diagnose(fit, full[0, :, 20:])
    fit = tn.fit(full[..., :20], "run", "constant", ["full", "ar1"])
    for function in fit.score, fit.impute:
        with pytest.raises(tn.InputError, match=r"unknown labels 2024-01-21.*fit\.predict\.$"):
            function(full[..., 20:])
    with pytest.raises(tn.InputError, match=r"Rename or drop the unknown labels\.$"):
        tn.fit(full[..., :20], "run", covariance="ar1").score(full[..., 20:])
