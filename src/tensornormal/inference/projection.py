"""Generalized least squares for the scores of samples, each on its own observed cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..covariance.base import SeparableCovariance
from ..covariance.factors.base import Factor
from ..covariance.kronecker import Kronecker
from ..decomposition.nnls import solve_nnls
from ..linalg import TINY, Array, compute_outer_product, sum_squares, zero_outside
from ..missing.pattern import MissingPattern
from ..missing.results import ConditioningOutputs

# A block of samples has at most this many cells times components, which bounds the memory.
MAX_BLOCK_SIZE = 1 << 21
# The components have unit norm on complete data. A combination of them with a smaller squared
# norm on the observed cells is undetermined.
MIN_EIGENVALUE = 1e-12
# A score is undetermined if more than this fraction of its unit vector is in such combinations.
MAX_NULL_FRACTION = 1e-8
# The largest correlated factor of a metric that is compared with the noise as a dense matrix.
MAX_DENSE_SIZE = 2000


class SampleScores(NamedTuple):
    """The least-squares solution for samples, which are on axis 0 of each array.

    Attributes:
        scores: Of shape (samples, rank). An undetermined score has an arbitrary finite value.
        is_determined: Whether the observed cells determine each score.
        standard_errors: Given the basis. NaN without residual degrees of freedom.
        observed_mask: The cells that are observed, and whose basis is known.
        residuals: With the conditional mean under the metric in the other cells.
        squared_norms: Of the whitened residuals.
        residual_df: The dimension of the observed cells minus the rank of the basis on them.
    """

    scores: Array
    is_determined: Array
    standard_errors: Array
    observed_mask: Array
    residuals: Array
    squared_norms: Array
    residual_df: Array


@dataclass(frozen=True, eq=False)
class Projector:
    """Projects samples on a basis.

    Attributes:
        basis: Of shape (rank, *sample shape); NaN in the cells that the fit does not determine.
        metric: The covariance whose inverse weights the residuals.
        noise: The covariance of a sample up to its scale, for the standard errors.
        is_nonnegative: Whether the scores are constrained.
    """

    basis: Array
    metric: SeparableCovariance
    noise: SeparableCovariance
    is_nonnegative: bool

    @classmethod
    def from_factors(
        cls,
        basis: Array,
        metric_factors: list[Factor],
        noise_factors: list[Factor],
        log_det_per_cell: float,
        is_nonnegative: bool,
    ) -> Self:
        """Scale both covariances to `log_det_per_cell`, so that projectors have the same units."""
        noise_factors = [
            noise if metric.is_uncorrelated or metric.size <= MAX_DENSE_SIZE else metric
            for metric, noise in zip(metric_factors, noise_factors, strict=True)
        ]
        metric, noise = (
            covariance.with_scale(float(np.exp(log_det_per_cell - covariance.log_det_per_cell)))
            for covariance in (Kronecker(tuple(metric_factors)), Kronecker(tuple(noise_factors)))
        )
        return cls(basis, metric, noise, is_nonnegative)

    def project_samples(self, samples: Array) -> SampleScores:
        """Solve for `samples`, which have NaN in their missing cells."""
        missing_mask = np.isnan(samples) | np.isnan(self.basis).any(axis=0)
        patterns = MissingPattern(missing_mask).pattern_indices
        blocks = [*self._split_samples(patterns)]
        results = [
            self._project_block(samples[rows], missing_mask[rows], patterns[rows])
            for rows in blocks
        ]
        order = np.argsort(np.concat(blocks))
        return SampleScores(*(np.concat(arrays)[order] for arrays in zip(*results, strict=True)))

    def reconstruct_samples(self, result: SampleScores) -> Array:
        """Return the fitted samples, with NaN in the cells that their scores do not determine."""
        fitted = np.tensordot(result.scores, self.basis, 1)
        if result.is_determined.all():
            return fitted
        undetermined_mask = np.tensordot(~result.is_determined, self.basis != 0, 1)
        return np.where(undetermined_mask & ~result.observed_mask, np.nan, fitted)

    @cached_property
    def norms(self) -> Array:
        """The whitened norm of each element of the basis."""
        whitened = _flatten_cells(self.metric.whiten(np.nan_to_num(self.basis)))
        return np.hypot.reduce(abs(whitened), axis=1).clip(TINY)

    @cached_property
    def unit_basis(self) -> Array:
        return (np.nan_to_num(self.basis).T / self.norms).T

    @cached_property
    def _cell_energies(self) -> Array:
        """Each cell's term of the expected squared norm of whitened `noise`."""
        diagonals = (
            metric.compute_precisions() * noise.compute_variances()
            if metric.is_uncorrelated
            else metric.solve(noise.build_matrix(), -2).diagonal()
            if metric is not noise
            else (metric.compute_variances() > 0) * metric.rank / metric.size
            for metric, noise in zip(self.metric.factors, self.noise.factors, strict=True)
        )
        return compute_outer_product(diagonals).ravel() * (self.noise.scale / self.metric.scale)

    def _split_samples(self, patterns: Array) -> Iterator[Array]:
        """Yield the rows of each block. Samples with equal patterns are adjacent, to share work."""
        order, size = np.argsort(patterns, kind="stable"), max(MAX_BLOCK_SIZE // self.basis.size, 1)
        return (order[start : start + size] for start in range(0, len(order), size))

    def _project_block(self, samples: Array, missing_mask: Array, patterns: Array) -> SampleScores:
        _, first_rows, patterns = np.unique(patterns, return_index=True, return_inverse=True)
        count, rank = len(samples), len(self.basis)
        filled, dimensions = self._fill_missing_cells(
            np.concat([samples, *[self.unit_basis] * len(first_rows)]),
            np.concat([missing_mask, missing_mask[first_rows].repeat(rank, axis=0)]),
        )
        # Whitening a conditional completion gives the metric of the observed cells.
        targets, designs = np.split(_flatten_cells(self.metric.whiten(filled)), [count])
        designs = designs.reshape(len(first_rows), rank, -1)
        grams = designs @ designs.mT
        inverses, null_fractions = _invert_grams(grams)

        # With one pattern, broadcasting replaces a copy of the design for each sample.
        rows = patterns if len(first_rows) > 1 else [0]
        right_sides = np.matvec(designs[rows], targets)
        scores = np.matvec(inverses[rows], right_sides)
        if self.is_nonnegative:
            scores = solve_nnls(grams[rows], right_sides)
        bases = filled[count:].reshape(len(first_rows), rank, -1)[rows]
        residuals = filled[:count] - np.vecmat(scores, bases).reshape(samples.shape)
        squared_norms = sum_squares(self.metric.whiten(residuals), 1)

        design_ranks = np.rint(rank - null_fractions.sum(axis=1)).astype(int)
        residual_df = dimensions[:count] - design_ranks[patterns]
        variances = self._compute_variances(designs, inverses, ~missing_mask[first_rows])
        errors = np.sqrt(variances[patterns] * squared_norms[:, None])
        return SampleScores(
            scores / self.norms,
            null_fractions[patterns] < MAX_NULL_FRACTION,
            np.where(residual_df[:, None] > 0, errors / self.norms, np.nan),
            ~missing_mask,
            residuals,
            squared_norms,
            residual_df,
        )

    def _fill_missing_cells(self, values: Array, missing_mask: Array) -> tuple[Array, Array]:
        """Return the conditional completion under the metric, and each observed dimension."""
        if self.metric.is_uncorrelated or not missing_mask.any():
            is_varying = self.metric.compute_deviations() > 0
            dimensions = _flatten_cells(~missing_mask & is_varying).sum(axis=1)
            return zero_outside(~missing_mask, values), dimensions.clip(max=self.metric.rank)
        result = MissingPattern(missing_mask).condition(values, self.metric, ConditioningOutputs())
        return result.filled, result.dimensions

    def _compute_variances(self, designs: Array, inverses: Array, observed_mask: Array) -> Array:
        """Return for each pattern the scores' variances over the residual's expected squared norm.

        Both are under `noise`, so the ratio does not depend on its scale.
        """
        gradients = self.metric.whiten_transposed(designs.reshape(-1, *self.metric.ranks))
        left, right = (
            array.reshape(*designs.shape[:2], -1)
            for array in (gradients, self.noise.apply(gradients))
        )
        products = inverses @ left @ right.mT
        energies = _flatten_cells(observed_mask) @ self._cell_energies - np.linalg.trace(products)
        variances = np.vecdot(products, inverses).clip(0)
        return variances / np.where(energies > 0, energies, np.nan)[:, None]


def _invert_grams(grams: Array) -> tuple[Array, Array]:
    """Return the pseudoinverses, and the diagonals of the projectors on the null spaces."""
    eigenvalues, vectors = np.linalg.eigh(grams)
    is_null = eigenvalues < MIN_EIGENVALUE
    inverses = vectors / np.where(is_null, np.inf, eigenvalues)[:, None] @ vectors.mT
    return inverses, np.matvec(vectors**2, is_null.astype(float))


def _flatten_cells(stacked: Array) -> Array:
    return stacked.reshape(len(stacked), -1)
