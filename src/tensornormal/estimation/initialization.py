"""Estimate each mode's initial variances and correlations, and find its zero-variance slices.

A subsample of the observations is enough, unless a slice is constant or a direction may be null.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..covariance.factors.base import ModeSummary
from ..covariance.kronecker import Kronecker
from ..errors import IllPosedError
from ..linalg import (
    Array,
    add_lists,
    cast_like,
    compute_gram,
    compute_outer_product,
    get_namespace,
    invert_triangle,
    is_chunked,
    is_on_device,
    map_blocks,
    move_to_device,
    reduce_blocks,
    reduce_slices,
    reshape_array,
    subtract_float64,
    take_slices,
    to_numpy,
)
from ..means.base import KnownMean, Mean
from .magnitude import require_squarable
from .null_directions import may_have_null_direction

# The subsample has this many fibers for each slice of a dense mode.
FIBERS_PER_SLICE = 5
# It has at least this many cells, which cost less than the fixed overhead and give a better start.
MIN_SUBSAMPLE_CELLS = 1 << 13
# A mode that needs only variances gets as many cells per slice as a dense mode of this size.
EQUIVALENT_DENSE_SIZE = 4
# A residual below this fraction of the mean's magnitude is round-off.
ROUND_OFF = 16 * float(np.finfo(np.float64).eps)
# A subsample with fewer cells is copied from a device, which costs less than the calls to it.
MIN_DEVICE_CELLS = 1 << 16
# One observation cannot be split into blocks, so from this many cells the threads share its modes.
MIN_PARALLEL_CELLS = 1 << 16


@dataclass(frozen=True)
class InitialEstimate:
    """The initial variances, correlations and null directions of the modes.

    Attributes:
        mode_summaries: For each mode, the statistics from which its factor is initialized.
        null_directions: For each mode, its null directions as rows, in data units.
        is_subsampled: Whether only some of the observations were used.
        correlations: For the modes that may have null directions, the correlation matrix.
        tolerance: The distance from the support that rounding explains, in standard deviations.
    """

    mode_summaries: list[ModeSummary]
    null_directions: list[Array]
    scale: float
    is_subsampled: bool = False
    correlations: dict[int, Array] = field(default_factory=dict)
    tolerance: float = Kronecker.support_tolerance

    @property
    def ranks(self) -> list[int]:
        pairs = zip(self.mode_summaries, self.null_directions, strict=True)
        return [len(summary.positions) - len(null_directions) for summary, null_directions in pairs]

    def compute_fiber_weights(self, mode: int, shape: Sequence[int]) -> Array:
        """Return the factor that standardizes each fiber along `mode`; 0 in dropped slices."""
        weights = [np.zeros(size) for size in shape]
        for weight, summary in zip(weights, self.mode_summaries, strict=True):
            weight[summary.positions] = 1 / summary.deviations
        weights[mode] = np.array([self.scale**-0.5])
        return compute_outer_product(weights)


def compute_initial_estimate(
    data: Array,
    mean: Mean,
    is_mode_dense: Sequence[bool],
    may_drop: Sequence[bool],
    replicates: int,
    may_subsample: bool = True,
) -> InitialEstimate:
    """Compute the initial estimate from the residual of `data` about `mean`.

    Args:
        is_mode_dense: For each mode, whether to estimate its correlations.
        may_drop: For each mode, whether slices with zero variance are dropped.
        replicates: The number of independent residuals.
    """
    observation_count, shape = data.shape[0], data.shape[1:]
    required_cell_counts = [
        size * (size if is_dense else EQUIVALENT_DENSE_SIZE)
        for size, is_dense in zip(shape, is_mode_dense, strict=True)
    ]
    cell_count = max(FIBERS_PER_SLICE * max(required_cell_counts), MIN_SUBSAMPLE_CELLS)
    subsample_size = -(-cell_count // prod(shape))
    stride = observation_count // subsample_size if may_subsample else 1
    min_cells = 2 * max(required_cell_counts)
    if stride > 1:
        # A strided subsample would read every chunk.
        rows = slice(subsample_size) if is_chunked(data) else slice(None, None, stride)
        subsample = _StandardizedResidual(data, mean, rows, may_drop, replicates, min_cells)
        if (
            subsample.do_all_slices_vary
            and not (initial := subsample.compute_estimate(is_mode_dense)).correlations
        ):
            return replace(initial, is_subsampled=True)
    residual = _StandardizedResidual(data, mean, None, may_drop, replicates, min_cells)
    if not residual.unit or not all(mask.any() for mask in residual.varying_slice_masks):
        raise IllPosedError(
            "The data does not vary about its mean, so the noise is zero and no covariance can be "
            "estimated. Check that the right variable was read, or use a simpler mean."
        )
    return residual.compute_estimate(is_mode_dense)


class _CellSquares(NamedTuple):
    """Each cell's sum of squares in units of `unit`, and whether its residual exceeds round-off."""

    unit: float
    cell_squares: Array
    varying_mask: Array

    @classmethod
    def from_block(cls, block: Array, mean_values: Array, is_linear: bool) -> _CellSquares:
        xp = get_namespace(block)
        mean_values = move_to_device(mean_values, block, xp.float64)
        values, magnitudes = abs(subtract_float64(block, mean_values)), abs(mean_values)
        # A mean that is near zero in one observation still has the round-off of the others.
        magnitudes = xp.max(magnitudes, axis=0) if mean_values.ndim == block.ndim else magnitudes
        varying_mask = values > ROUND_OFF * magnitudes
        # An iterative mean is only approximately 0 in an all-zero slice.
        varying_mask = varying_mask if is_linear else varying_mask & (block != 0)
        unit = float(xp.max(values))
        values /= unit or 1.0
        values *= values
        return cls(unit, xp.sum(values, axis=0), xp.any(varying_mask, axis=0))

    def merge(self, other: _CellSquares) -> _CellSquares:
        unit = max(self.unit, other.unit)
        cell_squares = sum(
            operand.cell_squares * (operand.unit / (unit or 1)) ** 2 for operand in (self, other)
        )
        return _CellSquares(unit, cell_squares, self.varying_mask | other.varying_mask)


def _standardize_block(
    block: Array, mean_values: Array, weights: Array, kept_indices: list[Array]
) -> Array:
    values = subtract_float64(block, mean_values)
    values *= weights
    for axis, indices in enumerate(kept_indices, 1):
        if len(indices) < values.shape[axis]:
            values = take_slices(values, indices, axis)
    return values


def _compute_grams(axes: list[int], values: Array) -> list[Array]:
    if values.shape[0] == 1 and prod(values.shape) >= MIN_PARALLEL_CELLS:
        return map_blocks(partial(compute_gram, values), axes, values)
    return [compute_gram(values, axis) for axis in axes]


class _StandardizedResidual:
    """The residual of some `rows` (all if None), standardized by a variance for each slice."""

    def __init__(
        self,
        data: Array,
        mean: Mean,
        rows: slice | None,
        may_drop: Sequence[bool],
        replicates: int,
        min_cells: int,
    ) -> None:
        self.data, self.mean, self.replicates, self.min_cells = data, mean, replicates, min_cells
        if rows is not None:
            subsample = data[rows, ...]
            is_large = is_on_device(data) and prod(subsample.shape) >= MIN_DEVICE_CELLS
            self.data = subsample if is_large else to_numpy(subsample)
            self.mean = KnownMean(mean.get_values(rows), is_shared=mean.is_shared)
        self.observation_count, self.order = self.data.shape[0], data.ndim - 1
        summarize_block = partial(_CellSquares.from_block, is_linear=mean.is_linear)
        self.unit, cell_squares, varying_mask = self._reduce_blocks(
            summarize_block, _CellSquares.merge
        )
        require_squarable(self.unit)
        self.mean_squares = cell_squares / self.observation_count
        self.varying_slice_masks = (
            [np.ones(size, bool) for size in data.shape[1:]]
            if get_namespace(varying_mask).all(varying_mask)
            else reduce_slices(np.logical_or, to_numpy(varying_mask))
        )
        self.do_all_slices_vary = all(mask.all() for mask in self.varying_slice_masks)
        self.kept_indices = [
            np.flatnonzero(mask | (not is_droppable))
            for mask, is_droppable in zip(self.varying_slice_masks, may_drop, strict=True)
        ]

    def _reduce_blocks(self, function: Callable[[Array, Array], Any], combine: Any) -> Any:
        """Apply `function` to each block of observations and its mean, and combine the results."""
        mean = self.mean
        return reduce_blocks(
            lambda block, rows: function(block, mean.get_values(rows)),
            combine,
            self.data,
            self.min_cells,
            on_device=True,
        )

    @cached_property
    def weights(self) -> list[Array]:
        """Inverse variances by slice that give every varying slice a mean square of 1."""
        masks = self.varying_slice_masks
        weights, counts = [mask.astype(float) for mask in masks], [*map(np.count_nonzero, masks)]
        for mode in [*range(self.order)] * 2:
            variances = self._sum_slices(weights, mode) * (counts[mode] / prod(counts))
            weights[mode] = masks[mode] / np.where(variances > 0, variances, 1)
        return weights

    def _sum_slices(self, weights: list[Array], mode: int) -> Array:
        """Sum the mean squares of each slice of `mode`, with the `weights` of the other modes."""
        sums = self.mean_squares
        for weight in weights[:mode]:
            sums = cast_like(weight, sums) @ reshape_array(sums, len(weight), -1)
        for weight in weights[:mode:-1]:
            sums = reshape_array(sums, -1, len(weight)) @ cast_like(weight, sums)
        return to_numpy(sums)

    def _reduce_standardized_blocks(self, function: Callable[[Array], Any], combine: Any) -> Any:
        first, *others = (cast_like(np.sqrt(weight), self.mean_squares) for weight in self.weights)
        weights = compute_outer_product([first / self.unit, *others])
        kept_indices = self.kept_indices  # workers must not receive `self`
        return self._reduce_blocks(
            lambda values, mean_values: function(
                _standardize_block(values, mean_values, weights, kept_indices)
            ),
            combine,
        )

    def _count_fibers(self, mode: int, observation_count: int) -> int:
        return observation_count * prod(map(len, self.kept_indices)) // len(self.kept_indices[mode])

    def _estimate_variances(self) -> InitialEstimate:
        """Return the estimate with variances only."""
        mode_summaries = [
            ModeSummary(
                kept_indices,
                np.where(weight > 0, weight, 1)[kept_indices] ** -0.5,
                self._count_fibers(mode, self.replicates),
            )
            for mode, (kept_indices, weight) in enumerate(
                zip(self.kept_indices, self.weights, strict=True)
            )
        ]
        return InitialEstimate(
            mode_summaries,
            [np.empty((0, len(kept_indices))) for kept_indices in self.kept_indices],
            self.unit**2,
        )

    def _list_estimable_dense_modes(self, is_mode_dense: Sequence[bool]) -> list[int]:
        """Return the dense modes that have at least as many fibers as slices."""
        return [
            mode
            for mode, kept_indices in enumerate(self.kept_indices)
            if is_mode_dense[mode]
            and 1 < len(kept_indices) <= self._count_fibers(mode, self.replicates)
        ]

    def compute_estimate(self, is_mode_dense: Sequence[bool]) -> InitialEstimate:
        """Return the estimate. A mode that may have null directions gets no root yet."""
        initial, modes = self._estimate_variances(), self._list_estimable_dense_modes(is_mode_dense)
        axes = [mode - self.order for mode in modes]
        grams = modes and self._reduce_standardized_blocks(partial(_compute_grams, axes), add_lists)
        for mode, gram in zip(modes, grams, strict=True):
            correlation = gram / self._count_fibers(mode, self.observation_count)
            if may_have_null_direction(correlation):
                initial.correlations[mode] = correlation
                continue
            root = np.linalg.cholesky(correlation)
            whitener = invert_triangle(root)
            initial.mode_summaries[mode] = replace(
                initial.mode_summaries[mode], root=root, whitener=whitener
            )
        return initial
