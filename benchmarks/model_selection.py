"""`select_model` on real data, beside Ledoit-Wolf and factor analysis."""

import warnings
from time import process_time

import numpy as np
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.decomposition import FactorAnalysis

import tensornormal as tn

from .harness import measure_peak_bytes, print_header, print_row
from .real_sets import load_replicated_sets

FOLD_COUNT, HIDDEN_FRACTION, TOLERANCE = 4, 0.1, 1e-5
FACTOR_COUNTS = (1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 90)
LARGE_SHAPES = [(20_000, 8, 6, 5), (600, 32, 16, 16)]


def split_rows(data):
    """Yield the training and the held-out observations of each contiguous fold."""
    for fold in np.array_split(np.arange(len(data)), FOLD_COUNT):
        yield np.delete(data, fold, axis=0), data[fold]


def score_low_rank_normal(rows, mean, loadings, variances):
    """Return the log-density of the observed cells under loadingsᵀ loadings + diag(variances)."""
    total, observed_mask = 0.0, ~np.isnan(rows)
    for mask in np.unique(observed_mask, axis=0):
        deviations = np.sqrt(variances[mask])
        residuals = (rows[(observed_mask == mask).all(axis=1)] - mean)[:, mask] / deviations
        scaled = loadings[:, mask] / deviations
        root = np.linalg.cholesky(np.eye(len(scaled)) + scaled @ scaled.T)
        explained = np.linalg.solve(root, scaled @ residuals.T)
        log_det = 2 * np.log(root.diagonal()).sum() + np.log(2 * np.pi * deviations**2).sum()
        total -= ((residuals**2).sum() - (explained**2).sum() + len(residuals) * log_det) / 2
    return total


def score_ledoit_wolf(training, held_out):
    """The cells are standardized, which suits Ledoit-Wolf's target."""
    mean, deviations = training.mean(axis=0), training.std(axis=0)
    weight = ledoit_wolf_shrinkage(training / deviations)
    loadings = np.linalg.qr(training - mean, mode="r") * np.sqrt((1 - weight) / len(training))
    return score_low_rank_normal(held_out, mean, loadings, weight * deviations**2)


def score_factors(training, held_out, factor_count):
    model = FactorAnalysis(factor_count, tol=1e-4 * training.size, random_state=0).fit(training)
    return score_low_rank_normal(held_out, model.mean_, model.components_, model.noise_variance_)


def score_factor_analysis(training, held_out):
    """Add factors until two successive counts predict worse than the best, in inner folds."""
    scores = {}
    for count in FACTOR_COUNTS:
        if count < min(len(training) // 2, training.shape[1]):
            scores[count] = sum(score_factors(*split, count) for split in split_rows(training))
        if max(scores, key=scores.get) not in [*scores][-2:]:
            break
    return score_factors(training, held_out, max(scores, key=scores.get))


def sum_imputation_errors(fit, held_out, hidden_mask, deviations):
    imputed = fit.distribution.condition(np.where(hidden_mask, np.nan, held_out)).mean
    return np.nansum((((imputed - held_out) / deviations) ** 2)[hidden_mask])


def evaluate_fold(training, held_out, rng):
    """Return the summed scores and squared errors, the choice, and its CPU time."""
    separable = tn.fit(training, 0, tol=TOLERANCE)
    start_time = process_time()
    best = tn.select_model(training, 0, n_jobs=1, tol=TOLERANCE).best
    duration = process_time() - start_time
    # The peers need complete training data.
    completed = separable.distribution.condition(training).sample(1, rng)[0]
    rows = completed.reshape(len(training), -1), held_out.reshape(len(held_out), -1)
    hidden_mask = (rng.random(held_out.shape) < HIDDEN_FRACTION) & ~np.isnan(held_out)
    deviations = np.nanstd(training, axis=0)
    totals = [
        *(fit.score(held_out).sum() for fit in (separable, best)),
        score_ledoit_wolf(*rows),
        score_factor_analysis(*rows),
        *(
            sum_imputation_errors(fit, held_out, hidden_mask, deviations)
            for fit in (separable, best)
        ),
        hidden_mask.sum(),
    ]
    choice = ["t"] * bool(np.isfinite(best.df)) + [*best.distribution.nonseparable]
    return totals, " + ".join(choice) or "separable", duration


def print_real_sets(data_sets):
    print_header(
        "Held-out gain over the separable normal fit",
        *("Set", "`select_model`", "Ledoit-Wolf", "Factor analysis", "Imputation error"),
        *("Most frequent choice", "CPU time"),
    )
    for name, data in data_sets.items():
        rng = np.random.default_rng(0)
        results = [evaluate_fold(*split, rng) for split in split_rows(data)]
        totals, choices, durations = zip(*results, strict=True)
        baseline, *scores, baseline_error, error, hidden_count = np.sum(totals, axis=0)
        print_row(
            f"`{name}`",
            *(f"{(score - baseline) / np.isfinite(data).sum():+.3f}" for score in scores),
            f"{np.sqrt(baseline_error / hidden_count):.3f} to {np.sqrt(error / hidden_count):.3f}",
            max(choices, key=choices.count),
            f"{max(durations):.0f} s",
        )


def print_memory():
    print_header("Memory of select_model", "Data", "Peak memory over the data's size")
    for shape in LARGE_SHAPES:
        rng = np.random.default_rng(0)
        data = rng.standard_normal(shape).cumsum(axis=1).cumsum(axis=2) + rng.standard_normal(shape)
        peak = measure_peak_bytes(lambda data=data: tn.select_model(data, 0, tol=1e-5))
        print_row(" x ".join(map(str, shape)), f"{peak / data.nbytes:.1f}")


def main():
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        print_real_sets(load_replicated_sets())
        print_memory()
