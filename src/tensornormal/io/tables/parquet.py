"""Read Parquet tables."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xarray

from ..candidates import Candidates, TableCandidate
from ..request import ReadRequest
from .pivot import pivot_table
from .table import Column, Table, find_key_indices, normalize_column_names


@contextmanager
def open_file(request: ReadRequest) -> Iterator[Candidates]:
    schema = pq.ParquetDataset(request.path).schema
    yield {"": TableCandidate(normalize_column_names(schema.names), partial(_load_table, schema))}


def _load_table(schema: pa.Schema, request: ReadRequest) -> xarray.DataArray:
    names = normalize_column_names(schema.names)
    key_names = [schema.names[index] for index in find_key_indices(names, request)]
    # Text keys stay dictionary-encoded, which avoids decoding one string for each row.
    columns = pq.read_table(request.path, read_dictionary=key_names).columns
    return pivot_table(Table(names, [*map(_restore_type, columns, schema, strict=True)]), request)


def _restore_type(column: Column, field: pa.Field) -> Column:
    """Mark categories as ordered, and convert pandas periods to their start times."""
    if pa.types.is_dictionary(field.type):  # the stored type, which read_dictionary does not alter
        return column.cast(pa.dictionary(column.type.index_type, column.type.value_type, True))
    # The extension type is in the field's metadata until pandas has registered it with Arrow.
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == "pandas.period":
        frequency = field.type.freq
    elif metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return column
    ordinals = column.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    return pa.chunked_array([pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).start_time])
