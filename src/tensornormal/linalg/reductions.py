"""Fast reductions of a tensor. Those that allow missing cells need a NumPy array."""

import numpy as np

from .backend import Array, get_namespace, is_on_device, to_numpy


def reduce_slices(operation: np.ufunc, x: Array) -> list[Array]:
    """Return, for each axis of `x`, the reduction of each slice. The total cost is two passes."""
    results = []
    while x.ndim > 1:
        results.append(operation.reduce(x, axis=tuple(range(1, x.ndim))))
        x = operation.reduce(x, axis=0)
    return [*results, operation.reduce(x[None], axis=0)]


def zero_outside(mask: Array, x: Array) -> Array:
    """Return `x` in float64, with zeros where `mask` is false, even if `x` is NaN there."""
    # Multiplying the bit patterns is branch-free; `where` is three times slower on a random mask.
    return (np.asarray(x, np.float64).view(np.int64) * mask).view(np.float64)


def compute_max_abs(x: Array) -> float:
    """Return the largest absolute value in `x`, ignoring NaN, without copying `x`."""
    return float(max(np.fmax.reduce(x, None, initial=0), -np.fmin.reduce(x, None, initial=0)))


def find_largest_entries(x: Array, count: int) -> Array:
    """Return NumPy indices of the `count` largest entries on the last axis, in any order."""
    if is_on_device(x):  # the Array API has no partition
        return to_numpy(get_namespace(x).argsort(x)[..., -count:])
    return np.argpartition(x, -count)[..., -count:]
