"""The axes of an array: their sizes and, for labeled data, their names and coordinates."""

import re
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_instance, is_on_device, move_to_device
from ..naming import AxisNames, format_list

# An array of the same type as the input: NumPy's, PyTorch's, CuPy's or an `xarray.DataArray`.
Tensor = Any


def is_labeled(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


def is_unnamed(dim: Hashable) -> bool:
    """Return whether `dim` is a generated name, such as xarray's default `dim_0`."""
    return re.fullmatch(r"dim_\d+_*", str(dim)) is not None


def make_unique(name: str, reserved: Container[Hashable]) -> str:
    while name in reserved:
        name += "_"
    return name


def to_coordinate(index: Any) -> Any:
    """Convert a pandas `index` to flat coordinate values. Dates stay, to keep their time zone."""
    return index if index.dtype.kind == "M" else index.to_numpy()


def match_labels(
    expected: Any, actual: Any, dim: Hashable, subject: str, owner: str
) -> Array | None:
    """Return the position in `actual` of each `expected` label, or None if no reordering applies.

    Args:
        subject: Names the object with the `actual` labels in error messages.
        owner: Names the object with the `expected` labels.
    """
    if expected is None or actual is None or expected.equals(actual):
        return None
    location = f"along {dim!r}"
    for index, index_owner in ((actual, subject), (expected, owner)):
        if not index.is_unique:
            repeated = format_list(map(str, index[index.duplicated()].unique()))
            raise InputError(
                f"{index_owner} repeats the labels {repeated} {location}, so the slices cannot be "
                "matched. Give each slice a unique label."
            )
    positions = actual.get_indexer(expected)
    if len(unknown_labels := actual.delete(positions[positions >= 0])):
        raise InputError(
            f"{subject} has the unknown labels {format_list(map(str, unknown_labels))} {location}. "
            f"The known labels are {format_list(map(str, expected))}. "
            "Rename or drop the unknown labels."
        )
    if (positions < 0).any():
        raise InputError(
            f"{subject} lacks the labels {format_list(map(str, expected[positions < 0]))} "
            f"{location}. Every slice must be present; `reindex` adds absent slices as "
            "missing cells."
        )
    return np.asarray(positions)


@dataclass(frozen=True, eq=False)
class Frame:
    """The shape, labels and device of an array, without its values.

    Attributes:
        coords: An `xarray.Dataset` of the coordinates, or None for an unlabeled array.
        device_array: A placeholder array on the same device, or None for NumPy.
    """

    shape: tuple[int, ...]
    dims: tuple[Hashable, ...] = ()
    coords: Any = None
    device_array: Array = None

    @classmethod
    def from_array(cls, source: Any, values: Array) -> Self:
        device_array = move_to_device(np.zeros((), bool), values) if is_on_device(values) else None
        if not is_labeled(source):
            return cls(tuple(values.shape), device_array=device_array)
        return cls(values.shape, source.dims, source.coords.to_dataset(), device_array)

    def with_device(self, device_array: Array) -> Self:
        """Return this frame on the device of `device_array`; None selects NumPy."""
        return (
            self if device_array is self.device_array else replace(self, device_array=device_array)
        )

    @property
    def is_labeled(self) -> bool:
        return self.coords is not None

    @property
    def is_unlabeled_numpy(self) -> bool:
        """Whether results need neither labels nor a device."""
        return self.coords is None and self.device_array is None

    def get_labels(self, axis: int) -> Any:
        """Return the pandas index of `axis`, or None if it has no labels."""
        return self.coords.indexes.get(self.dims[axis]) if self.is_labeled else None

    @cached_property
    def names(self) -> AxisNames:
        return AxisNames([*map(str, self.dims)], [*map(self.get_labels, range(len(self.dims)))])

    def find_axis(self, key: Any, axis_noun: str = "mode") -> int:
        """Return the index of the axis that `key` identifies by name or by index."""
        order = len(self.shape)
        if isinstance(key, Hashable) and key in self.dims:
            return self.dims.index(key)
        if isinstance(key, Integral) and not isinstance(key, bool) and -order <= int(key) < order:
            return int(key) % order
        name_choices = f"from {', '.join(map(repr, self.dims))}, or " if self.dims else ""
        hint = " Only labeled data has names." if isinstance(key, str) and not self.dims else ""
        raise InputError(
            f"There is no {axis_noun} {key!r}. "
            f"Choose {name_choices}an index from 0 to {order - 1}." + hint
        )

    def select_axes(self, axes: Sequence[int]) -> Frame:
        """Return the frame of `axes`, in that order."""
        shape = tuple(self.shape[axis] for axis in axes)
        if not self.is_labeled:
            return Frame(shape, device_array=self.device_array)
        dims = tuple(self.dims[axis] for axis in axes)
        dropped_dims = [dim for dim in self.coords.dims if dim not in dims]
        return Frame(shape, dims, self.coords.drop_dims(dropped_dims), self.device_array)

    def with_axis(self, name: str, size: int, labels: Any = None, prepend: bool = True) -> Frame:
        """Return this frame with an additional axis, whose `name` is made unique."""
        shape = (size, *self.shape) if prepend else (*self.shape, size)
        if not self.is_labeled:
            return Frame(shape, device_array=self.device_array)
        name = make_unique(name, [*self.dims, *self.coords.variables])
        coords = self.coords if labels is None else self.coords.assign_coords({name: labels})
        return Frame(
            shape, (name, *self.dims) if prepend else (*self.dims, name), coords, self.device_array
        )

    def build_matrix_frame(self, axis: int) -> Frame:
        """Return the frame of a matrix whose rows and columns are both the slices of `axis`."""
        rows, labels = self.select_axes([axis]), self.get_labels(axis)
        name = f"{rows.dims[0]}_2" if self.is_labeled else ""
        columns = None if labels is None else labels.to_flat_index().rename(None)
        return rows.with_axis(name, self.shape[axis], columns, prepend=False)

    def wrap_array(self, values: Array) -> Tensor:
        """Return `values`, which have this frame's shape, with its labels and on its device."""
        values = values if self.device_array is None else move_to_device(values, self.device_array)
        if not self.is_labeled:
            return values
        import xarray

        return xarray.DataArray(values, self.coords.coords, self.dims)

    def match_labels(
        self, axis: int, index: Any, subject: str, owner: str = "The model"
    ) -> Array | None:
        """Return the position in `index` of each label of `axis`; None if no reordering applies."""
        if not self.is_labeled:
            return None
        return match_labels(self.get_labels(axis), index, self.dims[axis], subject, owner)

    def fill_labels(self, sources: Mapping[int, tuple[Hashable, Any]]) -> Frame:
        """Return this frame with absent names and indexes taken from `sources`, by axis."""
        import xarray

        dims = list(self.dims)
        for axis in range(len(dims), len(self.shape)):
            name, _ = sources.get(axis, (None, None))
            is_usable = isinstance(name, str) and not is_unnamed(name) and name not in dims
            # The suffix prevents a match by name with xarray's default names.
            dims.append(name if is_usable else f"dim_{axis}_")
        added_coords = {
            dims[axis]: to_coordinate(index)
            for axis, (_, index) in sources.items()
            if index is not None and self.get_labels(axis) is None
        }
        coords = self.coords if self.is_labeled else xarray.Dataset()
        return Frame(self.shape, tuple(dims), coords.assign_coords(added_coords), self.device_array)


class PerModeArrays(Sequence[Tensor]):
    """A sequence of one array per mode, built on access by mode index or name."""

    def __init__(self, modes: Frame, build: Callable[[int], Tensor]) -> None:
        self._modes, self._build_array = modes, build

    def __len__(self) -> int:
        return len(self._modes.shape)

    def __getitem__(self, mode: Any) -> Any:
        if isinstance(mode, str):
            return self._build_array(self._modes.find_axis(mode))
        modes = range(len(self))[mode]
        return (
            [*map(self._build_array, modes)]
            if isinstance(modes, range)
            else self._build_array(modes)
        )

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._build_array, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PerModeArrays, (self._modes, list(self).__getitem__)

    def __repr__(self) -> str:
        return f"<one array for each of {self._modes.names.format_modes(range(len(self)))}>"
