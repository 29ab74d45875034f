"""Stack samples along a new axis, aligned by label."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray

from ...errors import InputError
from ...messages import Message
from ...naming import format_list, format_shape
from ..candidates import MAX_CELLS
from ..request import DIMS_OPTION, VALUE_OPTION
from .alignment import GRID_REMEDY, MergedAxis, count_shared_labels, describe_labels
from .paths import build_sample_names
from .sample import Sample

MIN_FILLED_FRACTION = 0.5  # of the cells of the stack; below it, the files are not one data set


@dataclass
class Grid:
    """The labels that some samples share.

    Attributes:
        members: The samples, by their index in the stack.
        axes: The axis of those samples that each axis of the stack takes.
    """

    members: dict[int, Sample]
    axes: tuple[int, ...] = ()

    @property
    def first(self) -> Sample:
        return next(iter(self.members.values()))

    def get_labels(self, axis: int) -> pd.Index | None:
        layout = self.first.layout
        return layout.indexes.get(layout.dims[axis])

    def list_names(self) -> list[str]:
        return [sample.path.name for sample in self.members.values()]


def stack_samples(samples: list[Sample], sample_dim: str, notes: list[str]) -> xarray.DataArray:
    """Return `samples` on the union of their labels, and append to `notes` how they differ."""
    reference, *others = grids = _group_by_grid(samples)
    layout = reference.first.layout
    if sample_dim in layout.dims:
        raise InputError(
            Message(
                f"{reference.first.path} already has an axis {sample_dim!r}. Give the axis of the "
                "files another name, as the first in ",
                DIMS_OPTION,
                ".",
            )
        )
    for grid in grids:
        grid.axes = _find_axis_order(grid, reference)
    if names := [
        name for grid in others if _is_swapped(grid, layout) for name in grid.list_names()
    ]:
        notes.append(
            f"Transposed {format_list(names)}, whose rows have the labels of the columns of "
            f"{reference.first.path.name}."
        )
    coords, indices_by_axis = _merge_axes(grids, notes)
    shape = [len(coords.get(dim, range(size))) for dim, size in layout.sizes.items()]
    is_float32 = all(sample.values.dtype == np.float32 for sample in samples)
    values = np.full((len(samples), *shape), np.nan, np.float32 if is_float32 else np.float64)
    for grid, *indices in zip(grids, *indices_by_axis, strict=True):
        is_complete = all(map(np.array_equal, indices, map(np.arange, shape), strict=True))
        cells = () if is_complete else np.ix_(*indices)
        for index, sample in grid.members.items():
            values[(index, *cells)] = sample.values.transpose(grid.axes)
    coords[sample_dim] = np.array(build_sample_names([sample.path for sample in samples]))
    coords = _merge_auxiliary_coordinates(samples, sample_dim, not others, notes) | coords
    return xarray.DataArray(values, coords, (sample_dim, *layout.dims), layout.name)


def _group_by_grid(samples: list[Sample]) -> list[Grid]:
    """Return the distinct grids: the most common first and, among equals, the largest."""
    grids: dict[Any, Grid] = {}
    grid_by_layout: dict[int, Grid] = {}
    for index, sample in enumerate(samples):
        if id(layout := sample.layout) not in grid_by_layout:
            labels = [tuple(layout.indexes.get(dim, ())) for dim in layout.dims]
            key = layout.dims, layout.shape, sample.has_named_axes, *labels
            grid_by_layout[id(layout)] = grids.setdefault(key, Grid({}))
        grid_by_layout[id(layout)].members[index] = sample
    return sorted(grids.values(), key=lambda grid: (-len(grid.members), -grid.first.values.size))


def _find_axis_order(grid: Grid, reference: Grid) -> tuple[int, ...]:
    """Match the axes by name, or for a matrix without names, by their labels."""
    dims, expected_dims = grid.first.layout.dims, reference.first.layout.dims
    if set(dims) != set(expected_dims):
        raise InputError(
            Message(
                f"{grid.first.path} has the axes {dims}, but {reference.first.path} has "
                f"{expected_dims}. Select the same data from each with ",
                DIMS_OPTION,
                " and ",
                VALUE_OPTION,
                ", or leave that file out.",
            )
        )
    axes = tuple(map(dims.index, expected_dims))
    if len(axes) == 2 and not grid.first.has_named_axes and grid is not reference:
        shared_count, _ = _compare_labels(grid, axes, reference)
        swapped_count, is_nested = _compare_labels(grid, axes[::-1], reference)
        if is_nested and swapped_count > shared_count:
            return axes[::-1]
    return axes


def _compare_labels(grid: Grid, axes: tuple[int, ...], reference: Grid) -> tuple[int, bool]:
    """Return the count of shared cells, and whether on each axis one grid contains the other."""
    cell_count, is_nested = 1, True
    for reference_axis, axis in enumerate(axes):
        labels, expected = grid.get_labels(axis), reference.get_labels(reference_axis)
        if labels is None or expected is None:
            return 0, False
        cell_count *= (count := count_shared_labels(labels, expected))
        is_nested &= count == min(len(labels), len(expected))
    return cell_count, is_nested


def _is_swapped(grid: Grid, layout: xarray.DataArray) -> bool:
    return tuple(grid.first.layout.dims[axis] for axis in grid.axes) != layout.dims


def _merge_axes(grids: list[Grid], notes: list[str]) -> tuple[dict[Any, Any], list[list[Any]]]:
    """Return the coordinates of the stack, and for each axis, the indices of each grid."""
    reference = grids[0].first
    shape = list(reference.values.shape)
    coords, indices_by_axis = {}, []
    sample_count = sum(len(grid.members) for grid in grids)
    value_count = sum(len(grid.members) * grid.first.values.size for grid in grids)
    max_cell_count = min(value_count / MIN_FILLED_FRACTION, MAX_CELLS)
    for axis, dim in enumerate(reference.layout.dims):
        if not (grid_labels := _list_axis_labels(grids, axis)):
            indices_by_axis.append([np.arange(shape[axis])] * len(grids))
            continue
        merged = MergedAxis.from_labels(str(dim), grid_labels[0], reference.path)
        indices = []
        for grid, labels in zip(grids, grid_labels, strict=True):
            indices.append(merged.add_labels(labels, grid.first.path))
            shape[axis] = len(merged.labels)
            if sample_count * prod(shape) > max_cell_count:
                raise InputError(_describe_sparse_stack(grids, grid, (sample_count, *shape)))
        order = merged.compute_order(len(grid_labels[0]))
        ranks, labels = np.argsort(order), merged.labels[order]
        indices_by_axis.append([ranks[grid_indices] for grid_indices in indices])
        coordinate = reference.layout[dim].variable
        if not labels.equals(grid_labels[0]):
            is_text = labels.inferred_type == "string"
            values = labels.to_numpy(str) if is_text else labels
            coordinate = xarray.Variable([dim], values, coordinate.attrs)
        coords[dim] = coordinate
        notes += _describe_differences(str(dim), labels, grids, indices_by_axis[-1])
        notes += _describe_respelling(str(dim), merged.respelled_paths)
    return coords, indices_by_axis


def _list_axis_labels(grids: list[Grid], axis: int) -> list[pd.Index]:
    """Return each grid's labels along `axis` of the stack; none if the files are unlabeled."""
    reference = grids[0].first
    dim, is_labeled = reference.layout.dims[axis], grids[0].get_labels(axis) is not None
    grid_labels = []
    for grid in grids:
        labels, sample = grid.get_labels(grid.axes[axis]), grid.first
        if (labels is not None) != is_labeled:
            labeled, unlabeled = (reference, sample) if is_labeled else (sample, reference)
            raise InputError(
                f"{labeled.path} has labels along {dim} and {unlabeled.path} has none, so they "
                "cannot be aligned. Save both with labels."
            )
        if labels is not None:
            grid_labels.append(labels)
        elif sample.values.shape[grid.axes[axis]] != reference.values.shape[axis]:
            raise InputError(
                f"{sample.path} is {format_shape(sample.values.shape)} and {reference.path} is "
                f"{format_shape(reference.values.shape)}, with no labels along {dim} to align "
                "them by. Save them with labels, or with one shape."
            )
    return grid_labels


def _describe_sparse_stack(grids: list[Grid], grid: Grid, shape: tuple[int, ...]) -> str:
    other = grids[0] if grid is not grids[0] else min(grids, key=lambda g: g.first.values.size)
    descriptions = (
        f"{entry.first.path} has "
        + " by ".join(describe_labels(labels) for labels in entry.first.layout.indexes.values())
        for entry in (grid, other)
    )
    return (
        f"Merging the labels of the files would give an array of {format_shape(shape)} or more, in "
        f"which most cells are missing: {', and '.join(descriptions)}. {GRID_REMEDY}"
    )


def _describe_differences(
    dim: str, labels: pd.Index, grids: list[Grid], indices: list[Any]
) -> list[str]:
    """Name the files that lack labels of the most common grid, and those that add labels."""
    absences, additions = [], []
    for grid, grid_indices in zip(grids[1:], indices[1:], strict=True):
        names = format_list(grid.list_names())
        if len(absent := np.setdiff1d(indices[0], grid_indices)):
            absences.append(f"{describe_labels(labels[absent])} in {names}")
        if len(added := np.setdiff1d(grid_indices, indices[0])):
            additions.append(f"{describe_labels(labels[added])} in {names}")
    return [
        template.format(dim, format_list(entries))
        for template, entries in (
            ("Absent along {}, and so missing cells: {}.", absences),
            ("Present along {} in only some files, and missing cells in the rest: {}.", additions),
        )
        if entries
    ]


def _describe_respelling(dim: str, paths: list[Path]) -> list[str]:
    names = format_list(path.name for path in paths)
    return [f"Matched labels along {dim} that {names} spells differently."] if paths else []


def _merge_auxiliary_coordinates(
    samples: list[Sample], sample_dim: str, has_one_grid: bool, notes: list[str]
) -> dict[Any, Any]:
    """Stack the scalar coordinates, and keep other non-index ones that are equal in all files."""
    variables_by_name: dict[Any, list[Any]] = {}
    for sample in samples:
        for name, variable in sample.layout.coords.variables.items():
            if name not in sample.layout.dims:
                variables_by_name.setdefault(name, []).append(variable)
    coords = {}
    for name, variables in variables_by_name.items():
        if len(variables) < len(samples) or name == sample_dim:
            continue
        if not any(variable.ndim for variable in variables):
            coords[name] = sample_dim, np.stack([variable.values for variable in variables])
        elif has_one_grid and all(map(variables[0].equals, variables)):
            coords[name] = variables[0]
    if names := [str(name) for name in variables_by_name if name not in coords]:
        notes.append(f"Dropped the coordinates {format_list(names)}, which differ between files.")
    return coords
