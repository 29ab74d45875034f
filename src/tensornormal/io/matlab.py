"""Read MATLAB files: arrays, structs, cell arrays, and DataSet objects with their labels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np
import pandas
import scipy.io
import scipy.sparse
import xarray

from ..naming import format_list
from .candidates import (
    NUMERIC_KINDS,
    ArrayCandidate,
    Candidate,
    Candidates,
    UnsupportedCandidate,
    resolve_dim_names,
)
from .request import ReadRequest

DATASET_FIELDS = {"data", "label", "axisscale"}
TABLE_CLASSES = {"table", "timetable", "dataset"}
_IMPORT_LOCK = Lock()


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    path = str(request.path)
    if scipy.io.matlab.matfile_version(path)[0] < 2:
        workspace = scipy.io.loadmat(path, spmatrix=False)
    else:
        with _IMPORT_LOCK:
            matio = _import_matio()
        workspace = matio.load_from_mat(path, raw_data=True)
    yield {
        candidate_name: candidate
        for name, item in workspace.items()
        if not name.startswith("__")
        for candidate_name, candidate in _list_candidates(name, item, request)
    }


@cache
def _import_matio() -> Any:
    """Import mat-io once. Its import sets a deprecated pandas option, which is restored here."""
    with (
        warnings.catch_warnings(action="ignore"),
        pandas.option_context(option := "future.infer_string", pandas.get_option(option)),
    ):
        import matio
    return matio


def _list_candidates(name: str, item: Any, request: ReadRequest) -> Iterator[tuple[str, Candidate]]:
    if class_name := _get_opaque_class(item):
        yield name, _describe_opaque(class_name)
    elif scipy.sparse.issparse(item):
        yield (
            name,
            ArrayCandidate(item.shape, True, lambda: xarray.DataArray(item.toarray(), name=name)),
        )
    elif not isinstance(item, np.ndarray) or not item.size:
        return
    elif fields := item.dtype.names:
        for number, element in enumerate(np.asarray(item).ravel("F"), 1):
            record = {field: element[field] for field in fields}
            yield from _list_fields(f"{name}/{number}" if item.size > 1 else name, record, request)
    elif item.dtype.kind in NUMERIC_KINDS:
        is_vector = item.ndim == 2 and 1 in item.shape
        values = item.ravel() if is_vector else np.asarray(item)
        yield name, ArrayCandidate.from_array(xarray.DataArray(values, name=name))
    elif strings := _decode_strings(item):
        yield name, ArrayCandidate.from_array(xarray.DataArray(strings, name=name))
    elif item.dtype.kind == "O":
        for number, element in enumerate(item.ravel("F"), 1):
            yield from _list_candidates(f"{name}/{number}", element, request)


def _list_fields(
    name: str, record: dict[str, Any], request: ReadRequest
) -> Iterator[tuple[str, Candidate]]:
    if record.keys() >= DATASET_FIELDS and np.asarray(record["data"]).dtype.kind in "fiub":
        yield (
            name,
            ArrayCandidate(
                record["data"].shape, True, partial(_convert_dataset, name, record, request)
            ),
        )
        return
    for field, field_value in record.items():
        yield from _list_candidates(f"{name}/{field}", field_value, request)


def _get_opaque_class(item: Any) -> str | None:
    """Return the class name if `item` stores references instead of values, or else None."""
    if type(item).__name__ == "MatlabFunction":  # SciPy and mat-io each define this class
        return "function_handle"
    if isinstance(item, scipy.io.matlab.MatlabOpaque):
        return str(item["_Class"].flat[0])
    return str(item.classname) if hasattr(item, "type_system") else None


def _describe_opaque(class_name: str) -> UnsupportedCandidate:
    if class_name in TABLE_CLASSES:
        remedy = "In MATLAB, export it to a CSV or Parquet file, as with writetable."
        return UnsupportedCandidate(f"a MATLAB {class_name}", remedy, axis_count=2)
    return UnsupportedCandidate(
        f"a MATLAB {class_name} object", "Save its values as a numeric array."
    )


def _decode_strings(item: Any) -> list[str]:
    """Return the strings in a character matrix or cell array, or [] for any other `item`."""
    cells = [np.asarray(cell) for cell in np.ravel(item)]
    if not all(cell.dtype.kind == "U" and cell.size <= 1 for cell in cells):
        return []
    return ["".join(cell.ravel()).strip() for cell in cells]


def _convert_dataset(name: str, record: dict[str, Any], request: ReadRequest) -> xarray.DataArray:
    """Convert a DataSet object. Each field has one row per mode, of (content, name) pairs."""
    values = np.asarray(record["data"])
    titles = [
        "".join(_decode_strings(_get_mode_entry(record, "title", mode)))
        for mode in range(values.ndim)
    ]
    dims = resolve_dim_names(titles)
    array = xarray.DataArray(values, dims=dims, name=name)
    for mode, dim in enumerate(dims):
        array = array.assign_coords(_build_coordinates(record, mode, dim, values.shape[mode]))
        included_numbers = np.ravel(
            _get_mode_entry(record, "include" if "include" in record else "includ", mode)
        )
        included_mask = np.isin(np.arange(1, values.shape[mode] + 1), included_numbers)
        if included_numbers.size and not included_mask.all():
            array = array.assign_coords({f"{dim}_included": (dim, included_mask)})
            excluded_labels = format_list(map(str, array[dim].values[~included_mask]))
            request.notes.append(
                f"The DataSet marks {dim} {excluded_labels} as excluded. They are in the "
                f"array, and the coordinate {dim}_included is False for them."
            )
    return array


def _build_coordinates(record: dict[str, Any], mode: int, dim: str, size: int) -> dict[str, Any]:
    vectors = {
        "label": np.array(_decode_strings(_get_mode_entry(record, "label", mode))),
        "scale": np.ravel(_get_mode_entry(record, "axisscale", mode)).astype(float),
        "class": np.ravel(_get_mode_entry(record, "class", mode)),
    }
    coords = {
        f"{dim}_{kind}": (dim, vector) for kind, vector in vectors.items() if vector.size == size
    }
    # Mode 0 (samples) prefers its labels as the index; other modes prefer their axis scale.
    for kind in ("scale", "label") if mode else ("label", "scale"):
        if np.unique(vectors[kind]).size == vectors[kind].size == size:
            coords[dim] = coords.pop(f"{dim}_{kind}")
            break
    return coords


def _get_mode_entry(record: dict[str, Any], field: str, mode: int) -> Any:
    """Return the content of the first (content, name) pair for `mode`, or an empty array."""
    cells = record.get(field)
    if not isinstance(cells, np.ndarray) or cells.dtype.kind != "O" or len(cells) <= mode:
        return np.empty(0)
    entry = cells[mode].flat[0]
    return entry if isinstance(entry, np.ndarray) else np.empty(0)
