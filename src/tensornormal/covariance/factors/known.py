"""Validate a user's covariance matrix and convert it to a factor."""

import numpy as np

from ...errors import InputError
from ...linalg import Array, invert_triangle
from ...naming import AxisNames
from .base import Factor
from .dense import Dense
from .subset import embed_factor

# The round-off of an eigenvalue, in machine epsilons of the matrix's norm.
ROUND_OFF_EPSILONS = 4
# A negative eigenvalue counts as zero up to this multiple of the round-off.
NEGATIVE_EIGENVALUE_MARGIN = 100


def build_known_factor(matrix: Array, mode: int, names: AxisNames) -> Factor:
    """Validate and factorize a finite square `matrix`. Tolerances apply to its correlations."""
    subject = f"The covariance of {names.format_mode(mode)}"
    epsilon = float(np.finfo(np.float32 if matrix.dtype == np.float32 else np.float64).eps)
    matrix = matrix.astype(np.float64)
    variances = matrix.diagonal()
    invalid_mask = (variances < 0) | ((variances == 0) & (matrix.any(axis=0) | matrix.any(axis=1)))
    if invalid_mask.any():
        index = int(invalid_mask.argmax())
        raise InputError(
            f"{subject} is not positive semi-definite: row {names.format_label(mode, index)} has "
            f"variance {variances[index]:g} and is not all zero. Pass a covariance matrix, not a "
            "root of one."
        )
    active_indices = np.flatnonzero(variances)
    if not len(active_indices):
        raise InputError(f"{subject} is all zero. At least one slice must vary.")
    deviations = np.sqrt(variances[active_indices])
    correlation = matrix[np.ix_(active_indices, active_indices)] / deviations[:, None] / deviations

    asymmetry = abs(correlation - correlation.T)
    if asymmetry.max() > epsilon**0.5:
        row, column = active_indices[list(np.unravel_index(asymmetry.argmax(), asymmetry.shape))]
        raise InputError(
            f"{subject} is not symmetric: entry ({names.format_label(mode, row)}, "
            f"{names.format_label(mode, column)}) is {matrix[row, column]:g} but the transposed "
            f"entry is {matrix[column, row]:g}. Pass a covariance matrix, not a root of one."
        )
    correlation = (correlation + correlation.T) / 2

    eigenvalues = np.linalg.eigvalsh(correlation)
    round_off = ROUND_OFF_EPSILONS * epsilon * max(eigenvalues[-1], len(eigenvalues) ** 0.5)
    if eigenvalues[0] < -NEGATIVE_EIGENVALUE_MARGIN * round_off:
        raise InputError(
            f"{subject} is not positive semi-definite: as a correlation matrix it has the "
            f"eigenvalue {eigenvalues[0]:.3g}. Check its entries, or let the factor be estimated."
        )
    if eigenvalues[0] > round_off:
        root = np.linalg.cholesky(correlation)
        whitener = invert_triangle(root)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        is_positive = eigenvalues > max(round_off, -2 * eigenvalues[0])
        root_eigenvalues, eigenvectors = (
            np.sqrt(eigenvalues[is_positive]),
            eigenvectors[:, is_positive],
        )
        root, whitener = eigenvectors * root_eigenvalues, (eigenvectors / root_eigenvalues).T
    factor = Dense.from_correlation(deviations, root, whitener)
    factor.is_uncorrelated = bool(np.count_nonzero(correlation) == len(active_indices))
    return embed_factor(factor, active_indices, len(matrix))
