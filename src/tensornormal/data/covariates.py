"""Read the per-observation inputs of a mean: group labels, covariates or a design."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import Array, to_numpy
from ..messages import Message
from ..naming import format_list
from .frame import Frame, is_labeled
from .labels import convert_labeled, get_indexes, is_pandas
from .stack import Stack, stack_for_model
from .validation import read_finite_numbers


def is_coordinate_names(source: Any, data: Stack, fitted_names: Sequence[str] = ()) -> bool:
    """Return whether `source` holds coordinate names instead of values.

    One string for each observation is read as values, unless it includes the name of a coordinate
    or one of `fitted_names`.
    """
    names = [source] if isinstance(source, str) else source
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        return False
    known_names = {*fitted_names, *(data.frame.coords.coords if data.frame.is_labeled else ())}
    if len(names) == len(data.values) and known_names.isdisjoint(names):
        return False
    return isinstance(source, str) or data.frame.is_labeled


def get_coordinate(name: str, data: Stack) -> Array:
    """Return the value of the coordinate `name` for each observation."""
    coordinates = data.samples.coords.coords if data.frame.is_labeled else {}
    if name not in coordinates:
        remedy = (
            f" Choose from {format_list(map(repr, coordinates))}."
            if coordinates
            else Message(" Pass an array instead.", command_text="")
        )
        raise InputError(f"The observations have no coordinate {name!r}." + remedy)
    sizes = dict(zip(data.samples.dims, data.samples.shape, strict=True))
    return coordinates[name].variable.set_dims(sizes).values.ravel()


def _orient_rows(source: Any, data: Stack, subject: str) -> Any:
    """Convert a labeled `source` to a DataArray that has the observations on axis 0."""
    samples = data.samples
    has_one_dim = len(samples.dims) == 1
    source = convert_labeled(source, subject, samples if has_one_dim else None, extra_axis=1)
    if has_one_dim and is_labeled(source) and samples.dims[0] in source.dims:
        return source.transpose(samples.dims[0], ...)
    return source


def align_rows(source: Any, data: Stack, subject: str) -> Array:
    """Return the rows of `source` in observation order; labeled rows are matched by label."""
    samples, index_name = data.samples, f"The index of {subject.lower()}"
    source = _orient_rows(source, data, index_name)
    index = next(iter(get_indexes(source)), None)
    try:
        rows = np.asanyarray(to_numpy(source))
    except (ValueError, TypeError) as error:
        raise InputError(f"{subject} are not a rectangular array: {error}") from None
    rows = rows.reshape(1, -1) if not data.sample_axes else np.atleast_1d(rows)
    row_order = (
        samples.match_labels(0, index, index_name, "The data") if len(samples.dims) == 1 else None
    )
    if len(rows) != data.values.shape[0]:
        raise InputError(
            f"{subject} have {len(rows)} rows for {data.values.shape[0]} observations. "
            "Give one row for each observation."
        )
    return rows if row_order is None else rows[row_order]


def read_group_labels(source: Any, data: Stack, kind: str = "group") -> Array:
    import pandas

    is_single_label = data.values.shape[0] == 1 and not (
        data.frame.is_labeled and str(source) in data.frame.coords
    )
    if isinstance(source, str) and not is_single_label:
        labels = get_coordinate(source, data)
    else:
        source = _orient_rows(source, data, f"The index of the {kind} labels")
        source = np.array(source, object) if isinstance(source, list | tuple) else source
        labels = align_rows(source, data, f"The {kind} labels")
    if labels.size != len(labels):
        raise InputError(f"Give one {kind} label for each observation, not shape {labels.shape}.")
    is_missing = (pandas.isna(np.asarray(labels)) | np.ma.getmaskarray(labels)).ravel()
    if is_missing.any():
        raise InputError(
            f"Observation {is_missing.argmax()} has no {kind} label. "
            "Assign a label, or drop the observation."
        )
    return np.asarray(labels).ravel()


def read_covariate_columns(
    source: Any, data: Stack, fitted_names: Sequence[str] = ()
) -> tuple[list[Array], list[str]]:
    """Return each covariate's floats or strings, one per observation, and the covariates' names."""
    if is_coordinate_names(source, data, fitted_names):
        names = [source] if isinstance(source, str) else list(source)
        return [_convert_column(get_coordinate(name, data), name) for name in names], names
    rows, names = _orient_rows(source, data, "The index of the covariates"), []
    matrix = align_rows(rows, data, "The covariates")
    if matrix.dtype.kind == "U" and isinstance(rows, list | tuple):
        # NumPy converts the numbers in a list that also has strings.
        matrix = align_rows(np.array(rows, object), data, "The covariates")
    if matrix.ndim > 2:
        raise InputError(f"The covariates must have shape (n,) or (n, q), not {matrix.shape}.")
    indexes = get_indexes(rows)
    # The covariates of a single observation may be one labeled row.
    if len(indexes) == 2 or (indexes and not data.sample_axes and rows.size > 1):
        names = [] if indexes[-1] is None else [*map(str, indexes[-1])]
    elif is_pandas(source) and source.name is not None:
        names = [str(source.name)]
    columns = matrix.reshape(len(matrix), -1).T
    names = names or [f"x{index}" for index in range(len(columns))]
    return [*map(_convert_column, columns, names, strict=True)], names


def _convert_column(values: Array, name: str) -> Array:
    """Convert the covariate `name` to strings if it has any, and otherwise to finite floats."""
    subject = f"The covariate {name!r}"
    if values.dtype.kind not in "OSTU":
        return _convert_to_numeric(values, subject)
    is_text = np.array([isinstance(value, str | bytes) for value in values])
    if not is_text.any():
        import pandas

        return _convert_to_numeric(pandas.Series(values).infer_objects().to_numpy(), subject)
    if not is_text.all():
        index = int(is_text.argmin())
        raise InputError(
            f"{subject} has text such as {str(values[is_text.argmax()])!r}, but {values[index]} "
            f"for observation {index}. Give every observation a category, or every one a number."
        )
    return np.array([text.decode() if isinstance(text, bytes) else text for text in values], str)


def _convert_to_numeric(values: Array, subject: str) -> Array:
    """Convert `values` to finite floats. Dates and durations become numbers of days."""
    if values.dtype.kind == "M":
        values = (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "D")
    return read_finite_numbers(values, subject)[0]


def get_layout(data: Stack, ndim: int) -> Frame:
    """Return the frame of one observation, or of all `data` if `ndim` exceeds the mode count."""
    frame = data.labeled_frame
    return frame.select_axes(data.mode_axes) if ndim <= len(data.mode_axes) else frame


def align_to_data(
    source: Any, data: Stack, subject: str, extra_ndim: int = 0
) -> tuple[Array, Frame]:
    """Align `source`, an array for one observation or for all, with `data`.

    `extra_ndim` is the number of additional trailing axes, 0 or 1. An unlabeled array without
    one has the axis order of the data; with one, observations come first.

    Returns:
        The aligned array, and the frame of the additional axes.
    """
    values, frame = read_finite_numbers(source, subject)
    is_shared = values.ndim - extra_ndim <= len(data.mode_axes)
    axes = data.mode_axes if is_shared else data.sample_axes + data.mode_axes
    target = data.frame.select_axes(axes)
    if frame.is_labeled and data.labeled_frame.is_labeled:
        target = data.labeled_frame.select_axes(axes)
        layout = get_layout(data, values.ndim)
        if extra_ndim:
            layout = target.with_axis("term", values.shape[-1], prepend=False)
        source = convert_labeled(source, subject, layout)
    elif not is_shared and not extra_ndim and values.ndim == len(axes):
        source = values.transpose(axes)
    else:
        source = values
    try:
        aligned = stack_for_model(
            target, source, subject, len(axes) if extra_ndim else 0
        ).load_values(subject)
    except InputError:
        if frame.is_labeled and target.is_labeled:
            raise
        aligned = None
    if aligned is None or len(aligned.sample_axes) != extra_ndim:
        shapes = [data.modes.shape, data.values.shape if extra_ndim else data.frame.shape]
        expected_shapes = " or ".join(
            str((*shape, "p") if extra_ndim else shape).replace("'", "")
            for shape in map(tuple, shapes if data.sample_axes else shapes[:1])
        )
        raise InputError(f"{subject} has shape {values.shape}, but must have {expected_shapes}.")
    array = np.moveaxis(aligned.values, 0, -1) if extra_ndim else aligned.values[0]
    for mode, slice_order in data.slice_orders.items():
        array = array.take(slice_order, mode - len(data.mode_axes) - extra_ndim)
    is_positional = extra_ndim and not aligned.frame.is_labeled
    extra_frame = frame.select_axes([values.ndim - 1]) if is_positional else aligned.samples
    return np.array(array, None if extra_ndim else np.float64, order="C"), extra_frame
