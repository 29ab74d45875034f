"""NetCDF and Zarr conventions, compared with the values that netCDF4 and zarr read."""

import cloudpickle
import netCDF4
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import tensornormal as tn
from tensornormal.api.read import open_array
from tensornormal.cli import main
from tensornormal.data import chunked

SHAPE = (30, 3, 4)
DIMS = ("t", "a", "b")
CLASSIC_FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
PACKING = {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}
# The stored type and the attributes of a variable.
ENCODINGS = [
    *((dtype, {}) for dtype in ("f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8")),
    ("i2", {"_FillValue": 7}),
    ("f4", {"missing_value": np.float32(7)}),
    ("f4", {"valid_range": np.float32([-50, 50])}),
    ("f8", {"_FillValue": np.nan, "valid_min": 0}),
    ("i2", {"valid_max": np.int16(50)}),
    ("i2", {"valid_range": np.int16([-50, 50]), "valid_min": np.int16(0)}),
    ("i2", PACKING),
    ("i2", PACKING | {"valid_range": np.int16([-50, 50])}),
    ("i2", {"scale_factor": -0.5, "valid_min": np.int16(-50)}),
    ("i2", {"_Unsigned": "true"}),
    ("i1", {"_Unsigned": "True", "_FillValue": -7, "scale_factor": 0.5}),
    ("i1", {"_Unsigned": "true", "missing_value": np.int8(-7)}),
    ("i1", {"_Unsigned": "true", "valid_range": np.int8([10, -50])}),
]


def write_netcdf(path, dtype, attributes, file_format="NETCDF4"):
    """Write raw values, with the default fill value in the first cell."""
    stored = np.random.default_rng(0).permutation(np.arange(360) % 180 - 90).astype(dtype)
    stored[0] = netCDF4.default_fillvals[dtype] if "_FillValue" not in attributes else 1
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        for name, size in zip(DIMS, SHAPE, strict=True):
            dataset.createDimension(name, size)
        variable = dataset.createVariable("v", dtype, DIMS, fill_value=attributes.get("_FillValue"))
        variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
        variable.set_auto_maskandscale(False)
        variable[:] = stored.reshape(SHAPE)


def read_with_netcdf4(path):
    with netCDF4.Dataset(path) as dataset:
        return dataset["v"][:].astype(float).filled(np.nan)


@pytest.fixture(params=["eager", "chunked"])
def read_values(request, monkeypatch):
    """Read as `tn.read` and `--in-memory` do, or as the command reads a large file."""

    def read_chunks(path, value=None):
        array = open_array(path, None, value, None, None, eager_cells=0)
        assert chunked.is_large_file(array)
        return chunked.open_chunked(cloudpickle.loads(cloudpickle.dumps(array)), (0,)).compute()

    if request.param == "eager":
        return lambda path, value=None: tn.read(path, value=value).values
    monkeypatch.setattr(chunked, "CHUNK_CELLS", 100)
    return read_chunks


@pytest.mark.parametrize(("dtype", "attributes"), ENCODINGS)
def test_netcdf_values_match_netcdf4(tmp_path, read_values, dtype, attributes):
    write_netcdf(path := tmp_path / "x.nc", dtype, attributes)
    assert_allclose(read_values(path), read_with_netcdf4(path), rtol=1e-6)


@pytest.mark.parametrize("file_format", CLASSIC_FORMATS)
def test_classic_netcdf_values_match_netcdf4(tmp_path, read_values, file_format):
    write_netcdf(path := tmp_path / "x.nc", "i2", PACKING, file_format)
    assert_allclose(read_values(path), read_with_netcdf4(path), rtol=1e-6)


def test_read_ignores_valid_range_outside_stored_type(tmp_path):
    write_netcdf(path := tmp_path / "x.nc", "i2", PACKING | {"valid_range": [185.16, 331.16]})
    with pytest.warns(UserWarning, match="valid_range not used"):
        expected = read_with_netcdf4(path)
    assert_allclose(tn.read(path), expected, rtol=1e-6)


def test_malformed_packing_affects_only_its_variable(tmp_path):
    write_netcdf(path := tmp_path / "x.nc", "i2", {"scale_factor": "0.1", "add_offset": "3"})
    xr.Dataset({"other": ("a", [1.0, 2, 3])}).to_netcdf(path, mode="a")
    assert_array_equal(tn.read(path, value="other"), [1, 2, 3])
    with pytest.raises(tn.InputError, match=r"x\.nc"):
        tn.read(path, value="v")


@pytest.mark.parametrize("options", [[], ["--in-memory"]])
def test_command_fit_matches_netcdf4_values(tmp_path, monkeypatch, options):
    monkeypatch.setattr(chunked, "CHUNK_CELLS", 100)
    write_netcdf(path := tmp_path / "x.nc", "i2", {"valid_max": np.int16(80)})
    arguments = ["fit", str(path), "--sample-dim", "t", "-o", str(tmp_path / "x.tnfit"), *options]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    expected = tn.fit(read_with_netcdf4(path), 0).log_likelihood
    assert tn.load(tmp_path / "x.tnfit").log_likelihood == pytest.approx(expected)


def test_read_result_round_trips_through_netcdf(tmp_path):
    write_netcdf(tmp_path / "x.nc", "i2", PACKING | {"valid_range": np.int16([-50, 50])})
    (first := tn.read(tmp_path / "x.nc")).to_netcdf(tmp_path / "copy.nc")
    assert_array_equal(tn.read(tmp_path / "copy.nc"), first)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("chunks", [None, {"t": 10}])
def test_fit_masks_default_fill_value_in_xarray_input(tmp_path, dtype, chunks):
    write_netcdf(path := tmp_path / "x.nc", dtype, {})
    expected = tn.fit(tn.read(path), "t")
    with xr.open_dataarray(path, chunks=chunks) as array:
        assert tn.fit(array, "t").log_likelihood == pytest.approx(expected.log_likelihood)
        assert_allclose(expected.score(array), expected.score(tn.read(path)), rtol=1e-6)


@pytest.mark.parametrize("attributes", [{}, PACKING | {"valid_max": np.int16(80)}])
@pytest.mark.parametrize("mode", ["loaded", "lazy", "dask"])
def test_fit_masks_xarray_input_like_netcdf4(tmp_path, monkeypatch, attributes, mode):
    monkeypatch.setattr(chunked, "CHUNK_CELLS", 100)
    write_netcdf(path := tmp_path / "x.nc", "i2", attributes)
    values = read_with_netcdf4(path)
    expected = tn.fit(values, 0)
    with xr.open_dataarray(path, chunks={"t": 10} if mode == "dask" else None) as array:
        array = array.load() if mode == "loaded" else array
        assert tn.fit(array, "t").log_likelihood == pytest.approx(expected.log_likelihood)
        logpdf = expected.distribution.logpdf
        assert_allclose(logpdf(array), logpdf(values), rtol=1e-5)


@pytest.mark.parametrize("file_format", CLASSIC_FORMATS)
@pytest.mark.parametrize("record_dtypes", [[], ["i2"], ["i1", "i2", "f4"]])
def test_read_rejects_truncated_classic_netcdf(tmp_path, file_format, record_dtypes):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=file_format) as dataset:
        dataset.setncatts({"history": "x" * 5001, "levels": np.int16([1, 2, 3])})
        for name, size in ("t", None), ("a", 3):
            dataset.createDimension(name, size)
        dataset.createVariable("v", "f8", ("a",))[:] = [1, 2, 3]
        for dtype in record_dtypes:
            dataset.createVariable(dtype, dtype, ("t", "a"))[:] = np.ones((4, 3))
    assert_array_equal(tn.read(path, value="v"), [1, 2, 3])
    content = path.read_bytes()
    for size in len(content) - 3, len(content) - 20, 100:
        path.write_bytes(content[:size])
        with pytest.raises(tn.InputError, match="truncated"):
            tn.read(path, value="v")


def write_tree(tree, path):
    if path.suffix == ".nc":
        tree.to_netcdf(path)
    else:
        pytest.importorskip("zarr")
        tree.to_zarr(path, zarr_format=2, consolidated=False)


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
def test_nested_group_inherits_coordinates_from_each_parent(tmp_path, name):
    groups = {
        "/": xr.Dataset(coords={"a": np.array([b"north", b"s\xc3\xbcd "])}),
        "/run": xr.Dataset(coords={"t": np.array(["2024-01-01", "2024-01-03"], "M8[ns]")}),
        "/run/raw": xr.Dataset({"v": (("t", "a"), [[1.0, 2], [3, 4]])}),
        "/other": xr.Dataset(coords={"t": [7, 8]}),
    }
    write_tree(xr.DataTree.from_dict(groups), tmp_path / name)
    assert tn.read(tmp_path / name, value="run/raw/v").sel(t="2024-01-03", a="süd") == 4


def test_read_rejects_group_that_redefines_dimension(tmp_path):
    xr.Dataset(coords={"a": [5, 6]}).to_netcdf(path := tmp_path / "x.nc")
    xr.Dataset({"v": (("a", "b"), np.eye(3))}).to_netcdf(path, mode="a", group="run")
    with pytest.raises(tn.InputError, match=r"'/run'.*redefines.*group="):
        tn.read(path)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_read_decodes_character_labels(tmp_path, file_format):
    coords = {"a": np.array([b"007", b"b  "]), "site": ("a", np.array([b"x", b"yy"]))}
    xr.DataArray(np.eye(2), coords, ["a", "b"]).to_netcdf(tmp_path / "x.nc", format=file_format)
    array = tn.read(tmp_path / "x.nc")
    assert (array.a.values.tolist(), array.site.values.tolist()) == (["007", "b"], ["x", "yy"])


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
@pytest.mark.parametrize("units", ["months since 2000-01-01", "years since 1850-1-1"])
def test_time_without_fixed_unit_stays_numeric(tmp_path, name, units):
    coords = {"t": ("t", [0.0, 1], {"units": units})}
    coords["day"] = ("day", [0, 1], {"units": "days since 2000-01-01"})
    write_tree(xr.Dataset({"v": (("t", "day"), np.eye(2))}, coords), tmp_path / name)
    array = tn.read(tmp_path / name)
    assert (array.t.values.tolist(), array.t.units) == ([0, 1], units)
    assert array.day[1] == np.datetime64("2000-01-02")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["f8", "u2"])
def test_read_keeps_zarr_zeros(tmp_path, read_values, zarr_format, dtype):
    zarr = pytest.importorskip("zarr")
    counts = np.random.default_rng(0).poisson(2, SHAPE).astype(dtype)
    counts[0, 0, 0] = 65535  # NetCDF's default fill value for uint16
    group = zarr.open_group(path := tmp_path / "x.zarr", zarr_format=zarr_format)
    for name, values, dims in ("v", counts, DIMS), ("a", np.arange(3), ["a"]):
        if zarr_format == 2:
            group.create_array(name, data=values, attributes={"_ARRAY_DIMENSIONS": dims})
        else:
            group.create_array(name, data=values, dimension_names=dims)
    assert_array_equal(read_values(path), counts)
    assert tn.read(path).a.values.tolist() == [0, 1, 2]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": -1.0}, {"_FillValue": -1, "dtype": "i2", "scale_factor": 0.5}]
)
def test_read_masks_zarr_fill_value_written_by_xarray(tmp_path, read_values, zarr_format, encoding):
    zarr = pytest.importorskip("zarr")
    values = np.random.default_rng(0).poisson(2, SHAPE).astype(float)
    values[1, 2, 3] = np.nan
    xr.Dataset({"v": (DIMS, values, {"valid_min": 1})}).to_zarr(
        path := tmp_path / "x.zarr",
        zarr_format=zarr_format,
        consolidated=False,
        encoding={"v": encoding},
    )
    expected = np.where(values == 0, np.nan, values)
    assert_array_equal(read_values(path), expected)
    zarr.open_group(path).create_array("unnamed_axes", data=np.ones(2))
    assert_array_equal(read_values(path), expected)
