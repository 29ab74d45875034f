"""Find which sums of slice effects the observed cells determine.

The same holds for products, such as a CP component or a Kronecker product of variances.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..linalg import Array, broadcast_along_axis, reduce_slices, unfold_axis

# The search through shared fibers is only a fast path, so it stops after this many passes.
MAX_SEARCH_PASSES = 20
# Eigenvalues of the design are zero below this fraction of the largest cell count.
RANK_TOLERANCE = 1e-11
# Entries of a null vector of order 1 are equal if they agree to this many decimals.
EQUAL_DECIMALS = 5


class Linkage(NamedTuple):
    """The cells and effects that the observed cells leave undetermined.

    Attributes:
        cell_mask: Marks the cells whose sum is undetermined.
        slice_masks: For each mode, marks the slices whose effect is undetermined relative to the
            largest linked block.
        nullity: The number of parameters that are lost, besides those of unobserved slices.
    """

    cell_mask: Array
    slice_masks: dict[int, Array]
    nullity: int


def analyze_linkage(observed_mask: Array, modes: Sequence[int]) -> Linkage:
    """Analyze a model with an effect for each slice of `modes`, given one observation's mask."""
    order = observed_mask.ndim
    other_modes = tuple(mode for mode in range(order) if mode not in modes)
    incidence = observed_mask.any(axis=other_modes) if other_modes else observed_mask
    presence_masks = reduce_slices(np.logical_or, incidence)
    if all(_are_slices_linked(incidence, axis) for axis in range(-incidence.ndim, 0)):
        shifts, nullity = [np.zeros(size) for size in incidence.shape], 0
    else:
        shifts, nullity = _draw_null_vector(incidence, presence_masks)
    cell_mask, total = np.zeros(observed_mask.shape, bool), np.zeros([1] * order)
    slice_masks = {}
    for mode, shift, is_present in zip(modes, shifts, presence_masks, strict=True):
        if not is_present.all():
            cell_mask |= broadcast_along_axis(~is_present, mode - order, cell_mask)
        slice_masks[mode] = ~is_present
        if nullity:
            total = total + broadcast_along_axis(shift, mode - order, total)
            levels = np.unique(shift.round(EQUAL_DECIMALS), return_inverse=True)[1]
            counts = np.bincount(levels, reduce_slices(np.add, observed_mask)[mode])
            is_reference = levels == counts.argmax()
            observed_mask = observed_mask & broadcast_along_axis(
                is_reference, mode - order, observed_mask
            )
            slice_masks[mode] |= ~is_reference
    return Linkage(cell_mask | (abs(total) > 10.0**-EQUAL_DECIMALS), slice_masks, nullity)


def _are_slices_linked(incidence: Array, axis: int) -> bool:
    """Return whether a chain of shared fibers is found between all observed slices of an axis."""
    rows = unfold_axis(incidence, axis)
    is_present = rows.any(axis=1)
    fibers = rows[is_present.argmax()]
    for _ in range(MAX_SEARCH_PASSES):
        is_linked = (rows & fibers).any(axis=1)
        if (is_linked == is_present).all():
            return True
        fibers = rows[is_linked].any(axis=0)
    return False


def _draw_null_vector(incidence: Array, presence_masks: list[Array]) -> tuple[list[Array], int]:
    """Return a random change of the effects that is zero on observed cells, and the nullity."""
    counts = reduce_slices(np.add, incidence)
    longest_mode = int(np.argmax(incidence.shape))
    other_modes = [mode for mode in range(incidence.ndim) if mode != longest_mode]
    blocks = {(mode, mode): np.diag(counts[mode][presence_masks[mode]]) for mode in other_modes}
    for pair in combinations(range(incidence.ndim), 2):
        totals = incidence.sum(axis=tuple({*range(incidence.ndim)} - {*pair}), dtype=float)
        blocks[pair] = totals[np.ix_(presence_masks[pair[0]], presence_masks[pair[1]])]
        blocks[pair[::-1]] = blocks[pair].T
    # The longest mode's block of the normal equations is diagonal, so it is eliminated.
    coupling = np.hstack([blocks[longest_mode, mode] for mode in other_modes])
    elimination = coupling / counts[longest_mode][presence_masks[longest_mode], None]
    normal_matrix = np.block(
        [[blocks[row, column] for column in other_modes] for row in other_modes]
    )
    eigenvalues, eigenvectors = np.linalg.eigh(normal_matrix - coupling.T @ elimination)
    null_basis = eigenvectors[:, eigenvalues < RANK_TOLERANCE * normal_matrix.max()]
    vector = null_basis @ np.random.default_rng(0).standard_normal(null_basis.shape[1])
    vector /= abs(vector).max()
    mode_vectors = np.split(
        vector, np.cumsum([presence_masks[mode].sum() for mode in other_modes])[:-1]
    )
    mode_vectors.insert(longest_mode, -elimination @ vector)
    shifts = [np.zeros(size) for size in incidence.shape]
    for shift, is_present, mode_vector in zip(shifts, presence_masks, mode_vectors, strict=True):
        shift[is_present] = mode_vector
    return shifts, null_basis.shape[1] - len(other_modes)
