"""Many small least-squares problems at once, with or without non-negativity.

For pivoting, variables are on the first axes and problems on the last, so that each elimination
step is one array operation over all problems.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..linalg import Array

# Takes the indices of some problems and a mask of their free variables, and holds the others at
# zero. Returns the optimal value of each free variable, and the descent gradient of each other.
FaceSolver = Callable[[Array, Array], Array]

# A gradient below this fraction of a problem's largest right-hand side is round-off.
GRADIENT_TOLERANCE = 1e-13
# Keeps dependent columns solvable. It is added to a Gram matrix with a unit diagonal.
RIDGE = 1e-13
# Most problems are solved by this many exchanges, so the test for a cycle begins after them.
UNCHECKED_EXCHANGE_COUNT = 3
# The number of exchanges of all violating variables that may fail to reduce their count.
MAX_FAILED_EXCHANGES = 3
# Pivoting is finite in exact arithmetic; this many steps per variable end a cycle from round-off.
MAX_STEPS_PER_VARIABLE = 10
# Solving on all faces is faster than pivoting up to this many faces, and values, in a whole batch.
MAX_ENUMERATED_FACES, MAX_ENUMERATED_VALUES = 128, 1 << 17
# An explicit inverse amplifies round-off by its largest entry, which may be at most this.
MAX_INVERSE_ENTRY = 1e4


def solve_nnls(grams: Array, targets: Array) -> Array:
    """Return the x ≥ 0 that minimizes ‖A x - y‖², from AᵀA and Aᵀy, for each problem of a batch.

    A variable at its bound is exactly zero, as is one whose column of A is zero.

    Args:
        grams: AᵀA, of shape (..., n, n). Its leading axes are broadcast to those of `targets`.
        targets: Aᵀy, of shape (..., n).
    """
    size = targets.shape[-1]
    norms = np.sqrt(np.diagonal(grams, axis1=-2, axis2=-1))
    norms = np.where(norms > 0, norms, 1.0)
    systems = np.empty((*targets.shape, size + 1))
    systems[..., :size] = grams / norms[..., None] / norms[..., None, :] + RIDGE * np.eye(size)
    systems[..., size] = targets / norms
    systems = systems.reshape(-1, size, size + 1).transpose(1, 2, 0)
    solution = solve_nonnegative_systems(systems, systems[:, size] > 0)
    return solution.T.reshape(targets.shape) / norms


def solve_nonnegative_systems(systems: Array, is_free: Array) -> Array:
    """Like `solve_nnls`, for the `systems` of `eliminate_variables` and a guess `is_free`."""
    return run_block_pivoting(
        lambda indices, is_free: eliminate_variables(systems.take(indices, -1), is_free),
        is_free,
        abs(systems[:, -1]).max(axis=0),
    )[0]


def solve_by_enumeration(gram: Array, targets: Array) -> Array | None:
    """Solve on every face, and select the optimal one. Return None if that is slow or inaccurate.

    Args:
        gram: A positive definite matrix of unit columns, (..., n, n), that the problems share.
        targets: The right-hand sides, (..., n, problems).
    """
    size, problem_count = targets.shape[-2:]
    if (
        targets.size // (size * problem_count) << size > MAX_ENUMERATED_FACES
        or targets.size << size > MAX_ENUMERATED_VALUES
    ):
        return None
    is_free, bound_columns = _enumerate_faces(size)
    # The unknowns are the free variables and the multipliers of the bounds; all must be ≥ 0.
    inverses = np.linalg.inv(np.where(is_free, gram[..., None, :, :], bound_columns))
    if not abs(inverses).max() < MAX_INVERSE_ENTRY:
        return None
    values = inverses.swapaxes(-3, -2).reshape(*gram.shape[:-2], -1, size) @ targets
    values = values.reshape(-1, size, len(is_free), problem_count)
    faces = values.min(axis=1).argmax(axis=1)
    members = np.arange(len(values))[:, None]
    solution = values[members, :, faces, np.arange(problem_count)] * is_free[faces, 0]
    return np.maximum(solution.mT, 0, order="C").reshape(targets.shape)


@lru_cache(8)
def _enumerate_faces(size: int) -> tuple[Array, Array]:
    """Return the masks of free variables, (faces, 1, size), and the columns of the bounds."""
    return np.arange(1 << size)[:, None, None] >> np.arange(size) & 1 == 1, -np.eye(size)


def eliminate_variables(systems: Array, is_free: Array = None) -> Array:
    """Solve positive definite normal equations by Gauss-Jordan elimination, overwriting them.

    Args:
        systems: Each Gram matrix with its right-hand side as a last column: (n, n + 1, problems).
        is_free: Marks the variables to solve for, as a `FaceSolver` does. By default, all.
    """
    for index, equation in enumerate(systems):
        is_selected = True if is_free is None else is_free[index]
        row = equation[index + 1 :] * (is_selected / equation[index])
        systems[:, index + 1 :] -= systems[:, index, None] * row
        np.copyto(equation[index + 1 :], row, where=is_selected)
    return systems[:, -1]


def run_block_pivoting(
    solve_face: FaceSolver, is_free: Array, magnitudes: Array, max_steps: int | None = None
) -> tuple[Array, bool]:
    """Minimize convex quadratics over x ≥ 0 by block principal pivoting (Kim and Park, 2011).

    Args:
        is_free: A guess of the positive variables, of shape (variables, problems).
        magnitudes: For each problem, the size of its gradient, which sets that of round-off.
        max_steps: A limit on the exchanges. By default it only ends a cycle from round-off.

    Returns:
        Feasible solutions, and whether all are optimal.
    """
    variable_count, problem_count = is_free.shape
    indices, tolerances = np.arange(problem_count), GRADIENT_TOLERANCE * magnitudes
    values = solve_face(indices, is_free)
    solution = np.where(is_free, values, 0.0)
    min_counts, failure_counts = np.full((2, problem_count), [[variable_count + 1], [0]])
    for step in range(max_steps or MAX_STEPS_PER_VARIABLE * variable_count):
        is_violated = np.where(is_free, values < 0, values > tolerances)
        if not np.count_nonzero(is_violated):
            return solution, True
        if step >= UNCHECKED_EXCHANGE_COUNT:
            counts = is_violated.sum(axis=0)
            failure_counts[indices] = (failure_counts[indices] + 1) * (
                counts >= min_counts[indices]
            )
            min_counts[indices] = np.minimum(min_counts[indices], counts)
            # Exchanging only the first violating variable cannot cycle (Murty's rule).
            is_cycling = failure_counts[indices] > MAX_FAILED_EXCHANGES
            is_violated &= ~is_cycling | (is_violated.cumsum(axis=0) == 1)
        unsolved = is_violated.any(axis=0).nonzero()[0]
        indices, tolerances = indices[unsolved], tolerances[unsolved]
        is_free = (is_free ^ is_violated).take(unsolved, -1)
        values = solve_face(indices, is_free)
        solution[:, indices] = np.where(is_free, values, 0.0)
    return np.maximum(solution, 0), False
