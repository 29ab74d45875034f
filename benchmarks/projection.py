"""Calibration, power and speed of the projection of new samples."""

import numpy as np
from scipy.optimize import linear_sum_assignment

import tensornormal as tn

from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    print_header,
    print_row,
)

SHAPE, NOISE, LEVEL = (30, 12), 0.02, 0.05
# The centers of the peaks in each mode. The last peak is the analyte that no fit has seen.
CENTERS = [0.2, 0.5, 0.8, 0.35], [0.3, 0.8, 0.5, 0.1]
ANALYTE_AMOUNT = 0.15
FIT_COUNT, NEW_SAMPLE_COUNT = 40, 50
# The level varies most among small training sets, so they get more fits.
MIN_TRAINING_SAMPLE_TOTAL = 1500
# By name: the training sample count, the options of `draw_samples`, and the covariance.
SETTINGS = {
    "5 samples": (5, {}, "identity"),
    "20 samples": (20, {}, "identity"),
    "100 samples": (100, {}, "identity"),
    "20, 30% of the new cells missing": (20, {"missing_fraction": 0.3}, "identity"),
    "20, AR(1) noise, identity covariance": (20, {"rho": 0.7}, "identity"),
    "20, AR(1) noise, default covariance": (20, {"rho": 0.7}, "auto"),
    "20, noise level varies by 30%": (20, {"spread": 0.3}, "identity"),
}


def draw_samples(count, rng, rho=0.0, spread=0.0, missing_fraction=0.0):
    """Return noisy mixtures of three peaks, their signal, and the fourth peak."""
    loadings = (
        np.exp(-(((np.linspace(0, 1, size)[:, None] - centers) / 0.2) ** 2))
        for size, centers in zip(SHAPE, CENTERS, strict=True)
    )
    peaks = np.einsum("jr,kr->rjk", *loadings)
    signal = np.tensordot(rng.random((count, 3)), peaks[:3], 1)
    noise = np.linalg.cholesky(build_ar1(SHAPE[0], rho)) @ rng.normal(size=signal.shape)
    data = signal + NOISE * rng.lognormal(0, spread, (count, 1, 1)) * noise
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data), signal, peaks[3]


def print_calibration():
    print_header(
        "Simulated data", "Training samples", "Rejected", "Rejected with the analyte", "Coverage"
    )
    for name, (count, options, covariance) in SETTINGS.items():
        rates = []
        for seed in range(max(FIT_COUNT, MIN_TRAINING_SAMPLE_TOTAL // count)):
            rng = np.random.default_rng(seed)
            training, *_ = draw_samples(count, rng, **options | {"missing_fraction": 0})
            fit = tn.fit(training, mean=tn.CP(3), covariance=covariance)
            data, signal, analyte = draw_samples(NEW_SAMPLE_COUNT, rng, **options)
            projection = fit.project_samples(data)
            errors = abs(projection.scores - fit.project_samples(signal).scores)
            contaminated = fit.project_samples(data + ANALYTE_AMOUNT * analyte)
            events = (
                projection.p_values <= LEVEL,
                contaminated.p_values <= LEVEL,
                errors < 1.96 * projection.standard_errors,
            )
            rates.append([*map(np.mean, events)])
        standard_errors = np.std(rates, axis=0, ddof=1) / len(rates) ** 0.5
        pairs = zip(np.mean(rates, axis=0), standard_errors, strict=True)
        print_row(name, *(f"{rate:.1%} ± {error:.1%}" for rate, error in pairs))


def print_dorrit_predictions(data):
    """Leave out each clean sample, and correlate its projected scores with the concentrations."""
    data = data.isel(sample=~data.owner_excluded.values.astype(bool))
    names = [name for name in data.coords if name.startswith("conc_")]
    concentrations, indices = np.array([data[name] for name in names]), range(len(data))
    print_header("dorrit, leaving out each sample", "Mean", "Correlations", "Rejected")
    for name, mean in ("CP", tn.CP(4)), ("non-negative CP", tn.CP(4, nonnegative=True)):
        scores, p_values = [], []
        for index in indices:
            fit = tn.fit(data.drop_isel(sample=index), mean=mean)
            # The training samples alone match the components with the analytes.
            known = np.delete(concentrations, index, axis=1)
            correlations = np.corrcoef(known, fit.mean_model.factors["sample"].T)[:4, 4:]
            _, order = linear_sum_assignment(correlations, maximize=True)
            projection = fit.project_samples(data[index])
            scores.append(projection.scores.values[order])
            p_values.append(projection.p_values)
        correlations = np.corrcoef(concentrations, np.transpose(scores)).diagonal(4)
        rejected = f"{np.sum(np.array(p_values) <= LEVEL)} of {len(data)}"
        print_row(name, ", ".join(f"{value:.3f}" for value in correlations), rejected)


def print_real_levels(ranks_by_name):
    print_header("Real samples, held out at random", "Data", "Training samples", "Rejected")
    for name, rank in ranks_by_name.items():
        data = load_real_data(name)
        for count in 20, 100:
            rates = []
            for seed in range(FIT_COUNT // 2):
                order = np.random.default_rng(seed).permutation(len(data))
                mean = tn.CP(rank, nonnegative=name == "sugar")
                fit = tn.fit(data[order[:count]], mean=mean, covariance="identity")
                rates.append(np.mean(fit.project_samples(data[order[count:]]).p_values <= LEVEL))
            error = np.std(rates, ddof=1) / len(rates) ** 0.5
            print_row(f"`{name}`", count, f"{np.mean(rates):.1%} ± {error:.1%}")


def print_speed():
    print_header("1,000 samples", "Missing", "`project_samples`", "`lstsq` for each sample")
    rng = np.random.default_rng(0)
    fit = tn.fit(draw_samples(20, rng)[0], mean=tn.CP(3), covariance="identity")
    design = np.einsum("jr,kr->jkr", *fit.mean_model.factors[1:])
    for fraction in 0, 0.3:
        data, *_ = draw_samples(1000, rng, missing_fraction=fraction)
        pairs = [*zip(data, ~np.isnan(data), strict=True)]
        durations, _ = measure_min_durations(
            lambda data=data: fit.project_samples(data).scores,
            lambda pairs=pairs: [np.linalg.lstsq(design[mask], x[mask]) for x, mask in pairs],
        )
        print_row(f"{fraction:.0%}", *map(format_duration, durations))


def main():
    print_calibration()
    if (data := load_real_data("dorrit")) is not None:
        print_dorrit_predictions(data)
        print_real_levels({"sugar": 4, "covid_serology": 2})
    print_speed()
