"""Replace many small observations by a few with the same covariance between all cells."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np

from ...covariance.factors.dense import compute_cholesky
from ...linalg import Array, compute_gram, reduce_blocks
from ...means.base import KnownMean
from ..model import Model
from .complete import compute_scaled_residual

# The scatter of an observation with up to this many cells costs less than a fit's passes over the
# data, provided that there are the second number of observations for each cell.
MAX_CELL_COUNT, MIN_OBSERVATIONS_PER_CELL = 256, 8
# With fewer cells in all, the passes cost less than their fixed overhead.
MIN_DATA_CELL_COUNT = 1 << 14


def compress_residual(data: Array, model: Model) -> tuple[Array, Model] | None:
    """Return one observation per cell, and `model` with a zero mean, to replace the arguments.

    Both give each covariance the same normal likelihood per cell. Return None if that would save
    no time, or if the scatter of the cells is singular.
    """
    count, size = data.shape[0], prod(data.shape[1:])
    is_faster = (
        isinstance(data, np.ndarray)
        and size <= min(MAX_CELL_COUNT, count / MIN_OBSERVATIONS_PER_CELL)
        and data.size >= MIN_DATA_CELL_COUNT
    )
    if not is_faster or model.covariance.is_singular:
        return None

    def sum_block(block: Array, rows: slice) -> Array:
        residual = compute_scaled_residual(block, rows, model, "float64")
        return compute_gram(residual.reshape(-1, size), -1)

    root, is_valid = compute_cholesky(reduce_blocks(sum_block, np.add, data))
    if not is_valid:
        return None
    observations = root.T * (sqrt(model.covariance.scale) * sqrt(size / count))
    return observations.reshape(size, *data.shape[1:]), replace(model, mean=KnownMean(np.zeros(())))
