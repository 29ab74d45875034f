"""Read R files: arrays with their dimnames, data frames, and lists of either."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray
from rdata.parser import CharFlags, RObjectType

from .candidates import (
    ArrayCandidate,
    Candidate,
    Candidates,
    TableCandidate,
    UnsupportedCandidate,
    resolve_dim_names,
    split_key_names,
)
from .r_parser import parse_r_file
from .request import ReadRequest, find_name_indices
from .tables.pivot import pivot_table
from .tables.table import Table, normalize_column_names

NUMERIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL, RObjectType.CPLX)
SECONDS_PER_UNIT = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
INTEGER64_NA = np.iinfo(np.int64).min
# The encodings that R records in the C locale, where it passes UTF-8 bytes through unchanged.
ASCII_ENCODINGS = (None, "ANSI_X3.4-1968", "US-ASCII", "ASCII")


@dataclass(frozen=True)
class _RObject:
    """A parsed R object. `encoding` applies to the strings that declare none."""

    node: Any
    encoding: str

    @property
    def type(self) -> RObjectType:
        return self.node.info.type

    def get_attribute(self, name: str) -> _RObject | None:
        return _RObject(self.node.attributes, self.encoding).get_pairs().get(name)

    def get_text_attribute(self, name: str) -> list[Any]:
        attribute = self.get_attribute(name)
        return attribute.decode_strings() if attribute else []

    def get_pairs(self) -> dict[str, _RObject]:
        """Return the entries of a pairlist, such as a workspace or an object's attributes."""
        node = self.node
        pairs: dict[str, _RObject] = {}
        while node is not None and node.info.type == RObjectType.LIST:
            symbol = node.tag and (node.tag.referenced_object or node.tag)
            name = self._decode_string(symbol.value) if symbol else len(pairs) + 1
            item, node = node.value
            pairs[str(name)] = _RObject(item, self.encoding)
        return pairs

    def get_elements(self) -> list[tuple[str, _RObject]]:
        """Return the elements of a list with their names, which may be empty."""
        names = self.get_text_attribute("names") or [""] * len(self.node.value)
        pairs = zip(names, self.node.value, strict=True)
        return [(name or "", _RObject(item, self.encoding)) for name, item in pairs]

    def decode_strings(self) -> list[str | None]:
        """Return the elements of a character vector, with None for NA; [] for another type."""
        return [*map(self._decode_string, self.node.value)] if self.type == RObjectType.STR else []

    def _decode_string(self, string: Any) -> str | None:
        if string.value is None:
            return None
        encoding = "latin-1" if string.info.gp & CharFlags.LATIN1 else self.encoding
        encoding = "utf-8" if string.info.gp & CharFlags.UTF8 else encoding
        return string.value.decode(encoding, "backslashreplace")


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    parsed = parse_r_file(request.path)
    encoding = "utf-8" if parsed.extra.encoding in ASCII_ENCODINGS else parsed.extra.encoding
    root = _RObject(parsed.object, str(encoding))
    workspace = root.get_pairs() if root.type == RObjectType.LIST else {"": root}
    workspace.pop(".Random.seed", None)
    yield {
        path.lstrip("/") or "data": candidate
        for name, item in workspace.items()
        for path, candidate in _list_candidates(name, item, is_internal=False)
    }


def _list_candidates(
    name: str, item: _RObject, is_internal: bool
) -> Iterator[tuple[str, Candidate]]:
    """Yield the candidates in `item` unconverted, so that unselected ones cannot cause errors."""
    classes = item.get_text_attribute("class")
    if item.type == RObjectType.VEC and "data.frame" in classes:
        yield name, _make_table_candidate(item, is_internal)
    elif item.type in NUMERIC_TYPES and "factor" not in classes:
        load = partial(_convert_array, item, name)
        yield name, ArrayCandidate(_get_shape(item), True, load, is_internal=is_internal)
    elif item.type == RObjectType.VEC:
        elements = item.get_elements()
        name_counts = Counter(element_name for element_name, _ in elements)
        is_internal |= bool({*classes} - {"list", "AsIs"})
        for number, (element_name, element) in enumerate(elements, 1):
            key = element_name if element_name and name_counts[element_name] == 1 else number
            yield from _list_candidates(f"{name}/{key}", element, is_internal)
    elif item.type == RObjectType.S4:
        remedy = "In R, convert it with as.array() or as.data.frame() and save the result."
        yield name, UnsupportedCandidate(f"an S4 object of class {', '.join(classes)}", remedy)
    elif item.get_attribute("dim") and (item.type == RObjectType.STR or "factor" in classes):
        yield (
            name,
            UnsupportedCandidate("an array of text", "In R, convert it to numbers and save it."),
        )


def _get_shape(item: _RObject) -> tuple[int, ...]:
    dim = item.get_attribute("dim")
    return tuple(map(int, dim.node.value)) if dim else (len(item.node.value),)


def _convert_array(item: _RObject, name: str) -> xarray.DataArray:
    """Convert an R array. Axis names are the names of `dimnames`, or else those of `dim`."""
    values = _get_numbers(item)
    values = _convert_to_floats(values) if np.ma.is_masked(values) else np.ma.getdata(values)
    values = values.reshape(_get_shape(item), order="F")
    dim, dimnames = item.get_attribute("dim"), item.get_attribute("dimnames")
    axes = dimnames.get_elements() if dimnames else []
    names = (dim.get_text_attribute("names") if dim else []) or [""] * values.ndim
    for axis, (axis_name, _) in enumerate(axes):
        names[axis] = axis_name or names[axis]
    dims = resolve_dim_names(names)
    coords = {
        dims[axis]: np.array(labels)
        for axis, (_, vector) in enumerate(axes)
        if (labels := vector.decode_strings())
    }
    return xarray.DataArray(values, coords, dims, name or None)


def _make_table_candidate(frame: _RObject, is_internal: bool) -> TableCandidate:
    elements, row_names = frame.get_elements(), frame.get_attribute("row.names")
    if row_names and row_names.type == RObjectType.STR:
        elements.insert(0, ("row.names", row_names))
    names = normalize_column_names([name for name, _ in elements])

    def load_table(request: ReadRequest) -> xarray.DataArray:
        key_names = [key_name for dim in request.dims for key_name in split_key_names(dim, names)]
        key_indices = {
            index for key_name in key_names for index in find_name_indices(key_name, names)
        }
        row_count = _count_rows(row_names)
        columns = [
            pa.chunked_array([_convert_column(column, row_count, index in key_indices)])
            for index, (_, column) in enumerate(elements)
        ]
        return pivot_table(Table(names, columns), request)

    return TableCandidate(names, load_table, is_internal)


def _count_rows(row_names: _RObject | None) -> int:
    """Count the rows. R stores automatic row names as the pair (NA, -row_count)."""
    values = row_names.node.value if row_names else []
    return abs(int(values[1])) if np.ma.is_masked(values) else len(values)


def _convert_column(column: _RObject, row_count: int, is_key: bool) -> Any:
    """Convert `column` to Arrow. Unsupported types become text, which is dropped or rejected."""
    classes = column.get_text_attribute("class")
    if column.type not in (*NUMERIC_TYPES, RObjectType.STR) or len(column.node.value) != row_count:
        return pa.repeat("<R list or matrix column>", row_count)
    if column.type == RObjectType.STR:
        return pa.array(column.decode_strings(), pa.string())
    values = _get_numbers(column)
    if "factor" in classes:
        return _convert_factor(values, column.get_text_attribute("levels"))
    if "Date" in classes:
        return pa.array(pd.to_datetime(_convert_to_floats(values), unit="D"))
    if "POSIXct" in classes:
        return pa.array(pd.to_datetime(_convert_to_floats(values), unit="s", utc=True))
    if "difftime" in classes and is_key:  # a measurement keeps its stored unit
        seconds = (
            _convert_to_floats(values) * SECONDS_PER_UNIT[column.get_text_attribute("units")[0]]
        )
        return pa.array(pd.to_timedelta(seconds, unit="s").round("us"))
    return pa.array(values.astype(str) if values.dtype.kind == "c" else values, from_pandas=True)


def _convert_factor(codes: Any, levels: list[str | None]) -> Any:
    """Convert a factor to an ordered dictionary array, since R sorts any factor by its levels."""
    labels = pa.array(levels, pa.string())
    dictionary = labels.drop_null().unique()
    indices = pc.index_in(labels, dictionary).take(pa.array(codes - 1))
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=True)


def _get_numbers(item: _RObject) -> Any:
    """Return the values of a vector. bit64 stores the bits of each `integer64` in a double."""
    if "integer64" in item.get_text_attribute("class"):
        return np.ma.masked_equal(item.node.value.view(np.int64), INTEGER64_NA)
    return item.node.value


def _convert_to_floats(values: Any) -> Any:
    floats = np.ma.filled(np.ma.asarray(values).astype(float), np.nan)
    return np.where(np.isnan(floats), np.nan, floats)  # R's NA is a signaling NaN
