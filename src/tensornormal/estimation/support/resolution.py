"""Measure the rounding error and the typical variation of slices, as bounds on deviations."""

from dataclasses import dataclass

import numpy as np

from ...linalg import Array, is_chunked, take_slices, to_numpy

# The spacing is measured on this many distinct values. They are the largest ones, because
# rounding to significant digits is coarsest there.
GROUP_SIZE = 8
# With fewer values, a grid that is coarse enough to matter could fit by chance.
MIN_GROUP_SIZE = 5
# Differences must be within this fraction of a step of whole multiples of it. Generic values
# pass with a probability of MAX_DIVISOR * (2 * GRID_TOLERANCE) ** (GROUP_SIZE - 2), or 1e-5.
GRID_TOLERANCE = 0.02
# A finer grid than the least difference over this number causes only negligible deviations.
MAX_DIVISOR = 2000
# Rounding has a standard deviation of 0.29 steps; this allows twice that.
STEP_FRACTION = 0.6
# Arithmetic in the data's own dtype leaves an error of up to this many epsilons in a value.
ARITHMETIC_EPSILONS = 4.0
# Limits on the cost: only the slices and cells with the largest weights are measured.
MAX_SLICES, MAX_CELLS_PER_SLICE = 16, 3
# The grid is measured on about this many values of a slice, and medians on the second number.
MAX_GRID_VALUES, MAX_MEDIAN_VALUES = 500_000, 2000
# A standard deviation above this multiple of the median deviation is due to outliers or an offset.
MAX_DEVIATION_TO_MEDIAN = 100.0


@dataclass(frozen=True)
class Resolution:
    """The resolution of some slices of a mode, in standardized units.

    Attributes:
        data: Observations stacked on axis 0.
        slices: The indices of the slices along `mode`.
        slice_weights: The factor that standardizes each of the slices.
        fiber_weights: The factor that standardizes each fiber of an observation, flattened.
    """

    data: Array
    mode: int
    slices: Array
    slice_weights: Array
    fiber_weights: Array

    def bound_rounding(self, directions: Array) -> Array:
        """Return the largest standard deviation that rounding explains along each unit row."""
        measured_indices = np.argsort(-(directions**2).sum(axis=0), kind="stable")[:MAX_SLICES]
        sample = self._take_sample(measured_indices, MAX_GRID_VALUES)
        errors = self.slice_weights[measured_indices] * [*map(self._measure_slice, sample)]
        squares = directions[:, measured_indices] ** 2
        return np.sqrt(squares @ errors**2 / squares.sum(axis=1).clip(np.finfo(float).tiny))

    def bound_deviations(self) -> Array:
        """Return the largest standard deviation that each slice's typical values account for."""
        bounds = np.full(len(self.slices), np.inf)
        for index, values in enumerate(self._take_sample(slice(None), MAX_MEDIAN_VALUES)):
            differences = np.diff(values, axis=0 if len(values) > 1 else 1, prepend=np.nan)
            deviations = abs(differences) * self.fiber_weights[self.fiber_weights > 0]
            if (deviations > 0).any():
                bounds[index] = MAX_DEVIATION_TO_MEDIAN * np.median(deviations[deviations > 0])
        return bounds * self.slice_weights

    def measure_tie_rate(self, indices: Array) -> float:
        """Return the largest rate, over some slices, at which two observations of a cell agree."""
        sample = self._take_sample(indices, MAX_MEDIAN_VALUES)
        sample = sample if sample.shape[1] > 1 else sample.mT
        lags = range(1, min(sample.shape[1], GROUP_SIZE))
        differences = np.concat([sample[:, lag:] - sample[:, :-lag] for lag in lags], axis=1)
        pair_counts = (~np.isnan(differences)).sum(axis=(1, 2))
        return float(np.max((differences == 0).sum(axis=(1, 2)) / (pair_counts + 1)))

    def _take_sample(self, indices: Array, value_count: int) -> Array:
        """Return some observations, as (slices, observations, fibers that have a weight)."""
        observation_count = self.data.shape[0]
        row_count = min(
            max(value_count // len(self.fiber_weights), 2 * GROUP_SIZE), observation_count
        )
        # A strided subsample would read every chunk.
        rows = (
            slice(row_count)
            if is_chunked(self.data)
            else slice(None, None, observation_count // row_count)
        )
        sample = take_slices(self.data[rows, ...], self.slices[indices], self.mode + 1)
        sample = np.moveaxis(to_numpy(sample), self.mode + 1, 0)
        return sample.reshape(*sample.shape[:2], -1)[..., self.fiber_weights > 0]

    def _measure_slice(self, values: Array) -> float:
        """Return a slice's rounding error. Cells may differ in units, so some are measured too."""
        epsilon, values = np.finfo(values.dtype).eps, values.astype(float)
        weights = self.fiber_weights[self.fiber_weights > 0]
        # The cells with the largest weights contribute most of the standardized rounding error.
        cells = np.argsort(-weights, kind="stable")[:MAX_CELLS_PER_SLICE]
        steps = [measure_grid_step(values[:, cell]) * weights[cell] for cell in cells]
        steps.append(measure_grid_step(values) * np.hypot.reduce(weights) / len(weights) ** 0.5)
        magnitude = (
            np.sqrt(np.nanmean((values * weights) ** 2)) if np.isfinite(values).any() else 0.0
        )
        return float(max(STEP_FRACTION * max(steps), ARITHMETIC_EPSILONS * epsilon * magnitude))


def measure_grid_step(values: Array) -> float:
    """Return the largest step of which the differences of `values` are multiples, or 0."""
    observed = values[~np.isnan(values)]
    distinct = np.unique(observed)
    if len(observed) < MIN_GROUP_SIZE or len(distinct) < 2:
        return 0.0
    differences = np.diff(np.sort(distinct[np.argsort(abs(distinct))[-GROUP_SIZE:]]))
    steps = differences.min() / np.arange(1, MAX_DIVISOR + 1)
    multiples = differences / steps[:, None]
    is_grid = (abs(multiples - multiples.round()) < GRID_TOLERANCE).all(axis=1)
    return float(steps[is_grid.argmax()]) if is_grid.any() else 0.0
