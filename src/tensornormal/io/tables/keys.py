"""Convert key columns to axes: their labels, and each row's index along them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...naming import format_list
from ..request import ReadRequest, fold_case, normalize_text
from .dates import combine_date_columns, convert_serial_dates, is_date, parse_dates
from .numeric_text import NumericText, list_missing_strings, resolve_decimal_mark
from .table import Column, Table, is_text
from .times import compute_sort_keys

ZERO_PADDED = re.compile(r"0\d")
FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]")
# HTML emphasis, Markdown bold and ANSI color codes, as left by copying and pasting.
MARKUP = re.compile(r"</?(?:b|i|u|em|strong)>|&nbsp;|\*\*(.+)\*\*|\x1b\[[\d;]*m")
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
UINT16_RANGE = 1 << 16
SCAN_BLOCK_SIZE = 1 << 16  # rows; fits in the CPU cache, and lets a scan end early
MIN_MEAN_RUN_LENGTH = 4  # above this, collapsing runs of equal codes is faster than hashing all
MIN_TYPED_FRACTION = 0.5  # of labels; from here, text among numbers or dates is a likely mistake
MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers


@dataclass(frozen=True)
class EncodedKey:
    """A dictionary-encoded key column, with one entry of `codes` for each row.

    `cells` holds the value of each code in `used_codes`. Both are in order of first appearance, or
    in category order if `is_categorical`.
    """

    codes: Any
    used_codes: Any
    cells: Any
    is_categorical: bool = False

    @classmethod
    def from_column(cls, column: Column) -> EncodedKey:
        if pa.types.is_integer(column.type) and not column.null_count:
            low, high = pc.min_max(column).as_py().values()
            if low >= 0 and high < UINT16_RANGE:  # use the values as codes, without hashing
                codes = column.cast(pa.uint16(), safe=False).to_numpy()
                used_codes = _list_used_codes(codes, high + 1)
                return cls(codes, used_codes, pa.array(used_codes.astype(np.int64)))
        if not pa.types.is_dictionary(column.type):
            column = column.dictionary_encode()
        combined = column.combine_chunks()
        cells, indices = combined.dictionary, combined.indices
        if combined.null_count:
            indices = indices.cast(pa.int32()).fill_null(len(cells))
            cells = pa.concat_arrays([cells, pa.nulls(1, cells.type)])
        used_codes = _list_used_codes(indices.to_numpy(), len(cells))
        if column.type.ordered:
            used_codes = np.sort(used_codes)
        return cls(indices.to_numpy(), used_codes, cells.take(used_codes), column.type.ordered)

    def compute_row_mask(self, cell_mask: Any) -> Any:
        """Return a mask of the rows whose value is in `cells[cell_mask]`."""
        return np.isin(self.codes, self.used_codes[cell_mask])


def _list_used_codes(codes: Any, code_count: int) -> Any:
    """Return the distinct `codes` in order of first appearance."""
    observed_mask, new_codes = np.zeros(code_count, bool), []
    for start in range(0, len(codes), SCAN_BLOCK_SIZE):
        block = codes[start : start + SCAN_BLOCK_SIZE]
        change_mask = block[1:] != block[:-1]
        # A sorted key has long runs of equal codes.
        if MIN_MEAN_RUN_LENGTH * np.count_nonzero(change_mask) < len(block):
            block = np.concat([block[:1], block[1:][change_mask]])
        if not (known_mask := observed_mask.take(block)).all():
            new_codes.append(pd.unique(block[~known_mask]))
            observed_mask[new_codes[-1]] = True
            if observed_mask.all():
                break
    return np.concatenate(new_codes)


@dataclass(frozen=True)
class Axis:
    """An axis of the array. The label of row r is `labels[index_by_code[codes[r]]]`."""

    name: str
    labels: Any
    codes: Any
    index_by_code: Any

    @classmethod
    def from_key(cls, name: str, key: EncodedKey, parsed_labels: Any) -> Axis:
        """Build an axis on which the cells of `key` with equal `parsed_labels` share an index."""
        # Alphabetical order is the default for categories, and would put 10 before 2.
        texts = [*map(str, key.cells.to_pylist())] if key.is_categorical else []
        indices, labels = index_labels(parsed_labels, name, keep_order=texts != sorted(texts))
        index_by_code = np.zeros(int(key.used_codes.max()) + 1, np.intp)
        index_by_code[key.used_codes] = indices
        return cls(name, labels, key.codes, index_by_code)

    def merge_label_variants(self) -> tuple[Axis, list[str]]:
        """Merge labels that differ only in case, character width, markup or a final period.

        Return the new axis, which keeps the shortest variant of each label, and the removed
        variants.
        """
        if self.labels.dtype.kind != "O":
            return self, []
        texts = (MARKUP.sub(r"\1", label).translate(FULL_WIDTH_TO_ASCII) for label in self.labels)
        canonical_texts = [text.casefold().removesuffix(".") for text in texts]
        merged_indices, _ = pd.factorize(np.array(canonical_texts, object))
        shortest_indices = (
            pd.Series([*map(len, self.labels)]).groupby(merged_indices).idxmin().to_numpy()
        )
        removed_labels = [*map(repr, np.delete(self.labels, shortest_indices))]
        return replace(
            self,
            labels=self.labels[shortest_indices],
            index_by_code=merged_indices[self.index_by_code],
        ), removed_labels


def index_labels(parsed_labels: Any, name: str, *, keep_order: bool = False) -> tuple[Any, Any]:
    """Return each label's index, and the distinct labels. Numbers, dates and times are sorted."""
    sort_keys = (
        compute_sort_keys(parsed_labels, name) if parsed_labels.dtype.kind == "O" else parsed_labels
    )
    if sort_keys is None or keep_order:
        return pd.factorize(parsed_labels)
    _, first_indices, indices = np.unique(sort_keys, return_index=True, return_inverse=True)
    return indices, parsed_labels[first_indices]


def compute_missing_key_mask(cells: Any, request: ReadRequest) -> Any:
    """Return a mask of the missing keys in `cells`.

    A string such as "NA" is missing among numbers, dates or times, but is a label among text.
    """
    if not is_text(cells):
        return cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    labels = [normalize_text(cell or "") for cell in cells.to_pylist()]
    missing_strings = set(list_missing_strings(request))
    missing_strings.update(filter(FORMULA_ERROR.fullmatch, labels))
    other_labels = [label for label in labels if label not in missing_strings]
    number_count = NumericText.from_text(pa.array(other_labels, pa.string())).number_count
    are_text_labels = not other_labels or not (
        number_count == len(other_labels)
        or all(map(is_date, other_labels))
        or compute_sort_keys(other_labels, "") is not None
    )
    if are_text_labels or any(
        ZERO_PADDED.match(label) and label.isdigit() for label in other_labels
    ):
        missing_strings = {""}
    return np.array([label in missing_strings for label in labels])


def parse_labels(cells: Any, name: str, table: Table, request: ReadRequest) -> Any:
    """Parse distinct `cells` as numbers or dates if all of them are, and otherwise as text."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        if getattr(cells.type, "tz", None):
            request.notes.append(f"The times in {name} were converted to UTC.")
        return cells.to_numpy(zero_copy_only=False).astype("M8[us]")
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return convert_serial_dates(cells.to_numpy(), name, request)
    labels = [normalize_text(str(cell)) for cell in cells.to_pylist()]
    date_mask = np.array([*map(is_date, labels)])
    if date_mask.all():
        return parse_dates(labels, name, request).astype("M8[us]")
    texts = [
        table.numeric_labels.get(label) or label.translate(FULL_WIDTH_TO_ASCII) for label in labels
    ]
    numeric_text = NumericText.from_text(pa.array(texts))
    if numeric_text.number_count == len(labels) and not any(map(ZERO_PADDED.match, labels)):
        mark = resolve_decimal_mark(numeric_text, name, table, request)
        if numeric_text.find_invalid_row(mark) is None:
            texts = numeric_text.normalize_numbers(mark).to_pylist()
            numbers = pd.to_numeric(np.array(texts, object))
            if numbers.dtype.kind in "iu":
                return convert_serial_dates(numbers, name, request)
            # Parse floats with Arrow, since pandas may round them incorrectly.
            numbers = numeric_text.normalize_numbers(mark).cast("f8").to_numpy()
            if (identifier_index := _find_identifier(texts, numbers)) is None:
                return convert_serial_dates(numbers, name, request)
            request.notes.append(
                f"The labels in {name} stay text, in the file's order: as a number, "
                f"{labels[identifier_index]!r} would be rounded or equal another label."
            )
    number_mask = numeric_text.valid_masks[numeric_text.inferred_mark or "."]
    typed_mask = date_mask | number_mask.to_numpy(zero_copy_only=False)
    if MIN_TYPED_FRACTION <= typed_mask.mean() < 1:
        text_labels = format_list(repr(labels[index]) for index in np.flatnonzero(~typed_mask))
        request.notes.append(
            f"The labels in {name} stay text, in the file's order: in addition to numbers or "
            f"dates, they include {text_labels}."
        )
    return np.array(labels, object)


def _find_identifier(texts: list[str], numbers: Any) -> int | None:
    """Return the index of a label that float64 would round or merge (1.10 and 1.1), or None."""
    text_by_number: dict[float, str] = {}
    for index, (text, number) in enumerate(zip(texts, numbers.tolist(), strict=True)):
        if abs(number) >= MAX_EXACT_INTEGER and text.lstrip("-").isdecimal():
            return index
        is_fraction = not number.is_integer() and "e" not in text.lower()
        if is_fraction and text_by_number.setdefault(number, text).lstrip("0") != text.lstrip("0"):
            return index
    return None


def join_axes(key_axes: list[Axis], name: str, request: ReadRequest) -> Axis:
    """Return one axis whose labels are the combinations of `key_axes` that occur in the table."""
    codes = np.zeros(len(key_axes[0].codes), np.intp)
    for axis in key_axes:
        codes, _ = pd.factorize(codes * len(axis.labels) + axis.index_by_code[axis.codes])
    used_codes = np.arange(codes.max() + 1)
    representative_rows = np.empty_like(used_codes)
    representative_rows[codes] = np.arange(len(codes))
    labels = {
        fold_case(axis.name): axis.labels[axis.index_by_code[axis.codes[representative_rows]]]
        for axis in key_axes
    }
    parsed_labels = combine_date_columns(labels, name, request)
    if parsed_labels is None:
        label_texts = (pd.Index(key_labels).astype(str) for key_labels in labels.values())
        parsed_labels = np.array(
            [" / ".join(row) for row in zip(*label_texts, strict=True)], object
        )
        return Axis.from_key(name, EncodedKey(codes, used_codes, None), parsed_labels)
    axis_name = "time" if labels.keys() & {"hour", "time"} else "date"
    axis_name = name if axis_name in request.dims else axis_name
    request.notes.append(f"Joined {name} into the axis {axis_name}.")
    return Axis.from_key(
        axis_name, EncodedKey(codes, used_codes, None), parsed_labels.astype("M8[us]")
    )
