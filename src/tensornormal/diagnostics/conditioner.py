"""Condition many data sets on the same observed cells, under one covariance."""

from collections.abc import Iterator
from itertools import combinations
from math import prod
from typing import NamedTuple, Self

import numpy as np

from ..covariance.base import Covariance
from ..linalg import Array, add_lists, invert_triangle
from ..missing.results import ErrorScatter

# The limits on the missing cells of one observation, on the entries of all conditional
# covariances, and on the cells of all their roots. They bound the memory and the setup time.
MAX_BLOCK_SIZE, MAX_ENTRY_COUNT, MAX_ROOT_CELL_COUNT = 2000, 1 << 24, 1 << 27
# The expected Gram matrix over one or two modes is computed up to this size.
MAX_EXPECTED_GRAM_SIZE = 600
# Temporary arrays have about this many cells, which fits a cache.
CHUNK_CELL_COUNT = 1 << 18
# A conditional mean in float32 has a relative error of this variance inflation times 1e-7.
MAX_FLOAT32_INFLATION = 1e3
# A direction is scaled as if it kept at least this fraction of the average variance. One that is
# seldom observed would otherwise dominate the noise of a statistic.
MIN_RELATIVE_VARIANCE = 1 / 3


class GramMoments(NamedTuple):
    """The expectation of the Gram matrix G of a standardized, filled residual over some modes.

    Attributes:
        missing_gram: The expectation for complete data, minus that of G.
        scaler: A matrix S such that S G Sᵀ has a diagonal expectation, with about the same
            sampling error in every direction.
        scaled_diagonal: That diagonal.
    """

    missing_gram: Array
    scaler: Array
    scaled_diagonal: Array

    @classmethod
    def from_missing_gram(cls, missing_gram: Array, complete_diagonal: Array) -> Self:
        eigenvalues, eigenvectors = np.linalg.eigh(np.diag(complete_diagonal) - missing_gram)
        average = eigenvalues.sum() / np.count_nonzero(complete_diagonal)
        divisors = eigenvalues.clip(MIN_RELATIVE_VARIANCE * average)
        return cls(missing_gram, (eigenvectors / np.sqrt(divisors)).T, eigenvalues / divisors)


def can_condition(missing_mask: Array, covariance: Covariance) -> bool:
    """Return whether a `Conditioner` supports `covariance`, and is within its size limits."""
    block_size = int(missing_mask.reshape(len(missing_mask), -1).sum(axis=1).max())
    return (
        block_size <= MAX_BLOCK_SIZE
        and len(missing_mask) * block_size**2 <= MAX_ENTRY_COUNT
        and missing_mask.size * block_size <= MAX_ROOT_CELL_COUNT
        and not covariance.separable_part.has_linear_constraints
    )


class Conditioner:
    """The conditional mean as a linear map, and the moments of a residual that it has filled.

    The conditional covariance V of each observation is factorized once. A filled residual has the
    covariance Σ - V, so each of its moments is that of complete data minus that of V's root.

    Attributes:
        observed_mask: The observed cells that have a positive variance.
        dimensions: Their count in each observation.
        whitened_variances: The variance of each cell of the standardized, filled residual.
        precision_diagonal: The diagonal of the inverse correlation matrix of the observed cells.
        gram_moments: For each mode and pair of modes up to `MAX_EXPECTED_GRAM_SIZE`.
        missing_statistics: The contribution of V to `Covariance.sum_statistics`.
    """

    def __init__(self, missing_mask: Array, covariance: Covariance) -> None:
        """`missing_mask` must mark only cells with a positive variance, and at least one."""
        self.covariance, count = covariance, len(missing_mask)
        deviations = covariance.compute_deviations()
        inflations = covariance.compute_variance_inflations()
        self.observed_mask = ~missing_mask & (deviations > 0)
        self.dimensions = self.observed_mask.reshape(count, -1).sum(axis=1)
        self.needs_float64 = bool(inflations.max() > MAX_FLOAT32_INFLATION)

        # Each row lists the missing cells of one observation, padded with observed ones.
        mask_rows = missing_mask.reshape(count, -1)
        block_size = mask_rows.sum(axis=1).max()
        cells = np.argsort(~mask_rows, axis=1, kind="stable")[:, :block_size]
        is_missing = np.take_along_axis(mask_rows, cells, axis=1)
        self._flat_indices = cells + mask_rows.shape[1] * np.arange(count)[:, None]
        roots = _compute_conditional_roots(cells, is_missing, covariance)
        self._covariances = {np.dtype(np.float64): roots.mT @ roots}

        order = len(covariance.shape)
        mode_tuples = [
            modes
            for modes in (*combinations(range(order), 1), *combinations(range(order), 2))
            if prod(covariance.shape[mode] for mode in modes) <= MAX_EXPECTED_GRAM_SIZE
        ]
        totals: list[Array] = []
        for errors in self._generate_errors(roots):
            whitened = covariance.standardize(errors)
            scatter = ErrorScatter(errors.reshape(-1, *covariance.shape), covariance)
            sums = [
                np.square(whitened).sum(axis=0),
                np.square(covariance.solve(errors) * deviations).sum(axis=0),
                *(_sum_outer_products(whitened, modes) for modes in mode_tuples),
                *scatter.sum_statistics(covariance.blocks),
            ]
            totals = add_lists(totals, sums) if totals else sums
        self.whitened_variances = ((deviations > 0) - totals[0]).clip(0)
        self.precision_diagonal = (inflations - totals[1]).clip(0) * self.observed_mask
        self.gram_moments = {}
        for modes, missing_gram in zip(mode_tuples, totals[2:], strict=False):
            other_modes = tuple(mode for mode in range(order) if mode not in modes)
            fiber_counts = count * (deviations > 0).sum(axis=other_modes).ravel()
            self.gram_moments[modes] = GramMoments.from_missing_gram(missing_gram, fiber_counts)
        self.missing_statistics = totals[2 + len(mode_tuples) :]

    def fill_missing_cells(self, residuals: Array, precision_products: Array = None) -> Array:
        """Return a batch of finite `residuals` with the conditional mean in the missing cells.

        `precision_products` is `covariance.solve(residuals)`, if the caller has it.
        """
        if precision_products is None:
            precision_products = self.covariance.solve(residuals)
        if (dtype := residuals.dtype) not in self._covariances:
            self._covariances[dtype] = self._covariances[np.dtype(np.float64)].astype(dtype)
        gradients = precision_products.reshape(len(residuals), -1).take(self._flat_indices, 1)
        filled = residuals.reshape(len(residuals), -1).copy()
        filled.T[self._flat_indices] -= self._covariances[dtype] @ gradients.transpose(1, 2, 0)
        return filled.reshape(residuals.shape)

    def fill_observation(self, index: int, residual: Array) -> Array:
        """Return the finite `residual` of observation `index`, with its conditional mean."""
        cells, filled = self._flat_indices[index] % residual.size, residual.copy()
        gradient = self.covariance.solve(residual).take(cells)
        filled.flat[cells] -= self._covariances[np.dtype(np.float64)][index] @ gradient
        return filled

    def _generate_errors(self, roots: Array) -> Iterator[Array]:
        """Yield batches of data sets whose outer products sum to V, in each observation."""
        shape = self.observed_mask.shape
        chunk_size = max(CHUNK_CELL_COUNT // prod(shape), 1)
        for start in range(0, roots.shape[1], chunk_size):
            rows = roots[:, start : start + chunk_size].swapaxes(0, 1)
            errors = np.zeros((len(rows), prod(shape)))
            errors[:, self._flat_indices] = rows
            yield errors.reshape(-1, *shape)


def _compute_conditional_roots(cells: Array, is_missing: Array, covariance: Covariance) -> Array:
    """Return R with V = Rᵀ R on each row of `cells`. R is zero where `is_missing` is False."""
    cell_count, block_size = prod(covariance.shape), cells.shape[1]
    precisions = np.zeros((*cells.shape, block_size))
    distinct_cells = np.unique(cells[is_missing])
    chunk_size = max(CHUNK_CELL_COUNT // cell_count, 1)
    for start in range(0, len(distinct_cells), chunk_size):
        chunk = distinct_cells[start : start + chunk_size]
        unit_vectors = (chunk[:, None] == np.arange(cell_count)).astype(float)
        columns = covariance.solve(unit_vectors.reshape(-1, *covariance.shape))
        rows, positions = np.nonzero(is_missing & (cells >= chunk[0]) & (cells <= chunk[-1]))
        column_indices = np.searchsorted(chunk, cells[rows, positions])
        precisions[rows, positions] = columns.take(
            column_indices[:, None] * cell_count + cells[rows]
        )
    pair_mask = is_missing[:, :, None] & is_missing[:, None, :]
    root = np.linalg.cholesky(np.where(pair_mask, precisions, np.eye(block_size)))
    return invert_triangle(root) * pair_mask


def _sum_outer_products(whitened: Array, modes: tuple[int, ...]) -> Array:
    """Return the Gram matrix over `modes`, summed over a batch of data sets."""
    moved = np.moveaxis(whitened, [mode + 2 for mode in modes], range(len(modes)))
    fibers = moved.reshape(prod(moved.shape[: len(modes)]), -1)
    return fibers @ fibers.T
