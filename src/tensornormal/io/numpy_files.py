"""Read NumPy's .npy and .npz files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from zipfile import ZipFile

import numpy as np
import xarray

from .candidates import NUMERIC_KINDS, ArrayCandidate, Candidates
from .lazy_array import open_lazy_array
from .request import ReadRequest


@contextmanager
def open_npy(request: ReadRequest) -> Iterator[Candidates]:
    # Memory mapping checks the header against the file size before any allocation.
    open_memmap = partial(np.lib.format.open_memmap, request.path.resolve(), "r")
    yield {"array": ArrayCandidate.from_array(open_lazy_array(open_memmap))}


@contextmanager
def open_npz(request: ReadRequest) -> Iterator[Candidates]:
    with ZipFile(request.path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        yield {name.removesuffix(".npy"): _inspect_member(archive, name) for name in members}


def _inspect_member(archive: ZipFile, name: str) -> ArrayCandidate:
    """Read the header of the archive member `name`, without loading its values."""
    with archive.open(name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return ArrayCandidate(shape, dtype.kind in NUMERIC_KINDS, partial(_load_member, archive, name))


def _load_member(archive: ZipFile, name: str) -> xarray.DataArray:
    with archive.open(name) as file:
        values = np.lib.format.read_array(file, allow_pickle=False)
    return xarray.DataArray(values, name=name.removesuffix(".npy"))
