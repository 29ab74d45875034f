"""The nugget and two-term covariances, against dense matrices and a generic optimizer."""

from dataclasses import replace
from functools import reduce

import dask.array as da
import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, signal, stats

import tensornormal as tn
from tensornormal.covariance.nonseparable.two_terms import MAX_SLICE_COUNT, Nugget, TwoTerms
from tensornormal.estimation.optimizer import OptimizerOptions, Status
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit
from tensornormal.inference.bootstrap import BootstrapDesign

EXTENSIONS = [Nugget, TwoTerms]
OPTIONS = OptimizerOptions(1e-10)


def draw_term(count, matrices, rng):
    noise = rng.standard_normal((count, *map(len, matrices)))
    for mode, matrix in enumerate(matrices):
        noise = dense.multiply_mode(noise, np.linalg.cholesky(matrix), mode)
    return noise


def draw_data(count, shape, rho=0.0, weight=0.7, seed=0):
    """Return a correlated term, plus `weight` times one with the correlation `rho`."""
    rng = np.random.default_rng(seed)
    first, second = ([dense.build_ar1(size, each) for size in shape] for each in (0.8, rho))
    return draw_term(count, first, rng) + weight**0.5 * draw_term(count, second, rng)


def create_start(extension, data, covariance="full", **options):
    model = tn.fit(data, 0, covariance=covariance, **options).record.model
    return replace(model, covariance=extension.extend(model.covariance, len(data)))


def fit_extension(extension, data, covariance="full", **options):
    start = create_start(extension, data, covariance, **options)
    return repeat_fit(create_problem(data), start, OPTIONS)


def build_matrix(covariance):
    """Form the sum of the terms' Kronecker products, with cells in C order."""
    return sum(
        term.scale * reduce(np.kron, [factor.build_matrix() for factor in term.factors])
        for term in covariance.list_terms()
    )


def compute_log_likelihood(matrix, residuals, df=np.inf):
    """Return the log-likelihood per dimension, on the support of the observed cells."""
    total = dimension_count = 0
    rows = residuals.reshape(len(residuals), -1)
    for mask in np.unique(~np.isnan(rows), axis=0):
        block = matrix[np.ix_(mask, mask)]
        basis = linalg.orth(block, rcond=1e-11)
        values = rows[(~np.isnan(rows) == mask).all(axis=1)][:, mask] @ basis
        total += np.sum(stats.multivariate_t.logpdf(values, shape=basis.T @ block @ basis, df=df))
        dimension_count += values.size
    return total / dimension_count


def assert_dense_maximum(result, data):
    """Assert that the likelihood is the dense one, and that no nearby covariance is better."""
    model = result.model
    covariance, residuals = model.covariance, data - model.mean.get_values()
    df = model.family.df if model.family.is_heavy_tailed else np.inf
    maximum = compute_log_likelihood(build_matrix(covariance), residuals, df)
    assert result.status == Status.CONVERGED
    assert result.log_likelihood == pytest.approx(maximum, abs=1e-8)
    size = len(covariance.to_vector(covariance))
    for direction in np.random.default_rng(0).standard_normal((2, size)):
        for step in (-1e-4, 1e-4):
            moved = build_matrix(covariance.from_vector(step * direction))
            assert compute_log_likelihood(moved, residuals, df) < maximum + 1e-9


def hide_cells(data, fraction):
    return np.where(np.random.default_rng(1).random(data.shape) < fraction, np.nan, data)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 2)])
def test_fit_matches_a_generic_optimizer(extension, shape):
    data = draw_data(150, shape, -0.5 * (extension is TwoTerms))
    rows = (data - data.mean(axis=0)).reshape(len(data), -1)
    scatter, ends = rows.T @ rows / len(rows), np.cumsum([size**2 for size in shape * 2])

    def compute_loss(vector):
        segments = np.split(vector, ends[:-1])
        roots = [each.reshape(size, size) for each, size in zip(segments, shape * 2, strict=True)]
        first, second = roots[: len(shape)], roots[len(shape) :]
        if extension is Nugget:
            second = [np.diag(root.diagonal()) for root in second]
        matrix = sum(reduce(np.kron, [root @ root.T for root in term]) for term in (first, second))
        loss = np.linalg.slogdet(matrix).logabsdet + np.linalg.solve(matrix, scatter).trace()
        return (loss / len(matrix) + np.log(2 * np.pi)) / 2

    roots = [np.linalg.cholesky(dense.build_ar1(size, rho)) for rho in (0.8, 0) for size in shape]
    expected = optimize.minimize(compute_loss, np.concat(roots, axis=None), tol=1e-6)
    assert fit_extension(extension, data).log_likelihood == pytest.approx(-expected.fun, abs=1e-8)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(
    "structures", [["full", "ar1", "diagonal"], ["identity", "full", "exchangeable"]]
)
def test_mixed_structures_reach_a_dense_maximum(extension, structures, missing_fraction):
    data = hide_cells(draw_data(60, (2, 4, 3), -0.4), missing_fraction)
    result = fit_extension(extension, data, structures)
    assert_dense_maximum(result, data)
    assert [factor.name for factor in result.model.covariance.separable_part.factors] == structures


@pytest.mark.parametrize("missing_fraction", [0, 0.05])
@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("relation", ["sum", "constant slice"])
def test_singular_factor_keeps_its_support(extension, relation, missing_fraction):
    data = draw_data(100, (5, 3), -0.4 * (extension is TwoTerms))
    data -= data.mean(axis=1, keepdims=True) if relation == "sum" else data * np.eye(5)[:, [1]]
    data = hide_cells(data, missing_fraction)
    result = fit_extension(extension, data)
    assert result.model.covariance.ranks == (4, 3)
    assert_dense_maximum(result, data)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_t_family_reaches_a_dense_maximum(extension):
    data = draw_data(150, (3, 4), -0.4)
    data /= np.sqrt(np.random.default_rng(2).chisquare(5, (len(data), 1, 1)) / 5)
    assert_dense_maximum(fit_extension(extension, data, family="t"), data)


@pytest.mark.parametrize("mean", ["constant", tn.Additive([0, 1]), tn.CP(1), tn.Tucker([1, 1])])
def test_mean_is_the_generalized_least_squares_estimate(mean):
    data = draw_data(40, (4, 6), weight=0.1) + np.outer([1, 2, 3, 4], np.linspace(1, 2, 6))
    result = fit_extension(Nugget, data, mean=mean)
    assert_dense_maximum(result, data)
    fitted, rng = result.model.mean, np.random.default_rng(0)
    matrix = build_matrix(result.model.covariance)
    for _ in range(3):
        directions = [rng.standard_normal(np.shape(each)) for each in fitted.get_parameters()]
        for step in (-1e-4, 1e-4):
            pairs = zip(fitted.get_parameters(), directions, strict=True)
            values = fitted.with_parameters([x + step * y for x, y in pairs]).get_values()
            assert compute_log_likelihood(matrix, data - values) < result.log_likelihood + 1e-9


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_one_tensor_reaches_a_dense_maximum(extension, missing_fraction):
    data = hide_cells(draw_data(1, (30, 8), -0.4), missing_fraction)
    assert_dense_maximum(fit_extension(extension, data, "ar1", mean="constant"), data)


@pytest.mark.parametrize(
    ("extension", "count", "structures", "expected"),
    [
        (Nugget, 1, ["diagonal", "full"], ["known", "diagonal"]),
        (TwoTerms, 1, ["diagonal", "full"], ["known", "diagonal"]),
        (TwoTerms, 43, "full", ["diagonal", "diagonal"]),
        (TwoTerms, 44, "full", ["full", "full"]),
    ],
)
def test_second_term_is_simpler_where_the_likelihood_would_be_unbounded(
    extension, count, structures, expected
):
    start = create_start(extension, draw_data(count, (40, 5)), structures, mean="zero").covariance
    assert [pair.factors[1].name for pair in start.pairs] == expected


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_chunks_give_the_same_fit(extension):
    data = draw_data(80, (3, 4), -0.4)
    start = create_start(extension, data, mean="constant")
    problem = type(create_problem(data))(da.from_array(data, (40, -1, -1)))
    expected = repeat_fit(create_problem(data), start, OPTIONS).log_likelihood
    assert repeat_fit(problem, start, OPTIONS).log_likelihood == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("structure", ["full", "ar1"])
@pytest.mark.parametrize("seed", range(3))
def test_zero_nugget_converges_quickly(structure, seed):
    data = draw_data(100, (6, 8), weight=0.0, seed=seed)
    separable = tn.fit(data, 0, covariance=structure).log_likelihood / data.size
    result = fit_extension(Nugget, data, structure)
    assert result.status == Status.CONVERGED
    assert result.sweep_count < 40
    assert separable - 1e-9 < result.log_likelihood < separable + 0.005


def test_shrunk_factor_without_a_nugget_stays_near_the_separable_fit():
    data = draw_data(30, (6, 8), weight=0.0)
    start = create_start(Nugget, data, ["shrunk", "ar1"])
    result = repeat_fit(create_problem(data), start, OPTIONS)
    separable = tn.fit(data, 0, covariance=["shrunk", "ar1"]).log_likelihood / data.size
    assert result.status == Status.CONVERGED
    assert result.log_likelihood == pytest.approx(separable, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_shrunk_second_term_of_separable_data_stays_near_the_separable_fit(seed):
    noise = np.random.default_rng(seed).standard_normal((80, 8, 4))
    noise = signal.lfilter([0.8], [1, -0.6], noise, axis=1)
    data, structures = noise + 0.5 * noise.mean(axis=2, keepdims=True), ["ar1", "shrunk"]
    separable = tn.fit(data, 0, covariance=structures)
    fit = tn.fit(data, 0, covariance=structures, nonseparable="two_terms", tol=1e-6)
    assert fit.converged
    assert 0 < fit.log_likelihood - separable.log_likelihood < 0.005 * data.size
    matrices = [each.distribution.dense_covariance() for each in (fit, separable)]
    assert_allclose(*matrices, atol=0.15)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_constant_cell_is_degenerate(extension):
    data = draw_data(100, (3, 4), weight=2.0)
    data[:, 0, 0] = 0
    assert fit_extension(extension, data).status == Status.DEGENERATE


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_fit_is_invariant_to_units_and_the_order_of_slices(extension):
    data, order = draw_data(100, (4, 3), -0.4), [2, 0, 3, 1]
    units = np.outer([1e-6, 1, 1e3, 1e5], [1e4, 1, 1e-2])
    transformed = (data * units)[:, order]
    result, other = (fit_extension(extension, each) for each in (data, transformed))
    expected = result.log_likelihood - np.log(units).mean()
    assert other.log_likelihood == pytest.approx(expected, abs=1e-8)
    standardized = result.model.covariance.standardize(data)[:, order]
    assert_allclose(other.model.covariance.standardize(transformed), standardized, atol=1e-3)


@pytest.mark.parametrize(
    ("extension", "structures"),
    [
        (Nugget, ["full", "full"]),
        (Nugget, ["full", "diagonal"]),
        (Nugget, ["exchangeable", "diagonal"]),
        (TwoTerms, ["full", "full"]),
        (TwoTerms, ["full", "ar1"]),
        (TwoTerms, ["full", "exchangeable", "identity"]),
        (TwoTerms, ["full", "full", "full"]),
    ],
)
def test_parameter_count_is_the_dimension_of_the_model(extension, structures):
    start = create_start(extension, draw_data(30, (4, 5, 2)[: len(structures)]), structures)
    size = len(start.covariance.to_vector(start.covariance))
    covariance = start.covariance.from_vector(0.01 * np.random.default_rng(0).standard_normal(size))
    differences = [
        (build_matrix(covariance.from_vector(shift)) - build_matrix(covariance.from_vector(-shift)))
        for shift in 1e-5 * np.eye(size)
    ]
    jacobian = np.reshape(differences, (size, -1))
    assert covariance.parameter_count + 1 == np.linalg.matrix_rank(jacobian, rtol=1e-7)


@pytest.mark.parametrize(
    ("extension", "structures"), [(Nugget, "full"), (TwoTerms, "full"), (TwoTerms, "ar1")]
)
def test_batch_refit_gives_the_parameters_of_separate_fits(extension, structures):
    batch = np.stack([draw_data(400, (3, 4), -0.4, seed=seed) for seed in range(2)])
    start = fit_extension(extension, batch[0], structures).model
    refits = BootstrapDesign(start, 400).refit(batch, start).model.covariance
    expected = repeat_fit(create_problem(batch[1]), start, OPTIONS).model.covariance
    for actual, parameter in zip(refits.list_parameters(), expected.list_parameters(), strict=True):
        assert_allclose(actual.values[1], parameter.values, atol=0.02)


def test_nesting_follows_the_structures():
    data = draw_data(30, (3, 4))
    separable, ar1 = (tn.fit(data, 0, covariance=name) for name in ("full", "ar1"))
    separable, ar1 = separable.record.model.covariance, ar1.record.model.covariance
    models = [ar1, Nugget.extend(ar1), Nugget.extend(separable), TwoTerms.extend(separable)]
    for index, larger in enumerate(models):
        assert [larger.contains_model(model) for model in models] == [
            other <= index for other in range(len(models))
        ]
    assert not Nugget.extend(ar1).contains_model(separable)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(
    ("shape", "structures", "reason"),
    [
        ((4,), "full", "two or more modes"),
        ((4, 1), "full", "two or more modes"),
        ((3, 4), "diagonal", "needs a correlated mode"),
        ((3, 4), ["identity", "full"], "one mode only"),
        ((MAX_SLICE_COUNT, 2), "ar1", "the limit is"),
    ],
)
def test_undetermined_structure_is_refused(extension, shape, structures, reason):
    data = np.random.default_rng(0).standard_normal((20, *shape))
    with pytest.raises(tn.InputError, match=reason):
        create_start(extension, data, structures)
