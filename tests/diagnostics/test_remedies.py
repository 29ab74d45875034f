"""The measured remedies of findings, in Python, in the report and in the command."""

import json
import re

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from nonseparable_data import draw_data

import tensornormal as tn
from tensornormal.cli import main
from tensornormal.report.model_section import build_better_model_sections
from tensornormal.report.view import View
from tensornormal.selection.folds import create_folds

REMEDY_PATTERN = re.compile(r"Remedy: (.*) predicts held-out data better by (\S+) ± (\S+) nats")


def list_remedies(checks):
    matches = filter(None, map(REMEDY_PATTERN.search, checks.findings))
    return {match[1]: (float(match[2]), float(match[3])) for match in matches}


@pytest.mark.parametrize("kind", ["nugget", "cell_variance", "core"])
def test_remedy_names_an_option_whose_fit_passes_and_gains_as_stated(kind):
    data, new = np.split(draw_data(kind, 2400), [400])
    fit = tn.fit(data, 0)
    remedies = list_remedies(tn.diagnose(fit, n_simulations=199))
    gain, standard_error = remedies[f'nonseparable="{kind}"']
    better = tn.fit(data, 0, nonseparable=kind, tol=1e-6)
    actual = (better.score(new) - fit.score(new)).sum() / new.size
    assert abs(gain - actual) < 3 * standard_error
    assert tn.diagnose(better, n_simulations=39).p_value > 0.05


def test_remedy_of_an_extended_fit_keeps_its_extensions():
    fit = tn.fit(draw_data("core", 300), 0, nonseparable="cell_variance", tol=1e-6)
    assert 'nonseparable=["cell_variance", "core"]' in list_remedies(
        tn.diagnose(fit, n_simulations=39)
    )


def test_outlying_observations_get_the_t_family():
    data = draw_data(None, 40)
    data[::10] = 3 + 4 * (data[::10] - 3)
    assert 'family="t"' in list_remedies(tn.diagnose(tn.fit(data, 0), n_simulations=39))


def test_findings_without_training_data_have_no_remedy(tmp_path):
    data = draw_data("cell_variance", 200)
    tn.fit(data[:100], 0).save(tmp_path / "saved.tnfit", data=False)
    checks = tn.diagnose(tn.load(tmp_path / "saved.tnfit"), data[100:], 39)
    assert checks.findings
    assert not list_remedies(checks)


def test_core_skips_the_checks_of_covariances_on_its_training_data_only():
    data = draw_data("core", 200)
    fit = tn.fit(data[:100], 0, nonseparable="core")
    assert "held-out" in tn.diagnose(fit, n_simulations=19).table.note["separability"]
    assert tn.diagnose(fit, data[100:], 19).table.reference["separability"] == "simulated"


def test_report_shows_the_better_model_and_the_misfit_that_it_leaves(tmp_path):
    checks = tn.diagnose(tn.fit(draw_data("cell_variance", 150, (4, 3)), 0), n_simulations=19)
    checks.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "What fits better" in page
    match = re.search(
        r">cell_variance<.*?baseline[^>]*>([\d.]+)<.*?selected model[^>]*>([\d.]+)<", page, re.S
    )
    assert float(match[1]) > 2 * float(match[2])


def diagnose_noisy_fiber():
    data = np.random.default_rng(0).standard_normal((8, 7, 12))
    data[1, 2] *= 8
    return tn.diagnose(tn.fit(data, mean="zero", covariance="identity"), n_simulations=19)


def test_a_large_tensor_says_that_no_remedy_was_measured(monkeypatch):
    monkeypatch.setattr("tensornormal.results.remedies.MAX_CELL_FOLD_DATA_SIZE", 100)
    monkeypatch.delattr("tensornormal.results.remedies.create_folds")
    checks = diagnose_noisy_fiber()
    (section,) = build_better_model_sections(View(checks.record), str)
    assert "no remedy was measured; tn.select_model measures them" in section.introduction
    assert not list_remedies(checks)


def test_the_report_explains_a_fit_that_cannot_be_conditioned(monkeypatch):
    def refuse_conditioning(*args):
        raise tn.InputError("There are too many missing cells.")

    monkeypatch.setattr("tensornormal.selection.folds.draw_missing_cells", refuse_conditioning)
    (section,) = build_better_model_sections(View(diagnose_noisy_fiber().record), str)
    assert section.introduction.endswith("held out. There are too many missing cells.")


def test_reduced_folds_of_large_data_are_spread_over_the_observations():
    folds = create_folds(np.zeros((50, 100, 100)), None, np.random.default_rng(0), is_reduced=True)
    assert [fold.rows.tolist() for fold in folds] == [[*range(10, 20)], [*range(30, 40)]]


@pytest.fixture
def data_path(tmp_path):
    data = xr.DataArray(draw_data("cell_variance", 100), dims=["trial", "a", "b", "c"], name="x")
    data.to_netcdf(tmp_path / "data.nc")
    return tmp_path / "data.nc"


def run_report(path, *options):
    json_path = path.with_suffix(".json")
    arguments = [path, "--sample-dim", "trial", "--simulations", 19, "--json", json_path, *options]
    result = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split()), json.loads(json_path.read_text())["fit"]


def test_command_words_a_remedy_as_its_own_option(data_path):
    output, fit = run_report(data_path)
    assert "Remedy: --nonseparable cell_variance predicts" in output
    assert (fit["nonseparable"], fit["terms"], len(fit["covariances"])) == ({}, [], 3)


def test_command_fits_extensions_and_writes_their_terms(data_path):
    page = data_path.with_suffix(".html")
    _, fit = run_report(data_path, "--nonseparable", "Nugget, cell-variance", "-o", page)
    assert [*fit["nonseparable"]] == ["nugget", "cell_variance"]
    assert fit["covariances"] is None
    assert [len(term["covariances"]) for term in fit["terms"]] == [3, 3]
    assert "extended by nugget and cell_variance" in page.read_text("utf-8")


def test_command_selects_a_model(data_path):
    output, fit = run_report(data_path, "--select-model", "--nonseparable", "cell_variance,core")
    assert "--nonseparable cell_variance predicts better than the baseline" in output
    assert [*fit["nonseparable"]] == ["cell_variance"]
