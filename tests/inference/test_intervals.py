"""Confidence intervals. `benchmarks/coverage.py` measures their coverage."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tensornormal as tn
from tensornormal.inference.scale_corrections import compute_width_multipliers

RNG = np.random.default_rng(0)
OBSERVATION_COUNT, SHAPE = 30, (4, 5)
DOSE, DESIGN = RNG.normal(size=OBSERVATION_COUNT), RNG.normal(size=(*SHAPE, 3))
VALUE_COLUMNS = ["lower", "estimate", "upper"]
MEANS = {
    "free": "free",
    "constant": "constant",
    "additive": tn.Additive(),
    "linear": tn.Linear(DESIGN),
    "groups": tn.Groups(np.arange(OBSERVATION_COUNT) % 3),
    "regression": tn.Regression(DOSE),
}


def compute_intervals(fit, n_simulations=19, **options):
    return fit.confidence_intervals(n_simulations=n_simulations, **{"n_jobs": 1, **options})


def select_rows(table, name):
    return table[table["parameter"] == name]


def draw_data(missing_fraction=0.0):
    x = dense.draw_data(OBSERVATION_COUNT, SHAPE)
    return np.where(np.random.default_rng(1).random(x.shape) < missing_fraction, np.nan, x)


def test_labels_identify_the_estimates():
    fit = tn.fit(dense.draw_labeled_data(), "trial", covariance={"time": "ar1"})
    table, parameters = compute_intervals(fit), fit.distribution
    counts = {"scale": 1, "variance": 4, "covariance": 6, "correlation": 6, "rho": 1}
    assert table["parameter"].value_counts().to_dict() == counts | {"coefficient": 20}
    matrix = parameters.covariances[0].to_pandas()
    for row in table.query("mode == 'channel'").itertuples():
        entry = matrix.loc[row.row, row.column]
        if row.parameter == "correlation":
            entry /= np.sqrt(matrix.loc[row.row, row.row] * matrix.loc[row.column, row.column])
        assert_allclose(row.estimate, entry)
    for row in select_rows(table, "coefficient").itertuples():
        assert_allclose(row.estimate, parameters.mean.loc[row.column])
    assert_allclose(select_rows(table, "scale")["estimate"], parameters.scale)
    assert_allclose(select_rows(table, "rho")["estimate"], parameters.covariances[1][0, 1].item())


@pytest.mark.parametrize(("missing_fraction", "family"), [(0, "normal"), (0.1, "normal"), (0, "t")])
@pytest.mark.parametrize("mean", MEANS)
def test_coefficient_intervals_agree_with_standard_errors(mean, missing_fraction, family):
    fit = tn.fit(
        draw_data(missing_fraction), 0, MEANS[mean], family=family, df=5 if family == "t" else None
    )
    table = compute_intervals(fit)
    assert (table["lower"] < table["upper"]).all()
    lower, estimate, upper = select_rows(table, "coefficient")[VALUE_COLUMNS].to_numpy().T
    assert_allclose(estimate, np.ravel(fit.mean_model.coefficients), atol=1e-9)
    assert ((lower < estimate) & (estimate < upper)).all()
    widths = (upper - lower) / np.ravel(fit.mean_model.standard_errors) / 3.92
    assert 0.6 < np.median(widths) < 1.6


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize(
    ("structure", "names"),
    [
        ("full", {"variance", "covariance", "correlation"}),
        ("shrunk", {"variance", "covariance", "correlation"}),
        ("diagonal", {"variance"}),
        ("ar1", {"rho"}),
        ("exchangeable", {"rho"}),
        ("identity", set()),
        (dense.build_ar1(5, 0.3), set()),
    ],
)
def test_each_structure_has_intervals_for_its_parameters(structure, names, missing_fraction):
    table = compute_intervals(
        tn.fit(draw_data(missing_fraction), 0, "zero", ["identity", structure])
    )
    assert set(table["parameter"]) == names | {"scale"}
    assert (table["lower"] < table["upper"]).all()
    assert (select_rows(table, "variance")["lower"] > 0).all()
    assert (abs(table.query("parameter in ['rho', 'correlation']")[VALUE_COLUMNS]) < 1).all(
        axis=None
    )


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_white_noise_intervals_match_the_closed_form(level):
    x = np.random.default_rng(3).normal(5, 2, (25, *SHAPE))
    table = compute_intervals(tn.fit(x, 0, covariance="identity"), 1999, level=level)
    sum_of_squares = ((x - x.mean(axis=0)) ** 2).sum()
    exact = sum_of_squares / np.array(stats.chi2(24 * 20).interval(level))[::-1]
    assert_allclose(select_rows(table, "scale")[["lower", "upper"]].iloc[0], exact, rtol=0.01)
    half_widths = stats.t(24).interval(level)[1] * stats.sem(x).ravel()
    assert_allclose(
        select_rows(table, "coefficient").eval("upper - estimate"), half_widths, rtol=0.07
    )


@pytest.mark.parametrize("mean", ["zero", "free", tn.Groups(np.arange(200) // 100)])
def test_resampled_intervals_allow_for_a_random_scale(mean):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(200, *SHAPE)) * rng.uniform(0.2, 2, (200, 1, 1))
    row = select_rows(compute_intervals(tn.fit(x, 0, mean, "identity"), 499), "scale").iloc[0]
    expected_width = 2 * 1.97 * stats.sem((x**2).mean(axis=(1, 2)))
    assert row.method == "bootstrap"
    assert row.upper - row.lower == pytest.approx(expected_width, rel=0.1)


def test_copies_within_clusters_do_not_narrow_intervals():
    x, clusters = draw_data(), np.repeat(range(OBSERVATION_COUNT), [3, 4] * 15)
    expected, actual = (
        compute_intervals(fit, 199).eval("upper - lower")
        for fit in (
            tn.fit(x, 0, "free", "ar1"),
            tn.fit(x[clusters], 0, "free", "ar1", clusters=clusters),
        )
    )
    assert_allclose(actual, expected, rtol=0.2)


def test_a_mean_of_few_observations_has_a_t_interval():
    x = np.random.default_rng(3).normal(size=(8, 5))
    table = select_rows(compute_intervals(tn.fit(x, 0, covariance="diagonal"), 999), "coefficient")
    assert_allclose(table.eval("upper - estimate"), stats.t(7).ppf(0.975) * stats.sem(x), rtol=0.1)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_cp_components_keep_their_order_and_signs(missing_fraction):
    rng = np.random.default_rng(2)
    factors = [rng.normal(size=(size, 3)) for size in (7, 6, 5)]
    x = np.einsum("ir,jr,kr->ijk", *factors) + rng.normal(0, 0.05, (7, 6, 5))
    x[rng.random(x.shape) < missing_fraction] = np.nan
    fit = tn.fit(x, None, tn.CP(3), "identity")
    table = compute_intervals(fit)
    assert_allclose(select_rows(table, "weight")["estimate"], fit.mean_model.weights)
    loadings = select_rows(table, "loading")
    assert len(loadings) == 3 * 18
    for row in loadings.itertuples():
        assert_allclose(row.estimate, fit.mean_model.factors[row.mode][row.row, row.column])
        assert row.estimate - 0.1 < row.lower < row.estimate < row.upper < row.estimate + 0.1


@pytest.mark.parametrize("mean", [tn.CP(1), tn.Tucker(2), tn.External(draw_data().mean(axis=0))])
def test_other_means_have_intervals_only_for_the_covariance(mean):
    table = compute_intervals(tn.fit(draw_data(), 0, mean, "ar1"))
    assert table["parameter"].tolist() == ["scale", "rho", "rho"]


def test_only_estimated_parameters_are_listed():
    x = tn.TensorT(*dense.draw_parameters(SHAPE), df=4).sample(150, rng=0)
    fit = tn.fit(x, 0, family="t")
    lower, estimate, upper = select_rows(compute_intervals(fit, 49), "df")[VALUE_COLUMNS].iloc[0]
    assert 2 < lower < estimate < upper < 8
    assert_allclose(estimate, fit.df)
    assert compute_intervals(tn.fit(x, 0, "zero", "identity", scale=1, family="t", df=4)).empty


@pytest.mark.parametrize("seed", range(4))
def test_degrees_of_freedom_that_fit_as_well_are_inside_the_interval(seed):
    x = dense.draw_data(60, SHAPE, seed)
    fit = tn.fit(x, 0, family="t")
    assert fit.log_likelihood - tn.fit(x, 0, family="t", df=1000).log_likelihood < 0.5
    lower, _, upper = select_rows(compute_intervals(fit, 99), "df")[VALUE_COLUMNS].iloc[0]
    assert 5 < lower < 1000 < upper


@pytest.mark.parametrize("unit", [1e-120, 1e120])
@pytest.mark.parametrize("mean", ["free", "linear"])
def test_intervals_scale_with_the_units(mean, unit):
    table, scaled = (
        compute_intervals(tn.fit(draw_data() * factor, 0, MEANS[mean])) for factor in (1, unit)
    )
    powers = table["parameter"].map({"scale": 2, "coefficient": 1}).fillna(0)
    assert_allclose(
        scaled[VALUE_COLUMNS].div(unit**powers, axis=0), table[VALUE_COLUMNS], atol=2e-3
    )


def test_unobserved_parameters_are_nan():
    x = draw_data()
    x[:, 2] = x[:, 0, 0] = np.nan
    table = compute_intervals(tn.fit(x, 0))
    expected = [
        row.column[0] == 2 or row.column == (0, 0)
        if row.parameter == "coefficient"
        else row.mode == 0 and 2 in (row.row, row.column)
        for row in table.itertuples()
    ]
    for column in VALUE_COLUMNS:
        assert table[column].isna().tolist() == expected


def test_the_result_depends_only_on_the_seed(tmp_path):
    fit = tn.fit(draw_data(), 0)
    fit.save(tmp_path / "fit.npz")
    assert compute_intervals(fit).equals(compute_intervals(tn.load(tmp_path / "fit.npz"), n_jobs=2))
    assert not compute_intervals(fit).equals(compute_intervals(fit, rng=1))


@pytest.mark.parametrize("options", [{"level": 0}, {"level": 95}, {"n_simulations": 2}])
def test_invalid_options_raise_input_error(options):
    with pytest.raises(tn.InputError, match=next(iter(options))):
        compute_intervals(tn.fit(draw_data(), 0), **options)


@pytest.mark.parametrize(("mean", "group_count"), [("free", 1), (tn.Groups(np.arange(24) % 2), 2)])
def test_the_scale_allows_for_the_cluster_effects_that_the_mean_absorbs(mean, group_count):
    clusters = np.arange(24) % 6
    effects, noise = np.split(np.random.default_rng(0).normal(size=(30, 40, 50)), [6])
    fit = tn.fit(effects[clusters] + noise, 0, mean, "identity", clusters=clusters)
    row = select_rows(compute_intervals(fit), "scale").iloc[0]
    assert row.estimate == pytest.approx(2 - group_count * (1 / 6 + 1 / 24), rel=0.02)
    assert 1.9 < row.lower < 2 < row.upper < 2.1


def test_heavy_tails_widen_the_upper_half_of_the_scale_interval():
    rng, indices = np.random.default_rng(0), np.arange(100)
    normal = rng.normal(size=(100, *SHAPE))
    heavy_tailed = normal / np.sqrt(rng.chisquare(4, (100, 1, 1)))
    assert_allclose(compute_width_multipliers(normal, indices, 0.95, rng), 1, atol=0.1)
    lower, upper = compute_width_multipliers(heavy_tailed, indices, 0.95, rng)
    assert lower == 1
    assert upper > 1.2
    assert (compute_width_multipliers(np.sign(normal), indices, 0.95, rng) == 1).all()
