"""Read NetCDF files, and decode the CF conventions that Zarr stores also use."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, override

import numpy as np
import xarray

from ..data.cf import mask_invalid
from ..errors import InputError
from .candidates import ArrayCandidate, Candidates
from .netcdf_size import reject_truncated_file
from .request import ReadRequest

# xarray decodes dates inside `warnings.catch_warnings`, so overlapping calls corrupt the filters.
_TIME_LOCK = Lock()


class _TimeCoder(xarray.coders.CFDatetimeCoder):
    """A coder that keeps numbers if the units have no fixed length, as "months since 2000"."""

    @override
    def decode(
        self, variable: xarray.Variable[Any, Any], name: Hashable = None
    ) -> xarray.Variable[Any, Any]:
        try:
            return super().decode(variable, name)
        except ValueError:
            return variable


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    reject_truncated_file(request.path)
    with open_tree(request.path, engine="netcdf4") as tree:
        yield {
            name: variable
            for node in tree.subtree
            for name, variable in decode_variables(node.to_dataset(), node.path).items()
        }


def open_tree(path: Path, **options: Any) -> xarray.DataTree:
    """Open all groups of `path` without decoding the values; see `decode_variables`."""
    try:
        return xarray.open_datatree(
            path,
            mask_and_scale=False,
            decode_times=False,
            decode_timedelta=False,
            decode_coords="all",
            **options,
        )
    except ValueError as error:
        if "not aligned with its parents" not in str(error):
            raise
        raise InputError(
            f"Cannot read {path}: {str(error).partition(':')[0]}, as it redefines one of their "
            "dimensions. Open that group with xarray.open_dataset(path, group=...)."
        ) from error


def decode_variables(stored: xarray.Dataset, group: str) -> Candidates:
    """Return the data variables of `group`, lazily unpacked and masked, with decoded labels."""
    for variable in stored.variables.values():
        if "_Unsigned" in variable.attrs:  # xarray accepts only lowercase
            variable.attrs["_Unsigned"] = str(variable.attrs["_Unsigned"]).lower()
    with _TIME_LOCK:
        dataset = xarray.decode_cf(
            stored, decode_times=_TimeCoder(), decode_timedelta=False, decode_coords=False
        )
        for coordinate in dataset.coords.values():
            if coordinate.dtype.kind in "MO":
                coordinate.variable.load()
    for name, coordinate in list(dataset.coords.items()):
        if coordinate.dtype.kind in "SO":
            dataset.coords[name] = _decode_text(coordinate.variable)
        elif coordinate.dtype.kind == "f" and name not in dataset.indexes:
            dataset.coords[name] = mask_invalid(coordinate).variable
    return {
        f"{group}/{name}".lstrip("/"): ArrayCandidate.from_array(mask_invalid(array))
        for name, array in dataset.data_vars.items()
    }


def _decode_text(labels: xarray.Variable[Any, Any]) -> xarray.Variable[Any, Any]:
    """Decode byte-string `labels`, and strip the spaces that pad them to a fixed width."""
    values = labels.to_numpy()
    if not all(isinstance(label, bytes) for label in values.flat):
        return labels
    text = np.strings.decode(values.astype(bytes), "utf-8", "backslashreplace")
    return xarray.Variable(labels.dims, np.strings.rstrip(text), labels.attrs)
