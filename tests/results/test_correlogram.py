"""The empirical correlation against distance or lag, and its section of the report."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from station_data import COVARIANCE, SPATIAL, build_covariance, draw_stations, hide_cells

import tensornormal as tn
from tensornormal.diagnostics.observed import create_fill_generator
from tensornormal.results.correlogram import compute_correlogram


def get_context(fit):
    return fit.record.build_training_context(create_fill_generator())


def correlate_pairs(first, second):
    is_paired = ~np.isnan(first + second)
    first, second = first[is_paired], second[is_paired]
    return first @ second / np.sqrt((first @ first) * (second @ second))


def test_points_pool_the_observed_pairs():
    data = hide_cells(draw_stations(5, 40) - 3).drop_isel(date=[7])
    context = get_context(tn.fit(data, mean="zero", covariance=COVARIANCE))
    values = data.resample(date="D").asfreq().transpose(*data.dims).values
    temporal, spatial = compute_correlogram(context, 1), compute_correlogram(context, 0)
    assert (temporal.unit, *temporal.distances[:2]) == ("steps", 1, 2)
    expected = [correlate_pairs(values[:, :-lag], values[:, lag:]) for lag in (1, 2)]
    assert_allclose(temporal.correlations[:2], expected)
    first, second = np.triu_indices(5, 1)
    distances = np.hypot(*(x[first] - x[second] for x in (data.x.values, data.y.values)))
    expected = np.array([*map(correlate_pairs, values[first], values[second], strict=True)])
    assert_allclose(spatial.distances, np.sort(distances))
    assert_allclose(spatial.correlations, expected[np.argsort(distances)])


def test_curve_of_a_sum_includes_both_terms():
    data = draw_stations(12, 120, noise=0.7)
    fit = tn.fit(data, None, "constant", [SPATIAL, "ar1"], nonseparable="nugget", tol=1e-4)
    correlogram, covariance = compute_correlogram(get_context(fit), 1), build_covariance(fit, data)
    assert_allclose(correlogram.curve[:3], covariance[0, 1:4] / covariance[0, 0])


def test_report_plots_only_functions_of_distance(tmp_path):
    pytest.importorskip("matplotlib")
    fit = tn.fit(draw_stations(3, 20), mean="constant", covariance=["full", tn.Matern()])
    tn.diagnose(fit, n_simulations=19).to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Empirical and fitted correlation: date" in page
    assert "Empirical and fitted correlation: station" not in page
