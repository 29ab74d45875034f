"""Blocks of a Kronecker product on sets of cells, and sums over them by slice."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..covariance.factors.base import Factor
from ..linalg import Array, compute_gram_root
from .layout import PatternGroup

# Temporary arrays are computed in batches of at most this many cells, which bounds the memory.
MAX_BATCH_CELLS = 1 << 22


class KroneckerBlocks:
    """Submatrices of the covariance, or of the precision, for the cells of some groups.

    Each factor is built only on `slice_indices`, the slices that contain those cells.
    """

    def __init__(
        self, factors: Sequence[Factor], groups: Sequence[PatternGroup], inverse: bool
    ) -> None:
        self.factors, self.shape = factors, [factor.size for factor in factors]
        cells = np.concat([np.arange(0), *(group.cells.ravel() for group in groups)])
        slice_masks = [np.bincount(index) > 0 for index in np.unravel_index(cells, self.shape)]
        self.slice_indices = [*map(np.flatnonzero, slice_masks)]
        # For each mode, the position of each slice in `slice_indices`.
        self.positions = [np.cumsum(slice_mask) - 1 for slice_mask in slice_masks]
        self.matrices = [
            self._build_restricted_matrix(factor, slice_indices, inverse)
            for factor, slice_indices in zip(factors, self.slice_indices, strict=True)
        ]
        self.sums = [np.zeros(matrix.size) for matrix in self.matrices]

    @staticmethod
    def _build_restricted_matrix(factor: Factor, slice_indices: Array, inverse: bool) -> Array:
        apply = factor.solve if inverse else factor.apply
        row_batches = [np.empty((0, len(slice_indices)))]
        batch_size = max(MAX_BATCH_CELLS // factor.size, 1)
        for start in range(0, len(slice_indices), batch_size):
            unit_vectors = slice_indices[start : start + batch_size, None] == np.arange(factor.size)
            row_batches.append(apply(unit_vectors.astype(float), -1)[:, slice_indices])
        return np.concat(row_batches)

    def _locate_cells(self, cells: Array) -> list[Array]:
        pairs = zip(self.positions, np.unravel_index(cells, self.shape), strict=True)
        return [position[index] for position, index in pairs]

    def gather_entries(self, cells: Array) -> list[Array]:
        """Return each factor's entries for every pair of `cells`. Their product is the block."""
        return [*map(_take_submatrices, self.matrices, self._locate_cells(cells), strict=True)]

    def add_to_sums(self, cells: Array, weights: Array, entries: list[Array]) -> None:
        """For each mode, sum `weights` times the other modes' entries by pair of slices."""
        for mode, indices in enumerate(self._locate_cells(cells)):
            terms = prod(
                (
                    mode_entries
                    for other_mode, mode_entries in enumerate(entries)
                    if other_mode != mode
                ),
                start=weights,
            )
            pair_indices = indices[:, :, None] * len(self.slice_indices[mode]) + indices[:, None, :]
            self.sums[mode] += np.bincount(
                pair_indices.ravel(), terms.ravel(), len(self.sums[mode])
            )

    def compute_sum_root(self, mode: int) -> Array:
        """Return columns whose Gram matrix is the sum that `add_to_sums` accumulated for `mode`."""
        slice_indices = self.slice_indices[mode]
        root = np.zeros((self.shape[mode], len(slice_indices)))
        root[slice_indices] = compute_gram_root(
            self.sums[mode].reshape(len(slice_indices), len(slice_indices))
        )
        return root


def _take_submatrices(matrix: Array, indices: Array) -> Array:
    if len(indices) == 1:  # much faster than indexing each entry
        return matrix.take(indices[0], 1).take(indices[0], 0)[None]
    return matrix.take(indices[:, :, None] * len(matrix) + indices[:, None, :])
