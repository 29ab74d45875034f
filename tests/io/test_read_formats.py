"""Zarr, .npz, MATLAB and R files."""

import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dense
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal

import tensornormal as tn

VALUES = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("version", [2, 3])
def test_read_zarr_with_and_without_labels(tmp_path, version):
    zarr = pytest.importorskip("zarr")
    data = xr.DataArray(
        VALUES, {"time": [0.5, 1, 2], "site": np.array([*"ba"], object)}, ["site", "time", "z"]
    )
    data.to_dataset(name="x").to_zarr(tmp_path / "x.zarr", zarr_format=version, consolidated=False)
    xr.testing.assert_equal(tn.read(tmp_path / "x.zarr"), data)
    zarr.create_array(tmp_path / "bare.zarr", data=VALUES, zarr_format=version)
    assert_array_equal(tn.read(tmp_path / "bare.zarr"), VALUES)
    zarr.open_group(tmp_path / "group.zarr", zarr_format=version).create_array("a/x", data=VALUES)
    assert_array_equal(tn.read(tmp_path / "group.zarr", value="a/x"), VALUES)


def test_read_rejects_zarr_pickle_codec(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, zarr_format=2)
    metadata = tmp_path / "x.zarr" / ".zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "pickle"}})
    )
    with pytest.raises(tn.InputError, match="pickle"):
        tn.read(tmp_path / "x.zarr")


def test_read_labels_npz_axes_with_vectors(tmp_path):
    np.savez(tmp_path / "x.npz", x=VALUES, site=["b", "a"], extra=np.array([{}]))
    data = tn.read(tmp_path / "x.npz", ["site", "time", "z"])
    assert_array_equal(data.sel(site="a"), VALUES[1])
    with pytest.raises(tn.InputError, match="allow_pickle"):
        tn.read(tmp_path / "x.npz", value="extra")
    np.savez_compressed(tmp_path / "x.npz", x=VALUES, y=2 * VALUES)
    with pytest.raises(tn.InputError, match=r"x \(2 x 3 x 4\), y .*value="):
        tn.read(tmp_path / "x.npz")
    assert_array_equal(tn.read(tmp_path / "x.npz", value="y"), 2 * VALUES)


def test_netcdf_group_inherits_coordinates(tmp_path):
    xr.Dataset(coords={"a": [5, 6]}).to_netcdf(tmp_path / "x.nc")
    xr.Dataset({"x": ([*"abc"], VALUES)}).to_netcdf(tmp_path / "x.nc", mode="a", group="run")
    assert_array_equal(tn.read(tmp_path / "x.nc").sel(a=6), VALUES[1])


def test_dims_reorders_or_renames_axes(tmp_path):
    xr.DataArray(VALUES, dims=[*"abc"]).to_netcdf(tmp_path / "x.nc")
    assert_array_equal(tn.read(tmp_path / "x.nc", ["C", "b", "a"]), VALUES.T)
    assert tn.read(tmp_path / "x.nc", ["a", "y", "z"]).sizes == {"a": 2, "y": 3, "z": 4}
    with pytest.raises(tn.InputError, match="dims="):
        tn.read(tmp_path / "x.nc", ["b", "y", "z"])


def make_cell_array(*rows):
    cell_array = np.empty((len(rows), 2), object)
    for index, row in enumerate(rows):
        cell_array[index, 0], cell_array[index, 1] = np.atleast_1d(row), np.array([""])
    return cell_array


def make_struct(**fields):
    struct = np.empty((1, 1), [(name, object) for name in fields])
    for name, content in fields.items():
        struct[name][0, 0] = content
    return struct


@pytest.fixture(params=["5", "7.3"])
def save_mat(request, tmp_path):
    def save_variables(**variables):
        path = tmp_path / "x.mat"
        if request.param == "5":
            scipy.io.savemat(path, variables)
        else:
            pytest.importorskip("matio").save_to_mat(str(path), variables, version="v7.3")
        return path

    return save_variables


def test_read_keeps_matlab_axis_order(save_mat):
    path = save_mat(
        s=make_struct(x=VALUES, time=np.array([[5.0, 6, 7]])),
        flat=VALUES[0],
        title=np.array(["run"]),
    )
    assert_array_equal(tn.read(path, ["a", "time", "c"]).sel(time=6), VALUES[:, 1])
    assert_array_equal(tn.read(path, value="flat"), VALUES[0])


def test_read_keeps_matlab_dataset_labels(save_mat):
    dataset = make_struct(
        data=VALUES,
        label=make_cell_array(["b ", "aa"], "", ""),
        axisscale=make_cell_array([[7.0, 3]], [[250.0, 255, 260]], np.empty((0, 0))),
        title=make_cell_array("Sample", "Emission", ""),
        include=make_cell_array([[2.0]], [[1.0, 2, 3]], [[1.0, 2, 3, 4]]),
    )
    data = tn.read(save_mat(eem=dataset))
    assert data.dims == ("Sample", "Emission", "dim_2")
    assert_array_equal(data.sel(Sample="b", Emission=255), VALUES[0, 1])
    assert_array_equal(data.Sample_included, [False, True])
    assert "Sample b as excluded" in data.attrs["notes"][0]


def test_matlab_labels_use_enclosing_struct(save_mat):
    shared_labels, local_labels = np.array([[1.0, 2, 3]]), np.array([[250.0, 260, 270]])
    structs = {
        "a": make_struct(x=VALUES, wl=local_labels + 1),
        "b": make_struct(x=VALUES, wl=local_labels),
        "c": make_struct(x=VALUES),
    }
    dims = ["s", "wl", "t"]
    assert_array_equal(tn.read(save_mat(**structs), dims, "b/x").wl, local_labels[0])
    assert "wl" not in tn.read(save_mat(**structs), dims, "c/x").coords
    assert_array_equal(
        tn.read(save_mat(wl=shared_labels, **structs), dims, "b/x").wl, local_labels[0]
    )
    assert_array_equal(
        tn.read(save_mat(wl=shared_labels, **structs), dims, "c/x").wl, shared_labels[0]
    )
    assert "wl" not in tn.read(save_mat(x=VALUES, wl=shared_labels, **structs), dims, "c/x").coords


def test_matlab_struct_array_error_lists_elements(save_mat):
    runs = np.hstack(
        [make_struct(x=scale * VALUES, wl=scale * np.array([[1.0, 2, 3]])) for scale in (1, 2)]
    )
    path = save_mat(runs=runs, calibration=np.eye(2))
    with pytest.raises(tn.InputError, match=r"runs/1/x \(2 x 3 x 4\).*runs/2/x.*value="):
        tn.read(path)
    assert_array_equal(tn.read(path, ["s", "wl", "t"], "runs/2/x").sel(wl=4), 2 * VALUES[:, 1])


def test_read_matlab_sparse_matrix(save_mat):
    assert_array_equal(
        tn.read(save_mat(x=scipy.sparse.csc_array(VALUES[0]), rate=VALUES[0, :1])), VALUES[0]
    )


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_read_rejects_matlab_table(tmp_path, version):
    path, table = tmp_path / "x.mat", pd.DataFrame({"s": [1.0, 2], "v": [3.0, 4]})
    for others in {}, {"calibration": np.eye(2)}:
        pytest.importorskip("matio").save_to_mat(
            str(path), {"results": table, **others}, version=version
        )
        for value in None, "results":
            with pytest.raises(tn.InputError, match=r"results .* MATLAB table.*writetable"):
                tn.read(path, ["s", "t"], value)
    assert_array_equal(tn.read(path, value="calibration"), np.eye(2))
    pytest.importorskip("matio").save_to_mat(
        str(path), {"results": table, "x": VALUES}, version=version
    )
    assert_array_equal(tn.read(path), VALUES)


def test_matlab_v73_error_names_required_extra(tmp_path):
    (tmp_path / "x.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    script = "import sys, tensornormal; sys.modules['matio'] = None; tensornormal.read('x.mat')"
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b'pip install ".[matlab]"' in process.stderr


def test_matlab_v73_read_keeps_pandas_options_and_warning_filters(tmp_path):
    pytest.importorskip("matio").save_to_mat(str(tmp_path / "x.mat"), {"x": VALUES}, version="v7.3")
    script = """
import warnings, pandas, scipy.io, tensornormal as tn
from concurrent.futures import ThreadPoolExecutor
warnings.simplefilter("ignore")
pandas.set_option("future.infer_string", False)
import tensornormal.io.matlab
filters = list(warnings.filters)
list(ThreadPoolExecutor(4).map(tn.read, 8 * ["x.mat"]))
assert not pandas.get_option("future.infer_string") and warnings.filters == filters
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("suffix", ["nc", "zarr", "mat", "rds"])
def test_concurrent_reads_keep_warning_filters(tmp_path, suffix):
    dates = np.array(["2024-01-01", "2024-01-02"], "M8[ns]")
    array = xr.DataArray(VALUES, {"t": dates, "end": ("t", dates)}, ["t", "a", "b"], "x")
    path = tmp_path / f"x.{suffix}"
    if suffix == "zarr":
        pytest.importorskip("zarr")
    writers = {
        "nc": lambda: array.to_netcdf(path),
        "zarr": lambda: array.to_zarr(path, zarr_format=2),
        "mat": lambda: scipy.io.savemat(path, {"x": VALUES}),
        "rds": lambda: pytest.importorskip("rdata").write_rds(path, VALUES),
    }
    writers[suffix]()
    tn.read(path)  # imports may add filters
    filters, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(tn.read, 40 * [path]))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
    assert_array_equal(results, 40 * [VALUES])


@pytest.mark.parametrize("has_axis_names", [False, True])
def test_read_keeps_r_dimnames(tmp_path, has_axis_names):
    rdata = pytest.importorskip("rdata")
    labels = [np.array(["NA", "007"]), None, np.array([*"wxyz"])]
    dimnames = dict(zip(["site", "", "z"], labels, strict=True)) if has_axis_names else labels
    # rdata writes no dimnames, but a workspace has the same structure as an object's attributes.
    attributes = {"dim": np.array(VALUES.shape, np.int32), "dimnames": dimnames}
    file = rdata.conversion.convert_python_to_r_data(VALUES)
    file.object.attributes = rdata.conversion.convert_python_to_r_data(
        attributes, file_type="rda"
    ).object
    rdata.unparser.unparse_file(tmp_path / "x.rds", file)
    data = tn.read(tmp_path / "x.rds")
    assert data.dims == (("site", "dim_1", "z") if has_axis_names else ("dim_0", "dim_1", "dim_2"))
    assert_array_equal(data.loc["007", :, "y"], VALUES[1, :, 2])


def test_read_r_workspace_with_array_and_data_frame(tmp_path):
    rdata = pytest.importorskip("rdata")
    frame = pd.DataFrame({"site": pd.Categorical([*"bba"]), "t": [2, 1, 1], "v": [1.5, 2, 3]})
    counts = np.ma.masked_equal(VALUES.astype(np.int32), 5)
    rdata.write_rda(tmp_path / "x.rda", {"runs": {"counts": counts}, "frame": frame})
    assert_array_equal(tn.read(tmp_path / "x.rda"), np.where(VALUES == 5, np.nan, VALUES))
    assert_array_equal(tn.read(tmp_path / "x.rda", ["site", "t"]), [[3, np.nan], [2, 1.5]])


@pytest.mark.parametrize("suffix", ["npz", "mat", "rds", "nc", "zarr"])
@pytest.mark.parametrize("corruption", ["text", "truncated"])
def test_read_rejects_corrupt_file_with_its_name(tmp_path, suffix, corruption):
    data, path = dense.draw_labeled_data(), tmp_path / f"x.{suffix}"
    writers = {
        "npz": lambda: np.savez(path, data.values),
        "mat": lambda: scipy.io.savemat(path, {"x": data.values}),
        "rds": lambda: pytest.importorskip("rdata").write_rds(path, data.values),
        "nc": lambda: data.to_netcdf(path, format="NETCDF3_CLASSIC"),
        "zarr": lambda: pytest.importorskip("zarr").create_array(path, data=data.values),
    }
    writers[suffix]()
    file = path / "c/0/0/0" if suffix == "zarr" else path
    file.write_bytes(b"1,2,3\n" * 50 if corruption == "text" else file.read_bytes()[:-200])
    with pytest.raises(tn.InputError, match=path.name):
        tn.read(path)


def test_base_install_reads_npy_and_names_required_extra(tmp_path):
    script = """
import sys, numpy, pathlib, tensornormal as tn
assert not {"pandas", "xarray", "pyarrow"} & sys.modules.keys()
sys.modules.update(dict.fromkeys(["pyarrow", "zarr", "rdata", "python_calamine", "matio"]))
numpy.save("x.npy", numpy.eye(2))
assert tn.read("x.npy").sum() == 2
for name in "x.csv", "x.parquet", "x.xlsx", "x.rds", "x.zarr":
    pathlib.Path(name).write_text("x")
    try:
        tn.read(name)
    except tn.InputError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert process.stdout.count(b'pip install ".[all]"') == 5, process.stderr


@pytest.mark.skipif("TENSORNORMAL_DATA" not in os.environ, reason="TENSORNORMAL_DATA is not set")
def test_read_real_r_and_matlab_files(real_data):
    directory = Path(os.environ["TENSORNORMAL_DATA"], "as_saved")
    weather = tn.read(directory / "weather.rda", ["variable", "month", "year"])
    assert_array_equal(weather.transpose("year", ...), real_data("sonnblick"))
    eem = tn.read(directory / "dorrit.mat")
    assert eem.sizes == {"Sample": 27, "Emission": 551, "Excitation": 24}
    assert (eem.Sample[0], eem.Emission[-1], eem.Excitation[1]) == ("PAM", 750, 205)
