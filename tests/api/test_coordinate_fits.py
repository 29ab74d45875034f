"""Fits with `Matern` and `AR` agree with independent libraries, and work with the other tools."""

from pathlib import Path

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import signal

import tensornormal as tn

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
PLANAR = tn.Matern(coordinates=["x", "y"])


def draw_grid(site_count=6, time_count=80, coefficients=(0.5, 0.3), seed=0):
    """Return sites x dates, with an exponential kernel of range 3 and an autoregression."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(0, 10, (site_count, 2))
    spatial = 0.9 * np.exp(-np.linalg.norm(points - points[:, None], axis=-1) / 3)
    noise = rng.normal(size=(site_count, time_count + 100))
    series = signal.lfilter([1], [1, *np.negative(coefficients)], noise)[:, 100:]
    coords = {
        "site": [f"s{index}" for index in range(site_count)],
        "date": pd.date_range("2020-01-01", periods=time_count),
        "x": ("site", points[:, 0]),
        "y": ("site", points[:, 1]),
    }
    root = np.linalg.cholesky(spatial + 0.1 * np.eye(site_count))
    return xr.DataArray(2 + root @ series, coords, ("site", "date"))


def fit_grid(data, spatial=PLANAR, temporal="ar1", **options):
    return tn.fit(data, mean="constant", covariance={"site": spatial, "date": temporal}, **options)


def get_factor(fit, mode):
    return fit.record.model.covariance.factors[mode]


def get_parameters(fit, mode):
    return {each.name: each.values[0] for each in get_factor(fit, mode).list_parameters()}


@pytest.mark.parametrize(
    ("nu", "shape"),
    [(0.5, (40, 1)), (0.5, (150, 1)), (1.5, (50, 2)), (0.8, (30, 1)), (np.inf, (40, 2))],
)
def test_vector_fit_matches_the_gaussian_process_of_scikit_learn(nu, shape):
    process = pytest.importorskip("sklearn.gaussian_process")
    kernels, rng = process.kernels, np.random.default_rng(1)
    points = rng.uniform(0, 12, shape)
    start = 2.0 * kernels.Matern(2.0, nu=nu) + kernels.WhiteKernel(0.3)
    values = np.linalg.cholesky(start(points)) @ rng.normal(size=len(points))
    peer = process.GaussianProcessRegressor(start, alpha=0).fit(points, values)
    fit = tn.fit(values, mean="zero", covariance=tn.Matern(nu, points))
    length, share = get_parameters(fit, 0).values()
    scale = fit.distribution.scale
    theta = np.log([scale * (1 - share), length, scale * share])
    assert fit.log_likelihood == pytest.approx(peer.log_marginal_likelihood(theta), abs=1e-8)
    assert fit.log_likelihood == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from statsmodels
@pytest.mark.parametrize(("order", "absent_fraction"), [(1, 0.2), (2, 0), (3, 0.2)])
def test_vector_fit_matches_the_exact_likelihood_of_statsmodels(order, absent_fraction):
    arima = pytest.importorskip("statsmodels.tsa.arima.model")
    series = draw_grid(1, 120)[0]
    is_present = np.random.default_rng(2).random(120) >= absent_fraction
    fit = tn.fit(series[is_present], mean="constant", covariance=tn.AR(order))
    model = arima.ARIMA(np.where(is_present, series, np.nan), order=(order, 0, 0))
    coefficients = [*get_parameters(fit, 0).values()][:order]
    correlations = get_factor(fit, 0).compute_correlations(np.arange(1, order + 1))
    variance = fit.distribution.scale * (1 - correlations @ coefficients)
    parameters = np.array([fit.distribution.mean[0], *coefficients, variance])
    assert fit.log_likelihood == pytest.approx(model.loglike(parameters), abs=1e-8)
    assert fit.log_likelihood == pytest.approx(model.fit().llf, abs=1e-4)


@pytest.mark.parametrize("temporal", ["ar1", tn.AR(2), tn.Matern(), "auto"])
def test_absent_dates_give_the_same_fit_as_missing_cells(temporal):
    data = draw_grid(time_count=100)
    is_present = xr.DataArray(np.random.default_rng(3).random(100) < 0.8, dims="date")
    absent, missing = (
        fit_grid(each, temporal=temporal) for each in (data[:, is_present], data.where(is_present))
    )
    assert absent.log_likelihood == pytest.approx(missing.log_likelihood, abs=1e-6)
    assert_allclose(
        absent.distribution.covariances[1],
        missing.distribution.covariances[1].values[np.ix_(is_present, is_present)],
        atol=1e-4,
    )
    assert not any("uneven" in note for note in absent.notes)


@pytest.mark.parametrize("temporal", ["ar1", tn.AR(2), tn.Matern()])
def test_fit_has_the_dense_density_in_any_order_of_slices(temporal):
    data, rng = draw_grid().drop_isel(date=[5, 6, 30]), np.random.default_rng(4)
    shuffled = data.isel(site=rng.permutation(6), date=rng.permutation(77))
    fit, expected = (fit_grid(each, temporal=temporal) for each in (shuffled, data))
    parameters = dense.get_parameters(fit.distribution)
    density = dense.compute_log_densities(parameters, shuffled.values[None])[0]
    assert fit.log_likelihood == pytest.approx(density, abs=1e-8)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    assert float(fit.distribution.logpdf(data)) == pytest.approx(density, abs=1e-8)


def test_range_has_the_units_of_the_coordinates():
    data = draw_grid()
    rescaled = data.assign_coords(x=1e9 + 1e6 * data.x, y=1e6 * data.y)
    actual, expected = (get_parameters(fit_grid(each), 0) for each in (rescaled, data))
    assert actual["range"] == pytest.approx(1e6 * expected["range"], rel=1e-4)


def test_labeled_coordinate_array_is_aligned():
    data = draw_grid()
    table = data.site.to_dataframe()[["x", "y"]].iloc[::-1]
    actual = fit_grid(data, tn.Matern(coordinates=table)).log_likelihood
    assert actual == pytest.approx(fit_grid(data).log_likelihood)


def test_dates_may_be_given_as_an_array():
    data = draw_grid(time_count=30)
    expected = fit_grid(data, temporal=tn.Matern()).log_likelihood
    for dates in (data.date, data.indexes["date"], list(data.indexes["date"].date)):
        fit = tn.fit(data, mean="constant", covariance=[PLANAR, tn.Matern(coordinates=dates)])
        assert fit.log_likelihood == pytest.approx(expected)


def test_unobserved_site_is_imputed_by_kriging():
    data = draw_grid()
    fit = fit_grid(data.where(data.site != "s2"))
    matrix, level = fit.distribution.covariances[0].values, float(fit.distribution.mean[0, 0])
    others = [0, 1, 3, 4, 5]
    weights = np.linalg.solve(matrix[np.ix_(others, others)], matrix[others, 2])
    assert_allclose(fit.impute().mean[2], level + weights @ (data.values[others] - level))


@pytest.mark.parametrize("temporal", ["ar1", tn.AR(2), tn.Matern()])
def test_long_mode_with_missing_cells_is_conditioned_exactly(temporal):
    data = draw_grid(4, 4000)
    complete = fit_grid(data, temporal=temporal)
    fit = fit_grid(data.where(np.random.default_rng(5).random(data.shape) > 0.2), temporal=temporal)
    assert fit.converged
    assert not any("conjugate gradients" in note for note in fit.notes)
    assert get_parameters(fit, 1) == pytest.approx(get_parameters(complete, 1), rel=0.1, abs=0.02)


@pytest.mark.parametrize("temporal", [tn.AR(2), tn.Matern()])
def test_fit_is_checked_saved_and_given_intervals(temporal, tmp_path):
    data = draw_grid().drop_isel(date=[5, 6, 30]).roll(date=3, roll_coords=True)
    fit = fit_grid(data, temporal=temporal)
    fit.save(tmp_path / "grid.tnfit")
    loaded = tn.load(tmp_path / "grid.tnfit")
    assert str(loaded) == str(fit)
    assert loaded.score(data).sum() == pytest.approx(fit.log_likelihood)
    table = loaded.confidence_intervals(n_simulations=40)
    row = table[table.parameter == "range"].iloc[0]
    assert row.lower < 3 < row.upper < 30
    assert tn.diagnose(loaded, n_simulations=39).p_value > 0


@pytest.mark.parametrize(
    ("name", "log_likelihood"),
    [("1-absent-steps", -54.17289016), ("2-coordinates", -1260.32316828)],
)
def test_saved_fit_keeps_its_covariance(name, log_likelihood):
    """The first file has an "ar1" factor whose lags count slices, on days with absent steps."""
    fit = tn.load(SAVED_DIRECTORY / f"version-{name}.tnfit")
    assert fit.score(fit.fitted + fit.residuals).sum() == pytest.approx(log_likelihood, abs=1e-7)


def test_compare_tests_nested_structures():
    data = draw_grid()
    fits = [
        fit_grid(data, temporal=each) for each in ("ar1", tn.AR(2), tn.Matern(), tn.Matern(1.5))
    ]
    models = [fit.record.model for fit in fits]
    is_nested = [[outer.contains_model(inner, 1) for inner in models] for outer in models]
    assert is_nested == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]]
    table = tn.compare({"ar1": fits[0], "ar2": fits[1]}, n_simulations=39)
    assert table.p_value.min() == 1 / 40


@pytest.mark.parametrize("temporal", [tn.AR(2), tn.Matern()])
def test_pytorch_data_gives_the_same_fit(temporal):
    torch = pytest.importorskip("torch")
    values = draw_grid().values
    fit, expected = (
        tn.fit(each, mean="constant", covariance=["full", temporal])
        for each in (torch.tensor(values), values)
    )
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert_allclose(
        fit.distribution.whiten(torch.tensor(values)),
        expected.distribution.whiten(values),
        atol=1e-4,
    )


def test_auto_selects_the_true_structures_from_coordinates():
    fit = tn.fit(draw_grid(30, 100), mean="constant")
    assert [get_factor(fit, mode).name for mode in (0, 1)] == ["matern", "ar2"]


def test_auto_selects_a_second_order_across_absent_steps():
    data = draw_grid(6, 400)
    fit = fit_grid(data[:, np.random.default_rng(6).random(400) < 0.7], temporal="auto")
    assert get_factor(fit, 1).name == "ar2"


def test_auto_selects_a_kernel_on_irregular_times():
    data = draw_grid(6, 3000, (0.97,))
    data = data[:, np.random.default_rng(7).random(3000) < 0.05]
    data = data + np.random.default_rng(8).normal(size=data.shape)
    assert get_factor(fit_grid(data, temporal="auto"), 1).name == "matern"


def test_auto_ignores_unusable_spatial_coordinates():
    data = draw_grid(30, 40)
    fit = tn.fit(data.assign_coords(x=data.x.where(data.site != "s1")), mean="constant")
    assert get_factor(fit, 0).name != "matern"


def test_auto_keeps_full_factors_for_replicates():
    data = xr.concat(
        [draw_grid(8, 8, seed=seed) for seed in range(100)],
        "trial",
        "all",
        coords="minimal",
        compat="override",
    )
    fit = tn.fit(data, "trial")
    assert [get_factor(fit, mode).name for mode in (0, 1)] == ["full", "full"]


def test_auto_counts_the_slices_of_a_dilution_series():
    data = draw_grid(12, 8, (0.8,)).assign_coords(date=10.0 ** np.arange(8))
    actual = get_factor(fit_grid(data, temporal="auto"), 1)
    assert_allclose(actual.positions, np.arange(8))


@pytest.mark.parametrize(
    ("create_spec", "message"),
    [
        (lambda: tn.Matern(0), "nu must be a positive number"),
        (lambda: tn.Matern(metric="manhattan"), "metric must be"),
        (lambda: tn.Matern(), "neither a number nor a date"),
        (lambda: tn.Matern(coordinates="date"), "no coordinate 'date' along .*site.*'x', 'y'"),
        (lambda: tn.Matern(coordinates=[1, 2]), "each of the 6 slices"),
        (lambda: tn.Matern(coordinates=[[1], [2, 3]]), "each of the 6 slices"),
        (lambda: tn.Matern(coordinates=[0, 1, np.inf, 3, 4, 5]), "missing or infinite for .*s2"),
        (lambda: tn.Matern(coordinates=np.ones(6)), "same coordinates"),
        (lambda: tn.Matern(0.5, "x", "haversine"), "needs two coordinates"),
        (lambda: tn.Matern(0.5, ["lon", "lat"], "haversine"), "latitude first"),
        (lambda: tn.Matern(0.5, np.full((6, 2), 100), "haversine"), "outside -90 to 90"),
        (lambda: tn.Matern(coordinates=np.ma.masked_equal(range(6), 2)), "missing or infinite"),
        (lambda: tn.AR, "is a class"),
        (lambda: tn.AR(0), "integer from 1"),
        (lambda: tn.AR(2.0), "integer from 1"),
        (lambda: tn.AR(6), "needs more than 6 slices"),
    ],
)
def test_bad_specification_is_refused(create_spec, message):
    with pytest.raises(tn.InputError, match=message):
        fit_grid(draw_grid(), create_spec())


def test_coordinate_name_needs_labeled_data():
    with pytest.raises(tn.InputError, match="pass its values in place of its name"):
        tn.fit(draw_grid().values, mean="constant", covariance=PLANAR)


def test_dense_kernel_on_a_long_mode_is_refused():
    with pytest.raises(tn.InputError, match="GB of memory"):
        tn.fit(draw_grid(1, 20_000)[0], mean="constant", covariance=tn.Matern(1.5))


@pytest.mark.parametrize("time_count", [20, 80])
def test_equal_data_at_repeated_coordinates_has_no_maximum(time_count):
    data = draw_grid(time_count=time_count)
    with pytest.raises(tn.IllPosedError):
        fit_grid(xr.concat([data, data], "date"), temporal=tn.Matern())


def test_lags_along_unsorted_numbers_are_noted():
    data = draw_grid(time_count=12).assign_coords(date=np.roll(np.arange(12), 3))
    assert any("not monotonic; AR lags count positions" in note for note in fit_grid(data).notes)


def test_deterministic_series_has_no_maximum():
    with pytest.raises(tn.IllPosedError):
        tn.fit(np.sin(0.3 * np.arange(100)), mean="zero", covariance=tn.AR(2))


def test_wind_has_a_range_of_hundreds_of_kilometers(real_data):
    wind = np.sqrt(real_data("irish_wind"))
    covariance = {"date": tn.AR(2), "station": tn.Matern(0.5, ["lat", "lon"], "haversine")}
    fit = tn.fit(wind - wind.mean("date"), mean="constant", covariance=covariance)
    # Haslett and Raftery (1989) found 0.968 exp(-distance / 746 km), after removing the seasons.
    assert get_parameters(fit, 1) == pytest.approx({"range": 746, "noise_share": 0.032}, rel=0.2)
