"""The files that the command writes."""

import json

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.cli import main, outputs

X = dense.draw_labeled_data().assign_coords(channel=["=1+1", "<script>", "$x_1$", "Oz"])
X[3, 1, 2] = X[7, 0, 0] = np.nan


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X.to_netcdf("data.nc")
    (X[:8] * 3).to_netcdf("wide.nc")
    return tmp_path


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_json_is_strict_and_contains_the_results(output_directory):
    run_command("report data.nc --sample-dim TRIAL --simulations 19 --json out.json")
    results, fit = read_strict_json(output_directory / "out.json"), tn.fit(X, "trial")
    assert results["fit"]["log_likelihood"] == fit.log_likelihood
    assert_allclose(results["fit"]["covariances"][1]["matrix"], fit.distribution.covariances[1])
    assert results["checks"]["p_value"] == tn.diagnose(fit, n_simulations=19).p_value
    assert results["checks"]["table"]["norm"]["p_value"] is None


@pytest.mark.parametrize("option", ["", "--no-data"])
def test_new_data_is_checked_against_a_saved_fit(output_directory, option):
    output = run_command(f"fit data.nc --sample-dim trial -o model.tnfit {option}")
    assert ("without a copy" if option else "with a copy") in output
    assert "reject" in run_command("check model.tnfit wide.nc --simulations 39 --json out.json")
    assert_allclose(
        read_strict_json(output_directory / "out.json")["scores"],
        tn.fit(X, "trial").score(X[:8] * 3),
    )
    run_command("check model.tnfit wide.nc --simulations 39 --strict", exit_code=3)


def test_impute_writes_the_completed_data_and_its_uncertainty():
    run_command("impute data.nc --sample-dim trial -o filled.nc")
    expected, actual = tn.fit(X, "trial").impute(), xr.load_dataset("filled.nc")
    assert_allclose(actual["value"], expected.mean)
    assert_allclose(actual["std"], expected.std)
    assert (~actual["observed"]).sum() == 2


def test_impute_can_use_a_saved_fit():
    run_command("fit data.nc --sample-dim trial -o model.tnfit")
    run_command("impute wide.nc --model model.tnfit -o filled.npz")
    with np.load("filled.npz") as actual:
        assert_allclose(actual["value"], tn.fit(X, "trial").distribution.condition(X[:8] * 3).mean)


def test_labels_stay_text_in_an_exported_table():
    run_command("impute data.nc --sample-dim trial -o filled.csv")
    table = pd.read_csv("filled.csv")
    assert list(table.channel.unique()) == ["'=1+1", "<script>", "$x_1$", "Oz"]
    assert (table["std"] > 0).sum() == 2


@pytest.mark.parametrize(
    "command_line",
    [
        "impute data.nc --sample-dim trial -o data.nc",
        "impute data.nc --sample-dim trial -o link.nc",
        "report data.nc --sample-dim trial --json ./data.nc",
        "report data.nc --sample-dim trial --json same -o same",
        "fit data.nc --sample-dim trial -o data.nc",
        "check data.nc wide.nc --json data.nc",
    ],
)
def test_no_input_is_overwritten(output_directory, command_line):
    (output_directory / "link.nc").symlink_to("data.nc")
    original_bytes = (output_directory / "data.nc").read_bytes()
    assert "overwrite" in run_command(command_line, exit_code=1)
    assert (output_directory / "data.nc").read_bytes() == original_bytes


def test_an_output_in_a_missing_directory_is_rejected_before_the_fit():
    assert run_command("report data.nc --sample-dim trial -o no/page.html", exit_code=1).startswith(
        "Error"
    )


def test_an_interruption_leaves_no_partial_file(output_directory, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(outputs.np, "savez", raise_interrupt)
    assert "Interrupted" in run_command(
        "impute data.nc --sample-dim trial -o filled.npz", exit_code=130
    )
    assert sorted(path.name for path in output_directory.iterdir()) == ["data.nc", "wide.nc"]


def test_means_can_name_coordinates():
    x = X.assign_coords(Arm=("trial", list("ab") * 15))
    x.to_netcdf("arms.nc")
    expected = tn.fit(x, "trial", tn.Groups("Arm")).log_likelihood
    assert f"{expected:.4f}" in run_command(
        "fit arms.nc --sample-dim trial --mean groups:Arm -o m.tnfit"
    )


def test_the_help_lists_the_exit_codes():
    assert "130" in run_command("--help")
    run_command("report", exit_code=2)
