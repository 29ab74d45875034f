"""Sandwich variances for a least-squares design that all cells share.

The correction is CR2, which is HC2 if each observation is its own cluster. The degrees of freedom
are Satterthwaite's, as in Bell and McCaffrey (2002).
"""

from operator import add
from typing import Any, NamedTuple

import numpy as np

from ..linalg import TINY, Array, reduce_blocks
from ..means.results import CellDesign

# Smaller eigenvalues of a Gram matrix, relative to the largest, and of 1 - leverage are round-off.
RANK_TOLERANCE = 1e-10
# A smaller fraction of a variance that the residuals cannot estimate is round-off.
MAX_INESTIMABLE_FRACTION = 1e-6
# Cells with missing values are processed in blocks whose work arrays have about this many entries.
BLOCK_ENTRY_COUNT = 1 << 21
# The model's variance counts for at most this many degrees of freedom, and this fraction of a
# cell's own. A 5% test then rejects at most about 10%, however far the model underestimates it.
MAX_PRIOR_DF, MAX_PRIOR_FRACTION = 2.0, 1 / 3


class Sandwich(NamedTuple):
    """Arrays of shape (terms, cells).

    Attributes:
        variances: NaN where a cluster has leverage 1, so that its residuals are zero.
        model_variances: The variances for independent observations of unit variance.
        df: The degrees of freedom of `variances`.
    """

    variances: Array
    model_variances: Array
    df: Array


class _Estimator:
    """The part of a sandwich that does not depend on the values of the data.

    Axis 0 of `weights`, and of every attribute, indexes the cells; its length may be 1.
    """

    def __init__(self, design: CellDesign, weights: Array, clusters: Array | None) -> None:
        self.clusters = None if clusters is None else np.unique(clusters, return_inverse=True)[1]
        weighted = np.sqrt(weights)[..., None] * design.regressors
        eigenvalues, eigenvectors = np.linalg.eigh(weighted.mT @ weighted)
        root = eigenvectors * _invert_roots(eigenvalues, eigenvalues[:, -1:])[:, None]
        self.basis, contrasts = weighted @ root, (design.contrasts @ root).mT
        # The weight of each weighted residual in each term: (cells, observations, terms).
        self.loadings = self._adjust_basis() @ contrasts
        self.model_variances = (contrasts**2).sum(axis=1)

    def _adjust_basis(self) -> Array:
        """Multiply each cluster's rows by the inverse root of its block of I - H."""
        basis = self.basis
        if self.clusters is None:
            return basis * _invert_roots(1 - np.vecdot(basis, basis))[..., None]
        adjusted, order = np.empty_like(basis), np.argsort(self.clusters, kind="stable")
        sizes = np.bincount(self.clusters)[self.clusters[order]]
        for size in np.unique(sizes):
            rows = order[sizes == size].reshape(-1, size)
            left, values, right = np.linalg.svd(basis[:, rows], full_matrices=False)
            adjusted[:, rows] = left * (values * _invert_roots(1 - values**2))[..., None, :] @ right
        return adjusted

    def sum_by_cluster(self, array: Array, rows: slice = slice(None)) -> Array:
        """Sum over axis 1, which holds the observations `rows`."""
        from scipy.sparse import csr_array

        if self.clusters is None:
            return array
        indices, moved = self.clusters[rows], np.moveaxis(array, 1, 0)
        indicators: Any = csr_array(
            (np.ones(len(indices)), (indices, np.arange(len(indices)))),
            (self.clusters.max() + 1, len(indices)),
        )
        sums = indicators @ moved.reshape(len(moved), -1)
        return np.moveaxis(sums.reshape(-1, *moved.shape[1:]), 0, 1)

    def build_sandwich(self, variances: Array) -> Sandwich:
        """Add the degrees of freedom to `variances`, of shape (cells, terms)."""
        squares = self.sum_by_cluster(self.loadings**2)
        trace, square_trace = np.zeros((2, *self.model_variances.shape))
        for term in range(squares.shape[-1]):
            projections = self.sum_by_cluster(self.basis * self.loadings[..., term, None])
            norms = np.vecdot(projections, projections)
            diagonal = squares[..., term] - norms
            off_diagonal = ((projections.mT @ projections) ** 2).sum((1, 2)) - (norms**2).sum(1)
            trace[:, term] = diagonal.sum(axis=1)
            square_trace[:, term] = (diagonal**2).sum(axis=1) + off_diagonal
        is_estimable = trace > (1 - MAX_INESTIMABLE_FRACTION) * self.model_variances
        df = np.where(is_estimable, trace**2 / square_trace.clip(TINY), np.nan)
        arrays = np.where(is_estimable, variances, np.nan), self.model_variances, df
        return Sandwich(*(array.T for array in np.broadcast_arrays(*arrays)))


def _invert_roots(values: Array, unit: Array = 1.0) -> Array:
    """Return 1 / sqrt(`values`), and 0 for values that are round-off relative to `unit`."""
    return np.where(values > RANK_TOLERANCE * unit, values, np.inf) ** -0.5


def compute_sandwich(
    design: CellDesign, data: Array, mean: Array, weights: Array, clusters: Array | None
) -> Sandwich:
    """Return the sandwich of complete `data`, in one pass; it may be chunked or on a device.

    Args:
        mean: The weighted least-squares fit, with or without an axis of observations.
        weights: The precision weight of each observation.
    """
    estimator = _Estimator(design, weights[None], clusters)
    loadings = estimator.loadings[0] * np.sqrt(weights)[:, None]
    mean = np.broadcast_to(mean, data.shape) if np.ndim(mean) == data.ndim else mean[None]

    def sum_block(block: Array, rows: slice) -> Array:
        residuals = (block - (mean[rows] if len(mean) > 1 else mean)).reshape(len(block), -1)
        if clusters is None:
            return (residuals**2).T @ loadings[rows] ** 2
        return estimator.sum_by_cluster(residuals.T[..., None] * loadings[rows], rows)

    cluster_count = 1 if clusters is None else len(np.unique(clusters))
    sums = reduce_blocks(sum_block, add, data, cluster_count * mean[0].size)
    return estimator.build_sandwich(sums if clusters is None else (sums**2).sum(axis=1))


def compute_incomplete_sandwich(
    design: CellDesign, residuals: Array, weights: Array, clusters: Array | None
) -> Sandwich:
    """Return the sandwich of each cell's least-squares fit to its `residuals` that are not NaN."""
    cells = residuals.reshape(len(residuals), -1).T
    step = max(BLOCK_ENTRY_COUNT // (design.regressors.size * len(design.contrasts)), 1)
    blocks = []
    for block in np.split(cells, range(step, len(cells), step)):
        estimator = _Estimator(design, weights * ~np.isnan(block), clusters)
        weighted, basis = np.nan_to_num(block) * np.sqrt(weights), estimator.basis
        weighted -= np.matvec(basis, np.vecmat(weighted, basis))
        scores = estimator.sum_by_cluster(weighted[..., None] * estimator.loadings)
        blocks.append(estimator.build_sandwich((scores**2).sum(axis=1)))
    return Sandwich(*np.concat(blocks, axis=-1))


def moderate_variances(ratios: Array, df: Array, model_df: float) -> tuple[Array, Array]:
    """Shrink the cells' `ratios` of sandwich to model variance towards their common value.

    The prior is fitted to the moments of the log ratios, as in Smyth (2004), and its weight is
    then limited. `model_df` is the degrees of freedom of the model's variance of one cell.

    Returns:
        The moderated ratios, and their degrees of freedom.
    """
    from scipy.special import digamma, polygamma

    is_valid = np.isfinite(ratios) & (ratios > RANK_TOLERANCE)
    if is_valid.sum() < 2:
        return ratios, df
    half_df, inverse = np.unique(df[is_valid] / 2, return_inverse=True)
    logs = np.log(ratios[is_valid]) - (digamma(half_df) - np.log(half_df))[inverse]
    excess = max(logs.var(ddof=1) - polygamma(1, half_df)[inverse].mean(), RANK_TOLERANCE)
    # This solves trigamma(x) = excess, with trigamma(x) approximated by 1 / x + 1 / (2 x²).
    half_prior_df = (1 + np.sqrt(1 + 2 * excess)) / (2 * excess)
    prior = np.exp(logs.mean() + digamma(half_prior_df) - np.log(half_prior_df))
    limits = np.minimum(MAX_PRIOR_FRACTION * df, model_df - df).clip(0, MAX_PRIOR_DF)
    prior_df = np.minimum(2 * half_prior_df, limits)
    return (df * ratios + prior_df * prior) / (df + prior_df), df + prior_df
