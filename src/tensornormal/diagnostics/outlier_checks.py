"""Checks for single observations, slices and cells that are too large."""

from abc import abstractmethod
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from ..linalg import Array, get_namespace, to_numpy
from ..messages import format_option
from ..naming import AxisNames
from .check import Check, DataLabels, Finding
from .residual import MIN_PRECISION, Residual

# To bound the time and the table's size, at most this many outliers of each kind are listed.
MAX_OUTLIER_COUNT = 1000


class OutlierDescription(NamedTuple):
    """The location and size of an outlier. The fields are those of `Outlier`."""

    location: str
    indices: dict[int, int]
    size: float
    detail: str


class OutlierCheck(Check):
    """A check of the maximum of many scores. Scores above the simulated maxima are outliers."""

    advice: str

    @abstractmethod
    def compute_scores(self, residual: Residual) -> list[Array]:
        """Return one array for each variant, with the scores of each data set."""

    @abstractmethod
    def compute_observed_fractions(self, variant: int, observed_mask: Array) -> Array:
        """Return the fraction of the cells of each score that are observed."""

    @abstractmethod
    def describe_outlier(
        self, residual: Residual, variant: int, index: Any, labels: DataLabels
    ) -> OutlierDescription: ...

    def compute_reported_scores(
        self, residual: Residual, variant: int, observed_mask: Array, cutoff: float
    ) -> Array:
        """Return the one data set's scores. Those above `cutoff` are listed as outliers."""
        return np.where(
            self.compute_observed_fractions(variant, observed_mask)
            > residual.min_observed_fraction,
            self.compute_scores(residual)[variant][0],
            -np.inf,
        )

    def compute_statistics(self, residual: Residual) -> list[Array]:
        return [
            to_numpy(get_namespace(values).max(values, axis=tuple(range(1, values.ndim))))
            for values in self.compute_scores(residual)
        ]

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding | None:
        return None  # `list_findings` builds the finding from the outliers


class Observation(OutlierCheck):
    """The largest Q of an observation."""

    name = "observation"
    advice = (
        "Check them at the source. With "
        + format_option("family", "t")
        + " they count for less, and mask no others."
    )

    def compute_scores(self, residual: Residual) -> list[Array]:
        return [residual.comparable_norms]

    def get_skip_reason(self) -> str | None:
        return "It needs two independent observations." if self.design.replicate_count < 2 else None

    def compute_observed_fractions(self, variant: int, observed_mask: Array) -> Array:
        return observed_mask.reshape(len(observed_mask), -1).mean(axis=1)

    def describe_outlier(
        self, residual: Residual, variant: int, index: Any, labels: DataLabels
    ) -> OutlierDescription:
        size = sqrt(
            residual.norms[0][index] / residual.weights[0][index] / residual.dimensions[index]
        )
        return OutlierDescription(
            labels.format_observation(index[0]), {-1: index[0]}, size, f"{size:.2g} times the s.d."
        )


class Slice(OutlierCheck):
    """The largest energy of a slice within an observation, as a normal score."""

    name = "slice"
    advice = "Check them at the source, and mark faulty ones as missing."

    @property
    def modes(self) -> list[int]:
        design, modes = self.design, self.design.nonsingleton_modes
        is_single = design.replicate_count < 2
        return [
            mode
            for mode in modes
            if len(modes) > 1 and not (is_single and design.fits_variances(mode))
        ]

    def compute_scores(self, residual: Residual) -> list[Array]:
        variant_scores = []
        for mode in self.modes:
            # Wilson-Hilferty: the cube root of a mean of k squares has variance 2 / (9 k).
            variance = 2 / 9 / residual.count_slice_cells(mode)
            roots = residual.compute_slice_energies(mode) ** (1 / 3)
            variant_scores.append((roots - 1 + variance) / variance**0.5)
        return variant_scores

    def get_skip_reason(self) -> str | None:
        return (
            None if self.modes else "Each slice is one cell, or has a fitted variance of its own."
        )

    def format_variant(self, variant: int, names: AxisNames) -> str:
        return names.format_mode(self.modes[variant])

    def compute_observed_fractions(self, variant: int, observed_mask: Array) -> Array:
        other_axes = tuple(
            axis for axis in range(1, observed_mask.ndim) if axis != self.modes[variant] + 1
        )
        return observed_mask.mean(axis=other_axes)

    def describe_outlier(
        self, residual: Residual, variant: int, index: Any, labels: DataLabels
    ) -> OutlierDescription:
        mode, (observation, slice_index) = self.modes[variant], index
        whitened = residual.whitened[0, observation].take(slice_index, mode)
        shape = residual.observation_count, residual.covariance.shape[mode]
        cell_count = np.broadcast_to(residual.count_slice_cells(mode), shape)[index]
        size = sqrt(np.vdot(whitened, whitened) / cell_count)
        location = labels.modes.format_slices(
            mode, [slice_index]
        ) + labels.format_observation_suffix(observation)
        return OutlierDescription(
            location, {-1: observation, mode: slice_index}, size, f"{size:.2g} times the s.d."
        )


class Cell(OutlierCheck):
    """The largest absolute z-score of a cell, conditional on all other cells."""

    name = "cell"
    advice = "Check them at the source, and mark wrong ones as missing."

    def compute_scores(self, residual: Residual) -> list[Array]:
        return [abs(residual.conditional_z_scores)]

    def compute_observed_fractions(self, variant: int, observed_mask: Array) -> Array:
        return observed_mask

    def compute_reported_scores(
        self, residual: Residual, variant: int, observed_mask: Array, cutoff: float
    ) -> Array:
        """Correct each outlier before scoring the next, since it inflates its neighbors' scores."""
        conditional_z_scores = residual.conditional_z_scores[0].copy()
        reported_scores = np.full(observed_mask.shape, -np.inf)
        root_precisions = np.broadcast_to(
            np.sqrt(residual.precision_diagonal.clip(MIN_PRECISION)), observed_mask.shape
        )
        candidates = np.flatnonzero(observed_mask & (abs(conditional_z_scores) > cutoff))
        for _ in range(min(len(candidates), MAX_OUTLIER_COUNT)):
            flat_index = candidates[abs(conditional_z_scores.flat[candidates]).argmax()]
            if abs(score := conditional_z_scores.flat[flat_index]) <= cutoff:
                break
            observation, *cell = np.unravel_index(flat_index, observed_mask.shape)
            reported_scores.flat[flat_index] = max(reported_scores.flat[flat_index], abs(score))
            column = residual.compute_precision_column(int(observation), cell)
            conditional_z_scores[observation] -= (
                score
                * column
                / (root_precisions[observation] * root_precisions[observation, *cell])
            )
        return reported_scores

    def describe_outlier(
        self, residual: Residual, variant: int, index: Any, labels: DataLabels
    ) -> OutlierDescription:
        observation, *cell = index
        score = float(residual.conditional_z_scores[0][index])
        precisions = np.broadcast_to(residual.precision_diagonal, labels.observed_mask.shape)
        precision = precisions[index] * residual.weights[0, observation]
        size = score * residual.deviations[*cell] / sqrt(precision)
        side = "above" if size > 0 else "below"
        detail = f"{abs(size):.3g} {side} what the other cells predict, or {abs(score):.1f} s.d."
        location = labels.modes.format_cell(cell) + labels.format_observation_suffix(observation)
        return OutlierDescription(location, dict(enumerate(index, -1)), size, detail)
