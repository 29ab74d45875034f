"""Read delimited text, such as CSV and TSV."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import TextIOWrapper
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.csv
import xarray

from ...errors import InputError
from ...messages import Message, format_option
from ..candidates import Candidates, TableCandidate
from ..request import ReadRequest
from .numeric_text import (
    SAMPLE_ROW_COUNT,
    NumericText,
    find_common_decimal_mark,
    list_missing_strings,
)
from .pivot import pivot_table
from .stacked import describe_stacked_tables, find_header
from .table import (
    MAX_HEADER_SEARCH_ROWS,
    MAX_ROW_TEXT_LENGTH,
    ROW_NAMES,
    Table,
    find_key_indices,
    is_matrix,
    normalize_column_names,
    score_header,
)

SEPARATORS = ",;\t| "
STACKED_SEARCH_LINES = 100_000  # bounds the delay before an error in a large file is reported
KEY_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Layout:
    """The layout of a file. The header is the last skipped line, and `sample_rows` follow it."""

    separator: str
    skipped_line_count: int
    names: list[str]
    sample_rows: list[list[str]]


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    layout = detect_layout(read_lines(request, SAMPLE_ROW_COUNT), request)
    yield {"": TableCandidate(layout.names, partial(_read_single_table, layout))}


def read_lines(request: ReadRequest, line_count: int) -> list[str]:
    try:
        with _open_text(request) as file:
            return list(islice(file, line_count))
    except UnicodeError:
        raise _make_encoding_error(request) from None


def _open_text(request: ReadRequest, errors: str = "strict") -> TextIOWrapper:
    encoding = "utf-8-sig" if request.spelling.encoding == "utf-8" else request.spelling.encoding
    return TextIOWrapper(pa.input_stream(request.path), encoding, errors)


def _make_encoding_error(request: ReadRequest) -> InputError:
    return InputError(
        Message(
            f"{request.path} is not {request.spelling.encoding.upper()} text. Save it as UTF-8, "
            "or pass its encoding, such as ",
            format_option("spelling", "cp1252"),
            " or ",
            format_option("spelling", "utf-16"),
            ".",
        )
    )


def detect_layout(lines: list[str], request: ReadRequest) -> Layout:
    """Select the separator and the header row that yield the most key columns."""
    headers = []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # a wrong separator can exceed the field size limit
            leading_rows = [
                (row, reader.line_num) for row in islice(reader, MAX_HEADER_SEARCH_ROWS)
            ] or [([], 0)]
            if _has_row_names(lines, [row for row, _ in leading_rows]):
                leading_rows[0][0].insert(0, ROW_NAMES)
            row, line_number = max(leading_rows, key=lambda entry: score_header(entry[0], request))
            key_count, cell_count = score_header(row, request)
            # Titles contain spaces and numbers contain commas, so the cell count ranks last.
            is_delimited = cell_count > 0 and separator != " "
            score = (
                key_count,
                is_matrix(normalize_column_names(row), request),
                is_delimited,
                cell_count,
            )
            headers.append((score, separator, line_number, row))
    if not headers:
        raise InputError(f"{request.path} holds no table.")
    _, separator, header_line_number, header = max(headers, key=lambda entry: entry[0])
    rows = [
        row
        for row in csv.reader(lines[header_line_number:], delimiter=separator)
        if "".join(row).strip()
    ]
    # The header or the rows alone may end with a separator.
    width = len(rows[0] if rows else header)
    if not any(cell.strip() for row in [header, *rows] for cell in row[min(width, len(header)) :]):
        header = (header + [""] * width)[:width]
    if any(line.strip(f"{separator} \n") for line in lines[: header_line_number - 1]):
        request.notes.append(
            f"The header is on line {header_line_number}; the text above it was skipped."
        )
    sample_rows = [row for row in rows if len(row) == len(header)]
    return Layout(separator, header_line_number, normalize_column_names(header), sample_rows)


def _has_row_names(lines: list[str], rows: list[list[str]]) -> bool:
    """Return whether each row starts with a quoted name that has no header (R's write.table)."""
    header, *body = rows
    return (
        all(line.startswith('"') for line in lines[:2])
        and {len(row) for row in body if row} == {len(header) + 1}
        and any(row[-1].strip() for row in body if row)  # otherwise rows end with a separator
    )


def _read_single_table(layout: Layout, request: ReadRequest) -> xarray.DataArray:
    """Read the table, and report any other table in the file as the likely cause of an error."""
    find_key_indices(layout.names, request)  # an error in dims= takes precedence
    with _open_text(request, "replace") as file:
        lines_above = list(islice(file, layout.skipped_line_count))[:-1]
        if header := find_header(csv.reader(lines_above, delimiter=layout.separator), request):
            raise InputError(describe_stacked_tables(header, request))
        try:
            return _load_table(layout, request)
        except InputError as error:
            rows = csv.reader(islice(file, STACKED_SEARCH_LINES), delimiter=layout.separator)
            with suppress(csv.Error):
                header = find_header(rows, request, allow_any_names=True)
            if header and (message := describe_stacked_tables(header, request)) != str(error):
                raise InputError(
                    Message(f"It appears that {message} Read as one table: ", error.args[0])
                ) from None
            raise


def _load_table(layout: Layout, request: ReadRequest) -> xarray.DataArray:
    inferred_types, mark = infer_column_types(layout, request)
    try:
        columns = read_columns(layout, inferred_types, mark, request)
    except pa.ArrowInvalid:  # Arrow cannot parse some number, so read the columns as text
        text_types = [KEY_TYPE if type_ == KEY_TYPE else pa.string() for type_ in inferred_types]
        columns = read_columns(layout, text_types, mark, request)
    return pivot_table(build_table(layout, columns, mark), request)


def build_table(layout: Layout, columns: list[Any], mark: str | None) -> Table:
    return Table(layout.names, columns, mark, is_point_ambiguous=layout.separator == ";")


def infer_column_types(layout: Layout, request: ReadRequest) -> tuple[list[Any], str | None]:
    """Return the Arrow type of each column and the decimal mark, from the sample rows."""
    key_indices = set(find_key_indices(layout.names, request))
    column_indices = range(len(layout.names))
    samples = [
        NumericText.from_text(
            pa.array([row[index] for row in layout.sample_rows], pa.string()),
            list_missing_strings(request),
        )
        for index in column_indices
    ]
    mark = request.spelling.decimal or find_common_decimal_mark(
        samples[index] for index in column_indices if index not in key_indices
    )
    inferred_types = [
        KEY_TYPE if index in key_indices else _infer_column_type(samples[index], mark)
        for index in column_indices
    ]
    return inferred_types, mark


def _infer_column_type(sample: NumericText, mark: str | None) -> Any:
    """Return a numeric type if Arrow can parse the column directly, or else the string type."""
    if not sample.nonmissing_count or sample.number_count < sample.nonmissing_count:
        return pa.string()
    if mark:
        return pa.float64()
    return pa.string() if sample.find_number_containing(".") else pa.int64()


def read_columns(
    layout: Layout, types: list[Any], mark: str | None, request: ReadRequest
) -> list[Any]:
    ragged_rows = []

    def handle_ragged_row(row: Any) -> str:
        if not row.text.strip(f'{layout.separator}`" \t\x1a'):
            return "skip"
        ragged_rows.append(row)
        return "error"

    placeholder_names = [str(index) for index in range(len(types))]
    try:
        return pyarrow.csv.read_csv(
            request.path,
            pyarrow.csv.ReadOptions(
                skip_rows=layout.skipped_line_count,
                column_names=placeholder_names,
                encoding=request.spelling.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                invalid_row_handler=handle_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(placeholder_names, types, strict=True)),
                null_values=list_missing_strings(request),
                decimal_point=mark or ".",
            ),
        ).columns
    except pa.ArrowInvalid as error:
        if ragged_rows:
            hint = " For row names from R's write.table, write the file with col.names=NA."
            raise InputError(
                f"The row {ragged_rows[0].text[:MAX_ROW_TEXT_LENGTH]!r} of {request.path} has "
                f"{ragged_rows[0].actual_columns} fields, and the header has {len(types)}. The "
                "file may be truncated, or a field that contains the separator may be unquoted."
                + (hint if ragged_rows[0].actual_columns == len(types) + 1 else "")
            ) from None
        if "UTF8" in str(error):
            raise _make_encoding_error(request) from None
        if not layout.sample_rows:
            raise InputError(f"{request.path} has a header but no rows of data.") from None
        raise
