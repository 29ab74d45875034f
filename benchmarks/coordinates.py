"""Measure the calibration and the cost of factors on coordinates."""

from collections import defaultdict
from functools import partial
from time import process_time
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import signal

import tensornormal as tn

from .harness import format_duration, load_real_data, measure_peak_bytes, print_header, print_row

SITE_RANGE, TIME_RANGE, COEFFICIENTS = 3.0, 4.0, (0.5, 0.3)
MODEL_COUNT = 200
# With 39 simulations, a p-value of at most 0.05 has exactly that probability.
INTERVAL_SIMULATION_COUNT, CHECK_SIMULATION_COUNT = 59, 39
BURN_IN_STEP_COUNT = 200


class Setting(NamedTuple):
    """`temporal` is "ar2" or "matern". Only `sampled_fraction` of the steps are present."""

    description: str
    site_count: int
    time_count: int
    temporal: str
    nu: float = 0.5
    noise_share: float = 0.1
    sampled_fraction: float = 1.0
    observation_count: int = 1

    @property
    def covariance(self) -> dict[str, Any]:
        temporal = tn.AR(2) if self.temporal == "ar2" else tn.Matern()
        return {"site": tn.Matern(self.nu, ["x", "y"]), "time": temporal}


SETTINGS = [
    Setting("15 sites x 40 times, AR(2)", 15, 40, "ar2"),
    Setting("The same without white noise", 15, 40, "ar2", noise_share=0),
    Setting("10 sites (nu 1.5) x 100 irregular times", 10, 100, "matern", 1.5, 0.1, 0.3),
    Setting("40 x (8 sites, 10 times), absent steps", 8, 10, "ar2", 0.5, 0.1, 0.7, 40),
]


def draw_data(setting, rng):
    """Return (observation, site, time) data, which does not use the package."""
    points = rng.uniform(0, 10, (setting.site_count, 2))
    z = np.sqrt(2 * setting.nu) * np.linalg.norm(points - points[:, None], axis=-1) / SITE_RANGE
    spatial = {0.5: 1, 1.5: 1 + z}[setting.nu] * np.exp(-z)
    share, step_count = setting.noise_share, round(setting.time_count / setting.sampled_fraction)
    shape = (setting.observation_count, setting.site_count, BURN_IN_STEP_COUNT + step_count)
    if setting.temporal == "ar2":
        series = signal.lfilter([1], [1, *np.negative(COEFFICIENTS)], rng.normal(size=shape))
    else:
        rho = np.exp(-1 / TIME_RANGE)
        series = signal.lfilter(
            [np.sqrt((1 - share) * (1 - rho**2))], [1, -rho], rng.normal(size=shape)
        )
        series += np.sqrt(share) * rng.normal(size=shape)
    times = np.sort(rng.choice(step_count, setting.time_count, replace=False))
    root = np.linalg.cholesky((1 - share) * spatial + share * np.eye(setting.site_count))
    coords = {"time": times, "x": ("site", points[:, 0]), "y": ("site", points[:, 1])}
    values = root @ series[..., BURN_IN_STEP_COUNT + times]
    return xr.DataArray(values, coords, ("observation", "site", "time"))


def measure_calibration(setting, setting_index):
    """Return the rate at which each interval covers its parameter, and that of rejections."""
    truth = {
        ("site", "range"): SITE_RANGE,
        ("site", "noise_share"): setting.noise_share,
        ("time", "range"): TIME_RANGE,
        ("time", "coefficient_1"): COEFFICIENTS[0],
    }
    outcomes = defaultdict(list)
    for seed in range(MODEL_COUNT):
        data = draw_data(setting, np.random.default_rng([setting_index, seed]))
        mean = "zero" if setting.observation_count == 1 else "free"
        fit = tn.fit(data, "observation", mean, setting.covariance)
        table = fit.confidence_intervals(n_simulations=INTERVAL_SIMULATION_COUNT, rng=seed)
        for row in table.itertuples():
            if (key := (row.mode, row.parameter)) in truth:
                name = "time" if row.mode == "time" else row.parameter
                outcomes[name].append(row.lower <= truth[key] <= row.upper)
        checks = tn.diagnose(fit, n_simulations=CHECK_SIMULATION_COUNT, rng=seed)
        outcomes["rejected"].append(checks.p_value <= 0.05)
    return [np.mean(outcomes[name]) for name in ("range", "noise_share", "time", "rejected")]


def print_calibration():
    print_header(
        f"True models: coverage of 95% intervals, and rejections at 5% ({MODEL_COUNT} data sets)",
        *("Data", "Site range", "Site noise share", "Time range or coefficient", "Rejected"),
    )
    for index, setting in enumerate(SETTINGS):
        rates = measure_calibration(setting, index)
        print_row(setting.description, *(f"{rate:.1%}" for rate in rates))


def measure_fit(data, covariance):
    """Return the CPU time of a fit, and its peak memory as a multiple of the data's."""
    fit_data, start = partial(tn.fit, data, mean="constant", covariance=covariance), process_time()
    fit_data()
    duration = format_duration(process_time() - start)
    return f"{duration}, {measure_peak_bytes(fit_data) / data.nbytes:.0f} x"


def print_costs(site_count, time_counts, missing_fraction):
    print_header(
        f"{site_count} sites, {missing_fraction:.0%} missing: CPU time, and peak memory over data",
        *("Times", '"ar1"', "AR(2)", "Matern"),
    )
    for time_count in time_counts:
        setting, rng = Setting("", site_count, time_count, "matern"), np.random.default_rng(0)
        data = draw_data(setting, rng)[0]
        data = data.where(rng.random(data.shape) >= missing_fraction)
        structures = ("ar1", tn.AR(2), tn.Matern())
        cells = (measure_fit(data, setting.covariance | {"time": each}) for each in structures)
        print_row(f"{time_count:,}", *cells)


def print_wind_fits():
    if (wind := load_real_data("irish_wind")) is None:
        return
    wind = np.sqrt(wind) - np.sqrt(wind).mean("date")
    spatial = tn.Matern(0.5, ["lat", "lon"], "haversine")
    print_header("irish_wind", "Date", "Station", "Parameters", "Log-likelihood", "CPU time")
    for temporal, station in (
        ("ar1", "exchangeable"),
        ("ar1", spatial),
        (tn.AR(2), spatial),
        (tn.Matern(), spatial),
        ("auto", "auto"),
    ):
        start = process_time()
        fit = tn.fit(wind, mean="constant", covariance={"date": temporal, "station": station})
        print_row(
            *(factor.describe() for factor in fit.record.model.covariance.factors),
            *(
                fit.n_parameters,
                f"{fit.log_likelihood:.1f}",
                format_duration(process_time() - start),
            ),
        )


def main():
    print_wind_fits()
    print_costs(100, (1_000, 10_000, 100_000), 0)
    print_costs(12, (300, 1_000, 3_000, 30_000), 0.05)
    print_calibration()
