"""A pass over a batch of complete data sets, as the bootstrap refits them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...linalg import Array, broadcast_batch_scalars, is_on_device, sum_squares
from ..model import Model, Statistics
from .cached import ResidualBlocks, WhitenedResidual
from .complete import compute_batch_residual, pool_statistics


class BatchData:
    """Updates the mean and the family at the start of each sweep, and then holds them fixed."""

    def __init__(self, data: Array, tol: float) -> None:
        self.data, self.tol = data, tol
        self.cache: WhitenedResidual | None = None

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        gain = 0.0
        is_iterated = model.mean.needs_covariance or model.family.is_heavy_tailed
        if self.cache is None or (is_iterated and blocks == model.covariance.blocks[:1]):
            model, weights, gain = self._update_mean_and_family(model)
            dtype = "float64" if is_on_device(self.data) else self.data.dtype.name
            self.cache = WhitenedResidual(ResidualBlocks(self.data, model, dtype, weights))
        covariance = model.covariance
        if covariance.is_separable:
            return self.cache.compute_statistics(model, blocks)._replace(mean_gain=gain)
        residual = compute_batch_residual(self.data, model.mean)
        residual *= broadcast_batch_scalars(covariance.scale**-0.5, residual)
        if (weights := self.cache.residual.weights) is not None:
            residual *= broadcast_batch_scalars(np.sqrt(weights), residual)
        sums = covariance.sum_statistics(covariance.prepare_residuals(residual), blocks, batch=1)
        cell_count = float(self.data.shape[1] * covariance.rank)
        return pool_statistics(model, [sums], blocks, cell_count)._replace(mean_gain=gain)

    def _update_mean_and_family(self, model: Model) -> tuple[Model, Array, Array]:
        """Also return the observations' weights, if any, and the family's gain per cell."""
        data, covariance, rank = self.data, model.covariance, model.covariance.rank
        if not model.family.is_heavy_tailed:
            return replace(model, mean=model.mean.refit(data, covariance, self.tol)), None, 0.0
        norms = sum_squares(covariance.whiten(compute_batch_residual(data, model.mean)), batch=2)
        family, ratio, gain = model.family.update_parameters(norms, rank, model.free_scale)
        covariance = covariance.with_scale(covariance.scale * ratio)
        weights = family.compute_weights(norms / ratio[:, None], rank)
        mean = model.mean.fit_weighted(data, weights, covariance, self.tol)
        updated = Model(mean, covariance, model.free_scale, family)
        return updated, weights, gain / (data.shape[1] * rank)
