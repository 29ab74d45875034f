"""Screen data for infinities and for codes that mark missing cells."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from math import isnan, prod
from numbers import Real
from operator import or_
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import (
    Array,
    broadcast_along_axis,
    detach,
    get_namespace,
    reduce_blocks,
    reduce_slices,
    to_numpy,
)
from ..messages import Message, format_option
from .stack import Stack
from .validation import build_cell_error

COMMON_MISSING_CODES = (-999.0, -9999.0, -99.99)
# Storage as float32 can round a code by up to this amount.
CODE_ROUNDING_MARGIN = 0.01
# A range is too uncertain to identify an outlying code unless it spans this many other values.
MIN_REFERENCE_VALUES = 20
# What NetCDF stores in the unwritten cells of float32 and float64 variables. xarray keeps it.
NETCDF_FILL_VALUE = 9.969209968386869e36

# The minimum, maximum and count of a set of values.
ValueRange = tuple[Array, Array, Array]


def parse_missing_codes(missing: Any) -> list[float] | None:
    """Return the codes in the option `missing`, or None if it is not set."""
    if missing is None:
        return None
    codes = np.ravel(np.array(missing, object))
    if not all(isinstance(code, Real) for code in codes):
        raise InputError(
            format_option("missing") + f" must be a number or a list of numbers, not {missing!r}."
        )
    return [float(code) for code in codes]


def screen_values(stack: Stack, codes: list[float] | None, subject: str) -> tuple[Stack, bool]:
    """Replace `codes` and NetCDF's fill value by NaN.

    Returns:
        The screened stack, and whether it has missing cells.

    Raises:
        InputError: For an infinity or, if `codes` is None, an outlying common missing-value code.
    """
    values, xp = stack.values, get_namespace(stack.values)
    if codes:
        values = xp.where(
            reduce(or_, (_match_code(values, code) for code in codes)), np.nan, values
        )
        stack = replace(stack, values=values)
    minimum, maximum, has_missing = _compute_extremes(values)
    if np.isinf(minimum) or np.isinf(maximum):
        check_no_infinity(stack, subject)
    if float(maximum) == NETCDF_FILL_VALUE:
        values, has_missing = xp.where(values == NETCDF_FILL_VALUE, np.nan, values), True
    for code in COMMON_MISSING_CODES if codes is None else ():
        if minimum <= code + CODE_ROUNDING_MARGIN and reduce_blocks(
            partial(_contains_code, code), or_, values
        ):
            remedy = (
                "That is far outside the other values of its slice, and is likely a missing-value "
                "code. Pass "
                + format_option("missing", code)
                + " to treat it as a missing cell, or "
                + Message("missing=[]", command_text="--missing none")
                + " to keep it as a value."
            )
            check_cells(
                stack, partial(_find_outlying_codes, code, _compute_ranges(values)), subject, remedy
            )
    if has_missing:  # R writes NA as a signaling NaN, on which arithmetic warns
        stack = replace(stack, values=xp.where(xp.isnan(values), np.nan, values))
    return stack, has_missing


def check_no_infinity(stack: Stack, subject: str) -> None:
    remedy = "If such cells are missing, or are the logarithm of zero, replace them by NaN."
    check_cells(stack, np.isinf, subject, remedy)


def check_cells(
    stack: Stack, is_invalid: Callable[[Array], Array], subject: str, remedy: str
) -> None:
    """Raise an `InputError` that names the first cell for which `is_invalid` is true, if any."""

    def process_chunk(chunk: Array, rows: slice) -> tuple[int, tuple[Any, ...], float]:
        invalid_mask = is_invalid(chunk)
        index = np.unravel_index(invalid_mask.argmax(), invalid_mask.shape)
        return (
            int(np.count_nonzero(invalid_mask)),
            (rows.start + index[0], *index[1:]),
            chunk[index],
        )

    def combine_results(first: Any, second: Any) -> Any:
        return first[0] + second[0], *(first if first[0] else second)[1:]

    if prod(stack.values.shape):
        count, index, value = reduce_blocks(
            process_chunk, combine_results, stack.values, prod(stack.values.shape)
        )
        if count:
            raise build_cell_error(subject, value, stack.format_cell(index), count, remedy)


def is_finite(values: Array) -> bool:
    xp = get_namespace(values)
    return bool(xp.all(xp.isfinite(values)))


def _compute_extremes(values: Array) -> tuple[float, float, bool]:
    """Return the minimum and maximum of `values`, ignoring NaN, and whether any is NaN."""

    def process_block(block: Array, rows: slice) -> tuple[float, float, bool]:
        xp, block = get_namespace(block), detach(block)
        if not isnan(minimum := float(xp.min(block))):
            return minimum, float(xp.max(block)), False
        block = to_numpy(block)
        return np.fmin.reduce(block, axis=None), np.fmax.reduce(block, axis=None), True

    def combine_results(first: Any, second: Any) -> Any:
        return np.fmin(first[0], second[0]), np.fmax(first[1], second[1]), first[2] or second[2]

    return reduce_blocks(process_block, combine_results, values, on_device=True)


def _match_code(values: Array, code: float) -> Array:
    """Return the mask of cells equal to `code`, or to its rounding in former float32 data."""
    with np.errstate(over="ignore"):
        return (values == code) | (values == float(np.float32(code)))


def _contains_code(code: float, block: Array, rows: slice) -> bool:
    return bool(_match_code(block, code).any())


def _compute_ranges(values: Array) -> list[ValueRange]:
    """Return the range of `values` without common codes: overall, then per slice of each mode."""

    def process_block(block: Array, rows: slice) -> list[ValueRange]:
        other_values = np.where(
            reduce(or_, (_match_code(block, code) for code in COMMON_MISSING_CODES)), np.nan, block
        )
        statistics = (
            reduce_slices(np.fmin, other_values),
            reduce_slices(np.fmax, other_values),
            reduce_slices(np.add, ~np.isnan(other_values)),
        )
        (minimum, maximum, count), *mode_ranges = zip(*statistics, strict=True)
        return [(np.fmin.reduce(minimum), np.fmax.reduce(maximum), count.sum()), *mode_ranges]

    def combine_results(first: list[ValueRange], second: list[ValueRange]) -> list[ValueRange]:
        return [
            (np.fmin(left[0], right[0]), np.fmax(left[1], right[1]), left[2] + right[2])
            for left, right in zip(first, second, strict=True)
        ]

    return reduce_blocks(process_block, combine_results, values)


def _find_outlying_codes(code: float, ranges: list[ValueRange], values: Array) -> Array:
    """Return the mask of cells where `code` is outside a slice's range by more than its width.

    The range of the whole array is also tested, in case a slice contains only codes.
    """
    outlying_mask = np.zeros(values.shape[1:], bool)
    for axis, (minimum, maximum, count) in enumerate(ranges, -values.ndim):
        is_outlying = (count >= MIN_REFERENCE_VALUES) & (
            np.maximum(minimum - code, code - maximum) > maximum - minimum
        )
        outlying_mask |= (
            broadcast_along_axis(is_outlying, axis, outlying_mask)
            if np.ndim(is_outlying)
            else is_outlying
        )
    return _match_code(values, code) & outlying_mask
