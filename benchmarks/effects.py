"""Measure the level, the power and the speed of `Fit.test_effect`.

Replicate i of every row has seed i, and every test is at the 5% level.
"""

from functools import partial

import numpy as np

import tensornormal as tn

from .harness import (
    build_ar1,
    format_duration,
    load_real_data,
    measure_min_durations,
    print_header,
    print_row,
)
from .real_sets import FAULTY_EEG_TRIALS, TOLERANCE

REPLICATE_COUNT, PERMUTATION_COUNT, LEVEL = 400, 199, 0.05
LEVEL_COLUMNS = "No effect", "Global test rejects", "Any cell rejects"
SHAPE, RHO, GROUP_SIZE = (8, 10), 0.8, 15


def compute_rejections(fit, rng, term=None):
    """Return whether the global test rejects, and whether any cell does."""
    effect = fit.test_effect(term, PERMUTATION_COUNT, rng)
    return effect.p_value <= LEVEL, np.nanmin(effect.adjusted_p_values) <= LEVEL


def print_rates(name, run_replicate):
    rejections = [run_replicate(np.random.default_rng(seed)) for seed in range(REPLICATE_COUNT)]
    print_row(name, *(f"{rate:.1%}" for rate in np.mean(rejections, axis=0)))


def draw_noise(count, rng):
    factors = [build_ar1(size, RHO) for size in SHAPE]
    return tn.TensorNormal(np.zeros(SHAPE), factors).sample(count, rng)


def simulate_eeg_split(eeg, rng):
    subjects = np.unique_inverse(eeg.subject.values).inverse_indices
    groups = rng.permutation(subjects.max() + 1)[subjects] % 2
    fit = tn.fit(eeg.values, 0, tn.Groups(groups), clusters=subjects, tol=TOLERANCE)
    return compute_rejections(fit, rng)


def simulate_unequal_variances(rng):
    groups = np.repeat([0, 1], [10, 30])
    data = draw_noise(40, rng) * np.where(groups, 1, 3)[:, None, None]
    return compute_rejections(tn.fit(data, 0, tn.Groups(groups)), rng)


def simulate_nuisance_covariates(rng):
    covariates = rng.standard_normal((20, 4)) @ build_ar1(4, 0.5)
    data = draw_noise(20, rng) + 3 * covariates[:, 1, None, None]
    return compute_rejections(tn.fit(data, 0, tn.Regression(covariates)), rng, "x0")


def simulate_random_slopes(rng):
    subjects, conditions = np.repeat(range(12), 4), np.tile([0, 1], 24)
    slopes = draw_noise(12, rng)[subjects] * conditions[:, None, None]
    data = draw_noise(48, rng) + draw_noise(12, rng)[subjects] + slopes
    return compute_rejections(tn.fit(data, 0, tn.Groups(conditions), clusters=subjects), rng)


def compute_max_t_p_value(data, groups, rng):
    """Return the permutation p-value of the largest t statistic, for two groups of equal size."""
    standardized = ((data - data.mean(axis=0)) / data.std(axis=0)).reshape(len(data), -1)
    labels = [groups, *(rng.permutation(groups) for _ in range(PERMUTATION_COUNT))]
    maxima = abs(labels @ standardized).max(axis=1)  # a monotone function of the largest |t|
    return np.mean(maxima >= maxima[0])


def simulate_effect(difference, rng):
    groups = np.repeat([0, 1], GROUP_SIZE)
    data = draw_noise(len(groups), rng) + np.multiply.outer(groups, difference)
    rejections = compute_rejections(tn.fit(data, 0, tn.Groups(groups)), rng)
    return *rejections, compute_max_t_p_value(data, groups, rng) <= LEVEL


def print_levels(eeg):
    print_header("Level", *LEVEL_COLUMNS)
    if eeg is not None:
        print_rates("`eeg`, subjects split at random", partial(simulate_eeg_split, eeg))
    print_rates("groups of 10 and 30, with s.d. 3 and 1", simulate_unequal_variances)
    print_rates("one of 4 correlated covariates, n = 20", simulate_nuisance_covariates)
    print_rates("12 subjects with random condition effects", simulate_random_slopes)


def print_power():
    print_header("Power", "Effect", "Global test", "Any cell", "Largest t")
    sparse = np.zeros(SHAPE)
    sparse[[1, 4, 6], [2, 7, 4]] = 0.5
    rows, columns = (np.sin(np.pi * (np.arange(size) + 0.5) / size) for size in SHAPE)
    for name, difference in {
        "0.5 s.d. in 3 cells": sparse,
        "a smooth peak of 1 s.d.": np.outer(rows, columns),
    }.items():
        print_rates(name, partial(simulate_effect, difference))


def print_real_effects(eeg):
    print_header("Real groups", "Data", "Groups", "p-value", "Significant cells", "Fit", "Test")
    for name, data, sample_dim, groups, clusters in (
        ("covid_serology", load_real_data("covid_serology"), "sample", "status", None),
        ("eeg", eeg, "trial", "group", "subject"),
    ):
        fit_groups = partial(tn.fit, data, sample_dim, tn.Groups(groups), clusters=clusters)
        times, (_, effect) = measure_min_durations(fit_groups, fit_groups().test_effect)
        p_values = effect.adjusted_p_values
        cells = f"{int((p_values <= LEVEL).sum())} of {p_values.size}"
        print_row(f"`{name}`", f"`{groups}`", effect.p_value, cells, *map(format_duration, times))


def main():
    if (eeg := load_real_data("eeg")) is None:
        print("\nTENSORNORMAL_DATA is not set, so the real data sets are omitted.")
    else:
        eeg = eeg.drop_isel(trial=FAULTY_EEG_TRIALS)
        print_real_effects(eeg)
    print_levels(eeg)
    print_power()
