"""The mode scatter, and the gradient of the log-likelihood in a factor."""

import numpy as np

from ..linalg import Array, check_dense_size, compute_gram, reduce_blocks
from .base import SeparableCovariance
from .factors.base import Factor


def compute_scatter(residual: Array, covariance: SeparableCovariance, mode: int) -> Array:
    """Return the sum of the outer products of a mode's fibers, whitened in every other mode."""
    size, axis = covariance.shape[mode], covariance.get_axis(mode)
    check_dense_size(size, "This mode's scatter", "Request the scatter of a shorter mode.")

    def compute_block_gram(block: Array, rows: slice) -> Array:
        return compute_gram(covariance.whiten(block, skip=mode), axis)

    return reduce_blocks(compute_block_gram, np.add, residual, 8 * size**2, on_device=True)


def compute_factor_gradient(factor: Factor, scatter: Array, fiber_count: float) -> Array:
    """Return the gradient of the summed log-density over symmetric changes of `factor`."""
    solved = factor.solve(factor.solve(scatter, -1), -2)
    gradient = (solved - fiber_count * factor.solve(np.eye(factor.size), -2)) / 2
    return (gradient + gradient.T) / 2
