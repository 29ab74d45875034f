"""The exponential correlation plus white noise on sorted points, at a linear cost."""

from functools import cached_property

import numpy as np

from ...linalg import TINY, Array, broadcast_along_axis
from ...linalg.banded import (
    apply_inverse_root,
    factorize_bands,
    multiply_bands,
    run_recursion,
    run_reverse_recursion,
    solve_factorized_bands,
)

# Entries of the precision count as zero once they have decayed by this factor.
NEGLIGIBLE_DECAY = 1e-14
# Derivatives in the noise share reach this many slices further than the precision itself.
BANDWIDTH_MARGIN = 2


def _shift_later(values: Array) -> Array:
    return np.concat([np.zeros_like(values[..., :1]), values[..., :-1]], axis=-1)


class ExponentialProcess:
    """The correlation matrix C of a Markov signal plus white noise.

    Let the bidiagonal A subtract `correlations[t]` times slice t - 1 from slice t. Then A C Aᵀ is
    tridiagonal, with a bidiagonal Cholesky root M, and W = M⁻¹ A is the Kalman filter.

    Args:
        spacings: The distance from each slice to the next, in units of the range.
        noise_share: The variance of the noise, with a last axis of length 1.
    """

    def __init__(self, spacings: Array, noise_share: Array) -> None:
        spacings = np.concat([np.full((*spacings.shape[:-1], 1), np.inf), spacings], axis=-1)
        self.noise_share, self.correlations = noise_share, np.exp(-spacings)
        self.size = spacings.shape[-1]
        self._signal_variances = (noise_share - 1) * np.expm1(-2 * spacings)
        subdiagonal = -np.roll(self.correlations, -1, axis=-1)
        self._difference = np.stack([np.ones_like(subdiagonal), subdiagonal], axis=-2)
        self._root = self._factorize(0.0)
        self._deviations = self._root[..., 0, :]
        # The prediction of slice t is `_memories[t]` times the last prediction, plus `_gains[t]`
        # times the last slice.
        self._memories = _shift_later(-self._root[..., 1, :] / self._deviations)
        self._gains = self.correlations - self._memories
        self.log_det = 2 * np.log(self._deviations).sum(axis=-1)

    def _factorize(self, shift: float) -> Array:
        """Return the Cholesky root of A (C + `shift` I) Aᵀ."""
        noise = self.noise_share + shift
        diagonal = self._signal_variances + noise * (1 + self.correlations**2)
        return factorize_bands(np.stack([diagonal, noise * self._difference[..., 1, :]], axis=-2))

    def whiten(self, x: Array, axis: int) -> Array:
        errors = run_recursion(multiply_bands(x, self._difference, axis), self._memories, axis)
        errors *= broadcast_along_axis(1 / self._deviations, axis, errors)
        return errors

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        scaled = z * broadcast_along_axis(1 / self._deviations, axis, z)
        filtered = run_reverse_recursion(scaled, self._memories, axis)
        return multiply_bands(filtered, self._difference, axis, transposed=True)

    def colorize(self, z: Array, axis: int) -> Array:
        return run_recursion(multiply_bands(z, self._root, axis), self.correlations, axis)

    def apply(self, x: Array, axis: int) -> Array:
        filtered = run_reverse_recursion(x, self.correlations, axis)
        return self.colorize(multiply_bands(filtered, self._root, axis, transposed=True), axis)

    def apply_inverse_root(self, x: Array, axis: int) -> Array:
        differences = multiply_bands(x, self._difference, axis)
        total = apply_inverse_root(
            lambda shift: solve_factorized_bands(differences, self._factorize(shift), axis),
            1 / self.precisions.sum(),
            self.size,
        )
        return multiply_bands(total, self._difference, axis, transposed=True)

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of C⁻¹."""
        weights = self._deviations**-2
        later_terms = self._gains**2 * run_reverse_recursion(weights, self._memories**2, -1)
        return weights + np.roll(later_terms, -1, axis=-1)

    def compute_expected_square(self, truth: ExponentialProcess) -> Array:
        """Return the expected whitened sum of squares of a fiber of the process `truth`."""
        memories, gains, correlations = self._memories, self._gains, truth.correlations
        # The covariance of each prediction with its slice, and its variance.
        covariances = run_recursion(
            correlations * gains * (1 - truth.noise_share), correlations * memories, -1
        )
        variances = run_recursion(
            gains * (gains + 2 * memories * _shift_later(covariances)), memories**2, -1
        )
        return ((1 - 2 * covariances + variances) / self._deviations**2).sum(axis=-1)

    def compute_precision_bandwidth(self) -> int:
        """Return the lag beyond which C⁻¹ is zero to round-off."""
        memories = self._memories.reshape(-1, self.size).max(axis=0)  # the longest of a batch
        decays = np.cumsum(-np.log(memories.clip(TINY, 1)))
        reaches = np.searchsorted(decays, decays - np.log(NEGLIGIBLE_DECAY)) - np.arange(self.size)
        return min(int(reaches.max()) + BANDWIDTH_MARGIN, self.size - 1)
