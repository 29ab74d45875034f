"""Read the factors from which the user starts a CP fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.covariates import get_layout
from ..data.frame import Frame
from ..data.labels import has_same_labels, is_default_index
from ..data.mode_entries import assign_to_modes
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from .decompositions import find_pair, read_pair

START_FORMS = (
    "Pass a matrix for each mode with a column for each component, a fit's mean_model, or a CP "
    "result of TensorLy or pyttb."
)


def read_start(source: Any, rank: int, data: Stack) -> list[Array]:
    """Return a copy of the factors in `source`, aligned with `data`, as a CP mean holds them."""
    weights, factors = find_pair(source) or (None, source)
    if isinstance(factors, str) or not isinstance(factors, Mapping | Sequence):
        raise InputError(f"start cannot be a {type(source).__name__}. {START_FORMS}")
    layout = get_layout(data, len(data.mode_axes))
    factors = assign_to_modes(factors, layout)
    for mode, factor in enumerate(factors):
        if factor is None or np.ndim(factor) != 2:
            raise InputError(
                f"start has no matrix for {layout.names.format_mode(mode)}. {START_FORMS}"
            )
    weights, matrices, _, indexes = read_pair(weights, factors, layout)
    if weights.shape != (rank,):
        raise InputError(
            f"start has weights or a core of shape {weights.shape}, but a CP of rank {rank} needs "
            f"shape {(rank,)}. Pass a CP decomposition of that rank."
        )
    matrices = [
        _align_slices(rows, index, mode, layout)
        for mode, (rows, index) in enumerate(zip(matrices, indexes, strict=True))
    ]
    matrices[0] = matrices[0] * weights[:, None]
    is_zero = ~np.all([rows.any(axis=1) for rows in matrices], axis=0)
    if is_zero.any():
        raise InputError(
            f"Component {is_zero.argmax()} of start is zero, so a fit cannot move it. Give it a "
            "nonzero weight and a nonzero column in every factor."
        )
    return matrices


def _align_slices(rows: Array, index: Any, mode: int, layout: Frame) -> Array:
    if is_default_index(index) and not has_same_labels(index, layout.get_labels(mode)):
        index = None  # a default index beside other labels means positions
    order = layout.match_labels(mode, index, "start", "The data")
    if rows.shape[1] != layout.shape[mode]:
        raise InputError(
            f"The factor of {layout.names.format_mode(mode)} in start has shape {rows.T.shape}, "
            f"but must have shape {(layout.shape[mode], len(rows))}."
        )
    return np.array(rows if order is None else rows[:, order], np.float64, order="C")
