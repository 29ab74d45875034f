"""The first-order autoregression, at a cost that is linear in its length."""

from functools import cached_property
from math import prod
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ...components import register
from ...linalg import (
    Array,
    broadcast_along_axis,
    compute_gram,
    compute_slice_products,
    invert_triangle,
    move_to_device,
    multiply_axis,
    to_numpy,
)
from ...linalg.banded import apply_inverse_root, run_recursion, run_reverse_recursion
from .base import Factor, ModeSummary
from .grid import GridFactor, read_mode_positions
from .one_parameter import LossTerms, OneParameterFactor

# Up to these sizes a dense product is faster than the recursion, which `apply` must run twice.
MAX_DENSE_WHITENING_SIZE = 40
MAX_DENSE_APPLY_SIZE = 400


def _build_slice_index(axis: int, start: int | None, stop: int | None = None) -> tuple[Any, ...]:
    return (..., slice(start, stop), *[slice(None)] * (-axis - 1))


@register
class AR1(OneParameterFactor, GridFactor):
    """The correlation rho^|i - j| between the slices at positions i and j."""

    name = record_kind = "ar1"
    record_keys = ("positions", "coordinate")
    record_attributes = MappingProxyType({"coordinate": "unconstrained_rho"})
    order = precision_bandwidth = 1

    def __init__(
        self, positions: Array, unconstrained_rho: Array = 0.0, mode_positions: Array = None
    ) -> None:
        self.positions, self.mode_positions = positions, mode_positions
        self.unconstrained_rho = unconstrained_rho
        self.rho = np.tanh(unconstrained_rho)
        self.size = self.rank = len(positions)
        self._lags = np.diff(positions)
        self._is_contiguous = positions[-1] - positions[0] == self.size - 1
        # Slice t is `_coefficients[t]` times slice t - 1, plus an independent innovation.
        self._coefficients = np.zeros((*np.shape(unconstrained_rho), self.size))
        self._coefficients[..., 1:] = np.expand_dims(self.rho, -1) ** self._lags
        self._innovation_deviations = np.sqrt(1 - self._coefficients**2)
        self.log_det = 2 * np.log(self._innovation_deviations).sum(axis=-1)

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Factor:
        positions = read_mode_positions(summary)
        return cls(np.arange(1), 0.0, positions).with_unsorted_coordinates(
            positions[summary.positions]
        )

    def with_unconstrained_rho(self, unconstrained_rho: Array) -> Self:
        value = unconstrained_rho if self.is_signed else abs(unconstrained_rho)
        return type(self)(self.positions, value, self.mode_positions)

    def with_positions(self, positions: Array) -> Self:
        return type(self)(positions, self.unconstrained_rho, self.mode_positions)

    def compute_correlations(self, lags: Array) -> Array:
        return self.rho**lags

    @property
    def absorbs_white_noise(self) -> bool:
        return self.size <= 2

    def whiten(self, x: Array, axis: int) -> Array:
        if self._prefers_dense_product(x):
            return multiply_axis(x, self._whitener, axis)
        z = x * broadcast_along_axis(1 / self._innovation_deviations, axis, x)
        weights = (self._coefficients / self._innovation_deviations)[..., 1:]
        z[_build_slice_index(axis, 1)] -= x[
            _build_slice_index(axis, None, -1)
        ] * broadcast_along_axis(weights, axis, x)
        return z

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        if self._prefers_dense_product(z):
            return multiply_axis(z, self._whitener.mT, axis)
        x = z / broadcast_along_axis(self._innovation_deviations, axis, z)
        x[_build_slice_index(axis, None, -1)] -= x[
            _build_slice_index(axis, 1)
        ] * broadcast_along_axis(self._coefficients[..., 1:], axis, z)
        return x

    def _prefers_dense_product(self, x: Array) -> bool:
        """Return whether one dense product is faster than the three passes of the recursion."""
        return self.size <= MAX_DENSE_WHITENING_SIZE and prod(x.shape) > self.size**2

    @cached_property
    def _whitener(self) -> Array:
        bands = np.eye(self.size) - np.eye(self.size, k=-1) * self._coefficients[..., None]
        return bands / self._innovation_deviations[..., None]

    def colorize(self, z: Array, axis: int) -> Array:
        if self._prefers_dense_product(z):
            return multiply_axis(z, invert_triangle(self._whitener), axis)
        scaled = z * broadcast_along_axis(self._innovation_deviations, axis, z)
        return run_recursion(scaled, self._coefficients, axis)

    def apply(self, x: Array, axis: int) -> Array:
        if self.size <= MAX_DENSE_APPLY_SIZE and x.size > self.size**2 and not self.batch_shape:
            return multiply_axis(x, self.rho ** abs(self.positions - self.positions[:, None]), axis)
        forward = run_recursion(x.copy(), self._coefficients, axis)
        return forward + run_reverse_recursion(x, self._coefficients, axis) - x

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        if self.size == 1:
            return x
        if inverse:
            return self.solve(self.apply_symmetric_root(x, axis, False), axis)
        from scipy.linalg import solveh_banded

        off_diagonal = -self._coefficients / self._innovation_deviations**2
        eigenvalue_bound = (1 + abs(self.rho)) / (1 - abs(self.rho))
        slices = np.moveaxis(to_numpy(x), axis, 0)
        bands = np.stack([off_diagonal, self.compute_precisions()])
        columns = slices.reshape(self.size, -1)
        result = apply_inverse_root(
            lambda shift: solveh_banded(bands + np.array([[0], [shift]]), columns),
            1 / eigenvalue_bound,
            eigenvalue_bound,
        )
        return move_to_device(np.moveaxis(result.reshape(slices.shape), 0, axis), x)

    def compute_precisions(self) -> Array:
        return (
            self._innovation_deviations**-2
            + np.roll(self._coefficients / self._innovation_deviations, -1, axis=-1) ** 2
        )

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        if self._prefers_dense_product(x):
            scatter = compute_gram(x, axis, batch)
            return np.concat([scatter.diagonal(lag, -2, -1) for lag in (0, 1)], axis=-1)
        return np.concat([compute_slice_products(x, axis, lag, batch) for lag in (0, 1)], axis=-1)

    def compute_expected_statistic(self, counts: Array) -> Array:
        return counts[0] * np.concat([np.ones(self.size), self._coefficients[1:]])

    def build_loss_terms(self, statistic: Array) -> LossTerms:
        squares, products = statistic[..., None, : self.size], statistic[..., None, self.size :]
        lags = np.ones(1) if self._is_contiguous else np.unique(self._lags)
        lag_indicators = (self._lags[:, None] == lags).astype(float)
        later_squares, earlier_squares, cross_products = (
            squares[..., 1:] @ lag_indicators,
            squares[..., :-1] @ lag_indicators,
            products @ lag_indicators,
        )
        lag_counts = lag_indicators.sum(axis=0)

        def compute_terms(candidates: Array) -> tuple[Array, Array]:
            coefficients = np.tanh(candidates)[..., None]
            coefficients = coefficients if self._is_contiguous else coefficients**lags
            variances = 1 - coefficients * coefficients
            innovation_squares = (
                later_squares - coefficients * (2 * cross_products - coefficients * earlier_squares)
            ) / variances
            return (
                (np.log(variances) * lag_counts).sum(axis=-1) / self.size,
                (squares[..., 0] + innovation_squares.sum(axis=-1)) / self.size,
            )

        return compute_terms
