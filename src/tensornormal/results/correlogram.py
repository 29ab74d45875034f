"""The empirical correlation of the residual against distance or lag, and the fitted curve."""

from math import prod
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..diagnostics.context import DiagnosticContext
from ..inference.held_out_slices import SliceGeometry
from ..linalg import TINY, Array, unfold_axis

# Pairs at more distinct distances than this are pooled, in bins with equal numbers of pairs.
MAX_BIN_COUNT = 30
# Fibers are subsampled to about this many cells, and slices that lie on no line to this many.
MAX_CELL_COUNT, MAX_SLICE_COUNT = 1 << 20, 400
# On a line, the lags reach twice as far as the fitted correlation exceeds this value, within the
# count and the fraction of the line that follow. Longer lags have few independent pairs.
MIN_CORRELATION, MIN_LAG_COUNT, MAX_LAG_FRACTION = 0.05, 12, 1 / 3
CURVE_POINT_COUNT = 200


class Correlogram(NamedTuple):
    """The empirical `correlations` at `distances`, and the fitted curve."""

    distances: Array
    correlations: Array
    curve_distances: Array
    curve: Array
    unit: str

    def measure_largest_difference(self) -> float:
        fitted = np.interp(self.distances, self.curve_distances, self.curve)
        return float(abs(self.correlations - fitted).max())


def compute_correlogram(context: DiagnosticContext, mode: int) -> Correlogram | None:
    """Return None unless the correlation along `mode` is a function of distance."""
    covariance = context.evaluation.covariance
    factor, mask = covariance.separable_part.factors[mode], context.active_mask
    axis = mode - len(covariance.shape)
    is_active = unfold_axis(mask, axis)
    geometry = SliceGeometry(factor, np.flatnonzero(is_active.any(axis=1)))
    if geometry.function is None or len(geometry.observed) < 2 or covariance.fits_all_covariances:
        return None
    standardized = context.residual.raw[0] / covariance.compute_deviations().clip(TINY)
    fibers = np.flatnonzero(is_active.any(axis=0))[:: -(-mask.size // MAX_CELL_COUNT)]
    values = unfold_axis(np.where(mask, standardized, 0), axis)[:, fibers]
    weights = is_active[:, fibers] / 1.0
    if geometry.ends:
        distances, sums = _sum_lagged_pairs(values, weights, geometry, covariance, mode)
    else:
        distances, sums = _sum_all_pairs(values, weights, geometry)
    if not (is_used := sums[1] * sums[2] > 0).any():
        return None
    distances, correlations = _pool_pairs(distances[is_used], sums[:, is_used])
    curve_distances = np.linspace(0, distances.max(), CURVE_POINT_COUNT)
    if geometry.function.unit == "steps":
        curve_distances = np.unique(curve_distances.round().astype(int).clip(1))
    curve = _compute_fitted_correlations(covariance, mode, curve_distances)
    return Correlogram(distances, correlations, curve_distances, curve, geometry.function.unit)


def _compute_fitted_correlations(covariance: Covariance, mode: int, distances: Array) -> Array:
    """Average the terms by their variance. A term with no function of distance is white."""
    total, correlations = 0.0, np.zeros(len(distances))
    for term in covariance.list_terms():
        variance = term.scale * prod(factor.compute_average_variance() for factor in term.factors)
        total += variance
        if function := term.factors[mode].get_correlation_function():
            correlations += variance * function.compute_correlations(distances)
    return correlations / total


def _sum_all_pairs(values: Array, weights: Array, geometry: SliceGeometry) -> tuple[Array, Array]:
    """Return each pair's distance, and its sums of products and of squares on common fibers."""
    indices = geometry.observed[:: -(-len(geometry.observed) // MAX_SLICE_COUNT)]
    values, (first, second) = values[indices], np.triu_indices(len(indices), 1)
    products, squares = values @ values.T, values**2 @ weights[indices].T
    sums = np.array([matrix[first, second] for matrix in (products, squares, squares.T)])
    return geometry.measure_distances(indices[first], indices[second]), sums


def _sum_lagged_pairs(
    values: Array, weights: Array, geometry: SliceGeometry, covariance: Covariance, mode: int
) -> tuple[Array, Array]:
    """Like `_sum_all_pairs`, for the pairs at some lags along a line."""
    order = geometry.sort_by_distance(geometry.ends[0])
    values, weights = values[order], weights[order]
    fitted = _compute_fitted_correlations(
        covariance, mode, geometry.measure_distances(order[0], order)
    )
    reach = 2.0 * int(np.flatnonzero(abs(fitted) > MIN_CORRELATION).max(initial=0))
    reach = min(max(min(reach, MAX_LAG_FRACTION * len(order)), MIN_LAG_COUNT), len(order) - 1)
    distances, sums = [], []
    for lag in np.unique(np.linspace(1, reach, MAX_BIN_COUNT).round().astype(int)):
        first, second = values[:-lag], values[lag:]
        distances.append(geometry.measure_distances(order[:-lag], order[lag:]))
        pairs = (first, second), (first**2, weights[lag:]), (second**2, weights[:-lag])
        sums.append([np.vecdot(*pair) for pair in pairs])
    return np.concat(distances), np.concat(sums, axis=1)


def _pool_pairs(distances: Array, sums: Array) -> tuple[Array, Array]:
    """Return the average distance and the correlation of each bin."""
    edges = np.unique(distances)
    if len(edges) > MAX_BIN_COUNT:
        edges = np.quantile(distances, np.arange(1, MAX_BIN_COUNT + 1) / MAX_BIN_COUNT)
    bins = np.unique(np.searchsorted(edges, distances), return_inverse=True)[1]
    products, first_squares, second_squares = (np.bincount(bins, row) for row in sums)
    return (
        np.bincount(bins, distances) / np.bincount(bins),
        products / np.sqrt(first_squares * second_squares),
    )
