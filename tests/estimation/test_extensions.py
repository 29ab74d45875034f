"""`nonseparable=`, against dense calculations and generic optimizers."""

import dense
import numpy as np
import pytest
from nonseparable_data import SHAPE, build_covariance, draw_data
from numpy.testing import assert_allclose
from scipy import optimize, stats

import tensornormal as tn
from tensornormal.estimation.extensions.base import ExtensionTask, ResidualFolds
from tensornormal.estimation.optimizer import OptimizerOptions
from tensornormal.estimation.problem import Problem

KINDS = ["nugget", "two_terms", "cell_variance", "core"]
OPTIONS = [*KINDS, ["nugget", "cell_variance"], ["core", "cell_variance", "two_terms"]]


def get_kind(option):
    return option if isinstance(option, str) else option[0]


def compute_dense_log_densities(fit, data):
    matrix, residuals = fit.distribution.dense_covariance("C"), data - fit.fitted
    log_densities = []
    for row in residuals.reshape(len(data), -1):
        mask = ~np.isnan(row)
        block = matrix[np.ix_(mask, mask)]
        is_normal = np.isinf(fit.df)
        distribution = (
            stats.multivariate_normal(cov=block)
            if is_normal
            else stats.multivariate_t(shape=block, df=fit.df)
        )
        log_densities.append(distribution.logpdf(row[mask]))
    return np.array(log_densities)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("options", [{}, {"family": "t", "df": 6}], ids=["normal", "t"])
@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_scores_match_the_dense_density(option, options, missing_fraction):
    data = draw_data(get_kind(option), 60, missing_fraction=missing_fraction)
    fit = tn.fit(data, 0, nonseparable=option, tol=1e-6, **options)
    expected = compute_dense_log_densities(fit, data)
    assert_allclose(fit.score(data), expected, rtol=1e-9)
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_extension_predicts_its_own_data_better_than_a_separable_fit(kind):
    data = draw_data(kind, 1200)
    training, new = data[:200], data[200:]
    separable, extended = (
        tn.fit(training, 0, nonseparable=option).score(new).mean() for option in (None, kind)
    )
    truth = stats.multivariate_normal(np.full(24, 3), build_covariance(kind))
    best = truth.logpdf(new.reshape(len(new), -1)).mean()
    assert extended - separable > (best - separable) / 3


@pytest.mark.parametrize("kind", ["cell_variance", "core"])
@pytest.mark.parametrize("count", [15, 100])
def test_shrunk_extension_loses_little_on_separable_data(kind, count):
    data = draw_data(None, count + 1000)
    separable, extended = (
        tn.fit(data[:count], 0, nonseparable=option).score(data[count:]).mean()
        for option in (None, kind)
    )
    assert (separable - extended) / 24 < 0.5 / count


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_cell_variances_maximize_the_penalized_dense_likelihood(missing_fraction):
    data = draw_data("cell_variance", 30, (3, 2), missing_fraction=missing_fraction) - 3
    fit = tn.fit(data, 0, "zero", "full", nonseparable="cell_variance", tol=1e-12)
    penalty, rows = fit.record.model.covariance.penalty, data.reshape(len(data), -1)
    patterns = np.unique(~np.isnan(rows), axis=0)

    def build_matrix(parameters):
        first, second, log_scales = np.split(parameters, [9, 13])
        root = np.kron(first.reshape(3, 3), second.reshape(2, 2)) * np.exp(log_scales)[:, None]
        return root @ root.T

    def compute_loss(parameters):
        matrix, loss = build_matrix(parameters), penalty * len(rows) * (parameters[13:] ** 2).sum()
        for mask in patterns:
            values = rows[(~np.isnan(rows) == mask).all(axis=1)][:, mask]
            block = matrix[np.ix_(mask, mask)]
            loss += len(values) * np.linalg.slogdet(block).logabsdet
            loss += np.vdot(values.T, np.linalg.solve(block, values.T))
        return loss

    start = np.concat([np.eye(3), np.eye(2), np.zeros(6)], axis=None)
    expected = build_matrix(optimize.minimize(compute_loss, start).x)
    assert_allclose(fit.distribution.dense_covariance("C"), expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize("count", [12, 40])
def test_core_maximizes_the_dense_cross_validated_likelihood(count):
    data, groups = draw_data("core", count), np.arange(count) % 2
    base, fit = (tn.fit(data, 0, tn.Groups(groups), nonseparable=each) for each in (None, "core"))
    task = ExtensionTask(Problem(data), OptimizerOptions())
    root = np.linalg.cholesky(base.distribution.dense_covariance("C"))
    whitened = np.linalg.solve(root, base.residuals.reshape(count, -1).T).T

    def decompose(rows):
        eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows / len(rows))
        return np.where(eigenvalues > 1e-7, eigenvalues, 0), eigenvectors

    eigenvalues, squares = [], []
    for rows in ResidualFolds.from_model(base.record.model, task, 10).rows:
        is_training = ~np.isin(np.arange(count), rows)
        means = np.array([whitened[is_training & (groups == each)].mean(axis=0) for each in (0, 1)])
        values, vectors = decompose((whitened - means[groups])[is_training])
        eigenvalues += [values] * len(rows)
        squares += [*((whitened - means[groups])[rows] @ vectors) ** 2]
    eigenvalues, squares = np.array(eigenvalues), np.array(squares) / np.mean(squares)

    def compute_loss(parameters):
        variances = parameters[0] + parameters[1] * eigenvalues ** parameters[2]
        return (np.log(variances) + squares / variances).mean()

    bounds = [(1e-3, 5), (0, 5), (0.1, 2)]
    optimum = optimize.minimize(compute_loss, [1, 1, 1], bounds=bounds, tol=1e-14)
    core = fit.record.model.covariance
    assert compute_loss([core.floor, core.slope, core.exponent]) < optimum.fun + 1e-7
    values, vectors = decompose(whitened)
    expected = root @ vectors * (core.floor + core.slope * values**core.exponent)
    assert_allclose(
        fit.distribution.dense_covariance("C"), expected @ (root @ vectors).T, atol=1e-7
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("kind", ["cell_variance", "core"])
def test_fit_is_equivariant_to_units_and_the_order_of_observations(kind, missing_fraction):
    data = draw_data(kind, 40, missing_fraction=missing_fraction)
    units = np.array([1e-6, 1, 5, 1e6])[:, None, None] * np.ones(SHAPE)
    order = np.random.default_rng(0).permutation(len(data))
    first, second = (
        tn.fit(each, 0, covariance="full", nonseparable=kind, tol=1e-12).distribution
        for each in (data, data[order] * units)
    )
    rescaled = second.dense_covariance("C") / np.outer(units, units)
    assert_allclose(rescaled, first.dense_covariance("C"), atol=2e-3)


MEANS = {
    "zero": "zero",
    "constant": "constant",
    "groups": tn.Groups(np.arange(40) // 10),
    "regression": tn.Regression(np.linspace(0, 1, 40)),
    "additive": tn.Additive(),
    "linear": tn.Linear(np.stack([np.ones(SHAPE), np.arange(24.0).reshape(SHAPE)], -1)),
    "cp": tn.CP(1),
    "tucker": tn.Tucker(1),
}


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("kind", KINDS)
def test_extension_works_with_every_mean(kind, mean):
    data = draw_data(kind, 40) - 3 * (mean == "zero")
    separable, fit = (tn.fit(data, 0, MEANS[mean], nonseparable=each) for each in (None, kind))
    assert fit.converged
    assert fit.log_likelihood > separable.log_likelihood
    assert fit.log_likelihood == pytest.approx(compute_dense_log_densities(fit, data).sum())
    assert fit.n_parameters > separable.n_parameters


@pytest.mark.parametrize("kind", KINDS)
def test_null_directions_and_constant_slices_are_kept(kind):
    data = draw_data(kind, 80, (4, 3, 4))
    data -= data.mean(axis=1, keepdims=True)
    data[..., 0] = 7
    fit = tn.fit(data, 0, nonseparable=kind, tol=1e-7)
    matrix = fit.distribution.dense_covariance("C")
    assert np.linalg.matrix_rank(matrix, 1e-9) == 27
    expected = stats.multivariate_normal(cov=matrix, allow_singular=True)
    assert_allclose(fit.score(data), expected.logpdf(fit.residuals.reshape(80, -1)), rtol=1e-7)
    assert fit.log_likelihood > tn.fit(data, 0).log_likelihood


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_distribution_matches_its_dense_covariance(option, tmp_path):
    data = draw_data(get_kind(option), 60)
    tn.fit(data, 0, nonseparable=option, tol=1e-6).save(tmp_path / "saved.tnfit")
    fit = tn.load(tmp_path / "saved.tnfit")
    distribution, matrix = fit.distribution, fit.distribution.dense_covariance("C")
    assert fit.score(data).sum() == pytest.approx(fit.log_likelihood)
    assert {*distribution.nonseparable} == {*np.atleast_1d(option)}
    assert all(name in str(fit) for name in distribution.nonseparable)
    assert_allclose(distribution.variances.ravel(), matrix.diagonal())
    indices = np.arange(24).reshape(SHAPE).ravel("F")
    assert_allclose(distribution.dense_covariance(), matrix[np.ix_(indices, indices)])
    whitened = distribution.whiten(data)
    assert_allclose((whitened**2).sum((1, 2, 3)), distribution.mahalanobis_squared(data))
    assert_allclose(distribution.colorize(whitened), data)
    draws = distribution.sample(20_000, 0).reshape(-1, 24)
    deviations = np.sqrt(matrix.diagonal())
    assert abs((np.cov(draws.T) - matrix) / np.outer(deviations, deviations)).max() < 0.05
    incomplete = data[0].copy()
    incomplete[0] = np.nan
    gain = np.linalg.solve(matrix[6:, 6:], matrix[6:, :6]).T
    expected = distribution.mean[0].ravel() + gain @ (data[0] - distribution.mean)[1:].ravel()
    conditional = distribution.condition(incomplete)
    assert_allclose(conditional.mean[0].ravel(), expected, rtol=1e-8)
    variances = (matrix[:6, :6] - gain @ matrix[6:, :6]).diagonal()
    assert_allclose(conditional.std[0].ravel() ** 2, variances, rtol=1e-8)


def test_factors_are_only_given_as_terms():
    distribution = tn.fit(draw_data("nugget", 60), 0, nonseparable="nugget").distribution
    with pytest.raises(tn.InputError, match=r"not one Kronecker product \(nugget\).*terms"):
        distribution.covariances  # noqa: B018
    terms = [dense.build_covariance(dense.get_parameters(term)) for term in distribution.terms]
    assert_allclose(sum(terms), distribution.dense_covariance(), atol=1e-10)
    assert distribution.scale == distribution.terms[0].scale


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_and_imputations_are_finite(kind):
    data = draw_data(kind, 60)
    fit = tn.fit(data, 0, nonseparable=kind, tol=1e-6)
    table = fit.confidence_intervals(n_simulations=19)
    assert (table.lower <= table.upper).all()
    assert (table.lower < table.upper).mean() > 0.9
    new = draw_data(kind, 260, missing_fraction=0.2)[60:]
    lower, upper = fit.impute(new).interval(0.95)
    truth, mask = draw_data(kind, 260)[60:], np.isnan(new)
    assert 0.9 < ((lower < truth) & (truth < upper))[mask].mean() < 0.99


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (draw_data(None, 20), {"nonseparable": "nuget"}, "Unknown nonseparable value 'nuget'"),
        (draw_data(None, 20), {"nonseparable": True}, "Unknown nonseparable value True"),
        (draw_data(None, 20), {"nonseparable": KINDS[:2]}, "cannot combine nugget and two_terms"),
        (draw_data(None, 4), {"nonseparable": "core"}, "needs 5 or more observations"),
        (draw_data(None, 1), {"nonseparable": "cell_variance", "mean": "zero"}, "sample_dim"),
        (draw_data(None, 20, (5,)), {"nonseparable": "cell_variance"}, "adds nothing"),
        (draw_data(None, 20, (5,)), {"nonseparable": "nugget"}, "two or more modes"),
        (
            draw_data(None, 20),
            {"nonseparable": "core", "covariance": "ar1", "scale": 1},
            "cannot be fixed",
        ),
    ],
)
def test_undetermined_extension_is_refused(data, options, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(data, 0, **options)
