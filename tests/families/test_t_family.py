"""The tensor-t family, against the dense multivariate t."""

import dense
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import tensornormal as tn
from tensornormal.cli import main

OBSERVATION_COUNT, SHAPE = 40, (3, 4)
PARAMETERS = dense.draw_parameters(SHAPE, condition=5)
RNG = np.random.default_rng(0)
DOSE, DESIGN, GROUPS = (
    RNG.normal(size=OBSERVATION_COUNT),
    RNG.normal(size=(OBSERVATION_COUNT, *SHAPE, 2)),
    np.arange(OBSERVATION_COUNT) % 2,
)
CELL_DIRECTIONS = np.eye(12).reshape(12, 1, *SHAPE)
SLICE_DIRECTIONS = [*np.eye(3)[:, :, None], *np.eye(4)]

# Each mean, and the directions in which it can move from a fitted value.
MEANS = {
    "free": ("free", lambda _: CELL_DIRECTIONS),
    "zero": ("zero", lambda _: []),
    "constant": ("constant", lambda _: [1.0]),
    "additive": (tn.Additive(), lambda _: SLICE_DIRECTIONS),
    "linear": (tn.Linear(DESIGN), lambda _: np.moveaxis(DESIGN, -1, 0)),
    "groups": (
        tn.Groups(GROUPS),
        lambda _: [*CELL_DIRECTIONS, *CELL_DIRECTIONS * GROUPS[:, None, None]],
    ),
    "regression": (
        tn.Regression(DOSE),
        lambda _: [*CELL_DIRECTIONS, *CELL_DIRECTIONS * DOSE[:, None, None]],
    ),
    "cp": (tn.CP(1), lambda fitted: [fitted * direction for direction in SLICE_DIRECTIONS]),
    "tucker": (tn.Tucker(2), lambda fitted: [fitted * direction for direction in SLICE_DIRECTIONS]),
}


def draw_t_data(count=OBSERVATION_COUNT, parameters=PARAMETERS, df=4, missing_fraction=0.0, seed=1):
    rng = np.random.default_rng(seed + 500)
    noise = dense.draw_observations(parameters, count, seed) - parameters.mean
    x = parameters.mean + (noise.T * np.sqrt(df / rng.chisquare(df, count))).T
    return np.where(rng.random(x.shape) < missing_fraction, np.nan, x)


def compute_log_likelihood(residual, matrix, df):
    """Missing cells get an independent unit variance and a zero residual, so they add nothing."""
    rows = dense.flatten_observations(residual)
    observed_mask = ~np.isnan(rows)
    rows, dimensions = np.nan_to_num(rows), observed_mask.sum(axis=1)
    matrices = np.where(
        observed_mask[:, None] & observed_mask[:, :, None], matrix, np.eye(len(matrix))
    )
    norms = (rows * np.linalg.solve(matrices, rows[..., None])[..., 0]).sum(axis=1)
    constant = (
        special.gammaln((df + dimensions) / 2)
        - special.gammaln(df / 2)
        - dimensions / 2 * np.log(np.pi * df)
    )
    log_dets = np.linalg.slogdet(matrices).logabsdet
    return (constant - (log_dets + (df + dimensions) * np.log1p(norms / df)) / 2).sum()


def list_factor_directions(structure, matrix):
    """Return the directions in which a factor can change and keep its structure."""
    size, rho = len(matrix), matrix[0, 1]
    if structure in ("ar1", "exchangeable"):
        build = {"ar1": dense.build_ar1, "exchangeable": dense.build_exchangeable}[structure]
        return [(build(size, rho + 1e-7) - build(size, rho)) * 1e7]
    units = {
        "full": np.eye(size**2).reshape(-1, size, size),
        "diagonal": map(np.diag, np.eye(size)),
    }
    return [unit @ matrix + matrix @ unit.T for unit in units.get(structure, [])]


def assert_stationary(x, mean, structures, df):
    option, directions = MEANS[mean]
    fit = tn.fit(x, 0, option, structures, family="t", df=df, tol=1e-12)
    parameters, residual = dense.get_parameters(fit.distribution), x - fit.fitted
    matrix, (first, second) = dense.build_covariance(parameters), parameters.covariances
    assert_allclose(fit.log_likelihood, compute_log_likelihood(residual, matrix, fit.df), rtol=1e-9)
    perturbations = [(0, matrix, 0), *([(0, 0, fit.df)] if df is None else [])]
    perturbations += [(direction, 0, 0) for direction in directions(fit.fitted)]
    perturbations += [
        (0, parameters.scale * np.kron(second, direction), 0)
        for direction in list_factor_directions(structures[0], first)
    ]
    perturbations += [
        (0, parameters.scale * np.kron(direction, first), 0)
        for direction in list_factor_directions(structures[1], second)
    ]
    for mean_change, covariance_change, df_change in perturbations:
        forward, backward = (
            compute_log_likelihood(
                residual - step * mean_change,
                matrix + step * covariance_change,
                fit.df + step * df_change,
            )
            for step in (1e-5, -1e-5)
        )
        assert abs(forward - backward) / 2e-5 / x.size < 2e-5


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("df", [0.5, 4, 300])
def test_the_density_matches_the_multivariate_t(df, missing_fraction):
    x, matrix = (
        draw_t_data(6, missing_fraction=missing_fraction),
        dense.build_covariance(PARAMETERS),
    )
    expected = []
    for row in dense.flatten_observations(x - PARAMETERS.mean):
        observed_mask = ~np.isnan(row)
        expected.append(
            stats.multivariate_t(shape=matrix[observed_mask][:, observed_mask], df=df).logpdf(
                row[observed_mask]
            )
        )
    assert_allclose(tn.TensorT(*PARAMETERS, df=df).logpdf(x), expected, rtol=1e-10)


def test_draws_have_f_distributed_norms_and_the_inflated_covariance():
    x = tn.TensorT(*PARAMETERS, df=8).sample(20_000, rng=0)
    assert (
        stats.kstest(dense.compute_squared_norms(PARAMETERS, x) / 12, stats.f(12, 8).cdf).pvalue
        > 0.01
    )
    assert_allclose(
        np.cov(dense.flatten_observations(x).T),
        dense.build_covariance(PARAMETERS) * 8 / 6,
        rtol=0.06,
        atol=0.15,
    )


def test_conditional_distribution():
    x, matrix = 3 * draw_t_data(1, missing_fraction=0.4), dense.build_covariance(PARAMETERS)
    row = dense.flatten_observations(x - PARAMETERS.mean)[0]
    missing_mask, observed_mask = np.isnan(row), ~np.isnan(row)
    solved = np.linalg.solve(
        matrix[observed_mask][:, observed_mask],
        np.c_[row[observed_mask], matrix[observed_mask][:, missing_mask]],
    )
    center = (
        dense.flatten_observations([PARAMETERS.mean])[0, missing_mask]
        + matrix[missing_mask][:, observed_mask] @ solved[:, 0]
    )
    schur = (
        matrix[missing_mask][:, missing_mask]
        - matrix[missing_mask][:, observed_mask] @ solved[:, 1:]
    ).diagonal()
    df = 3 + observed_mask.sum()
    expected = stats.t(df, center, np.sqrt(schur * (3 + row[observed_mask] @ solved[:, 0]) / df))
    conditional = tn.TensorT(*PARAMETERS, df=3).condition(x)
    assert_allclose(dense.flatten_observations(conditional.mean)[0, missing_mask], center)
    assert_allclose(dense.flatten_observations(conditional.std)[0, missing_mask], expected.std())
    probabilities = expected.cdf(
        dense.flatten_observations(conditional.sample(2000, rng=0)[:, 0])[:, missing_mask]
    )
    assert stats.kstest(probabilities, "uniform").pvalue.min() > 0.001


def test_the_fit_matches_a_generic_optimizer():
    x = draw_t_data(parameters=dense.draw_parameters((2, 3)))

    def compute_loss(vector):
        matrix = np.exp(vector[0]) * np.kron(
            dense.build_factor("full", 3, vector[2:7]), dense.build_factor("full", 2, vector[7:9])
        )
        return (
            -compute_log_likelihood(x - vector[9:].reshape(2, 3), matrix, np.exp(vector[1]))
            / x.size
        )

    best, fit = optimize.minimize(compute_loss, np.zeros(15), tol=1e-7), tn.fit(x, 0, family="t")
    assert_allclose(fit.log_likelihood, -best.fun * x.size, atol=1e-5)
    assert_allclose(fit.df, np.exp(best.x[1]), rtol=1e-3)
    assert fit.n_parameters == 15 == tn.fit(x, 0, family="t", df=4).n_parameters + 1
    norms = dense.compute_squared_norms(dense.get_parameters(fit.distribution), x)
    assert_allclose(fit.weights, (fit.df + 6) / (fit.df + norms))


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("df", [None, 6])
class TestStationarity:
    @pytest.mark.parametrize("mean", MEANS)
    def test_means(self, mean, df, missing_fraction):
        assert_stationary(
            draw_t_data(missing_fraction=missing_fraction), mean, ["full", "full"], df
        )

    @pytest.mark.parametrize("structure", ["diagonal", "ar1", "exchangeable", "identity"])
    def test_structures(self, structure, df, missing_fraction):
        assert_stationary(
            draw_t_data(missing_fraction=missing_fraction), "free", ["full", structure], df
        )
        assert_stationary(
            draw_t_data(missing_fraction=missing_fraction), "constant", [structure, structure], df
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_fit_solves_the_likelihood_equations(dtype):
    x = draw_t_data(300, dense.draw_parameters((6, 5, 7))).astype(dtype)
    fit = tn.fit(x, 0, family="t")
    parameters = dense.get_parameters(fit.distribution)
    norms = dense.compute_squared_norms(parameters, x)
    weights = (fit.df + 210) / (fit.df + norms)
    assert_allclose(np.average(x, 0, weights), parameters.mean, atol=1e-3)
    scaled = parameters.mean + ((x - parameters.mean).T * weights**0.5).T
    for mode, matrix in enumerate(parameters.covariances):
        assert_allclose(
            dense.compute_scatter(parameters, scaled, mode) * len(matrix) / x.size,
            matrix,
            atol=1e-3,
        )
    lower, at_estimate, higher = (
        stats.multivariate_t(shape=dense.build_covariance(parameters), df=fit.df * ratio)
        .logpdf(dense.flatten_observations(x - parameters.mean))
        .sum()
        for ratio in (0.99, 1, 1.01)
    )
    assert_allclose(fit.log_likelihood, at_estimate, rtol=1e-8)
    assert at_estimate > max(lower, higher)


def test_the_fit_is_robust_to_outlying_observations():
    factors = [dense.build_ar1(6, 0.7), dense.build_ar1(5, 0.7)]
    clean = dense.draw_observations(dense.build_centered_parameters(*factors), 100)
    x = clean.copy()
    x[:10] += np.random.default_rng(2).normal(0, 10, x[:10].shape)
    fit = tn.fit(x, 0, family="t")

    def compute_factor_error(fit):
        return sum(
            map(
                np.linalg.norm,
                map(np.subtract, fit.distribution.covariances, factors, strict=True),
            )
        )

    assert (
        compute_factor_error(fit)
        < 2 * compute_factor_error(tn.fit(clean, 0))
        < compute_factor_error(tn.fit(x, 0))
    )
    assert fit.weights[:10].max() < 0.1 * fit.weights[10:].min()


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("seed", range(4))
def test_on_normal_data_the_t_fit_is_no_worse(seed, missing_fraction):
    x = draw_t_data(df=1e9, missing_fraction=missing_fraction, seed=seed)
    normal = tn.fit(x, 0)
    assert tn.fit(x, 0, family="t").log_likelihood > normal.log_likelihood - 1e-3
    assert normal.df == np.inf
    assert (normal.weights == 1).all()


def test_checks_and_comparisons_choose_the_family():
    fits = {family: tn.fit(draw_t_data(100), 0, family=family) for family in ("normal", "t")}
    normal, student_t = (tn.diagnose(fit, n_simulations=99, n_jobs=1) for fit in fits.values())
    assert normal.p_value <= 0.05 < student_t.p_value
    assert any('family="t"' in str(finding) for finding in normal.findings)
    table = tn.compare(fits, n_simulations=39)
    assert table.loc["t", "tested_against"] == "normal"
    assert table.loc["t", "p_value"] == 1 / 40


@pytest.mark.parametrize("df", [None, 6])
def test_a_saved_fit_loads_unchanged(df, tmp_path):
    x = dense.draw_labeled_data().copy(
        data=draw_t_data(30, dense.draw_parameters((4, 5)), missing_fraction=0.05)
    )
    fit = tn.fit(x, "trial", family="t", df=df)
    fit.save(tmp_path / "fit.npz")
    loaded = tn.load(tmp_path / "fit.npz")
    assert (loaded.df, loaded.n_parameters, str(loaded)) == (fit.df, fit.n_parameters, str(fit))
    assert loaded.weights.equals(fit.weights)
    assert_allclose(loaded.score(x).sum(), fit.log_likelihood)


def test_the_command_fits_the_t_family(tmp_path):
    np.save(tmp_path / "x.npy", draw_t_data())
    options = ["--sample-dim", "0", "--family", "t", "--df", "5", "--simulations", "19"]
    result = CliRunner().invoke(main, ["report", str(tmp_path / "x.npy"), *options])
    assert result.exit_code == 0
    assert f"{tn.fit(draw_t_data(), 0, family='t', df=5).log_likelihood:.4f}" in result.stdout


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("unit", [1e-100, 1e100, np.array([1e-6, 1, 1, 1e6])])
def test_df_and_weights_are_invariant_to_units(unit, missing_fraction):
    fit, scaled = (
        tn.fit(draw_t_data(missing_fraction=missing_fraction) * multiplier, 0, family="t")
        for multiplier in (1, unit)
    )
    assert_allclose(scaled.df, fit.df, rtol=2e-3)
    assert_allclose(scaled.weights, fit.weights, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "cauchy"}, "Unknown family"),
        ({"family": "normal", "df": 4}, "Only the t family"),
        ({"sample_dim": None, "mean": "zero"}, "three or more"),
        *[({"df": df}, "df") for df in (0, -1, np.nan, np.inf, "many")],
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(draw_t_data(), **{"sample_dim": 0, "family": "t", **options})
