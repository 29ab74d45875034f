"""Measure the coverage of 95% imputation intervals, under true models and on real data."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tensornormal as tn

from .harness import build_ar1, load_real_data, print_header, print_row
from .real_sets import TOLERANCE, load_replicated_sets

REPLICATE_COUNT = 400
NEW_OBSERVATION_COUNT = 30
SHAPE = (4, 5)
NOISE = tn.TensorNormal(
    np.zeros(SHAPE), [build_ar1(4, 0.5) * np.outer([1, 2, 3, 4], [1, 2, 3, 4]), build_ar1(5, 0.7)]
)
# The mean, the number of observations, and the data to impute.
NEW_WITHOUT_DATA = "new, fit saved without data"
TRUE_MODELS = [
    ("free", 6, "training"),
    ("free", 6, "new"),
    ("free", 6, NEW_WITHOUT_DATA),
    ("groups", 6, "new"),
    ("regression", 6, "new"),
    ("additive", 6, "new"),
    ("free", 30, "new"),
    ("CP", 1, "training"),
]
HIDDEN_FRACTION = 0.1


def count_covered(conditional, truth, mask):
    """Return how many cells of `mask` lie in their interval, and how many have one."""
    lower, upper = conditional.interval(0.95)
    mask = mask & np.isfinite(truth + lower)
    return np.array([((lower <= truth) & (truth <= upper))[mask].sum(), mask.sum()])


def format_coverage(counts):
    return f"{counts[0] / counts[1]:.1%}"


def simulate_coverage(mean_name, count, data_name, seed):
    """Return the result of `count_covered` for one simulated data set."""
    rng = np.random.default_rng(seed)
    if mean_name == "CP":
        loadings = [rng.normal(size=(size, 2)) for size in (8, 7, 6)]
        truth = np.einsum("ir,jr,kr->ijk", *loadings) + 0.3 * rng.normal(size=(8, 7, 6))
        mask = rng.random(truth.shape) < HIDDEN_FRACTION
        fit = tn.fit(
            np.where(mask, np.nan, truth), mean=tn.CP(2), covariance="identity", tol=TOLERANCE
        )
        return count_covered(fit.impute(), truth, mask)
    # A linear mean's errors do not depend on its true value, so that is zero.
    truth = NOISE.sample(count + NEW_OBSERVATION_COUNT, rng=rng)
    mask = rng.random(truth.shape) < HIDDEN_FRACTION
    incomplete = np.where(mask, np.nan, truth)
    groups, covariates = np.arange(len(truth)) % 2, rng.normal(size=(len(truth), 1))
    mean, new_covariates = {
        "free": ("free", None),
        "groups": (tn.Groups(groups[:count]), groups[count:]),
        "regression": (tn.Regression(covariates[:count]), covariates[count:]),
        "additive": (tn.Additive(), None),
    }[mean_name]
    if data_name == "training":
        return count_covered(
            tn.fit(incomplete[:count], 0, mean, tol=TOLERANCE).impute(), truth[:count], mask[:count]
        )
    fit = tn.fit(truth[:count], 0, mean, tol=TOLERANCE)
    if data_name == NEW_WITHOUT_DATA:
        with TemporaryDirectory() as directory:
            fit.save(path := Path(directory, "fit.tnfit"), data=False)
            fit = tn.load(path)
    conditional = fit.impute(incomplete[count:], new_covariates)
    return count_covered(conditional, truth[count:], mask[count:])


def print_true_models(models=TRUE_MODELS, replicate_count=REPLICATE_COUNT):
    print_header("Imputation under true models", "True mean", "n", "Data imputed", "Coverage")
    for mean_name, count, data_name in models:
        counts = sum(
            simulate_coverage(mean_name, count, data_name, seed) for seed in range(replicate_count)
        )
        print_row(mean_name, count, data_name, format_coverage(counts))


def simulate_drift(amplitude, seed):
    """Hide a slice in the last quarter of a cycle of its mean and its log standard deviation."""
    rng, count = np.random.default_rng(seed), 200
    truth = NOISE.sample(count, rng=rng)
    means, log_deviations = amplitude * np.sin(
        2 * np.pi * (np.arange(count)[:, None] / count + rng.random((2, 1, 1)))
    )
    truth[:, 0] = truth[:, 0] * np.exp(log_deviations) + means
    training, new = np.split(truth, [3 * count // 4])
    mask = np.zeros(new.shape, bool)
    mask[:, 0] = True
    conditional = tn.fit(training, 0, tol=TOLERANCE).impute(np.where(mask, np.nan, new))
    return count_covered(conditional, new, mask)


def print_drift(amplitudes=(0, 0.5, 1), replicate_count=100):
    print_header("Imputation under drift", "Amplitude", "Coverage", "Data sets below 85%")
    for amplitude in amplitudes:
        counts = np.array([simulate_drift(amplitude, seed) for seed in range(replicate_count)])
        low_fraction = np.mean(counts[:, 0] < 0.85 * counts[:, 1])
        print_row(amplitude, format_coverage(counts.sum(axis=0)), f"{low_fraction:.0%}")


def measure_hidden_cells(truth, mask):
    """Fit `truth` without the cells of `mask`, and return the result of `count_covered`."""
    fit = tn.fit(np.where(mask, np.nan, truth), 0, tol=TOLERANCE)
    return count_covered(fit.impute(), truth, mask)


def print_real_sets(sets):
    """Hide cells (fewer in large observations, to save time), or fibers along the last mode."""
    print_header(
        "Imputation on real data", "Data", "Scattered cells", "Hidden", "Whole fibres", "Hidden"
    )
    for name, truth in sets.items():
        rng = np.random.default_rng(0)
        fraction = HIDDEN_FRACTION if truth[0].size < 1000 else HIDDEN_FRACTION / 4
        cell_counts = measure_hidden_cells(truth, rng.random(truth.shape) < fraction)
        fiber_counts, fiber_count = 0, 0
        while fiber_count < REPLICATE_COUNT:
            fiber_mask = rng.random((*truth.shape[:-1], 1)) < HIDDEN_FRACTION
            fiber_counts += measure_hidden_cells(truth, np.broadcast_to(fiber_mask, truth.shape))
            fiber_count += fiber_mask.sum()
        print_row(
            f"`{name}`",
            format_coverage(cell_counts),
            f"{cell_counts[1]:,}",
            format_coverage(fiber_counts),
            f"{fiber_count:,}",
        )


def print_five_trials(eeg, set_count=4):
    """Fit five random trials, and impute scattered cells in them or in five other trials."""
    print_header("Imputation from five EEG trials", "Data imputed", "Coverage", "Cells")
    totals = {"training": 0, "new": 0}
    for seed in range(set_count):
        rng = np.random.default_rng(seed)
        training, new = eeg[rng.permutation(len(eeg))[:10].reshape(2, 5)]
        mask = rng.random(training.shape) < HIDDEN_FRACTION / 2
        totals["training"] += measure_hidden_cells(training, mask)
        conditional = tn.fit(training, 0).impute(np.where(mask, np.nan, new))
        totals["new"] += count_covered(conditional, new, mask)
    for name, counts in totals.items():
        print_row(name, format_coverage(counts), f"{counts[1]:,}")


def print_hidden_pollutants(air):
    """Fit the first three quarters of the days, and hide a pollutant in the last quarter."""
    print_header("Imputation of one pollutant at all stations", "Pollutant", "Coverage", "Cells")
    is_new = np.arange(len(air)) >= 0.75 * len(air)
    fit, truth = tn.fit(air[~is_new], 0, tol=TOLERANCE), air[is_new]
    for index, name in enumerate(load_real_data("beijing_air").pollutant.values):
        mask = np.zeros(truth.shape, bool)
        mask[:, :, index] = True
        counts = count_covered(fit.impute(np.where(mask, np.nan, truth)), truth, mask)
        print_row(name, format_coverage(counts), f"{counts[1]:,}")


def main():
    print_true_models()
    print_drift()
    if sets := load_replicated_sets():
        print_real_sets(sets)
        print_five_trials(sets["eeg"])
        print_hidden_pollutants(sets["beijing_air"])
