"""Keep the columns of a long table that give the position of a key, such as a station."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import InputError
from ..request import ReadRequest
from .keys import Axis
from .measurements import parse_column
from .table import Table

POSITION_NAME = re.compile(r"lat(itude)?|lon(g|gitude)?|lng|[xyz]|easting|northing", re.I)


def extract_positions(
    table: Table, axes: list[Axis], used_names: list[str], request: ReadRequest
) -> dict[str, tuple[str, Any]]:
    """Return as coordinates the unused position columns that have one value for each key."""
    coords = {}
    for index, name in enumerate(table.names):
        if name in used_names or not POSITION_NAME.fullmatch(name):
            continue
        with suppress(InputError):  # the column holds no numbers
            values = np.asarray(parse_column(table, index, request), float)
            is_given = ~np.isnan(values)
            for axis in axes:
                indices = axis.index_by_code[axis.codes][is_given]
                positions = np.full(len(axis.labels), np.nan)
                positions[indices] = values[is_given]
                if is_given.any() and np.array_equal(positions[indices], values[is_given]):
                    coords[name] = axis.name, positions
                    request.notes.append(f"The column {name!r} is a coordinate of {axis.name}.")
                    break
    return coords
