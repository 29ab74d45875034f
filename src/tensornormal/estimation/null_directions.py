"""The rule that decides which directions of a mode are null, given its standardized spectrum.

A direction is null if its standard deviation is negligible, or if it is within the resolution of
the data and far below the next one. There must be enough fibers to rule out chance.
"""

from collections.abc import Callable
from math import log, sqrt
from typing import NamedTuple, Self

import numpy as np

from ..linalg import Array

# A fraction of the slices' standard deviations. It lies well above float32 round-off, so that the
# rank does not depend on the precision in which the data was stored or processed.
NEGLIGIBLE_DEVIATION = 1e-4
# The least ratio of successive singular values (spectral gap) attributed to rounding.
MIN_GAP = 10.0
# The bound on rounding is twice its standard deviation, which must also be MIN_GAP below the next.
MAX_ROUNDING_BOUND = 2.5 / MIN_GAP
# Generic noise has a gap g in codimension c with a probability of about g^-c.
MAX_FALSE_DETECTION_RATE = 1e-6
# Singular values from a float64 Gram matrix are round-off below this fraction of the largest.
GRAM_PRECISION = 1e-8
# A coefficient of a relation is set to zero if it is within this many standard errors of zero.
MIN_COEFFICIENT_SCORE = 5.0
# Relations are re-estimated on their nonzero coefficients up to this many operations.
MAX_SPARSIFY_FLOPS = 1e9

# Maps unit directions (rows) to the largest standard deviations that rounding explains.
RoundingBound = Callable[[Array], Array]


class Spectrum(NamedTuple):
    """Standard deviations in descending order, and their orthonormal directions as rows."""

    deviations: Array
    directions: Array

    @classmethod
    def from_covariance(cls, covariance: Array) -> Self:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        round_off = GRAM_PRECISION**2 * max(eigenvalues[-1], 1)
        return cls(np.sqrt(eigenvalues[::-1].clip(round_off)), eigenvectors.T[::-1])

    @property
    def root(self) -> Array:
        """A matrix R whose Gram matrix Rᵀ R is the covariance."""
        return self.deviations[:, None] * self.directions

    @property
    def spectral_gaps(self) -> Array:
        """The ratio of each deviation to the next. Deviations above 1 are signal and count as 1."""
        return self.deviations[:-1].clip(max=1) / self.deviations[1:]

    def add_offset(self, offset: Array) -> Self:
        """Return the spectrum of the second moments of fibers whose average is `offset`."""
        _, deviations, directions = np.linalg.svd(np.vstack([offset, self.root]), False)
        return type(self)(deviations.clip(GRAM_PRECISION), directions)


def may_have_null_direction(correlation: Array) -> bool:
    """Screen a correlation matrix, with a factor of 2 for the error of a subsample."""
    deviations = np.sqrt(np.linalg.eigvalsh(correlation).clip(0))
    has_gap = deviations[1:].clip(max=1) > MIN_GAP / 2 * deviations[:-1]
    return bool(deviations[0] < 2 * NEGLIGIBLE_DEVIATION or has_gap.any())


def find_rank(
    spectrum: Spectrum,
    fiber_count: float,
    effective_fiber_count: float,
    bound_rounding: RoundingBound,
) -> int:
    """Return the number of directions that are not null.

    Args:
        fiber_count: The number of independent fibers.
        effective_fiber_count: The same, without directions of other modes with little variance.
    """
    deviations, size = spectrum.deviations, len(spectrum.deviations)
    max_rank = size
    if effective_fiber_count >= 2 * size:  # then no deviation is negligible by chance
        max_rank = max(int((deviations > NEGLIGIBLE_DEVIATION).sum()), 1)
    ranks = np.arange(1, size)
    codimensions = (fiber_count - ranks) * (size - ranks) * (fiber_count >= size)
    is_significant = codimensions * np.log(spectrum.spectral_gaps) > -log(MAX_FALSE_DETECTION_RATE)
    for rank in ranks[(spectrum.spectral_gaps >= MIN_GAP) & is_significant & (ranks < max_rank)]:
        if is_within_rounding(spectrum, rank, bound_rounding, min(deviations[rank - 1], 1)):
            return int(rank)
    return max_rank


def is_within_rounding(
    spectrum: Spectrum, rank: int, bound_rounding: RoundingBound, next_deviation: float = 1.0
) -> bool:
    """Return whether rounding explains all directions beyond `rank`.

    A grid that is coarse relative to `next_deviation` indicates discrete data, not rounding.
    """
    is_measurable = spectrum.deviations[rank:] > NEGLIGIBLE_DEVIATION
    if not is_measurable.any():
        return True
    bounds = bound_rounding(spectrum.directions[rank:][is_measurable])
    is_explained = spectrum.deviations[rank:][is_measurable] <= bounds
    return bool(is_explained.all() and bounds.min() <= MAX_ROUNDING_BOUND * next_deviation)


def is_significant_with_ties(tie_rate: float, codimension: float) -> bool:
    """Return whether discrete data is unlikely to satisfy `codimension` constraints by chance."""
    return bool(codimension > 0 and tie_rate**codimension < MAX_FALSE_DETECTION_RATE)


def extract_relations(spectrum: Spectrum, rank: int, fiber_count: float) -> tuple[Array, Array]:
    """Return the null space in echelon form (as rows), and the pivot slice of each row.

    Coefficients that only reflect rounding become exactly zero. Otherwise a relation would seem
    to determine the missing cells of slices that it does not involve.
    """
    from scipy.linalg import qr

    null_basis, root = spectrum.directions[rank:], spectrum.root
    order = qr(null_basis, mode="r", pivoting=True)[1]
    pivots, free_indices = order[: len(null_basis)], order[len(null_basis) :]
    relations = np.linalg.solve(null_basis[:, pivots], null_basis)
    unit_errors = np.linalg.norm(np.linalg.pinv(root[:, free_indices]), axis=1) / sqrt(
        fiber_count - rank
    )
    for relation, pivot in zip(relations, pivots, strict=True):
        deviation = np.linalg.norm(root @ relation)
        is_nonzero = abs(relation[free_indices]) > MIN_COEFFICIENT_SCORE * deviation * unit_errors
        slices = np.append(pivot, free_indices[is_nonzero])
        if is_nonzero.all() or len(relations) * len(slices) ** 3 > MAX_SPARSIFY_FLOPS:
            relation[pivots] = pivots == pivot
            continue
        _, deviations, directions = np.linalg.svd(root[:, slices], full_matrices=False)
        # Fewer coefficients leave more residual degrees of freedom.
        limit = 2 * deviation * sqrt(fiber_count / (fiber_count - rank))
        if deviations[-1] <= limit * abs(directions[-1, 0]):
            relation[:] = 0
            relation[slices] = directions[-1] / directions[-1, 0]
    return relations, pivots
