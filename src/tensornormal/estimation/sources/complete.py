"""A pass over complete data that starts from the data, and what all data sources share."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

from ...covariance.base import Covariance
from ...covariance.density import compute_log_density
from ...linalg import (
    Array,
    add_arrays,
    add_lists,
    as_contiguous,
    broadcast_batch_scalars,
    cast_like,
    reduce_blocks,
    subtract_float64,
    sum_squares,
)
from ...means.base import Mean, Rows
from ..model import Model, Statistics

# An iterated mean is fitted to this fraction of the optimizer's tolerance.
MEAN_TOLERANCE_FRACTION = 0.25


def compute_residual(data: Array, mean: Mean, rows: Rows = slice(None)) -> Array:
    """Return the observations `rows` less their mean, contiguous and in float64."""
    return subtract_float64(data[rows, ...], mean.get_values(rows))


def compute_batch_residual(data: Array, mean: Mean) -> Array:
    """Return each data set of a batch less its mean, in the dtype of `data`."""
    values = cast_like(mean.get_values(), data)
    has_batch_axis = mean.is_shared and values.ndim == data.ndim - 1
    return data - (values[:, None, ...] if has_batch_axis else values)


def compute_scaled_residual(block: Array, rows: slice, model: Model, dtype: str) -> Array:
    """Return a block of observations less their mean, over the root of the scale."""
    residual = subtract_float64(block, model.mean.get_values(rows))
    residual *= 1 / sqrt(model.covariance.scale)
    return as_contiguous(residual, dtype)


def pool_statistics(
    model: Model,
    sums: Sequence[Sequence[Array]],
    blocks: Sequence[int],
    cell_count: Array,
    deferred: int | None = None,
) -> Statistics:
    """Average several results of `Covariance.sum_statistics`, for a normal likelihood."""
    covariance = model.covariance
    totals = map(add_arrays, zip(*sums, strict=True))
    means = [total / broadcast_batch_scalars(cell_count, total) for total in totals]
    mean_square, by_block = covariance.average_statistics(means, blocks, deferred)
    log_density = compute_log_density(mean_square * covariance.rank, covariance)
    return Statistics(model, log_density / covariance.rank, model.mean, 0.0, mean_square, by_block)


def measure_mean_update(old: Mean, new: Mean, covariance: Covariance) -> tuple[Array, float]:
    """Return the change of a mean's values, and what it and further iterations gain per cell."""
    change = new.get_values() - old.get_values()
    whitened = covariance.whiten(change)
    mean_square = sum_squares(whitened) / whitened.size
    return change, (mean_square + new.remaining_improvement / covariance.scale) / 2


class CompleteData:
    """Fits the mean exactly in each pass. It keeps nothing, so no round-off accumulates."""

    def __init__(self, data: Array, tol: float, dtype: str = "float64") -> None:
        self.data, self.mean_tol, self.dtype = data, MEAN_TOLERANCE_FRACTION * tol, dtype

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        covariance = model.covariance
        if model.mean.needs_covariance:
            model = replace(model, mean=model.mean.refit(self.data, covariance, self.mean_tol))
        count, dtype = self.data.shape[0], self.dtype  # workers must not receive `self.data`
        deferred = covariance.select_deferred_block(blocks, dtype)

        def sum_block(block: Array, rows: slice) -> list[Array]:
            # No name holds the residual, so that each product frees the previous array.
            prepared = covariance.prepare_residuals(
                compute_scaled_residual(block, rows, model, dtype), deferred
            )
            return covariance.sum_statistics(prepared, blocks)

        if not blocks and count == 1 and model.mean.misfit is not None:
            sums = [model.mean.misfit / covariance.scale * covariance.rank]
        else:
            min_cell_count = covariance.min_block_cell_count
            sums = reduce_blocks(sum_block, add_lists, self.data, min_cell_count, on_device=True)
        statistics = pool_statistics(model, [sums], blocks, count * covariance.rank, deferred)
        return statistics._replace(
            mean_gain=model.mean.remaining_improvement / covariance.scale / 2
        )
