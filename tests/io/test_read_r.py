"""R files that `r_files/generate.R` writes."""

import gzip
import os
import warnings
from compression import zstd
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensornormal as tn

rdata = pytest.importorskip("rdata")

FIXTURE_DIRECTORY = Path(__file__).parent / "r_files"
VALUES = np.arange(24.0).reshape(2, 3, 4, order="F")


def test_read_uses_names_of_dim_attribute():
    array = tn.read(FIXTURE_DIRECTORY / "arrays.rda", value="named_dim")
    assert array.dims == ("site", "depth", "day")
    assert_array_equal(array, VALUES)
    array = tn.read(FIXTURE_DIRECTORY / "arrays.rda", value="partly_named")
    assert array.dims == ("station", "depth", "day")
    assert array.depth.values.tolist() == ["0.1", "0.2", "0.3"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("descending", 24 - VALUES),
        ("counts", [[1, np.nan, 5], [-2, 2**40, 6]]),
        ("repeated/1", VALUES),
        ("repeated/2", 2 * VALUES),
    ],
)
def test_read_keeps_array_values(name, expected):
    assert_array_equal(tn.read(FIXTURE_DIRECTORY / "arrays.rda", value=name), expected)


def test_read_decodes_latin1_labels():
    assert tn.read(FIXTURE_DIRECTORY / "arrays.rda", value="latin1").dim_0.values.tolist() == [
        "é",
        "a",
    ]


def test_read_ascii_serialization():
    assert_array_equal(tn.read(FIXTURE_DIRECTORY / "ascii.rds"), VALUES)


@pytest.mark.parametrize("name", ["x.rda", "x.rds"])
def test_read_zstd_compression(tmp_path, name):
    content = gzip.decompress((FIXTURE_DIRECTORY / "arrays.rda").read_bytes())
    (tmp_path / name).write_bytes(zstd.compress(content))
    assert_array_equal(tn.read(tmp_path / name, value="named_dim"), VALUES)
    (tmp_path / name).write_bytes(zstd.compress(content[:-30]))
    with pytest.raises(tn.InputError, match=name):
        tn.read(tmp_path / name, value="named_dim")


def test_read_skips_unrelated_workspace_objects():
    assert_array_equal(tn.read(FIXTURE_DIRECTORY / "workspace.rda"), [[1, 3, 5], [2, 4, 6]])
    assert_array_equal(
        tn.read(FIXTURE_DIRECTORY / "workspace.rda", ["site", "day"]), [[1, 2, 5], [4, 8, 7]]
    )
    assert tn.read(FIXTURE_DIRECTORY / "workspace.rda", value="model/qr/qr").shape == (6, 3)


@pytest.mark.parametrize("dims", [None, ["site", "misspelled"]])
def test_model_matrix_is_not_selected_over_data_frame(dims):
    with pytest.raises(tn.InputError, match=r"measurements \(columns site, day, level\)"):
        tn.read(FIXTURE_DIRECTORY / "no_array.rda", dims)


def test_read_rejects_s4_object():
    with pytest.raises(tn.InputError, match="S4 object of class Instrument, which cannot be read"):
        tn.read(FIXTURE_DIRECTORY / "no_array.rda", value="instrument")


def test_workspace_size_is_not_limited_by_recursion(tmp_path):
    def serialize_workspace(objects):
        rdata.write_rda(tmp_path / "x.rda", objects, compression=None, format_version=2)
        return (tmp_path / "x.rda").read_bytes()

    header_size, terminator_size = 19, 4
    entry = serialize_workspace({"scalar": np.ones(1)})[header_size:-terminator_size]
    content = serialize_workspace({"scalar": np.ones(1)})[:header_size] + 2000 * entry
    (tmp_path / "x.rda").write_bytes(content + serialize_workspace({"x": VALUES})[header_size:])
    assert_array_equal(tn.read(tmp_path / "x.rda"), VALUES)


def test_read_keeps_integer64_values():
    array = tn.read(FIXTURE_DIRECTORY / "frame.rds", ["subject", "day"], "count")
    assert array.subject.values.tolist() == [2**53, 2**53 + 1]
    assert_array_equal(array, [[5, 2**40, 4], [2, np.nan, 1]])


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("visit", ["pre", "early", "late"]),
        ("dose", ["low", "mid", "high"]),
        ("elapsed", ["0:05:00", "0:30:00", "1:30:00"]),
        ("day", np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "M8[D]")),
    ],
)
def test_read_keeps_key_order(key, expected):
    array = tn.read(FIXTURE_DIRECTORY / "frame.rds", ["subject", key], "level")
    assert_array_equal(array[key], expected)
    assert_array_equal(array[1], [2.5, 3.5, 1.5])


def test_difftime_measurement_keeps_its_unit():
    assert_array_equal(
        tn.read(FIXTURE_DIRECTORY / "frame.rds", ["subject", "day"], "elapsed")[0], [5, 30, 90]
    )


def test_read_treats_na_level_as_missing_key():
    with pytest.raises(tn.InputError, match="no group"):
        tn.read(FIXTURE_DIRECTORY / "frame.rds", ["subject", "group"], "level")


def test_read_rejects_matrix_column_as_measurement():
    with pytest.raises(tn.InputError, match="matrix column"):
        tn.read(FIXTURE_DIRECTORY / "frame.rds", ["subject", "day"], "spectra")


@pytest.mark.skipif("TENSORNORMAL_DATA" not in os.environ, reason="TENSORNORMAL_DATA is not set")
@pytest.mark.parametrize("name", ["darwin", "Fujita2023", "Shao2019"])
def test_real_workspace_matches_rdata(name):
    path = Path(os.environ["TENSORNORMAL_DATA"], "as_saved", f"{name}.rda")
    array = tn.read(path)
    with warnings.catch_warnings(action="ignore"):
        expected = rdata.read_rda(path)
    for key in array.name.split("/"):
        expected = expected[key]
    assert array.ndim >= 3
    assert_array_equal(array, expected)
