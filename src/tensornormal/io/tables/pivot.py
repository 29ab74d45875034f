"""Pivot a table to an array, in which the keys of each row give its index."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray

from ...errors import InputError
from ...messages import Message
from ...naming import AxisNames, format_count, format_list
from ..candidates import MAX_CELLS
from ..request import DIMS_OPTION, VALUE_OPTION, ReadRequest, find_name_indices, format_choices
from .keys import Axis, index_labels, join_axes, parse_labels
from .measurements import extract_measurements
from .positions import extract_positions
from .rows import select_data_rows
from .table import Table, find_column_index, find_key_groups, find_key_indices, is_matrix

# An array larger than `MAX_SPARSE_CELLS` may have at most `MAX_CELLS_PER_VALUE` cells for each
# value in the table. A sparser one usually means that `dims` names a column that is not a key.
MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE = 10_000_000, 20
SCATTER_BLOCK_SIZE = 1 << 16  # rows for each task; its indices fit in the CPU cache


def pivot_table(table: Table, request: ReadRequest) -> xarray.DataArray:
    """Return an array with one axis for each of `dims`, plus one for several measurements."""
    key_groups = find_key_groups(table.names, request)
    key_indices = find_key_indices(table.names, request)
    if len(set(key_indices)) < len(key_indices):
        raise InputError(Message(DIMS_OPTION, f" names a column twice: {request.dims}."))
    table, encoded_keys = select_data_rows(table, key_indices, request)
    axes = []
    for dim, group in zip(request.dims, key_groups, strict=False):
        key_axes = []
        for index in group:
            name = dim if len(group) == 1 else table.names[index]
            parsed_labels = parse_labels(
                encoded_keys[index].cells, f"column {name!r}", table, request
            )
            key_axes.append(Axis.from_key(name, encoded_keys[index], parsed_labels))
        axes.append(key_axes[0] if len(key_axes) == 1 else join_axes(key_axes, dim, request))
    columns = extract_measurements(table, key_indices, request)
    column_dim = request.dims[1] if is_matrix(table.names, request) else None
    headers = _parse_headers(list(columns), column_dim, table, request)
    axes, cells = _build_cells(axes, [columns[name] for name in headers.values()], table, request)
    coords = {axis.name: _convert_to_coordinate(axis.labels) for axis in axes}
    shape = [len(axis.labels) for axis in axes]
    if missing_count := len(cells) - len(table):
        request.notes.append(
            f"The table has no row for {missing_count:,} of the {len(cells):,} combinations of "
            "keys; they are missing cells."
        )
    positions = {}
    if request.values:
        used_indices = key_indices + [
            find_column_index(name, table.names, VALUE_OPTION, request) for name in request.values
        ]
        used_names = [*coords, *(table.names[index] for index in used_indices)]
        positions = extract_positions(table, axes, used_names, request)
    if len(columns) == 1 and not column_dim:
        name = next(iter(columns))
        return xarray.DataArray(cells.reshape(shape), coords | positions, list(coords), name)
    dim = column_dim or "variable"
    while dim in coords:
        dim += "_"
    if column_dim:
        request.notes.append(f"Read a matrix with {axes[0].name} in rows and {dim} in columns.")
        request.positional_dims += [
            dim for dim in request.dims if not find_name_indices(dim, table.names)
        ]
    elif not request.values:
        request.notes.append(
            Message(
                f"The axis {dim} consists of the columns {format_choices(columns)}. ",
                VALUE_OPTION,
                " selects among them.",
            )
        )
    coords[dim] = _convert_to_coordinate(pd.Index(list(headers)).to_numpy())
    return xarray.DataArray(cells.reshape(*shape, -1), coords | positions, list(coords))


def _convert_to_coordinate(labels: Any) -> Any:
    return labels.astype(str) if labels.dtype.kind == "O" else labels


def _parse_headers(
    names: list[str], dim: str | None, table: Table, request: ReadRequest
) -> dict[Any, str]:
    """Map each parsed label to its column name. Numbers, dates and times are sorted."""
    if len(names) == 1 and not dim:
        return {names[0]: names[0]}
    source = f"the header ({dim})" if dim else "the header"
    indices, labels = index_labels(parse_labels(pa.array(names), source, table, request), dim or "")
    if len(labels) < len(names):
        duplicate_mask = pd.Index(indices).duplicated(keep=False)
        raise InputError(
            f"The columns {format_choices(np.array(names)[duplicate_mask])} have the same label. "
            "Rename them."
        )
    return {label: names[index] for label, index in zip(labels, indices.argsort(), strict=True)}


def _build_cells(
    axes: list[Axis], columns: list[Any], table: Table, request: ReadRequest
) -> tuple[list[Axis], Any]:
    """Return the axes and the cells, merging label variants unless that duplicates keys."""
    merged_axes, variants = zip(*(axis.merge_label_variants() for axis in axes), strict=True)
    variant_list = format_list(label for labels in variants for label in labels)
    if variant_list and (cells := _scatter_rows(list(merged_axes), columns, request)) is not None:
        request.notes.append(f"Merged {variant_list} with the same labels in another spelling.")
        return list(merged_axes), cells
    if (cells := _scatter_rows(axes, columns, request)) is None:
        raise InputError(_describe_duplicate_keys(axes, table, request))
    if variant_list:
        request.notes.append(
            f"Kept {variant_list} separate from the same labels in another spelling, as both "
            "occur with the same other keys."
        )
    return axes, cells


def _scatter_rows(axes: list[Axis], columns: list[Any], request: ReadRequest) -> Any:
    """Return one row of cells for each combination of keys, or None if keys are duplicated."""
    row_count, combination_count = len(columns[0]), prod(len(axis.labels) for axis in axes)
    _check_array_size(axes, combination_count * len(columns), row_count * len(columns), request)
    cells = np.empty(
        (combination_count, len(columns)), np.result_type(*{column.dtype for column in columns})
    )
    filled_mask, offsets = np.zeros(combination_count, bool), _compute_offsets(axes)

    def scatter_block(start: int) -> None:
        block = slice(start, start + SCATTER_BLOCK_SIZE)
        flat_indices = _compute_flat_indices(axes, offsets, block)
        filled_mask[flat_indices] = True
        for index, column in enumerate(columns):
            cells[:, index][flat_indices] = column[block]

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(scatter_block, range(0, row_count, SCATTER_BLOCK_SIZE)))
    if np.count_nonzero(filled_mask) < row_count:
        return None
    if row_count < combination_count:
        cells[~filled_mask] = np.nan
    return cells


def _compute_offsets(axes: list[Axis]) -> list[Any]:
    """Return, for each axis, each code's contribution to the C-order flat index."""
    sizes = [len(axis.labels) for axis in axes]
    return [axis.index_by_code * prod(sizes[index + 1 :]) for index, axis in enumerate(axes)]


def _compute_flat_indices(axes: list[Axis], offsets: list[Any], rows: slice) -> Any:
    flat_indices = offsets[0].take(axes[0].codes[rows])
    for axis, offset in zip(axes[1:], offsets[1:], strict=True):
        flat_indices += offset.take(axis.codes[rows])
    return flat_indices


def _check_array_size(
    axes: list[Axis], cell_count: int, value_count: int, request: ReadRequest
) -> None:
    if cell_count > min(MAX_CELLS, max(MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE * value_count)):
        sizes = " x ".join(f"{axis.name} {len(axis.labels):,}" for axis in axes)
        raise InputError(
            Message(
                f"The keys of {request.path} ({sizes}) would make an array of {cell_count:,} "
                f"cells for {format_count(value_count, 'value')}, which is too large. The limit "
                f"is {MAX_SPARSE_CELLS:,} cells, or {MAX_CELLS_PER_VALUE} for each value up to "
                f"{MAX_CELLS:,}. Check that ",
                DIMS_OPTION,
                " names no measurement or row number.",
            )
        )


def _describe_duplicate_keys(axes: list[Axis], table: Table, request: ReadRequest) -> Message:
    flat_indices = _compute_flat_indices(axes, _compute_offsets(axes), slice(None))
    duplicate_indices = pd.unique(flat_indices[pd.Index(flat_indices).duplicated()])
    names = AxisNames([axis.name for axis in axes], [pd.Index(axis.labels) for axis in axes])
    indices = np.transpose(np.unravel_index(duplicate_indices, [len(axis.labels) for axis in axes]))
    return Message(
        f"{request.path} has duplicate keys: more than one row is at "
        f"{names.format_cells(indices)}. "
        "Remove the duplicates, or add the column that distinguishes them to ",
        DIMS_OPTION,
        f". The columns are {format_choices(table.names)}.",
    )
