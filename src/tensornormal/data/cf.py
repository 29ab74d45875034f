"""The NetCDF rules for missing cells that xarray does not apply: default fills and valid ranges."""

from functools import partial
from typing import Any

import numpy as np
import xarray
from netCDF4 import default_fillvals
from xarray.coding.common import lazy_elemwise_func
from xarray.core import indexing

RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")


def mask_invalid(array: xarray.DataArray) -> xarray.DataArray:
    """Set to NaN the cells that netCDF4 masks, in an array that xarray decoded from a file.

    The result stays lazy if `array` is. It has no storage encoding, so it is never masked twice.
    xarray's arithmetic also drops the encoding, which exempts values in other units.
    """
    if "dtype" not in array.encoding or array.dtype.kind not in "fiu":
        return array
    if any(isinstance(array.encoding.get(key), str) for key in ("scale_factor", "add_offset")):
        return array  # unpacking fails if this variable is loaded; it must not block the others
    fill_values, limits = _get_fill_values(array), _get_limits(array)
    if not fill_values.size and not any(limit.size for limit in limits):
        return array
    # A negative scale_factor turns the stored minimum into the decoded maximum.
    lower, upper = limits[::-1] if array.encoding.get("scale_factor", 1) < 0 else limits
    dtype = array.dtype if array.dtype.kind == "f" else np.dtype(np.float64)
    apply_mask = partial(_mask_values, fill_values, lower, upper, dtype)
    data: Any
    if array.chunks is not None:
        data = array.data.map_blocks(apply_mask, dtype=dtype)
    elif array.variable._in_memory:  # noqa: SLF001 (no public equivalent)
        data = apply_mask(array.data)
    else:
        lazy_data = array.variable._data  # noqa: SLF001 (`data` would read the file)
        data = indexing.LazilyIndexedArray(lazy_elemwise_func(lazy_data, apply_mask, dtype))
    masked = array.copy(deep=False, data=data)
    masked.attrs = {key: value for key, value in array.attrs.items() if key not in RANGE_ATTRIBUTES}
    masked.encoding = {"preferred_chunks": array.encoding.get("preferred_chunks", {})}
    return masked


def _mask_values(fill_values: Any, lower: Any, upper: Any, dtype: Any, values: Any) -> Any:
    """Set fill values and out-of-range values to NaN. `lower` and `upper` have size 0 or 1."""
    is_invalid = np.zeros(np.shape(values), bool)
    for compare, operands in (np.equal, fill_values), (np.less, lower), (np.greater, upper):
        for operand in operands:
            is_invalid |= compare(values, operand)
    masked = np.where(is_invalid, np.nan, values) if is_invalid.any() else values
    return np.asarray(masked, dtype)


def _get_fill_values(array: xarray.DataArray) -> Any:
    """Return the decoded fill values that xarray does not mask."""
    attributes, dtype = array.attrs | array.encoding, np.dtype(array.encoding["dtype"])
    # xarray compares missing_value with unsigned data without converting it.
    stored = [*np.ravel(attributes.get("missing_value", []))] if "_Unsigned" in attributes else []
    # Neither Zarr arrays nor one-byte dtypes have a default fill value.
    is_netcdf = "original_shape" in array.encoding
    if is_netcdf and "_FillValue" not in attributes and dtype.itemsize > 1:
        stored.append(default_fillvals[dtype.str[1:]])
    return _decode_attribute(stored, array)


def _get_limits(array: xarray.DataArray) -> tuple[Any, Any]:
    """Return the decoded `valid_range`, or else `valid_min` and `valid_max`."""
    valid_range, lower, upper = (
        _decode_attribute(array.attrs.get(key, []), array) for key in RANGE_ATTRIBUTES
    )
    return (valid_range[:1], valid_range[1:]) if valid_range.size == 2 else (lower, upper)


def _decode_attribute(attribute: Any, array: xarray.DataArray) -> Any:
    """Unpack `attribute` like `array`. As in netCDF4, ignore it if the stored dtype changes it."""
    values = np.ravel(attribute)
    if not values.size or values.dtype.kind not in "fiu":
        return np.empty(0)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(np.dtype(array.encoding["dtype"]).newbyteorder("="))
        if (stored != values).any():
            return np.empty(0)
        packing = {key: array.encoding[key] for key in PACKING_ATTRIBUTES if key in array.encoding}
        packed = xarray.Dataset({"values": ("index", stored, packing)})
        return xarray.decode_cf(packed)["values"].to_numpy()
