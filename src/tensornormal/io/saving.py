"""Convert between a fit's record and the contents of its file."""

from os import PathLike
from typing import Any

import numpy as np

from ..data.frame import Frame
from ..data.stack import Stack
from ..data.validation import as_read_only
from ..inference.standard_errors import SamplingErrors
from ..linalg import is_instance
from ..means.base import MeanPlan
from ..means.results import LinearModel
from ..messages import Message
from ..results.fit import FitRecord
from ..results.references import collect_statistics
from .fit_file import read_fit, write_fit


def save_fit(fit: FitRecord, path: str | PathLike[str], include_data: bool) -> None:
    stack, include_data = fit.data, include_data and fit.has_data
    if include_data:
        option = Message("data=False", command_text="--no-data")
        stack = fit.load_data("Saving the data with the fit (pass " + option + " to leave it out)")
    needs_mask = not include_data and isinstance(stack.values, np.ndarray)
    missing_mask = np.isnan(stack.values) if needs_mask else np.False_
    contents = {
        "model": fit.model,
        "unknowns": fit.unidentified,
        "log_likelihood": fit.log_likelihood,
        "cells": fit.cell_count,
        "sweeps": fit.sweep_count,
        "converged": fit.converged,
        "is_exact": fit.is_exact,
        "selected_modes": list(fit.selected_modes),
        "notes": list(fit.notes),
        "missing": fit.missing_codes,
        "terms": list(fit.mean_plan.terms),
        "covariate_names": fit.mean_plan.coordinates,
        "shape": stack.frame.shape,
        "sample_axes": stack.sample_axes,
        "dims": stack.frame.dims,
        "coordinates": _list_coordinates(stack.frame),
        "data": stack.values if include_data else None,
        "gaps": missing_mask if missing_mask.any() else None,
        "clusters": fit.cluster_indices,
        "errors": None if include_data else _list_errors(fit),
        "statistics": None if include_data else collect_statistics(fit),
    }
    write_fit(path, contents)


def _list_errors(fit: FitRecord) -> list[Any] | None:
    """Return the standard errors of a linear mean, if they cannot be computed without the data."""
    if not fit.has_data:
        return list(fit.saved_errors) if fit.saved_errors else None
    if not fit.model.mean.is_linear:
        return None
    estimator = fit.create_error_estimator()
    if not (estimator.needs_data and isinstance(estimator.result, LinearModel)):
        return None
    errors, df, method = fit.sampling_errors
    return [errors, np.max(df) if np.ptp(df) == 0 else df, method]


def load_fit(path: str | PathLike[str]) -> FitRecord:
    return read_fit(path, _build_record)


def _build_record(contents: dict[str, Any]) -> FitRecord:
    frame, sample_axes, model = _build_frame(contents), contents["sample_axes"], contents["model"]
    mode_axes = tuple(axis for axis in range(len(frame.shape)) if axis not in sample_axes)
    observation_count = frame.shape[sample_axes[0]] if sample_axes else 1
    shape = (observation_count, *(frame.shape[axis] for axis in mode_axes))
    values, missing_mask = contents["data"], contents["gaps"]
    if values is None:
        placeholder = 0.0 if missing_mask is None else np.where(missing_mask, np.nan, 0)
        values = np.broadcast_to(placeholder, shape)
    shapes = (
        values.shape,
        (observation_count, *model.covariance.shape),
        np.broadcast_shapes(model.mean.get_values().shape, shape),
    )
    if set(shapes) != {shape}:
        raise ValueError("the shapes of its data, covariance and mean disagree")
    errors = contents["errors"]
    return FitRecord(
        data=Stack(as_read_only(values), frame, sample_axes, mode_axes, {}),
        model=model,
        mean_plan=MeanPlan(model.mean, [], contents["terms"], contents["covariate_names"]),
        unidentified=contents["unknowns"],
        missing_codes=contents["missing"],
        log_likelihood=float(contents["log_likelihood"]),
        cell_count=int(contents["cells"]),
        sweep_count=contents["sweeps"],
        converged=contents["converged"],
        is_exact=contents["is_exact"],
        selected_modes=tuple(contents["selected_modes"]),
        notes=contents["notes"],
        cluster_indices=contents["clusters"],
        saved_errors=SamplingErrors(*errors) if errors else None,
        saved_statistics=contents["statistics"],
        has_data=contents["data"] is not None,
    )


def _list_coordinates(frame: Frame) -> list[tuple[Any, ...]] | None:
    """Return each coordinate's name, dimensions, values, scalar attributes and index levels."""
    if not frame.is_labeled:
        return None
    rows = []
    for name, coordinate in frame.coords.coords.items():
        index: Any = frame.coords.indexes.get(name) if name in frame.dims else None
        levels = list(index.names) if is_instance(index, "pandas", "MultiIndex") else None
        attrs = {
            key: value
            for key, value in coordinate.attrs.items()
            if np.isscalar(value) and not isinstance(value, bytes)
        }
        rows.append(
            (name, coordinate.dims, None if levels else np.asarray(coordinate.data), attrs, levels)
        )
    return rows


def _build_frame(contents: dict[str, Any]) -> Frame:
    if (rows := contents["coordinates"]) is None:
        return Frame(contents["shape"])
    import xarray

    variables = {name: tuple(variable) for name, *variable, levels in rows if not levels}
    index_levels = {name: levels for name, *_, levels in rows if levels}
    coords = xarray.Dataset(coords=variables).set_index(index_levels)
    return Frame(contents["shape"], contents["dims"], coords)
