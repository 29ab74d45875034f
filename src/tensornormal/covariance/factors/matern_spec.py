"""The specification of a Matérn factor, as `covariance=` takes it."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from ...data.coordinates import NumericCoordinate, Slices
from ...errors import InputError
from .base import Factor, ModeSummary
from .kernel import EUCLIDEAN, HAVERSINE
from .matern import MaternFactor
from .points import read_given_points, read_named_points

# The Bessel function overflows for a smoother kernel, which is within 0.01 of that of nu = inf.
MAX_FINITE_NU = 30
LATITUDE_NAMES, LONGITUDE_NAMES = ("lat", "latitude"), ("lon", "long", "lng", "longitude")


@dataclass(frozen=True, eq=False)
class Matern:
    """A Matérn correlation plus white noise along a mode, for `covariance=`.

    The range, in the units of the coordinates, and the share of white noise are estimated. With
    `nu=0.5` on one coordinate, the cost is linear in the mode's length.

    Args:
        nu: The smoothness: 0.5 for the exponential kernel, up to `inf` for the Gaussian one.
        coordinates: The name of a coordinate of the mode, a list of names, or an array with a value
            or a row for each slice. By default the mode's labels, or else its indices. Dates are
            measured in days.
        metric: "euclidean", or "haversine" for latitude and longitude in degrees. The distance is
            then in kilometers: along the great circle, or along the chord if `nu` exceeds 0.5.
    """

    nu: float = 0.5
    coordinates: Any = None
    metric: str = EUCLIDEAN

    name = MaternFactor.name
    is_dense = has_variances = False

    def __post_init__(self) -> None:
        is_number = isinstance(self.nu, Real) and not isinstance(self.nu, bool)
        if not (is_number and (0 < self.nu <= MAX_FINITE_NU or self.nu == inf)):
            raise InputError(
                f"nu must be a positive number up to {MAX_FINITE_NU}, or inf, not {self.nu!r}."
            )
        if not isinstance(self.metric, str) or self.metric not in (EUCLIDEAN, HAVERSINE):
            raise InputError(f'metric must be "{EUCLIDEAN}" or "{HAVERSINE}", not {self.metric!r}.')
        first_name = str((self._names or [None])[0]).lower()
        if self.metric == HAVERSINE and first_name in LONGITUDE_NAMES:
            raise InputError(
                f'metric="{HAVERSINE}" needs latitude and then longitude, but coordinates is '
                f"{self.coordinates!r}. Put the latitude first."
            )

    @property
    def _names(self) -> tuple[Hashable, ...] | None:
        """The names in `coordinates`, or None if it is an array."""
        coordinates = self.coordinates
        if coordinates is None or isinstance(coordinates, str):
            return () if coordinates is None else (coordinates,)
        is_list = isinstance(coordinates, list | tuple) and len(coordinates)
        has_names = is_list and all(isinstance(name, str) for name in coordinates)
        return tuple(coordinates) if has_names else None

    def read_points(self, slices: Slices) -> NumericCoordinate:
        """Return a row of coordinates for each of `slices`, which are a whole mode."""
        if (names := self._names) is None:
            return read_given_points(slices, self.coordinates, self.metric)
        return read_named_points(slices, names, self.metric)

    def create_factor(self, summary: ModeSummary, /) -> Factor:
        slices = summary.mode_slices
        mode_points, unit = self.read_points(slices)
        points = mode_points[summary.positions]
        if len(points) > 1 and not np.ptp(points, axis=0).any():
            raise InputError(
                f"All slices of {slices.mode_name} have the same coordinates, so they determine no "
                'range. Name other coordinates, or use "exchangeable".'
            )
        template = MaternFactor(
            nu=float(self.nu),
            metric=self.metric,
            mode_coordinates=mode_points,
            coordinate_names=self._names,
            unit=unit,
        )
        return template.with_unsorted_coordinates(points)
