"""Blocks of a precision Wᵀ E W, where W is a Kronecker product and E is diagonal."""

from math import prod

import numpy as np

from ...linalg import Array, broadcast_along_axis, multiply_axis
from ..kronecker import Kronecker

# From this fraction of the cells, a block of the precision is taken from all of its entries.
MIN_CONTRACTED_FRACTION = 0.7
# With fewer cells in each fiber of the longest mode, one solve for each cell is faster. So it is
# if the product for each fiber has too few entries to repay its calls.
MIN_CELLS_PER_FIBER, MIN_PRODUCT_ENTRY_COUNT = 4, 1 << 14


def compute_blocks(basis: Kronecker, eigenvalues: Array, cells: Array) -> Array | None:
    """Return `Covariance.compute_precision_blocks`, or None if its solves are faster."""
    if len(cells) == 1 and cells.size >= MIN_CONTRACTED_FRACTION * prod(basis.shape):
        return _take_from_all_entries(basis, eigenvalues, cells[0])[None]
    modes = sorted(
        {*range(len(basis.shape))} - {*basis.independent_modes}, key=basis.shape.__getitem__
    )
    fiber_count = prod(basis.shape[mode] for mode in modes[:-1])
    size = cells.shape[1]
    is_large = modes and size * basis.shape[modes[-1]] >= MIN_PRODUCT_ENTRY_COUNT
    if is_large and size >= MIN_CELLS_PER_FIBER * fiber_count:
        return _contract_by_fibers(basis, eigenvalues, cells.clip(0), modes[-1], modes[:-1])
    return None


def _take_from_all_entries(basis: Kronecker, eigenvalues: Array, cells: Array) -> Array:
    """Contract the eigenvalues with all pairs of slices of each mode."""
    entries, shape = eigenvalues, basis.shape
    for mode in np.argsort(shape)[::-1].tolist():
        factor = basis.factors[mode]
        columns = factor.whiten_transposed(np.eye(factor.rank), -2)
        products = (columns[:, None] * columns).reshape(-1, factor.rank)
        entries = multiply_axis(entries, products, basis.get_axis(mode))
    indices = np.unravel_index(cells, shape)
    rows, columns = (
        np.ravel_multi_index([*map(np.multiply, indices, strides, strict=True)], entries.shape)
        for strides in (shape, [1] * len(shape))
    )
    return entries.take(rows[:, None] + columns)


def _contract_by_fibers(
    basis: Kronecker, eigenvalues: Array, cells: Array, long_mode: int, short_modes: list[int]
) -> Array:
    """Contract the other modes once for all cells in a fiber along `long_mode`.

    `short_modes` are the other correlated modes. The fibers of all rows of `cells` are contracted
    together, since they differ only in uncorrelated modes.
    """
    indices, blocks = np.unravel_index(cells, basis.shape), np.empty((*cells.shape, cells.shape[1]))
    long_factor = basis.factors[long_mode]
    vectors = long_factor.whiten_transposed(np.eye(long_factor.rank), -2)[indices[long_mode]]
    other_indices = indices[:long_mode] + indices[long_mode + 1 :]
    for slices in np.ndindex(*(basis.shape[mode] for mode in short_modes)):
        weights, is_in_fiber = eigenvalues, np.ones(cells.shape, bool)
        for mode, factor in enumerate(basis.factors):
            if mode == long_mode:
                continue
            selector, axis = np.ones(factor.size), basis.get_axis(mode)
            if mode in short_modes:
                index = slices[short_modes.index(mode)]
                selector *= np.arange(factor.size) == index
                is_in_fiber &= indices[mode] == index
            weights = weights * broadcast_along_axis(factor.whiten(selector, -1), axis, weights)
            weights = factor.whiten_transposed(weights, axis)
        weighted = vectors * np.moveaxis(weights, long_mode, -1)[other_indices]
        for part, rows in enumerate(is_in_fiber):
            blocks[part, rows] = vectors[part, rows] @ weighted[part].T
    return blocks
