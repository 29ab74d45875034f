"""Select the measurement columns of a table, and parse their numbers."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...messages import Message
from ..request import DIMS_OPTION, MISSING_OPTION, VALUE_OPTION, ReadRequest, format_choices
from .dates import is_date
from .numeric_text import SAMPLE_ROW_COUNT, NumericText, list_missing_strings, resolve_decimal_mark
from .table import Column, Table, find_column_index, is_matrix, is_text

ROW_COUNTER_NAME = re.compile(r"(row[ _.]?)?(no\.?|nr\.?|#|id|number)|row|index|obs|record", re.I)
PLACEHOLDER_NAME = re.compile(r"column \d+|row\.names|Unnamed: \d+|__index_level_\d+__")
# Such as (1.5), 1.5-, <0.5 or 12%: reported as an invalid measurement, not dropped as text.
ANNOTATED_NUMBER = r"^[(<>$€£ -]*\d+(?:,\d+)*(?:\.\d+)?[)%€ -]*$"
NUMERIC_TYPE_PREDICATES = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
MIN_NUMERIC_FRACTION = 0.5  # of nonmissing cells; a column with fewer numbers is dropped as text


def extract_measurements(
    table: Table, key_indices: list[int], request: ReadRequest
) -> dict[str, Any]:
    """Return the columns in `request.values`, or by default the numeric ones, by name."""
    if not request.values:
        return _select_default_measurements(table, key_indices, request)
    indices = [
        find_column_index(name, table.names, VALUE_OPTION, request) for name in request.values
    ]
    for name, index in zip(request.values, indices, strict=True):
        if index in key_indices or indices.count(index) > 1:
            raise InputError(
                Message(
                    f"The column {name!r} is named twice in ",
                    DIMS_OPTION,
                    " and ",
                    VALUE_OPTION,
                    ".",
                )
            )
    return {
        name: parse_column(table, index, request)
        for name, index in zip(request.values, indices, strict=True)
    }


def _select_default_measurements(
    table: Table, key_indices: list[int], request: ReadRequest
) -> dict[str, Any]:
    other_indices = [index for index in range(len(table.names)) if index not in key_indices]
    drop_reasons = {index: _find_drop_reason(table, index, request) for index in other_indices}
    if has_matrix_layout := is_matrix(table.names, request):  # drop only empty, unnamed columns
        drop_reasons = {
            index: reason
            if reason == "empty" and PLACEHOLDER_NAME.fullmatch(table.names[index])
            else None
            for index, reason in drop_reasons.items()
        }
    numbers_by_index = {
        index: parse_column(table, index, request)
        for index in other_indices
        if not drop_reasons[index]
    }
    for index in list(numbers_by_index):
        if (
            len(numbers_by_index) > 1
            and not has_matrix_layout
            and _is_row_counter(numbers_by_index[index], table.names[index], index)
        ):
            drop_reasons[index] = "a row counter"
            del numbers_by_index[index]
    dropped_columns = format_choices(
        f"{table.names[index]} ({reason})"
        for index, reason in drop_reasons.items()
        if reason and not (reason == "empty" and PLACEHOLDER_NAME.fullmatch(table.names[index]))
    )
    if not numbers_by_index:
        raise InputError(
            Message(
                f"{request.path} has no column of numbers other than the keys",
                f", only {dropped_columns}" if dropped_columns else "",
                ". Check ",
                DIMS_OPTION,
                ", or name the column with ",
                VALUE_OPTION,
                ".",
            )
        )
    if dropped_columns:
        request.notes.append(f"Dropped columns: {dropped_columns}.")
    names = [table.names[index] for index in numbers_by_index]
    if len(set(names)) < len(names):
        duplicate_name = next(name for name in names if names.count(name) > 1)
        raise InputError(
            f"{request.path} has several columns named {duplicate_name!r}. Rename them."
        )
    return dict(zip(names, numbers_by_index.values(), strict=True))


def _find_drop_reason(table: Table, index: int, request: ReadRequest) -> str | None:
    """Return why column `index` is not a measurement, or None if it is one.

    A column of mostly numbers is a measurement, so that its invalid cells are reported.
    """
    name, column = table.names[index], table.columns[index]
    nonmissing_count = len(column) - column.null_count
    if is_text(column):
        numeric_text = NumericText.from_text(
            column[:SAMPLE_ROW_COUNT], list_missing_strings(request)
        )
        if _count_numeric_cells(numeric_text) or not numeric_text.nonmissing_count:
            numeric_text = NumericText.from_text(column, list_missing_strings(request))
        nonmissing_count = numeric_text.nonmissing_count
        if _count_numeric_cells(numeric_text) < MIN_NUMERIC_FRACTION * nonmissing_count:
            return "text"
    elif nonmissing_count and not any(
        has_type(column.type) for has_type in NUMERIC_TYPE_PREDICATES
    ):
        return "not numbers"
    # An empty column whose header is a number or a date is a missing slice, so it is kept.
    if not nonmissing_count and not (
        is_date(name) or NumericText.from_text(pa.array([name])).number_count
    ):
        return "empty"
    return "no name" if PLACEHOLDER_NAME.fullmatch(name) else None


def _count_numeric_cells(numeric_text: NumericText) -> int:
    if numeric_text.number_count == numeric_text.nonmissing_count:
        return numeric_text.number_count
    is_annotated = pc.match_substring_regex(numeric_text.cells, ANNOTATED_NUMBER)
    return pc.sum(pc.or_(is_annotated, pc.or_(*numeric_text.valid_masks.values()))).as_py()


def _is_row_counter(numbers: Any, name: str, index: int) -> bool:
    has_counter_name = ROW_COUNTER_NAME.fullmatch(name) is not None
    if not (has_counter_name or index == 0) or (numbers != numbers.round()).any():
        return False
    if has_counter_name and (np.diff(numbers) > 0).all():
        return True
    ordered = np.sort(numbers) if has_counter_name else numbers
    return len(ordered) > 2 and ordered[0] in (0, 1) and bool((np.diff(ordered) == 1).all())


def parse_column(table: Table, index: int, request: ReadRequest) -> Any:
    column: Column = table.columns[index]
    name = f"column {table.names[index]!r}"
    if is_text(column):
        numeric_text = NumericText.from_text(column, list_missing_strings(request))
        mark = resolve_decimal_mark(numeric_text, name, table, request)
        if (row := numeric_text.find_invalid_row(mark)) is not None:
            raise InputError(
                Message(
                    f"{table.format_cells(row)[index]!r} in {name} of {request.path} is not a "
                    f"number with a decimal {'point' if mark == '.' else 'comma'}; its row is "
                    f"{table.quote_row(row)}. Correct it, declare it as a missing-value code with ",
                    MISSING_OPTION,
                    ", or choose other columns with ",
                    VALUE_OPTION,
                    ".",
                )
            )
        column = numeric_text.normalize_numbers(mark)
    elif pa.types.is_temporal(column.type):
        raise InputError(
            Message(
                f"The {name} of {request.path} holds times, not numbers. Check ", VALUE_OPTION, "."
            )
        )
    # Keep float32: the tolerance for exact linear dependence in a fit depends on the dtype.
    return column.cast("f4" if column.type == pa.float32() else "f8", safe=False).to_numpy()
