"""The best rank-1 term of a tensor, or of each tensor of a batch, on the host or a device."""

from collections.abc import Sequence

import numpy as np

from ..linalg import Array, cast_like, find_largest_entries, get_namespace, reshape_array, to_numpy
from .contraction import generate_contractions

# The number of starts that are compared, because the fit has local optima.
START_COUNT = 40


def draw_random_starts(shape: Sequence[int], rng: np.random.Generator) -> list[Array]:
    return [rng.standard_normal((START_COUNT, size)) for size in shape]


def build_largest_cell_starts(tensor: Array, order: int) -> list[Array]:
    """Return starts at the largest cells, which makes them equivariant to the order of slices."""
    shape, magnitudes = (
        tensor.shape[-order:],
        reshape_array(abs(tensor), *tensor.shape[:-order], -1),
    )
    flat_indices = find_largest_entries(magnitudes, min(START_COUNT, magnitudes.shape[-1]))
    pairs = zip(np.unravel_index(flat_indices, shape), shape, strict=True)
    return [cast_like(index[..., None] == np.arange(size), tensor) for index, size in pairs]


def fit_rank_one(
    tensor: Array, starts: list[Array], sweep_count: int = 12
) -> tuple[list[Array], Array]:
    """Return the unit vectors of the best rank-1 term, one for each mode, and its NumPy weight.

    Many power iterations run at once, and those with the smallest weights are dropped in stages.
    """
    xp, units = get_namespace(tensor), list(starts)
    tiny = xp.finfo(tensor.dtype).smallest_normal
    for iteration in range(1, sweep_count + 1):
        for mode, contraction in generate_contractions(tensor, units):
            values = xp.sqrt(xp.vecdot(contraction, contraction))[..., None]
            units[mode] = contraction / (values + tiny)
        if iteration in (sweep_count // 3, 2 * sweep_count // 3, sweep_count):
            retained_count = 1 if iteration == sweep_count else max(values.shape[-2] // 3, 1)
            best_indices = xp.argsort(-values, axis=-2)[..., :retained_count, :]
            units = [xp.take_along_axis(unit, best_indices, axis=-2) for unit in units]
    return units, to_numpy(xp.max(values, axis=(-2, -1)))
