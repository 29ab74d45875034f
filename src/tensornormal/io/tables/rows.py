"""Drop the rows that are not data: empty rows, units below the header, and final totals."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..request import ReadRequest
from .keys import EncodedKey, compute_missing_key_mask
from .numeric_text import NumericText, list_missing_strings
from .stacked import describe_stacked_tables, has_number
from .table import Column, Table, is_text

TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum:?", re.I)
TOTAL_TOLERANCE = 1e-3  # relative; allows for rounding in the stored numbers
MAX_INSPECTED_ROWS = 100  # bounds the search for a dropped row to quote in the note


def select_data_rows(
    table: Table, key_indices: list[int], request: ReadRequest
) -> tuple[Table, dict[int, EncodedKey]]:
    """Return `table` without the rows that are not data, and its encoded key columns by index."""
    if not len(table):
        raise InputError(f"{request.path} has a header but no rows of data.")
    with ThreadPoolExecutor() as pool:
        encoded_keys = dict(
            zip(
                key_indices,
                pool.map(EncodedKey.from_column, [table.columns[index] for index in key_indices]),
                strict=True,
            )
        )
    _reject_repeated_header(table, encoded_keys, request)
    missing_cell_masks = {
        index: compute_missing_key_mask(key.cells, request) for index, key in encoded_keys.items()
    }
    missing_key_masks = {
        index: encoded_keys[index].compute_row_mask(cell_mask)
        for index, cell_mask in missing_cell_masks.items()
        if cell_mask.any()
    }
    keep_mask = np.ones(len(table), bool)
    if missing_key_masks:
        keep_mask = ~np.any([*missing_key_masks.values()], axis=0)
        numeric_mask = _compute_numeric_row_mask(
            table.filter_rows(~keep_mask), key_indices, request
        )
        if numeric_mask.any():
            row = int(np.flatnonzero(~keep_mask)[numeric_mask.argmax()])
            if (
                numeric_mask.sum() > 1
                or keep_mask[row:].any()
                or not _has_total_label(table, row, encoded_keys)
            ):
                name = next(
                    table.names[index]
                    for index, row_mask in missing_key_masks.items()
                    if row_mask[row]
                )
                raise InputError(
                    f"The row {table.quote_row(row)} of {request.path} has numbers but no {name}. "
                    "Fill in its key, or remove it if it is a total or a comment."
                )
    elif _has_total_label(table, len(table) - 1, encoded_keys) and _is_last_row_sum(
        table, key_indices, request
    ):
        keep_mask[-1] = False
    if keep_mask.all():
        return table, encoded_keys
    dropped = table.filter_rows(~keep_mask)
    if nonempty_rows := [
        row
        for row in range(min(len(dropped), MAX_INSPECTED_ROWS))
        if any(dropped.format_cells(row))
    ]:
        suffix = " and others like it" if len(nonempty_rows) > 1 else ""
        request.notes.append(
            f"Dropped the row {dropped.quote_row(nonempty_rows[0])}{suffix}: it is not data."
        )
    return select_data_rows(table.filter_rows(keep_mask), key_indices, request)


def _reject_repeated_header(
    table: Table, encoded_keys: dict[int, EncodedKey], request: ReadRequest
) -> None:
    """Reject a row whose keys equal their column names, as the header of another table.

    The row is data if it has numbers and the header has none.
    """
    masks = []
    for index, key in encoded_keys.items():
        if not is_text(key.cells):
            return
        is_name = pc.equal(pc.utf8_trim_whitespace(key.cells), table.names[index]).fill_null(False)
        if not is_name.true_count:
            return
        masks.append(key.compute_row_mask(is_name.to_numpy(zero_copy_only=False)))
    for row in np.flatnonzero(np.all(masks, axis=0))[:1]:
        cells = table.format_cells(int(row))
        if has_number(table.names) or not has_number(cells):
            raise InputError(describe_stacked_tables(cells, request))


def _list_value_columns(table: Table, key_indices: list[int]) -> list[Column]:
    return [column for index, column in enumerate(table.columns) if index not in key_indices]


def _compute_numeric_row_mask(
    table: Table, key_indices: list[int], request: ReadRequest
) -> np.ndarray:
    """Return a mask of the rows that have a number in a column other than the keys."""
    numeric_mask = np.zeros(len(table), bool)
    for column in _list_value_columns(table, key_indices):
        if is_text(column):
            numeric_text = NumericText.from_text(column, list_missing_strings(request))
            for valid_mask in numeric_text.valid_masks.values():
                numeric_mask |= valid_mask.fill_null(False).to_numpy()
        else:
            numeric_mask |= ~column.is_null(nan_is_null=True).to_numpy()
    return numeric_mask


def _has_total_label(table: Table, row: int, encoded_keys: dict[int, EncodedKey]) -> bool:
    """Return whether `row` has a key such as "Total" that no other row has."""
    cells = table.format_cells(row)
    return any(
        TOTAL_LABEL.fullmatch(cells[index]) and (key.codes == key.codes[row]).sum() == 1
        for index, key in encoded_keys.items()
    )


def _is_last_row_sum(table: Table, key_indices: list[int], request: ReadRequest) -> bool:
    """Return whether the last row is the sum of the other rows in some column."""
    for column in _list_value_columns(table, key_indices):
        if is_text(column):
            numeric_text = NumericText.from_text(column, list_missing_strings(request))
            if numeric_text.find_invalid_row(numeric_text.inferred_mark or ".") is not None:
                continue
            column = numeric_text.normalize_numbers(numeric_text.inferred_mark or ".")
        elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            continue
        numbers = column.cast("f8", safe=False).to_numpy()
        if len(numbers) > 2 and np.isclose(
            np.nansum(numbers[:-1]), numbers[-1], rtol=TOTAL_TOLERANCE, atol=0
        ):
            return True
    return False
