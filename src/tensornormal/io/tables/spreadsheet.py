"""Read Excel and OpenDocument workbooks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xarray
from python_calamine import CalamineWorkbook

from ...errors import InputError
from ...messages import Message
from ..candidates import Candidates, TableCandidate
from ..request import VALUE_OPTION, ReadRequest
from .formulas import find_uncomputed_formulas
from .keys import MAX_EXACT_INTEGER
from .pivot import pivot_table
from .table import (
    MAX_HEADER_SEARCH_ROWS,
    Column,
    Table,
    find_column_index,
    find_key_indices,
    is_matrix,
    normalize_column_names,
    score_header,
)

# Spreadsheets keep this many significant digits, so a label with more is a rounded 64-bit integer.
SPREADSHEET_DIGITS = 15
UINT64_RANGE = 2**64


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    candidates: Candidates = {}
    with request.path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    supports_merged_cells = request.path.suffix.lower() != ".ods"
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merged_cells)
        if rows := sheet.to_python():
            leading_rows = [[*map(_format_cell, row)] for row in rows[:MAX_HEADER_SEARCH_ROWS]]
            header_index = max(
                range(len(leading_rows)),
                key=lambda index: score_header(leading_rows[index], request),
            )
            names = normalize_column_names(leading_rows[header_index])
            columns = [*request.dims, *names[1:]] if is_matrix(names, request) else names
            candidates[name] = TableCandidate(
                columns, partial(_load_table, names, sheet, rows, header_index)
            )
    yield candidates


def _load_table(
    names: list[str], sheet: Any, rows: list[Any], header_index: int, request: ReadRequest
) -> xarray.DataArray:
    key_indices = set(find_key_indices(names, request))
    if header_index:
        request.notes.append("The rows above the header were skipped.")
    row_offset, column_offset = sheet.start
    selected_indices = key_indices | {
        find_column_index(name, names, VALUE_OPTION, request) for name in request.values
    }
    for address, row_index, column_index in find_uncomputed_formulas(request.path, sheet.name):
        if row_index - row_offset >= header_index and (
            not request.values or column_index - column_offset in selected_indices
        ):
            raise InputError(
                Message(
                    f"The formula in cell {sheet.name}!{address} of {request.path} has no stored "
                    "value. Open and save the workbook in a spreadsheet program to compute it, "
                    "or choose other columns with ",
                    VALUE_OPTION,
                    ".",
                )
            )
    # A merged key cell applies to every row that it spans.
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges or ():
        if column - column_offset in key_indices and first_row - row_offset > header_index:
            for row in rows[first_row - row_offset + 1 : last_row - row_offset + 1]:
                row[column - column_offset] = rows[first_row - row_offset][column - column_offset]
    body = rows[header_index + 1 :]
    columns = [
        _convert_column([row[index] for row in body], index in key_indices)
        for index in range(len(names))
    ]
    labels = {*rows[header_index], *(row[index] for row in body for index in key_indices)}
    for number in (label for label in labels if type(label) is float):
        has_excess_digits = float(f"{number:.{SPREADSHEET_DIGITS}g}") != number
        if MAX_EXACT_INTEGER <= abs(number) < UINT64_RANGE and has_excess_digits:
            raise InputError(
                f"The label {number:.0f} in {request.path} has more digits than a numeric cell "
                "holds exactly. Store the identifiers as text."
            )
    numeric_labels = {
        _format_cell(label): _format_unambiguously(label) for label in filter(_has_fraction, labels)
    }
    return pivot_table(Table(names, columns, numeric_labels=numeric_labels), request)


def _convert_column(cells: Sequence[Any], is_key: bool) -> Column:
    if all(type(cell) in (int, float) or cell == "" for cell in cells):
        numbers = [None if cell == "" else cell for cell in cells]
        is_integer_key = is_key and all(_is_exact_integer(number or 0) for number in numbers)
        return pa.chunked_array([numbers], pa.float64()).cast("i8" if is_integer_key else "f8")
    return pa.chunked_array(
        [[*map(_format_cell if is_key else _format_unambiguously, cells)]], pa.string()
    )


def _format_unambiguously(cell: Any) -> str:
    """Format 1.234 as 1234e-3, which has the same value under either decimal mark."""
    if not _has_fraction(cell):
        return _format_cell(cell)
    integer_digits, _, fraction_digits = np.format_float_positional(cell).partition(".")
    return f"{integer_digits}{fraction_digits}e-{len(fraction_digits)}"


def _is_exact_integer(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) < MAX_EXACT_INTEGER and cell == int(cell)


def _has_fraction(cell: Any) -> bool:
    return type(cell) is float and not _is_exact_integer(cell)


def _format_cell(cell: Any) -> str:
    return str(int(cell) if _is_exact_integer(cell) else cell)
