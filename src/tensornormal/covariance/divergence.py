"""The Kullback-Leibler divergence between separable normal distributions."""

from math import inf

import numpy as np

from ..linalg import Array, sum_squares
from .base import SeparableCovariance
from .density import compute_entropy, compute_log_density
from .factors.base import CorrelationFunction, Factor, PrecisionBand
from .factors.conditional import extract_bands
from .support import find_support_violations


def compute_kl_divergence(
    mean_difference: Array, first: SeparableCovariance, second: SeparableCovariance
) -> float:
    """Return KL(first ‖ second), which is infinite if the supports differ."""
    if first.ranks != second.ranks or find_support_violations(
        mean_difference[None], np.zeros(()), second
    ):
        return inf
    trace = first.scale / second.scale
    for first_factor, second_factor in zip(first.factors, second.factors, strict=True):
        trace *= _compute_trace(first_factor, second_factor, second.support_tolerance)
    cross_entropy = -compute_log_density(
        trace + sum_squares(second.whiten(mean_difference)), second
    )
    return max(cross_entropy - compute_entropy(first), 0.0)


def _compute_trace(first: Factor, second: Factor, support_tolerance: float) -> float:
    """Return the trace of `first` times the precision of `second`; infinite off its support.

    If one of them is diagonal or exchangeable, or that precision is banded, no matrix is needed.
    """
    variances = first.compute_variances()
    is_varying = second.compute_variances() > 0
    if is_varying.sum() == second.rank and np.array_equal(variances > 0, is_varying):
        diagonal_sum = float(variances @ second.compute_precisions())
        if first.is_uncorrelated or second.is_uncorrelated:
            return diagonal_sum
        if (function := first.get_correlation_function()) and (band := second.get_precision_band()):
            return diagonal_sum + 2 * _sum_band_products(function, second, band)
        if precision := second.get_uniform_precision():
            total = first.apply(is_varying / 1.0, -1).sum()
            return float(precision.diagonal * variances.sum() + precision.constant * total)
        if precision := first.get_uniform_precision():
            # The covariance is (I - c 11ᵀ / (a + c d)) / a, by the Sherman-Morrison formula.
            _, diagonal, constant = precision
            total = second.solve(is_varying / 1.0, -1).sum()
            correction = constant * total / (diagonal + constant * second.rank)
            return float((second.compute_precisions().sum() - correction) / diagonal)
    root = first.build_root_matrix()
    off_support_part = abs(root - second.project(root, -2))
    if (off_support_part > support_tolerance * np.sqrt(variances)[:, None]).any():
        return inf
    return sum_squares(second.whiten(root, -2))


def _sum_band_products(function: CorrelationFunction, factor: Factor, band: PrecisionBand) -> float:
    """Return the sum above the diagonal of the correlations times the precision of `factor`."""
    indices, width = band.indices, min(band.width, len(band.indices) - 1)
    bands, positions = extract_bands(factor, band._replace(width=width)), np.zeros(factor.size, int)
    positions[function.indices] = np.arange(len(function.indices))
    positions, total = positions[indices], 0.0
    for lag in range(1, width + 1):
        distances = function.measure_distances(positions[:-lag], positions[lag:])
        total += bands[lag, :-lag] @ function.compute_correlations(distances)
    return float(total)
