"""Detect several tables stacked in one file."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ..candidates import match_key_columns
from ..request import ReadRequest
from .table import MAX_ROW_TEXT_LENGTH, NUMBER_PREFIX, is_matrix, normalize_column_names


def describe_stacked_tables(header: Sequence[str], request: ReadRequest) -> str:
    return (
        f"{request.path} holds several tables: the row "
        f"{', '.join(header)[:MAX_ROW_TEXT_LENGTH]!r} is another header. Save each table in its "
        "own file, or merge them under one header with a key column that identifies each."
    )


def has_number(row: Sequence[str]) -> bool:
    return any(map(NUMBER_PREFIX.match, row))


def find_header(
    rows: Iterable[Sequence[str]], request: ReadRequest, *, allow_any_names: bool = False
) -> Sequence[str] | None:
    """Return the first row that is followed by numbers and has the columns in `dims`.

    With `allow_any_names`, a row without numbers also qualifies if it follows an empty row or
    a title.
    """
    follows_break = False
    for row, next_row in pairwise(rows):
        cell_count = sum(map(bool, map(str.strip, row)))
        if cell_count > 1 and has_number(next_row):
            if allow_any_names and follows_break and not has_number(row):
                return row
            names = normalize_column_names(row)
            if all(match_key_columns(request.dims, names)) or is_matrix(names, request):
                return row
        follows_break = cell_count <= 1
    return None
