"""The `tensornormal` command."""

import json
from pathlib import Path

import dense
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import tensornormal as tn
from tensornormal.cli import main


def run_command(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


@pytest.fixture
def x(tmp_path, monkeypatch):
    """Return data, and save it in the working directory with some files that cannot be fitted."""
    monkeypatch.chdir(tmp_path)
    x = dense.draw_labeled_data()
    x.to_netcdf("x.nc")
    xr.Dataset({"voltage": x, "current": 2 * x}).to_netcdf("two.nc")
    np.save("x.npy", x.values)
    np.save("flat.npy", np.ones((9, 3, 4)))
    np.save("infinite.npy", np.where(x > 2, np.inf, x))
    np.save("text.npy", np.full((9, 3, 4), "a"))
    np.save("number.npy", 1.0)
    np.save("empty.npy", np.ones((0, 3, 4)))
    np.save("records.npy", np.zeros((9, 3), [("a", "f8"), ("b", "f8")]))
    for name in "broken.nc", "notes.docx":
        (tmp_path / name).write_text("no array")
    return x


@pytest.mark.parametrize(
    "arguments",
    [
        "x.nc --sample-dim trial",
        "x.nc --sample-dim 0",
        "two.nc --sample-dim trial --value voltage",
        "x.npy --sample-dim 0",
        "x.npy --sample-dim -3",
        "x.npy --dims a,b,c --sample-dim a",
    ],
)
def test_the_report_gives_the_fit_and_the_checks(x, arguments):
    result = run_command(f"report {arguments}")
    assert result.exit_code == 0
    assert f"{tn.fit(x, 'trial').log_likelihood:.4f}" in result.stdout
    assert "norm" in result.stdout


def test_the_report_takes_a_mean_and_prints_the_notes(x):
    x[:, 1] = 0
    x.to_netcdf("x.nc")
    result = run_command("report x.nc --sample-dim trial --mean zero")
    assert f"{tn.fit(x, 'trial', 'zero').log_likelihood:.4f}" in result.stdout
    assert "Cz" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--mean cp:1 --covariance identity", (None, tn.CP(1), "identity")),
        ("--mean tucker:2,2,1 --covariance ar1", (None, tn.Tucker([2, 2, 1]), "ar1")),
        ("--sample-dim trial --mean tucker:2", ("trial", tn.Tucker(2))),
        ("--sample-dim trial --covariance time=ar1", ("trial", "free", {"time": "ar1"})),
        ("--sample-dim trial --covariance 1=ar1", ("trial", "free", {"time": "ar1"})),
        ("--sample-dim 0 --covariance diagonal,ar1", ("trial", "free", ["diagonal", "ar1"])),
        (
            "--sample-dim 0 --covariance time=ar1 --covariance diagonal",
            ("trial", "free", ["diagonal", "ar1"]),
        ),
        (
            "--sample-dim 0 --covariance=-1=ar1 --covariance diagonal",
            ("trial", "free", ["diagonal", "ar1"]),
        ),
    ],
)
def test_the_report_takes_low_rank_means_and_covariances(x, arguments, options):
    result = run_command(f"report x.nc {arguments} --simulations 19")
    assert result.exit_code == 0
    assert f"{tn.fit(x, *options).log_likelihood:.4f}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.nc --sample-dim 0", "absent.nc"),
        ("broken.nc --sample-dim 0", "broken.nc"),
        ("notes.docx --sample-dim 0", "notes.docx"),
        ("x.nc --sample-dim subject", "trial"),
        ("x.nc --sample-dim 3", "trial"),
        ("x.nc --sample-dim trial --mean median", "median"),
        ("x.nc --mean free", "--sample-dim"),
        ("x.nc --mean cp:0", "rank"),
        ("x.nc --mean cp:two", "cp:3"),
        ("x.nc --mean tucker:2,2", "3"),
        ("x.nc --mean tucker:3,5,3", "channel"),
        ("x.nc --mean cp:1 --covariance time=wavy", "wavy"),
        ("x.nc --mean cp:1 --covariance depth=ar1", "depth"),
        ("two.nc --sample-dim trial", "--value"),
        ("x.npy --sample-dim 0 --dims a,b", "3"),
        ("flat.npy --sample-dim 0", "vary"),
        ("infinite.npy --sample-dim 0", "inf"),
        ("text.npy --sample-dim 0", "text"),
        ("empty.npy --sample-dim 0", "empty"),
        ("number.npy --sample-dim 0", "Error"),
        ("records.npy --sample-dim 0", "number"),
    ],
)
@pytest.mark.usefixtures("x")
def test_bad_input_gives_one_message(arguments, message):
    result = run_command(f"report {arguments}")
    assert result.exit_code != 0
    assert not result.stdout
    assert result.stderr.count("Error") == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_help_and_version():
    assert "report" in run_command("--help").stdout
    assert "--sample-dim" in run_command("report --help").stdout
    assert tn.__version__ in run_command("--version").stdout


def test_slices_are_dropped_by_label_or_index(tmp_path):
    x = dense.draw_labeled_data(40).drop_vars("trial", errors="ignore")
    x.to_netcdf(path := tmp_path / "x.nc")
    first_label = str(x.channel.values[0])
    arguments = ["fit", str(path), "--sample-dim", "trial", "-o", str(tmp_path / "fit.tnfit")]
    CliRunner().invoke(
        main, [*arguments, "--drop", f"Channel={first_label}", "--drop", "trial=0, 7"]
    )
    saved = tn.load(tmp_path / "fit.tnfit")
    expected = tn.fit(x.drop_isel(channel=0, trial=[0, 7]), "trial")
    assert saved.log_likelihood == pytest.approx(expected.log_likelihood)
    assert saved.residuals.trial[:7].values.tolist() == [1, 2, 3, 4, 5, 6, 8]
    assert (
        "has no slice 'nope'"
        in CliRunner().invoke(main, [*arguments, "--drop", "time=nope"]).output
    )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("report --nonnegative x.nc", "'x.nc' is a path, not a list of modes. Put FILE first."),
        ("check x.nc model.tnfit", "suffix .nc is that of a data file. MODEL comes before FILE."),
        ("report model.tnfit", "is a saved fit, not a data file. Pass it as MODEL"),
        ("report matrix.csv", "is a matrix, whose rows and columns have no names"),
    ],
)
def test_a_misplaced_argument_is_named(x, command_line, message):
    tn.fit(x, "trial").save("model.tnfit")
    x[0].to_pandas().set_axis(range(x.shape[2]), axis=1).rename_axis(None).to_csv("matrix.csv")
    result = run_command(command_line)
    assert result.exit_code
    assert message in result.stderr


def test_the_effect_of_groups_is_printed_and_written(x):
    grouped = x.assign_coords(arm=("trial", np.array(["a", "b"])[np.arange(len(x)) % 2]))
    grouped.to_netcdf("arms.nc")
    result = run_command(
        "report arms.nc --sample-dim trial --mean groups:arm --simulations 19 --json out.json"
    )
    expected = tn.fit(grouped, "trial", tn.Groups("arm")).test_effect()
    assert str(expected) in result.stdout
    effect = json.loads(Path("out.json").read_text())["effect"]
    assert (effect["p_value"], effect["terms"]) == (expected.p_value, ["b"])
    assert effect["adjusted_p_values"] == expected.adjusted_p_values.values.tolist()
