"""The base class of stationary correlations between slices that lie on an even grid."""

from abc import abstractmethod
from typing import Self

import numpy as np

from ...data.coordinates import Slices
from ...errors import InputError
from ...linalg import Array
from .base import CorrelationFunction, Factor, ModeSummary
from .subset import sort_slices


def read_mode_positions(summary: ModeSummary) -> Array:
    """Return the position on the grid of every slice of the mode, including the excluded ones."""
    slices = summary.mode_slices
    positions = slices.count_steps()
    return slices.indices if positions is None else positions


class GridFactor(Factor):
    """A correlation that depends on the lag: the difference of two `positions`, which increase.

    Attributes:
        mode_positions: The positions of all slices of the mode, for `extend_to`. It is not saved.
        order: The number of previous slices on which a slice depends.
    """

    uses_slice_indices = True

    positions: Array
    mode_positions: Array
    order: int

    @abstractmethod
    def with_positions(self, positions: Array) -> Self:
        """Return the factor with the same parameters on other increasing `positions`."""

    @abstractmethod
    def compute_correlations(self, lags: Array) -> Array:
        """Return the correlation at each of the non-negative integer `lags`."""

    def with_unsorted_coordinates(self, positions: Array) -> Factor:
        """Like `with_positions`, for `positions` in any order."""
        return sort_slices(positions, lambda order: self.with_positions(positions[order]))

    @property
    def is_signed(self) -> bool:
        """Whether the sign of the correlation at odd lags is identifiable, which needs one."""
        return bool((np.diff(self.positions) % 2).any())

    def extend_to(self, positions: Array) -> Factor | None:
        if not self.is_signed or self.mode_positions is None:
            return None
        return self.with_unsorted_coordinates(self.mode_positions[positions])

    def append_slices(self, slices: Slices) -> Factor:
        positions = slices.extend_steps(self.positions)
        if not self.is_signed and (np.diff(positions) % 2).any():
            raise InputError(
                f"All observed lags along {slices.mode_name} are even, so the correlation at odd "
                "lags is not determined. Fit a Matern factor there."
            )
        return self.with_unsorted_coordinates(positions)

    def get_correlation_function(self) -> CorrelationFunction:
        return CorrelationFunction(
            np.arange(self.size),
            lambda first, second: abs(self.positions[first] - self.positions[second]),
            self.compute_correlations,
            "steps",
        )

    def contains_model(self, other: Factor) -> bool:
        if not isinstance(other, GridFactor):
            return super().contains_model(other)
        has_same_lags = np.array_equal(np.diff(self.positions), np.diff(other.positions))
        return has_same_lags and other.order <= self.order
