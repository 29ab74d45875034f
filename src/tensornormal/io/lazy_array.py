"""A lazily indexed array, which reads only the requested slices from its file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from xarray.core import indexing


class _FileBackedArray(xarray.backends.BackendArray):
    def __init__(self, open_source: Callable[[], Any]) -> None:
        self.open_source = open_source
        self.shape, self.dtype = open_source().shape, open_source().dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(
            key,
            self.shape,
            indexing.IndexingSupport.BASIC,
            lambda index: np.array(self.open_source()[index]),
        )


def open_lazy_array(open_source: Callable[[], Any], dims: Any = None) -> xarray.DataArray:
    """Return a lazily indexed array over the sliceable object that `open_source` returns.

    `open_source` is called for each read, possibly in another thread or process. `dims` names the
    axes.
    """
    backend_array = _FileBackedArray(open_source)
    dims = dims or [f"dim_{axis}" for axis in range(len(backend_array.shape))]
    array = xarray.DataArray(xarray.Variable(dims, indexing.LazilyIndexedArray(backend_array)))
    array.encoding["preferred_chunks"] = dict(
        zip(dims, getattr(open_source(), "chunks", ()), strict=False)
    )
    return array
