"""The labeled table of a fit's confidence intervals."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ..components import Parameter
from ..errors import IllPosedError, InputError
from ..inference.error_distribution import compute_t_quantile
from ..inference.intervals import (
    ParameterErrors,
    ParameterInterval,
    compute_intervals,
    compute_resampled_intervals,
)
from ..inference.loading_intervals import resample_loading_intervals
from ..inference.simulation import Simulation
from ..linalg import Array
from ..means.results import LinearModel, MeanModel
from .fit import FitRecord
from .sample_axis import DEFAULT_SAMPLE_DIM

COLUMNS = ["parameter", "mode", "row", "column", "estimate", "lower", "upper", "method"]


def build_interval_table(
    fit: FitRecord, level: float, simulation: Simulation, sample_mode: Any = None
) -> Any:
    """Return a DataFrame of `COLUMNS`, with a row for each parameter.

    `sample_mode` is the option of `Fit.confidence_intervals`.
    """
    import pandas

    if fit.is_exact:
        raise IllPosedError("The mean fits exactly, so there is no noise to base intervals on.")
    mean_model = fit.build_mean_model(fit.numpy_data)
    errors, data = ParameterErrors(fit.model, mean_model), fit.numpy_data.values
    mode, intervals = _find_sample_mode(fit, errors, sample_mode), None
    if fit.has_data:
        weights, fraction = fit.compute_weights(), fit.residual_df / fit.cell_count
        intervals = compute_resampled_intervals(
            errors, data, weights, fit.cluster_indices, fraction, level, simulation
        )
    if intervals is None:
        intervals = compute_intervals(errors, np.isnan(data), level, simulation)
    if mode is not None:
        intervals = resample_loading_intervals(intervals, errors, data, mode, level, simulation)
    tables = [
        pandas.DataFrame(block, columns=COLUMNS)
        for block in _build_blocks(fit, mean_model, intervals, level)
    ]
    return pandas.concat(tables, ignore_index=True) if tables else pandas.DataFrame(columns=COLUMNS)


def _find_sample_mode(fit: FitRecord, errors: ParameterErrors, key: Any) -> int | None:
    """Return the mode over which the loadings of one tensor are resampled, if any."""
    modes = fit.data.modes
    has_loadings = any(parameter.name == "loading" for parameter in errors.parameters)
    can_resample = has_loadings and fit.observation_count == 1
    if key is None:
        has_default = can_resample and fit.has_data and DEFAULT_SAMPLE_DIM in modes.dims
        return modes.find_axis(DEFAULT_SAMPLE_DIM) if has_default else None
    if not can_resample:
        raise InputError(
            "sample_mode applies to the loadings of a CP mean in one tensor of three or more "
            "modes, which this fit does not have. Leave it out."
        )
    fit.require_data()
    return modes.find_axis(key)


def _build_blocks(
    fit: FitRecord, mean_model: MeanModel | None, intervals: list[ParameterInterval], level: float
) -> Iterator[dict[str, Any]]:
    """Yield the table's columns for each kind of parameter."""
    modes = fit.data.modes
    for parameter, bounds, method in intervals:
        mode = parameter.mode
        mode_key = modes.dims[mode] if modes.dims and mode is not None else mode
        yield _build_block(parameter.name, mode_key, *_label_bounds(fit, parameter, bounds), method)
    if isinstance(mean_model, LinearModel):
        estimate = np.ravel(mean_model.coefficients)
        quantiles = compute_t_quantile(level, np.ravel(mean_model.degrees_of_freedom))
        half_width = quantiles * np.ravel(mean_model.standard_errors)
        bounds = np.array([estimate, estimate - half_width, estimate + half_width])
        cells: list[Any] = [None]
        if fit.model.mean.is_cellwise:
            cells = list(product(*(_list_labels(fit, mode) for mode in range(len(modes.shape)))))
        terms = mean_model.terms or ["mean"]
        rows = [term for term in terms for _ in cells]
        method = "information" if mean_model.error_method == "model" else mean_model.error_method
        yield _build_block("coefficient", None, rows, cells * len(terms), bounds, method)


def _build_block(
    name: str, mode_key: Any, rows: list[Any], columns: list[Any], bounds: Array, method: Any
) -> dict[str, Any]:
    label_columns = (
        np.fromiter(labels, object, len(rows)) for labels in ([mode_key] * len(rows), rows, columns)
    )
    return dict(zip(COLUMNS, (name, *label_columns, *bounds.reshape(3, -1), method), strict=True))


def _list_labels(fit: FitRecord, mode: int) -> list[Any]:
    labels = fit.data.modes.get_labels(mode)
    return list(range(fit.data.modes.shape[mode]) if labels is None else labels)


def _label_bounds(
    fit: FitRecord, parameter: Parameter, bounds: Array
) -> tuple[list[Any], list[Any], Array]:
    """Return row labels, column labels, and `bounds` with NaN for unidentified covariances."""
    mode, unlabeled = parameter.mode, [None] * bounds.shape[-1]
    rows, columns = list(parameter.rows), list(parameter.columns)
    if mode is not None:
        if parameter.is_matrix and rows != columns:
            entries = fit.distribution.build_factor_matrix(mode)[rows, columns]
            bounds = np.where(np.isfinite(entries), bounds, np.nan)
        labels = _list_labels(fit, mode)
        rows = [labels[row] for row in rows]
        columns = [labels[column] for column in columns] if parameter.is_matrix else columns
    return rows or unlabeled, columns or unlabeled, bounds
