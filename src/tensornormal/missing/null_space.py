"""The exact relations of a singular covariance, restricted to sets of missing cells."""

from typing import NamedTuple

import numpy as np

from ..covariance.base import SeparableCovariance
from ..covariance.factors.base import Factor
from ..linalg import Array, multiply_axis

# A missing cell takes part in a relation if its squared standardized weight exceeds this.
MIN_SQUARED_WEIGHT = 1e-9


class MissingCellSplit(NamedTuple):
    """How the relations constrain some missing cells.

    Attributes:
        determined: The indices of cells that the relations determine, given all other cells.
        solver: Maps the standardized departure from the support at those cells to their change.
        free_basis: Columns that span the changes of the cells which keep all relations.
        log_det: The log-determinant of the null-space projector on the determined cells.
    """

    determined: Array
    solver: Array
    free_basis: Array
    log_det: float


class NullSpace:
    """The null space of a covariance. Ranks use standardized cells, to be independent of units."""

    def __init__(self, covariance: SeparableCovariance) -> None:
        self.shape, self.deviations = covariance.shape, covariance.compute_deviations()
        self.standardized_bases, self.bases = zip(
            *map(_compute_null_bases, covariance.factors), strict=True
        )

    def compute_departures(self, x: Array) -> Array:
        """Return the part of the standardized cells that lies outside the support."""
        standardized = projected = x / np.where(self.deviations > 0, self.deviations, np.inf)
        for axis, basis in enumerate(self.standardized_bases, -len(self.shape)):
            if basis.size:
                projected = projected - multiply_axis(
                    multiply_axis(projected, basis.T, axis), basis, axis
                )
        return standardized - projected

    def split_cells(self, cells: Array) -> MissingCellSplit:
        from scipy.linalg.lapack import dpstrf

        block = self._build_projector_block(self.standardized_bases, cells)
        _, pivots, rank, _ = dpstrf(block, tol=MIN_SQUARED_WEIGHT)
        if not block.max() > MIN_SQUARED_WEIGHT:  # LAPACK does not test the first pivot
            rank = 0
        determined, free = pivots[:rank] - 1, pivots[rank:] - 1
        deviations = self.deviations.ravel()[cells]
        solver = -deviations[determined, None] * np.linalg.inv(
            block[np.ix_(determined, determined)]
        )
        free_basis = np.eye(len(cells))[:, free]
        free_basis[determined] = solver @ block[np.ix_(determined, free)] / deviations[free]
        log_det = np.linalg.slogdet(self._build_projector_block(self.bases, cells[determined]))[1]
        return MissingCellSplit(determined, solver, free_basis, float(log_det))

    def _build_projector_block(self, bases: tuple[Array, ...], cells: Array) -> Array:
        """Sum the null-space projector mode by mode, because I - P would cancel in mixed units."""
        cell_indices: Array = np.unravel_index(cells, self.shape)
        null, support = np.zeros((len(cells), len(cells))), 1.0
        for basis, indices in zip(bases, cell_indices, strict=True):
            identity, projector = indices[:, None] == indices, basis[indices] @ basis[indices].T
            null, support = null * identity + support * projector, support * (identity - projector)
        return null


def _compute_null_bases(factor: Factor) -> tuple[Array, Array]:
    """Return orthonormal null columns among the varying slices: standardized, and in data units."""
    deviations = np.sqrt(factor.compute_variances())
    is_varying = deviations > 0
    standardized = np.zeros((factor.size, np.count_nonzero(is_varying) - factor.rank))
    if not standardized.size:
        return standardized, standardized
    root = factor.build_root_matrix()[is_varying] / deviations[is_varying, None]
    standardized[is_varying] = np.linalg.qr(root, mode="complete").Q[:, factor.rank :]
    scaled = standardized / np.where(is_varying, deviations, np.inf)[:, None]
    # Householder QR keeps the accuracy of small rows if the large ones come first.
    order = np.argsort(-abs(scaled).max(axis=1))
    return standardized, np.linalg.qr(scaled[order]).Q[np.argsort(order)]
