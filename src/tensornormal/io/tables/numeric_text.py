"""Parse numbers that have a decimal point or comma, and optional thousands separators."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...messages import Message, format_option
from ..request import ReadRequest
from .table import Column, Table, find_key_indices, is_text

DEFAULT_MISSING_STRINGS = ["", "NA", "N/A", "#N/A", "NaN", "NULL", "None", "<NA>", "-", "--", "."]
THOUSANDS_SEPARATORS = " '\u00a0\u2009\u202f\u2019"
SAMPLE_ROW_COUNT = 1000  # bounds the cost of inferring the layout and the column types


def _build_number_pattern(mark: str, thousands_separator: str) -> str:
    integer_pattern = (
        rf"\d+|[1-9]\d{{0,2}}(?:[{thousands_separator}{THOUSANDS_SEPARATORS}]\d{{3}})+"
    )
    mantissa_pattern = rf"(?:{integer_pattern})(?:[{mark}]\d*)?|[{mark}]\d+"
    return rf"(?i)^[+-]?(?:(?:{mantissa_pattern})(?:e[+-]?\d+)?|inf(?:inity)?)$"


NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}


def list_missing_strings(request: ReadRequest) -> list[str]:
    """Return the default and user-declared missing-value strings, in each letter case."""
    strings = DEFAULT_MISSING_STRINGS + request.missing_strings
    return [
        *{variant for string in strings for variant in (string, string.lower(), string.upper())}
    ]


@dataclass(frozen=True)
class NumericText:
    """Text cells, null where missing, and a mask of the valid numbers for each decimal mark."""

    cells: Column
    valid_masks: dict[str, Column]

    @classmethod
    def from_text(cls, text: Column, missing_strings: Sequence[str] = ()) -> NumericText:
        cells = pc.utf8_trim_whitespace(text.cast(pa.string()))
        cells = pc.if_else(pc.is_in(cells, pa.array(missing_strings, pa.string())), None, cells)
        cells = pc.replace_substring(cells, "\u2212", "-")
        valid_masks = {
            mark: pc.match_substring_regex(cells, pattern)
            for mark, pattern in NUMBER_PATTERNS.items()
        }
        return cls(cells, valid_masks)

    @property
    def nonmissing_count(self) -> int:
        return len(self.cells) - self.cells.null_count

    @property
    def number_count(self) -> int:
        """The count of cells that are numbers under either decimal mark."""
        return pc.sum(pc.or_(*self.valid_masks.values())).as_py() or 0

    @property
    def inferred_mark(self) -> str | None:
        """The decimal mark under which more cells are numbers, or None in a tie."""
        point_count, comma_count = (pc.sum(self.valid_masks[mark]).as_py() or 0 for mark in ".,")
        return None if point_count == comma_count else "." if point_count > comma_count else ","

    def find_invalid_row(self, mark: str) -> int | None:
        """Return the index of the first cell that is not a number under `mark`, or None."""
        row = pc.index(self.valid_masks[mark], False).as_py()
        return None if row < 0 else row

    def find_number_containing(self, character: str) -> str | None:
        """Return the first cell that has `character` and is a decimal-point number, or None."""
        matching_cells = self.cells.filter(
            pc.and_(self.valid_masks["."], pc.match_substring(self.cells, character))
        )
        return matching_cells[0].as_py() if len(matching_cells) else None

    def normalize_numbers(self, mark: str) -> Any:
        """Return the cells with a decimal point, and no plus sign or thousands separators."""
        thousands_separators = THOUSANDS_SEPARATORS + ("," if mark == "." else ".")
        cells = pc.replace_substring_regex(self.cells, rf"^\+|[{thousands_separators}]", "")
        return pc.replace_substring(cells, ",", ".")


def find_common_decimal_mark(columns: Iterable[NumericText]) -> str | None:
    """Return the decimal mark on which all fully numeric `columns` agree, or None."""
    marks = {
        column.inferred_mark for column in columns if column.number_count == column.nonmissing_count
    } - {None}
    return marks.pop() if len(marks) == 1 else None


def resolve_decimal_mark(
    numeric_text: NumericText, name: str, table: Table, request: ReadRequest
) -> str:
    """Return a column's decimal mark, from `spelling`, its cells, or else the other columns."""
    if mark := request.spelling.decimal or numeric_text.inferred_mark:
        return mark
    comma_example = numeric_text.find_number_containing(",")
    point_example = numeric_text.find_number_containing(".")
    if not (comma_example or point_example):
        return "."
    texts = {
        index: column[:SAMPLE_ROW_COUNT]
        for index, column in enumerate(table.columns)
        if is_text(column)
    }
    samples = {
        index: NumericText.from_text(text, DEFAULT_MISSING_STRINGS) for index, text in texts.items()
    }
    key_indices = set(find_key_indices(table.names, request))
    if mark := table.decimal_mark or find_common_decimal_mark(
        samples[index] for index in samples.keys() - key_indices
    ):
        return mark
    # A key such as 1.2 may be an identifier, so keys never imply a thousands separator.
    if (mark := find_common_decimal_mark(samples.values())) == ("," if comma_example else "."):
        return mark
    if comma_example or table.is_point_ambiguous:
        raise InputError(
            Message(
                f"{comma_example or point_example!r} in {name} of {request.path} is ambiguous: "
                "its separator may be a decimal mark or a thousands separator. Pass ",
                format_option("spelling", "decimal-point"),
                " or ",
                format_option("spelling", "decimal-comma"),
                ".",
            )
        )
    return "."
