"""`Fit.predict` against dense kriging and other libraries, and its input checks."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from station_data import COVARIANCE, SPATIAL, build_covariance, draw_stations, hide_cells, krige

import tensornormal as tn
from tensornormal.missing import pattern

# The fits lack these stations and dates: the first, one between, and the last.
NEW_STATIONS, NEW_DATES = [1, 6], [0, 12, 27, 28, 29]


def drop_new_slices(data):
    return data.drop_isel(station=NEW_STATIONS, date=NEW_DATES)


def get_coords(data):
    return {name: data[name] for name in ("station", "x", "y", "date")}


def get_model_variances(prediction):
    """Return the variances before their calibration."""
    return prediction.record._model_deviations**2


def compute_reference(fit, full, given):
    """Return universal kriging of `full` from the one observation `given`, for a constant mean."""
    covariance = build_covariance(fit, full)
    values = given.reindex(station=full.station, date=full.date).values.ravel()
    level = fit.mean_model.level
    mean, conditional = krige(covariance, values - level)
    is_known = ~np.isnan(values)
    information = np.linalg.inv(covariance[is_known][:, is_known]).sum()
    remainder = 1 - krige(covariance, np.where(is_known, 1, np.nan))[0]
    conditional = conditional + np.outer(remainder, remainder) / information
    return (mean + level).reshape(full.shape), conditional


@pytest.mark.parametrize("fraction", [0, 0.1])
@pytest.mark.parametrize(
    "options",
    [
        {"covariance": COVARIANCE},
        {"covariance": [SPATIAL, "ar1"], "nonseparable": "nugget"},
        {"covariance": [SPATIAL, tn.Matern()], "nonseparable": "two_terms"},
        {"covariance": ["identity", tn.Matern(2.5)]},
    ],
)
def test_prediction_matches_dense_kriging(options, fraction):
    full = draw_stations(noise=0.5)
    data = hide_cells(drop_new_slices(full), fraction)
    fit = tn.fit(data, mean="constant", tol=1e-4, **options)
    full = full.isel(station=[6, 0, 1, 2, 3, 5, 4], date=np.random.default_rng(0).permutation(30))
    prediction = fit.predict(get_coords(full))
    mean, covariance = compute_reference(fit, full, data)
    xr.testing.assert_allclose(prediction.mean, full.copy(data=mean), atol=1e-8, rtol=0)
    assert_allclose(get_model_variances(prediction).ravel(), covariance.diagonal(), atol=1e-8)
    is_observed = data.reindex(station=full.station, date=full.date).notnull().values
    assert ((get_model_variances(prediction)[0] > 0) != is_observed).all()


@pytest.mark.parametrize("structure", [tn.AR(2), tn.Matern(), "ar1"])
def test_many_new_slices_match_dense_kriging(structure):
    full = draw_stations(3, 150)
    data = full[:, 20:100]
    fit = tn.fit(data, mean="constant", covariance=["full", structure])
    prediction, (mean, covariance) = fit.predict(full.date), compute_reference(fit, full, data)
    assert_allclose(prediction.mean, mean, atol=1e-8)
    assert_allclose(get_model_variances(prediction).ravel(), covariance.diagonal(), atol=1e-8)


def test_nugget_with_an_independent_mode_matches_dense_kriging():
    full = draw_stations(4, noise=0.7) * xr.DataArray([1, 2, 3, 4], dims="station")
    data = full[:, :26]
    fit = tn.fit(data, None, "constant", ["diagonal", "ar1"], nonseparable="nugget", tol=1e-4)
    prediction, (mean, covariance) = fit.predict(full.date), compute_reference(fit, full, data)
    assert_allclose(prediction.mean, mean, atol=1e-8)
    assert_allclose(get_model_variances(prediction).ravel(), covariance.diagonal(), atol=1e-8)


@pytest.mark.parametrize(
    ("covariance", "nonseparable"),
    [(["exchangeable", "identity"], None), (COVARIANCE, "nugget"), (COVARIANCE, "two_terms")],
)
def test_every_structure_has_held_out_errors(covariance, nonseparable):
    full = draw_stations(6, 16, noise=0.5)
    fit = tn.fit(full[1:, :-1], None, "constant", covariance, nonseparable=nonseparable, tol=1e-3)
    record = fit.predict(get_coords(full[:1, -1:])).record
    assert len(record._calibrations) == 2
    for calibration in record._calibrations:
        assert len(calibration.distribution.errors) >= 40
        assert 0.5 < calibration.distribution.multipliers[0] < 2


def test_draws_have_the_joint_distribution():
    full = draw_stations(4, 14)
    data = hide_cells(full[:3, :11])
    fit = tn.fit(data, mean="constant", covariance=COVARIANCE)
    prediction = fit.predict(get_coords(full))
    draws = prediction.sample(4000, rng=0)
    assert draws.dims == ("draw", "station", "date")
    assert_allclose(draws.std("draw"), prediction.std, rtol=0.06, atol=1e-12)
    assert (abs(draws.mean("draw") - prediction.mean) <= 0.08 * prediction.std + 1e-12).all()
    is_random = prediction.std.values.ravel() > 0
    covariance = compute_reference(fit, full, data)[1][is_random][:, is_random]
    expected = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    assert_allclose(np.corrcoef(draws.values.reshape(4000, -1).T[is_random]), expected, atol=0.07)


def test_vector_matches_scikit_learn():
    gp = pytest.importorskip("sklearn.gaussian_process")
    rng = np.random.default_rng(0)
    times, new_times = np.sort(rng.uniform(0, 20, 60)), np.array([21.0, -1, 7.3])
    values = np.sin(times) + 0.2 * rng.normal(size=60)
    fit = tn.fit(xr.DataArray(values, {"time": times}), mean="zero", covariance=tn.Matern(1.5))
    scale, length, share = (x.values[0] for x in fit.record.model.covariance.list_parameters())
    kernel = scale * (1 - share) * gp.kernels.Matern(length) + gp.kernels.WhiteKernel(scale * share)
    process = gp.GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
    mean, std = process.fit(times[:, None], values).predict(new_times[:, None], return_std=True)
    prediction = fit.predict({"time": new_times})
    assert_allclose(prediction.mean, mean, atol=1e-8)
    assert_allclose(get_model_variances(prediction)[0], std**2, atol=1e-8)


@pytest.mark.filterwarnings("ignore:Passing several requirements:DeprecationWarning")
def test_vector_matches_statsmodels():
    arima = pytest.importorskip("statsmodels.tsa.arima.model")
    values = hide_cells(draw_stations(1, 80))[0].values - 3
    fit = tn.fit(values, mean="zero", covariance=tn.AR(2))
    scale, *parameters = (x.values[0] for x in fit.record.model.covariance.list_parameters())
    innovation_variance = scale * np.prod(1 - np.square(parameters[2:]))
    model = arima.ARIMA(values, order=(2, 0, 0), trend="n")
    forecast = model.filter([*parameters[:2], innovation_variance]).get_forecast(5)
    prediction = fit.predict({0: range(80, 85)})
    assert type(prediction.mean) is np.ndarray
    assert_allclose(prediction.mean, forecast.predicted_mean, atol=1e-8)
    assert_allclose(get_model_variances(prediction)[0], forecast.var_pred_mean, atol=1e-8)


@pytest.mark.parametrize("family", ["normal", "t"])
def test_replicates_are_predicted_from_their_own_cells(family):
    full = draw_stations(3, 12, 26) * xr.DataArray(np.geomspace(0.5, 2, 26), dims="run")
    full = full - full.mean(["station", "date"])
    fit = tn.fit(full[:24, :, :10], "run", "zero", ["full", "ar1"], family=family)
    covariance = build_covariance(fit, full)
    new_data = hide_cells(full[24:, :, :10])
    shuffled = new_data.transpose("date", "run", "station").isel(station=[2, 0, 1])
    for given, argument in (full[:24, :, :10], None), (new_data, shuffled):
        prediction = fit.predict({"date": full.date[10:]}, argument)
        residual = given[-1].reindex(date=full.date).values.ravel()
        mean, conditional = krige(covariance, residual)
        actual = prediction.mean.sel(station=full.station).transpose(*full.dims)
        assert prediction.mean.dims == (given if argument is None else argument).dims
        assert_allclose(actual[-1], mean.reshape(3, 12)[:, 10:], atol=1e-8)
        norm, count = mean @ np.linalg.solve(covariance, mean), np.isfinite(residual).sum()
        ratio = (fit.df + norm) / (fit.df + count - 2) if family == "t" else 1
        expected = ratio * conditional.diagonal().reshape(3, 12)[:, 10:]
        assert_allclose(get_model_variances(prediction)[-1], expected, atol=1e-8)
        assert_allclose(prediction.sample(600, 0).std("draw"), prediction.std, rtol=0.2)


def test_old_labels_give_the_imputation_under_any_mean():
    data = hide_cells(draw_stations(3, 6, 12))
    fit = tn.fit(data, "run")
    prediction, imputation = fit.predict({"station": ["s2", "s0"]}), fit.impute()
    xr.testing.assert_allclose(prediction.mean, imputation.mean[:, [2, 0]])
    xr.testing.assert_allclose(prediction.interval(0.8)[0], imputation.interval(0.8)[0][:, [2, 0]])
    assert prediction.sample(2).notnull().all()


def test_padded_dates_give_the_same_forecast_and_are_not_called_left_out():
    full = draw_stations()
    options = {"mean": tn.Additive("station"), "covariance": COVARIANCE, "tol": 1e-12}
    padded = tn.fit(full[:, :27].reindex(date=full.date), **options)
    forecast = tn.fit(full[:, :27], **options).predict({"date": full.date[27:]})
    xr.testing.assert_allclose(padded.impute().mean[:, 27:], forecast.mean, atol=1e-4)
    assert any(note.startswith("Never observed, but predicted") for note in padded.notes)
    assert not any("left out" in note for note in padded.notes)


def test_undetermined_station_stays_nan():
    data = draw_stations()
    data[2] = np.nan
    fit = tn.fit(data, mean=tn.Additive("station"), covariance=COVARIANCE)
    prediction = fit.predict({"date": "2024-02-01"})
    for values in prediction.mean, prediction.std, prediction.sample(1)[0]:
        assert np.flatnonzero(values.isnull()).tolist() == [2]
    assert any("left out" in note and "s2" in note for note in fit.notes)


def test_forecast_mean_keeps_exact_relations():
    data, coords = draw_stations(5), {"date": "2024-01-31"}
    data[:4] -= data[:4].mean("station")
    data[4] = 7
    prediction = tn.fit(data, None, tn.Additive("station"), ["full", "ar1"]).predict(coords)
    draws = prediction.sample(3, rng=0)
    assert_allclose([prediction.mean[:4].sum(), prediction.std[4, 0]], 0, atol=1e-8)
    assert_allclose(draws[:, 4], 7)
    assert ((prediction.std[:4] > 0.1) & (prediction.std[:4] < 1.5)).all()


def test_linear_mean_extends_by_its_covariates():
    full = draw_stations()
    design = xr.concat([xr.ones_like(full), full * 0 + np.arange(30)], "term").transpose(
        ..., "term"
    )
    full = full + 0.5 * np.arange(30)
    fit = tn.fit(full[:, :25], mean=tn.Linear(design[:, :25]), covariance=COVARIANCE)
    trend = (design.values @ np.asarray(fit.mean_model.coefficients)).ravel()
    residual = full[:, :25].reindex(date=full.date).values.ravel() - trend
    expected = (trend + krige(build_covariance(fit, full), residual)[0]).reshape(7, 30)
    prediction = fit.predict({"date": full.date[25:]}, covariates=design)
    assert_allclose(prediction.mean, expected[:, 25:], atol=1e-8)
    assert (prediction.std > 0).all()
    with pytest.raises(tn.InputError, match=r"linear mean varies along mode 'date'.*covariates="):
        fit.predict({"date": full.date[25:]})


def test_many_coefficients_have_a_simulated_error():
    data = draw_stations(5, 300)
    fit = tn.fit(data[:4], mean=tn.Additive("date"), covariance=[SPATIAL, "identity"])
    prediction = fit.predict({name: data[4:][name] for name in ("station", "x", "y")})
    covariance = build_covariance(fit, data[:, :1])
    remainder = 1 - krige(covariance, np.array([1, 1, 1, 1, np.nan]))[0][4]
    mean_variance = remainder**2 / np.linalg.inv(covariance[:4, :4]).sum()
    kriging_variance = krige(covariance, np.array([0, 0, 0, 0, np.nan]))[1][4, 4]
    actual = get_model_variances(prediction).mean() - kriging_variance
    assert actual == pytest.approx(mean_variance, rel=0.03)


def test_approximate_variances_are_near_the_exact_ones(monkeypatch):
    full = draw_stations()
    fit = tn.fit(hide_cells(drop_new_slices(full)), mean="zero", covariance=COVARIANCE)
    coords = {"date": full.date[NEW_DATES]}
    expected = get_model_variances(fit.predict(coords))
    monkeypatch.setattr(pattern.MissingPattern, "is_exact", lambda *_: False)
    with pytest.warns(tn.ApproximationWarning):
        assert_allclose(get_model_variances(fit.predict(coords)), expected, rtol=0.25)


def test_calibration_follows_the_errors_at_the_end_of_the_series():
    data = draw_stations(5, 600) - 3
    data[:, 300:] *= 3
    fit = tn.fit(data, mean="zero", covariance=[SPATIAL, "ar1"])
    std = fit.predict({"date": ["2023-12-31", data.date.values[-1] + np.timedelta64(1, "D")]}).std
    assert_allclose(std.mean("station"), np.sqrt(1 - 0.7**2) * np.array([1, 3]), rtol=0.2)


def test_results_depend_on_no_units_and_no_other_requested_label():
    data, dates = draw_stations(), pd.date_range("2024-01-31", periods=9)
    expected = tn.fit(data, mean="constant", covariance=COVARIANCE).predict({"date": dates})
    fit = tn.fit(1e-100 * data, mean="constant", covariance=COVARIANCE)
    actual = fit.predict({"date": dates[[5, 0]]})
    assert_allclose(1e100 * actual.interval()[1], expected.interval()[1][:, [5, 0]], rtol=1e-3)


def test_loaded_fits_predict(tmp_path):
    data, coords = draw_stations(), {"date": ["2024-02-02"], "station": ["new"], "x": [1], "y": [2]}
    fit = tn.fit(data, mean="constant", covariance=COVARIANCE)
    fit.save(tmp_path / "fit.tnfit")
    loaded = tn.load(tmp_path / "fit.tnfit").predict(coords)
    xr.testing.assert_allclose(loaded.interval()[0], fit.predict(coords).interval()[0])
    fit.save(tmp_path / "bare.tnfit", data=False)
    bare = tn.load(tmp_path / "bare.tnfit")
    xr.testing.assert_allclose(bare.predict(coords, data).mean, loaded.mean)
    assert_allclose(bare.predict(coords, data).std, loaded.std, rtol=0.3)
    with pytest.raises(tn.InputError, match="without its data"):
        bare.predict(coords)


@pytest.fixture(scope="module")
def station_fit():
    return tn.fit(draw_stations(), mean="constant", covariance=COVARIANCE)


def test_forms_of_coords(station_fit):
    coords = {"station": ["new"], "x": ("station", [1.0]), "y": ("station", [2.0])}
    expected = station_fit.predict(coords).mean
    assert (expected.x.item(), expected.station.item()) == (1.0, "new")
    for form in xr.Dataset(coords=coords), {"station": "new", "x": 1, "y": 2}:
        xr.testing.assert_identical(station_fit.predict(form).mean, expected)
    unlabeled = station_fit.predict({"x": [1], "y": [2]}).mean
    xr.testing.assert_identical(unlabeled, expected.drop_vars("station"))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=24, freq="MS"),
        pd.date_range("2020-03-20", periods=24, tz="Europe/Dublin"),
        pd.period_range("2020-01", periods=24, freq="M"),
        pd.to_timedelta(range(24), "h"),
        pd.Index(np.arange(24, dtype=np.float32) / 10),
        pd.Index(range(2024, 2000, -1)),
    ],
)
def test_kinds_of_labels(index):
    values = draw_stations(3, 20).values
    expected = tn.fit(values, mean="constant", covariance="ar1").predict({1: [19, 22]})
    fit = tn.fit(pd.DataFrame(values, columns=index[:20]), mean="constant", covariance="ar1")
    for labels in index[[19, 22]], index[[19, 22]].astype(str):
        assert_allclose(fit.predict({1: labels}).mean, expected.mean)


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (["2024-03-01"], "must map modes"),
        ({"day": [1]}, "no mode 'day'"),
        ({"date": []}, "non-empty"),
        ({"date": [40]}, "not like those of the fit"),
        ({"date": ["soon"]}, "not like those of the fit"),
        ({"date": [None]}, "label of mode 'date' is missing"),
        ({"date": ["2024-03-01", "2024-03-01"]}, "repeats the labels 2024-03-01"),
        ({"date": ["2024-03-01 12:00"]}, "not multiples of the step.*Matern"),
        ({"station": ["new"]}, "'x' is missing or infinite for slice new"),
        ({"station": ["a", "b"], "x": [1], "y": [1]}, "differ in length"),
        ({"station": ["s1"], "x": [-1], "y": [1]}, "slice s1 .* another 'x'"),
    ],
)
def test_bad_coords(station_fit, coords, message):
    with pytest.raises(tn.InputError, match=message):
        station_fit.predict(coords)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "free"}, r"free mean varies along mode 'date'.*tn.Additive\(\['station'\]\)"),
        ({"mean": tn.Additive()}, "additive mean varies"),
        ({"mean": tn.CP(1)}, "mean varies along mode 'date'"),
        ({"mean": 3 + 1e-9 * np.arange(18.0).reshape(3, 6)}, "known mean varies"),
        ({"covariance": "diagonal"}, "diagonal factor of mode 'date'.*Matern, AR"),
        ({"mean": "free", "covariance": "full"}, "free mean.*full factor"),
        ({"nonseparable": "cell_variance"}, '"cell_variance" covariance.*"nugget"'),
    ],
)
def test_error_names_what_does_not_extend(options, message):
    options = {"mean": "constant", "covariance": "ar1", "tol": 1e-3} | options
    fit = tn.fit(draw_stations(3, 6, 20), "run", **options)
    with pytest.raises(tn.InputError, match=message):
        fit.predict({"date": ["2024-01-07"]})
    with pytest.raises(tn.InputError, match="'run' indexes independent observations"):
        fit.predict({"run": [20]})


def test_rare_spikes_in_one_variable_leave_the_forecasts_of_the_others_calibrated():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((5, 4000))
    data[0] *= np.where(rng.random(4000) < 0.02, 50, 0.1)
    forecast = tn.fit(data, mean="zero", covariance=["diagonal", "ar1"]).predict({1: [4000]})
    assert_allclose(forecast.std[1:], 1, rtol=0.15)
    (lower, upper), draws = forecast.interval(0.95), forecast.sample(1000, rng=0)
    assert 0.88 < ((lower < draws) & (draws < upper))[:, 1:].mean() < 0.98
