"""Exact conditioning at a cost that is linear in the length of an exchangeable mode.

Its precision is a I + c 11ᵀ. With Q that of the other modes, the missing cells have the block
a B + c U Q Uᵀ, where B has one small block of Q for each slice, and U selects each cell's position
in its slice. The Woodbury identity inverts that by matrices of the size of Q.
"""

from functools import cached_property, reduce
from math import prod

import numpy as np

from ..covariance.factors.base import UniformPrecision
from ..covariance.kronecker import Kronecker
from ..linalg import Array, compute_gram_root, invert_triangle, unfold_axis
from .exact import ModeScatter, RowConditioner
from .layout import (
    FIXED_OPERATIONS,
    MAX_ENTRY_COUNT,
    OPERATIONS_PER_CUBED_SIZE,
    OPERATIONS_PER_ENTRY,
    Layout,
)
from .results import ConditioningOutputs


class ExchangeableLayout:
    """A block for each row and slice of the inner `mode` that has missing cells.

    Attributes:
        rows: The row of each block.
    """

    def __init__(self, layout: Layout, mode: int) -> None:
        self.layout, self.mode = layout, mode
        indices = np.arange(prod(layout.shape)).reshape(layout.shape)
        self._slice_cells = np.moveaxis(indices, mode, 0).reshape(layout.shape[mode], -1)
        masks = layout.missing_mask[:, self._slice_cells]
        self.rows, self._slices = np.nonzero(masks.any(axis=2))
        self._masks = masks[self.rows, self._slices]
        self.block_size, self.slice_size = int(self._masks.sum(axis=1).max()), masks.shape[2]

    @property
    def operation_count(self) -> float:
        """The approximate cost of one pass; infinite if it needs too much memory."""
        counts = np.array([len(self.rows), len(self.layout.missing_mask)], float)
        sizes = np.array([self.block_size, self.slice_size], float)
        if counts @ sizes**2 > MAX_ENTRY_COUNT:
            return np.inf
        costs = OPERATIONS_PER_CUBED_SIZE * sizes**3 + OPERATIONS_PER_ENTRY * sizes**2
        return float(counts @ costs + FIXED_OPERATIONS)

    @cached_property
    def positions(self) -> Array:
        """The positions in its slice of each block's missing cells, then of some observed ones."""
        return np.argsort(~self._masks, axis=1, stable=True)[:, : self.block_size]

    @cached_property
    def is_missing(self) -> Array:
        return np.take_along_axis(self._masks, self.positions, 1)

    @cached_property
    def cells(self) -> Array:
        """The flat index in its row of each of `positions`."""
        return self._slice_cells[self._slices[:, None], self.positions]

    def create_conditioner(
        self, inner: Kronecker, outputs: ConditioningOutputs, observation_count: int
    ) -> RowConditioner:
        return _ExchangeableConditioner(self, inner, outputs, observation_count)


class _ExchangeableConditioner(RowConditioner):
    """The slices i and j of a row have the conditional covariance δᵢⱼ Gᵢ - Gᵢ K Gⱼ.

    Gᵢ is the inverse of a Bᵢ, padded with zeros. With S = Σ Gᵢ, K is (I + c Q S)⁻¹ c Q.
    """

    def __init__(
        self,
        blocks: ExchangeableLayout,
        inner: Kronecker,
        outputs: ConditioningOutputs,
        observation_count: int,
    ) -> None:
        super().__init__(blocks.layout, inner, outputs, observation_count)
        factors = list(inner.factors)
        precision = factors.pop(blocks.mode).get_uniform_precision()
        assert precision is not None
        self.blocks, self.other_modes = blocks, Kronecker(tuple(factors))
        self.precision: UniformPrecision = precision
        matrices = (factor.precision_matrix for factor in factors)
        self.slice_precision = reduce(np.kron, matrices, np.ones((1, 1)))
        # The flat indices of each block's entries in a matrix of the size of Q.
        self._entries = blocks.positions[:, :, None] * blocks.slice_size + blocks.positions[:, None]

    def fill_missing_cells(self, x: Array) -> Array:
        blocks, (row_count, copy_count, _) = self.blocks, x.shape
        size, rows, is_missing = blocks.slice_size, blocks.rows, blocks.is_missing
        inverses = self._invert_blocks()
        row_entries = rows[:, None, None] * size**2 + self._entries
        sums = np.bincount(row_entries.ravel(), inverses.ravel(), row_count * size**2)
        sums = sums.reshape(row_count, size, size)
        coupling = self.precision.constant * self.slice_precision
        capacitances = np.eye(size) + coupling @ sums
        signs, log_dets = np.linalg.slogdet(capacitances)
        if not (signs > 0).all():
            raise np.linalg.LinAlgError("The block of the missing cells is not positive definite.")
        self.log_dets += log_dets
        corrections = np.linalg.solve(capacitances, coupling)

        index = rows[:, None], slice(None), blocks.cells
        solutions = inverses @ self.apply_operator(self.inner.solve, x)[index]
        totals = np.zeros((row_count, size, copy_count))
        np.add.at(totals, (rows[:, None], blocks.positions), solutions)
        solutions -= inverses @ (corrections @ totals)[rows[:, None], blocks.positions]
        filled = x.copy()
        filled[index] = np.where(is_missing[..., None], -solutions, x[index])

        if self.outputs.scatter or self.outputs.variances:
            covariances = inverses - inverses @ corrections.take(row_entries) @ inverses
            weights = self.layout.copy_count * self.weights[:, None, None]
            terms = (weights[rows] * covariances).ravel()
            # The covariance of each slice with itself, and that of the sum of the slices.
            self._diagonal_sum = np.bincount(self._entries.ravel(), terms, size**2)
            self._diagonal_sum = self._diagonal_sum.reshape(size, size)
            self._total_sum = (weights * (sums - sums @ corrections @ sums)).sum(axis=0)
            if self.variances is not None:
                self.variances[rows[:, None], blocks.cells] = covariances.diagonal(0, -2, -1)
        return filled

    def _invert_blocks(self) -> Array:
        """Return each Gᵢ on the positions of its block, and add up their log-determinants."""
        blocks = self.blocks
        pair_mask = blocks.is_missing[:, :, None] & blocks.is_missing[:, None]
        matrices = self.precision.diagonal * self.slice_precision.take(self._entries)
        roots = np.linalg.cholesky(np.where(pair_mask, matrices, np.eye(blocks.block_size)))
        log_dets = 2 * np.log(roots.diagonal(0, -2, -1)).sum(axis=1)
        self.log_dets += np.bincount(blocks.rows, log_dets, len(self.log_dets))
        inverse_roots = invert_triangle(roots)
        return inverse_roots.mT @ inverse_roots * pair_mask

    def build_mode_scatter(self, mode: int) -> ModeScatter:
        """Along the exchangeable mode, the result has only the right trace and the right sum."""
        factor, (indices, diagonal, constant) = self.inner.factors[mode], self.precision
        if mode == self.blocks.mode:
            trace, total = (
                np.vdot(self.slice_precision, each)
                for each in (self._diagonal_sum, self._total_sum)
            )
            columns, count = np.zeros((factor.size, 2)), len(indices)
            columns[indices, 0] = np.sqrt(max(total, 0)) / count
            columns[indices[:2], 1] = np.sqrt(max(trace - total / count, 0) / 2) * np.array([1, -1])
        else:
            others, other_mode = self.other_modes, mode - (mode > self.blocks.mode)
            root = compute_gram_root(diagonal * self._diagonal_sum + constant * self._total_sum)
            whitened = others.whiten(root.T.reshape(-1, *others.shape), skip=other_mode)
            columns = unfold_axis(whitened, others.get_axis(other_mode))
        return ModeScatter(factor, np.zeros(factor.rank), columns, columns[:, :0])
