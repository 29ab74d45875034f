"""Data on stations and dates, and dense kriging that shares no algebra with the package."""

from functools import reduce

import numpy as np
import pandas as pd
import xarray as xr

import tensornormal as tn

SPATIAL = tn.Matern(1.5, ["x", "y"])
COVARIANCE = {"station": SPATIAL, "date": tn.AR(2)}


def draw_stations(station_count=7, date_count=30, observation_count=None, seed=0, noise=0.0):
    """Return a (station, date) field, after an axis "run" if there is an `observation_count`."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 10, (2, station_count))
    spatial = 0.9 * np.exp(-np.hypot(x - x[:, None], y - y[:, None]) / 6) + 0.1 * np.eye(len(x))
    temporal = 0.7 ** abs(np.arange(date_count) - np.arange(date_count)[:, None])
    shape = (observation_count or 1, station_count, date_count)
    values = np.linalg.cholesky(spatial) @ rng.normal(size=shape) @ np.linalg.cholesky(temporal).T
    coords = {
        "station": [f"s{index}" for index in range(station_count)],
        "x": ("station", x),
        "y": ("station", y),
        "date": pd.date_range("2024-01-01", periods=date_count),
    }
    data = xr.DataArray(3 + values + noise * rng.normal(size=shape), coords, ["run", *COVARIANCE])
    return data if observation_count else data[0]


def hide_cells(data, fraction=0.1):
    return data.where(np.random.default_rng(1).random(data.shape) > fraction)


def build_covariance(fit, grid):
    """Return the fitted covariance on the stations and dates of `grid`, with the date fastest."""
    x, y, days = grid.x.values, grid.y.values, grid.date.values.astype("M8[D]").astype(int)
    distances = np.hypot(x - x[:, None], y - y[:, None]), abs(days - days[:, None])

    def build_factor(factor, distances):
        if function := factor.get_correlation_function():
            return np.where(np.eye(len(distances)), 1, function.compute_correlations(distances))
        return np.eye(len(distances)) if factor.is_identity else factor.build_matrix()

    terms = fit.record.model.covariance.list_terms()
    return sum(
        term.scale * reduce(np.kron, map(build_factor, term.factors, distances, strict=True))
        for term in terms
    )


def krige(covariance, residual):
    """Return the conditional mean and covariance of a vector with NaN in its unknown entries."""
    is_known = ~np.isnan(residual)
    weights = np.linalg.solve(covariance[is_known][:, is_known], covariance[is_known]).T
    return weights @ residual[is_known], covariance - weights @ covariance[is_known]
