"""Stack observations on axis 0, and restore the user's axis order and labels in results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_chunked, move_to_device, permute_axes, reshape_array, take_slices
from ..naming import format_shape
from .chunked import (
    convert_chunks,
    is_large_file,
    load_values,
    mask_file_values,
    open_chunked,
    rechunk_by_observation,
)
from .frame import Frame, Tensor, is_unnamed
from .labels import convert_labeled, pair_by_labels
from .validation import read_numbers_without_loading


@dataclass(eq=False)
class Stack:
    """The user's array as (observations, *modes).

    Attributes:
        values: The stacked array, which may be a device or chunked array; a view if possible.
        frame: The axes in the user's order.
        sample_axes: The axes of `frame` that index observations.
        mode_axes: The axis of `frame` for each mode.
        slice_orders: For each reordered mode, the original index of each slice of `values`.
        model_modes: The modes that the array was matched with, if any.
    """

    values: Array
    frame: Frame
    sample_axes: tuple[int, ...]
    mode_axes: tuple[int, ...]
    slice_orders: dict[int, Array]
    model_modes: Frame | None = None

    @cached_property
    def labeled_frame(self) -> Frame:
        """`frame`, with the model's names and labels for the modes that have none."""
        modes = self.model_modes
        if modes is None or not modes.is_labeled:
            return self.frame
        return self.frame.fill_labels(
            {
                axis: (modes.dims[mode], modes.get_labels(mode))
                for mode, axis in enumerate(self.mode_axes)
            }
        )

    @cached_property
    def modes(self) -> Frame:
        return self.frame.select_axes(self.mode_axes)

    @cached_property
    def samples(self) -> Frame:
        return self.frame.select_axes(self.sample_axes)

    def load_values(self, subject: str) -> Stack:
        """Return this stack with NumPy values. Results are still returned on the original device.

        `subject` names the operation that needs NumPy values, for the error message.
        """
        if isinstance(self.values, np.ndarray):
            return self
        return replace(self, values=load_values(self.values, subject))

    def with_device(self, device_array: Array) -> Stack:
        """Return this stack with results on the device of `device_array`; None selects NumPy."""
        return (
            self
            if device_array is self.frame.device_array
            else replace(self, frame=self.frame.with_device(device_array))
        )

    def format_cell(self, index: Sequence[int]) -> str:
        """Format the `index` of a cell of `values` in the user's axis order and labels."""
        observation, *cell = map(int, index)
        cell = [
            self.slice_orders[mode][position] if mode in self.slice_orders else position
            for mode, position in enumerate(cell)
        ]
        stacked_index: list[Any] = [
            *(np.unravel_index(observation, self.samples.shape) if self.sample_axes else ()),
            *cell,
        ]
        order = np.argsort(self.sample_axes + self.mode_axes)
        return self.frame.names.format_cell(int(stacked_index[axis]) for axis in order)

    def unstack_array(self, stacked: Array) -> Array:
        """Return `stacked`, which is shaped like `values`, in the user's axis and slice order."""
        for mode, slice_order in self.slice_orders.items():
            stacked = take_slices(stacked, np.argsort(slice_order), mode + 1)
        order = self.sample_axes + self.mode_axes
        shape = [self.frame.shape[axis] for axis in order]
        return permute_axes(reshape_array(stacked, *shape), [*map(order.index, range(len(order)))])

    def restore_layout(self, stacked: Array) -> Tensor:
        """Return `stacked`, which is shaped like `values`, with the user's layout and labels."""
        return self.frame.wrap_array(self.unstack_array(stacked))

    def wrap_observation_values(self, values: Array) -> Tensor:
        """Label `values`, one per observation. Return a scalar if there is no sample axis."""
        if not self.sample_axes:
            return move_to_device(values[0], self.frame.device_array)
        if self.frame.is_unlabeled_numpy and len(self.sample_axes) == 1:
            return values
        return self.samples.wrap_array(reshape_array(values, *self.samples.shape))


def stack_data(data: Any, sample_dim: Any) -> Stack:
    """Stack the data of a fit, which defines the modes."""
    values, frame = _read_values(data, "The data")
    sample_axes = () if sample_dim is None else (frame.find_axis(sample_dim, "sample dimension"),)
    mode_axes = tuple(axis for axis in range(len(frame.shape)) if axis not in sample_axes)
    if not mode_axes:
        raise InputError(
            f"The data has shape {frame.shape}, which leaves an observation no axis. For "
            "observations that are single numbers, add an axis of length 1."
        )
    return _build_stack(values, frame, sample_axes, mode_axes, {}, "The data")


def stack_for_model(modes: Frame, source: Any, subject: str, sample_axis: int = 0) -> Stack:
    """Stack `source`, whose modes must match `modes`, those of a model.

    Labeled arrays are matched by name and coordinate. In an unlabeled array the modes come last,
    except that a single axis of observations is at `sample_axis`.
    """
    values, frame = _read_values(convert_labeled(source, subject, modes, sample_axis), subject)
    order, slice_orders = len(modes.shape), {}
    if modes.is_labeled and frame.is_labeled:
        axes = _pair_axes(modes, frame, sample_axis, subject)
        matches = (
            modes.match_labels(mode, frame.get_labels(axis), subject)
            for mode, axis in enumerate(axes)
        )
        slice_orders = {mode: match for mode, match in enumerate(matches) if match is not None}
    elif type(values) is np.ndarray and values.shape == modes.shape:
        return Stack(values[None], frame, (), tuple(range(order)), slice_orders, modes)
    elif type(values) is np.ndarray and values.shape[1:] == modes.shape and not sample_axis:
        return Stack(values, frame, (0,), tuple(range(1, order + 1)), slice_orders, modes)
    elif values.ndim == order + 1:
        axes = (*range(sample_axis), *range(sample_axis + 1, values.ndim))
    else:
        axes = tuple(range(max(values.ndim - order, 0), values.ndim))
    if tuple(values.shape[axis] for axis in axes) != modes.shape:
        location = f"on axis {sample_axis}" if sample_axis else "on leading axes"
        raise InputError(
            f"{subject} has shape {frame.shape}, but an observation is "
            f"{format_shape(modes.shape)}. Pass one observation, or several stacked {location}."
        )
    sample_axes = tuple(axis for axis in range(values.ndim) if axis not in axes)
    stack = _build_stack(values, frame, sample_axes, axes, slice_orders, subject)
    stack.model_modes = modes
    return stack


def _read_values(source: Any, subject: str) -> tuple[Array, Frame]:
    """Return the values and frame of `source`.

    A large file is returned unread, because chunking it requires the sample axes.
    """
    source = mask_file_values(source)
    return (
        (source, Frame.from_array(source, source))
        if is_large_file(source)
        else read_numbers_without_loading(source, subject)
    )


def _pair_axes(modes: Frame, frame: Frame, sample_axis: int, subject: str) -> tuple[int, ...]:
    """Return the axis of `frame` for each mode: by name or, if unnamed, by labels or position."""
    axes = {dim: frame.dims.index(dim) for dim in modes.dims if dim in frame.dims}
    if unmatched_dims := [dim for dim in modes.dims if dim not in axes]:
        indexes = {
            axis: frame.get_labels(axis) for axis, dim in enumerate(frame.dims) if dim not in axes
        }
        axes |= {dim: axis for axis, dim in pair_by_labels(indexes, modes, unmatched_dims).items()}
        unpaired_dims = [dim for dim in unmatched_dims if dim not in axes]
        remaining_axes = [axis for axis in indexes if axis not in axes.values()]
        if len(remaining_axes) == len(unpaired_dims) + 1 and sample_axis in remaining_axes:
            remaining_axes.remove(sample_axis)
        axes |= zip(unpaired_dims[::-1], remaining_axes[::-1], strict=False)
    for dim in unmatched_dims:
        if dim not in axes or not (is_unnamed(dim) or is_unnamed(frame.dims[axes[dim]])):
            raise InputError(
                f"{subject} has no dimension {dim!r}: it has {frame.dims}, and the model has "
                f"{modes.dims}. Rename its dimensions to match."
            )
    return tuple(axes[dim] for dim in modes.dims)


def _build_stack(
    values: Array,
    frame: Frame,
    sample_axes: tuple[int, ...],
    mode_axes: tuple[int, ...],
    slice_orders: dict[int, Array],
    subject: str,
) -> Stack:
    if is_large_file(values):
        values = convert_chunks(open_chunked(values, sample_axes), subject)
    if is_chunked(values):
        values = (
            rechunk_by_observation(values, sample_axes, subject)
            if sample_axes
            else load_values(values, "One tensor")
        )
    values = permute_axes(values, sample_axes + mode_axes)
    values = reshape_array(values, -1, *values.shape[len(sample_axes) :])
    for mode, order in slice_orders.items():
        values = take_slices(values, order, mode + 1)
    return Stack(values, frame, sample_axes, mode_axes, slice_orders)
