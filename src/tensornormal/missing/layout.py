"""Split a missing-cell mask into small independent problems, and group the equal ones."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from ..covariance.base import SeparableCovariance
from ..linalg import Array, compute_outer_product, reduce_slices

# A group's matrices have at most this many cells together, unless it has only one matrix.
MAX_GROUP_CELLS = 1 << 18
# The cost of a block with linear constraints, relative to a Cholesky factorization.
CONSTRAINED_COST_RATIO = 10
# The elementwise work on one entry of a block takes as long as this many matrix operations.
OPERATIONS_PER_ENTRY = 1000
# The root of a mode's scatter takes this many operations per cube of its size.
OPERATIONS_PER_CUBED_SIZE = 10
# For a layout that is linear in one mode: the cost of its calls, and the most entries in its
# arrays, which bounds the memory.
FIXED_OPERATIONS, MAX_ENTRY_COUNT = 5e7, 2e7


class PatternGroup(NamedTuple):
    """Patterns that are factorized in one batch.

    Attributes:
        cells: For each pattern, its missing cells if `uses_missing_cells`, else its observed cells.
        rows: For each pattern, the rows that have it.
    """

    cells: Array
    rows: Array
    uses_missing_cells: bool


class Layout:
    """The data as (rows, copies, cells).

    Observations and the slices of uncorrelated modes are independent rows. Whitening a uniform
    mode, along which the pattern never changes, makes its slices independent copies. The remaining
    modes are the inner modes, which index the cells.
    """

    def __init__(
        self, mask: Array, covariance: SeparableCovariance, uniform_modes: list[int]
    ) -> None:
        factors = covariance.factors
        self.uniform_modes = uniform_modes
        other_modes = [mode for mode in range(len(factors)) if mode not in uniform_modes]
        self.independent_modes = [mode for mode in other_modes if factors[mode].is_uncorrelated]
        self.inner_modes = [mode for mode in other_modes if mode not in self.independent_modes]
        self.axis_order = [
            0,
            *(mode + 1 for mode in self.independent_modes + uniform_modes + self.inner_modes),
        ]
        self.copy_count = prod(factors[mode].rank for mode in uniform_modes)
        self.shape = tuple(factors[mode].size for mode in self.inner_modes)

        for mode in uniform_modes:
            mask = mask.take([0], mode + 1)
        for mode in self.independent_modes:
            if factors[mode].rank < factors[mode].size:
                mask = mask.compress(factors[mode].compute_variances() > 0, mode + 1)
        varying_mask = compute_outer_product(
            [
                np.ones(1, bool),
                *(factors[mode].compute_variances() > 0 for mode in self.inner_modes),
            ]
        )
        self.varying_mask = varying_mask.ravel()
        self.missing_mask = (
            mask.transpose(self.axis_order).reshape(-1, len(self.varying_mask)) & self.varying_mask
        )
        # With linear constraints, only the block of the missing cells can be factorized.
        self.has_linear_constraints = (
            prod(factors[mode].rank for mode in self.inner_modes) < self.varying_mask.sum()
        )
        self.missing_counts = self.missing_mask.sum(axis=1)
        self._first_rows, self._pattern_indices = find_patterns(
            self.missing_mask if self.inner_modes else self.missing_mask[:0]
        )
        missing_counts = self.missing_counts[self._first_rows]
        observed_counts = self.varying_mask.sum() - missing_counts
        self.block_sizes = (
            missing_counts
            if self.has_linear_constraints
            else np.minimum(missing_counts, observed_counts)
        )
        self._groups: list[PatternGroup] | None = None

    @property
    def operation_count(self) -> float:
        """The approximate cost of one exact pass, in floating-point matrix operations."""
        block_sizes = self.block_sizes.astype(float)
        cost_ratio = CONSTRAINED_COST_RATIO if self.has_linear_constraints else 1
        return float((block_sizes**3 * cost_ratio + OPERATIONS_PER_ENTRY * block_sizes**2).sum())

    @cached_property
    def scatter_operation_counts(self) -> dict[int, float]:
        """For each inner mode, the cost of the scatter on its slices that have a missing cell."""
        slice_masks = reduce_slices(
            np.logical_or, self.missing_mask.reshape(len(self.missing_mask), *self.shape)
        )
        return {
            mode: OPERATIONS_PER_CUBED_SIZE * float(slice_mask.sum()) ** 3
            for mode, slice_mask in zip(self.inner_modes, slice_masks[1:], strict=True)
        }

    @property
    def groups(self) -> list[PatternGroup]:
        if self._groups is None:
            self._groups = list(self._generate_groups())
        return self._groups

    def _generate_groups(self) -> Iterator[PatternGroup]:
        rows = np.argsort(self._pattern_indices, kind="stable")
        row_counts = np.bincount(self._pattern_indices)
        starts = np.cumsum(row_counts) - row_counts
        group_keys = self.missing_counts[self._first_rows] * (len(rows) + 1) + row_counts
        for group_key in np.unique(group_keys[self.missing_counts[self._first_rows] > 0]):
            matching_patterns = np.flatnonzero(group_keys == group_key)
            size, missing_count = (
                int(self.block_sizes[matching_patterns[0]]),
                self.missing_counts[self._first_rows[matching_patterns[0]]],
            )
            batch_size = (
                1 if self.has_linear_constraints else max(MAX_GROUP_CELLS // max(size, 1) ** 2, 1)
            )
            for patterns in np.split(
                matching_patterns, range(batch_size, len(matching_patterns), batch_size)
            ):
                missing_mask = self.missing_mask[self._first_rows[patterns]]
                cells = np.nonzero(
                    missing_mask if size == missing_count else ~missing_mask & self.varying_mask
                )[1]
                pattern_rows = rows[
                    starts[patterns, None] + np.arange(row_counts[matching_patterns[0]])
                ]
                yield PatternGroup(
                    cells.reshape(len(patterns), size), pattern_rows, size == missing_count
                )


def find_patterns(missing_mask: Array) -> tuple[Array, Array]:
    """Return the first row of each distinct pattern, and the pattern index of each row."""
    packed = np.ascontiguousarray(np.packbits(missing_mask, axis=1))
    _, first_rows, pattern_indices = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
    return first_rows, pattern_indices
