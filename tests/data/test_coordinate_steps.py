"""Labels are counted in steps of an even grid."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from tensornormal.data.coordinates import Slices
from tensornormal.data.frame import Frame

STEPS = np.array([0, 1, 2, 5, 6, 9, 10, 40])


def count_steps(labels):
    array = xr.DataArray(np.zeros(len(labels)), {"t": labels}, "t")
    return Slices.from_mode(Frame.from_array(array, array.values), 0).count_steps()


GRIDS = {
    "integers": 1900 + 5 * np.arange(41),
    "descending": np.arange(41, dtype="u1")[::-1],
    "float32": (100 + 0.1 * np.arange(41)).astype("f4"),
    "rounded": (np.arange(41) / 3).round(2),
    "tiny": 1e-30 * np.arange(41),
    "days": pd.date_range("2020-02-20", periods=41),
    "milliseconds": pd.date_range("2020-02-20", periods=41, freq="ms"),
    "daylight saving": pd.date_range("2021-03-23", periods=41, tz="Europe/Dublin"),
    "date objects": pd.date_range("2020-02-20", periods=41).date,
    "four weeks": pd.date_range("2020-01-01", periods=41, freq="28D"),
    "month starts": pd.date_range("2020-01-01", periods=41, freq="MS"),
    "month ends": pd.date_range("2020-01-01", periods=41, freq="ME"),
    "business month ends": pd.date_range("2020-01-01", periods=41, freq="BME"),
    "years": pd.date_range("1980-01-01", periods=41, freq="YS"),
    "quarters": pd.period_range("2020Q1", periods=41, freq="Q"),
    "durations": pd.timedelta_range(0, periods=41, freq="15min"),
    "no leap years": xr.date_range("2000", periods=41, freq="MS", calendar="noleap"),
}


@pytest.mark.parametrize("name", GRIDS)
def test_absent_steps_are_counted(name):
    assert_array_equal(count_steps(GRIDS[name]), np.arange(41))
    assert_array_equal(count_steps(GRIDS[name][STEPS]), STEPS)


def test_step_may_be_less_than_every_spacing():
    assert_array_equal(count_steps([230, 240, 255, 290]), [0, 2, 5, 12])


def test_dates_may_have_any_order():
    assert_array_equal(count_steps(GRIDS["days"][[5, 0, 1, 9]]), [5, 0, 1, 9])


@pytest.mark.parametrize("labels", [list("abcd"), [11, 12, 1, 2], [0, 1, np.nan, 3]])
def test_names_are_one_step_apart(labels):
    assert_array_equal(count_steps(labels), np.arange(4))


@pytest.mark.parametrize("labels", [np.arange(6) ** 1.5, GRIDS["days"][[0, 1, 1, 2]]])
def test_irregular_or_repeated_labels_have_no_steps(labels):
    assert count_steps(labels) is None
