"""Read a delimited file that differs from an earlier one only in its measurements.

Detecting the layout and parsing the labels cost far more than parsing the numbers of a small file.
A template holds their result: the position in the table of each cell of the array.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xarray

from ...errors import InputError
from ..request import VALUE_OPTION, ReadRequest
from .delimited import (
    Layout,
    build_table,
    detect_layout,
    infer_column_types,
    read_columns,
    read_lines,
)
from .measurements import extract_measurements
from .numeric_text import SAMPLE_ROW_COUNT
from .pivot import pivot_table
from .table import find_column_index, find_key_indices

READ_ERRORS = InputError, OSError, pa.ArrowException
# Added to the positions, so that no column of them resembles a row counter.
POSITION_OFFSET = 0.5


@dataclass(frozen=True)
class Template:
    """The layout of a file, and the cells that another file must share with it.

    Attributes:
        header_line: The text of the header. The lines above it may differ.
        fixed_columns: By index, the keys and any column that was dropped automatically.
        positions: For each cell of the array, its index in the concatenated `value_indices`
            columns, or -1 if the table has no row for it.
    """

    request: ReadRequest
    layout: Layout
    header_line: str
    types: list[Any]
    decimal_mark: str | None
    fixed_columns: dict[int, Any]
    value_indices: list[int]
    positions: Any

    def read_values(self, path: Path) -> Any:
        """Return the array in `path`, or None if the file does not match the template."""
        request, line_count = replace(self.request, path=path), self.layout.skipped_line_count
        try:
            if read_lines(request, line_count)[line_count - 1 :] != [self.header_line]:
                return None
            columns = read_columns(self.layout, self.types, self.decimal_mark, request)
        except READ_ERRORS:
            return None
        if not all(columns[index].equals(fixed) for index, fixed in self.fixed_columns.items()):
            return None
        chunks = [chunk for index in self.value_indices for chunk in columns[index].chunks]
        values = pa.concat_arrays(chunks).to_numpy(zero_copy_only=False)
        cells = np.append(values, np.nan)[self.positions]
        # A row that was empty in the template's file may have numbers in this one.
        return cells if np.isfinite(cells).sum() == np.isfinite(values).sum() else None


def build_template(request: ReadRequest, array: xarray.DataArray) -> Template | None:
    """Return a template that reproduces `array`, the result of `request`, or None."""
    try:
        template = _trace_positions(replace(request, notes=[], positional_dims=[]), array)
    except READ_ERRORS:
        return None
    values = template.read_values(request.path) if template else None
    is_exact = values is not None and np.array_equal(values, array.values, equal_nan=True)
    return template if is_exact else None


def _trace_positions(request: ReadRequest, array: xarray.DataArray) -> Template | None:
    """Pivot the table with each number replaced by its position."""
    lines = read_lines(request, SAMPLE_ROW_COUNT)
    layout = detect_layout(lines, request)
    types, mark = infer_column_types(layout, request)
    key_indices = find_key_indices(layout.names, request)
    table = build_table(layout, read_columns(layout, types, mark, request), mark)
    value_indices = [
        find_column_index(name, layout.names, VALUE_OPTION, request)
        for name in extract_measurements(table, key_indices, request)
    ]
    columns, row_count = list(table.columns), len(table)
    is_empty_row = columns[key_indices[0]].cast(pa.string()).to_numpy() == ""
    for rank, index in enumerate(value_indices):
        positions = np.arange(row_count) + (rank * row_count + POSITION_OFFSET)
        columns[index] = pa.chunked_array([pa.array(positions, mask=is_empty_row)])
    traced = pivot_table(replace(table, columns=columns), request)
    if not traced.coords.equals(array.coords):
        return None
    # Without a known mark, 1.234 beside semicolons is ambiguous, and must not be parsed.
    number_type = pa.float64() if mark or not table.is_point_ambiguous else pa.int64()
    types = [number_type if index in value_indices else pa.string() for index in range(len(types))]
    columns = read_columns(layout, types, mark, request)
    other_indices = set(range(len(types))) - set(value_indices)
    return Template(
        request,
        layout,
        lines[layout.skipped_line_count - 1],
        types,
        mark,
        {index: columns[index] for index in (key_indices if request.values else other_indices)},
        value_indices,
        np.nan_to_num(traced.values, nan=-1).astype(np.intp),
    )
