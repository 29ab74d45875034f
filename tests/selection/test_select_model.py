"""`select_model`: its choices, and its gains against a cross-validation written out in full."""

import dense
import numpy as np
import pytest
import xarray as xr
from nonseparable_data import draw_data

import tensornormal as tn
from tensornormal.estimation.extensions.sums import SecondTerm
from tensornormal.results.remedies import T_FAMILY
from tensornormal.selection.cross_validation import Candidate, CrossValidation
from tensornormal.selection.folds import create_folds

KINDS = ["nugget", "two_terms", "cell_variance", "core"]


def get_selected_row(selection):
    (row,) = selection.table.query("selected").itertuples()
    return row


@pytest.mark.parametrize(
    ("kind", "missing_fraction"), [*((kind, 0) for kind in KINDS), ("nugget", 0.1)]
)
def test_generating_extension_is_chosen(kind, missing_fraction):
    data = draw_data(kind, 300, missing_fraction=missing_fraction)
    selection = tn.select_model(data, 0, tol=1e-5)
    accepted = {kind, "two_terms"} if kind == "nugget" else {kind}
    assert accepted & {*selection.best.distribution.nonseparable}
    assert get_selected_row(selection).Index in selection.reason


@pytest.mark.parametrize("count", [30, 200])
def test_separable_data_keeps_a_separable_model(count):
    selection = tn.select_model(draw_data(None, count), 0)
    assert selection.best.distribution.nonseparable == ()
    assert selection.table.gain["baseline"] == 0


def test_few_observations_hold_out_cells():
    selection = tn.select_model(draw_data(None, 8), 0, nonseparable="core")
    assert "scattered cells" in selection.reason
    assert selection.best.distribution.nonseparable == ()


def test_heavy_tails_choose_the_t_family():
    rng = np.random.default_rng(0)
    data = (draw_data(None, 100) - 3) / np.sqrt(rng.chisquare(4, (100, 1, 1, 1)) / 4)
    assert tn.select_model(data, 0, nonseparable="core").reason.startswith(
        'family="t" predicts better'
    )
    assert np.isinf(tn.select_model(data, 0, family="normal", nonseparable=[]).best.df)


@pytest.mark.parametrize("clusters", [None, np.arange(100) % 10], ids=["independent", "clusters"])
def test_gains_match_separate_fits_to_contiguous_folds(clusters):
    data = draw_data("nugget", 100)
    options = {"covariance": "full", "family": "normal", "clusters": clusters}
    row = tn.select_model(data, 0, nonseparable="nugget", **options).table.iloc[1]
    units = np.arange(100) if clusters is None else clusters
    differences = np.zeros(100)
    for labels in np.array_split(np.unique(units), 5):
        mask = np.isin(units, labels)
        for sign, option in (1, "nugget"), (-1, None):
            fit = tn.fit(data[~mask], 0, covariance="full", nonseparable=option)
            differences[mask] += sign * fit.score(data[mask])
    totals = np.bincount(units, differences)
    assert row.gain == pytest.approx(totals.sum() / data.size, rel=0.05)
    expected_error = totals.std(ddof=1) * len(totals) ** 0.5 / data.size
    assert row.standard_error == pytest.approx(expected_error, rel=0.05)


def test_core_of_a_fold_has_no_direction_of_its_held_out_observations():
    data = draw_data("core", 20)
    fit = tn.fit(data, 0, covariance="full")
    folds = create_folds(data, None, np.random.default_rng(0))
    validation = CrossValidation.from_baseline(fit.record.model, folds, 1)
    candidate = Candidate(nonseparable=("core",))
    validation.measure_gain(candidate, Candidate())
    for fold, model in validation.generate_fits(candidate):
        assert np.count_nonzero(model.covariance.eigenvalues) == len(data) - len(fold.rows) - 1


@pytest.mark.parametrize("name", ["free", "additive", "groups", "regression", "linear", "known"])
def test_fit_of_a_fold_is_that_of_its_training_observations(name):
    data, rng = draw_data("nugget", 60), np.random.default_rng(0)
    covariates, design = rng.normal(size=(60, 2)), rng.normal(size=(*data.shape, 2))

    def fit_rows(rows, **options):
        mean = {
            "free": "free",
            "additive": tn.Additive(),
            "groups": tn.Groups(covariates[rows, 0] > 0),
            "regression": tn.Regression(covariates[rows]),
            "linear": tn.Linear(design[rows]),
            "known": 3 + 0.1 * design[rows, ..., 0],
        }[name]
        return tn.fit(data[rows], 0, mean, "full", tol=1e-6, **options)

    fold = create_folds(data, None, rng)[2]
    validation = CrossValidation.from_baseline(fit_rows(slice(None)).record.model, [fold], 1)
    candidate = Candidate(nonseparable=("core",))
    validation.measure_gain(candidate, Candidate())
    ((_, model),) = validation.generate_fits(candidate)
    expected = fit_rows(fold.training_rows, nonseparable="core")
    fitted = np.broadcast_to(model.mean.get_values(fold.training_rows), expected.fitted.shape)
    assert fitted == pytest.approx(expected.fitted, abs=0.01)
    variances = model.covariance.compute_deviations() ** 2
    assert variances == pytest.approx(expected.distribution.variances, rel=0.02)


def test_second_term_starts_from_its_fit_under_another_family():
    data = draw_data("two_terms", 100)
    model = tn.fit(data, 0, covariance="full").record.model
    folds = create_folds(data, None, np.random.default_rng(0))[:1]
    cold, warm = (CrossValidation.from_baseline(model, folds, 1) for _ in range(2))
    normal, heavy = (Candidate((), family, ("two_terms",)) for family in (None, T_FAMILY))
    warm.measure_gain(normal, Candidate())
    expected, actual = (each.measure_gain(heavy, Candidate()) for each in (cold, warm))
    assert actual.value == pytest.approx(expected.value, abs=expected.standard_error / 10)
    assert warm._fits[heavy][0].sweep_count < cold._fits[heavy][0].sweep_count / 2


def test_best_fit_is_reproduced_by_the_options_of_its_row():
    rng = np.random.default_rng(0)
    values = (draw_data("core", 80) - 3) / np.sqrt(rng.chisquare(4, (80, 1, 1, 1)) / 4)
    data = xr.DataArray(values, dims=["trial", "channel", "time", "band"])
    selection = tn.select_model(data, "trial")
    options = eval(f"dict({get_selected_row(selection).Index})")
    assert options["family"] == "t"
    assert selection.best.log_likelihood == tn.fit(data, "trial", **options).log_likelihood
    assert selection.best.notes[0].startswith("Chosen by cross-validation")


def test_structure_is_changed_if_that_predicts_better():
    """Repeated observations make "auto" trust a full factor that new clusters do not support."""
    rng, clusters = np.random.default_rng(0), np.arange(200) // 20
    data = rng.standard_normal((10, 12, 4))[clusters] + 0.1 * rng.standard_normal((200, 12, 4))
    selection = tn.select_model(data, 0, clusters=clusters, family="normal", nonseparable=[])
    assert selection.reason.startswith("covariance={0: ")
    assert selection.best.record.model.covariance.factors[0].name in ("diagonal", "ar1")


@pytest.mark.parametrize("noise", [0, 0.5])
def test_one_tensor_holds_out_cells(noise):
    rng = np.random.default_rng(1)
    parameters = dense.build_centered_parameters(*(dense.build_ar1(d, 0.8) for d in (20, 12, 6)))
    data = dense.draw_observations(parameters, 1)[0] + noise * rng.standard_normal((20, 12, 6))
    selection = tn.select_model(data, mean="zero", covariance="ar1")
    assert selection.best.distribution.nonseparable == (("nugget",) if noise else ())
    assert "scattered cells" in selection.reason
    assert 'nonseparable="core" was left out' in str(selection)


def test_sorted_groups_need_not_appear_in_every_fold():
    groups = np.arange(200) // 40
    data = draw_data("cell_variance", 200) + 50 * groups[:, None, None, None]
    selection = tn.select_model(data, 0, tn.Groups(groups), nonseparable=KINDS[2:])
    assert selection.best.distribution.nonseparable == ("cell_variance",)


def test_result_does_not_depend_on_the_job_count():
    data = draw_data("core", 1500, (4, 4, 3), missing_fraction=0.01)
    first, second = (
        tn.select_model(data, 0, "free", "full", nonseparable="core", n_jobs=count).table
        for count in (1, 2)
    )
    assert first.equals(second)


def test_exact_data_is_refused():
    with pytest.raises(tn.InputError, match="fits the data exactly"):
        tn.select_model(np.ones((6, 5, 4)), mean=tn.CP(1))


def test_folds_fit_the_second_term_that_all_the_data_gets(monkeypatch):
    """Ten observations of 8 x 8 bound the likelihood of a diagonal nugget, and eight do not."""
    extend_fit, structures = SecondTerm.extend_fit, []

    def record_structures(extension, fit, task):
        result = extend_fit(extension, fit, task)
        structures.append([pair.factors[1].name for pair in result.model.covariance.pairs])
        return result

    monkeypatch.setattr(SecondTerm, "extend_fit", record_structures)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(10, 8, 8)).cumsum(axis=1).cumsum(axis=2) + rng.normal(size=(10, 8, 8))
    tn.select_model(data, 0, covariance="full", family="normal", nonseparable="nugget")
    assert structures[0] == ["diagonal", "diagonal"]
