"""Exact conditioning, by factorizing the smaller of each pattern's missing and observed blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from ..covariance.base import SeparableCovariance
from ..covariance.factors.base import Factor
from ..covariance.kronecker import Kronecker
from ..linalg import (
    Array,
    apply_blockwise,
    check_dense_size,
    compute_outer_product,
    invert_triangle,
    solve_cholesky,
)
from .blocks import MAX_BATCH_CELLS, KroneckerBlocks
from .layout import Layout, PatternGroup
from .null_space import NullSpace
from .results import ConditioningOutputs, ConditioningResult

# Conditioning with linear constraints holds this many matrices of the block's size.
WORKING_MATRIX_COUNT = 8
# A matrix product is faster than indexing the missing cells of a row with up to this many cells.
# Building the matrix pays from the second number of copies per cell.
MAX_OPERATOR_SIZE, MIN_COPIES_PER_CELL = 200, 2


class ModeScatter(NamedTuple):
    """The contribution of the missing cells to the scatter of the mode of `factor`, with root L.

    That is L diag(`counts`) Lᵀ, plus the Gram matrix of the columns of `added`, minus that of the
    columns of `removed`.
    """

    factor: Factor
    counts: Array
    added: Array
    removed: Array

    def compute_statistic(self) -> Array:
        factor = self.factor
        total = factor.compute_expected_statistic(self.counts)
        for sign, fibers in ((1, self.added), (-1, self.removed)):
            if fibers.size:
                prepared = factor.whiten(fibers, -2) if factor.is_dense else fibers
                total = total + sign * factor.compute_statistic(prepared, -2)
        return total


@dataclass(frozen=True)
class ExactScatter:
    """The `ConditionalScatter` of exact conditioning."""

    by_mode: Sequence[ModeScatter]

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        return [self.by_mode[mode].compute_statistic() for mode in blocks]

    def compute_mode_scatter(self, mode: int) -> Array:
        factor, counts, added, removed = self.by_mode[mode]
        root = factor.build_root_matrix()
        return root * counts @ root.T + added @ added.T - removed @ removed.T


def condition_exactly(
    residual: Array,
    mask: Array,
    layout: Layout,
    covariance: SeparableCovariance,
    outputs: ConditioningOutputs,
    create_conditioner: Callable[[Kronecker, ConditioningOutputs, int], RowConditioner]
    | None = None,
) -> ConditioningResult:
    """Condition a residual that is zero in its missing cells: by default, by dense blocks."""
    factors, whitened = covariance.factors, residual
    # Whitening an outer mode commutes with the conditioning, so only a singular one needs it.
    singular_modes = [
        mode
        for mode in layout.independent_modes + layout.uniform_modes
        if factors[mode].rank < factors[mode].size
    ]
    for mode in singular_modes if layout.inner_modes else []:
        whitened = factors[mode].whiten(whitened, covariance.get_axis(mode))
    inner = Kronecker(tuple(factors[mode] for mode in layout.inner_modes))
    conditioner = (create_conditioner or partial(_BlockConditioner, layout))(
        inner, outputs, len(mask)
    )
    filled = residual
    if layout.inner_modes:
        whitened = whitened.transpose(layout.axis_order)
        filled = _fill_rows(
            conditioner, whitened.reshape(len(layout.missing_mask), layout.copy_count, -1)
        )
        filled = filled.reshape(whitened.shape).transpose(np.argsort(layout.axis_order))
        for mode in singular_modes:
            filled = factors[mode].colorize(filled, covariance.get_axis(mode))
        filled = (
            np.where(mask, filled, residual) if singular_modes else np.ascontiguousarray(filled)
        )

    row_shape = (len(mask), *(factors[mode].rank for mode in layout.independent_modes))
    dimensions = layout.copy_count * (inner.rank - conditioner.conditional_ranks).reshape(row_shape)
    result = ConditioningResult(filled, dimensions.reshape(len(mask), -1).sum(axis=1))
    if outputs.log_dets:
        result.log_dets = _compute_log_dets(layout, covariance, dimensions, conditioner.log_dets)
    if outputs.scatter:
        weighted_ranks = layout.copy_count * (
            conditioner.weights * conditioner.conditional_ranks
        ).reshape(row_shape)
        mode_scatters = [
            _build_mode_scatter(layout, covariance, conditioner, weighted_ranks, mode)
            for mode in range(len(factors))
        ]
        result.scatter = ExactScatter(mode_scatters)
    if outputs.variances:
        result.variances = _expand_variances(layout, covariance, conditioner.variances) * mask
    return result


def _fill_rows(conditioner: RowConditioner, x: Array) -> Array:
    """Like `fill_missing_cells`, which is linear: many copies share each row's matrix."""
    _, copy_count, cell_count = x.shape
    if cell_count > min(MAX_OPERATOR_SIZE, copy_count / MIN_COPIES_PER_CELL):
        return conditioner.fill_missing_cells(x)
    unit_vectors = np.eye(cell_count) * ~conditioner.layout.missing_mask[:, None]
    return x @ conditioner.fill_missing_cells(unit_vectors)


class RowConditioner(ABC):
    """Conditions rows of inner cells at unit scale, and accumulates the requested outputs."""

    def __init__(
        self, layout: Layout, inner: Kronecker, outputs: ConditioningOutputs, observation_count: int
    ) -> None:
        sample_weights = np.broadcast_to(outputs.sample_weights, observation_count)
        self.weights = sample_weights.repeat(len(layout.missing_mask) // observation_count)
        self.layout, self.inner, self.outputs = layout, inner, outputs
        # The dimension of each row's conditional distribution.
        self.conditional_ranks = layout.missing_counts.copy()
        self.log_dets = np.full(len(layout.missing_mask), inner.rank * inner.log_det_per_cell)
        self.variances = layout.missing_mask.astype(float) if outputs.variances else None

    @abstractmethod
    def fill_missing_cells(self, x: Array) -> Array:
        """Return a copy of `x`, of shape (rows, copies, cells), with its conditional means."""

    @abstractmethod
    def build_mode_scatter(self, mode: int) -> ModeScatter:
        """Return the scatter of one of the inner modes, after `fill_missing_cells`."""

    def apply_operator(self, operator: Array, x: Array) -> Array:
        tensors = x.reshape(-1, *self.layout.shape)
        return apply_blockwise(lambda block, rows: operator(block), tensors).reshape(x.shape)


class _BlockConditioner(RowConditioner):
    """Factorizes a dense block for each pattern."""

    # The total weight of the rows that were conditioned by the block of their observed cells.
    observed_block_weight = 0.0

    def fill_missing_cells(self, x: Array) -> Array:
        missing_groups = [group for group in self.layout.groups if group.uses_missing_cells]
        observed_groups = [group for group in self.layout.groups if not group.uses_missing_cells]
        self.precision = KroneckerBlocks(self.inner.factors, missing_groups, inverse=True)
        self.covariance = KroneckerBlocks(self.inner.factors, observed_groups, inverse=False)
        filled = x.copy()
        if self.layout.has_linear_constraints:
            null_space = NullSpace(self.inner)
            departures = self.apply_operator(null_space.compute_departures, x)
            for group in missing_groups:
                self._condition_with_constraints(group, null_space, departures, filled)
        elif missing_groups:
            gradients = self.apply_operator(self.inner.solve, x)
            for group in missing_groups:
                self._condition_by_missing_block(group, gradients, filled)
        if observed_groups:
            coefficients = np.zeros_like(x)
            for group in observed_groups:
                self._condition_by_observed_block(group, x, coefficients)
            rows = np.concat([group.rows.ravel() for group in observed_groups])
            means = self.apply_operator(self.inner.apply, coefficients[rows])
            filled[rows] = np.where(self.layout.missing_mask[rows, None], means, x[rows])
        return filled

    def build_mode_scatter(self, mode: int) -> ModeScatter:
        factor = self.inner.factors[mode]
        cell_count = self.observed_block_weight * self.layout.copy_count * self.inner.rank
        explained = self.covariance.compute_sum_root(mode)
        return ModeScatter(
            factor,
            np.full(factor.rank, cell_count / factor.rank),
            self.precision.compute_sum_root(mode),
            factor.apply(explained, -2) if explained.size else explained,
        )

    def _build_index(self, group: PatternGroup, x: Array) -> tuple[Array, ...]:
        copy_indices = np.arange(x.shape[1])[:, None]
        return group.rows[:, :, None, None], copy_indices, group.cells[:, None, None, :]

    def _solve_blocks(
        self, blocks: KroneckerBlocks, group: PatternGroup, right_side: Array
    ) -> tuple[Array, Array, Array]:
        """Return the blocks' solutions for `right_side`, log-determinants and inverse roots."""
        entries = blocks.gather_entries(group.cells)
        root = np.linalg.cholesky(reduce(np.multiply, entries))
        log_dets = 2 * np.log(root.diagonal(0, -2, -1)).sum(axis=-1, keepdims=True)
        columns = right_side.reshape(
            len(root), prod(right_side.shape[1:3]), -1 if right_side.size else 0
        ).mT
        if not (self.outputs.scatter or self.outputs.variances):
            return solve_cholesky(root, columns).mT.reshape(right_side.shape), log_dets, None
        inverse_root = invert_triangle(root)
        if self.outputs.scatter:
            counts = self.layout.copy_count * self.weights[group.rows].sum(axis=1)
            blocks.add_to_sums(
                group.cells, counts[:, None, None] * (inverse_root.mT @ inverse_root), entries
            )
        return (
            (inverse_root.mT @ (inverse_root @ columns)).mT.reshape(right_side.shape),
            log_dets,
            inverse_root,
        )

    def _condition_by_missing_block(
        self, group: PatternGroup, gradients: Array, filled: Array
    ) -> None:
        index = self._build_index(group, filled)
        filled[index], log_dets, inverse_root = self._solve_blocks(
            self.precision, group, -gradients[index]
        )
        self.log_dets[group.rows] += log_dets
        if self.variances is not None:
            variances = (inverse_root**2).sum(-2)
            self.variances[group.rows[..., None], group.cells[:, None]] = variances[:, None]

    def _condition_by_observed_block(
        self, group: PatternGroup, x: Array, coefficients: Array
    ) -> None:
        index = self._build_index(group, x)
        coefficients[index], log_dets, inverse_root = self._solve_blocks(
            self.covariance, group, x[index]
        )
        self.log_dets[group.rows] = log_dets
        self.observed_block_weight += self.weights[group.rows].sum()
        if self.variances is None:
            return
        variances = np.tile(self.inner.compute_deviations().ravel() ** 2, (len(inverse_root), 1))
        patterns = np.arange(len(inverse_root))[:, None]
        batch_size = max(MAX_BATCH_CELLS // variances.size, 1)
        for start in range(0, inverse_root.shape[1], batch_size):
            columns = inverse_root[:, start : start + batch_size].mT
            padded = np.zeros((*variances.shape, columns.shape[-1]))
            padded[patterns, group.cells] = columns
            variances -= (self.apply_operator(self.inner.apply, padded.mT) ** 2).sum(axis=1)
        self.variances[group.rows] = variances.clip(0)[:, None]

    def _condition_with_constraints(
        self, group: PatternGroup, null_space: NullSpace, departures: Array, filled: Array
    ) -> None:
        """Solve for the missing cells that the constraints determine, and condition the others."""
        rows, cells = group.rows[0], group.cells[0]
        check_dense_size(
            len(cells),
            "The block of the missing cells",
            "Leave out a redundant slice.",
            WORKING_MATRIX_COUNT,
        )
        determined, solver, free_basis, log_det = null_space.split_cells(cells)
        x = filled[rows]
        x[..., cells[determined]] = departures[rows][..., cells[determined]] @ solver.T

        entries = self.precision.gather_entries(group.cells)
        root = np.linalg.cholesky(free_basis.T @ reduce(np.multiply, entries)[0] @ free_basis)
        conditional_root = invert_triangle(root) @ free_basis.T
        x[..., cells] -= (
            self.apply_operator(self.inner.solve, x)[..., cells]
            @ conditional_root.T
            @ conditional_root
        )
        filled[rows], self.conditional_ranks[rows] = x, len(root)
        self.log_dets[rows] += 2 * np.log(root.diagonal()).sum() + log_det
        if self.outputs.scatter:
            count = self.layout.copy_count * self.weights[rows].sum()
            self.precision.add_to_sums(
                group.cells, count * (conditional_root.T @ conditional_root)[None], entries
            )
        if self.variances is not None:
            self.variances[rows[:, None], cells] = (conditional_root**2).sum(axis=0)


def _compute_log_dets(
    layout: Layout, covariance: SeparableCovariance, dimensions: Array, row_log_dets: Array
) -> Array:
    factors = covariance.factors
    per_cell = np.log(covariance.scale) + sum(
        factors[mode].log_det / factors[mode].rank for mode in layout.uniform_modes
    )
    for mode in layout.independent_modes:
        variances = factors[mode].compute_variances()
        per_cell = np.add.outer(per_cell, np.log(variances[variances > 0]))
    total = dimensions * per_cell + layout.copy_count * row_log_dets.reshape(dimensions.shape)
    return total.reshape(len(total), -1).sum(axis=1)


def _build_mode_scatter(
    layout: Layout,
    covariance: SeparableCovariance,
    conditioner: RowConditioner,
    weighted_ranks: Array,
    mode: int,
) -> ModeScatter:
    factor = covariance.factors[mode]
    no_columns = np.empty((factor.size, 0))
    if mode in layout.uniform_modes:
        return ModeScatter(
            factor,
            np.full(factor.rank, weighted_ranks.sum() / factor.rank),
            no_columns,
            no_columns,
        )
    if mode in layout.independent_modes:
        by_slice = np.moveaxis(weighted_ranks, layout.independent_modes.index(mode) + 1, 0)
        return ModeScatter(
            factor,
            by_slice.reshape(factor.rank, -1).sum(axis=1, dtype=float),
            no_columns,
            no_columns,
        )
    return conditioner.build_mode_scatter(layout.inner_modes.index(mode))


def _expand_variances(
    layout: Layout, covariance: SeparableCovariance, row_variances: Array
) -> Array:
    factors = covariance.factors
    active_indices = [
        np.flatnonzero(factors[mode].compute_variances()) for mode in layout.independent_modes
    ]
    count = len(row_variances) // prod(map(len, active_indices))
    shape = (*[1] * len(layout.uniform_modes), *layout.shape)
    padded = np.zeros((count, *(factors[mode].size for mode in layout.independent_modes), *shape))
    padded[np.ix_(np.arange(count), *active_indices)] = row_variances.reshape(
        count, *map(len, active_indices), *shape
    )
    outer_variances = compute_outer_product(
        np.ones(1) if mode in layout.inner_modes else factor.compute_variances()
        for mode, factor in enumerate(factors)
    )
    return (
        covariance.scale
        * outer_variances
        * padded.transpose(np.argsort(layout.axis_order).tolist())
    )
