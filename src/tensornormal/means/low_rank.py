"""The base class of CP and Tucker means, and the normalization of their factors."""

from abc import abstractmethod
from collections.abc import Sequence
from math import nan
from typing import Self

import numpy as np

from ..covariance.base import Covariance
from ..covariance.kronecker import build_white_noise
from ..data.frame import Frame, PerModeArrays
from ..decomposition.contraction import reconstruct_tucker
from ..linalg import Array, broadcast_along_axis, reduce_slices, unfold_axis
from .additive import AdditiveMean
from .base import Mean
from .counting import count_low_rank_residual_fibers
from .evidence import compute_subspace_cosine
from .linking import analyze_linkage
from .results import ComponentEvidence, Leverages
from .whitening import find_varying_slices

# The sum of a unit vector is round-off below this, and so cannot determine its sign.
ZERO_SUM_TOLERANCE = 1e-13
# An entry above this fraction of the largest has a sign that round-off cannot change.
LARGE_ENTRY_FRACTION = 0.1
# The tolerance of the fits to halves of the data; congruences need only a few digits.
SPLIT_HALF_TOLERANCE = 1e-6


class LowRankMean(Mean):
    """A mean with `factors`: for each mode, a matrix with one row for each component.

    Attributes:
        nonnegative_modes: The indices of the modes whose factors must be non-negative.
    """

    is_linear = False
    has_loadings = True
    needs_start_search = True
    factors: list[Array]
    nonnegative_modes: tuple[int, ...] = ()

    @property
    def ranks(self) -> list[int]:
        return [factor.shape[-2] for factor in self.factors]

    @abstractmethod
    def create_start(self, data: Array, covariance: Covariance, rng: np.random.Generator) -> Self:
        """Return an approximate fit of the same ranks that ignores the current factors."""

    @abstractmethod
    def compute_min_component_energy(self, covariance: Covariance) -> float:
        """Return about how much whitened energy is lost by dropping the weakest component."""

    def count_cell_deficits(self, observed_mask: Array) -> list[Array]:
        """Return for each mode how many observed cells each slice lacks to have one per rank."""
        pairs = zip(self.ranks, reduce_slices(np.add, observed_mask.any(axis=0)), strict=True)
        return [(rank - count).clip(0) for rank, count in pairs]

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        cell_mask = observed_mask.any(axis=0)
        undetermined_mask, _, nullity = analyze_linkage(cell_mask, range(cell_mask.ndim))
        undetermined_count = nullity * min(self.ranks)
        pairs = zip(
            find_varying_slices(covariance), self.count_cell_deficits(observed_mask), strict=True
        )
        for axis, (varying_mask, deficits) in enumerate(pairs, -cell_mask.ndim):
            if deficits.any():
                undetermined_mask |= broadcast_along_axis(deficits > 0, axis, undetermined_mask)
            undetermined_count += int(deficits[varying_mask].sum())
        return undetermined_mask & ~cell_mask, undetermined_count

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int:
        return count_low_rank_residual_fibers(shape, self.ranks, mode)

    def contains_model(self, null: Mean, shape: tuple[int, ...]) -> bool:
        """Return whether `null` is constant or zero. Subclasses add the low-rank cases."""
        if isinstance(null, AdditiveMean):
            return not null.effects
        return (
            null.maximizes_likelihood and not null.get_parameters() and not null.get_values().any()
        )

    def compute_leverages(self) -> dict[int, Leverages]:
        return {mode: Leverages.from_columns(rows.T) for mode, rows in enumerate(self.factors)}

    def assess_components(
        self, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> ComponentEvidence:
        energy = self.compute_min_component_energy(covariance)
        return ComponentEvidence(energy, self._compute_stability(covariance.whiten(data), rng))

    def _compute_stability(self, whitened: Array, rng: np.random.Generator) -> float:
        """Return the agreement of independent fits to two halves on their least stable component.

        The halves are of the observations or, in one tensor, of the slices of its longest mode.
        """
        axis = 0 if len(whitened) > 1 else int(np.argmax(whitened.shape))
        order = rng.permutation(whitened.shape[axis])
        halves = [whitened.take(order[start::2], axis) for start in (0, 1)]
        if axis and not self._can_fit_slices(axis - 1, halves[1].shape[axis]):
            return nan
        fits = []
        for half in halves:
            noise = build_white_noise(half.shape[1:])
            start = self.create_start(half, noise, rng)
            fits.append(start.refit(half, noise, SPLIT_HALF_TOLERANCE).factors)
        pairs = [pair for mode, pair in enumerate(zip(*fits, strict=True)) if mode != axis - 1]
        return self._compute_agreement(pairs)

    def _can_fit_slices(self, mode: int, slice_count: int) -> bool:
        """Return whether these ranks can be fitted if `mode` has only `slice_count` slices."""
        return True

    def _compute_agreement(self, pairs: Sequence[Sequence[Array]]) -> float:
        """Return the agreement of two fits, from a pair of factors for each mode."""
        return compute_subspace_cosine(pairs)

    def _mask_undetermined_loadings(self, observed_mask: Array) -> tuple[list[Array], list[Array]]:
        """Return the factors with zeros for undetermined slices, and each mode's mask of those."""
        if observed_mask.all():
            return self.factors, [np.zeros(size, bool) for size in observed_mask.shape[1:]]
        linkage = analyze_linkage(observed_mask.any(axis=0), range(observed_mask.ndim - 1))
        pairs = zip(
            linkage.slice_masks.values(), self.count_cell_deficits(observed_mask), strict=True
        )
        masks = [is_unlinked | (missing_count > 0) for is_unlinked, missing_count in pairs]
        return [
            np.where(mask, 0.0, rows) for rows, mask in zip(self.factors, masks, strict=True)
        ], masks


def compute_signs(rows: Array) -> Array:
    """Return signs that make each row's sum positive or, if it is 0, its first large entry."""
    sums = rows.sum(axis=1)
    leading_entries = np.take_along_axis(
        rows,
        (abs(rows) > LARGE_ENTRY_FRACTION * abs(rows).max(axis=1, keepdims=True)).argmax(axis=1)[
            :, None
        ],
        1,
    )
    return np.where(
        np.where(abs(sums) > ZERO_SUM_TOLERANCE, sums, leading_entries[:, 0]) < 0, -1.0, 1.0
    )[:, None]


def compute_hosvd(core: Array, factors: Sequence[Array]) -> tuple[Array, list[Array]]:
    """Return the higher-order singular value decomposition of a Tucker tensor."""
    bases, triangulars = zip(*(np.linalg.qr(rows.T) for rows in factors), strict=True)
    core = reconstruct_tucker(core, [triangular.T for triangular in triangulars])
    rotations = [np.linalg.svd(unfold_axis(core, axis), False).U.T for axis in range(-core.ndim, 0)]
    rotations = [
        rotation * compute_signs(rotation @ basis.T)
        for rotation, basis in zip(rotations, bases, strict=True)
    ]
    rows = [rotation @ basis.T for rotation, basis in zip(rotations, bases, strict=True)]
    return reconstruct_tucker(core, [rotation.T for rotation in rotations]), rows


def label_loadings(
    factors: Sequence[Array], modes: Frame, undetermined_masks: list[Array]
) -> PerModeArrays:
    """Label the factors, with components as columns and NaN for undetermined slices."""
    labeled = [
        modes.select_axes([mode])
        .with_axis("component", len(rows), range(len(rows)), prepend=False)
        .wrap_array(np.where(undetermined_masks[mode], np.nan, rows).T)
        for mode, rows in enumerate(factors)
    ]
    return PerModeArrays(modes, labeled.__getitem__)
