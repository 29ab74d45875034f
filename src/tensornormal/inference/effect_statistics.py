"""The studentized statistics of an effect, for a batch of designs at once.

For an orthonormal tested design U and residuals r of the reduced model, the effect is b = Uᵀr.
Its energy |b|² is compared with the trace of its sandwich covariance, Σ_c f_c |U_cᵀ(r_c - U_c b)|²
over the clusters c, where f_c removes the bias under white noise. Without clusters f_c is the HC2
correction, and for two groups the ratio is the square of Welch's t.
"""

from itertools import pairwise

import numpy as np

from ..linalg import Array
from .permutations import orthonormalize_columns, remove_span

# A cluster whose residual keeps less than this fraction of its variance is fitted exactly.
MIN_RESIDUAL_FRACTION = 1e-8
# Columns have unit norm, so an energy below this is round-off.
MIN_ENERGY = 1e-20


class DesignBatch:
    """Tested designs, orthogonalized to the reduced design, with their sandwich weights.

    Args:
        designs: Of shape (batch, observations, tested columns).
        nuisance: An orthonormal basis of the reduced design, to which the residuals are orthogonal.
            If it has a batch axis, each member is refitted to the residuals with its design.
        cluster_indices: Ascending from 0.
    """

    def __init__(self, designs: Array, nuisance: Array, cluster_indices: Array) -> None:
        self.starts = np.flatnonzero(np.diff(cluster_indices, prepend=-1))
        self.has_clusters = len(self.starts) < len(cluster_indices)
        self.tested_count = designs.shape[-1]
        bases = orthonormalize_columns(remove_span(designs, nuisance))
        nuisances = np.broadcast_to(nuisance, (len(bases), *nuisance.shape[-2:]))
        full_bases = np.concat([bases, nuisances], axis=-1)
        self.fitted_bases: Array = full_bases if nuisance.ndim == designs.ndim else bases
        energies = np.add.reduceat(np.vecdot(bases, bases), self.starts, axis=1)
        if self.has_clusters:
            grams = np.add.reduceat(bases[..., None] * full_bases[..., None, :], self.starts, 1)
            fitted_energies = (grams**2).sum(axis=(-2, -1))
            fitted_grams = grams[..., : self.fitted_bases.shape[-1]]
            cross_weights = np.vecmat(bases, fitted_grams[:, cluster_indices])
        else:
            fitted_energies = energies * np.vecdot(full_bases, full_bases)
            cross_weights = energies[..., None] * self.fitted_bases
        residual_energies = energies - fitted_energies
        has_residual = residual_energies > MIN_RESIDUAL_FRACTION * energies + MIN_ENERGY
        corrections = energies / np.where(has_residual, residual_energies, np.inf)
        # The clusters that have a residual also account for the variance of the others.
        expectations = np.vecdot(corrections, residual_energies).clip(MIN_ENERGY)
        corrections *= (energies.sum(axis=1) / expectations)[:, None]
        self.square_weights = corrections * energies
        self.score_weights = bases * np.sqrt(corrections)[:, cluster_indices, None]
        self.cross_weights = cross_weights * corrections[:, cluster_indices, None]
        self.coefficient_weights = self.cross_weights.mT @ self.fitted_bases

    def compute_energies(self, residuals: Array) -> tuple[Array, Array]:
        """Return the effect's energy and its estimated variance, by design and by column."""
        coefficients = _project_columns(self.fitted_bases, residuals)
        cross_terms = self.coefficient_weights @ coefficients
        cross_terms -= 2 * _project_columns(self.cross_weights, residuals)
        effects, squares = coefficients[:, : self.tested_count], self._sum_squared_scores(residuals)
        variances = squares + _multiply_columns(coefficients, cross_terms)
        return _multiply_columns(effects, effects), variances

    def _sum_squared_scores(self, residuals: Array) -> Array:
        if not self.has_clusters:
            return self.square_weights @ residuals**2
        total = np.zeros((len(self.score_weights), residuals.shape[1]))
        for start, stop in pairwise([*self.starts, len(residuals)]):
            scores = _project_columns(self.score_weights[:, start:stop], residuals[start:stop])
            total += _multiply_columns(scores, scores)
        return total


def studentize_energies(energies: Array, variances: Array) -> Array:
    """Return F / (1 + F) for F = `energies` / `variances`, which is finite at zero variance."""
    return energies / (energies + variances.clip(MIN_ENERGY))


def compress_columns(matrix: Array) -> Array:
    """Return a matrix with the same Gram matrix of rows, and no more columns than rows."""
    if matrix.shape[1] <= len(matrix):
        return matrix
    eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
    return eigenvectors * np.sqrt(eigenvalues.clip(0))


def _project_columns(designs: Array, residuals: Array) -> Array:
    """Return `designs.mT @ residuals` from a single matrix product."""
    products = designs.mT.reshape(-1, len(residuals)) @ residuals
    return products.reshape(len(designs), designs.shape[-1], -1)


def _multiply_columns(first: Array, second: Array) -> Array:
    return np.einsum("bkj,bkj->bj", first, second)
