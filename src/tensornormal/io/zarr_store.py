"""Read Zarr stores, with or without the labels that xarray adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xarray
import zarr
from xarray.backends.zarr import FillValueCoder

from ..errors import InputError
from .candidates import ArrayCandidate, Candidate, Candidates
from .lazy_array import open_lazy_array
from .netcdf import decode_variables, open_tree
from .request import ReadRequest


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    path = request.path.resolve()  # the workers of a cluster have other working directories
    try:
        root = zarr.open_group(path, mode="r", use_consolidated=False)
        nodes: dict[str, Any] = dict(sorted(root.members(max_depth=None)))
    except ValueError, FileNotFoundError:  # the store is one array
        nodes = {"": zarr.open_array(path, mode="r")}
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    for array in arrays.values():
        _reject_pickle_codec(array, request)
    if "" in arrays or not all(_get_dims(array) or not array.shape for array in arrays.values()):
        yield {name or "array": _open_array(array) for name, array in arrays.items()}
        return
    zarr_format = root.metadata.zarr_format
    yield {
        name: variable
        for node in open_tree(path, engine="zarr", consolidated=False).subtree
        for name, variable in _decode_group(node.to_dataset(), node.path, zarr_format).items()
    }


def _decode_group(stored: xarray.Dataset, group: str, zarr_format: int) -> Candidates:
    """Decode `group`, ignoring a Zarr 2 `fill_value` of zero.

    xarray treats `fill_value` as `_FillValue`, but zero is the default in zarr.
    """
    if zarr_format == 2:
        for variable in stored.variables.values():
            if not variable.attrs.get("_FillValue"):
                variable.attrs.pop("_FillValue", None)
    return decode_variables(stored, group)


def _reject_pickle_codec(array: Any, request: ReadRequest) -> None:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in str(codecs).lower():
        raise InputError(
            f"{request.path} stores {array.path or 'its array'} as a pickle, which could run code "
            "and is never read. Save it as plain numbers or text."
        )


def _get_dims(array: Any) -> Any:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return dims if dims and all(dims) else None


def _open_array(array: Any) -> Candidate:
    """Open `array` without xarray's backend. The CF conventions apply if its axes have names."""
    stored = open_lazy_array(lambda: array, _get_dims(array))
    if not _get_dims(array):
        return ArrayCandidate.from_array(stored)
    stored.attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    if array.metadata.zarr_format == 2:
        stored.attrs["_FillValue"] = array.fill_value
    elif "_FillValue" in stored.attrs:
        stored.attrs["_FillValue"] = FillValueCoder.decode(stored.attrs["_FillValue"], array.dtype)
    # Use a fixed name: xarray turns a vector that has the name of its axis into a coordinate.
    return _decode_group(stored.to_dataset(name="array"), "", array.metadata.zarr_format)["array"]
