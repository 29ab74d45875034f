"""Read and validate the points on which a kernel is evaluated: one for each slice of a mode."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...data.coordinates import NumericCoordinate, Slices, convert_to_numbers
from ...data.labels import get_indexes, resolve_index
from ...errors import InputError
from ...linalg import to_numpy
from .kernel import HAVERSINE

MAX_LATITUDE, MAX_LONGITUDE = 90, 360


def read_named_points(slices: Slices, names: Sequence[Hashable], metric: str) -> NumericCoordinate:
    """Return a row of the coordinates `names` for each slice; with no names, of its label."""
    columns = [convert_to_numbers(slices.get_index(name)) for name in names]
    descriptions = [f"The coordinate {name!r}" for name in names]
    return _stack_columns(
        columns or [slices.read_labels()], descriptions or ["The label"], slices, metric
    )


def read_given_points(slices: Slices, source: Any, metric: str) -> NumericCoordinate:
    """Return the rows of the array `source`, in the order of the labels if both have some."""
    import pandas

    subject, size = "The coordinates of Matern", len(slices.indices)
    try:
        values = source if hasattr(source, "iloc") else np.asanyarray(to_numpy(source))
        table = pandas.DataFrame(values)
    except ValueError:
        table = pandas.DataFrame()
    if len(table) != size or table.empty:
        raise InputError(
            f"{subject} must be names, or an array with a value or a row for each of the {size} "
            f"slices of {slices.mode_name}, but the {type(source).__name__} has another shape."
        )
    if (indexes := get_indexes(source)) and indexes[0] is not None:
        labels = resolve_index(indexes[0], slices.get_index(), subject)
        order = slices.frame.match_labels(slices.mode, labels, subject, "The data")
        table = table if order is None else table.take(order)
    columns = [convert_to_numbers(pandas.Index(column)) for _, column in table.items()]
    descriptions = [f"The coordinate in column {name!r}" for name in table.columns]
    return _stack_columns(columns, descriptions, slices, metric)


def _stack_columns(
    columns: Sequence[NumericCoordinate | None],
    descriptions: Sequence[str],
    slices: Slices,
    metric: str,
) -> NumericCoordinate:
    values, units = [], set()
    for column, description in zip(columns, descriptions, strict=True):
        if column is None:
            raise InputError(
                f"{description} of {slices.mode_name} is neither a number nor a date. Pass the "
                "names of numeric coordinates to Matern, as in coordinates=['x', 'y']."
            )
        if len(invalid_indices := np.flatnonzero(~np.isfinite(column.values))):
            raise InputError(
                f"{description} is missing or infinite for {slices.format_slices(invalid_indices)}."
                " Give each slice a finite coordinate, or drop it."
            )
        values.append(column.values)
        units.add(column.unit)
    if len(units) > 1:
        raise InputError(
            f"The coordinates of {slices.mode_name} mix dates and numbers, which have no common "
            "unit of distance. Convert them to numbers in one unit."
        )
    points = NumericCoordinate(np.stack(values, axis=-1), units.pop())
    return _check_sphere(points, descriptions, slices) if metric == HAVERSINE else points


def _check_sphere(
    points: NumericCoordinate, descriptions: Sequence[str], slices: Slices
) -> NumericCoordinate:
    requirement = f'metric="{HAVERSINE}" needs two coordinates in degrees: latitude, then longitude'
    if points.unit or points.values.shape[1] != 2:
        raise InputError(f"{requirement}. Pass them as in coordinates=['lat', 'lon'].")
    for values, limit, description in zip(
        points.values.T, (MAX_LATITUDE, MAX_LONGITUDE), descriptions, strict=True
    ):
        if len(invalid_indices := np.flatnonzero(abs(values) > limit)):
            raise InputError(
                f"{description} is outside -{limit} to {limit} for "
                f"{slices.format_slices(invalid_indices)}; {requirement}."
            )
    return points._replace(unit="km")
