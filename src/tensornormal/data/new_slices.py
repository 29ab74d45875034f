"""Match requested coordinates with the slices of a model, and append those that it lacks."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..linalg import Array, is_instance
from ..naming import format_label, format_list
from .coordinates import Slices
from .frame import Frame, is_labeled, to_coordinate
from .stack import Stack

# A requested coordinate equals the model's within this relative error, which admits float32.
COORDINATE_TOLERANCE = 1e-6
COORDS_EXAMPLE = '{"date": dates}, or {"station": names, "lat": ("station", latitudes)}'


@dataclass(frozen=True)
class SliceRequest:
    """Requested slices of some modes. The other modes keep all their slices.

    Attributes:
        shape: The shape of the model.
        extended: The model's modes, with the new slices after their own. It is always labeled.
        indices: For each requested mode, the index of each requested slice in `extended`.
        unlabeled_modes: The modes whose new slices were given other coordinates, but no labels.
    """

    shape: tuple[int, ...]
    extended: Frame
    indices: dict[int, Array]
    unlabeled_modes: tuple[int, ...] = ()

    @classmethod
    def from_coords(cls, modes: Frame, coords: Any) -> Self:
        """Parse `coords`, which has the form of xarray's argument of that name."""
        import pandas

        frame = modes.fill_labels(
            {
                mode: (None, pandas.RangeIndex(size))
                for mode, size in enumerate(modes.shape)
                if modes.get_labels(mode) is None
            }
        )
        indices, unlabeled_modes = {}, []
        for mode, columns in _group_coordinates(modes, frame, coords).items():
            if frame.dims[mode] not in columns:
                unlabeled_modes.append(mode)
            frame, indices[mode] = _append_slices(frame, mode, columns)
        return cls(modes.shape, frame, indices, tuple(unlabeled_modes))

    @property
    def extended_modes(self) -> list[int]:
        """The modes that have new slices."""
        return [mode for mode in self.indices if self.extended.shape[mode] > self.shape[mode]]

    def format_new_slices(self, mode: int) -> str:
        new_indices = range(self.shape[mode], self.extended.shape[mode])
        return self.extended.names.format_slices(mode, new_indices)

    def select_slices(self, x: Array) -> Array:
        """Return the requested cells of `x`, whose last axes are the extended modes."""
        for mode, indices in self.indices.items():
            x = x.take(indices, mode - len(self.shape))
        return x

    def repeat_slices(self, x: Array) -> Array:
        """Like `select_slices` for the model's modes. A new slice is a copy of the last one."""
        for mode, indices in self.indices.items():
            x = x.take(indices, mode - len(self.shape), mode="clip")
        return x

    def find_new_cells(self) -> Array:
        """Return a mask of the requested cells that lie in a new slice."""
        axes = [self.indices.get(mode, np.arange(size)) for mode, size in enumerate(self.shape)]
        return sum(
            map(np.greater_equal, np.ix_(*axes), self.shape, strict=True), np.zeros((), bool)
        )

    def build_stack(self, source: Stack) -> Stack:
        """Return the requested cells of `source`, in its layout, with NaN in the new slices."""
        values = np.where(self.find_new_cells(), np.nan, self.repeat_slices(source.values))
        frame, shape = source.labeled_frame, list(source.frame.shape)
        coords = frame.coords
        for mode, indices in self.indices.items():
            shape[axis := source.mode_axes[mode]] = len(indices)
            if coords is not None:
                columns = _read_columns(self.extended, mode, indices)
                labels, dim = columns.pop(self.extended.dims[mode]), frame.dims[axis]
                columns |= {} if mode in self.unlabeled_modes else {dim: labels}
                coords = _replace_coordinates(coords, dim, columns)
        slice_orders = {
            mode: order for mode, order in source.slice_orders.items() if mode not in self.indices
        }
        frame = replace(frame, shape=tuple(shape), coords=coords)
        return Stack(values, frame, source.sample_axes, source.mode_axes, slice_orders)


def _read_columns(frame: Frame, mode: int, indices: Any = slice(None)) -> dict[Hashable, Any]:
    """Return each coordinate along `mode` as a pandas index."""
    slices = Slices.from_mode(frame, mode).select_slices(indices)
    return {name: slices.get_index(name).to_flat_index() for name in slices.list_coordinate_names()}


def _replace_coordinates(coords: Any, dim: Hashable, columns: Mapping[Hashable, Any]) -> Any:
    variables = {name: (dim, to_coordinate(index)) for name, index in columns.items()}
    return coords.drop_dims(dim, errors="ignore").assign_coords(variables)


def _group_coordinates(modes: Frame, frame: Frame, coords: Any) -> dict[int, dict[Hashable, Any]]:
    """Return the requested coordinates by mode and name. `frame` is `modes` with labels."""
    if is_labeled(coords) or is_instance(coords, "xarray", "Dataset"):
        coords = coords.coords
    if not isinstance(coords, Mapping) or not coords:
        raise InputError(f"coords must map modes to their labels, as in {COORDS_EXAMPLE}.")
    mode_by_name = {
        name: mode
        for mode in range(len(frame.shape))
        for name in Slices.from_mode(frame, mode).list_coordinate_names()
    }
    grouped: dict[int, dict[Hashable, Any]] = {}
    for name, values in coords.items():
        dim = None
        if isinstance(values, tuple) and len(values) in (2, 3) and np.ndim(values[1]):
            dim, values = values[:2]
            dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        elif is_labeled(values) and values.ndim == 1 and values.dims[0] in modes.dims:
            dim = values.dims[0]
        if name in mode_by_name:
            mode = mode_by_name[name]
        elif dim is not None:  # a coordinate that the model lacks
            mode = modes.find_axis(dim)
        elif is_labeled(values) and not values.ndim:  # left by a selection
            continue
        else:
            mode = modes.find_axis(name)
            name = frame.dims[mode]
        grouped.setdefault(mode, {})[name] = _convert_to_index(values, name)
    for mode, columns in grouped.items():
        if len({*map(len, columns.values())}) > 1:
            lengths = format_list(f"{len(index)} for {name!r}" for name, index in columns.items())
            raise InputError(
                f"The coordinates along {modes.names.format_mode(mode)} differ in length: "
                f"{lengths}. Give each one value for each slice."
            )
    return grouped


def _convert_to_index(values: Any, name: Hashable) -> Any:
    import pandas

    if is_labeled(values) and values.ndim <= 1:
        values = values.variable.set_dims(values.dims or "slice").to_index()
    if not pandas.api.types.is_list_like(values):
        values = [values[()] if isinstance(values, np.ndarray) else values]
    if getattr(values, "ndim", 1) != 1 or not len(values := pandas.Index(values)):
        raise InputError(f"The coordinate {name!r} must be one value or a non-empty vector.")
    return values.to_flat_index()


def _convert_like(index: Any, known: Any, name: Hashable) -> Any:
    """Return `index` with the type of the model's coordinate `known`: text may stand for it."""
    import pandas

    kind, is_text = known.dtype.kind, index.inferred_type == "string"
    try:
        if known.inferred_type == "period":
            return pandas.PeriodIndex(index, freq=known[0].freq).astype(known.dtype)
        if kind in "mM" and index.dtype.kind in "fiub":
            raise ValueError("they are numbers")
        if kind == "M" or known.inferred_type == "date":
            # Other spellings can be read day first or month first.
            dates = pandas.DatetimeIndex(
                pandas.to_datetime(index, format="ISO8601") if is_text else index
            )
            if kind != "M":
                return pandas.Index(dates.date)
            return dates.tz_convert(known.tz) if dates.tz else dates.tz_localize(known.tz)
        if kind == "m":
            return pandas.to_timedelta(index)
        if kind in "fiu" and is_text:
            index = pandas.to_numeric(index)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The requested values of {name!r} are not like those of the fit, such as "
            f"{format_label(known[0])}: {str(error).partition('. ')[0].rstrip('.')}."
        ) from None
    return index.astype(known.dtype) if kind == "f" and index.dtype.kind in "fiu" else index


def _append_slices(frame: Frame, mode: int, columns: dict[Hashable, Any]) -> tuple[Frame, Array]:
    """Return `frame` with the new slices of `columns`, and the index of each requested slice."""
    import pandas

    dim, size, known = frame.dims[mode], frame.shape[mode], _read_columns(frame, mode)
    columns = {
        name: _convert_like(index, known[name], name) if name in known else index
        for name, index in columns.items()
    }
    count = len(next(iter(columns.values())))
    indices = np.full(count, -1)
    if dim in columns:
        indices = _find_labels(known[dim], columns[dim], frame.names.format_mode(mode))
    is_new, extended = indices < 0, {}
    new_indices = size + np.arange(is_new.sum())
    for name in known | columns:
        segments = [pandas.Series(known[name])] if name in known else []
        if name in columns and segments:
            _check_agreement(known[name], columns[name], name, Slices(frame, mode, indices))
        if name in columns and (is_new.any() or not segments):
            segments.append(pandas.Series(columns[name][is_new], new_indices))
        column = pandas.concat(segments).reindex(range(size + len(new_indices)))
        extended[name] = pandas.Index(column)
    indices[is_new] = new_indices
    shape = (*frame.shape[:mode], len(extended[dim]), *frame.shape[mode + 1 :])
    coords = _replace_coordinates(frame.coords, dim, extended)
    return replace(frame, shape=shape, coords=coords), indices


def _find_labels(known: Any, requested: Any, mode_name: str) -> Array:
    """Return the index of each requested label in `known`, or -1 if it is new."""
    if requested.hasnans:
        raise InputError(f"A requested label of {mode_name} is missing. Give each slice a label.")
    for index, subject in (requested, "coords"), (known, "The data of the fit"):
        if not index.is_unique:
            repeated = format_list(map(format_label, index[index.duplicated()].unique()))
            raise InputError(
                f"{subject} repeats the labels {repeated} of {mode_name}. Give each slice a "
                "unique label."
            )
    return np.array(known.get_indexer(requested))


def _check_agreement(known: Any, requested: Any, name: Hashable, slices: Slices) -> None:
    """Raise an `InputError` if a slice of the model is requested at another coordinate."""
    positions = np.flatnonzero((slices.indices >= 0) & ~requested.isna())
    expected, actual = known[slices.indices[positions]], requested[positions]
    is_equal = np.asarray(expected == actual)
    if expected.dtype.kind == actual.dtype.kind == "f":
        is_equal = np.isclose(actual, expected, COORDINATE_TOLERANCE, 0)
    if not is_equal.all():
        raise InputError(
            f"coords gives {slices.format_slices(positions[~is_equal])} another {name!r} than the "
            "data of the fit. Give a new slice a new label."
        )
