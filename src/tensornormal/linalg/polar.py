"""The orthonormal factor of a polar decomposition."""

from math import sqrt

import numpy as np

from .backend import Array, get_namespace, is_on_device
from .products import broadcast_batch_scalars, sum_squares

# The iteration stops when this lower bound on the singular values is within round-off of 1.
MIN_FINAL_SINGULAR_VALUE = 1 - 1e-14
# A smaller relative singular value is round-off.
MIN_SINGULAR_VALUE = 1e-16
# The scale of a smaller bound would map the largest singular values near 0, and lose their digits.
MIN_SCALING_BOUND = 0.1


def compute_polar_factor(matrices: Array, left_inverses: Array) -> Array:
    """Return U Vᵀ for each of the `matrices` U S Vᵀ, which have independent columns.

    A device decomposes one matrix at a time, so it iterates with batched products instead, by the
    scaled Newton-Schulz method. `left_inverses` bound the smallest singular values for that.
    """
    if not is_on_device(matrices):
        left, _, right = np.linalg.svd(matrices, full_matrices=False)
        return left @ right
    batch = matrices.ndim - 2
    squared_norms = sum_squares(matrices, batch)
    polar = matrices * broadcast_batch_scalars(squared_norms**-0.5, matrices)
    bounds = (squared_norms * sum_squares(left_inverses, batch)) ** -0.5
    bound = float(np.fmin.reduce(bounds, None, initial=1).clip(MIN_SINGULAR_VALUE))
    identity = get_namespace(polar).eye(polar.shape[-1], dtype=polar.dtype, device=polar.device)
    while bound < MIN_FINAL_SINGULAR_VALUE:
        # This scale maps `bound` and 1 to the same value, and the values between to larger ones.
        scale = sqrt(3 / (1 + max(bound, MIN_SCALING_BOUND) * (1 + bound)))
        polar = polar @ (1.5 * scale * identity - 0.5 * scale**3 * (polar.mT @ polar))
        bound = 1.5 * scale * bound - 0.5 * (scale * bound) ** 3
    return polar
