"""Predictions at new coordinates: accuracy on real data, coverage, and speed beside GPyTorch."""

import sys
from time import process_time

import numpy as np
import pandas as pd
import xarray as xr
from scipy import signal
from threadpoolctl import threadpool_limits

import tensornormal as tn

from .harness import format_duration, load_real_data, measure_peak_bytes, print_header, print_row

EARTH_RADIUS_KM = 6371.0088
TRAINING_DAY_COUNT = 5000
PLANAR, SPHERICAL = tn.Matern(0.5, ["x", "y"]), tn.Matern(0.5, ["lat", "lon"], "haversine")
REPLICATE_COUNT, CHECK_REPLICATE_COUNT = 100, 200
# Each simulation predicts these days ahead, and this many new stations.
HORIZONS, NEW_STATION_COUNT = (1, 5), 3
SITE_COUNT, NEW_SITE_COUNT, FORECAST_DAY_COUNT = 100, 10, 7
# L-BFGS stops at this change of the log-likelihood per cell, or after this many evaluations.
PEER_TOLERANCE, MAX_PEER_EVALUATIONS = 1e-7, 60


def print_table(title, columns, rows):
    print_header(title, *columns)
    for row in rows:
        print_row(*row)


def compute_rmse(errors):
    return f"{np.sqrt(np.mean(np.square(errors))):.3f}"


def measure_prediction(prediction, truth):
    """Return the errors, and whether each lies in its 95% interval."""
    lower, upper = prediction.interval(0.95)
    return (prediction.mean - truth).values, ((lower <= truth) & (truth <= upper)).values


def summarize_predictions(results):
    errors, is_covered = zip(*results, strict=True)
    return compute_rmse(errors), f"{np.mean(is_covered):.1%}"


def measure_new_stations(wind):
    """Leave out each station in turn."""
    latitudes, longitudes = np.radians(wind.lat.values), np.radians(wind.lon.values)
    cosines = np.outer(np.sin(latitudes), np.sin(latitudes)) + np.outer(
        np.cos(latitudes), np.cos(latitudes)
    ) * np.cos(longitudes - longitudes[:, None])
    distances = EARTH_RADIUS_KM * np.arccos(cosines.clip(-1, 1))
    np.fill_diagonal(distances, np.inf)
    results = []
    for index in range(wind.sizes["station"]):
        covariance = {"date": tn.AR(2), "station": SPHERICAL}
        fit = tn.fit(wind.drop_isel(station=index), mean="constant", covariance=covariance)
        truth = wind.isel(station=[index])
        results.append(measure_prediction(fit.predict(truth.station), truth))
    values, weights = wind.values, distances**-2 / (distances**-2).sum(axis=0)
    by_station = [np.mean(is_covered) for _, is_covered in results]
    rmse, coverage = summarize_predictions(results)
    coverage += f" ({min(by_station):.1%} to {max(by_station):.1%} by station)"
    return [
        ("New station", "`Matern(0.5)` and `AR(2)`", rmse, coverage),
        ("", "Inverse squared distance weighting", compute_rmse(values @ weights - values), ""),
        ("", "Nearest station", compute_rmse(values[:, distances.argmin(axis=0)] - values), ""),
    ]


def forecast_next_days(wind, spatial):
    """Forecast each day after the training days from all earlier ones, with no refit."""
    covariance = {"date": tn.AR(2), "station": spatial}
    fit = tn.fit(wind[:TRAINING_DAY_COUNT], mean="constant", covariance=covariance)
    results = []
    for day in range(TRAINING_DAY_COUNT, len(wind)):
        later = wind[TRAINING_DAY_COUNT:day] if day > TRAINING_DAY_COUNT else None
        results.append(measure_prediction(fit.predict(wind.date[[day]], later), wind[[day]]))
    return summarize_predictions(results)


def measure_next_days(wind):
    values = wind.values
    design = np.insert(values[:-1], 0, 1, axis=1)
    split = TRAINING_DAY_COUNT - 1
    coefficients = np.linalg.lstsq(design[:split], values[1:TRAINING_DAY_COUNT])[0]
    truth = values[TRAINING_DAY_COUNT:]
    return [
        ("One day ahead", "`Matern(0.5)` and `AR(2)`", *forecast_next_days(wind, SPHERICAL)),
        ("", '`"identity"` and `AR(2)`', *forecast_next_days(wind, "identity")),
        ("", "Persistence", compute_rmse(values[split:-1] - truth), ""),
        ("", "VAR(1), by least squares", compute_rmse(design[split:] @ coefficients - truth), ""),
    ]


def print_wind_table():
    if (wind := load_real_data("irish_wind")) is None:
        return
    wind = np.sqrt(wind.astype(float)).transpose("date", "station")
    wind -= wind.mean("date")
    rows = measure_new_stations(wind) + measure_next_days(wind)
    print_table("Irish wind", ["Task", "Method", "RMSE", "Coverage of 95% intervals"], rows)


def draw_field(station_count, day_count, rng, rho=0.7, run_count=1):
    """Return (run, station, day) data with an exponential kernel in space, and AR(1) in time."""
    x, y = rng.uniform(0, 100, (2, station_count))
    spatial = 0.9 * np.exp(-np.hypot(x - x[:, None], y - y[:, None]) / 40) + 0.1 * np.eye(len(x))
    innovations = rng.normal(size=(run_count, station_count, day_count))
    innovations[..., 1:] *= np.sqrt(1 - rho**2)
    values = np.linalg.cholesky(spatial) @ signal.lfilter([1], [1, -rho], innovations)
    coords = {"station": range(len(x)), "x": ("station", x), "y": ("station", y)}
    return xr.DataArray(values, coords | {"day": range(day_count)}, ["run", "station", "day"])


def simulate_coverage(station_count, day_count, seed, rho=0.7, run_count=1, missing=0, **options):
    """Return the coverage at each horizon, and at new stations unless each has its own mean."""
    rng = np.random.default_rng(seed)
    field = draw_field(
        station_count + NEW_STATION_COUNT, day_count + max(HORIZONS), rng, rho, run_count
    )
    if df := options.pop("true_df", None):
        field *= np.sqrt(df / rng.chisquare(df, (run_count, 1, 1)))
    data = field[:, :station_count, :day_count]
    data = data.where(rng.random(data.shape) >= missing)
    options = {"mean": "constant", "covariance": [PLANAR, "ar1"], "tol": 1e-5} | options
    fit = tn.fit(data, "run", **options)
    future = field[:, :station_count, day_count - 1 + np.array(HORIZONS)]
    coverages = [*measure_prediction(fit.predict(future.day), future)[1].mean(axis=(0, 1))]
    if options["mean"] == "constant":
        new = field[:, station_count:, :day_count]
        coverages.append(measure_prediction(fit.predict(new.station), new)[1].mean())
    return coverages


def print_coverage_table():
    settings = {
        "20 stations, 100 days": (20, 100, {}),
        "8 stations, 30 days": (8, 30, {}),
        "20 stations, 30 days, rho 0.9, a mean for each station": (
            20,
            30,
            {"rho": 0.9, "mean": tn.Additive("station")},
        ),
        "12 stations, 60 days, 20% missing": (12, 60, {"missing": 0.2}),
        "20 replicates of 8 x 12, t with 5 degrees of freedom": (
            8,
            12,
            {"run_count": 20, "true_df": 5, "family": "t"},
        ),
    }
    rows = []
    for name, (station_count, day_count, options) in settings.items():
        coverages = np.array(
            [
                simulate_coverage(station_count, day_count, seed, **options)
                for seed in range(REPLICATE_COUNT)
            ]
        )
        errors = coverages.std(axis=0, ddof=1) / np.sqrt(REPLICATE_COUNT)
        pairs = zip(coverages.mean(axis=0), errors, strict=True)
        cells = [f"{mean:.1%} ± {100 * error:.1f}" for mean, error in pairs]
        rows.append([name, *cells, ""][:4])
    print_table(
        "Coverage of 95% intervals",
        ["True model", *(f"Day +{day}" for day in HORIZONS), "New station"],
        rows,
    )


def print_level_table():
    """Check ten later days of a true model, given a fit to 8 stations on 40 days."""
    p_values = []
    for seed in range(CHECK_REPLICATE_COUNT):
        field = draw_field(8, 50, np.random.default_rng(seed))[0]
        fit = tn.fit(field[:, :40], mean=tn.Additive("station"), covariance=[PLANAR, "ar1"])
        p_values.append(tn.diagnose(fit, field[:, 40:], 39, seed, n_jobs=1).p_value)
    rates = [f"{np.mean(np.array(p_values) <= level):.1%}" for level in (0.05, 0.2)]
    print_table("Checks of later days", ["Rejected at 5%", "At 20%"], [rates])


def run_tensornormal(data, new_sites, new_days):
    """Return the log-likelihood, and the mean and s.d. at the new days and at the new sites."""
    fit = tn.fit(data, mean="constant", covariance=[PLANAR, tn.Matern(0.5)])
    predictions = fit.predict({"day": new_days}), fit.predict(new_sites)
    return fit.log_likelihood, [(x.mean.values, x.std.values) for x in predictions]


def run_gpytorch(data, new_sites, new_days):
    """The same model, with exact Kronecker algebra in float64, from the true ranges."""
    import gpytorch
    import torch
    from linear_operator import to_linear_operator
    from linear_operator.operators import KroneckerProductLinearOperator

    def stack_points(sites):
        return torch.tensor(np.column_stack([sites.x, sites.y]))

    def stack_days(days):
        return torch.tensor(np.asarray(days, float))[:, None]

    points, values = [stack_points(data), stack_days(data.day)], torch.tensor(data.values)
    kernels = [gpytorch.kernels.MaternKernel(0.5).double() for _ in points]
    kernels[0].lengthscale, kernels[1].lengthscale = 40.0, -1 / np.log(0.7)
    # The level, the log of the scale, and the logit of each mode's share of noise.
    parameters = torch.tensor([0.0, 0, -2, -4], dtype=torch.float64, requires_grad=True)

    def build_factors():
        shares = parameters[2:].sigmoid()
        return [
            (1 - share) * kernel(x).to_dense() + share * torch.eye(len(x))
            for share, kernel, x in zip(shares, kernels, points, strict=True)
        ]

    def compute_loss():
        optimizer.zero_grad()
        spatial, temporal = build_factors()
        factors = map(to_linear_operator, (parameters[1].exp() * spatial, temporal))
        distribution = gpytorch.distributions.MultivariateNormal(
            parameters[0].expand(values.numel()), KroneckerProductLinearOperator(*factors)
        )
        loss = -distribution.log_prob(values.ravel()) / values.numel()
        loss.backward()
        losses.append(loss.item())
        return loss

    losses, predictions = [], []
    optimizer = torch.optim.LBFGS(
        [parameters, *(kernel.raw_lengthscale for kernel in kernels)],
        max_iter=MAX_PEER_EVALUATIONS,
        max_eval=MAX_PEER_EVALUATIONS,
        tolerance_change=PEER_TOLERANCE,
        line_search_fn="strong_wolfe",
    )
    # Each factor is decomposed exactly. Without `fast_computations`, the product is made dense.
    with gpytorch.settings.max_cholesky_size(max(data.shape)):
        optimizer.step(compute_loss)
    with torch.no_grad():
        factors, residual = build_factors(), values - parameters[0]
        for mode, new_points in (1, stack_days(new_days)), (0, stack_points(new_sites)):
            cross = kernels[mode](points[mode], new_points).to_dense()
            cross *= 1 - parameters[2 + mode].sigmoid()
            weights = torch.cholesky_solve(cross, torch.linalg.cholesky(factors[mode]))
            mean = parameters[0] + (residual @ weights if mode else weights.T @ residual)
            std = (parameters[1].exp() * (1 - (cross * weights).sum(axis=0))).sqrt()
            predictions.append((mean.numpy(), std.numpy()))
    print(f"GPyTorch evaluated the likelihood {len(losses)} times.\n")
    return -min(losses) * values.numel(), predictions


def draw_grid(day_count):
    field = draw_field(SITE_COUNT + NEW_SITE_COUNT, day_count, np.random.default_rng(0))[0]
    new_days = pd.RangeIndex(day_count, day_count + FORECAST_DAY_COUNT)
    return field[:SITE_COUNT], field.station[SITE_COUNT:], new_days


def measure_cpu_time(function, *arguments):
    start = process_time()
    result = function(*arguments)
    return process_time() - start, result


def print_speed_table():
    import torch

    torch.set_num_threads(1)
    rows, means = [], []
    for name, function in ("tensornormal", run_tensornormal), ("GPyTorch", run_gpytorch):
        function(*draw_grid(100))  # imports and caches
        seconds, (log_likelihood, predictions) = measure_cpu_time(function, *draw_grid(1000))
        rows.append([name, format_duration(seconds), f"{log_likelihood:.3f}"])
        means.append(np.concat([mean.ravel() for mean, _ in predictions]))
    print_table(
        "Fit and prediction", ["100 sites x 1,000 times", "CPU time", "Log-likelihood"], rows
    )
    print(f"\nThe predictions differ by at most {abs(means[0] - means[1]).max():.1g}.")


def print_scaling_table():
    rows = []
    for day_count in 1000, 10_000, 100_000:
        arguments = draw_grid(day_count)
        seconds, peak = measure_cpu_time(
            measure_peak_bytes, lambda x=arguments: run_tensornormal(*x)
        )
        rows.append([f"{day_count:,}", format_duration(seconds), f"{peak / 1e6:,.0f} MB"])
    print_table("Scaling", ["Times, at 100 sites", "CPU time", "Peak memory"], rows)


TABLES = {
    "wind": print_wind_table,
    "coverage": print_coverage_table,
    "level": print_level_table,
    "speed": print_speed_table,
    "scaling": print_scaling_table,
}


def main(names=()):
    with threadpool_limits(1):
        for name in names or TABLES:
            TABLES[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
