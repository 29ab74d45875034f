"""The files that the commands write."""

import json
import re
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from .. import Checks, Conditional, Fit, RankSelection, TensorNormal, TensorT, __version__
from ..errors import InputError
from ..io.atomic import write_atomically
from ..results.effect import EffectRecord

IMPUTED_SUFFIXES = (".nc", ".csv", ".tsv", ".npz")
# Some spreadsheets ignore leading whitespace, and accept the full-width forms of = + - and @.
FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
# The JSON holds a factor's matrix up to this size, which keeps the file small.
MAX_JSON_MATRIX_SIZE = 200
JSON_FIT_ATTRIBUTES = (
    "log_likelihood",
    "n_parameters",
    "aic",
    "bic",
    "converged",
    "notes",
    "explained_variance_ratio",
)


def write_json(
    path: Path, fit: Fit, checks: Checks, ranks: RankSelection | None, scores: Any, effect: Any
) -> None:
    distribution, ratios = fit.distribution, fit.component_variance_ratios
    covariance = fit.record.model.covariance
    results: dict[str, Any] = {
        "fit": {
            "mean": fit.record.model.mean.name,
            "scale": distribution.scale,
            "df": fit.df,
            "weights": np.ravel(fit.weights).tolist()
            if fit.record.has_data and isfinite(fit.df)
            else None,
            "covariances": _list_factors(distribution) if covariance.is_separable else None,
            "nonseparable": covariance.describe_extensions(),
            "terms": [
                {"scale": term.scale, "covariances": _list_factors(term)}
                for term in ([] if covariance.is_separable else distribution.terms)
            ],
        }
        | {name: getattr(fit, name) for name in JSON_FIT_ATTRIBUTES}
        | {"component_variance_ratios": None if ratios is None else np.asarray(ratios).tolist()},
        "checks": {
            "p_value": checks.p_value,
            "findings": checks.findings,
            "notes": checks.notes,
            "table": checks.table.to_dict("index"),
            "outliers": checks.outliers.to_dict("records"),
        },
    }
    if ranks:
        results["ranks"] = {
            "rank": ranks.rank,
            "reason": ranks.reason,
            "table": ranks.table.to_dict("index"),
        }
    if scores is not None:
        results["scores"] = np.ravel(scores).tolist()
    if isinstance(effect, EffectRecord):
        results["effect"] = {
            "p_value": effect.test.p_value,
            "terms": list(effect.terms),
            "adjusted_p_values": effect.adjusted_p_values.tolist(),
        }
    write_results(path, results)


def _list_factors(distribution: TensorNormal | TensorT) -> list[dict[str, Any]]:
    """Describe each factor of a separable `distribution`."""
    record = distribution.record
    names = record.modes.dims or range(len(distribution.shape))
    return [
        {"mode": names[mode], "size": factor.size, "structure": factor.describe()}
        | (
            {"matrix": np.asarray(distribution.covariances[mode]).tolist()}
            if factor.size <= MAX_JSON_MATRIX_SIZE
            else {}
        )
        for mode, factor in enumerate(record.covariance.separable_part.factors)
    ]


def write_results(path: Path, results: dict[str, Any]) -> None:
    """Write `results` as strict JSON, after the version."""
    results = {"version": __version__} | results
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(_replace_nonfinite(results), indent=1, allow_nan=False, default=str)
        )


def _replace_nonfinite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity, so those become null."""
    if isinstance(value, dict):
        return {str(key): _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_replace_nonfinite, value)]
    return None if isinstance(value, float) and not isfinite(value) else value


def write_imputed(path: Path, conditional: Conditional, level: float | None = None) -> None:
    """Write each cell's value or conditional mean, its s.d., and whether it was observed.

    With a `level`, also write its interval, and in a table the coordinates of unlabeled slices.
    """
    import xarray

    stack = conditional.record.evaluation.stack
    columns = {
        "value": conditional.mean,
        "std": conditional.std,
        **(
            dict(zip(("lower", "upper"), conditional.interval(level), strict=True)) if level else {}
        ),
        "observed": stack.restore_layout(~np.isnan(stack.values)),
    }
    if not stack.frame.is_labeled:  # a saved fit to a plain array
        columns = {name: xarray.DataArray(column) for name, column in columns.items()}
    reserved = {*columns["value"].dims, *columns["value"].coords}
    dataset = xarray.Dataset(
        {f"{name}_" if name in reserved else name: column for name, column in columns.items()}
    )
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".nc":
            _write_netcdf(dataset.drop_encoding(), temporary_path)
        elif path.suffix.lower() == ".npz":
            with temporary_path.open("wb") as file:
                np.savez(file, **{name: column.values for name, column in columns.items()})
        else:
            retained = [
                name
                for name, coordinate in dataset.coords.items()
                if level
                and coordinate.dtype.kind in "fiu"
                and {*coordinate.dims} - {*dataset.indexes}
            ]
            dataset = dataset.reset_coords(retained).reset_coords(drop=True)
            escaped_indexes = {
                dim: index.map(escape_formula) for dim, index in dataset.indexes.items()
            }
            table = (
                dataset.assign_coords(escaped_indexes)
                .to_dataframe()
                .reset_index()
                .rename(columns=escape_formula)
            )
            table.to_csv(
                temporary_path, sep="\t" if path.suffix.lower() == ".tsv" else ",", index=False
            )


def _write_netcdf(dataset: Any, path: Path) -> None:
    try:
        try:
            dataset.to_netcdf(path, engine="netcdf4")
        except (OSError, RuntimeError) as error:
            # HDF5 reports a full disk as "HDF error" or "Permission denied". Serializing in memory
            # and writing the bytes raises the true cause, but gives a file that cannot be edited.
            path.write_bytes(dataset.to_netcdf(engine="netcdf4"))
            raise OSError(str(error)) from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"NetCDF cannot hold these labels: {error}. Write a .csv.") from None


def escape_formula(label: Any) -> Any:
    """Keep a spreadsheet from running a label as a formula."""
    return f"'{label}" if isinstance(label, str) and FORMULA_PREFIX.match(label) else label
