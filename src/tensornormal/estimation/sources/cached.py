"""A pass over a cached residual: the fast route for a separable covariance."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...covariance.factors.base import Factor
from ...linalg import (
    Array,
    as_contiguous,
    broadcast_batch_scalars,
    cast_like,
    get_namespace,
    is_on_device,
    map_blocks,
    multiply_axis,
    permute_axes,
    split_into_blocks,
)
from ..model import Model, Statistics
from .complete import compute_batch_residual, compute_residual, pool_statistics

# The observations move to the last axis if a block has at least this many (in a batch, the second
# number), and the third number times the last mode's size.
MIN_TRAILING_COUNT, MIN_BATCH_TRAILING_COUNT, MIN_TRAILING_RATIO = 64, 16, 4


class ResidualBlocks:
    """The residual about the mean of `model`, over the root of its scale, in blocks of rows.

    The observations move behind all modes, or all but the last, so that every product is wide.
    `data` may have a batch axis before them, and `weights` has one entry for each observation.

    Attributes:
        axes: The axis of each mode in a block.
        is_cached: Whether a pass keeps its transformed blocks for the next one.
    """

    def __init__(
        self, data: Array, model: Model, dtype: str, weights: Array = None, is_cached: bool = True
    ) -> None:
        covariance, order = model.covariance, len(model.covariance.shape)
        self.data, self.mean, self.scale = data, model.mean, covariance.scale
        self.dtype, self.weights, self.is_cached = dtype, weights, is_cached
        self.batch = batch = data.ndim - order - 1
        self.observation_count = data.shape[batch]
        self._rows = (
            [slice(None)] if batch else split_into_blocks(data, covariance.min_block_cell_count)
        )
        self._blocks: list[Array | None] = [None] * len(self._rows)
        min_count = MIN_BATCH_TRAILING_COUNT if batch else MIN_TRAILING_COUNT
        min_count = max(min_count, MIN_TRAILING_RATIO * data.shape[-1])
        if min(self.observation_count // len(self._rows), covariance.rank) >= min_count:
            leading_count = order
        else:  # a device computes many small products in parallel
            leading_count = 0 if is_on_device(data) else order - 1
        self.axes = [mode - order - (mode < leading_count) for mode in range(order)]
        self._permutation = [axis for axis in range(data.ndim) if axis != batch]
        self._permutation.insert(batch + leading_count, batch)

    def transform_and_map[Result](
        self, matrices: Mapping[int, Array], function: Callable[[Array], Result]
    ) -> list[Result]:
        """Multiply some modes by their `matrices`, and return `function` of each block."""
        products = [
            (self.axes[mode], as_contiguous(matrix, self.dtype))
            for mode, matrix in matrices.items()
        ]

        def process_block(index: int) -> Result:
            block, self._blocks[index] = self._blocks[index], None
            if block is None:
                block = self._load_block(self._rows[index])
            for axis, matrix in products:
                block = multiply_axis(block, matrix, axis)
            if self.is_cached:
                self._blocks[index] = block
            return function(block)

        return map_blocks(process_block, range(len(self._rows)), self.data)

    def _load_block(self, rows: slice) -> Array:
        if self.batch:
            block = compute_batch_residual(self.data, self.mean)
        else:
            block = compute_residual(self.data, self.mean, rows)
        block *= broadcast_batch_scalars(self.scale**-0.5, block)
        if self.weights is not None:
            block *= broadcast_batch_scalars(np.sqrt(self.weights[rows]), block)
        return as_contiguous(permute_axes(block, self._permutation), self.dtype)


class WhitenedResidual:
    """Whitens `residual` in its dense modes.

    If it is cached, a new factor then costs one product, fused with the next mode's Gram matrix.
    """

    def __init__(self, residual: ResidualBlocks) -> None:
        self.residual = residual
        self.applied_factors: dict[int, Factor] = {}

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        covariance = model.covariance.require_separable("A cached residual")
        residual = self.residual
        applied_factors = self.applied_factors if residual.is_cached else {}
        is_first = not (applied_factors or residual.batch)
        deferred = covariance.select_deferred_block(blocks, residual.dtype) if is_first else None
        changes = {}
        for mode, new in enumerate(covariance.factors):
            old = applied_factors.get(mode)
            if new.is_dense and new is not old and mode != deferred:
                changes[mode], applied_factors[mode] = self._compute_change(old, new), new
        sums = residual.transform_and_map(
            changes,
            lambda block: covariance.sum_statistics(block, blocks, residual.batch, residual.axes),
        )
        cell_count = (
            residual.observation_count * covariance.rank * (covariance.scale / residual.scale)
        )
        return pool_statistics(model, sums, blocks, cell_count, deferred)

    def _compute_change(self, old: Factor | None, new: Factor) -> Array:
        """Return the matrix that replaces the whitening by `old` with that by `new`."""
        if old is None and not self.residual.batch:
            return new.build_whitening_matrix()
        root = (
            cast_like(np.eye(new.size), new.build_root_matrix())
            if old is None
            else old.build_root_matrix()
        )
        if self.residual.batch:
            root = get_namespace(root).broadcast_to(root, (*new.batch_shape, *root.shape[-2:]))
        return new.whiten(root, -2)
