"""`tensornormal predict`, and the structures of --covariance that have arguments."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from station_data import COVARIANCE, draw_stations

import tensornormal as tn
from tensornormal.cli import main
from tensornormal.cli.structures import split_entries

DATA = draw_stations(5, 24)
MODEL = "--covariance station=matern:x:y:1.5,date=ar2"


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, shlex.split(command_line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA[:, :20].to_netcdf("early.nc")
    DATA[:, 20:].to_netcdf("late.nc")


@pytest.mark.parametrize(
    ("text", "nu", "coordinates", "metric"),
    [
        ("site=Matern", 0.5, None, "euclidean"),
        ("site=matern:inf", np.inf, None, "euclidean"),
        ("site=matern:lat:lon:haversine", 0.5, ["lat", "lon"], "haversine"),
        ("site=Matern(nu=2.5, coordinates=['X', 'Y'])", 2.5, ["X", "Y"], "euclidean"),
    ],
)
def test_matern_syntax(text, nu, coordinates, metric):
    (mode, spec), *others = split_entries(f"{text},a=b=AR(3),ar:2,t (s)=ar1,Full")
    assert (mode, spec.nu, spec.coordinates, spec.metric) == ("site", nu, coordinates, metric)
    assert others == [("a=b", tn.AR(3)), ("", tn.AR(2)), ("t (s)", tn.AR(1)), ("", "full")]
    assert split_entries(text.removeprefix("site="))[0][0] == ""


def test_forecast_equals_that_of_the_library():
    run_command(f"predict early.nc {MODEL} --ahead date=3 --level 0.8 -o out.nc")
    fit = tn.fit(DATA[:, :20], mean=tn.Additive("station"), covariance=COVARIANCE)
    expected, actual = fit.predict({"date": DATA.date[20:23]}), xr.load_dataset("out.nc")
    xr.testing.assert_allclose(actual.value, expected.mean)
    xr.testing.assert_allclose(actual.upper, expected.interval(0.8)[1])


def test_saved_model_predicts_new_sites_after_later_data():
    run_command(f"fit early.nc --mean constant {MODEL} -o model.tnfit")
    Path("sites.csv").write_text("station,x,y,owner\n007,1,2,A\n=1+1,3,4.5,B\n")
    output = run_command(
        "predict late.nc --model model.tnfit --at-file sites.csv --ahead date=1 -o o.csv"
    )
    assert "'owner'" in output
    coords = {"station": ["a", "b"], "x": [1, 3], "y": [2, 4.5], "date": "2024-01-25"}
    table = pd.read_csv("o.csv", dtype={"station": str})
    assert table.station.tolist() == ["007", "'=1+1"]
    assert_allclose(table.value, tn.load("model.tnfit").predict(coords, DATA[:, 20:]).mean[:, 0])
    run_command("predict --model model.tnfit --at x=1 --at y=2 -o o.csv")
    table = pd.read_csv("o.csv")
    assert (len(table), table.x[0], table.y[0]) == (20, 1, 2)
    assert "given the data of the fit" in run_command("check model.tnfit late.nc --simulations 19")


def test_saved_fit_of_an_unlabeled_array_predicts():
    fit = tn.fit(DATA.values, mean="constant", covariance="ar1")
    fit.save("model.tnfit")
    run_command("predict --model model.tnfit --ahead 1=2 -o out.npz")
    assert_allclose(np.load("out.npz")["value"], fit.predict({1: [24, 25]}).mean)


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ("--ahead date=1", 2, "Give the data"),
        ("early.nc", 2, "Say what to predict"),
        ("early.nc --at date", 2, "give a name"),
        ("early.nc --ahead date=0", 2, "N must be"),
        ("early.nc --ahead date=1 --at date=2024-02-01", 2, "only once"),
        ("early.nc --ahead station=1", 1, "needs numbers or dates"),
        ("early.nc --at date=01/02/2024", 1, "not like those of the fit"),
        ("early.nc --at-file absent.csv", 1, "Cannot read"),
        ("early.nc --at-file o.csv", 1, "would overwrite"),
        ("early.nc --ahead date=1 --covariance 'AR(x)'", 1, "order as an integer"),
        ("early.nc --ahead date=1 --covariance matern:1:2", 1, "nu twice"),
        ("early.nc --ahead date=1 --mean additive --covariance ar1", 1, "or additive:station"),
    ],
)
def test_bad_options(options, exit_code, message):
    assert message in run_command(f"predict {options} -o o.csv", exit_code)


def test_long_table_keeps_the_positions_of_its_stations():
    table = DATA.rename("level").to_dataframe().reset_index()
    table["z"], table["lat"] = table.level, "north"
    table.loc[0, "x"] = np.nan
    table.sample(frac=1, random_state=0).to_csv("long.csv", index=False)
    data = tn.read("long.csv", ["station", "date"], "level")
    xr.testing.assert_allclose(data.sortby("station"), DATA)
    run_command(
        f"predict long.csv --dims station,date --value level {MODEL} --at x=1 --at y=2 -o o.nc"
    )
    assert xr.load_dataset("o.nc").value.shape == (1, 24)
