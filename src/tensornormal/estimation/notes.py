"""Notes on the data's support and constant cells, and messages for degenerate fits."""

import numpy as np

from ..linalg import Array
from ..naming import AxisNames, format_list
from .initialization import InitialEstimate
from .model import DegenerateError

INTERPOLATION_MESSAGE = (
    "With so few degrees of freedom, the mean interpolates one observation and the likelihood "
    "is unbounded. Use a larger df, or a simpler mean."
)
# Coefficients of a null direction below this fraction of its pivot are omitted from the note.
MIN_REPORTED_COEFFICIENT = 1e-3
# A collapse is attributed to the slices with at least this fraction of the largest precision.
MIN_REPORTED_PRECISION_FRACTION = 0.1


def describe_support(
    initial: InitialEstimate, shape: tuple[int, ...], names: AxisNames
) -> list[str]:
    """Return notes on the slices and directions that were excluded from the support."""
    notes = []
    for mode, (summary, null_directions) in enumerate(
        zip(initial.mode_summaries, initial.null_directions, strict=True)
    ):
        size = shape[mode]
        constant_slices: Array = (
            np.setdiff1d(
                np.flatnonzero(~np.broadcast_to(summary.unobserved_mask, size)), summary.positions
            )
            if len(summary.positions) < size
            else []
        )
        if len(constant_slices):
            notes.append(
                f"No variation about the mean in {names.format_slices(mode, constant_slices)}; "
                f"the covariance was fitted to the other {len(summary.positions)}."
            )
        if len(null_directions):
            directions = np.zeros((len(null_directions), size))
            directions[:, summary.positions] = (
                _reduce_to_echelon_form(null_directions * summary.deviations) / summary.deviations
            )
            description = format_list(
                (names.format_direction(mode, row) for row in directions), len(null_directions)
            )
            notes.append(
                f"Null direction{'s' if len(null_directions) > 1 else ''}, with no variation "
                f"beyond rounding: {description}. The covariance was fitted in the remaining "
                f"{initial.ranks[mode]} dimensions."
            )
    return notes


def _reduce_to_echelon_form(rows: Array) -> Array:
    """Return `rows` in echelon form, which separates relations among different slices."""
    rows = rows.copy()
    for index in range(len(rows)):
        pivot = abs(rows[index]).argmax()
        row = rows[index] / rows[index, pivot]
        rows -= np.outer(rows[:, pivot], row)
        rows[index] = row
    return np.where(abs(rows) > MIN_REPORTED_COEFFICIENT, rows, 0)


def describe_constant_cells(
    constant_mask: Array, initial: InitialEstimate, names: AxisNames
) -> list[str]:
    """Return a note on the constant cells that remain in the fit."""
    if not constant_mask.any():
        return []
    kept_indices = np.ix_(*(summary.positions for summary in initial.mode_summaries))
    kept_constant_mask = np.zeros_like(constant_mask)
    kept_constant_mask[kept_indices] = constant_mask[kept_indices]
    if not kept_constant_mask.any():
        return []
    cells = names.format_cells(np.argwhere(kept_constant_mask))
    return [
        f"Constant in every observation: {cells}. A separable covariance cannot give single cells "
        "zero variance; they were kept, and will add to the misfit."
    ]


def describe_collapse(error: DegenerateError, initial: InitialEstimate, names: AxisNames) -> str:
    if error.mode is None:
        return "The mean fits the data so closely that the noise goes to zero"
    factor = error.covariance.separable_part.factors[error.mode]
    summary = initial.mode_summaries[error.mode]
    cause = "its correlation reached the end of its range"
    if factor.has_variances:
        precisions = factor.compute_precisions()[summary.positions] * summary.deviations**2
        slices = summary.positions[precisions >= MIN_REPORTED_PRECISION_FRACTION * precisions.max()]
        cause = (
            f"the variance of {names.format_slices(error.mode, slices)}, given the other "
            "slices, went to zero"
        )
    return (
        f"The {factor.name} factor of {names.format_mode(error.mode)} has no maximum here: {cause}"
    )
