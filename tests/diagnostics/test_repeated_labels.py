"""Outliers whose labels repeat are identified by index, and --drop takes that index."""

import json

import dense
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import tensornormal as tn
from tensornormal.cli import main


@pytest.fixture
def data():
    """Observations 3 and 20 are outliers. All but the last share their labels."""
    values = np.random.default_rng(0).standard_normal((31, 4, 5))
    values[[3, 20]] *= 4
    labels = {"trial": [*"ABC" * 10, "D"], "channel": [*"xyyz"]}
    return xr.DataArray(values, labels, ["trial", "channel", "time"])


@pytest.fixture
def run_command(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.to_netcdf("data.nc")

    def invoke_command(command, *drops):
        arguments = [*command.split(), "data.nc", "--sample-dim", "trial"]
        arguments += [f"--drop={drop}" for drop in drops]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return invoke_command


def test_a_repeated_label_is_shown_with_its_index(data):
    data[30] *= 4
    data[7, 2, 1] += 15
    checks = tn.diagnose(tn.fit(data, "trial", covariance="identity"), n_simulations=99)
    observations = checks.outliers.query("kind == 'observation'").set_index("where")
    assert {"trial A (#3)", "trial C (#20)", "trial D"} <= set(observations.index)
    assert observations.labels["trial A (#3)"] == {"trial": "A"}
    assert observations.indices["trial A (#3)"] == {"trial": 3}
    cell = checks.outliers.query("kind == 'cell'").iloc[0]
    assert cell.indices == {"trial": 7, "channel": 2, "time": 1}
    assert cell["where"] == "[channel=y (#2), time=1] in trial B (#7)"
    assert any(cell["where"] in finding for finding in checks.findings)


def test_a_duplicate_is_distinguished_from_its_original(data):
    data[9] = data[0].values
    findings = tn.diagnose(tn.fit(data, "trial"), n_simulations=19).findings
    assert "trial A (#9) is a copy of trial A (#0)" in findings[0]


def test_indices_refer_to_the_order_of_the_new_data():
    data = dense.draw_labeled_data(60)
    new_data = data[50:].isel(channel=[3, 0, 1, 2]).copy()
    new_data[3, 0, 1] += 20
    cells = tn.diagnose(tn.fit(data[:50], "trial"), new_data, 99).outliers.query("kind == 'cell'")
    assert cells.indices.iloc[0] == {"trial": 3, "channel": 0, "time": 1}


@pytest.mark.parametrize(
    "drops",
    [["trial=#3,#20,D"], ["trial=#3", "trial=#20", "trial=D"], ["trial=A (#3),#30", "trial=#20"]],
    ids=str,
)
def test_drop_takes_indices_in_the_file(data, run_command, drops):
    assert run_command("fit -o fit.tnfit", *drops, "channel=#1").exit_code == 0
    expected = tn.fit(np.delete(np.delete(data.values, [3, 20, 30], 0), 1, 1), 0)
    assert tn.load("fit.tnfit").log_likelihood == pytest.approx(expected.log_likelihood)


def test_messages_keep_the_indices_in_the_file_after_a_drop(run_command, tmp_path):
    run_command("report --simulations 39 --json results.json", "trial=#3", "time=0")
    outlier = json.loads((tmp_path / "results.json").read_text())["checks"]["outliers"][0]
    assert (outlier["where"], outlier["indices"]) == ("trial C (#20)", {"trial": 20})


@pytest.mark.parametrize(
    ("drop", "message"), [("channel=y", "by their index: #1, #2"), ("trial=#31", "no slice '#31'")]
)
def test_a_repeated_label_or_an_unknown_index_is_rejected(run_command, drop, message):
    result = run_command("fit -o fit.tnfit", drop)
    assert result.exit_code == 1
    assert message in result.output
