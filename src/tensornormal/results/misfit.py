"""The size of a mean's residual relative to the data, on the observed cells."""

from typing import NamedTuple

import numpy as np

from ..decomposition.rank_one import build_largest_cell_starts, fit_rank_one
from ..linalg import Array, compute_max_abs, sum_squares


class Misfit(NamedTuple):
    """Sizes of the raw residual. The first three are in the data's units.

    Attributes:
        max_ratio: The largest absolute residual over the largest absolute value of the data.
        pattern_ratio: The sum of squares of the residual's best rank-1 term over that of the data.
    """

    data_rms: float
    residual_rms: float
    max_residual: float
    max_ratio: float
    pattern_ratio: float


def measure_misfit(data: Array, residual: Array) -> Misfit | None:
    """Measure the `residual` of stacked `data`; None if either is zero in every observed cell."""
    data = np.where(np.isnan(residual), np.nan, data).astype(np.float64, copy=False)
    max_value, max_residual = compute_max_abs(data), compute_max_abs(residual)
    if not (max_value and max_residual):
        return None
    count, max_ratio = np.count_nonzero(~np.isnan(data)), max_residual / max_value
    data, residual = np.nan_to_num(data / max_value), np.nan_to_num(residual / max_residual)
    data_squares, residual_squares = float(sum_squares(data)), float(sum_squares(residual))
    _, weight = fit_rank_one(residual, build_largest_cell_starts(residual, residual.ndim))
    return Misfit(
        max_value * (data_squares / count) ** 0.5,
        max_residual * (residual_squares / count) ** 0.5,
        max_residual,
        max_ratio,
        float(max_ratio * weight) ** 2 / data_squares,
    )
