"""Convert user input to real numbers, or raise an error that locates the invalid value."""

from math import isfinite
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import Array, get_namespace, is_chunked, is_instance, is_on_device, to_numpy
from .chunked import convert_chunks, is_large_file, load_values, open_chunked
from .frame import Frame, is_labeled
from .labels import convert_labeled


def read_numbers(source: Any, subject: str) -> tuple[Array, Frame]:
    """Return `source` as a real NumPy array, with NaN for masked cells, and its frame.

    The values are copied only if necessary. `subject` names `source` in error messages.
    """
    if is_large_file(source):
        chunked = convert_chunks(open_chunked(source, (0,)), subject)
        return load_values(chunked, subject), Frame.from_array(source, source)
    values, frame = read_numbers_without_loading(source, subject)
    return load_values(values, subject), frame


def read_numbers_without_loading(source: Any, subject: str) -> tuple[Array, Frame]:
    """Convert `source` like `read_numbers`, but keep a device or chunked array as such."""
    if type(source) is np.ndarray and source.dtype == np.float64 and source.size:
        return source, Frame(source.shape)
    if isinstance(source, str | PathLike):
        raise InputError(
            f"{subject} must be an array, but is the text or path {str(source)[:200]!r}. Read a "
            "file with tn.read(path)."
        )
    if is_instance(source, "xarray", "Dataset"):
        raise InputError(
            f"{subject} is a Dataset. Pick one of its variables: {[*source.data_vars]}."
        )
    source = convert_labeled(source, subject)
    raw_values = source.data if is_labeled(source) else source
    if not (is_chunked(raw_values) or is_on_device(raw_values)):
        raw_values = _convert_to_array(raw_values, subject)
    frame = Frame.from_array(source, raw_values)
    if 0 in frame.shape:
        axis = frame.shape.index(0)
        name = repr(frame.dims[axis]) if frame.dims else axis
        raise InputError(
            f"{subject} is empty: axis {name} has length 0. Check how it was selected."
        )
    if is_chunked(raw_values):
        return convert_chunks(raw_values, subject), frame
    if is_on_device(raw_values):
        return _validate_device_array(raw_values, subject), frame
    values = np.asarray(raw_values)
    if values.dtype.kind not in "fiub":
        values = _convert_objects(values, frame, subject)
    if values.dtype.kind != "f" or values.itemsize > 8:
        values = values.astype(np.float64)
    if type(raw_values) is not np.ndarray and np.ma.is_masked(raw_values):
        values = np.where(np.ma.getmaskarray(raw_values), np.nan, values)
    return values.astype(values.dtype.newbyteorder("="), copy=False), frame


def _convert_to_array(source: Any, subject: str) -> Array:
    source = _convert_pyttb(source)
    try:
        if isinstance(source, list | tuple) and any(map(np.ma.isMaskedArray, source)):
            return np.ma.stack(source)
        return (
            source if is_on_device(source := stack_device_arrays(source)) else np.asanyarray(source)
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{subject} is not a rectangular array: {error}") from None


def _convert_pyttb(source: Any) -> Any:
    """Convert a pyttb tensor of any kind, or a list of them, by its `double` method."""
    if isinstance(source, list | tuple):
        has_tensors = source and _has_double_method(source[0])
        return [*map(_convert_pyttb, source)] if has_tensors else source
    return source.double() if _has_double_method(source) else source


def _has_double_method(source: Any) -> bool:
    return callable(getattr(source, "double", None)) and not is_on_device(source)


def stack_device_arrays(source: Any) -> Any:
    """Stack a list of device arrays on their device. Return any other `source` unchanged."""
    is_device_list = isinstance(source, list | tuple) and source and all(map(is_on_device, source))
    return get_namespace(source[0]).stack(source) if is_device_list else source


def _validate_device_array(values: Array, subject: str) -> Array:
    xp = get_namespace(values)
    if is_instance(values, "torch", "Tensor") and (
        values.layout != xp.strided
        or values.is_meta
        or is_instance(values, "torch.masked", "MaskedTensor")
    ):
        raise InputError(f"{subject} must be a dense tensor of values, with NaN for missing cells.")
    if "float64" not in xp.__array_namespace_info__().dtypes(device=values.device):
        raise InputError(
            f"{subject} is on {values.device}, which has no float64. Move it to the CPU."
        )
    if xp.isdtype(values.dtype, "complex floating"):
        raise InputError(f"{subject} must hold real numbers, but has complex numbers.")
    return values if xp.isdtype(values.dtype, "real floating") else xp.astype(values, xp.float64)


def _convert_objects(values: Array, frame: Frame, subject: str) -> Array:
    """Convert an object array of real numbers to float64; raise `InputError` for other values."""
    invalid_mask = values.imag != 0 if values.dtype.kind == "c" else np.ones(values.shape, bool)
    if values.dtype.kind == "O":
        invalid_mask = np.asarray(np.vectorize(lambda cell: not isinstance(cell, Real))(values))
        if not invalid_mask.any():
            return values.astype(np.float64)
    index = np.unravel_index(invalid_mask.argmax(), values.shape)
    description = {"c": "complex numbers", "U": "text", "S": "text"}.get(
        values.dtype.kind, "a non-number"
    )
    raise InputError(
        f"{subject} must hold real numbers, but has {description}: {str(values[index])[:40]!r} at "
        f"{frame.names.format_cell(map(int, index))}. Convert it first, with NaN for missing cells."
    )


def build_cell_error(
    subject: str, value: float, location: str, count: int, remedy: str
) -> InputError:
    """Return the error for `count` invalid cells, of which the first has `value` at `location`."""
    count_text = f", and {count - 1:,} more like it" if count > 1 else ""
    return InputError(f"{subject} has {value:g} at {location}{count_text}. " + remedy)


def read_finite_numbers(source: Any, subject: str) -> tuple[Array, Frame]:
    """Convert `source` like `read_numbers`, but reject NaN and infinities."""
    values, frame = read_numbers(source, subject)
    if (invalid_mask := ~np.isfinite(values)).any():
        index = np.unravel_index(invalid_mask.argmax(), invalid_mask.shape)
        location, remedy = (
            frame.names.format_cell(map(int, index)),
            "Every entry must be a finite number.",
        )
        raise build_cell_error(subject, values[index], location, int(invalid_mask.sum()), remedy)
    return values, frame


def parse_positive_number(value: Any, name: str) -> float:
    value = to_numpy(value)
    if (
        not isinstance(value, list | tuple)
        and np.shape(value) == ()
        and np.asarray(value).dtype.kind in "fiu"
    ):
        number = float(value)
        if isfinite(number) and number > 0:
            return number
    raise InputError(name + f" must be a positive number, not {value!r}.")


def parse_integer(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise InputError(name + f" must be an integer, {minimum} or more, not {value!r}.")


def parse_generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except TypeError, ValueError:
        raise InputError(f"rng must be a seed (0 or more) or a Generator, not {rng!r}.") from None


def as_read_only(values: Array) -> Array:
    """Return a read-only view, for arrays that a result both stores and exposes."""
    if not isinstance(values, np.ndarray):
        return values
    view = values.view()
    view.flags.writeable = False
    return view
