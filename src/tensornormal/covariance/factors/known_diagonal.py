"""A known factor that is given as a vector of variances, and needs no matrix."""

import numpy as np

from ...components import register
from ...errors import InputError
from ...linalg import Array
from ...naming import AxisNames
from .base import Factor
from .diagonal import Diagonal
from .subset import embed_factor


@register
class KnownDiagonal(Diagonal):
    """The products of `Diagonal`, with the estimation methods of a known factor."""

    name, record_kind = "known", "known diagonal"
    has_variances = False

    parameter_count = Factor.parameter_count
    compute_statistic = Factor.compute_statistic
    compute_expected_statistic = Factor.compute_expected_statistic
    compute_mean_square = Factor.compute_mean_square
    update_parameters = Factor.update_parameters
    to_vector = Factor.to_vector

    def from_vector(self, vector: Array) -> KnownDiagonal:
        return self


def build_known_diagonal(variances: Array, mode: int, names: AxisNames) -> Factor:
    """Validate finite variances and build their factor. A variance of zero is a constant slice."""
    subject = f"The covariance of {names.format_mode(mode)}"
    if variances.min() < 0:
        index = int(variances.argmin())
        raise InputError(
            f"{subject} has the variance {variances[index]:g} for slice "
            f"{names.format_label(mode, index)}. "
            "Variances must be 0 or more."
        )
    active_indices = np.flatnonzero(variances)
    if not len(active_indices):
        raise InputError(f"{subject} is all zero. At least one slice must vary.")
    deviations = np.sqrt(variances[active_indices], dtype=np.float64)
    return embed_factor(KnownDiagonal(deviations), active_indices, len(variances))
