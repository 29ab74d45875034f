"""The coordinates of a mode as numbers, and as counts of a common step."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_instance
from ..naming import format_list
from .frame import Frame

# The largest ratio of two spacings that counts as even. It admits rounded coordinates.
MAX_EVEN_SPACING_RATIO = 1.15
# A spacing is a multiple of the step within this fraction of the step: exactly, or after rounding,
# jitter or a change to daylight saving time.
EXACT_STEP_TOLERANCE, APPROXIMATE_STEP_TOLERANCE = 1e-4, 0.07
# An exact step may divide the least spacing into this many parts. Up to the first number it takes
# precedence over an approximate step; a finer one is more likely the resolution of the coordinates.
MAX_PREFERRED_DIVISOR, MAX_DIVISOR = 12, 100
# Any spacing of more steps is a multiple of the step, within round-off.
MAX_LAG = 10**9
# Monthly dates may differ by this many days from the start or the end of the month.
MAX_DAY_OF_MONTH_RANGE = 3
MICROSECONDS_PER_DAY = 86_400_000_000
DATE_UNIT = "days"


class NumericCoordinate(NamedTuple):
    """Float `values`. Dates and durations are in days from the first one, which `unit` says."""

    values: Array
    unit: str = ""


def _convert_to_dates(index: Any) -> Any:
    """Return a pandas `index` of periods or date objects as timestamps, and any other unchanged."""
    import pandas

    if index.inferred_type == "period":
        return pandas.PeriodIndex(index).to_timestamp()
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        return pandas.to_datetime(index, utc=True)
    return index


def convert_to_numbers(index: Any) -> NumericCoordinate | None:
    """Return the values of a pandas `index`, or None if they are neither numbers nor times."""
    if is_instance(index, "xarray", "CFTimeIndex"):
        return NumericCoordinate((index.asi8 - index.asi8[0]) / MICROSECONDS_PER_DAY, DATE_UNIT)
    index = _convert_to_dates(index)
    if index.dtype.kind in "mM":
        days = (index - index[index.isna().argmin()]) / np.timedelta64(1, "D")
        return NumericCoordinate(days.to_numpy(float, na_value=np.nan), DATE_UNIT)
    if index.dtype.kind in "fiu":
        return NumericCoordinate(index.to_numpy(float, na_value=np.nan))
    return None


def _count_months(index: Any) -> Array | None:
    """Return the month number of each date, if there is one date per month at a fixed day."""
    index = _convert_to_dates(index)
    if index.dtype.kind != "M" and not is_instance(index, "xarray", "CFTimeIndex"):
        return None
    days = np.asarray(index.day)
    days_to_end = np.asarray(index.days_in_month) - days
    if not min(np.ptp(days), np.ptp(days_to_end)) <= MAX_DAY_OF_MONTH_RANGE:
        return None
    months = 12.0 * np.asarray(index.year) + np.asarray(index.month)
    return months if len(np.unique(months)) == len(months) else None


def is_monotonic(values: Array) -> bool:
    spacings = np.diff(values)
    return bool(np.isfinite(spacings).all() and ((spacings > 0).all() or (spacings < 0).all()))


def is_even(spacings: Array) -> bool:
    return not len(spacings) or bool(spacings.max() <= MAX_EVEN_SPACING_RATIO * spacings.min())


def _find_lags(spacings: Array) -> Array | None:
    """Return the positive `spacings` as multiples of one step, or None if there is no such step."""
    distinct_spacings, least = np.unique(spacings), spacings.min()
    unit_spacings = spacings[spacings <= MAX_EVEN_SPACING_RATIO * least]
    exact = [(least / divisor, EXACT_STEP_TOLERANCE) for divisor in range(1, MAX_DIVISOR + 1)]
    # The median ignores a changed clock. The mean, refined by the long spacings, cancels rounding.
    refined_mean = spacings.sum() / (spacings / unit_spacings.mean()).round().sum()
    approximate = [
        (step, APPROXIMATE_STEP_TOLERANCE) for step in (np.median(unit_spacings), refined_mean)
    ]
    for step, tolerance in (
        exact[:MAX_PREFERRED_DIVISOR] + approximate + exact[MAX_PREFERRED_DIVISOR:]
    ):
        ratios = distinct_spacings / step
        if ratios[-1] <= MAX_LAG and abs(ratios - ratios.round()).max() <= tolerance:
            return (spacings / step).round().astype(np.int64)
    return None


class Slices(NamedTuple):
    """The slices at `indices` along the axis `mode` of `frame`."""

    frame: Frame
    mode: int
    indices: Array

    @classmethod
    def from_mode(cls, frame: Frame, mode: int) -> Slices:
        """Return all slices of `mode`."""
        return cls(frame, mode, np.arange(frame.shape[mode]))

    @property
    def mode_name(self) -> str:
        return self.frame.names.format_mode(self.mode)

    def select_slices(self, selection: Array) -> Slices:
        return self._replace(indices=self.indices[selection])

    def format_slices(self, selection: Array) -> str:
        return self.frame.names.format_slices(self.mode, self.indices[selection])

    def list_coordinate_names(self) -> list[Hashable]:
        """Return the names of the coordinates that vary along this mode only."""
        frame = self.frame
        variables = frame.coords.variables.items() if frame.is_labeled else ()
        return [name for name, variable in variables if variable.dims == (frame.dims[self.mode],)]

    def get_index(self, name: Hashable = None) -> Any:
        """Return the coordinate `name` as a pandas index: by default the labels, or None."""
        if name is None:
            labels = self.frame.get_labels(self.mode)
            return None if labels is None else labels[self.indices]
        if name not in (names := self.list_coordinate_names()):
            remedy = (
                f"Choose from {format_list(map(repr, names))}."
                if names
                else "Add it to an xarray.DataArray, or pass its values in place of its name."
            )
            raise InputError(f"There is no coordinate {name!r} along {self.mode_name}. {remedy}")
        return self.frame.coords[name].to_index()[self.indices]

    def read_labels(self) -> NumericCoordinate | None:
        """Return the labels as numbers, or the indices if there are none. Text gives None."""
        labels = self.get_index()
        if labels is None:
            return NumericCoordinate(self.indices.astype(float))
        return convert_to_numbers(labels)

    def _read_grid_values(self) -> NumericCoordinate | None:
        """Like `read_labels`, but count calendar months, which are evenly spaced."""
        labels = self.get_index()
        months = None if labels is None else _count_months(labels)
        return self.read_labels() if months is None else NumericCoordinate(months, "months")

    def count_steps(self) -> Array | None:
        """Return the position of each slice on an even grid, or None if the labels lie on none.

        Text, and numbers that are not monotonic, are only names: each slice is then one step from
        the previous one. Dates may be in any order.
        """
        coordinate, positions = self._read_grid_values(), np.arange(len(self.indices))
        if coordinate is None:
            return positions
        if is_monotonic(coordinate.values):
            order = positions.copy()
        elif coordinate.unit:
            order = np.argsort(coordinate.values)
        else:
            return positions
        spacings = abs(np.diff(coordinate.values[order]))
        if not ((spacings > 0) & (spacings < np.inf)).all():
            return None
        lags = np.ones(len(spacings), np.int64) if is_even(spacings) else _find_lags(spacings)
        if lags is None:
            return None
        positions[order] = np.cumulative_sum(lags, include_initial=True)
        return positions

    def extend_steps(self, known_positions: Array) -> Array:
        """Return each slice's position on the grid of the first ones, at `known_positions`.

        Raises:
            InputError: If the labels define no grid, or a new label is not a free point of it.
        """
        coordinate, count = self._read_grid_values(), len(known_positions)
        remedy = "Fit a Matern factor, which extends to any numbers or dates."
        if coordinate is None or count < 2 or not is_monotonic(coordinate.values[:count]):
            raise InputError(f"The labels of {self.mode_name} define no step for lags. {remedy}")
        known_values, new_values = np.split(coordinate.values, [count])
        lags = np.diff(known_positions)
        if not is_even(abs(np.diff(known_values)) / lags):
            raise InputError(
                f"The lags along {self.mode_name} count slices, and not steps of their unevenly "
                f"spaced labels, so new labels have no lag. {remedy}"
            )
        step = (known_values[-1] - known_values[0]) / lags.sum()
        previous = (np.searchsorted(known_values / step, new_values / step) - 1).clip(0)
        offsets = (new_values - known_values[previous]) / step
        is_off_grid = ~(abs(offsets - offsets.round()) <= APPROXIMATE_STEP_TOLERANCE)
        if is_off_grid.any():
            raise InputError(
                f"The lags of {self.format_slices(count + np.flatnonzero(is_off_grid))} are not "
                f"multiples of the step, {f'{abs(step):.4g} {coordinate.unit}'.strip()}. {remedy}"
            )
        new_positions = known_positions[previous] + offsets.round().astype(np.int64)
        positions = np.concat([known_positions, new_positions])
        if len(np.unique(positions)) < len(positions):
            raise InputError(
                f"Two slices of {self.mode_name} are at the same step. Give each label once."
            )
        return positions
