"""Compute the initial estimate for data with missing cells."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..linalg import Array, compute_outer_product, reduce_slices, zero_outside
from ..means.base import Mean
from .incomplete_data import IncompleteData
from .initialization import InitialEstimate, compute_initial_estimate
from .sources.complete import compute_residual


def compute_incomplete_initial_estimate(
    incomplete: IncompleteData,
    mean: Mean,
    may_drop: Sequence[bool],
    replicates: int,
) -> InitialEstimate:
    """Estimate the variances from all observed cells. Correlations start at zero."""
    observed_fraction, completed = (
        incomplete.observed_fraction,
        _impute_with_noise(incomplete, mean),
    )
    initial = compute_initial_estimate(
        completed, mean, [False] * len(may_drop), may_drop, replicates, may_subsample=False
    )
    for mode, summary in enumerate(initial.mode_summaries):
        initial.mode_summaries[mode] = replace(
            summary,
            fiber_count=summary.fiber_count * observed_fraction,
            observed_fraction=observed_fraction,
            unobserved_mask=~incomplete.observed_slice_masks[mode + 1],
        )
    return initial


def _impute_with_noise(incomplete: IncompleteData, mean: Mean) -> Array:
    """Return the data with each missing cell set to the mean plus noise of its slices' variance."""
    data, observed_mask = incomplete.values, incomplete.observed_mask
    squares = zero_outside(observed_mask, compute_residual(data, mean))
    unit = abs(squares).max() or 1
    squares = (squares / unit) ** 2
    overall_variance = squares.sum() / observed_mask.sum() or 1
    slice_totals = zip(
        reduce_slices(np.add, squares)[1:], reduce_slices(np.add, observed_mask)[1:], strict=True
    )
    variance_ratios = (total / count.clip(1) / overall_variance for total, count in slice_totals)
    noise = np.random.default_rng(0).standard_normal(observed_mask.shape)[
        incomplete.observation_ranks
    ]
    noise *= np.sqrt(compute_outer_product(variance_ratios) * overall_variance)
    imputed = mean.get_values() + noise * unit
    if not mean.is_linear:  # an iterative mean is only approximately 0 in an all-zero slice
        imputed *= compute_outer_product(
            reduce_slices(np.logical_or, incomplete.zero_filled != 0)[1:]
        )
    return np.where(observed_mask, data, imputed)
