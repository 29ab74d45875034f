"""The magnitude of the data, whose square must fit in a float."""

from math import prod

import numpy as np

from ..errors import IllPosedError, InputError
from ..linalg import Array, compute_max_abs, reduce_blocks, take_cells

# The squares of values in this range, and sums of many of them, fit in a float64.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-152, 1e153
# A prime, so that the sample does not align with the shape of the data.
SAMPLE_SIZE = 509


def estimate_magnitude(data: Array) -> float:
    """Return the approximate largest absolute value of `data`."""
    magnitude = compute_max_abs(_sample_values(data)) or reduce_blocks(
        lambda block, rows: compute_max_abs(block), max, data
    )
    if not magnitude:
        raise IllPosedError("The data is all zero. Check that the right variable was read.")
    require_squarable(magnitude)
    return magnitude


def require_squarable(magnitude: float) -> None:
    if magnitude and not MIN_MAGNITUDE < magnitude < MAX_MAGNITUDE:
        raise InputError(
            f"The data varies by about {magnitude:.0e}, and the square of that does not fit in a "
            "float. Change its units."
        )


def _sample_values(data: Array) -> Array:
    """Return a sample of the finite, nonzero values of `data`."""
    cell_count = prod(data.shape)
    flat_indices = np.linspace(0, cell_count - 1, min(cell_count, SAMPLE_SIZE)).astype(int)
    values = take_cells(data, np.unravel_index(flat_indices, data.shape))
    return values[np.isfinite(values) & (values != 0)]
