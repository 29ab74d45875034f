"""The factor of the last slices of a mode, given the others."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...linalg import Array, check_dense_size, invert_triangle
from ...linalg.banded import (
    apply_inverse_root,
    compute_inverse_bands,
    factorize_bands,
    multiply_bands,
    reverse_bands,
    solve_bands,
    solve_factorized_bands,
)
from .base import Factor, PrecisionBand
from .dense import Dense
from .diagonal import Identity
from .subset import sort_slices

# The probes of a band, the block of the precision and its roots take this many matrices.
WORKING_MATRIX_COUNT = 8


@dataclass(eq=False)
class BandedPrecision(Factor):
    """A factor whose inverse has the symmetric `bands`. Its whitener gives the innovations."""

    bands: Array

    name = "conditional"
    uses_slice_indices = True

    def __post_init__(self) -> None:
        self.size = self.rank = self.bands.shape[-1]
        self.precision_bandwidth = self.bands.shape[-2] - 1
        self._whitener = reverse_bands(factorize_bands(reverse_bands(self.bands)))
        self.log_det = -2 * np.log(self._whitener[..., 0, :]).sum(axis=-1)

    def whiten(self, x: Array, axis: int) -> Array:
        return multiply_bands(x, self._whitener, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return multiply_bands(z, self._whitener, axis, transposed=True)

    def colorize(self, z: Array, axis: int) -> Array:
        return solve_bands(z, self._whitener, axis)

    def apply(self, x: Array, axis: int) -> Array:
        return self.colorize(solve_bands(x, self._whitener, axis, transposed=True), axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        if inverse:
            return self.solve(self.apply_symmetric_root(x, axis, False), axis)
        diagonal = np.eye(len(self.bands), 1)
        return apply_inverse_root(
            lambda shift: solve_factorized_bands(
                x, factorize_bands(self.bands + shift * diagonal), axis
            ),
            1 / self._variances.sum(),
            2 * abs(self.bands).max(axis=-1).sum(),
        )

    @cached_property
    def _variances(self) -> Array:
        return compute_inverse_bands(factorize_bands(self.bands))[..., 0, :]

    def compute_variances(self) -> Array:
        return self._variances

    def compute_precisions(self) -> Array:
        return self.bands[..., 0, :]


def condition_factor(factor: Factor, known_count: int) -> Factor:
    """Return the factor of the slices after the first `known_count`, given those.

    Its precision is their block of the precision of `factor`, which keeps any band.
    """
    size, band = factor.size - known_count, factor.get_precision_band()
    if factor.is_identity:
        return Identity(size)
    if band is not None:
        order = band.indices[band.indices >= known_count]
        bands = extract_bands(factor, PrecisionBand(order, min(band.width, size - 1)))
        return sort_slices(np.argsort(order), lambda _: BandedPrecision(bands))
    remedy = "Check fewer slices at a time."
    check_dense_size(factor.size, "The factor of the new slices", remedy, WORKING_MATRIX_COUNT)
    whitener = np.linalg.cholesky(factor.precision_matrix[..., known_count:, known_count:]).mT
    log_det = -2 * np.log(whitener.diagonal(0, -2, -1)).sum(axis=-1)
    return Dense(invert_triangle(whitener.mT).mT, whitener, log_det)


def extract_bands(factor: Factor, band: PrecisionBand) -> Array:
    """Return the `band` of the precision, from its products with sums of distant unit vectors."""
    positions = np.arange(len(band.indices))
    probe_indices = positions % (2 * band.width + 1)
    probes = np.zeros((*factor.batch_shape, probe_indices.max() + 1, factor.size))
    probes[..., probe_indices, band.indices] = 1
    rows = np.arange(band.width + 1)[:, None] + positions
    entries = factor.solve(probes, -1)[..., probe_indices, band.indices.take(rows, mode="clip")]
    return entries * (rows < len(positions))
