"""The order and the values of table keys."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tensornormal as tn

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def read_columns(tmp_path):
    """Return a function that saves key columns, with row indices as values, and reads them."""

    def write_and_read(columns, suffix=".csv", **options):
        table, path = pd.DataFrame(columns), tmp_path / f"table{suffix}"
        table["value"] = np.arange(len(table), dtype=float)
        if suffix == ".parquet":
            table.to_parquet(path, row_group_size=2)
        elif suffix == ".xlsx":
            table.to_excel(path, index=False)
        else:
            table.to_csv(path, index=False)
        return tn.read(path, "+".join(columns), **options)

    return write_and_read


@pytest.mark.parametrize("ordered", [True, False])
def test_read_keeps_declared_category_order(read_columns, ordered):
    visits = pd.Categorical(["late", "pre", "early"], ["pre", "unused", "early", "late"], ordered)
    data = read_columns({"visit": visits}, ".parquet")
    assert_array_equal(data.visit, ["pre", "early", "late"])
    assert_array_equal(data, [1, 2, 0])


@pytest.mark.parametrize(
    ("categories", "expected"), [(["10", "2", "1"], [10, 2, 1]), (["1", "10", "2"], [1, 2, 10])]
)
def test_numeric_categories_are_sorted_only_if_alphabetical(read_columns, categories, expected):
    data = read_columns({"dose": pd.Categorical(["2", "10", "1"], categories)}, ".parquet")
    assert_array_equal(data.dose, expected)
    assert data.sel(dose=10) == 1


def test_parquet_string_column_is_not_categorical(read_columns):
    assert_array_equal(read_columns({"key": ["3", "20", "1"]}, ".parquet").key, [1, 3, 20])
    assert_array_equal(read_columns({"key": ["z", "a", "m"]}, ".parquet").key, ["z", "a", "m"])


def test_read_keeps_category_order_after_dropping_rows(tmp_path):
    visits = pd.Categorical(["late", None, "pre"], ["pre", "late"])
    pd.DataFrame({"visit": visits, "value": [1, None, 2]}).to_parquet(tmp_path / "table.parquet")
    assert_array_equal(tn.read(tmp_path / "table.parquet", "visit"), [2, 1])


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "keys",
    [
        pd.to_timedelta([250, 2, 30], "h"),
        pd.to_timedelta([1, -30, 0], "h"),
        [datetime.time(13), datetime.time(0, 5), datetime.time(9, 30)],
        *(pd.period_range("2020-12-20", periods=3, freq=unit)[[2, 0, 1]] for unit in "YQMWDh"),
    ],
)
def test_durations_times_and_periods_are_sorted(read_columns, keys, suffix):
    assert_array_equal(read_columns({"key": keys}, suffix), [1, 2, 0])


def test_durations_keep_nanoseconds(read_columns):
    data = read_columns({"lag": pd.to_timedelta([3, 1], "ns")}, ".parquet")
    assert_array_equal(pd.to_timedelta(data.lag.values), np.array([1, 3], "m8[ns]"))


def test_periods_are_dates_in_new_process(read_columns, tmp_path):
    data = read_columns({"key": pd.PeriodIndex(["2020Q3", "2020Q1"], freq="Q")}, ".parquet")
    assert_array_equal(data.key, pd.to_datetime(["2020-01-01", "2020-07-01"]))
    script = "import sys, tensornormal as tn; print(tn.read(sys.argv[1], 'key').key.dt.month.data)"
    command = [sys.executable, "-c", script, tmp_path / "table.parquet"]
    assert subprocess.check_output(command, text=True).strip() == "[1 7]"


@pytest.mark.parametrize(
    "expected",
    [
        ["12:15 AM", "11:00 AM", "12:00 PM", "1:00 PM"],
        ["9am", "11 a.m.", "1:30:15 pm", "14:00"],
        ["0:05", "9:30", "10:00", "24:00"],
        ["0005", "0930", "1000", "1300"],
        ["30 s", "5 min", "1.5 h", "2 days"],
    ],
)
def test_text_times_are_sorted_and_unmodified(read_columns, tmp_path, expected):
    data = read_columns({"time": expected[::-1]})
    assert_array_equal(data.time, expected)
    assert_array_equal(data, [3, 2, 1, 0])
    (tmp_path / "matrix.csv").write_text(f",{','.join(expected[::-1])}\na,0,1,2,3\n")
    assert_array_equal(tn.read(tmp_path / "matrix.csv", ["site", "time"]), [[3, 2, 1, 0]])


def test_ratios_are_not_parsed_as_times(read_columns):
    assert_array_equal(read_columns({"dilution": ["1:80", "1:40", "1:20"]}), [0, 1, 2])


@pytest.mark.parametrize("name", ["time", "hour"])
@pytest.mark.parametrize(
    ("times", "suffix"),
    [
        (["1:00 PM", "12:05 AM", "9:30 am"], ".csv"),
        (["1:00:00 PM", "0:05", "09:30:00"], ".csv"),
        (["1300", "0005", "0930"], ".csv"),
        ([1300, 5, 930], ".xlsx"),
        ([1300.0, 5.0, 930.0], ".parquet"),
        (pd.to_timedelta([780, 5, 570], "min"), ".parquet"),
        ([datetime.time(13), datetime.time(0, 5), datetime.time(9, 30)], ".parquet"),
    ],
)
@pytest.mark.parametrize(
    "day", [{"date": "2024-01-31"}, {"date": 20240131}, {"year": 24, "month": "Jan", "day": 31}]
)
def test_read_joins_time_to_date(read_columns, day, name, times, suffix):
    data = read_columns(day | {name: times}, suffix)
    assert list(data.indexes["time"].strftime("%F %R")) == [
        f"2024-01-31 {time}" for time in ("00:05", "09:30", "13:00")
    ]
    assert_array_equal(data, [1, 2, 0])


def test_read_joins_hour_and_minute_to_date(read_columns):
    data = read_columns({"date": "2024-01-31", "hour": [24, 9], "minute": [0, 30]})
    assert_array_equal(data.time, pd.to_datetime(["2024-01-31 09:30", "2024-02-01 00:00"]))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hour": [930, 1375]}, "hour=1375.*HH:MM"),
        ({"time": [930, 130000]}, "time=130000.*HH:MM"),
        ({"time": ["9:30", "9:75"]}, "time=9:75"),
        ({"time": ["9:30", "13:00 PM"]}, "time=13:00 PM"),
        ({"time": [9, 13]}, "unit of 9 .* ambiguous"),
    ],
)
def test_read_rejects_invalid_or_ambiguous_time(read_columns, columns, message):
    with pytest.raises(tn.InputError, match=message):
        read_columns({"date": "2024-01-31"} | columns)


@pytest.mark.parametrize(
    "date_format",
    ["%d-%b-%y", "%d%b%y", "%d %B %y", "%b %d, %y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"],
)
@pytest.mark.parametrize("time_format", ["", " %I:%M %p"])
def test_two_digit_years_map_to_1969_through_2068(read_columns, date_format, time_format):
    expected = pd.to_datetime(["1969-01-31", "1970-09-01", "2000-02-29", "2068-12-05"])
    expected += pd.Timedelta(hours=13 if time_format else 0)
    data = read_columns({"date": expected.strftime(date_format + time_format)})
    assert_array_equal(data.date, expected)


def test_read_applies_zone_to_twelve_hour_time(read_columns):
    data = read_columns({"date": ["1-Jan-70 1:00 PM +02:00", "Feb 2024", "2024-03"]})
    assert_array_equal(data.date, np.array(["1970-01-01T11", "2024-02", "2024-03"], "M8[h]"))


def test_read_rejects_date_that_contradicts_spelling(read_columns):
    with pytest.raises(tn.InputError, match=r"'01/13/2024'.*spelling="):
        read_columns({"date": ["01/02/2024", "01/13/2024"]}, spelling="day-first")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "labels", [["1.1", "1.2", "1.10"], [str(2**70 + 1), "5"], [str(2**53 + 1), "0.5"]]
)
def test_inexact_numeric_identifiers_stay_text(read_columns, labels, suffix):
    assert read_columns({"key": labels}, suffix).key.values.tolist() == labels


def test_equal_integers_share_one_label(tmp_path):
    (tmp_path / "table.csv").write_text("site,depth,value\na,2,1\nb,2.0,2\n")
    assert_array_equal(tn.read(tmp_path / "table.csv", ["site", "depth"]), [[1], [2]])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("keys", [[-(2**63), 2**53, 2**53 + 1], [1, 2**64 - 2, 2**64 - 1]])
def test_64_bit_keys_are_exact(read_columns, keys, suffix):
    assert read_columns({"key": keys}, suffix).key.values.tolist() == keys


def test_64_bit_keys_are_exact_with_null(tmp_path):
    table = pa.table({"key": [2**53 + 1, None, 2**53], "value": [1, None, 2]})
    pq.write_table(table, tmp_path / "table.parquet")
    assert tn.read(tmp_path / "table.parquet", "key").key.values.tolist() == [2**53, 2**53 + 1]


def test_read_rejects_rounded_spreadsheet_key(read_columns):
    with pytest.raises(tn.InputError, match="as text"):
        read_columns({"key": [2**53 + 1, 1]}, ".xlsx")
    assert_array_equal(read_columns({"key": [1e17, 2.5e18]}, ".xlsx").key, [1e17, 2.5e18])
