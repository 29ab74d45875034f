"""Preconditioned conjugate gradients, with an independent system for each observation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from ..errors import IllPosedError
from ..linalg import TINY, Array, broadcast_batch_scalars

# A system that needs more iterations is treated as singular.
MAX_ITERATIONS = 5000
# The error is estimated from the last 1 / `WINDOW_DIVISOR` of the iterations, at least this many.
MIN_WINDOW_SIZE, WINDOW_DIVISOR = 3, 8
# `error_fraction` only divides the work among resumed solves, so a shorter window is enough for it.
MIN_RESUMED_WINDOW_SIZE = 2


class Iteration(NamedTuple):
    """For each observation: the step length, the ratio of successive residuals, and the gain."""

    step_length: Array
    ratio: Array
    gain: Array


class Solution(NamedTuple):
    """The solution `values`, each observation's xᵀ A x, and the iterations."""

    values: Array
    squared_norms: Array
    iterations: list[Iteration]


@dataclass(frozen=True)
class ConjugateGradients:
    """`apply_matrix` multiplies by a positive definite A, and `precondition` by about A⁻¹."""

    apply_matrix: Callable[[Array], Array]
    precondition: Callable[[Array], Array]

    def solve(
        self,
        right_side: Array,
        tolerance: float,
        start: Array = None,
        error_fraction: float = 0.0,
    ) -> Solution:
        """Improve `start` in place, until its relative error is below `tolerance`.

        It also ends when the total squared error is below `error_fraction` times the total gain.
        """
        solution = np.zeros_like(right_side) if start is None else start
        residual = right_side - (0 if start is None else self.apply_matrix(start))
        energy = _compute_inner_products(right_side + residual, solution)
        iterations, total_gain = [], 0.0
        for iteration in self.iterate(residual, solution):
            iterations.append(iteration)
            energy, total_gain = energy + iteration.gain, total_gain + iteration.gain.sum()
            squared_error = _sum_last_gains(iterations, MIN_WINDOW_SIZE)
            is_converged = (squared_error <= tolerance**2 * abs(energy)).all()
            squared_error = _sum_last_gains(iterations, MIN_RESUMED_WINDOW_SIZE)
            is_converged |= squared_error.sum() < error_fraction * total_gain
            if len(iterations) >= MIN_WINDOW_SIZE and is_converged:
                squared_norms = _compute_inner_products(right_side - residual, solution)
                return Solution(solution, squared_norms, iterations)
        raise IllPosedError(
            f"Conditioning on the observed cells did not converge in {MAX_ITERATIONS} steps: the "
            "covariance is nearly singular. Use a simpler structure, or leave out redundant slices."
        )

    def iterate(self, residual: Array, solution: Array) -> Iterator[Iteration]:
        """Update `solution` and its `residual` in place."""
        direction = self.precondition(residual)
        squared_norm = _compute_inner_products(residual, direction)
        # A solved observation takes no further step, since its products would underflow.
        min_squared_norm = sqrt(np.finfo(solution.dtype).tiny)
        for _ in range(MAX_ITERATIONS):
            product = self.apply_matrix(direction)
            step_length = np.where(squared_norm > min_squared_norm, squared_norm, 0) / np.maximum(
                _compute_inner_products(direction, product), TINY
            )
            step_lengths = broadcast_batch_scalars(step_length, solution)
            residual -= np.multiply(product, step_lengths, out=product)
            solution += np.multiply(direction, step_lengths, out=product)
            preconditioned = self.precondition(residual)
            previous_squared_norm, squared_norm = (
                squared_norm,
                _compute_inner_products(residual, preconditioned),
            )
            ratio = squared_norm / np.maximum(previous_squared_norm, TINY)
            direction *= broadcast_batch_scalars(ratio, direction)
            direction += preconditioned
            yield Iteration(step_length, ratio, step_length * previous_squared_norm)


def _sum_last_gains(iterations: list[Iteration], min_count: int) -> Array:
    """Estimate the squared error that was left before the last few `iterations`."""
    count = max(min_count, len(iterations) // WINDOW_DIVISOR)
    return sum(iteration.gain for iteration in iterations[-count:])


def _compute_inner_products(first: Array, second: Array) -> Array:
    products = np.vecdot(first.reshape(len(first), -1), second.reshape(len(second), -1))
    return products.astype(float, copy=False)
