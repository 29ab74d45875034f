"""Least-squares computations for a linear mean, from its orthonormal regressors (on axis 0)."""

from collections.abc import Iterator

import numpy as np

from ..linalg import Array, average_observations, unfold_axis, zero_outside
from .design import Span
from .results import ResultContext

# Singular values of the fiber design below this fraction of the largest are round-off.
FIBER_RANK_TOLERANCE = 1e-10
# The regressors are orthonormal, so a smaller sum of squares over observed cells is round-off.
MIN_OBSERVED_ENERGY = 1e-12
# Eigenvalues of the information matrix below this fraction of the largest are round-off.
INFORMATION_RANK_TOLERANCE = 1e-13
# A coefficient is undetermined if more than this fraction of its squared norm is in the null space.
MAX_NULL_FRACTION = 1e-10


def average_complete_fibers(
    data: Array, shared_mean: Array, mode: int, complete_mask: Array | None
) -> tuple[Array, Array]:
    """Return the average residual of the marked fibers, and their number at each position."""
    if complete_mask is None:
        counts = np.full(shared_mean.take([0], mode).shape, data.shape[0])
        return average_observations(data, shared_mean.ndim) - shared_mean, counts
    counts = complete_mask.sum(axis=0)
    residuals = zero_outside(complete_mask & ~np.isnan(data), data - shared_mean)
    return residuals.sum(axis=0) / counts.clip(1), counts


def regress_fibers(
    data: Array, values: Array, regressors: Array, mode: int, complete_mask: Array | None
) -> tuple[Array, int]:
    """Regress each slice of `mode` on a constant and on all slices of all regressors.

    Returns:
        The fitted values, shaped like the mean's `get_values()`, and the rank of the regression.
    """
    axis, size = mode + 1 - data.ndim, data.shape[mode + 1]
    fiber_count = values.size // size
    if values.ndim < data.ndim:
        residual, counts = average_complete_fibers(data, values, mode, complete_mask)
    else:
        residual = np.nan_to_num(data - values)
        counts = np.ones(fiber_count) if complete_mask is None else complete_mask
    slices = unfold_axis(regressors, axis, batch=1).reshape(len(regressors) * size, fiber_count)
    design = np.vstack([np.full(fiber_count, fiber_count**-0.5), slices]).T
    weights = np.sqrt(counts.reshape(-1, 1), dtype=float)
    coefficients, _, rank, _ = np.linalg.lstsq(
        design * weights, unfold_axis(residual, axis).T * weights, rcond=FIBER_RANK_TOLERANCE
    )
    fitted = (design @ coefficients).reshape(np.moveaxis(residual, axis, -1).shape)
    return values + np.moveaxis(fitted, -1, axis), int(rank)


def find_undetermined_values(
    regressors: Array, observed_mask: Array, target_regressors: Array
) -> tuple[Array, int]:
    """Mark the target's cells that the observed cells leave undetermined; give the nullity too."""
    observed = regressors[:, observed_mask]
    eigenvalues, eigenvectors = np.linalg.eigh(observed @ observed.T)
    changes = np.tensordot(eigenvectors.T[eigenvalues < MIN_OBSERVED_ENERGY], target_regressors, 1)
    return (changes**2).sum(axis=0) > MIN_OBSERVED_ENERGY / observed_mask.size, len(changes)


def compute_coefficient_variances(
    regressors: Array, span: Span, context: ResultContext
) -> tuple[Array, Array]:
    """Return each coefficient's sampling variance, and a mask of the undetermined coefficients."""
    shape = context.observed_mask.shape
    columns: Iterator[Array] = (np.broadcast_to(regressor, shape) for regressor in regressors)
    if not context.observed_mask.all():
        columns = map(context.impute, columns)
    whitened = np.array([context.covariance.whiten(column).ravel() for column in columns])
    eigenvalues, eigenvectors = np.linalg.eigh(whitened @ whitened.T)
    is_null = eigenvalues < INFORMATION_RANK_TOLERANCE * eigenvalues[-1]
    squares = (eigenvectors.T @ span.to_coefficients) ** 2
    variances = (squares[~is_null] / eigenvalues[~is_null, None]).sum(axis=0)
    return variances, squares[is_null].sum(axis=0) > MAX_NULL_FRACTION * squares.sum(axis=0)
