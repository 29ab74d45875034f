"""Density, draws and entropy. Observations are stacked on axis 0."""

from collections.abc import Callable
from math import log, pi
from typing import Any

import numpy as np

from ..linalg import (
    Array,
    apply_blockwise,
    concatenate_blocks,
    reshape_array,
    subtract_float64,
    sum_row_squares,
)
from .base import Covariance

LOG_2PI = log(2 * pi)
# BLAS is slow on the narrow products of an observation with at most this many cells. From the
# second number of observations, building the whole whitening matrix pays.
MAX_WHITENER_SIZE, MIN_WHITENER_OBSERVATIONS = 36, 1000


def compute_squared_norms(x: Array, mean: Array, covariance: Covariance) -> Array:
    """Return each squared Mahalanobis norm. `mean` is one observation, or has the shape of `x`."""

    is_mean_shared, whiten = mean.ndim < x.ndim, _select_whitening(x, covariance)

    def compute_block_norms(block: Array, rows: slice) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):  # callers check for non-finite norms
            residual = subtract_float64(block, mean if is_mean_shared else mean[rows, ...])
            return sum_row_squares(reshape_array(whiten(residual), block.shape[0], covariance.rank))

    return concatenate_blocks(compute_block_norms, x, on_device=True)


def _select_whitening(x: Array, covariance: Covariance) -> Callable[[Array], Array]:
    """Return `covariance.whiten` or, for many small observations, one product with its matrix."""
    size = covariance.rank
    if (
        type(x) is not np.ndarray
        or size > MAX_WHITENER_SIZE
        or len(x) < MIN_WHITENER_OBSERVATIONS
        or covariance.is_singular
        or covariance.batch_shape
    ):
        return covariance.whiten
    matrix = covariance.whiten(np.eye(size).reshape(size, *covariance.shape)).reshape(size, size)
    return lambda residual: residual.reshape(-1, size) @ matrix


def compute_log_density(squared_norm: Any, covariance: Covariance) -> Any:
    """Return the log-density of an observation with this squared Mahalanobis norm."""
    return -0.5 * (squared_norm + covariance.rank * (LOG_2PI + covariance.log_det_per_cell))


def draw_noise(observation_count: int, covariance: Covariance, rng: np.random.Generator) -> Array:
    """Draw observations with zero mean."""
    noise = rng.standard_normal((observation_count, *covariance.ranks))
    draws = np.empty((observation_count, *covariance.shape)) if covariance.is_singular else noise
    return apply_blockwise(lambda block, rows: covariance.colorize(block), noise, draws)


def compute_entropy(covariance: Covariance) -> float:
    return -compute_log_density(covariance.rank, covariance)
