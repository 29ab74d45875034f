"""Group the missing cells of any covariance into blocks, and the blocks into overlapping pools."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..linalg import Array
from .layout import MAX_GROUP_CELLS, OPERATIONS_PER_ENTRY, find_patterns

# The matrices of a pool have at most this many entries, unless it has only one block.
MAX_POOL_ENTRIES = 1 << 22
# A solve and a statistic take about this many operations per cell and slice of a correlated mode.
# Their elementwise work takes as long as the second number of further slices.
OPERATIONS_PER_SLICE, ELEMENTWISE_SLICE_COUNT = 8, 100


class BlockGroup(NamedTuple):
    """Blocks of one size, which are factorized in one batch. Each array has one row per block.

    Attributes:
        observations: The observations that have the block.
        parts: The row of `Pool.cells` that contains the block.
        positions: The columns of `Pool.cells` that the block has.
    """

    observations: Array
    parts: Array
    positions: Array


class Pool(NamedTuple):
    """Blocks whose precision is computed together, on the union of their cells.

    Attributes:
        cells: The flat indices of the union in each independent part, padded with -1.
    """

    cells: Array
    groups: list[BlockGroup]


class PoolLayout:
    """The slices of the covariance's independent modes split an observation into parts.

    A block is a distinct set of missing cells within one part. Cells without variance are ignored.
    """

    def __init__(self, mask: Array, covariance: Covariance) -> None:
        shape, modes = covariance.shape, covariance.independent_modes
        self._part_count = prod(shape[mode] for mode in modes)
        indices = np.moveaxis(np.arange(prod(shape)).reshape(shape), modes, range(len(modes)))
        self._indices = indices.reshape(self._part_count, -1)
        mask = (mask & (covariance.compute_deviations() > 0)).reshape(len(mask), -1)
        rows = mask[:, self._indices].reshape(-1, self._indices.shape[1])
        row_indices = np.flatnonzero(rows.any(axis=1))
        patterns = find_patterns(rows[row_indices])[1]
        keys = row_indices % self._part_count * len(rows) + patterns
        _, first_rows, blocks, self._repeat_counts = np.unique(keys, True, True, True)
        self._masks = rows[row_indices[first_rows]]
        self._parts = row_indices[first_rows] % self._part_count
        self._observations = row_indices[np.argsort(blocks, kind="stable")] // self._part_count
        self._starts = np.cumsum(self._repeat_counts) - self._repeat_counts
        self.block_sizes = self._masks.sum(axis=1)
        self.pools = [self._build_pool(blocks) for blocks in self._split_blocks()]
        self.missing_fractions = mask.mean(axis=0)
        self.has_linear_constraints = covariance.separable_part.has_linear_constraints

        slice_count = sum(size for mode, size in enumerate(shape) if mode not in modes)
        column_cost = OPERATIONS_PER_SLICE * prod(shape) * (slice_count + ELEMENTWISE_SLICE_COUNT)
        sizes = self.block_sizes.astype(float)
        self.operation_count = float((sizes**3 + OPERATIONS_PER_ENTRY * sizes**2).sum()) + sum(
            pool.cells.shape[1] * (column_cost + pool.cells.size * pool.cells.shape[1] / 3)
            for pool in self.pools
        )

    def _split_blocks(self) -> Iterator[Array]:
        """Yield the block indices of each pool. The blocks are sorted by part."""
        start, block_count = 0, len(self._masks)
        is_small = self._part_count * self._masks.shape[1] ** 2 <= MAX_POOL_ENTRIES
        union, part_count, width = np.False_, 0, 0
        for index in range(0 if is_small else block_count):
            is_new_part = index == start or self._parts[index] != self._parts[index - 1]
            union = self._masks[index] if is_new_part else union | self._masks[index]
            part_count, width = part_count + is_new_part, max(width, int(union.sum()))
            if part_count * width**2 > MAX_POOL_ENTRIES and index > start:
                yield np.arange(start, index)
                start, union = index, self._masks[index]
                part_count, width = 1, int(union.sum())
        if block_count:
            yield np.arange(start, block_count)

    def _build_pool(self, blocks: Array) -> Pool:
        masks, sizes = self._masks[blocks], self.block_sizes[blocks]
        parts, first_blocks, rows = np.unique(self._parts[blocks], True, True)
        unions = np.logical_or.reduceat(masks, first_blocks)
        positions = unions.cumsum(axis=1) - 1
        cells = np.full((len(parts), positions.max() + 1), -1)
        cells[np.nonzero(unions)[0], positions[unions]] = self._indices[parts][unions]
        keys, groups = sizes * (len(self._observations) + 1) + self._repeat_counts[blocks], []
        for key in np.unique(keys):
            matching = np.flatnonzero(keys == key)
            size, repeat_count = sizes[matching[0]], self._repeat_counts[blocks[matching[0]]]
            batch_size = max(MAX_GROUP_CELLS // size**2, 1)
            for members in np.split(matching, range(batch_size, len(matching), batch_size)):
                columns = np.nonzero(masks[members])[1].reshape(-1, size)
                offsets = self._starts[blocks[members], None] + np.arange(repeat_count)
                part_rows = rows[members, None]
                groups.append(
                    BlockGroup(
                        self._observations[offsets], part_rows, positions[part_rows, columns]
                    )
                )
        return Pool(cells, groups)
