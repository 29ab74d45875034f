"""The subcommand project, and the options for the components of a report."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_command_export import DIMS, INPUT, NAMES, X, run_command, sample_directory  # noqa: F401

import tensornormal as tn
from tensornormal.report import interval_section
from tensornormal.report.panel import Panel

DIMS_OPTION = f"--dims {','.join(DIMS)}"


@pytest.fixture
def saved_fit():
    fit = tn.fit(X, mean=tn.CP(2), covariance="identity")
    fit.save("m.tnfit")
    return fit


@pytest.fixture
def no_images(monkeypatch):
    monkeypatch.setattr(Panel, "render_png", lambda panel, dpi: b"")


def test_project_writes_the_results_of_the_library(saved_fit):
    output = run_command(f"project m.tnfit eem {DIMS_OPTION} -o p.csv --json p.json")
    expected, table = saved_fit.project_samples(X), pd.read_csv("p.csv")
    results = json.loads(Path("p.json").read_text())["projection"]
    assert (results["samples"], list(table["sample"])) == (NAMES, ["'=1+1", *NAMES[1:]])
    assert results["notes"] == expected.notes
    for name in "score", "standard_error", "p_value":
        values = getattr(expected, f"{name}s")
        assert_allclose(results[f"{name}s"], values)
        assert_allclose(table.filter(like=name).squeeze(), values)
    assert str(expected) in output


@pytest.mark.parametrize(
    "source",
    [
        f"eem/s2.csv {DIMS_OPTION}",
        "eem/s2.csv --dims emission,excitation",
        f"'eem/s*.csv' {DIMS_OPTION} --drop sample=s10",
        f"eem/s10.csv eem/s2.csv {DIMS_OPTION} --drop sample=s10",
        "new.nc",
    ],
)
def test_project_reads_any_kind_of_source(saved_fit, source):
    X.sel(sample=["s2"]).T.to_netcdf("new.nc")
    run_command(f"project m.tnfit {source} -o p.csv")
    table = pd.read_csv("p.csv", index_col="sample")
    assert list(table.index) == ["s2"]
    assert_allclose(table.filter(like="score"), saved_fit.project_samples(X[2:3]).scores)


def test_project_takes_absent_slices_as_missing_and_refuses_unknown_ones(saved_fit):
    X.isel(emission=slice(1, None)).to_netcdf("new.nc")
    assert "lacks slice 300 of mode 'emission'" in run_command("project m.tnfit new.nc -o p.csv")
    expected = saved_fit.project_samples(X.where(X.emission > 300)).scores
    assert_allclose(pd.read_csv("p.csv").filter(like="score"), expected)
    X.assign_coords(emission=X.emission + 1).to_netcdf("shifted.nc")
    assert "unknown labels 307" in run_command("project m.tnfit shifted.nc", 1)


@pytest.mark.usefixtures("saved_fit")
def test_project_prints_every_sample():
    np.save("new.npy", np.tile(X, (5, 1, 1)))
    lines = run_command("project m.tnfit new.npy").splitlines()
    assert {*map(str, range(25))} <= {line.split()[0] for line in lines if line}


@pytest.mark.usefixtures("saved_fit")
def test_errors_name_the_cause_and_check_points_to_project():
    assert "tensornormal project" in run_command(f"check m.tnfit 'eem/s*.csv' {DIMS_OPTION}", 1)
    assert "overwrite an input" in run_command("project m.tnfit eem -o m.tnfit", 1)
    assert "There is no file absent.csv" in run_command("project m.tnfit absent.csv", 1)
    tn.fit(X, mean="constant", covariance="identity").save("constant.tnfit")
    assert "needs loadings" in run_command("project constant.tnfit eem", 1)


@pytest.mark.usefixtures("no_images")
def test_the_report_and_the_export_share_one_set_of_refits(monkeypatch):
    calls, build_table = [], interval_section.build_interval_table
    monkeypatch.setattr(
        interval_section, "build_interval_table", lambda *a: calls.append(a) or build_table(*a)
    )
    options = "--sample-mode Emission --color-by emission --simulations 23 --export out -o r.html"
    run_command(f"report {INPUT} --mean cp:2 {options}")
    page = Path("r.html").read_text("utf-8")
    assert len(calls) == 1
    assert page.count("from 23 refits") == 3
    assert "colored by emission" in page
    assert set(pd.read_csv("out/scores.csv")["mode"]) == {"emission"}


@pytest.mark.usefixtures("no_images")
def test_color_by_needs_a_report_a_coordinate_and_scores():
    assert "Name its file with -o" in run_command(f"report {INPUT} --color-by sample", 2)
    command_line = f"report {INPUT} --simulations 19 -o r.html --color-by batch"
    assert "--color-by must name a coordinate" in run_command(f"{command_line} --mean cp:1", 1)
    assert "--color-by has no effect" in run_command(f"{command_line} --mean zero")


def test_the_rank_search_keeps_nonnegative():
    run_command(f"fit {INPUT} --ranks 1-2 --nonnegative emission -o m.tnfit")
    mean = tn.load("m.tnfit").record.model.mean
    assert (mean.ranks[0], mean.nonnegative_modes) == (2, (1,))
