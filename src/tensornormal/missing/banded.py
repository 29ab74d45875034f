"""Exact conditioning at a cost that is linear in the length of a mode with a banded precision.

Sorted along that mode, the chain, the missing cells have a banded block of the precision.
"""

from functools import cached_property
from math import prod

import numpy as np

from ..covariance.factors.base import PrecisionBand
from ..covariance.kronecker import Kronecker
from ..linalg import TINY, Array, compute_gram_root
from ..linalg.banded import compute_inverse_bands, factorize_bands, solve_factorized_bands
from .exact import ModeScatter, RowConditioner
from .layout import (
    FIXED_OPERATIONS,
    MAX_ENTRY_COUNT,
    OPERATIONS_PER_CUBED_SIZE,
    OPERATIONS_PER_ENTRY,
    Layout,
)
from .results import ConditioningOutputs

# The cost in the units of `Layout.operation_count`: of factorizing and inverting, per missing cell
# and squared bandwidth; and of a pass over one entry of a probe.
OPERATIONS_PER_SQUARED_BANDWIDTH, OPERATIONS_PER_PROBE_ENTRY = 20, 3000


class BandedLayout:
    """The missing cells of all rows, sorted by row and then along the inner mode `chain_mode`.

    Attributes:
        rows: The row of each missing cell.
        cells: Its flat index in the row.
        indices: For each inner mode, its slice; along the chain, its position in `band.indices`.
    """

    def __init__(self, layout: Layout, chain_mode: int, band: PrecisionBand) -> None:
        self.layout, self.chain_mode, self.band = layout, chain_mode, band
        rows, cells = np.nonzero(layout.missing_mask)
        indices = list(np.unravel_index(cells, layout.shape))
        positions = np.zeros(layout.shape[chain_mode], np.intp)
        positions[band.indices] = np.arange(len(band.indices))
        indices[chain_mode] = positions[indices[chain_mode]]
        keys = rows * (len(band.indices) + band.width) + indices[chain_mode]
        order = np.argsort(keys, kind="stable")
        self.rows, self.cells, keys = rows[order], cells[order], keys[order]
        self.indices = [index[order] for index in indices]
        # Each cell is coupled to this many cells from itself onward.
        self._reaches = np.searchsorted(keys, keys + band.width, "right") - np.arange(len(keys))
        self.band_count = int(self._reaches.max())
        self.probe_count = min(2 * band.width + 1, len(band.indices))

    @property
    def operation_count(self) -> float:
        """The approximate cost of one pass; infinite if it needs too much memory."""
        entry_count = len(self.rows) * self.band_count
        probe_entry_count = self.probe_count * self.layout.shape[self.chain_mode]
        if max(entry_count, probe_entry_count) > MAX_ENTRY_COUNT:
            return np.inf
        other_sizes = np.delete(self.layout.shape, self.chain_mode).astype(float)
        per_entry = OPERATIONS_PER_SQUARED_BANDWIDTH * self.band_count + OPERATIONS_PER_ENTRY
        return float(
            entry_count * per_entry
            + OPERATIONS_PER_PROBE_ENTRY * probe_entry_count
            + OPERATIONS_PER_CUBED_SIZE * (other_sizes**3).sum()
            + FIXED_OPERATIONS
        )

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """The band and the column of each entry of the block that can differ from zero."""
        return np.nonzero(np.arange(self.band_count)[:, None] < self._reaches)

    @cached_property
    def entry_indices(self) -> list[Array]:
        """For each inner mode, the flat index of each pair in its matrix, or the chain's bands."""
        lags, columns = self.pairs
        entry_indices = []
        for mode, index in enumerate(self.indices):
            first, second = index[columns], index[columns + lags]
            entry_indices.append(
                (second - first) * len(self.band.indices) + first
                if mode == self.chain_mode
                else second * self.layout.shape[mode] + first
            )
        return entry_indices

    def create_conditioner(
        self, inner: Kronecker, outputs: ConditioningOutputs, observation_count: int
    ) -> RowConditioner:
        return _BandedConditioner(self, inner, outputs, observation_count)

    def build_probes(self) -> Array:
        """Return columns that sum unit vectors so far apart that no band contains two of them."""
        probes = np.zeros((self.layout.shape[self.chain_mode], self.probe_count))
        probes[self.band.indices, np.arange(len(self.band.indices)) % self.probe_count] = 1
        return probes

    def locate_band_entries(self) -> tuple[Array, tuple[Array, Array], tuple[Array, Array]]:
        """Return a mask of the chain's bands, and their indices in a product with the probes.

        Each entry appears there twice: from below the diagonal, and from above it.
        """
        slices = self.band.indices
        is_inside = np.arange(self.band.width + 1)[:, None] + np.arange(len(slices)) < len(slices)
        lags, columns = np.nonzero(is_inside)
        rows = columns + lags
        return (
            is_inside,
            (slices[rows], columns % self.probe_count),
            (slices[columns], rows % self.probe_count),
        )


class _BandedConditioner(RowConditioner):
    """Factorizes the blocks of all rows as one banded matrix."""

    def __init__(
        self,
        banded: BandedLayout,
        inner: Kronecker,
        outputs: ConditioningOutputs,
        observation_count: int,
    ) -> None:
        super().__init__(banded.layout, inner, outputs, observation_count)
        self.banded = banded

    def _build_precision(self, mode: int) -> Array:
        """Return the precision of an inner mode: as a matrix, or for the chain as bands."""
        factor, banded = self.inner.factors[mode], self.banded
        if mode != banded.chain_mode:
            return factor.precision_matrix
        is_inside, below, _ = banded.locate_band_entries()
        bands = np.zeros(is_inside.shape)
        bands[is_inside] = factor.solve(banded.build_probes(), -2)[below]
        return bands

    def fill_missing_cells(self, x: Array) -> Array:
        banded = self.banded
        self._precisions = [*map(self._build_precision, range(len(self.inner.factors)))]
        self._entries = [*map(np.take, self._precisions, banded.entry_indices, strict=True)]
        bands = np.zeros((banded.band_count, len(banded.rows)))
        bands[banded.pairs] = prod(self._entries)
        root = factorize_bands(bands)
        self.log_dets += np.bincount(banded.rows, 2 * np.log(root[0]), len(self.log_dets))
        index, filled = (banded.rows, slice(None), banded.cells), x.copy()
        filled[index] = -solve_factorized_bands(
            self.apply_operator(self.inner.solve, x)[index], root, -2
        )
        if self.outputs.scatter or self.outputs.variances:
            self._covariance = compute_inverse_bands(root)
        if self.variances is not None:
            self.variances[banded.rows, banded.cells] = self._covariance[0]
        return filled

    def build_mode_scatter(self, mode: int) -> ModeScatter:
        """Along the chain, the result has the right entries only within the band."""
        banded, factor = self.banded, self.inner.factors[mode]
        weighted = self._covariance * (self.layout.copy_count * self.weights[banded.rows])
        weighted[0] /= 2  # adding the transpose below counts the diagonal twice
        terms = prod(self._entries[:mode] + self._entries[mode + 1 :], start=weighted[banded.pairs])
        shape = self._precisions[mode].shape
        sums = np.bincount(banded.entry_indices[mode], terms, prod(shape)).reshape(shape)
        if mode != banded.chain_mode:
            root = compute_gram_root(sums + sums.T)
            return ModeScatter(factor, np.zeros(factor.rank), root, root[:, :0])
        is_inside, below, above = banded.locate_band_entries()
        probes = banded.build_probes()
        products = np.zeros_like(probes)
        products[below] = sums[is_inside]
        products[above] += sums[is_inside]
        # In the band, the scatter is `products` times the transposed probes. That is a difference
        # of two Gram matrices, and terms of equal size lose the fewest digits.
        unit = np.sqrt(abs(products).max() + TINY)
        probes, products = probes * unit / 2, products / unit / 2
        return ModeScatter(factor, np.zeros(factor.rank), products + probes, products - probes)
