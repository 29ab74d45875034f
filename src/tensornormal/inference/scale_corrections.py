"""What refits to resampled residuals miss about the scale: a bias and a skewness.

`residuals` have the observations on axis 0, NaN in missing cells, and values of moderate size.
"""

import numpy as np

from ..linalg import Array
from ..means.base import Mean
from .sandwich import compute_incomplete_sandwich

# The number of resamples for the quantiles. They need no refit.
RESAMPLE_COUNT = 999
# The average of more clusters than this is nearly symmetric.
MAX_SKEWED_CLUSTER_COUNT = 4000
# A smaller spread of the clusters' sums, relative to their total, is round-off.
MIN_RELATIVE_SPREAD = 1e-12


def estimate_residual_fraction(mean: Mean, residuals: Array, clusters: Array) -> float:
    """Return the fraction of the noise's sum of squares that a cellwise `mean` leaves.

    The mean absorbs the variance of its fitted values, which grows with the dependence in clusters.
    """
    absorbed = 0.0
    for design in mean.list_cell_designs(len(residuals)):
        rows = design.rows
        orthonormal = design._replace(contrasts=np.linalg.qr(design.regressors).R)
        weights = np.ones(len(design.regressors))
        sandwich = compute_incomplete_sandwich(
            orthonormal, residuals[rows], weights, clusters[rows]
        )
        absorbed += np.nansum(sandwich.variances)
    return float(1 / (1 + absorbed / np.nansum(residuals**2)))


def compute_width_multipliers(
    residuals: Array, clusters: Array, level: float, rng: np.random.Generator
) -> Array:
    """Return the multipliers, at least 1, of the lower and upper half-widths of the log scale.

    With heavy tails, a sample that underestimates the scale also underestimates its standard error.
    The quantiles of the studentized bootstrap of the mean square allow for that.
    """
    from scipy.special import stdtrit

    squares = residuals.reshape(len(residuals), -1) ** 2
    sums = np.bincount(clusters, np.nansum(squares, axis=1))
    sizes = np.bincount(clusters, np.isfinite(squares).sum(axis=1))
    if (count := len(sums)) > MAX_SKEWED_CLUSTER_COUNT:
        return np.ones(2)
    draws = rng.integers(count, size=(RESAMPLE_COUNT, count))
    with np.errstate(divide="ignore", invalid="ignore"):  # a resample can have no spread
        totals = sums[draws].sum(axis=1)
        averages = totals / sizes[draws].sum(axis=1)
        spreads = (sums[draws] - averages[:, None] * sizes[draws]).std(axis=1, ddof=1)
        statistics = np.log(averages * sizes.sum() / sums.sum()) * totals / (spreads * count**0.5)
    if not (is_varied := spreads > MIN_RELATIVE_SPREAD * totals).any():
        return np.ones(2)
    upper, lower = np.quantile(statistics[is_varied], [(1 + level) / 2, (1 - level) / 2])
    return np.maximum(np.array([upper, -lower]) / stdtrit(count - 1, (1 + level) / 2), 1)
