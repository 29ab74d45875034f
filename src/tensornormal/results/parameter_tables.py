"""Tidy tables of the parameters of a fit's mean, with a row for each estimate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.frame import Frame
from ..linalg import Array
from ..means.results import LinearModel
from .components import Components
from .fit import FitRecord

TABLE_NAMES = "scores", "loadings", "weights", "core", "coefficients"

type Key = tuple[str, Sequence[Any]]  # the name of a column, and its distinct labels


def build_coefficient_table(fit: FitRecord, level: float) -> dict[str, Any]:
    """Return the DataFrame "coefficients" of a linear mean, by name; nothing for other means."""
    from scipy.special import stdtrit

    mean_model = fit.build_mean_model(fit.data)
    if not isinstance(mean_model, LinearModel):
        return {}
    estimates, errors = np.ravel(mean_model.coefficients), np.ravel(mean_model.standard_errors)
    half_widths = errors * stdtrit(np.ravel(mean_model.degrees_of_freedom), (1 + level) / 2)
    method = "information" if mean_model.error_method == "model" else mean_model.error_method
    keys: list[Key] = [("term", list(mean_model.terms) or ["mean"])]
    keys += _list_keys(fit.data.modes) if fit.model.mean.is_cellwise else []
    table = _build_table(
        keys,
        estimate=estimates,
        standard_error=errors,
        lower=estimates - half_widths,
        upper=estimates + half_widths,
        method=method,
    )
    return {"coefficients": table}


def build_component_tables(components: Components, intervals: Any) -> dict[str, Any]:
    """Return the DataFrames of `components` by name.

    Args:
        intervals: The table of `Fit.confidence_intervals` for a CP mean, or None.
    """
    import pandas

    factorization, frame = components.factorization, components.frame
    core, keys, loadings = factorization.core, _list_keys(frame), []
    for mode, ((name, labels), rows) in enumerate(zip(keys, factorization.factors, strict=True)):
        bounds = None if intervals is None else components.select_loading_intervals(intervals, mode)
        loadings.append(
            _build_table(
                [("mode", [name]), ("component", range(len(rows))), ("label", labels)],
                **_attach_bounds(rows, bounds),
            ).astype({"label": object})
        )
    tables = {}
    if components.score_mode is not None:
        scores = loadings[components.score_mode].assign(estimate=components.scores.ravel())
        if intervals is not None:
            scores[["lower", "upper"]] *= core[scores.component, None]
        tables["scores"] = scores
    tables["loadings"] = pandas.concat(loadings, ignore_index=True)
    bounds = None if intervals is None else intervals[intervals.parameter == "weight"]
    tables["weights" if core.ndim == 1 else "core"] = _build_table(
        _list_keys(factorization.build_core_frame(frame), "component"),
        **_attach_bounds(core, bounds),
        explained_variance_ratio=np.asarray(components.fit.label_component_variances()).ravel(),
    )
    return tables


def _list_keys(frame: Frame, default_name: str = "mode") -> list[Key]:
    return [
        (
            str(frame.dims[axis]) if frame.dims else f"{default_name}_{axis}",
            range(size) if (labels := frame.get_labels(axis)) is None else labels.to_flat_index(),
        )
        for axis, size in enumerate(frame.shape)
    ]


def _attach_bounds(estimates: Array, intervals: Any) -> dict[str, Any]:
    """Return the columns for `estimates`. `intervals` has a row for each, or is None."""
    if intervals is None:
        return {"estimate": estimates.ravel(), "lower": np.nan, "upper": np.nan, "method": None}
    bounds = {name: intervals[name].to_numpy() for name in ("lower", "upper", "method")}
    return {"estimate": estimates.ravel()} | bounds


def _build_table(keys: list[Key], **columns: Any) -> Any:
    """Return a row for each combination of `keys`. A key whose name is taken gets a final "_"."""
    import pandas

    indices = np.indices([len(labels) for _, labels in keys]).reshape(len(keys), -1)
    key_columns: dict[str, Any] = {}
    for (name, labels), label_indices in zip(keys, indices, strict=True):
        while name in columns or name in key_columns:
            name += "_"
        key_columns[name] = pandas.Index(labels, tupleize_cols=False)[label_indices]
    return pandas.DataFrame(key_columns | columns)
