"""Measure how well the default CP fit recovers components, and how often their number is right."""

import os
import warnings
from pathlib import Path

import numpy as np
from tensorly.decomposition import parafac
from tensorly.metrics import congruence_coefficient

import tensornormal as tn

from .harness import load_real_data, print_header, print_row
from .low_rank_problems import NOISE_FACTORS, PROBLEMS, compute_rms

RANK, PROBLEM_COUNT = 3, 30
# The true ranks of each kind of problem, and a seed that did not serve to set the rule.
TRUE_RANKS, RANK_SEED = (2, 3, 4) * 2, 1000
PROBLEM_GROUPS = {
    "The four kinds of noise above": NOISE_FACTORS,
    "Spectra with scatter, proportional noise or shifted peaks": [
        "spectra, scatter",
        "spectra, proportional noise",
        "spectra, shifted peaks",
    ],
    "Spectra with quenching, or with all four kinds of misfit": [
        "spectra, quenching",
        "spectra, all four",
    ],
}
REAL_RANKS = {"amino": 3, "dorrit": 4, "sugar": 4, "il2": 3, "covid_serology": 2, "Fujita2023": 3}
HIDDEN_FRACTION = 0.1


def print_factor_matches():
    print_header("Mean factor match score", "Noise", "Default fit", "Least squares", "TensorLy")
    for name in NOISE_FACTORS:
        rng, scores = np.random.default_rng(0), []
        for _ in range(PROBLEM_COUNT):
            x, true_factors = PROBLEMS[name](RANK, rng)
            fits = [tn.fit(x, None, tn.CP(RANK), structure) for structure in ("auto", "identity")]
            estimates = [list(fit.mean_model.factors) for fit in fits] + [parafac(x, RANK).factors]
            scores.append(
                [congruence_coefficient(true_factors, factors)[0] for factors in estimates]
            )
        label = name[0].upper() + name[1:]
        print_row(label, *(f"{score:.3f}" for score in np.mean(scores, axis=0)))


def compute_rank_errors(name):
    """Return the sign of the error of `select_rank` on each problem of the kind `name`."""
    rng, errors = np.random.default_rng(RANK_SEED + [*PROBLEMS].index(name)), []
    for count, rank in enumerate(TRUE_RANKS):
        nonnegative = name not in NOISE_FACTORS and count % 2 == 1
        x, _ = PROBLEMS[name](rank, rng)
        selection = tn.select_rank(x, range(1, rank + 3), nonnegative=nonnegative)
        errors.append(np.sign(selection.rank - rank))
    return errors


def print_rank_choices():
    print_header("Rank selection", "Problems", "Right", "Too low", "Too high")
    for label, names in PROBLEM_GROUPS.items():
        errors = [error for name in names for error in compute_rank_errors(name)]
        print_row(label, *(errors.count(sign) for sign in (0, -1, 1)))


def load_tensor(name):
    """Read a real data set. Microbiome counts are R files, and are taken as log(1 + count)."""
    path = Path(os.environ["TENSORNORMAL_DATA"], "as_saved", f"{name}.rda")
    return np.log1p(tn.read(path)) if path.exists() else load_real_data(name)


def print_real_fits():
    columns = "RSS ratio", "RMSE, default fit", "RMSE, least squares"
    print_header("Real data", "Data", "Rank", *columns)
    for name, rank in REAL_RANKS.items():
        x = load_tensor(name)
        hidden_mask = (np.random.default_rng(3).random(x.shape) < HIDDEN_FRACTION) & x.notnull()
        squares, errors = [], []
        for structure in "auto", "identity":
            squares.append(float((tn.fit(x, None, tn.CP(rank), structure).residuals ** 2).sum()))
            fit = tn.fit(x.where(~hidden_mask), None, tn.CP(rank), structure)
            evaluation = fit.record.evaluate_training_data()  # `impute` also calibrates its errors
            imputed = evaluation.mean + evaluation.condition_residual().filled[0]
            errors.append(compute_rms((imputed - x.values)[hidden_mask.values]))
        ratio = f"{squares[0] / squares[1]:.2f}"
        print_row(f"`{name}`", rank, ratio, *(f"{error:#.3g}" for error in errors))


def main():
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        print_factor_matches()
        print_rank_choices()
        if os.environ.get("TENSORNORMAL_DATA"):
            print_real_fits()
