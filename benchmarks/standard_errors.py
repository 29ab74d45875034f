"""Measure the level, power and coverage of the standard errors of linear means."""

import warnings
from functools import partial

import numpy as np
from scipy import stats

import tensornormal as tn

from .harness import build_ar1, print_header, print_row
from .real_sets import TOLERANCE, load_replicated_sets

REPLICATE_COUNT = 400
# Each replicate of one tensor simulates 99 refits.
ONE_TENSOR_REPLICATE_COUNT = 30
# A fit to all observations of a large set has this many random splits, as separate covariates.
SPLITS_PER_FIT = {"eeg": 4, "beijing_air": 8}
SHAPE = (5, 4)
FACTORS = [build_ar1(5, 0.5) * np.outer(*[np.linspace(0.7, 1.3, 5)] * 2), build_ar1(4, 0.6)]
NOISE = tn.TensorNormal(np.zeros(SHAPE), FACTORS)
# The mean, the number of observations, and the noise.
COVERAGE_SETTINGS = [
    *((mean, 6, "normal") for mean in ("free", "groups", "regression", "constant", "additive")),
    ("linear", 6, "normal"),
    ("varying", 6, "normal"),
    ("additive", 60, "normal"),
    ("free", 12, "missing"),
    ("regression", 100, "t"),
    ("regression", 30, "unequal"),
    ("regression", 40, "clustered"),
    ("additive", 40, "clustered"),
    ("linear", 1, "normal"),
]
MEAN_NAMES = {"varying": "linear, with a design for each observation"}
NOISE_NAMES = {
    "missing": "normal, 10% missing",
    "t": "t, df 4",
    "unequal": "three times as large in one group",
    "clustered": "clusters of 4",
}


def find_rejections(fit):
    """Return for each coefficient whether its 95% interval excludes zero; NaN if it has none."""
    model = fit.mean_model
    limits = stats.t.ppf(0.975, model.degrees_of_freedom) * model.standard_errors
    return np.where(np.isnan(limits), np.nan, abs(model.coefficients) > limits)


def measure_rejection_rates(draw_data, split_count=1):
    """Return each cell's rejection rate for a difference between two halves of the observations.

    The rates of the fit's standard errors, and those of a t-test, are on axis 0. The first split
    of a fit has the even and the odd observations, and any others are random.
    """
    rejections = []
    for seed in range(REPLICATE_COUNT // split_count):
        data = draw_data(rng := np.random.default_rng([2, seed]))
        is_odd = np.arange(len(data)) % 2 == 1
        splits = np.array([is_odd, *(rng.permutation(is_odd) for _ in range(split_count - 1))])
        fit = tn.fit(data, 0, tn.Regression(splits.T * 1.0), tol=TOLERANCE)
        references = [find_t_test_rejections(data[split], data[~split]) for split in splits]
        rejections += zip(find_rejections(fit)[1:], references, strict=True)
    return np.ma.masked_invalid(rejections).mean(axis=0).reshape(2, -1)


def find_t_test_rejections(*groups):
    """Like `find_rejections`, for Student's t-test on the observed values of each cell."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for empty cells
        summaries = [
            (np.nanmean(group, 0), np.nanstd(group, 0, ddof=1), np.isfinite(group).sum(0))
            for group in groups
        ]
        p_values = stats.ttest_ind_from_stats(*summaries[0], *summaries[1]).pvalue
    return np.where(np.isnan(p_values), np.nan, p_values < 0.05)


def measure_level(data, count, split_count=1):
    """Format the rates for `count` random observations of `data`."""
    rates = measure_rejection_rates(
        lambda rng: data[rng.permutation(len(data))[:count]], split_count
    )
    return [f"{100 * row.mean():.1f} ({100 * row.max():.1f})" for row in rates]


def print_levels(sets):
    title = "Cells that differ at 5% between random groups, in % (highest cell)"
    print_header(title, "Data", "n", "Standard errors", "t-test")
    for name, data in sets.items():
        for count, split_count in (8, 1), (20, 1), (len(data), SPLITS_PER_FIT.get(name, 1)):
            print_row(f"`{name}`", count, *measure_level(data, count, split_count))


def print_power():
    print_header("Power under a true model, in %", "n", "Standard errors", "t-test")
    for count in 8, 20:
        rates = measure_rejection_rates(partial(draw_data_with_effect, count))
        print_row(count, *(f"{100 * row.mean():.1f}" for row in rates))


def draw_data_with_effect(count, rng):
    effect = np.multiply.outer(np.arange(count) % 2, np.sqrt(np.diag(FACTORS[0]))[:, None])
    return NOISE.sample(count, rng) + 5.5 / count**0.5 * effect


def fit_zero_mean_data(mean, count, noise, rng):
    """Fit `mean` to a draw whose true coefficients are zero."""
    indices = np.arange(count)
    data, covariate, options = NOISE.sample(count, rng), rng.normal(size=count), {}
    if noise == "missing":
        data[rng.random(data.shape) < 0.1] = np.nan
    elif noise == "t":
        data, options = data / np.sqrt(rng.chisquare(4, (count, 1, 1))), {"family": "t"}
    elif noise == "unequal":
        covariate = indices % 3 == 0
        data[covariate] *= 3
    elif noise == "clustered":
        clusters = indices // 4
        data += NOISE.sample(count, rng)[clusters]
        covariate, options = clusters % 2, {"clusters": clusters}
    means = {
        "groups": tn.Groups(indices % 2),
        "regression": tn.Regression(covariate.astype(float)),
        "additive": tn.Additive(),
        "linear": tn.Linear(rng.normal(size=(*SHAPE, 3))),
        "varying": tn.Linear(rng.normal(size=(count, *SHAPE, 3))),
    }
    if count == 1:
        data = tn.TensorNormal(np.zeros(SHAPE), [build_ar1(5, 0.5), FACTORS[1]]).sample(1, rng)
        return tn.fit(data[0], None, means[mean], "ar1")
    return tn.fit(data, 0, means.get(mean, mean), ["full", "ar1"], tol=TOLERANCE, **options)


def print_coverage():
    print_header("Coverage of 95% intervals, in %", "Mean", "n", "Noise", "Models", "Coverage")
    for mean, count, noise in COVERAGE_SETTINGS:
        replicate_count = REPLICATE_COUNT if count > 1 else ONE_TENSOR_REPLICATE_COUNT
        fits = (
            fit_zero_mean_data(mean, count, noise, np.random.default_rng([3, seed]))
            for seed in range(replicate_count)
        )
        coverage = 1 - np.mean([find_rejections(fit) for fit in fits])
        names = MEAN_NAMES.get(mean, mean), count, NOISE_NAMES.get(noise, noise)
        print_row(*names, replicate_count, f"{100 * coverage:.1f}")


def main():
    print_power()
    print_coverage()
    if sets := load_replicated_sets():
        print_levels(sets)
