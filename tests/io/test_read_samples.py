"""Reading one file for each sample."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tensornormal as tn
from tensornormal.io.samples import reading

DIMS = ["sample", "emission", "excitation"]
EMISSION, EXCITATION = np.arange(300, 324, 4), np.arange(250, 270, 5)
VALUES = np.random.default_rng(0).normal(size=(3, 6, 4)).round(5)
NAMES = ["s1", "s2", "s10"]


def build_frame(index, emission=EMISSION):
    return pd.DataFrame(VALUES[index], emission, EXCITATION)


def read_with_notes(source="eem", dims=DIMS, **options):
    data = tn.read(source, dims, **options)
    return data, " ".join(data.attrs["notes"])


@pytest.fixture(autouse=True)
def sample_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("eem").mkdir()
    for index, name in enumerate(NAMES):
        build_frame(index).to_csv(f"eem/{name}.csv")


@pytest.mark.parametrize(
    "get_source",
    [
        lambda: "eem",
        lambda: Path("eem/*.csv"),
        lambda: "**/s*.csv",
        lambda: Path("eem").iterdir(),
        lambda: [f"eem/{name}.csv" for name in NAMES],
        lambda: ("eem/s?.csv", "eem/s10.csv"),
    ],
)
def test_samples_are_named_after_their_files_in_natural_order(get_source):
    expected = xr.DataArray(VALUES, list(zip(DIMS, [NAMES, EMISSION, EXCITATION], strict=True)))
    xr.testing.assert_equal(tn.read(get_source(), DIMS), expected)


def test_a_list_keeps_its_order():
    assert_array_equal(tn.read(["eem/s10.csv", "eem/s1.csv"], DIMS), VALUES[[2, 0]])


def test_equal_stems_stay_distinct():
    Path("other").mkdir()
    build_frame(1).to_csv("other/s1.csv")
    build_frame(2).to_csv("other/s1.tsv", sep="\t")
    assert list(tn.read("*/s1.csv", DIMS).sample) == ["eem/s1", "other/s1"]
    assert list(tn.read("other", DIMS).sample) == ["s1.csv", "s1.tsv"]


def test_pattern_characters_in_existing_names_are_literal():
    Path("eem").rename("run[1]")
    build_frame(1).to_csv("run[1]/s[1].csv")
    assert_array_equal(tn.read("run[1]/s[1].csv", DIMS[1:]), VALUES[1])
    assert_array_equal(tn.read("run[1]/s1*.csv", DIMS), VALUES[[0, 2]])


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "README.txt",
        "protocol.txt",
        "report.html",
        "~$s1.xlsx",
        "._s1.csv",
        ".s3.csv",
        "s4.dat",
        "concentrations.csv",
    ],
)
def test_other_files_are_skipped_with_a_note(name):
    Path("eem", name).write_text("Measured on Monday, by hand.\nSee the protocol.\n")
    data, notes = read_with_notes()
    assert_array_equal(data, VALUES)
    assert f"Skipped {name}" in notes


def test_a_table_of_concentrations_is_skipped_with_a_note():
    pd.DataFrame(1.5, NAMES, ["tyrosine", "tryptophan"]).to_csv("eem/concentrations.csv")
    data, notes = read_with_notes()
    assert_array_equal(data, VALUES)
    assert "Skipped concentrations.csv" in notes


@pytest.mark.parametrize("name_format", ["concentration_{}.csv", "{}.txt"])
def test_a_damaged_file_that_is_named_like_the_samples_is_refused(name_format):
    for name in NAMES:
        path = Path(f"eem/{name}.csv").rename(Path("eem", name_format.format(name)))
    path.write_text("Instrument error\n")
    with pytest.raises(tn.InputError, match=path.name):
        tn.read("eem", DIMS)


def test_a_readable_file_is_a_sample_whatever_its_name():
    build_frame(0).to_csv("eem/notes.txt")
    assert list(tn.read("eem", DIMS).sample) == ["notes", *NAMES]


@pytest.mark.parametrize("name", ["store.zarr", "store"])
def test_a_zarr_store_is_one_data_set(name):
    data = tn.read("eem", DIMS).drop_attrs().rename("level").drop_vars("sample")
    data.to_zarr(name, zarr_format=2)
    assert_array_equal(tn.read(name), VALUES)
    assert_array_equal(tn.read([name], ["batch", *DIMS]), VALUES[None])


@pytest.mark.parametrize(
    "write",
    [
        lambda frame: frame.rename(index=float, columns=float).to_csv("eem/s2.csv"),
        lambda frame: frame.rename(index=lambda label: label + 1e-5).to_csv("eem/s2.csv"),
        lambda frame: frame.iloc[::-1, [2, 0, 3, 1]].to_csv("eem/s2.csv"),
        lambda frame: frame.T.to_csv("eem/s2.csv"),
        lambda frame: frame.to_csv("eem/s2.csv", sep=";", decimal=","),
        lambda frame: frame.to_csv("eem/s2.csv", index_label="Emission"),
        lambda frame: frame.to_csv("eem/s2.csv.gz"),
        lambda frame: frame.to_excel("eem/s2.xlsx"),
        lambda frame: frame.stack().rename_axis(DIMS[1:]).to_frame("x").to_parquet("eem/s2.pq"),
        lambda frame: xr.DataArray(frame.T, dims=DIMS[:0:-1]).to_netcdf("eem/s2.nc"),
        lambda frame: xr.DataArray(frame.rename(index=str), dims=DIMS[1:]).to_netcdf("eem/s2.nc"),
    ],
)
def test_equal_labels_align_however_they_are_saved(write):
    expected = tn.read("eem", DIMS)
    Path("eem/s2.csv").unlink()
    write(build_frame(1))
    xr.testing.assert_equal(tn.read("eem", DIMS), expected)


def test_most_files_decide_the_orientation():
    build_frame(0).T.to_csv("eem/s1.csv")
    data, notes = read_with_notes()
    assert_array_equal(data, VALUES)
    assert "Transposed s1.csv" in notes


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [2, 3, 4, 5], [0, 1, 4, 5]])
def test_a_shorter_range_becomes_missing_cells(rows):
    build_frame(0).iloc[rows].to_csv("eem/s1.csv")
    expected, absent_rows = VALUES.copy(), np.setdiff1d(range(6), rows)
    expected[0, absent_rows] = np.nan
    data, notes = read_with_notes()
    assert_array_equal(data, expected)
    assert "{}, {} in s1.csv".format(*EMISSION[absent_rows]) in notes


def test_a_shifted_range_on_the_same_grid_extends_the_axis():
    build_frame(1, EMISSION - 4).to_csv("eem/s2.csv")
    data, notes = read_with_notes()
    assert_array_equal(data.emission, [296, *EMISSION])
    assert_array_equal(data[1, :-1], VALUES[1])
    assert_array_equal(data[::2, 1:], VALUES[::2])
    assert "296 in s2.csv" in notes


@pytest.mark.parametrize(
    ("emission", "message"),
    [
        (EMISSION + 0.5, r"s2.csv has 300.5 where .*s1.csv has 300"),
        ([*EMISSION[:-1], 320.1], r"s2.csv has 320.1 where .*s1.csv has 320"),
        (np.arange(300, 330, 5), r"s2.csv has 305 where"),
        (np.arange(300, 312, 2), r"s2.csv has .* a finer step"),
        (EMISSION + 400, r"s2.csv shares no label along emission"),
        ([*EMISSION[:-1], np.inf], r"s2.csv has the label inf"),
        ([*EMISSION[:-1], "32O"], r"s2.csv has '32O'"),
    ],
)
def test_different_grids_are_refused(emission, message):
    build_frame(1, emission).to_csv("eem/s2.csv")
    with pytest.raises(tn.InputError, match=message):
        tn.read("eem", DIMS)


def test_mostly_missing_cells_are_refused():
    pd.DataFrame(1.5, range(300, 700, 4), EXCITATION).to_csv("eem/s2.csv")
    with pytest.raises(tn.InputError, match=r"most cells are missing: .*s2.csv has 100 labels"):
        tn.read("eem", DIMS)


def test_text_labels_align_in_any_letter_case():
    Path("a.csv").write_text("channel,level\nCz,1\nOz,2\n")
    Path("b.csv").write_text("channel,level\nOZ,4\nCz,3\nPz,5\n")
    Path("c.csv").write_text("channel,level\nCz,6\nOz,7\n")
    data = tn.read("*.csv", ["subject", "channel"])
    assert list(data.channel) == ["Cz", "Oz", "Pz"]
    assert_array_equal(data, [[1, 2, np.nan], [3, 4, 5], [6, 7, np.nan]])


def test_unlabeled_arrays_need_one_shape():
    for index, values in enumerate(VALUES.astype("f4")):
        np.save(f"{index}.npy", values)
    assert_array_equal(tn.read("*.npy").values, VALUES.astype("f4"), strict=True)
    with pytest.raises(tn.InputError, match=r"0.npy has none"):
        tn.read(["eem", "0.npy"], DIMS)
    np.save("1.npy", VALUES[1].T)
    with pytest.raises(tn.InputError, match=r"1.npy is 4 x 6 and 0.npy is 6 x 4"):
        tn.read("*.npy")


def test_scalar_coordinates_label_the_samples():
    for index, group in enumerate("aab"):
        xr.DataArray(build_frame(index)).assign_coords(group=group).to_netcdf(f"{index}.nc")
    assert list(tn.read("*.nc").group) == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is empty"),
        (",250,255,260,265\n300,1,2,3,4\n304,1,2", "truncated"),
        (",250,255,260,265\n300,1,2,3,OVER\n", "'OVER'"),
        (",250,250.0,260,265\n300,1,2,3,4\n", "same label"),
    ],
)
def test_errors_name_the_file(contents, cause):
    Path("eem/s2.csv").write_text(contents)
    with pytest.raises(tn.InputError, match=cause) as error:
        tn.read("eem", DIMS)
    assert "s2.csv" in str(error.value)


@pytest.mark.parametrize(
    ("source", "dims", "message"),
    [
        ([], DIMS, "no data file"),
        (".", DIMS, r"no data file.*eem \(subdirectory\)"),
        ("eem/*.nc", DIMS, "no file matches"),
        (["eem/s1.csv", "absent.txt", "eem/s2.csv"], DIMS, "no file absent.txt"),
        (["eem", "eem/s1.csv"], DIMS, "listed 2 times"),
        ([1], DIMS, "not int"),
        ("eem", DIMS[1:], "here 'emission', is that of the new axis"),
    ],
)
def test_invalid_arguments_are_refused(source, dims, message):
    with pytest.raises(tn.InputError, match=message):
        tn.read(source, dims)


@pytest.mark.parametrize(
    ("layout", "dims", "options"),
    [
        ("Sample {0}\n,255,250,\n304,{0},{1},\n300,{2},{3},\n,,,\n", DIMS, {}),
        (";250;255\n300;{0};1,25\n304;{1};{2}\n", DIMS, {"missing": 3}),
        ("a,b,x\nq,2,{0}\np,2,{1}\nq,1,{2}\n", ["sample", "a", "b"], {}),
        ("No,a,x,y,remark\n1,q,{0},{1},ok\n2,p,{2},{3},ok\n", ["sample", "a"], {}),
        ("a,x,y\nq,{0},id{1}\np,{2},id{3}\n", ["sample", "a"], {"value": "x"}),
    ],
)
def test_a_template_gives_the_result_of_a_full_read(layout, dims, options, monkeypatch):
    rows = [[17, 23, 35, 41], [52, "NA", 3, 64], [-7, 8, "", 90]]
    for index, cells in enumerate(rows):
        Path(f"{index}.csv").write_text(layout.format(*cells))
    expected = [tn.read(f"{index}.csv", dims[1:], **options) for index in range(len(rows))]
    requests, read_array = [], reading.read_array
    monkeypatch.setattr(
        reading, "read_array", lambda request: requests.append(request) or read_array(request)
    )
    assert_array_equal(tn.read("*.csv", dims, **options), expected)
    assert len(requests) == 1


def test_real_excitation_emission_matrices(real_data_directory):
    paths = sorted((directory := real_data_directory / "as_saved/eem").iterdir())
    expected = [pd.read_csv(path, index_col=0) for path in paths]
    assert_array_equal(tn.read(directory, DIMS), expected)
