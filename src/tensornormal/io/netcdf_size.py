"""Detect a truncated classic NetCDF file, whose missing bytes netCDF-C would read as zeros."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError

# For CDF-1, CDF-2 and CDF-5: the bytes in a count and in a file offset.
FIELD_SIZES = {b"CDF\x01": (4, 4), b"CDF\x02": (4, 8), b"CDF\x05": (8, 8)}
# The bytes in one element of each `nc_type`, from NC_BYTE to NC_UINT64.
ELEMENT_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))
TAG_SIZE = ALIGNMENT = 4


def reject_truncated_file(path: Path) -> None:
    """Raise `InputError` if `path` is shorter than its header states. HDF5 checks NetCDF-4."""
    with path.open("rb") as file:
        if not (field_sizes := FIELD_SIZES.get(file.read(TAG_SIZE))):
            return
        expected_size = _HeaderReader(file, *field_sizes).compute_file_size()
    if (size := path.stat().st_size) < expected_size:
        raise InputError(
            f"{path} is truncated: it has {size:,} bytes, and its header describes "
            f"{expected_size:,}. Copy or download it again."
        )


class _HeaderReader:
    def __init__(self, file: BinaryIO, count_size: int, offset_size: int) -> None:
        self.file, self.count_size, self.offset_size = file, count_size, offset_size

    def compute_file_size(self) -> int:
        """Return the end offset of the last variable. The record dimension has length 0."""
        record_count = self._read_count()
        lengths = [self._read_count() for _ in self._iterate_list()]
        self._skip_attributes()
        end_offsets, record_variables = [0], []
        for _ in self._iterate_list():
            shape = [lengths[self._read_count()] for _ in range(self._read_count())]
            self._skip_attributes()
            size = prod(filter(None, shape)) * self._read_element_size()
            self._read_count()  # `vsize`, which overflows for large variables
            end_offset = self._read_integer(self.offset_size) + size
            if 0 not in shape:
                end_offsets.append(end_offset)
            elif record_count:
                record_variables.append((size, end_offset))
        sizes = [size for size, _ in record_variables]
        record_size = sum(map(_align_size, sizes) if len(sizes) > 1 else sizes)
        return max(
            end_offsets
            + [end_offset + (record_count - 1) * record_size for _, end_offset in record_variables]
        )

    def _iterate_list(self) -> Iterator[None]:
        """Yield after skipping the name of each dimension, attribute or variable in a list."""
        self._read_integer(TAG_SIZE)
        for _ in range(self._read_count()):
            self.file.seek(_align_size(self._read_count()), 1)
            yield

    def _skip_attributes(self) -> None:
        for _ in self._iterate_list():
            self.file.seek(_align_size(self._read_element_size() * self._read_count()), 1)

    def _read_element_size(self) -> int:
        return ELEMENT_SIZES[self._read_integer(TAG_SIZE)]

    def _read_count(self) -> int:
        return self._read_integer(self.count_size)

    def _read_integer(self, size: int) -> int:
        if len(field := self.file.read(size)) < size:
            raise EOFError("the header is truncated")
        return int.from_bytes(field)


def _align_size(size: int) -> int:
    return size + -size % ALIGNMENT
