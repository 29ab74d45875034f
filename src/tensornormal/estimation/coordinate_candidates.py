"""The structures that "auto" considers because of a mode's coordinates."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..covariance.factors.ar1 import AR1
from ..covariance.factors.autoregression import AR
from ..covariance.factors.base import Factor, FactorSpec, ModeSummary
from ..covariance.factors.kernel import EUCLIDEAN, HAVERSINE
from ..covariance.factors.matern_spec import LATITUDE_NAMES, LONGITUDE_NAMES, Matern
from ..data.coordinates import Slices, is_even
from ..errors import InputError
from ..linalg import Array

# On a shorter mode, two parameters save little beside a dense factor.
MIN_SIZE = 8
# A spatial kernel has a cubic cost, like the dense factors that are always considered up to here.
MAX_SPATIAL_SIZE = 300
# On a sparser grid, most slices have no neighbor that would determine a second coefficient.
MAX_STEPS_PER_SLICE = 2
# For each metric, the usual names of a first and of a second coordinate.
SPATIAL_NAMES = {
    HAVERSINE: (LATITUDE_NAMES, LONGITUDE_NAMES),
    EUCLIDEAN: (("x", "easting"), ("y", "northing")),
}


class IndexAR1:
    """AR(1) whose lags count slices, whatever their labels."""

    name, is_dense, has_variances = AR1.name, False, False

    def create_factor(self, summary: ModeSummary, /) -> Factor:
        return AR1(summary.positions, 0.0, summary.mode_slices.indices)


def is_geometric(slices: Slices) -> bool:
    """Return whether the labels are evenly spaced only on a log scale, like a dilution series."""
    coordinate = None if slices.get_index() is None else slices.read_labels()
    if coordinate is None or coordinate.unit or not (coordinate.values > 0).all():
        return False
    values = coordinate.values
    return is_even(abs(np.diff(np.log(values)))) and not is_even(abs(np.diff(values)))


def list_coordinate_structures(
    slices: Slices, indices: Array, is_ordered: bool
) -> list[FactorSpec]:
    """Return the structures that suit the coordinates of the mode `slices`.

    Args:
        indices: The slices that get a factor.
        is_ordered: Whether the mode's labels, if any, are monotonic numbers or dates.
    """
    if not slices.frame.is_labeled or len(indices) < MIN_SIZE:
        return []
    if spatial_kernel := next(_generate_spatial_kernels(slices, indices), None):
        return [spatial_kernel]
    if not is_ordered or slices.get_index() is None:
        return []
    steps = slices.count_steps()
    is_dense_grid = steps is not None and np.ptp(steps[indices]) < MAX_STEPS_PER_SLICE * len(
        indices
    )
    return [AR(2) if is_dense_grid else Matern()]


def _generate_spatial_kernels(slices: Slices, indices: Array) -> Iterator[Matern]:
    """Yield a kernel for each pair of coordinates that has the usual names and usable values."""
    names = {str(name).lower(): name for name in slices.list_coordinate_names()}
    for metric, aliases in SPATIAL_NAMES.items() if len(indices) <= MAX_SPATIAL_SIZE else ():
        pair = [next((names[alias] for alias in each if alias in names), None) for each in aliases]
        if None not in pair:
            kernel = Matern(coordinates=pair, metric=metric)
            with suppress(InputError):
                if np.ptp(kernel.read_points(slices).values[indices], axis=0).any():
                    yield kernel
