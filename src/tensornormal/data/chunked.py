"""Out-of-core data: split it into chunks of whole observations, or load it if it is small."""

from functools import partial
from itertools import starmap
from math import prod
from typing import Any
from uuid import uuid4

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_chunked, is_instance, to_numpy
from ..messages import Message

# The target number of cells per chunk. A file-backed array with fewer is loaded whole.
CHUNK_CELLS = 1 << 22
# The maximum number of cells of chunked data to load, whole or as one chunk: 1 GB in float64.
MAX_LOADED_CELLS = 125_000_000
# Splitting a stored chunk means reading it repeatedly, so only chunks that exceed the target size
# by more than this factor are split.
MAX_STORED_CHUNK_RATIO = 4

LOAD_REMEDY = Message("load it first, with .compute().", command_text="pass --in-memory.")


def is_large_file(source: Any) -> bool:
    """Return whether `source` is an unloaded Zarr or xarray array of over `CHUNK_CELLS` cells."""
    if type(source) is np.ndarray:
        return False
    is_unread = is_instance(source, "zarr", "Array") or (
        is_instance(source, "xarray", "DataArray")
        and source.chunks is None
        and not source.variable._in_memory  # noqa: SLF001 (no public equivalent)
    )
    return is_unread and prod(source.shape) > CHUNK_CELLS


def mask_file_values(source: Any) -> Any:
    """Apply NetCDF's rules for missing cells to an array that xarray opened from a file."""
    if not (is_instance(source, "xarray", "DataArray") and source.encoding):
        return source
    from .cf import mask_invalid

    return mask_invalid(source)


def count_chunk_rows(shape: tuple[int, ...], axis: int) -> int:
    return max(CHUNK_CELLS * shape[axis] // prod(shape), 1)


def open_chunked(source: Any, sample_axes: tuple[int, ...]) -> Array:
    """Return a Dask array over the file-backed `source`, in chunks of whole observations."""
    import dask.array

    if is_instance(source, "zarr", "Array"):
        stored_chunks = source.chunks
    else:
        stored_chunks = [
            source.encoding.get("preferred_chunks", {}).get(dim, 1) for dim in source.dims
        ]
    chunks = list(source.shape)
    for axis in sample_axes[:1]:
        row_count = count_chunk_rows(source.shape, axis)
        step = (
            stored_chunks[axis] if stored_chunks[axis] <= MAX_STORED_CHUNK_RATIO * row_count else 1
        )
        chunks[axis] = max(row_count // step, 1) * step
    variable = source if is_instance(source, "zarr", "Array") else source.variable
    return dask.array.map_blocks(  # type: ignore[no-untyped-call]
        partial(_read_chunk, variable),
        name=f"read-{uuid4().hex}",
        chunks=dask.array.core.normalize_chunks(tuple(chunks), source.shape),  # type: ignore[no-untyped-call]
        meta=np.empty((0,) * source.ndim, source.dtype),
    )


def _read_chunk(source: Any, block_info: Any) -> Array:
    bounds = block_info[None]["array-location"]
    try:
        return np.asarray(source[tuple(starmap(slice, bounds))])
    except Exception as error:  # the libraries raise many exception types for a corrupt file
        ranges = ", ".join(f"{start}:{stop}" for start, stop in bounds)
        raise InputError(f"Cannot read the cells [{ranges}] of the file: {error}") from error


def convert_chunks(values: Array, subject: str) -> Array:
    """Convert the Dask array `values` to floats, with NaN for masked cells."""
    if values.dtype.kind not in "fiub":
        raise InputError(f"{subject} must hold real numbers, but its type is {values.dtype}.")
    if np.isnan(values.size):
        raise InputError(f"{subject} has chunks of unknown size. Call compute_chunk_sizes() on it.")
    is_float = values.dtype.kind == "f" and values.itemsize <= 8
    dtype = values.dtype.newbyteorder("=") if is_float else np.dtype(np.float64)
    return values.map_blocks(
        _convert_to_float, dtype, dtype=dtype, meta=np.empty((0,) * values.ndim, dtype)
    )


def _convert_to_float(chunk: Array, dtype: np.dtype[Any]) -> Array:
    return np.ma.filled(to_numpy(chunk).astype(dtype, copy=False), np.nan)


def rechunk_by_observation(values: Array, sample_axes: tuple[int, ...], subject: str) -> Array:
    """Rechunk `values` so that no observation spans several chunks."""
    mode_chunks = {axis: -1 for axis in range(values.ndim) if axis not in sample_axes}
    rechunked = values.rechunk(mode_chunks | dict.fromkeys(sample_axes[1:], -1))
    if prod(rechunked.chunksize) > MAX_LOADED_CELLS:
        rechunked = values.rechunk(mode_chunks | dict.fromkeys(sample_axes[:-1], 1))
    if (cell_count := prod(rechunked.chunksize)) > MAX_LOADED_CELLS:
        raise InputError(
            f"{subject} can be read only in chunks of whole observations, and each would need "
            f"{8e-9 * cell_count:,.1f} GB of memory. Open it in smaller chunks along the axis of "
            "observations. If it is one tensor, " + LOAD_REMEDY
        )
    return rechunked


def load_values(values: Array, subject: str) -> Array:
    """Return `values` as a NumPy array; raise if they are chunked and exceed `MAX_LOADED_CELLS`.

    `subject` names the data or the operation that needs it in memory, for the error message.
    """
    if is_chunked(values) and values.size > MAX_LOADED_CELLS:
        raise InputError(
            f"{subject} cannot be streamed in chunks, and the data would need "
            f"{8e-9 * values.size:,.1f} GB of memory, plus about twice that as workspace. Select "
            "fewer observations, or " + LOAD_REMEDY
        )
    return to_numpy(values)
