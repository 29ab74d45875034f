"""Estimate the log-determinants of matrices A with a unit diagonal, from random signs z.

zᵀ log(A) z has the log-determinant as its expectation. zᵀ (A - I) z has expectation 0 and explains
most of its variance, so it serves as a control variate.
"""

from collections.abc import Callable

import numpy as np

from ..linalg import TINY, Array
from .conjugate_gradients import Iteration

# The count does not depend on the matrix, so that the errors of similar models cancel in their
# likelihood ratio.
PROBE_COUNT = 5


def compute_spectral_moments(iterations: list[Iteration]) -> Array:
    """Return the second moments of (1, log λ, λ - 1) by Lanczos quadrature, for each observation.

    λ is an eigenvalue of the preconditioned matrix in the solve that made `iterations`. Its weight
    is the fraction of the preconditioned right-hand side that lies along its eigenvector.
    """
    lengths, ratios, _ = np.transpose(iterations, (1, 2, 0))
    # The steps of conjugate gradients give a root of the Lanczos matrix.
    roots, count = np.where(lengths > 0, lengths, 1) ** -0.5, len(iterations)
    subdiagonal = np.eye(count, k=-1) * np.sqrt(ratios)[:, None, :]
    vectors, singular_values, _ = np.linalg.svd((np.eye(count) + subdiagonal) * roots[:, None, :])
    eigenvalues = singular_values**2
    terms = np.stack([np.ones_like(eigenvalues), np.log(eigenvalues), eigenvalues - 1], axis=1)
    terms *= vectors[:, :1]
    return terms @ terms.mT


def estimate_log_dets(measure_probe: Callable[[int], Array], sizes: Array) -> tuple[Array, Array]:
    """Return the log-determinants of matrices with `sizes` rows, and bounds on their errors.

    Args:
        measure_probe: Returns `compute_spectral_moments` for the signs of a seed.
    """
    moments = np.mean([*map(measure_probe, range(PROBE_COUNT))], axis=0)
    means = moments[:, 0, 1:]
    covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None, :]
    # A slope from each matrix's own probes would bias the sum over many small matrices.
    pooled = np.tensordot(sizes, covariances, 1)
    contrast = np.array([1, -pooled[0, 1] / max(pooled[1, 1], TINY)])
    # zᵀ B z has twice the sum of the squared off-diagonal entries of B as its variance.
    variances = 2 * sizes * (covariances @ contrast @ contrast).clip(0) / PROBE_COUNT
    return sizes * (means @ contrast), np.sqrt(variances)
