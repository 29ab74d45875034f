"""The size and the shape of imputation errors, relative to their predicted standard deviation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..linalg import TINY, Array
from .held_out_errors import HeldOutErrors

# The model's own distribution has the weight of this many held-out cells.
PRIOR_CELL_COUNT = 20
NORMAL_MEAN_ABSOLUTE_ERROR = (2 / np.pi) ** 0.5
# The multiplier of a category is shrunk towards 1 by at least this many cells, because errors in
# adjacent missing cells are correlated.
MIN_SHRINKAGE_CELL_COUNT = 10
# Fewer cells say too little about the tails of a category.
MIN_TAIL_CELL_COUNT = 30


def compute_t_quantile(level: float, df: Array) -> Array:
    """Return the half-width of the central interval of a t distribution; `df` may be infinite."""
    from scipy.special import stdtrit

    return -stdtrit(df, (1 - level) / 2)


def compute_unit_quantile(level: float, df: float) -> float:
    """Like `compute_t_quantile`, for the distribution scaled to unit variance."""
    return float(compute_t_quantile(level, df) * np.sqrt(1 - 2 / df))


@dataclass(frozen=True)
class ErrorDistribution:
    """An error is a width for its cell times a symmetric variable with a mean square of 1.

    That variable is a mixture of the held-out errors and a t distribution. The widths follow the
    mean absolute error, which is robust. Where the tails differ between categories, the root mean
    square error is not proportional to it, so each cell has a ratio between the two.

    Attributes:
        multipliers: The root mean square error of each cell that is imputed.
        tail_ratios: Each multiplier over the width of its cell.
        errors: The absolute held-out errors, each divided by its width.
        empirical_weight: Their weight in the mixture.
    """

    multipliers: Array
    tail_ratios: Array
    errors: Array
    empirical_weight: float

    @classmethod
    def from_folds(cls, folds: Sequence[HeldOutErrors], target_categories: Array) -> Self:
        """`target_categories` is the result of `categorize_cells` for the cells to impute."""
        if not folds:
            ones = np.ones(target_categories.shape[1])
            return cls(ones, ones, np.zeros(0), 0.0)
        values, cells, categories = (np.concat(x, axis=-1) for x in zip(*folds, strict=True))
        _, inverse, repeat_counts = np.unique(cells, return_inverse=True, return_counts=True)
        weights = 1 / repeat_counts[inverse]
        fold_indices = np.repeat(range(len(folds)), [len(fold.values) for fold in folds])
        # Multipliers that were fitted to the same errors would make them look too small.
        # That includes their overall level, which differs between folds if the data drifts.
        errors = values.copy()
        for index in range(len(folds)):
            mask = fold_indices == index
            others = mask if mask.all() else ~mask
            errors[mask] /= _fit_multipliers(
                values[others], weights[others], categories[:, others], categories[:, mask]
            )
        weight = len(repeat_counts) / (len(repeat_counts) + PRIOR_CELL_COUNT)
        scale = np.sqrt(weight * np.mean(errors**2) + 1 - weight)
        widths = scale * _fit_multipliers(values, weights, categories, target_categories)
        tail_ratios = _fit_tail_ratios(errors, weights, categories, target_categories)
        return cls(widths * tail_ratios, tail_ratios, np.sort(errors / scale), weight)

    def compute_quantile(self, level: float, df: float) -> Array:
        """Return each cell's `level` quantile of the absolute error, over its multiplier."""
        return self._compute_mixture_quantile(level, df) / self.tail_ratios

    def _compute_mixture_quantile(self, level: float, df: float) -> float:
        """Return the `level` quantile of the absolute variable, whose t component has `df`."""
        from scipy.optimize import brentq
        from scipy.special import stdtr

        t_quantile = compute_unit_quantile(level, df)
        if not len(self.errors):
            return t_quantile
        knots = np.append(0, self.errors)
        knot_tails = np.linspace(1, 0, len(knots))

        def compute_excess_tail(value: float) -> float:
            t_tail = 2 * stdtr(df, -value / np.sqrt(1 - 2 / df))
            empirical_tail = np.interp(value, knots, knot_tails, left=1)
            tail = t_tail + self.empirical_weight * (empirical_tail - t_tail)
            return float(tail - (1 - level))

        return max(float(brentq(compute_excess_tail, -1, 2 * max(knots[-1], t_quantile))), 0)


def _fit_multipliers(
    values: Array, weights: Array, categories: Array, target_categories: Array
) -> Array:
    """Return the level of `values`, times one multiplier for each row of `target_categories`.

    Each is the mean of `values` in its category over their overall mean, shrunk towards 1 by
    empirical Bayes: a category counts for more where the categories differ by more than noise.
    """
    total = weights @ values / NORMAL_MEAN_ABSOLUTE_ERROR + PRIOR_CELL_COUNT
    multipliers = np.full(target_categories.shape[1], total / (weights.sum() + PRIOR_CELL_COUNT))
    for indices, target_indices in zip(categories, target_categories, strict=True):
        values = values / max(np.average(values, weights=weights), TINY)
        size = max(indices.max(), target_indices.max()) + 1
        counts = np.bincount(indices, weights, size)
        excess_sums = np.bincount(indices, weights * (values - 1), size)
        variance = np.average((values - 1) ** 2, weights=weights)
        between_sum = (excess_sums**2 / counts.clip(TINY)).sum()
        signal = (between_sum - (np.count_nonzero(counts) - 1) * variance) / counts.sum()
        if signal > 0:
            effects = 1 + excess_sums / (counts + max(variance / signal, MIN_SHRINKAGE_CELL_COUNT))
            values = values / effects[indices]
            multipliers *= effects[target_indices]
    return multipliers


def _fit_tail_ratios(
    errors: Array, weights: Array, categories: Array, target_categories: Array
) -> Array:
    """Return the root mean square of `errors` in each target's categories, over that of all.

    The categories are shrunk together on the log scale, where one with extreme errors can neither
    inflate the others nor hide its difference from them.
    """
    squares, ratios = errors**2, np.ones(target_categories.shape[1])
    for indices, target_indices in zip(categories, target_categories, strict=True):
        size = max(indices.max(), target_indices.max()) + 1
        moments = np.array([np.bincount(indices, weights * squares**k, size) for k in range(3)])
        is_large = (moments[0] >= MIN_TAIL_CELL_COUNT) & (moments[2] > 0)
        if is_large.sum() < 2:
            continue
        counts, sums, square_sums = moments[:, is_large]
        log_means = np.log(sums / counts)
        log_means -= np.average(log_means, weights=counts)
        variance = np.average(counts * square_sums / sums**2 - 1, weights=counts)
        signal = (counts @ log_means**2 - (len(counts) - 1) * variance) / counts.sum()
        if signal > 0:
            effects = np.ones(size)
            effects[is_large] = np.exp(log_means * counts / (counts + variance / signal))
            effects *= np.mean(squares / effects[indices]) / np.mean(squares)
            squares, ratios = squares / effects[indices], ratios * effects[target_indices]
    return np.sqrt(ratios)
