"""The intermediate representation of every table format: named Arrow columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from ...errors import InputError
from ...messages import Message
from ..candidates import match_key_columns, split_key_names
from ..request import (
    DIMS_OPTION,
    VALUE_OPTION,
    ReadRequest,
    find_name_indices,
    format_choices,
    normalize_text,
)

Column = Any  # a `pyarrow.ChunkedArray`
MAX_HEADER_SEARCH_ROWS = 100  # allows for a title and metadata above the header
MAX_ROW_TEXT_LENGTH = 120  # characters of a row that a message quotes
ROW_NAMES = "row.names"
EMPTY_CORNER_NAMES = "column 1", ROW_NAMES
NUMBER_PREFIX = re.compile(r"\s*[-+]?[.,]?\d")


@dataclass(frozen=True)
class Table:
    """Columns and their names.

    Attributes:
        decimal_mark: The decimal mark that the file is known to use.
        is_point_ambiguous: Whether 1.234 is as likely to mean 1234, as when ";" is the separator.
        numeric_labels: For the text of each header or key cell that the file stores as a number,
            a representation that does not depend on the decimal mark.
    """

    names: list[str]
    columns: list[Column]
    decimal_mark: str | None = None
    is_point_ambiguous: bool = False
    numeric_labels: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0])

    def format_cells(self, row: int) -> list[str]:
        cells = (column[row].as_py() for column in self.columns)
        return ["" if cell is None else normalize_text(str(cell)) for cell in cells]

    def quote_row(self, row: int) -> str:
        """Quote the cells of `row`; empty lines and titles make its line number unreliable."""
        return repr(", ".join(self.format_cells(row))[:MAX_ROW_TEXT_LENGTH])

    def filter_rows(self, row_mask: Any) -> Self:
        return replace(self, columns=[column.filter(row_mask) for column in self.columns])


def normalize_column_names(header: Sequence[str]) -> list[str]:
    """Return the normalized cells of `header`, with "column N" for an empty one."""
    return [normalize_text(cell) or f"column {number}" for number, cell in enumerate(header, 1)]


def score_header(row: Sequence[str], request: ReadRequest) -> tuple[int, int]:
    """Score `row` as a header: its count of key columns, then its count of nonempty cells.

    The first cell is not counted, since it is empty in the header of a matrix.
    """
    key_count = sum(match_key_columns(request.dims, normalize_column_names(row)))
    return key_count, sum(map(bool, map(str.strip, row[1:])))


def is_matrix(names: Sequence[str], request: ReadRequest) -> bool:
    """Return whether `dims` names the rows and the columns of a matrix.

    Its corner cell is empty or, if its headers are numbers, may hold the name of the rows.
    """
    if len(request.dims) != 2 or len(names) < 2:
        return False
    if names[0] in EMPTY_CORNER_NAMES:
        return not any(match_key_columns(request.dims, names))
    return (
        find_name_indices(request.dims[0], names) == [0]
        and _has_numeric_headers(names)
        and not any(match_key_columns(request.dims[1:], names))
    )


def _has_numeric_headers(names: Sequence[str]) -> bool:
    """Return whether numbers follow the corner cell. A separator may end the row."""
    headers = names[1:-1] if names[-1] == f"column {len(names)}" else names[1:]
    return len(headers) > 1 and all(map(NUMBER_PREFIX.match, headers))


def _describe_matrix_usage(names: Sequence[str]) -> str:
    """Return how to read the file as a matrix, if its header resembles that of one."""
    if not _has_numeric_headers(names):
        return ""
    if names[0] in EMPTY_CORNER_NAMES:
        return " A matrix takes two names, for its rows and its columns."
    if NUMBER_PREFIX.match(names[0]):
        return " A matrix needs a header with an empty corner cell, and a label for every column."
    return f" If it is a matrix, name its rows {names[0]!r} after its corner cell, or clear that."


def find_column_index(name: str, names: list[str], option: Message, request: ReadRequest) -> int:
    """Return the index of the only column `name`, which the user passed in `option`."""
    indices = find_name_indices(name, names)
    if len(indices) > 1:
        raise InputError(f"{request.path} has {len(indices)} columns named {name!r}. Rename them.")
    if not indices:
        raise InputError(
            Message(
                f"{request.path} has no column {name!r}. Choose ",
                option,
                f" from {format_choices(names)}.",
                _describe_matrix_usage(names) if option is DIMS_OPTION else "",
            )
        )
    return indices[0]


def find_key_groups(names: list[str], request: ReadRequest) -> list[list[int]]:
    """Return the indices of the key columns of each axis in `request.dims`."""
    if not request.dims and names[0] in EMPTY_CORNER_NAMES and _has_numeric_headers(names):
        raise InputError(
            Message(
                f"{request.path} is a matrix, whose rows and columns have no names. Name them "
                "with ",
                DIMS_OPTION,
                ", such as emission and excitation. With one file for each sample, the name of the "
                "samples comes first.",
            )
        )
    if not request.dims:
        raise InputError(
            Message(
                f"{request.path} is a table with the columns {format_choices(names)}. Name the key "
                "columns, which identify a row, with ",
                DIMS_OPTION,
                ", and the measurement columns with ",
                VALUE_OPTION,
                ".",
            )
        )
    if is_matrix(names, request):
        return [[0]]
    return [
        [
            find_column_index(key_name, names, DIMS_OPTION, request)
            for key_name in split_key_names(dim, names)
        ]
        for dim in request.dims
    ]


def find_key_indices(names: list[str], request: ReadRequest) -> list[int]:
    """Return the indices of all key columns, in the order of `request.dims`."""
    return [index for group in find_key_groups(names, request) for index in group]


def is_text(column: Column) -> bool:
    value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return bool(pa.types.is_string(value_type) or pa.types.is_large_string(value_type))
