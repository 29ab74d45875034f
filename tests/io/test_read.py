"""Reading NetCDF and .npy files."""

from pathlib import Path

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tensornormal as tn


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_read_keeps_netcdf_coordinates(tmp_path, file_format):
    data = dense.draw_labeled_data().assign_coords(group=("trial", np.arange(30) % 2))
    data.to_netcdf(tmp_path / "x.nc", format=file_format)
    xr.testing.assert_equal(tn.read(str(tmp_path / "x.nc")), data)


def test_read_requires_value_for_several_variables(tmp_path):
    data, path = dense.draw_labeled_data(), tmp_path / "x.nc"
    xr.Dataset({"voltage": data, "current": 2 * data}).to_netcdf(path)
    xr.testing.assert_equal(tn.read(path, value="current"), 2 * data)
    for value in None, "power":
        with pytest.raises(tn.InputError, match=r"voltage.*current"):
            tn.read(path, value=value)


def test_read_masks_fill_values_and_missing_codes(tmp_path):
    data = dense.draw_labeled_data()
    data[0, 0, 0], data[1, 1, 1] = np.nan, -999
    data.to_dataset(name="x").to_netcdf(tmp_path / "x.nc", encoding={"x": {"_FillValue": 1e20}})
    xr.testing.assert_equal(tn.read(tmp_path / "x.nc", missing=-999), data.where(data != -999))


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f8", "i2"])
@pytest.mark.parametrize("order", "CF")
def test_read_names_npy_axes_by_dims(tmp_path, dtype, order):
    data, path = (10 * dense.draw_data(5, (3, 4))).astype(dtype, order=order), tmp_path / "x.npy"
    np.save(path, data)
    assert_array_equal(tn.read(path), data)
    assert tn.read(path, dims=["a", "b", "c"]).sizes == {"a": 5, "b": 3, "c": 4}
    for dims in ["a", "b"], ["a", "a", "b"]:
        with pytest.raises(tn.InputError):
            tn.read(path, dims=dims)


class UnpickleDetector:
    """An object that creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_read_never_unpickles_npy(tmp_path):
    np.save(tmp_path / "x.npy", np.array([UnpickleDetector(tmp_path / "unpickled")]))
    with pytest.raises(tn.InputError):
        tn.read(tmp_path / "x.npy")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["x.nc", "x.npy"])
@pytest.mark.parametrize("corruption", ["absent", "empty", "text", "truncated", "directory"])
def test_read_rejects_corrupt_file_with_its_name(tmp_path, name, corruption):
    data, path = dense.draw_labeled_data(), tmp_path / name
    if corruption == "directory":
        path.mkdir()
    elif corruption != "absent":
        data.to_netcdf(path) if name == "x.nc" else np.save(path, data.values)
        contents = {"empty": b"", "text": b"1,2,3\n" * 50, "truncated": path.read_bytes()[:-2000]}
        path.write_bytes(contents[corruption])
    with pytest.raises(tn.InputError, match=name):
        tn.read(path)


@pytest.mark.parametrize("path_type", [str, Path])
def test_the_error_for_a_path_as_data_names_read(path_type):
    with pytest.raises(tn.InputError, match=r"Read a file with tn\.read"):
        tn.fit(path_type("trials.nc"), sample_dim="trial")
