"""The checks for every model and design, custom statistics, and failed refits."""

import pickle
import re
from itertools import count, product

import dense
import numpy as np
import pytest
import xarray as xr

import tensornormal as tn

SHAPE = (6, 5, 4)
PARAMETERS = dense.draw_parameters(SHAPE, condition=4)
RNG = np.random.default_rng(3)
SIGNAL = 3 * np.einsum("a,b,c->abc", *(1 + RNG.random(size) for size in SHAPE))
AGES = RNG.standard_normal(8)
SINGLE_TENSOR_MEANS = {
    "zero": "zero",
    "constant": "constant",
    "known": SIGNAL,
    "linear": tn.Linear(RNG.standard_normal((*SHAPE, 2))),
    "additive": tn.Additive(),
    "cp": tn.CP(1),
    "tucker": tn.Tucker(1),
    "external": tn.External(SIGNAL),
}
MEANS = SINGLE_TENSOR_MEANS | {
    "free": "free",
    "groups": tn.Groups(np.arange(8) % 2),
    "regression": tn.Regression(AGES),
}
STRUCTURES = ["auto", "full", "shrunk", "diagonal", "ar1", "exchangeable", "identity", "known"]


def assert_valid_checks(checks):
    table = checks.table
    applicable_rows = table[table.reference != "none"]
    assert set(table.reference) <= {"exact", "simulated", "approximate", "none"}
    assert np.isfinite(applicable_rows[["statistic", "expected", "effect", "p_value"]]).all(
        axis=None
    )
    assert applicable_rows.p_value.between(0, 1).all()
    assert table.p_value[table.reference == "none"].isna().all()
    assert table.note.all()
    assert 0 <= checks.p_value <= 1
    assert not re.search(r"\b(nan|inf)\b", str(checks))
    assert set(checks.outliers.kind) <= {"observation", "slice", "cell"}


def add_missing_cells(x, fraction=0.05):
    return np.where(np.random.default_rng(0).random(x.shape) < fraction, np.nan, x)


def draw_data(mean, observation_count, seed):
    has_signal = mean in ("known", "cp", "tucker", "external")
    x = dense.draw_observations(
        PARAMETERS._replace(mean=SIGNAL if has_signal else np.zeros(SHAPE)), observation_count, seed
    )
    return x if observation_count > 1 else x[0]


@pytest.mark.filterwarnings("ignore::tensornormal.errors.ConvergenceWarning")
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(
    ("mean", "observation_count"), [*product(SINGLE_TENSOR_MEANS, [1]), *product(MEANS, [8])]
)
def test_every_model_is_checked_on_training_data_and_on_new_data(
    mean, observation_count, structure
):
    # Missing cells alternate over the grid, so that each mean and structure is tested with them.
    has_missing_cells = ([*MEANS].index(mean) + STRUCTURES.index(structure)) % 2
    x, new_data = draw_data(mean, observation_count, 1), draw_data(mean, observation_count, 2)
    x, new_data = (
        (add_missing_cells(x), new_data) if has_missing_cells else (x, add_missing_cells(new_data))
    )
    covariance = PARAMETERS.covariances if structure == "known" else structure
    fit = tn.fit(x, 0 if observation_count > 1 else None, MEANS[mean], covariance, max_iter=100)
    in_sample_checks = tn.diagnose(fit, n_simulations=19)
    assert_valid_checks(in_sample_checks)
    if has_missing_cells:
        assert "simulated" not in set(in_sample_checks.table.reference)
    covariates = {"groups": np.arange(8) // 4, "regression": AGES[::-1]}.get(mean)
    assert_valid_checks(
        tn.diagnose(fit, new_data, 29, covariates=covariates)
    )  # a few refits may fail


SHAPES = [(1,), (5,), (1, 1), (1, 5), (4, 3), (4, 1, 3), (1, 4, 3, 1), (3, 2, 2, 3)]


@pytest.mark.parametrize("has_missing_cells", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_order_and_modes_of_size_one(shape, has_missing_cells):
    parameters = dense.draw_parameters(shape)
    x = dense.draw_observations(parameters, 25)
    new_data = dense.draw_observations(parameters, 4, seed=2)
    if has_missing_cells:
        x, new_data = add_missing_cells(x), add_missing_cells(new_data)
    fit, distribution = tn.fit(x, 0), tn.TensorNormal(*parameters)
    for model, data in (
        (fit, None),
        (fit, new_data),
        (fit, new_data[0]),
        (distribution, new_data),
        (distribution, new_data[0]),
    ):
        checks = tn.diagnose(model, data, 19)
        assert_valid_checks(checks)
        assert checks.whitened.shape == (x if data is None else data).shape


@pytest.mark.parametrize("has_missing_cells", [False, True])
@pytest.mark.parametrize("kind", ["zero sum", "flat slice"])
@pytest.mark.parametrize("mean", ["free", "zero", tn.CP(1)], ids=str)
def test_singular_factors(mean, kind, has_missing_cells):
    true_mean = np.zeros(SHAPE) if mean == "zero" else SIGNAL * np.arange(4)
    x = dense.draw_observations(PARAMETERS._replace(mean=true_mean), 26)
    x = x - x.mean(axis=3, keepdims=True) if kind == "zero sum" else x * [1, 1, 0, 1]
    x = add_missing_cells(x, 0.02) if has_missing_cells else x
    fit = tn.fit(x[:20], 0, mean, "full")
    for model, data in (fit, None), (fit, x[20:]), (fit.distribution, x[20:]):
        checks = tn.diagnose(model, data, 19)
        assert_valid_checks(checks)
        assert "support" not in checks.table.index
        assert not set(checks.outliers.by) & {"flat", "constant"}


def test_data_outside_the_support_is_reported_first_and_other_checks_still_run():
    x = dense.draw_labeled_data(40)
    x = x - x.mean("channel")
    fit, new_data = tn.fit(x[:30], "trial"), x[30:].copy()
    baseline = tn.diagnose(fit, new_data, 19)
    new_data[2:4] += 1
    checks = tn.diagnose(fit, new_data, 19)
    assert checks.p_value == 0
    assert checks.table.index[0] == "support"
    assert re.search("support.*channel.*2 observations", checks.findings[0])
    assert checks.table.statistic["norm"] == pytest.approx(baseline.table.statistic["norm"])


def test_checks_that_the_fit_makes_constant_have_no_reference():
    table = tn.diagnose(
        tn.fit(dense.draw_observations(PARAMETERS, 10), 0, covariance="full"), n_simulations=19
    ).table
    assert {*table.index[table.reference == "none"]} == {"norm", "mode_covariance", "leftover_rank"}


def test_statistics_that_are_only_rounding_error_are_not_tested():
    fit = tn.fit(dense.draw_data(1, (5, 5))[0], None, "zero", ["full", "identity"])
    table = tn.diagnose(fit, n_simulations=19).table
    assert set(table.reference[["mode_covariance", "cell_variance"]]) == {"none"}


@pytest.mark.parametrize("size", [0, 1e100])
def test_data_with_an_extreme_scale_is_rejected(size):
    parameters = PARAMETERS._replace(mean=np.zeros(SHAPE))
    assert (
        tn.diagnose(
            tn.TensorNormal(*parameters), size * dense.draw_observations(parameters, 5), 39
        ).p_value
        <= 0.05
    )


def test_the_notes_list_the_estimated_parameters_and_their_source():
    x = dense.draw_labeled_data()
    fit = tn.fit(x, "trial", covariance={"channel": "identity", "time": "ar1"})
    in_sample_notes, held_out_notes = (
        " ".join(tn.diagnose(fit, data, 19).notes) for data in (None, x[:9] + 1)
    )
    assert " ".join(tn.diagnose(fit, x, 19).notes) == in_sample_notes
    assert re.search("same data.*mean.*time.*scale.*19 simulated", in_sample_notes)
    assert "channel" not in in_sample_notes
    assert "same data" not in held_out_notes
    assert "nothing was estimated" in " ".join(tn.diagnose(fit.distribution, x, 19).notes)


def test_a_mean_that_fits_exactly_leaves_nothing_to_check():
    checks = tn.diagnose(tn.fit(SIGNAL, mean=tn.CP(1)), n_simulations=19)
    assert np.isnan(checks.p_value)
    assert set(checks.table.reference) == {"none"}
    assert "exactly" in str(checks)


def test_too_few_simulations_are_not_reported_as_a_pass():
    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS), 100 * dense.draw_observations(PARAMETERS, 5), 9
    )
    assert "no misfit" not in str(checks)


def test_checks_can_be_pickled():
    checks = tn.diagnose(tn.fit(dense.draw_observations(PARAMETERS, 10), 0), n_simulations=19)
    assert pickle.loads(pickle.dumps(checks)).table.equals(checks.table)


def test_a_custom_statistic_is_included_in_the_verdict():
    def compute_skewness(whitened):
        assert whitened.dims == ("trial", "channel", "time")
        return (whitened**3).mean()

    x = dense.draw_labeled_data()
    x.values = np.random.default_rng(0).beta(2, 6, x.shape)
    checks = tn.diagnose(tn.fit(x, "trial"), n_simulations=39, statistics=[compute_skewness])
    row = checks.table.loc["compute_skewness"]
    assert (row.p_value, row.reference) == (1 / 40, "simulated")
    assert checks.p_value <= 0.05
    assert any("compute_skewness" in text for text in checks.findings)


def test_the_p_value_counts_the_simulations_that_are_as_large():
    values = []

    def record_first_cell(whitened):
        values.append(whitened[0, 0, 0, 0])
        return values[-1]

    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS),
        dense.draw_observations(PARAMETERS, 3),
        39,
        statistics=[record_first_cell],
    )
    row = checks.table.loc["record_first_cell"]
    values = values[:40]  # the data and the simulations come first
    assert row.p_value == np.mean(np.array(values) >= row.statistic)
    assert row.expected == pytest.approx((sum(values) - row.statistic) / 39)


def test_a_statistic_that_the_fit_makes_constant_is_not_tested():
    fit = tn.fit(dense.draw_observations(PARAMETERS, 10), 0)
    checks = tn.diagnose(
        fit, n_simulations=39, statistics={"energy": lambda whitened: (whitened**2).mean()}
    )
    assert checks.table.reference["energy"] == "none"


def test_a_count_that_is_zero_in_every_simulation_still_rejects():
    x = dense.draw_observations(PARAMETERS, 10)
    x[0, 0, 0, 0] += 50
    statistics = {"beyond": lambda whitened: (abs(whitened) > 8).sum()}
    checks = tn.diagnose(tn.TensorNormal(*PARAMETERS), x, 39, statistics=statistics)
    assert checks.table.p_value["beyond"] == 1 / 40


def test_a_custom_statistic_cannot_modify_the_input_of_other_checks():
    def overwrite_input(whitened):
        whitened *= 0
        return 0.0

    fit = tn.fit(dense.draw_observations(PARAMETERS, 10), 0)
    baseline, actual = (
        tn.diagnose(fit, n_simulations=19, statistics=statistics)
        for statistics in ([], [overwrite_input])
    )
    assert actual.table.drop("overwrite_input").equals(baseline.table)
    assert actual.p_value == baseline.p_value


@pytest.mark.parametrize("value", [np.nan, np.ones(2), None, "large"], ids=repr)
def test_a_custom_statistic_must_return_a_scalar(value):
    with pytest.raises(tn.InputError, match="custom"):
        tn.diagnose(
            tn.TensorNormal(*PARAMETERS),
            dense.draw_observations(PARAMETERS, 2),
            19,
            statistics={"custom": lambda _: value},
        )


@pytest.mark.parametrize(
    "options",
    [
        {"n_simulations": 0},
        {"n_simulations": 9.5},
        {"n_jobs": 0},
        {"statistics": {"tails": np.max}},
        {"statistics": [3]},
        {"covariates": AGES},
        {"data": np.ones((3, 6, 5, 3))},
        {"data": np.full((3, *SHAPE), np.nan)},
        {"data": np.full((3, *SHAPE), np.inf)},
        {"data": np.ones((0, *SHAPE))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_arguments_raise_input_error(options):
    with pytest.raises(tn.InputError):
        tn.diagnose(
            tn.fit(dense.draw_observations(PARAMETERS, 10), 0), **{"n_simulations": 19} | options
        )


@pytest.mark.parametrize("period", [4, 1])
def test_failed_refits_are_counted(period):
    call_counter, x = count(1), draw_data("cp", 1, 1)

    def refit_mean(data):
        if next(call_counter) % period == 0:
            raise np.linalg.LinAlgError
        return np.full(SHAPE, np.asarray(data).mean())

    fit = tn.fit(x, mean=tn.External(np.full(SHAPE, x.mean()), refit_mean), covariance="identity")
    checks = tn.diagnose(fit, n_simulations=40, n_jobs=1)
    assert re.search(rf"\b{40 // period} refits failed", " ".join(checks.notes))
    assert np.isnan(checks.p_value) == (period == 1)


def test_several_axes_of_new_observations():
    x = dense.draw_labeled_data(42)
    fit = tn.fit(x[:30], "trial")
    new_data = xr.concat([x[30:36].drop_vars("trial"), x[36:].drop_vars("trial")], "day")
    new_data[1, 2] *= 10
    checks = tn.diagnose(fit, new_data, 39)
    assert checks.outliers.query("kind == 'observation'").labels.iloc[0] == {"day": 1, "trial": 2}
