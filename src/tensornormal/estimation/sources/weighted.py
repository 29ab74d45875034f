"""A pass over complete data in which the family weights each observation."""

from collections.abc import Sequence

import numpy as np

from ...linalg import Array, broadcast_batch_scalars, map_blocks, split_into_blocks
from ..model import DegenerateError, Model, Statistics
from .complete import (
    MEAN_TOLERANCE_FRACTION,
    compute_scaled_residual,
    measure_mean_update,
    pool_statistics,
)

# If one observation has this multiple of all other weights, the mean passes through it and the
# likelihood is unbounded.
MAX_WEIGHT_RATIO = 1e6


class WeightedData:
    """Takes one step for the mean in each pass, so it suits any covariance."""

    def __init__(self, data: Array, tol: float, dtype: str) -> None:
        self.data, self.mean_tol, self.dtype = data, MEAN_TOLERANCE_FRACTION * tol, dtype

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        covariance, rank, family = model.covariance, model.covariance.rank, model.family

        def sum_block(rows: slice) -> list[Array]:
            residual = compute_scaled_residual(self.data[rows], rows, model, self.dtype)
            prepared = covariance.prepare_residuals(residual)
            norms = covariance.sum_statistics(prepared, [], batch=1)[0].astype(np.float64)
            weights = family.compute_weights(norms, rank)
            prepared *= broadcast_batch_scalars(np.sqrt(weights), prepared)
            return [norms, *covariance.sum_statistics(prepared, blocks)]

        sums = map_blocks(sum_block, split_into_blocks(self.data, covariance.min_block_cell_count))
        norms = np.concat([terms.pop(0) for terms in sums])
        cell_count = len(norms) * rank
        log_densities = family.compute_log_densities(
            norms, rank, rank * covariance.log_det_per_cell
        )
        weights = family.compute_weights(norms, rank)
        mean = model.mean.fit_weighted(self.data, weights, covariance, self.mean_tol)
        statistics = pool_statistics(model, sums, blocks, cell_count)._replace(
            log_likelihood=log_densities.sum() / cell_count,
            mean=mean,
            mean_gain=measure_mean_update(model.mean, mean, covariance)[1],
        )
        return update_family(statistics, norms, rank, np.ones(len(norms)))


def update_family(
    statistics: Statistics, norms: Array, dimensions: Array, sample_weights: Array
) -> Statistics:
    """Put in a heavy-tailed family's best parameters and scale, in place of EM's slow step."""
    model = statistics.model
    if not model.family.is_heavy_tailed:
        return statistics
    weights = model.family.compute_weights(norms, dimensions) * sample_weights
    is_interpolating = weights.max() > MAX_WEIGHT_RATIO * (weights.sum() - weights.max())
    if not np.isfinite(norms).all() or (model.mean.get_parameters() and is_interpolating):
        raise DegenerateError(model.covariance, None)
    family, ratio, gain = model.family.update_parameters(
        norms, dimensions, model.free_scale, sample_weights
    )
    factor = ratio / statistics.mean_square if model.free_scale else 1.0
    return statistics._replace(
        family=family,
        mean_gain=statistics.mean_gain + gain / (sample_weights.sum() * model.covariance.rank),
        mean_square=statistics.mean_square * factor,
        by_block={block: statistic * factor for block, statistic in statistics.by_block.items()},
    )
