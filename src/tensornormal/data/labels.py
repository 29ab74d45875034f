"""Convert every labeled input to one type, `xarray.DataArray`.

The inputs are pandas objects, and nested lists or tuples of pandas or xarray objects. A `layout`
is the frame that the input will be matched with; it supplies the names that pandas may omit.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_instance
from .frame import Frame, is_labeled, make_unique, to_coordinate


def is_pandas(value: object) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")


def is_default_index(index: Any) -> bool:
    """Return whether `index` is the default 0, 1, ... that pandas assigns to unlabeled values."""
    return is_instance(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)


def has_same_labels(first: Any, second: Any) -> bool:
    """Return whether two indexes differ at most in order. False if either is None."""
    if first is None or second is None or len(first) != len(second):
        return False
    return set(first) == set(second)


def pair_by_labels(
    indexes: Mapping[int, Any], layout: Frame, dims: Sequence[Hashable]
) -> dict[int, Hashable]:
    """Map each axis in `indexes` to the one of `dims` that has its labels, if none is ambiguous."""
    pairs = [
        (axis, dim)
        for axis, index in indexes.items()
        for position, dim in enumerate(layout.dims)
        if dim in dims
        and not is_default_index(index)
        and has_same_labels(index, layout.get_labels(position))
    ]
    is_one_to_one = len(dict(pairs)) == len({dim for _, dim in pairs}) == len(pairs)
    return dict(pairs) if is_one_to_one else {}


def resolve_index(index: Any, expected: Any, subject: str) -> Any:
    """Return `index`, or the `expected` labels if it is a default index, which means positions."""
    if not is_default_index(index) or expected is None or len(index) != len(expected):
        return index
    if has_same_labels(index, expected) and not index.equals(expected):
        raise InputError(
            f"{subject} has the default index 0 to {len(index) - 1}, and must match the same "
            "numbers in another order, so it could mean labels or positions. For labels, reorder "
            "it with .reindex(); for positions, pass .to_numpy()."
        )
    return expected


def get_axis_names(source: Any) -> list[Hashable]:
    """Return the axis names of an xarray or pandas object; empty for other types."""
    if is_pandas(source):
        return [index.name for index in source.axes]
    return list(source.dims) if is_labeled(source) else []


def get_indexes(source: Any) -> list[Any]:
    """Return the index or None for each axis of an xarray or pandas object; otherwise empty."""
    if is_pandas(source):
        return list(source.axes)
    return [*map(source.indexes.get, source.dims)] if is_labeled(source) else []


def convert_labeled(
    source: Any, subject: str, layout: Frame | None = None, extra_axis: int = 0
) -> Any:
    """Return a DataArray if `source` has any labels, and otherwise `source` itself.

    Args:
        extra_axis: The position of the additional axis, if `source` has one more than `layout`.
    """
    if type(source) is np.ndarray or is_labeled(source):
        return source
    if (ndim := _count_labeled_axes(source)) is None:
        return source
    return _Converter.from_layout(subject, ndim, layout, extra_axis).convert_element(source, 0)


def label_array(
    values: Array, names: Sequence[Hashable], indexes: Sequence[Any], subject: str, layout: Frame
) -> Any:
    """Build a DataArray from a name and an index for each axis, each of which may be None."""
    return _Converter.from_layout(subject, values.ndim, layout, 0).label_values(
        values, names, indexes, 0
    )


def _count_labeled_axes(source: Any) -> int | None:
    """Return the list depth plus the `ndim` of the first labeled element, or None without one."""
    if is_labeled(source) or is_pandas(source):
        return int(source.ndim)
    if not isinstance(source, list | tuple) or not source or np.isscalar(source[0]):
        return None
    counts = (count for item in source if (count := _count_labeled_axes(item)) is not None)
    count = next(counts, None)
    if count is None or (count == 0 and not all(map(is_labeled, source))):
        return None
    return count + 1


@dataclass(frozen=True)
class _Converter:
    """Converts one input, and recursively the elements of its lists.

    Attributes:
        dims: The default name of each axis of the result.
        layout: The frame to match. The input's axis names override `dims` that it lacks.
        resolves_defaults: Whether a default pandas index takes the labels of `layout`.
    """

    subject: str
    dims: tuple[Hashable, ...]
    layout: Frame
    resolves_defaults: bool = True

    @classmethod
    def from_layout(
        cls, subject: str, ndim: int, layout: Frame | None, extra_axis: int
    ) -> _Converter:
        if layout is None or not layout.is_labeled or ndim < len(layout.dims):
            return cls(subject, tuple(f"dim_{axis}" for axis in range(ndim)), Frame(()))
        dims = list(layout.dims)
        position = extra_axis if ndim == len(dims) + 1 else 0
        while len(dims) < ndim:
            dims.insert(position, make_unique("observation", dims))
        return cls(subject, tuple(dims), layout)

    def convert_element(self, source: Any, depth: int) -> Any:
        """Convert an element that is nested in `depth` lists."""
        if _count_labeled_axes(source) != len(self.dims) - depth:
            raise InputError(
                f"{self.subject} mixes labeled and unlabeled elements, or elements with different "
                "numbers of axes. Give all elements the same axes and labels."
            )
        if is_labeled(source):
            return source
        if not is_pandas(source):
            return self._stack_elements(source, depth)
        import pandas

        values = source.to_numpy()
        if values.dtype == object:  # nullable columns give pandas.NA
            values = np.where(pandas.isna(values), np.nan, values)
        return self.label_values(values, get_axis_names(source), source.axes, depth)

    def label_values(
        self, values: Array, names: Sequence[Hashable], indexes: Sequence[Any], depth: int
    ) -> Any:
        import xarray

        names, indexes = list(names), list(indexes)
        for axis, index in enumerate(indexes):
            if is_instance(index, "pandas", "MultiIndex"):
                levels = [name for name in index.names if name in self.layout.dims]
                if len(levels) == 1:  # the other levels are metadata, as TLViz adds them
                    names[axis], indexes[axis] = levels[0], index.get_level_values(levels[0])
        dims, coords = self._choose_dims(names, indexes, depth), {}
        for dim, index in zip(dims, indexes, strict=True):
            if self.resolves_defaults:
                index = resolve_index(index, self._get_labels(dim), self.subject)
            if index is not None:
                coords[dim] = to_coordinate(index)
        return xarray.DataArray(values, coords, dims)

    def _get_labels(self, dim: Hashable) -> Any:
        return (
            self.layout.get_labels(self.layout.dims.index(dim)) if dim in self.layout.dims else None
        )

    def _choose_dims(
        self, names: Sequence[Hashable], indexes: Sequence[Any], depth: int
    ) -> list[Hashable]:
        """Pair axes with `dims` by name, then by an unambiguous label set, then by position."""
        dim_by_axis: dict[int, Hashable] = {}
        for axis, name in enumerate(names):
            if name in self.layout.dims and name not in dim_by_axis.values():
                dim_by_axis[axis] = name
        dim_by_axis |= pair_by_labels(
            {axis: index for axis, index in enumerate(indexes) if axis not in dim_by_axis},
            self.layout,
            [dim for dim in self.dims if dim not in dim_by_axis.values()],
        )
        remaining_dims = [dim for dim in self.dims if dim not in dim_by_axis.values()][depth:]
        other_axes = [axis for axis in range(len(names)) if axis not in dim_by_axis]
        for axis, dim in zip(other_axes, remaining_dims, strict=True):
            if dim not in self.layout.dims and isinstance(name := names[axis], str):
                dim = make_unique(name, [*dim_by_axis.values(), *(set(self.dims) - {dim})])
            dim_by_axis[axis] = dim
        return [dim_by_axis[axis] for axis in range(len(names))]

    def _stack_elements(self, items: Sequence[Any], depth: int) -> Any:
        """Stack elements along a new first axis, in the axis and label order of the first."""
        import xarray

        first, converter = self.convert_element(items[0], depth + 1), self
        frame = Frame.from_array(first, first)
        if not self.layout.is_labeled:
            converter = _Converter(
                self.subject, (*self.dims[: depth + 1], *first.dims), frame, False
            )
        arrays = [first] + [
            _align_element(
                converter.convert_element(item, depth + 1),
                frame,
                f"{self.subject} at index {position}",
            )
            for position, item in enumerate(items[1:], 1)
        ]
        labels = _get_series_names(items)
        dim = self._choose_list_dim(arrays, labels, depth)
        try:
            result = xarray.concat(
                arrays, dim, coords="different", compat="equals", join="override"
            )
        except ValueError as error:
            raise InputError(
                f"{self.subject} has elements that cannot be stacked: {error}"
            ) from None
        return result if labels is None else result.assign_coords({dim: labels})

    def _choose_list_dim(self, arrays: Sequence[Any], labels: Any, depth: int) -> Hashable:
        """Name a list's axis by its `labels`, an identifying scalar coordinate, or its position."""
        first = arrays[0]
        remaining_dims = [dim for dim in self.dims if dim not in first.dims]
        if paired := pair_by_labels({0: labels}, self.layout, remaining_dims):
            return paired[0]
        # Iterating over a DataArray stores each element's label as a scalar coordinate.
        label_counts = {
            name: len({array.coords[name].item() for array in arrays if name in array.coords})
            for name, coordinate in first.coords.items()
            if not coordinate.ndim
        }
        layout_dims = [dim for dim in remaining_dims if dim in self.layout.dims]
        if varying := [dim for dim in layout_dims if label_counts.get(dim, 0) > 1]:
            return varying[0]
        if remaining_dims[depth] in layout_dims:
            return remaining_dims[depth]
        if unique := [name for name, count in label_counts.items() if count == len(arrays) > 1]:
            return unique[0]
        return make_unique(str(remaining_dims[depth]), [*first.dims, *first.coords])


def _get_series_names(items: Sequence[Any]) -> Array | None:
    """Return the names of `items` as axis labels, if all are Series with unique names."""
    if not all(is_instance(item, "pandas", "Series") for item in items):
        return None
    import pandas

    names = pandas.Index([item.name for item in items], tupleize_cols=False)
    return names.to_numpy() if names.is_unique and not names.hasnans else None


def _align_element(array: Any, first_frame: Frame, subject: str) -> Any:
    """Reorder the axes and labels of the list element `array` to match `first_frame`."""
    if set(array.dims) != set(first_frame.dims):
        raise InputError(
            f"{subject} has the dimensions {array.dims}, and the first element has "
            f"{first_frame.dims}. Rename them to match."
        )
    array = array.transpose(*first_frame.dims)
    for axis, (dim, index) in enumerate(zip(first_frame.dims, get_indexes(array), strict=True)):
        if (index is None) != (first_frame.get_labels(axis) is None):
            raise InputError(
                f"{subject} and the first element must both have labels along {dim!r}, or neither."
            )
        if (
            order := first_frame.match_labels(axis, index, subject, "The first element")
        ) is not None:
            array = array.isel({dim: order})
    return array
