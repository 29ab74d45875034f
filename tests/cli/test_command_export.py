"""The command with one file for each sample, and its options --export, --ranks and --jobs."""

import json
import os
import shlex
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.cli import checking, export, inputs, main

DIMS = ["sample", "emission", "excitation"]
NAMES = ["=1+1", "a;=2", "s2", "s10", "µ"]
RNG = np.random.default_rng(0)
FACTORS = [RNG.uniform(size=(size, 2)) ** 2 for size in (5, 7, 6)]
X = xr.DataArray(
    np.einsum("ir,jr,kr", *FACTORS) + RNG.normal(0, 0.003, (5, 7, 6)),
    list(zip(DIMS, [NAMES, range(300, 307), np.arange(6) + 250.5], strict=True)),
)
INPUT = "eem --dims sample,emission,excitation --covariance identity"


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, shlex.split(command_line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_factors(table):
    return [
        rows.estimate.to_numpy().reshape(rows.component.nunique(), -1).T
        for _, rows in table.groupby("mode", sort=False)
    ]


@pytest.fixture(autouse=True)
def sample_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("eem").mkdir()
    for name in NAMES:
        X.sel(sample=name).to_pandas().rename_axis(None).to_csv(f"eem/{name}.csv")


def test_cp_components_are_exported_with_their_intervals():
    run_command(f"report {INPUT} --mean cp:2 --simulations 19 --export a/b --json a/b/fit.json")
    fit = tn.fit(X, mean=tn.CP(2), covariance="identity")
    scores, loadings, weights = (
        pd.read_csv(f"a/b/{name}.csv") for name in ("scores", "loadings", "weights")
    )
    factors = [*read_factors(scores), *read_factors(loadings)[1:]]
    assert_allclose(np.einsum("ir,jr,kr", *factors), fit.fitted, atol=1e-8)
    intervals = fit.confidence_intervals(n_simulations=19).set_index("parameter")
    columns = ["estimate", "lower", "upper"]
    assert_allclose(loadings[columns], intervals.loc["loading", columns], atol=1e-8)
    assert_allclose(weights[columns], intervals.loc["weight", columns], atol=1e-8)
    assert_allclose(scores.upper / scores.estimate, (loadings.upper / loadings.estimate)[:10])
    assert list(scores.label[:5]) == ["'=1+1", *NAMES[1:]]
    assert list(loadings.label[[10, 24]]) == ["300", "250.5"]
    text = Path("a/b/scores.csv").read_text("utf-8")
    assert text.startswith("\ufeff")
    assert '"a;=2"' in text
    results = json.loads(Path("a/b/fit.json").read_text())["fit"]
    assert_allclose(results["explained_variance_ratio"], weights.explained_variance_ratio.sum())
    assert_allclose(results["component_variance_ratios"], weights.explained_variance_ratio)


@pytest.mark.parametrize(("modes", "nonnegative"), [("", True), ("Emission,2", DIMS[1:])])
def test_nonnegative_constrains_all_modes_or_those_listed(modes, nonnegative):
    run_command(f"fit {INPUT} --mean cp:2 --nonnegative {modes} -o m.tnfit")
    expected = tn.fit(X, mean=tn.CP(2, nonnegative=nonnegative), covariance="identity")
    actual = tn.load("m.tnfit")
    assert actual.record.model.mean.name == expected.record.model.mean.name
    assert (
        actual.record.model.mean.nonnegative_modes == expected.record.model.mean.nonnegative_modes
    )
    assert_allclose(actual.fitted, expected.fitted, atol=1e-8)


def test_a_tucker_export_reconstructs_the_fit():
    assert "intervals are empty" in run_command(f"fit {INPUT} --mean tucker:2 --export out")
    core = pd.read_csv("out/core.csv").estimate.to_numpy().reshape(2, 2, 2)
    actual = np.einsum("abc,ia,jb,kc", core, *read_factors(pd.read_csv("out/loadings.csv")))
    assert_allclose(actual, tn.fit(X, mean=tn.Tucker(2), covariance="identity").fitted, atol=1e-8)


def test_a_saved_external_decomposition_is_exported():
    tn.fit(X, mean=tn.External((np.ones(2), FACTORS)), covariance="identity").save("m.tnfit")
    run_command(f"check m.tnfit eem --dims {','.join(DIMS)} --simulations 19 --export out")
    scores, loadings = (pd.read_csv(f"out/{name}.csv") for name in ("scores", "loadings"))
    factors = [*read_factors(scores), *read_factors(loadings)[1:]]
    assert_allclose(np.einsum("ir,jr,kr", *factors), np.einsum("ir,jr,kr", *FACTORS))
    assert loadings.lower.isna().all()


@pytest.mark.parametrize(("mean", "spec"), [("free", "free"), ("additive", tn.Additive())])
def test_coefficients_have_the_intervals_of_the_library(mean, spec):
    run_command(f"fit {INPUT} --sample-dim sample --mean {mean} --export out")
    table = pd.read_csv("out/coefficients.csv")
    intervals = tn.fit(X, "sample", spec, "identity").confidence_intervals(n_simulations=9)
    expected = intervals[intervals.parameter == "coefficient"]
    columns = ["estimate", "lower", "upper"]
    assert_allclose(table[columns], expected[columns])
    assert list(table.term) == list(expected.row)
    if mean == "free":
        assert list(zip(table.emission, table.excitation, strict=True)) == list(expected.column)


def test_tables_of_another_fit_are_named():
    run_command(f"fit {INPUT} --mean additive --export out")
    output = run_command(f"fit {INPUT} --mean zero --export out")
    assert "no parameters to export" in output
    assert "coefficients.csv already existed" in output


def test_a_failed_export_replaces_no_file(monkeypatch):
    run_command(f"fit {INPUT} --mean tucker:1 --export out")
    contents = {path: path.read_bytes() for path in Path("out").iterdir()}
    write_table = export.write_table

    def fail_on_core(path, table):
        if path.name == "core.csv":
            raise OSError("No space left on device")
        write_table(path, table)

    monkeypatch.setattr(export, "write_table", fail_on_core)
    assert "No space left" in run_command(f"fit {INPUT} --mean tucker:2 --export out", 1)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == contents


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ("--export eem", 1, "among the input files"),
        ("--export eem/s2.csv/out", 1, "eem/s2.csv is not a directory"),
        ("--export new/out --json eem/s2.csv", 1, "overwrite an input"),
        ("--export new --json new/scores.csv", 1, "another output"),
        ("--ranks 3-1", 2, "ascending range"),
        ("--ranks 1-3 --mean cp:2", 2, "--ranks needs"),
        ("--nonnegative --mean tucker:2", 2, "--nonnegative needs"),
        ("--jobs 0", 2, "number of threads"),
    ],
)
def test_invalid_options_are_refused_before_reading(options, exit_code, message, monkeypatch):
    monkeypatch.setattr(inputs, "open_array", lambda *_: pytest.fail("the data was read"))
    assert message in run_command(f"report {INPUT} {options}", exit_code)
    assert not Path("new").exists()


def test_outputs_in_the_sample_directory_are_skipped_on_the_next_read():
    command_line = f"fit {INPUT} --mean tucker:1 -o eem/m.tnfit --export eem/results"
    run_command(command_line)
    assert "Read 5 files" in run_command(command_line)


def test_files_from_a_shell_are_put_in_natural_order():
    run_command(f"fit eem/s10.csv eem/s2.csv --dims {','.join(DIMS)} --mean zero -o m.tnfit")
    assert list(tn.load("m.tnfit").fitted.sample) == ["s2", "s10"]


def test_ranks_are_those_that_the_selection_tries():
    run_command(f"report {INPUT} --ranks 1-2 --simulations 19 --json out.json")
    ranks = json.loads(Path("out.json").read_text())["ranks"]
    assert (ranks["rank"], list(ranks["table"])) == (2, ["1", "2"])


def test_the_fit_is_printed_before_the_checks_which_obey_jobs(monkeypatch):
    job_counts, environment = [], dict(os.environ)

    def interrupt_checks(*_):
        job_counts.append(joblib.Parallel(-1, "threading")._effective_n_jobs())
        raise KeyboardInterrupt

    monkeypatch.setattr(checking, "diagnose", interrupt_checks)
    assert "log-likelihood" in run_command(f"report {INPUT} --mean cp:1 --jobs 1", 130)
    assert job_counts == [1]
    assert dict(os.environ) == environment
