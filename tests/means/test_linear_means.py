"""Linear means against dense generalized least squares."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import tensornormal as tn

SHAPE = (4, 3, 5)
PARAMETERS = dense.draw_parameters(SHAPE)
MEAN_KINDS = ["constant", "additive", "one effect", "shared", "varying", "groups", "regression"]


def build_additive_design(shape, modes):
    """Return the design of a level and effects of `modes`, and the map to zero-sum effects."""
    grid = np.indices(shape)
    blocks = [np.ones((*shape, 1))] + [np.eye(shape[mode])[grid[mode]] for mode in modes]
    bases = [linalg.null_space(np.ones((1, shape[mode]))) for mode in modes]
    to_terms = linalg.block_diag([[1.0]], *bases)
    return np.concatenate(blocks, axis=-1) @ to_terms, to_terms


def flatten_design(design, observation_count):
    """Return `design` with one row for each cell of each observation."""
    design = np.broadcast_to(design, (observation_count, *SHAPE, design.shape[-1]))
    return design.reshape(-1, design.shape[-1])


def build_problem(kind, observation_count):
    """Return a mean, its dense design, and the map from dense to reported coefficients."""
    rng = np.random.default_rng(5)
    if kind in ("groups", "regression"):
        labels, covariates = (
            np.arange(observation_count) ** 2 % 4,
            3 + rng.standard_normal((observation_count, 2)),
        )
        mean = tn.Groups(labels) if kind == "groups" else tn.Regression(covariates)
        observation_design = (
            np.eye(2)[labels] if kind == "groups" else np.insert(covariates, 0, 1, axis=1)
        )
        return (
            mean,
            np.kron(observation_design, np.eye(60)),
            np.eye(60 * observation_design.shape[1]),
        )
    if kind in ("shared", "varying"):
        design = rng.standard_normal(
            (observation_count, *SHAPE, 3) if kind == "varying" else (*SHAPE, 3)
        )
        return tn.Linear(design), flatten_design(design, observation_count), np.eye(3)
    modes = {"constant": [], "additive": [0, 1, 2], "one effect": [1]}[kind]
    design, to_terms = build_additive_design(SHAPE, modes)
    return (
        tn.Additive(modes) if modes else "constant",
        flatten_design(design, observation_count),
        to_terms,
    )


def build_whitening_matrix(parameters, observation_count):
    """Return the inverse square root of the covariance of all cells, in C order."""
    roots = [dense.compute_matrix_power(factor, -0.5) for factor in parameters.covariances]
    return (
        dense.compute_kronecker_product([*roots[::-1], np.eye(observation_count)])
        / parameters.scale**0.5
    )


def solve_least_squares(x, design, parameters):
    """Return the generalized least-squares coefficients and their covariance."""
    root = build_whitening_matrix(parameters, len(x))
    inverse = np.linalg.pinv(root @ design, rtol=1e-10)
    return inverse @ root @ x.ravel(), inverse @ inverse.T


def fit_known_covariance(x, mean, parameters=PARAMETERS):
    return tn.fit(x, 0, mean, parameters.covariances, scale=parameters.scale)


def run_norm_check(fit):
    return tn.diagnose(fit, n_simulations=19).table.loc["norm"]


@pytest.mark.parametrize("kind", MEAN_KINDS)
@pytest.mark.parametrize("covariance", ["known", "full", "ar1", "diagonal"])
def test_the_mean_is_generalized_least_squares_under_the_fitted_covariance(kind, covariance):
    x = dense.draw_observations(PARAMETERS, 7)
    mean, design, to_terms = build_problem(kind, 7)
    fit = (
        fit_known_covariance(x, mean)
        if covariance == "known"
        else tn.fit(x, 0, mean, covariance, tol=1e-13)
    )
    parameters = dense.get_parameters(fit.distribution)
    coefficients, variance = solve_least_squares(x, design, parameters)
    model, fitted = fit.mean_model, (design @ coefficients).reshape(x.shape)
    assert fit.converged
    assert_allclose(fit.fitted, fitted, atol=1e-5)
    assert_allclose(fit.residuals, x - fitted, atol=1e-5)
    assert_allclose(np.ravel(model.coefficients), to_terms @ coefficients, atol=1e-5)
    standard_errors = np.sqrt(np.diag(to_terms @ variance @ to_terms.T))
    model_errors = fit.record.create_error_estimator().model_errors
    assert_allclose(np.ravel(model_errors), standard_errors, rtol=1e-8)
    if covariance == "known":
        assert_allclose(np.ravel(model.standard_errors), standard_errors, rtol=1e-8)
    assert fit.log_likelihood == pytest.approx(
        dense.compute_log_likelihood(parameters._replace(mean=fitted), x)
    )
    if covariance == "known":
        covariance_parameter_count = 0
    else:
        covariance_parameter_count = 1 + sum(
            dense.count_parameters(covariance, size) for size in SHAPE
        )
    assert fit.n_parameters == design.shape[1] + covariance_parameter_count


@pytest.mark.parametrize("kind", MEAN_KINDS)
def test_the_covariance_is_the_maximum_for_the_fitted_mean(kind):
    fit = tn.fit(dense.draw_observations(PARAMETERS, 7), 0, build_problem(kind, 7)[0], "full")
    assert fit.log_likelihood == pytest.approx(dense.run_flip_flop(fit.residuals)[0], abs=1e-6)


@pytest.mark.parametrize("kind", MEAN_KINDS[:4])
def test_one_tensor_needs_no_sample_axis(kind):
    x = dense.draw_observations(PARAMETERS, 1)
    mean, design, _ = build_problem(kind, 1)
    fit = tn.fit(x[0], mean=mean, covariance=PARAMETERS.covariances)
    assert fit.fitted.shape == SHAPE
    assert_allclose(
        fit.fitted.ravel(), design @ solve_least_squares(x, design, PARAMETERS)[0], atol=1e-10
    )


@pytest.mark.parametrize("kind", MEAN_KINDS)
def test_with_a_known_covariance_the_norm_is_chi_squared(kind):
    x = dense.draw_observations(PARAMETERS._replace(mean=np.zeros(SHAPE)), 5)
    mean, design, _ = build_problem(kind, 5)
    residual = x.ravel() - design @ solve_least_squares(x, design, PARAMETERS)[0]
    statistic, degrees_of_freedom = (
        ((build_whitening_matrix(PARAMETERS, 5) @ residual) ** 2).sum(),
        x.size - design.shape[1],
    )
    row = run_norm_check(fit_known_covariance(x, mean))
    assert (row.reference, row.expected) == ("exact", degrees_of_freedom)
    assert row.statistic == pytest.approx(statistic)
    assert row.p_value == pytest.approx(stats.chi2.sf(statistic, degrees_of_freedom))


@pytest.mark.parametrize("kind", ["additive", "varying", "regression"])
def test_whitened_residuals_have_the_covariance_of_the_residual_projection(kind):
    """The fit is linear in the data, so its action on a basis gives the covariance exactly."""
    observation_count = 4 if kind == "regression" else 2
    mean, design, _ = build_problem(kind, observation_count)
    root = build_whitening_matrix(PARAMETERS, observation_count)
    columns = np.linalg.inv(root).reshape(-1, observation_count, *SHAPE)
    whitened = np.array(
        [root @ fit_known_covariance(column, mean).residuals.ravel() for column in columns]
    )
    hat = root @ design @ np.linalg.pinv(root @ design)
    assert_allclose(whitened.T @ whitened, np.eye(len(hat)) - hat, atol=1e-9)


@pytest.mark.parametrize("extra_column", ["copy", "sum", "zero"])
def test_a_rank_deficient_design_counts_its_rank(extra_column):
    x, design = (
        dense.draw_observations(PARAMETERS, 4),
        np.random.default_rng(2).standard_normal((*SHAPE, 3)),
    )
    weights = np.array({"copy": [1e8, 0, 0], "sum": [1, -2, 0], "zero": [0, 0, 0]}[extra_column])
    padded = np.concatenate([design, (design @ weights)[..., None]], axis=-1)
    fit, baseline = (
        fit_known_covariance(x, tn.Linear(padded)),
        fit_known_covariance(x, tn.Linear(design)),
    )
    assert fit.n_parameters == 3
    assert run_norm_check(fit).expected == x.size - 3
    assert any("rank 3" in note for note in fit.notes)
    assert_allclose(fit.fitted, baseline.fitted, atol=1e-10)
    assert_allclose(padded @ fit.mean_model.coefficients, baseline.fitted[0], atol=1e-10)
    standard_errors = np.append(
        np.where(weights, np.nan, baseline.mean_model.standard_errors), np.nan
    )
    assert_allclose(fit.mean_model.standard_errors, standard_errors)


def test_a_repeated_or_constant_covariate_counts_no_parameter():
    x, age = dense.draw_observations(PARAMETERS, 9), np.arange(9.0) ** 2
    fit = fit_known_covariance(
        x, tn.Regression(np.transpose([age, 0.3 * age + 7, np.full(9, 0.1)]))
    )
    assert fit.n_parameters == 2 * 60
    assert_allclose(fit.fitted, fit_known_covariance(x, tn.Regression(age)).fitted, atol=1e-10)
    assert np.isnan(fit.mean_model.standard_errors).all()


@pytest.mark.parametrize("kind", MEAN_KINDS)
@pytest.mark.parametrize("null_vector", [[1, 1, 1], [1, -1, 0], [0, 0, 1], [1, 2, 0]])
def test_a_singular_factor_is_the_limit_of_regular_ones(kind, null_vector):
    mean, design, to_terms = build_problem(kind, 5)
    basis = linalg.null_space([null_vector])
    root = basis @ [[1, 0], [0.6, 0.5]]
    first, _, last = PARAMETERS.covariances
    noise = dense.multiply_mode(dense.draw_data(5, (4, 2, 5)), root, 1)
    x = noise + (design @ np.cos(np.arange(design.shape[1]))).reshape(noise.shape)
    fit = fit_known_covariance(
        x, mean, PARAMETERS._replace(covariances=[first, root @ root.T, last])
    )
    regularized = PARAMETERS._replace(
        covariances=[first, root @ root.T + 1e-11 * np.outer(null_vector, null_vector), last]
    )
    coefficients, variance = solve_least_squares(x, design, regularized)
    standard_errors = np.sqrt(np.diag(to_terms @ variance @ to_terms.T).clip(0))
    assert_allclose(fit.fitted.ravel(), design @ coefficients, atol=1e-4)
    assert_allclose(np.ravel(fit.mean_model.standard_errors), standard_errors, atol=1e-4)
    free_count = np.linalg.matrix_rank(variance, tol=1e-7, hermitian=True)
    assert fit.n_parameters == free_count
    assert run_norm_check(fit).expected == 5 * 40 - free_count


@pytest.mark.parametrize("kind", MEAN_KINDS)
@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_the_unit_of_the_data_scales_coefficients_and_errors(kind, unit):
    x, mean = dense.draw_observations(PARAMETERS, 7), build_problem(kind, 7)[0]
    baseline, scaled = (
        tn.fit(x * multiplier, 0, mean, "full").mean_model for multiplier in (1, unit)
    )
    assert_allclose(scaled.coefficients / unit, baseline.coefficients, atol=1e-4)
    assert_allclose(scaled.standard_errors / unit, baseline.standard_errors, rtol=1e-4)


@pytest.mark.parametrize("spec", [tn.Linear, tn.Regression])
@pytest.mark.parametrize("unit_ratio", [1e12, 1e150])
def test_the_unit_of_a_column_scales_only_its_coefficient(spec, unit_ratio):
    x, units = dense.draw_observations(PARAMETERS, 9), np.array([1 / unit_ratio, 1, unit_ratio])
    columns = np.random.default_rng(3).standard_normal((*(SHAPE if spec is tn.Linear else [9]), 3))
    baseline, scaled = (
        fit_known_covariance(x, spec(columns)),
        fit_known_covariance(x, spec(columns * units)),
    )
    assert scaled.n_parameters == baseline.n_parameters
    assert_allclose(scaled.fitted, baseline.fitted, atol=1e-10)
    for name in "coefficients", "standard_errors":
        actual, expected = (getattr(fit.mean_model, name)[-3:].T for fit in (scaled, baseline))
        assert_allclose(actual * units, expected, atol=1e-10)


@pytest.mark.parametrize("kind", ["constant", "additive", "groups", "regression"])
def test_a_large_offset_changes_no_residual(kind):
    x, mean = dense.draw_observations(PARAMETERS, 7), build_problem(kind, 7)[0]
    baseline, shifted = (tn.fit(x + offset, 0, mean, "full") for offset in (0, 1e9))
    assert shifted.converged
    assert_allclose(shifted.residuals, baseline.residuals, atol=1e-3)


def test_slices_in_different_units_keep_the_coefficients():
    x, design = (
        dense.draw_observations(PARAMETERS, 7),
        np.random.default_rng(2).standard_normal((*SHAPE, 3)),
    )
    units = np.array([1e-6, 1, 1e6, 1])[:, None, None]
    baseline = tn.fit(x, 0, tn.Linear(design), "full").mean_model
    scaled = tn.fit(x * units, 0, tn.Linear(design * units[..., None]), "full").mean_model
    assert_allclose(scaled.coefficients, baseline.coefficients, atol=1e-4)


def test_columns_that_differ_only_on_a_slice_in_small_units_are_distinguished():
    x, design = dense.draw_observations(PARAMETERS, 7), np.ones((*SHAPE, 2))
    design[0, ..., 1] = 2
    units = np.array([1e-6, 1, 1e6, 1])[:, None, None]
    baseline = tn.fit(x, 0, tn.Linear(design), "full").mean_model
    scaled = tn.fit(x * units, 0, tn.Linear(design * units[..., None]), "full").mean_model
    assert_allclose(scaled.coefficients, baseline.coefficients, atol=1e-2)


def test_a_very_noisy_slice_is_down_weighted():
    x = np.random.default_rng(0).standard_normal((6, *SHAPE))
    x[:, 2] *= 10
    mean, design, _ = build_problem("one effect", 6)
    fit = tn.fit(x, 0, mean, ["diagonal", "identity", "identity"], tol=1e-13)
    parameters = dense.get_parameters(fit.distribution)
    assert 50 < parameters.covariances[0][2, 2] / parameters.covariances[0][0, 0] < 200
    assert_allclose(
        fit.fitted.ravel(), design @ solve_least_squares(x, design, parameters)[0], atol=1e-6
    )


def test_structured_means_build_no_design():
    """A dense design would take 29 GB."""
    x = np.random.default_rng(0).standard_normal((30_000, 2, 2))
    fit = tn.fit(x, mean=tn.Additive(), covariance="identity")
    assert fit.n_parameters == 30_000 + 3
    assert_allclose(fit.mean_model.effects[0], x.mean(axis=(1, 2)) - x.mean(), atol=1e-12)
    assert fit.mean_model.level == pytest.approx(x.mean())
