"""Benchmark `tn.read` against pandas and Arrow on a long table of ten million rows,
and against a pandas loop on one file for each sample.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import tensornormal as tn

from .harness import format_duration, measure_min_durations, print_header, print_row

SHAPE = (1000, 100, 100)
SAMPLE_FILE_SHAPES = (1000, 10, 5), (4000, 10, 5), (1000, 40, 20)
KEYS = ["day", "station", "channel"]


def build_long_table(values):
    day, station, channel = np.indices(values.shape).reshape(3, -1)
    names = pa.array([f"station {number}" for number in range(values.shape[1])])
    return pa.table([day, names.take(station), channel, values.ravel()], [*KEYS, "value"])


def stack_with_pandas(paths):
    return np.stack([pd.read_csv(path, index_col=0).to_numpy() for path in paths])


def measure_sample_files():
    print_header(
        "One CSV file for each sample", "files", "matrix", "pandas", "tensornormal", "ratio"
    )
    for shape in SAMPLE_FILE_SHAPES:
        values = np.random.default_rng(0).normal(size=shape).round(4)
        with TemporaryDirectory() as directory:
            paths = [Path(directory, f"s{index}.csv") for index in range(len(values))]
            for path, matrix in zip(paths, values, strict=True):
                pd.DataFrame(matrix).to_csv(path)
            times, (_, array) = measure_min_durations(
                partial(stack_with_pandas, paths),
                partial(tn.read, directory, ["sample", "row", "column"]),
                repeat_count=2,
            )
        np.testing.assert_array_equal(array, values)
        matrix_shape = f"{shape[1]} x {shape[2]}"
        print_row(
            shape[0], matrix_shape, *map(format_duration, times), f"{times[1] / times[0]:.2f}"
        )


def main():
    measure_long_table()
    measure_sample_files()


def measure_long_table():
    values = np.random.default_rng(0).normal(size=SHAPE).round(4)
    table = build_long_table(values)
    print_header(
        "Ten million rows",
        "file",
        "pandas",
        "Arrow",
        "tensornormal",
        "tensornormal / pandas",
        "tensornormal / Arrow",
    )
    for name, write, *peer_readers in (
        ("long.csv", pyarrow.csv.write_csv, pd.read_csv, pyarrow.csv.read_csv),
        ("long.parquet", pyarrow.parquet.write_table, pd.read_parquet, pyarrow.parquet.read_table),
    ):
        with TemporaryDirectory() as directory:
            write(table, path := Path(directory, name))
            readers = [
                partial(reader, path) for reader in (*peer_readers, partial(tn.read, dims=KEYS))
            ]
            times, (*_, array) = measure_min_durations(*readers, repeat_count=2)
        np.testing.assert_array_equal(array, values)
        print_row(
            name, *map(format_duration, times), *(f"{times[2] / time:.2f}" for time in times[:2])
        )
