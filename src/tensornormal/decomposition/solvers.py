"""The least-squares update of one mode of a whitened CP, and the set that its rows range over.

`grams` has the shape (..., rank, rank, slices), with length 1 on its last axis if all slices share
one matrix. `targets`, the right-hand sides, and `rows` have the shape (..., rank, slices).
"""

from functools import lru_cache

import numpy as np

from ..linalg import Array
from .nnls import eliminate_variables, solve_by_enumeration, solve_nonnegative_systems

# Ridges keep the normal equations of dependent unit components solvable. They penalize the change
# of the rows, so they move no optimum.
SHARED_RIDGE, SLICE_RIDGE = 1e-13, 1e-12


class ModeSolver:
    """Least squares without a constraint."""

    def solve(self, grams: Array, targets: Array, rows: Array) -> tuple[Array, Array]:
        """Return the optimal rows, and a lower bound on what they gain over `rows`."""
        gradient = targets - _multiply_grams(grams, rows)
        if grams.shape[-1] == 1:
            change = (
                np.linalg.inv(grams[..., 0] + _build_ridge(rows.shape[-2], SHARED_RIDGE)) @ gradient
            )
        else:
            change = _unstack_solution(
                eliminate_variables(_stack_systems(grams, gradient)), rows.shape
            )
        return rows + change, sum_products(change, gradient)

    def project(self, rows: Array) -> Array:
        """Return feasible rows near `rows`."""
        return rows


class NonnegativeSolver(ModeSolver):
    """Non-negative least squares for uncorrelated slices, whose whitening keeps signs."""

    def solve(self, grams: Array, targets: Array, rows: Array) -> tuple[Array, Array]:
        solution = self._minimize(grams, targets, rows)
        change = solution - rows
        return solution, sum_products(change, _multiply_grams(grams, change))

    def _minimize(self, grams: Array, targets: Array, rows: Array) -> Array:
        if grams.shape[-1] == 1 and rows.all():  # the bounds are likely to stay inactive
            solution, _ = super().solve(grams, targets, rows)
            if solution.min() >= 0:
                return solution
        targets = targets + SLICE_RIDGE * rows
        if grams.shape[-1] == 1:
            gram = grams[..., 0] + _build_ridge(rows.shape[-2], SLICE_RIDGE)
            if (solution := solve_by_enumeration(gram, targets)) is not None:
                return solution
        systems = _stack_systems(grams, targets)
        is_free = rows.swapaxes(0, -2).reshape(len(systems), -1) > 0
        return _unstack_solution(solve_nonnegative_systems(systems, is_free), rows.shape)

    def project(self, rows: Array) -> Array:
        return np.maximum(rows, 0)


def sum_products(first: Array, second: Array) -> Array:
    """Return the inner product of each pair of matrices."""
    return np.vdot(first, second) if first.ndim == 2 else np.vecdot(first, second).sum(axis=-1)


@lru_cache(64)
def _build_ridge(rank: int, ridge: float) -> Array:
    return ridge * np.eye(rank)


def _multiply_grams(grams: Array, rows: Array) -> Array:
    if grams.shape[-1] == 1:
        return grams[..., 0] @ rows
    return np.einsum("...rsi,...si->...ri", grams, rows)


def _stack_systems(grams: Array, targets: Array) -> Array:
    """Return the systems of all slices and batch members, as `eliminate_variables` takes them."""
    *batch, rank, size = targets.shape
    systems = np.empty((rank, rank + 1, *batch, size))
    by_member = systems.transpose(*range(2, 2 + len(batch)), 0, 1, -1)
    np.add(grams, _build_ridge(rank, SLICE_RIDGE)[..., None], out=by_member[..., :rank, :])
    by_member[..., rank, :] = targets
    return systems.reshape(rank, rank + 1, -1)


def _unstack_solution(solution: Array, shape: tuple[int, ...]) -> Array:
    return solution.reshape(shape[-2], *shape[:-2], shape[-1]).swapaxes(0, -2)
