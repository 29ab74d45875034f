"""Comparison of fits to the same data."""

from pathlib import Path

import dense
import numpy as np
import pytest
from scipy import stats

import tensornormal as tn

PARAMETERS = dense.build_centered_parameters(
    dense.build_ar1(5, 0.6), dense.build_ar1(4, 0.4), np.eye(3)
)
DATA = dense.draw_observations(PARAMETERS, 16)
AGES = np.random.default_rng(0).standard_normal((16, 2))


def compare_pair(null, alternative, n_simulations=0, **options):
    return tn.compare({"null": null, "alternative": alternative}, n_simulations, **options).loc[
        "alternative"
    ]


def test_the_table_has_the_metrics_of_each_fit():
    fits = {
        name: tn.fit(DATA, 0, covariance=name) for name in ("full", "identity", "ar1", "shrunk")
    }
    table = tn.compare(fits, 39)
    assert list(table.index) == list(fits)
    for column in "log_likelihood", "n_parameters", "aic", "bic", "converged":
        assert list(table[column]) == [getattr(fit, column) for fit in fits.values()]
    assert table.tested_against.dropna().to_dict() == {"full": "ar1", "ar1": "identity"}
    assert table.p_value["ar1"] == 1 / 40
    assert table.p_value["full"] > 0.05
    assert table.p_value[["identity", "shrunk"]].isna().all()


def test_the_likelihood_ratio_matches_tensr():
    case = np.load(Path(__file__).parents[1] / "reference" / "k3_diag_mode1.npz")
    null, alternative = (
        tn.fit(case["x"], 0, covariance=["full", kind, "full"]) for kind in ("diagonal", "full")
    )
    assert compare_pair(null, alternative).lr_statistic == pytest.approx(case["lrt_stat"], abs=1e-5)


@pytest.mark.parametrize("has_missing_cells", [False, True])
def test_the_p_value_is_chi_squared_under_a_known_covariance(has_missing_cells):
    x = np.where(
        has_missing_cells & (np.random.default_rng(0).random(DATA.shape) < 0.1), np.nan, DATA
    )
    null, alternative = (
        tn.fit(x, 0, mean, PARAMETERS.covariances, scale=1) for mean in ("zero", tn.Additive())
    )
    row = compare_pair(null, alternative, 99)
    assert row.p_value == pytest.approx(stats.chi2.sf(row.lr_statistic, 10), abs=0.13)


@pytest.mark.parametrize(
    ("null", "alternative", "is_nested"),
    [
        ("identity", "diagonal", True),
        ("identity", "exchangeable", True),
        ("exchangeable", "full", True),
        (PARAMETERS.covariances, "full", True),
        (PARAMETERS.covariances, "ar1", True),
        ("ar1", "diagonal", False),
        ("exchangeable", "diagonal", False),
        (PARAMETERS.covariances, "diagonal", False),
        ("identity", "shrunk", False),
        (["ar1", "ar1", "full"], ["full", "full", "ar1"], False),
    ],
)
def test_nested_covariances_are_detected(null, alternative, is_nested):
    row = compare_pair(tn.fit(DATA, 0, covariance=null), tn.fit(DATA, 0, covariance=alternative))
    assert (row.tested_against == "null") == is_nested


@pytest.mark.parametrize(
    ("null", "alternative", "is_nested"),
    [
        ("zero", "constant", True),
        ("constant", tn.Additive(), True),
        (tn.Additive(0), tn.Additive([0, 1]), True),
        (tn.Additive(), "free", True),
        ("free", tn.Groups(np.arange(16) % 2), True),
        (tn.Groups(np.arange(16) % 2), tn.Groups(np.arange(16) % 4), True),
        (tn.Regression(AGES[:, 0]), tn.Regression(AGES), True),
        ("zero", tn.CP(1), True),
        ("constant", tn.CP(1), True),
        (tn.CP(1), tn.CP(2), True),
        (tn.CP(1), tn.Tucker(2), True),
        (tn.CP(1), "free", True),
        (tn.Additive(2), tn.Additive(0), False),
        (tn.Groups(np.arange(16) % 2), tn.Groups(np.arange(16) % 3), False),
        (tn.Groups(np.arange(16) % 2), tn.Regression(AGES), False),
        (tn.Additive(), tn.CP(2), False),
        (PARAMETERS.mean + 1, tn.Linear(np.arange(60.0).reshape(5, 4, 3, 1)), False),
    ],
)
def test_nested_means_are_detected(null, alternative, is_nested):
    x = (
        DATA
        + 3
        + 3 * np.einsum("a,b,c->abc", *(np.cos(np.arange(size)) for size in DATA.shape[1:]))
    )
    row = compare_pair(tn.fit(x, 0, null, "identity"), tn.fit(x, 0, alternative, "identity"), 19)
    assert (row.tested_against == "null") == is_nested
    assert (row.lr_statistic >= 0) == (0 < row.p_value <= 1) == is_nested


def test_a_fixed_scale_is_nested_in_a_free_one_and_in_no_other():
    fixed = tn.fit(DATA, 0, covariance="identity", scale=2)
    assert compare_pair(fixed, tn.fit(DATA, 0, covariance="identity"), 19).p_value == 1 / 20
    assert compare_pair(fixed, tn.fit(DATA, 0, covariance="ar1", scale=3)).tested_against != "null"


def test_a_component_that_is_only_noise_is_not_significant():
    x = np.random.default_rng(0).standard_normal((9, 8, 7)) + 3
    fits = {rank: tn.fit(x, mean=tn.CP(rank), covariance="identity") for rank in (1, 2)}
    row = compare_pair(*fits.values(), 39)
    assert stats.chi2.sf(row.lr_statistic, 22) < 0.005
    assert row.p_value > 0.05


@pytest.mark.parametrize(
    "transform", [lambda x: x * 1e-150, lambda x: x * 1e150, lambda x: x + 1e9]
)
def test_the_test_is_invariant_to_units_and_thread_count(transform):
    baseline, transformed = (
        compare_pair(
            *(tn.fit(x, 0, covariance=kind) for kind in ("ar1", "full")), 299, n_jobs=job_count
        )
        for x, job_count in [(DATA, 1), (transform(DATA), 2)]
    )
    assert transformed.lr_statistic == pytest.approx(baseline.lr_statistic, abs=1e-3)
    assert transformed.p_value == pytest.approx(baseline.p_value, abs=0.01)


def test_the_same_labeled_data_in_another_order_is_comparable():
    x = dense.draw_labeled_data()
    other_data = x.transpose("time", "trial", "channel").isel(channel=[1, 0, 3, 2])
    table = tn.compare({"first": tn.fit(x, "trial"), "second": tn.fit(other_data, "trial")})
    assert table.log_likelihood["first"] == pytest.approx(table.log_likelihood["second"])


def test_observations_may_be_a_mode_in_one_of_the_fits():
    stacked = tn.fit(DATA, None, "zero", ["identity", "ar1", "ar1", "ar1"])
    table = tn.compare({"stacked": stacked, "replicates": tn.fit(DATA, 0, "zero", "ar1")})
    assert table.log_likelihood["stacked"] == pytest.approx(table.log_likelihood["replicates"])


@pytest.mark.parametrize(
    ("other_data", "cause"),
    [
        (DATA[1:], "different data"),
        (2 * DATA, "different data"),
        (np.where(DATA > 2, np.nan, DATA), "missing cells"),
    ],
    ids=["fewer", "rescaled", "missing cells"],
)
def test_fits_to_different_data_are_rejected(other_data, cause):
    with pytest.raises(tn.InputError, match=f"'null' and 'alternative'.*{cause}"):
        compare_pair(tn.fit(DATA, 0), tn.fit(other_data, 0))


def test_fits_on_different_supports_are_rejected():
    x = DATA - DATA.mean(axis=1, keepdims=True)
    with pytest.raises(tn.InputError, match="support"):
        compare_pair(tn.fit(x, 0, covariance="ar1"), tn.fit(x, 0, covariance="full"))


def test_fits_on_one_support_are_tested():
    x = DATA - DATA.mean(axis=1, keepdims=True)
    null, alternative = (tn.fit(x, 0, covariance=["full", kind, kind]) for kind in ("ar1", "full"))
    assert 0.05 < compare_pair(null, alternative, 39).p_value <= 1


@pytest.mark.parametrize("fits", [{}, [], {"a": 1}, None])
def test_an_argument_that_is_not_a_dict_of_fits_is_rejected(fits):
    with pytest.raises(tn.InputError, match="dict"):
        tn.compare(fits)
