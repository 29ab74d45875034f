"""Long and wide tables."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tensornormal as tn
from tensornormal.messages import get_command_text

pytest.importorskip("pyarrow")

KEYS = ["station", "date", "depth"]
DATES = pd.to_datetime(["2024-01-05", "2024-01-15", "2024-02-03"])
VALUES = np.arange(18).reshape(2, 3, 3) * 123.25 - 400


def make_long_table():
    index = pd.MultiIndex.from_product([["Zürich", "Oslo"], DATES, [0.5, 2, 10]], names=KEYS)
    return pd.DataFrame({"level": VALUES.ravel()}, index).reset_index()


def write_table(table, path):
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    else:
        table.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")
    return path


@pytest.fixture(params=[".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx"])
def save_table(request, tmp_path):
    return lambda table: write_table(table, tmp_path / f"x{request.param}")


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, *options, **keywords):
        (tmp_path / "x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tn.read(tmp_path / "x.csv", *options, **keywords)

    return write_and_read


def assert_expected_array(data, values=VALUES):
    assert data.dims == tuple(KEYS)
    assert_array_equal(data, values)
    assert_array_equal(data.station, ["Zürich", "Oslo"])
    assert_array_equal(data.date, DATES)
    assert_array_equal(data.depth, [0.5, 2, 10])


def test_read_sorts_numeric_and_date_labels_only(save_table):
    order = [8, *np.random.default_rng(0).permutation([*range(8), *range(9, 18)])]
    assert_expected_array(tn.read(save_table(make_long_table().iloc[order]), KEYS))


def test_read_masks_absent_rows_empty_cells_and_missing_codes(save_table):
    table, values = make_long_table(), VALUES.copy()
    table.loc[[2, 3], "level"] = np.nan, -999
    values.flat[2:5] = np.nan
    data = tn.read(save_table(table.drop(4)), KEYS, "level", -999)
    assert_expected_array(data, values)
    assert "no row for 1 of the 18" in data.attrs["notes"][0]


def test_duplicate_key_error_lists_keys(save_table):
    with pytest.raises(tn.InputError, match=r"station=Oslo, date=2024-01-05, depth=2"):
        tn.read(save_table(make_long_table().iloc[[*range(18), 10]]), KEYS)


def test_read_keeps_special_text_labels(save_table):
    labels = ["<script>", "NA", "007", "$x_1$", "null"]
    table = pd.DataFrame({"a": labels, "b": ["007", "7", "010", "7", "7"], "v": range(5)})
    data = tn.read(save_table(table), ["a", "b"])
    assert data.a.values.tolist() == labels
    assert data.b.values.tolist() == ["007", "7", "010"]
    assert data.sel(a="007", b="010") == 2


def test_wide_table_adds_variable_axis(save_table):
    table = pd.DataFrame(
        {"No": [1, 2, 3], "id": [*"bca"], "O3": [1, 2, 3], "wd": [*"NNW"], "CO": [4, None, 6.5]}
    )
    data = tn.read(save_table(table), ["id"])
    assert_array_equal(data, [[1, 4], [2, np.nan], [3, 6.5]])
    assert_array_equal(data["variable"], ["O3", "CO"])
    assert "No (a row counter), wd (text)" in data.attrs["notes"][0]
    assert_array_equal(tn.read(save_table(table), "id", ["CO", "No"])[2], [6.5, 3])
    assert tn.read(save_table(table), "id", "o3").dims == ("id",)
    for dims, value, option in (None, None, "dims="), ("di", None, "dims="), ("id", "C", "value="):
        with pytest.raises(tn.InputError, match=option) as exception_info:
            tn.read(save_table(table), dims, value)
        assert "No, id, O3, wd, CO" in str(exception_info.value)


@pytest.mark.parametrize(
    ("headers", "labels"),
    [(["300", "25.5"], [25.5, 300]), (["2024-01-15", "2024-01-05"], DATES[:2])],
)
def test_read_parses_headers_as_coordinates(save_table, headers, labels):
    data = tn.read(
        save_table(pd.DataFrame([["a", 1, 2], ["b", 3, 4]], columns=["id", *headers])), "id"
    )
    assert_array_equal(data["variable"], labels)
    assert_array_equal(data, [[2, 1], [4, 3]])


def test_read_rejects_oversized_sparse_array(tmp_path):
    table = pd.DataFrame({name: np.arange(3000) for name in "abcdefv"})
    with pytest.raises(tn.InputError, match=r"a 3,000 x b 3,000.*limit"):
        tn.read(write_table(table, tmp_path / "x.csv"), [*"abcdef"])


def test_read_finds_labels_in_later_blocks(tmp_path):
    keys = pd.MultiIndex.from_product([[*"zay"], range(70_000)], names=["site", "step"])
    table = pd.DataFrame({"v": np.arange(210_000.0)}, keys).reset_index()
    for name in "x.csv", "x.parquet":
        data = tn.read(write_table(table, tmp_path / name), ["site", "step"])
        assert_array_equal(data.site, [*"zay"])
        assert_array_equal(data.values.ravel(), table.v)


STANDARD_CSV = make_long_table().to_csv(index=False, lineterminator="\n")
EUROPEAN_CSV = make_long_table().to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
CSV_VARIANTS = {
    "european": EUROPEAN_CSV,
    "thousands": EUROPEAN_CSV.replace("1695,25", "1.695,25").replace("1572,0", "1\u00a0572,0"),
    "quoted commas": make_long_table().to_csv(index=False, decimal=","),
    "month first": make_long_table().to_csv(index=False, date_format="%m/%d/%y"),
    "month names": make_long_table().to_csv(index=False, date_format="%d %b %Y"),
    "mixed dates": STANDARD_CSV.replace("2024-01-15", "15/01/2024", 1),
    "byte order mark": "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
    "title": "Levels, by station\nExported: today\n\n" + STANDARD_CSV,
    "case": STANDARD_CSV.replace("station", "STATION").replace("Oslo,2024-02", "OSLO,2024-02"),
    "spaces": STANDARD_CSV.replace(",", " , "),
    "empty rows": STANDARD_CSV.replace("\n", "\n\n,,,\n  \n"),
    "trailing separator": STANDARD_CSV.replace("\n", ",\n").replace("level,", "level"),
    "units": STANDARD_CSV.replace("level\n", "level\n,,m,cm\n"),
    "total": STANDARD_CSV + "Total,,,11657.25\n",
    "accents": STANDARD_CSV.replace("ü", "u\u0308", 2),
    "minus": STANDARD_CSV.replace(",-", ",\u2212"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_csv_formatting_variants(read_text, variant):
    assert_expected_array(read_text(CSV_VARIANTS[variant], KEYS))


@pytest.mark.parametrize(
    ("text", "spelling", "labels", "values"),
    [
        ("k,v\n01/02/2024,1\n03/01/2024,2", "day-first", ["2024-01-03", "2024-02-01"], [2, 1]),
        ("k,v\n01/02/2024,1\n03/01/2024,2", "month-first", ["2024-01-02", "2024-03-01"], [1, 2]),
        ("k;v\na;1.234\nb;987", "decimal-comma", "ab", [1234, 987]),
        ("k;v\na;1.234\nb;987", "decimal-point", "ab", [1.234, 987]),
        ('k,v\na,"1,234"\nb,987', "decimal-point", "ab", [1234, 987]),
        ("k,v\né,1\nb,2".encode("cp1252"), "cp1252", "éb", [1, 2]),
        ("k\tv\né\t1\nb\t2".encode("utf-16"), "utf-16", "éb", [1, 2]),
    ],
)
def test_ambiguous_table_requires_spelling(read_text, text, spelling, labels, values):
    with pytest.raises(tn.InputError, match=f'spelling="{spelling}"'):
        read_text(text, "k")
    data = read_text(text, "k", spelling=spelling)
    assert_array_equal(data, values)
    assert list(data.indexes["k"].astype(str)) == list(labels)


def test_decimal_mark_is_inferred_from_other_columns(read_text):
    assert_array_equal(read_text("k;u;v\na;1.234;0,5\nb;9;2", "k"), [[1234, 0.5], [9, 2]])


def test_key_column_never_implies_thousands_separator(read_text):
    assert_array_equal(read_text("k;v\n0,5;1,234\n2;9", "k"), [1.234, 9])
    assert_array_equal(read_text('k,v\n"1,2",1.234\n"1,3",9', "k"), [1.234, 9])
    with pytest.raises(tn.InputError, match="ambiguous"):
        read_text("k;v\n1.2;1,234\n1.3;9", "k")


def test_decimal_mark_is_inferred_beyond_sampled_rows(read_text):
    rows = "k;v\n" + "".join(f"{index};5\n" for index in range(2000))
    assert read_text(rows + "2000;1,5", "k")[-1] == 1.5
    with pytest.raises(tn.InputError, match="ambiguous"):
        read_text(rows + "2000;1.500", "k")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k,v\na,1\nb,<LOD\nc,3", "'<LOD' in column 'v'.*'b, <LOD'"),
        ("k;v\na;1.5\nb;2,5\nc;3.5", "'2,5' in column 'v'"),
        ("k,v\na,1\n,2\nc,3", "has numbers but no k"),
        ("k,v\n1,1\nNA,2\n3,3", "has numbers but no k"),
        ("k,v\n1,1\n#DIV/0!,2\n3,3", "has numbers but no k"),
        ("k,u,v\na,1,2\nb,3", "'b,3'.*2 fields"),
        ("k,v\na,1\nb,2,5", "'b,2,5'.*3 fields"),
        ("k,u,v\na,1,(1.5)\nb,2,(2.5)\nc,3,4", r"'\(1.5\)' in column 'v'"),
        ("k,u,v\na,1,1.5-\nb,2,2.5-", "'1.5-' in column 'v'"),
        ("k,u,v\na,1,<0.5\nb,2,<0.5\nc,3,4", "'<0.5' in column 'v'"),
        ("k,v\n", "no rows"),
        ("k,v,v\na,1,2", "several columns named 'v'"),
        ("k,v\na,x", "no column of numbers"),
        ("k,v\n2024-02-30,1\n2024-02-03,2", "'2024-02-30'.*not a valid date"),
        ("k,v\n13/01/2024,1\n01/14/2024,2", "mixes dates"),
    ],
)
def test_invalid_table_error_names_cause(read_text, text, message):
    with pytest.raises(tn.InputError, match=message):
        read_text(text, "k")


def test_read_multiline_fields_in_long_file(read_text):
    rows = "".join(f'{index},{index / 2},"seen\n7,8,twice"\n' for index in range(60_000))
    assert_array_equal(read_text("k,v,remark\n" + rows, "k"), np.arange(60_000) / 2)


def test_missing_accepts_text_codes(read_text):
    data = read_text("k,v\n=1+1,1\nb,<LOD\nc,-9", "k", missing=["<LOD", -9])
    assert_array_equal(data, [1, np.nan, np.nan])
    assert data.k[0] == "=1+1"


@pytest.mark.parametrize("spelling", ["NORTH", "North.", "\uff2eorth"])
def test_read_merges_label_variants(read_text, spelling):
    data = read_text(f"site,t,v\nNorth,1,1\nEast,1,2\n{spelling},2,3\nEast,2,4", ["site", "t"])
    assert_array_equal(data.site, ["North", "East"])
    assert_array_equal(data, [[1, 3], [2, 4]])


@pytest.mark.parametrize("label", ["<b>North</b>&nbsp;", "**North**", "\x1b[32mNorth\x1b[0m"])
def test_read_merges_labels_that_differ_in_markup(read_text, label):
    data = read_text(f"site,t,v\n{label},1,1\nEast,1,2\nNorth,2,3\nEast,2,4", ["site", "t"])
    assert_array_equal(data.site, ["North", "East"])
    assert_array_equal(data, [[1, 3], [2, 4]])


@pytest.mark.parametrize("name", ["Date", "sample_date", "datetime"])
def test_read_converts_serial_dates(read_text, name):
    assert_array_equal(read_text(f"{name},v\n45306,1\n45296,2", name)[name], DATES[:2])


def test_read_keeps_case_variants_if_keys_would_collide(read_text):
    data = read_text("gene,t,v\nAA,1,1\nAa,1,2\nAA,2,3\nAa,2,4", ["gene", "t"])
    assert_array_equal(data.gene, ["AA", "Aa"])
    assert_array_equal(data, [[1, 3], [2, 4]])


def test_total_row_is_dropped_only_if_it_equals_sum(read_text):
    assert_array_equal(read_text("k,v\na,1\nb,2\nTotal,3", "k"), [1, 2])
    assert_array_equal(read_text("k,v\na,1\nb,2\nTotal,7", "k"), [1, 2, 7])


def test_read_joins_key_columns(read_text):
    text = "Year,Month,Day,hour,v\n2024,02,03,0,1\n2024,01,15,0,2\n2024,01,15,6,3"
    data = read_text(text, ["year+month+day", "hour"])
    assert_array_equal(data.date, DATES[1:])
    assert_array_equal(data, [[2, 3], [1, np.nan]])
    assert read_text(text, "year+month+day+hour").time[1] == np.datetime64("2024-01-15T06")
    data = read_text("date,time,v\n2024-01-05,10:00,1\n2024-01-05,9:30,2", "date+time")
    assert data.time[0] == np.datetime64("2024-01-05T09:30")
    assert_array_equal(read_text("a,b,v\nx,2,1\nx,1,2", "a+b")["a+b"], ["x / 2", "x / 1"])
    with pytest.raises(tn.InputError, match="not a valid date"):
        read_text(text.replace("02,03", "02,30"), ["year+month+day", "hour"])


def test_merged_key_cell_applies_to_spanned_rows(tmp_path):
    make_long_table().set_index(KEYS).to_excel(tmp_path / "x.xlsx", startrow=1, startcol=2)
    assert_expected_array(tn.read(tmp_path / "x.xlsx", KEYS))


def test_read_selects_sheet_by_columns_or_name(tmp_path):
    table, path = make_long_table(), tmp_path / "x.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="About", index=False)
        table.to_excel(workbook, sheet_name="Raw", index=False, startrow=2, startcol=1)
    assert_expected_array(tn.read(path, KEYS))
    with pd.ExcelWriter(path, mode="a") as workbook:
        table.assign(level=2 * table.level, flow=1.5).to_excel(workbook, sheet_name="Twice")
    for value in None, "level":
        with pytest.raises(tn.InputError, match=r"Raw.*Twice.*value="):
            tn.read(path, KEYS, value)
    assert_expected_array(tn.read(path, KEYS, "raw"))
    assert_expected_array(tn.read(path, KEYS, "Twice/level"), 2 * VALUES)
    assert (tn.read(path, KEYS, "flow") == 1.5).all()


@pytest.mark.parametrize("name", ["x.parquet", "x.xlsx", "x.csv.gz"])
def test_read_rejects_truncated_table(tmp_path, name):
    path = write_table(make_long_table(), tmp_path / name)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(tn.InputError, match=name):
        tn.read(path, KEYS)


@pytest.mark.skipif("TENSORNORMAL_DATA" not in os.environ, reason="TENSORNORMAL_DATA is not set")
def test_read_real_station_csv():
    (path,) = Path(os.environ["TENSORNORMAL_DATA"], "as_saved").glob("PRSA*.csv")
    data = tn.read(path, ["year", "month", "day", "hour"])
    assert data.shape == (5, 12, 31, 24, 11)
    assert data.sel(year=2013, month=3, day=1, hour=1, variable="PRES") == 1025.1
    data = tn.read(path, ["year+month+day", "hour"], "PM2.5")
    assert_array_equal(data, pd.read_csv(path)["PM2.5"].to_numpy().reshape(1461, 24))


@pytest.mark.parametrize(
    ("text", "options", "python_text", "command_text"),
    [
        ("k,v\na,1", {}, "with dims=,", "with --dims,"),
        ("k,v\na,1", {"dims": "k", "value": "w"}, "Choose value= from", "Choose --value from"),
        ("k,v\na,1\nb,<LOD", {"dims": "k"}, "with missing=,", "with --missing,"),
        ("k,v\n01/02/2024,1", {"dims": "k"}, 'spelling="day-first"', "--spelling day-first"),
        ("k,v\na,1\na,2\n\nx,y\nb,3", {"dims": "k", "value": "v"}, "value=", "--value"),
    ],
)
def test_error_names_options_for_each_interface(
    read_text, text, options, python_text, command_text
):
    with pytest.raises(tn.InputError, match=python_text) as exception_info:
        read_text(text, **options)
    assert command_text in get_command_text(exception_info.value)


def test_notes_round_trip_as_strings(read_text, tmp_path):
    data = read_text("k,u,v,comment\na,1.5,2,x\nb,3,4,y", "k")
    expected = [
        "Dropped columns: comment (text).",
        "The axis variable consists of the columns u, v. value= selects among them.",
    ]
    assert data.attrs["notes"] == expected
    assert json.loads(json.dumps(data.attrs))["notes"] == expected
    assert copy.deepcopy(data).attrs["notes"] == expected
    data.to_netcdf(tmp_path / "copy.nc")
    assert xr.load_dataarray(tmp_path / "copy.nc").attrs["notes"] == expected
