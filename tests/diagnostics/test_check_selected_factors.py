"""The checks adjust for the covariance structures that "auto" selected."""

import json
import zipfile

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn

LOADINGS = np.random.default_rng(0).standard_normal((5, 10))
PARAMETERS = dense.build_centered_parameters(
    dense.build_ar1(8, 0.6), np.diag(np.geomspace(0.5, 2, 6)), LOADINGS @ LOADINGS.T / 10
)
SIGNAL = np.einsum("a,b,c->abc", *(np.linspace(1, 2, size) for size in (8, 6, 5)))


def draw_tensor(seed):
    return dense.draw_observations(PARAMETERS, 1, seed)[0]


def has_refit_note(checks):
    return any("come from a refit" in note for note in checks.notes)


@pytest.fixture(scope="module")
def paired_fit():
    """A fit whose factor on mode 1 misses the correlation between slices 1 and 6."""
    paired_covariance = np.eye(10)
    paired_covariance[1, 6] = paired_covariance[6, 1] = 0.8
    data = dense.draw_observations(
        dense.build_centered_parameters(np.eye(12), paired_covariance, np.eye(10)), 1
    )[0]
    return tn.fit(data, mean="zero")


@pytest.mark.filterwarnings("ignore::tensornormal.errors.ConvergenceWarning")
@pytest.mark.parametrize("case", ["zero", "constant", "cp", "missing cells", "held-out"])
def test_true_separable_models_are_seldom_rejected(case):
    rejection_count = 0
    for seed in range(30):
        data = draw_tensor(seed) + (SIGNAL if case == "cp" else 0)
        if case == "missing cells":
            data[np.random.default_rng(seed).random(data.shape) < 0.05] = np.nan
        fit = tn.fit(data, mean={"constant": "constant", "cp": tn.CP(1)}.get(case, "zero"))
        new_data = (
            dense.draw_observations(PARAMETERS, 3, seed + 100) if case == "held-out" else None
        )
        rejection_count += tn.diagnose(fit, new_data, 39, seed, n_jobs=1).p_value <= 0.05
    assert rejection_count <= 4


def test_the_finding_names_the_factor_and_nothing_else(paired_fit):
    checks = tn.diagnose(paired_fit, n_simulations=99)
    assert checks.p_value > 0.05
    (finding,) = checks.findings
    assert all(text in finding for text in ("mode 1 is too simple", "[1]", "[6]", '"full"'))
    assert "full in place of identity on mode 1" in " ".join(checks.notes)
    assert "no misfit" not in str(checks)


def test_an_explicit_structure_is_checked_without_a_refit(paired_fit):
    fit = tn.fit(paired_fit.residuals, mean="zero", covariance="identity")
    checks = tn.diagnose(fit, n_simulations=99)
    assert checks.p_value <= 0.05
    assert not has_refit_note(checks)


def test_the_arrays_keep_the_chosen_factors(paired_fit):
    checks = tn.diagnose(paired_fit, n_simulations=19)
    assert_allclose(checks.whitened, paired_fit.distribution.whiten(paired_fit.residuals))
    assert checks.mode_covariances[1][1, 6] > 0.5


def test_a_noisy_slice_that_the_refit_absorbs_is_still_named():
    parameters = dense.build_centered_parameters(
        *(dense.build_ar1(size, 0.6) for size in (20, 15, 12))
    )
    data = dense.draw_observations(parameters, 1)[0]
    data[7] *= 1.6
    checks = tn.diagnose(tn.fit(data, mean="zero"), n_simulations=39)
    assert any("slice 7 of mode 0" in finding for finding in checks.findings)


def test_a_true_fault_is_reported_without_false_positives_from_a_simple_factor():
    data = np.random.default_rng(0).uniform(-1, 1, (12, 10, 10))
    data[:, [6, 8]] = 0.82 * data[:, [1]] + 0.57 * data[:, [6, 8]]
    statistics = {"light_tails": lambda whitened: -(whitened**4).mean()}
    checks = tn.diagnose(tn.fit(data, mean="zero"), n_simulations=199, statistics=statistics)
    assert checks.p_value <= 0.05
    assert any("light_tails" in text for text in checks.findings)
    assert any("factor of mode 1 does not fit" in text for text in checks.findings)
    assert not any("separable" in text or "mean misses" in text for text in checks.findings)
    assert "also reject a refit" in " ".join(checks.notes)
    explicit_checks = tn.diagnose(
        tn.fit(data, mean="zero", covariance="identity"), n_simulations=199
    )
    assert any("mean misses" in text for text in explicit_checks.findings)


def test_a_missed_component_is_still_found():
    rng = np.random.default_rng(0)
    data = np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 2)) for size in (20, 15, 12)))
    fit = tn.fit(0.5 * data + rng.standard_normal(data.shape), mean=tn.CP(1))
    findings = tn.diagnose(fit, n_simulations=59).findings
    assert any("misses a component" in finding for finding in findings)
    assert not any("too simple" in finding for finding in findings)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_results_are_invariant_to_units(paired_fit, unit):
    expected = tn.diagnose(paired_fit, n_simulations=39)
    checks = tn.diagnose(tn.fit(unit * paired_fit.residuals, mean="zero"), n_simulations=39)
    assert checks.notes == expected.notes
    assert_allclose(checks.table.statistic, expected.table.statistic, rtol=1e-3)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_slice_without_variance_is_excluded_from_the_refit(paired_fit, value):
    data = np.array(paired_fit.residuals)
    data[:, 3] = value
    checks = tn.diagnose(tn.fit(data, mean="zero"), n_simulations=99, rng=1)
    assert has_refit_note(checks)
    assert checks.p_value > 0.05


def test_the_selected_modes_are_saved_and_default_to_none_in_version_1(paired_fit, tmp_path):
    path, stripped_path = tmp_path / "fit.tnfit", tmp_path / "stripped.tnfit"
    paired_fit.save(path)
    expected = tn.diagnose(paired_fit, n_simulations=19)
    assert str(tn.diagnose(tn.load(path), n_simulations=19)) == str(expected)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(stripped_path, "w") as target:
        record = json.loads(source.read("fit.json"))
        assert (record["version"], record.pop("selected_modes")) == (2, [0, 1, 2])
        record["version"] = 1
        for name in source.namelist():
            target.writestr(name, json.dumps(record) if name == "fit.json" else source.read(name))
    assert not has_refit_note(tn.diagnose(tn.load(stripped_path), n_simulations=19))
