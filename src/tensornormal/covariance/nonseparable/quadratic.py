"""Minimize a batch of convex quadratic functions within bounds."""

import numpy as np

from ...linalg import TINY, Array

# The active set usually settles in two or three solves, and the next scoring step corrects it.
MAX_SOLVE_COUNT = 6
# Keeps the scaled system solvable where a variable has no effect.
RIDGE = 1e-12


def minimize_quadratic(
    hessian: Array, gradient: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Return a point within the bounds that nearly minimizes gᵀx + xᵀHx / 2, and that value.

    This is the primal-dual active-set method. It can cycle, so the best feasible iterate is kept,
    and a step along the projected gradient is among them.
    """
    size = gradient.shape[-1]
    units = 1 / np.sqrt(hessian.diagonal(0, -2, -1).clip(TINY))
    hessian = hessian * units[..., :, None] * units[..., None, :]
    identity = np.eye(size)
    hessian[..., identity == 1] = 1 + RIDGE
    gradient, lower, upper = gradient * units, lower / units, upper / units

    def compute_value(point: Array) -> Array:
        return np.vecdot(point, gradient + np.matvec(hessian, point) / 2)

    start = np.zeros(gradient.shape).clip(lower, upper)
    direction = (start - gradient).clip(lower, upper) - start
    curvature = np.vecdot(direction, np.matvec(hessian, direction))
    length = -np.vecdot(gradient, direction) / np.maximum(curvature, TINY)
    best = start + length.clip(0, 1)[..., None] * direction
    best_value, is_fixed = compute_value(best), lower == upper
    at_lower, at_upper = (-gradient <= lower) | is_fixed, -gradient >= upper
    for _ in range(MAX_SOLVE_COUNT):
        is_active = at_lower | at_upper
        right_side = np.where(at_lower, lower, np.where(at_upper, upper, -gradient))
        point = np.linalg.solve(
            np.where(is_active[..., None], identity, hessian), right_side[..., None]
        )[..., 0]
        feasible = point.clip(lower, upper)
        value = compute_value(feasible)
        best = np.where((value < best_value)[..., None], feasible, best)
        best_value = np.fmin(value, best_value)
        target = point - is_active * (gradient + np.matvec(hessian, point))
        previous = at_lower, at_upper
        at_lower, at_upper = (target < lower) | is_fixed, (target > upper) & ~is_fixed
        if ((previous[0] == at_lower) & ((previous[1] & ~is_fixed) == at_upper)).all():
            break
    return best * units, best_value
