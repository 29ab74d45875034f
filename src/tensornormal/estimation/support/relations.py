"""Search the complete fibers of each mode for exact linear relations among its slices.

The fibers are taken about `Mean.fit_fibers`, which lets each slice have its own coefficients.
Unlike the least-squares residual, that residual is exactly zero along a null direction, whatever
the mean and the pattern of missing cells.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from ...linalg import (
    Array,
    broadcast_along_axis,
    cast_like,
    compute_gram,
    concatenate_blocks,
    reduce_blocks,
    subtract_float64,
    take_slices,
    to_numpy,
    unfold_axis,
    zero_outside,
)
from ...means.base import KnownMean, Mean
from ..initialization import InitialEstimate
from ..null_directions import (
    MIN_GAP,
    NEGLIGIBLE_DEVIATION,
    Spectrum,
    extract_relations,
    find_rank,
    is_significant_with_ties,
    is_within_rounding,
    may_have_null_direction,
)
from ..sources.complete import compute_residual
from .resolution import Resolution

# With this many more fibers than slices, any spectral gap above MIN_GAP is also significant.
MIN_EXCESS_FIBER_COUNT = 6
# Generic noise gives this many fibers the same sum with a negligible probability.
MIN_SUM_FIBER_COUNT = 3
# More relations than this cannot be due to chance, so they are not confirmed one by one.
MAX_CONFIRMED_RELATIONS = 20
# Directions below this deviation add little to the number of fibers of the other modes.
MIN_EFFECTIVE_DEVIATION = sqrt(NEGLIGIBLE_DEVIATION)
# A slice is part of the null space if its squared weight exceeds this fraction of 1 / slice count.
MIN_INVOLVED_WEIGHT = 0.1
# A screen of a few observations has this many fibers for each slice, and saves time only if they
# are at most this fraction of all observations.
SCREENING_FIBERS_PER_SLICE, MAX_SCREENING_FRACTION = 32, 0.25
# Continuous values in this many slices are enough to tell fibers apart, even in float32.
REPEAT_SCREENING_SLICES = 2


class Relation(NamedTuple):
    """A combination of slices that the mean may determine exactly.

    Attributes:
        weights: A unit vector over the mode's varying slices, in standardized units.
        deviation: The standard deviation that is left along `weights`.
        pivot: The index in `weights` of a slice that the others determine.
    """

    mode: int
    weights: Array
    deviation: float
    pivot: int


class FiberScatter(NamedTuple):
    """The spectrum of the fibers that are complete on `slices`, after scaling by `scales`."""

    slices: Array
    scales: Array
    spectrum: Spectrum
    fiber_count: float
    complete_mask: Array | None


def find_relations(
    data: Array,
    observed_mask: Array | None,
    mean: Mean,
    initial: InitialEstimate,
    modes: Sequence[int],
) -> list[Relation]:
    """Return the relations of `modes`."""
    searches = [ModeSearch(data, observed_mask, mean, initial, mode) for mode in modes]
    if all(search.has_regular_differences() for search in searches):
        return []
    relations = [search.find_relations(1.0, 1.0) for search in searches]
    # Null directions of one mode leave the other modes with fewer independent fibers.
    fractions = [
        search.compute_rank_fractions(len(mode_relations))
        for search, mode_relations in zip(searches, relations, strict=True)
    ]
    for index, search in enumerate(searches):
        other_fractions = prod(fractions[:index] + fractions[index + 1 :], start=np.ones(2))
        if relations[index] and other_fractions.min() < 1:
            relations[index] = search.find_relations(*other_fractions)
    return [relation for mode_relations in relations for relation in mode_relations]


@dataclass(eq=False)
class ModeSearch:
    """The search along one mode. Slices are indexed among those that vary."""

    data: Array
    observed_mask: Array | None
    mean: Mean
    initial: InitialEstimate
    mode: int

    def __post_init__(self) -> None:
        self.summary = self.initial.mode_summaries[self.mode]
        self.size, self.axis = len(self.summary.positions), self.mode + 1 - self.data.ndim
        self.fiber_weights = self.initial.compute_fiber_weights(self.mode, self.data.shape[1:])

    def has_regular_differences(self) -> bool:
        """Return whether a few observations already show that there is no relation.

        A relation about a shared mean also holds for the differences between observations.
        """
        position_count = max(int(np.count_nonzero(self.fiber_weights)), 1)
        count = 2 + SCREENING_FIBERS_PER_SLICE * self.size // position_count
        is_flagged = self.mode in self.initial.correlations
        is_eligible = self.observed_mask is None and self.mean.is_shared and not is_flagged
        if not is_eligible or count > MAX_SCREENING_FRACTION * self.data.shape[0]:
            return False
        rows = to_numpy(self.data[:count, ...])
        differences = subtract_float64(rows[1:], rows[0]) * self.fiber_weights
        fibers = unfold_axis(differences, self.axis)[self.summary.positions]
        fibers /= self.summary.deviations[:, None]
        gram = fibers @ fibers.T
        return bool(gram.any()) and not may_have_null_direction(gram / gram.diagonal().mean())

    def find_relations(self, rank_fraction: float, effective_fraction: float) -> list[Relation]:
        """The two fractions scale the independent and the effective number of fibers."""

        def search_scatters(scatters: Sequence[FiberScatter]) -> list[Relation]:
            results = (
                self._detect_relations(scatter, rank_fraction, effective_fraction)
                for scatter in scatters
            )
            return max(results, key=len, default=[])

        def is_confirmed(relation: Relation) -> bool:
            """Repeat the search on all fibers that are complete on the relation's own slices."""
            return bool(
                search_scatters([*self._compute_scatters(np.flatnonzero(relation.weights))])
            )

        relations = search_scatters(self._all_slice_scatters)
        if self.observed_mask is None or any(map(_has_excess_fibers, self._all_slice_scatters)):
            return relations
        # Too few fibers are complete, but a relation among few slices needs only those.
        while len(slices := self._select_collinear_slices(relations)) > 1:
            if not (new_relations := search_scatters([*self._compute_scatters(slices)])):
                break
            relations = relations + new_relations
        relations = [
            relation
            for relation in relations
            if len(relations) > MAX_CONFIRMED_RELATIONS or is_confirmed(relation)
        ]
        return relations or self._find_sum_relation()

    def compute_rank_fractions(self, relation_count: int) -> Array:
        """Return the fractions of the directions that are not null, and that vary appreciably."""
        small_counts = [
            (scatter.spectrum.deviations < MIN_EFFECTIVE_DEVIATION).sum()
            for scatter in self._all_slice_scatters[:1]
        ]
        return 1 - np.array([relation_count, max([relation_count, *small_counts])]) / self.size

    @cached_property
    def _all_slice_scatters(self) -> list[FiberScatter]:
        return [*self._compute_scatters(np.arange(self.size))]

    @cached_property
    def _observed_fibers(self) -> Array:
        """Whether each slice (row) is observed in each fiber (column)."""
        mask = self.observed_mask & (self.fiber_weights > 0)
        return unfold_axis(mask, self.axis)[self.summary.positions]

    def _compute_scatters(self, slices: Array) -> Iterator[FiberScatter]:
        """Yield the scatter about the mean and, if that leaves few fibers, about a constant."""
        position_count = int(np.count_nonzero(self.fiber_weights))
        complete_mask, complete_count = None, self.data.shape[0] * position_count
        if self.observed_mask is not None:
            is_complete = self._observed_fibers[slices].all(axis=0)
            complete_mask = is_complete.reshape(self.data.shape[0], *self.fiber_weights.shape)
            complete_count = int(is_complete.sum())
        if complete_count <= len(slices):
            return
        fitted, used_count = self.mean.fit_fibers(self.data, self.mode, complete_mask)
        if complete_mask is None and self.mean.design_rank:
            used_count = self.mean.design_rank * position_count
        if complete_count - used_count >= len(slices):
            yield self._compute_scatter(slices, complete_mask, fitted, complete_count, used_count)
        if used_count and complete_count - used_count < len(slices) + MIN_EXCESS_FIBER_COUNT:
            yield self._compute_scatter(
                slices, complete_mask, KnownMean(np.zeros(())), complete_count, 0
            )

    def _compute_scatter(
        self,
        slices: Array,
        complete_mask: Array | None,
        fitted: Mean,
        complete_count: int,
        used_count: int,
    ) -> FiberScatter:
        fiber_count = complete_count - max(used_count, 1)
        # Centering keeps an offset from making the real variation look negligible.
        scatter, offset = self._sum_fibers(slices, complete_mask, fitted, center=not used_count)
        covariance, offset = scatter / fiber_count, offset / sqrt(complete_count)

        # A slice that does not vary here is no relation: fitting it exactly would bias the mean.
        scales = np.sqrt(covariance.diagonal()).clip(max=1)
        is_constant = scales < NEGLIGIBLE_DEVIATION * scales.max() if scales.any() else scales == 0
        scales[is_constant] = np.inf

        def compute_spectrum(scales: Array) -> Spectrum:
            return Spectrum.from_covariance(
                covariance / np.outer(scales, scales) + np.diag(is_constant)
            )

        if (spectrum := compute_spectrum(scales)).deviations[-1] * MIN_GAP <= 1:
            # Outliers must not make the variation of the other fibers look negligible.
            bounds = self._build_resolution(slices, np.ones(len(slices))).bound_deviations()
            if (bounds < scales)[~is_constant].any():
                scales = np.where(is_constant, np.inf, np.minimum(scales, bounds))
                spectrum = compute_spectrum(scales)
        if not (self.mean.is_linear and self.mean.get_parameters()):  # it cannot absorb the offset
            spectrum = spectrum.add_offset(offset / scales)
        return FiberScatter(
            slices, np.where(is_constant, 1, scales), spectrum, fiber_count, complete_mask
        )

    def _sum_fibers(
        self, slices: Array, complete_mask: Array | None, fitted: Mean, center: bool
    ) -> tuple[Array, Array]:
        """Return the scatter of the standardized fibers, and a root of what centering removed."""
        axis, indices = self.axis, self.summary.positions[slices]
        unit = self.fiber_weights.max()
        fiber_weights, slice_weights = self.fiber_weights / unit, np.zeros(self.data.shape[axis])
        slice_weights[indices] = unit / self.summary.deviations[slices]

        def standardize_block(block: Array, rows: slice, average: Array = 0.0) -> Array:
            residuals = subtract_float64(block, fitted.get_values(rows) + average)
            weights = broadcast_along_axis(slice_weights, axis, residuals)
            residuals *= cast_like(fiber_weights, residuals) * weights
            if complete_mask is None:
                return residuals
            return zero_outside(complete_mask[rows] & ~np.isnan(residuals), residuals)

        def sum_block(block: Array, rows: slice) -> Array:
            return unfold_axis(
                standardize_block(block, rows).sum(axis=0) * fiber_weights, axis
            ).sum(axis=1)

        average, offset = np.zeros(len(slice_weights)), np.zeros(len(slices))
        if center:
            counts = self.data.shape[0] if complete_mask is None else complete_mask.sum(axis=0)
            total_weight = np.sum(counts * fiber_weights**2)
            totals: Array = reduce_blocks(sum_block, np.add, self.data)
            offset = totals[indices] / sqrt(total_weight)
            average[indices] = offset / sqrt(total_weight) / slice_weights[indices]
        average = broadcast_along_axis(average, axis, fiber_weights)
        scatter: Array = reduce_blocks(
            lambda block, rows: compute_gram(standardize_block(block, rows, average), axis),
            np.add,
            self.data,
            8 * len(slice_weights) ** 2,
            on_device=True,
        )
        return scatter[np.ix_(indices, indices)], offset

    def _detect_relations(
        self, scatter: FiberScatter, rank_fraction: float, effective_fraction: float
    ) -> list[Relation]:
        slices, scales, spectrum, fiber_count, complete_mask = scatter
        resolution = self._build_resolution(slices, scales)
        counts = np.array([rank_fraction, effective_fraction]) * fiber_count
        rank = find_rank(spectrum, counts[0], counts[1], resolution.bound_rounding)
        if rank < len(slices) and (repeat_count := self._count_repeats(slices, complete_mask)):
            distinct_counts = counts * (1 - repeat_count / fiber_count)
            rank = find_rank(
                spectrum, distinct_counts[0], distinct_counts[1], resolution.bound_rounding
            )
        if rank == len(slices):
            return []
        involved_indices = np.flatnonzero(
            (spectrum.directions[rank:] ** 2).sum(axis=0) > MIN_INVOLVED_WEIGHT / len(slices)
        )
        codimension = (counts[0] - rank) * (len(slices) - rank)
        if not is_significant_with_ties(resolution.measure_tie_rate(involved_indices), codimension):
            return []
        relations = []
        for row, pivot in zip(*extract_relations(spectrum, rank, counts[0]), strict=True):
            weights = np.zeros(self.size)
            weights[slices] = row / scales
            norm = float(np.linalg.norm(weights))
            deviation = float(np.linalg.norm(spectrum.root @ row)) / norm
            relations.append(Relation(self.mode, weights / norm, deviation, int(slices[pivot])))
        return relations

    def _count_repeats(self, slices: Array, complete_mask: Array | None) -> int:
        """Count the fibers that repeat another observation's, and so are no further evidence."""
        # Fibers that differ in a few slices are distinct, which saves reading the others.
        few_slices = slices[:REPEAT_SCREENING_SLICES]
        if len(few_slices) < len(slices) and not self._count_repeats(few_slices, complete_mask):
            return 0
        axis, indices, is_active = self.axis, self.summary.positions[slices], self.fiber_weights > 0
        multipliers = np.random.default_rng(0).integers(1 << 62, size=(len(slices) + 1, 1)) | 1
        positions = np.arange(is_active.size) * multipliers[-1]

        def hash_block(block: Array, rows: slice) -> Array:
            fibers = unfold_axis(to_numpy(take_slices(block, indices, axis)).astype(float), axis)
            bits, count = fibers.view(np.int64), block.shape[0]
            hashes = ((bits ^ (bits >> 32)) * multipliers[:-1]).sum(axis=0).reshape(count, -1)
            mask = np.broadcast_to(is_active, (count, *is_active.shape))
            mask = mask if complete_mask is None else complete_mask[rows]
            return (hashes + positions)[mask.reshape(count, -1)]

        hashes = concatenate_blocks(hash_block, self.data, on_device=True)
        return len(hashes) - len(np.unique(hashes))

    def _build_resolution(self, slices: Array, scales: Array) -> Resolution:
        weights = 1 / (self.summary.deviations[slices] * scales)
        indices = self.summary.positions[slices]
        return Resolution(self.data, self.mode, indices, weights, self.fiber_weights.ravel())

    @cached_property
    def _pairwise_correlation(self) -> Array:
        """Each pair's correlation over the fibers in which both slices are observed."""
        fibers = unfold_axis(compute_residual(self.data, self.mean) * self.fiber_weights, self.axis)
        observed = self._observed_fibers.astype(float)
        fibers = np.nan_to_num(fibers[self.summary.positions] / self.summary.deviations[:, None])
        squares = fibers**2 @ observed.T
        return fibers @ fibers.T / np.sqrt(squares * squares.T).clip(np.finfo(float).tiny)

    def _select_collinear_slices(self, relations: Sequence[Relation]) -> Array:
        """Return the slices that the others predict best, as many as have enough fibers."""
        slices = np.setdiff1d(np.arange(self.size), [relation.pivot for relation in relations])
        values, vectors = np.linalg.eigh(self._pairwise_correlation[np.ix_(slices, slices)])
        # Pairwise correlations can be indefinite; the shift keeps the order of their eigenvalues.
        inflation = vectors**2 @ (values - values[0] + MIN_EFFECTIVE_DEVIATION) ** -2
        slices = slices[np.argsort(-inflation, kind="stable")]
        counts = np.logical_and.accumulate(self._observed_fibers[slices]).sum(axis=1)
        return np.sort(slices[counts >= 2 * np.arange(len(slices)) + 2 * MIN_EXCESS_FIBER_COUNT])

    def _find_sum_relation(self) -> list[Relation]:
        """Test whether the slices have a constant sum, which takes only a few complete fibers."""
        is_complete = self._observed_fibers.all(axis=0)
        complete_count = int(is_complete.sum())
        if complete_count >= MIN_SUM_FIBER_COUNT:
            complete_count -= self._count_repeats(
                np.arange(self.size), is_complete.reshape(len(self.data), -1)
            )
        if complete_count < MIN_SUM_FIBER_COUNT or not self.mean.get_parameters():
            return []
        fibers = unfold_axis(self.data, self.axis)[self.summary.positions][:, is_complete]
        sums, norm = fibers.sum(axis=0, dtype=float), np.hypot.reduce(self.summary.deviations)
        weights = np.tile(self.fiber_weights.ravel(), self.data.shape[0])[is_complete]
        errors = (sums - sums.mean() if self.mean.is_linear else sums) * weights / norm
        direction, deviation = self.summary.deviations / norm, float(np.sqrt(np.mean(errors**2)))
        resolution = self._build_resolution(np.arange(self.size), np.ones(self.size))
        spectrum = Spectrum(np.array([deviation]), direction[None])
        is_null = deviation < MIN_EFFECTIVE_DEVIATION
        # Sums of values on a grid agree with a probability of about the step over their deviation.
        tie_rate = (
            max(
                resolution.measure_tie_rate(np.arange(self.size)),
                float(resolution.bound_rounding(direction[None])[0]),
            )
            if is_null
            else 1.0
        )
        if is_significant_with_ties(tie_rate, complete_count - 1) and is_within_rounding(
            spectrum, 0, resolution.bound_rounding
        ):
            return [Relation(self.mode, direction, deviation, 0)]
        return []


def _has_excess_fibers(scatter: FiberScatter) -> bool:
    return scatter.fiber_count >= len(scatter.slices) + MIN_EXCESS_FIBER_COUNT
