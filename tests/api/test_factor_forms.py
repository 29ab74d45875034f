"""A vector or a number as a known factor, and Tucker ranks for some modes only."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from tensorly.decomposition import partial_tucker
from tensorly.tenalg import multi_mode_dot

import tensornormal as tn

X, VARIANCES = dense.draw_data(20, (3, 4)), np.array([1.0, 0.2, 30.0])


@pytest.mark.parametrize("factors", [[[1, 2, 3], 2], (0.5, np.arange(1.0, 5)), [2.0, np.eye(4)]])
def test_factors_are_read_as_scipy_reads_them(factors):
    distribution, expected = tn.TensorNormal(X[0], factors), stats.matrix_normal(X[0], *factors)
    assert_allclose(distribution.logpdf(X), expected.logpdf(X))
    assert_allclose(distribution.covariances[0], expected.rowcov)
    assert_allclose(distribution.covariances[1], expected.colcov)


@pytest.mark.parametrize("variances", [VARIANCES, np.array([2.0, 0.0, 3.0])])
def test_a_distribution_treats_a_vector_as_a_diagonal_matrix(variances):
    forms = [variances, 2], [np.diag(variances), 2 * np.eye(4)]
    actual, expected = (tn.TensorNormal(X[0], factors) for factors in forms)
    x = expected.sample(5, rng=0)
    assert_allclose(actual.sample(5, rng=0), x)
    x[0, 0, 1] = np.nan
    assert_allclose(actual.whiten(x), expected.whiten(x), atol=1e-12)
    assert_allclose(actual.gradient(x).covariances[0], expected.gradient(x).covariances[0])
    assert_allclose(actual.condition(x).std, expected.condition(x).std)
    assert actual.kl_divergence(expected) == pytest.approx(0, abs=1e-12)
    assert_allclose(*(tn.TensorT(X[0], factors, df=3).logpdf(x) for factors in forms))


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize(
    "options", [{}, {"family": "t", "df": 4}, {"mean": tn.CP(1)}, {"mean": tn.Additive()}]
)
def test_a_fit_treats_a_vector_as_a_diagonal_matrix(options, missing_fraction):
    x = np.where(np.random.default_rng(0).random(X.shape) < missing_fraction, np.nan, X)
    actual, expected = (
        tn.fit(x, 0, covariance=[factor, "full"], **options)
        for factor in (VARIANCES, np.diag(VARIANCES))
    )
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    assert actual.n_parameters == expected.n_parameters
    assert_allclose(actual.distribution.covariances[0], expected.distribution.covariances[0])
    tables = [tn.diagnose(fit, n_simulations=9).table for fit in (actual, expected)]
    assert_allclose(tables[0].statistic, tables[1].statistic, rtol=1e-2)


def test_a_known_vector_is_nested_in_an_estimated_diagonal():
    fits = {
        name: tn.fit(X, 0, covariance=[factor, 1])
        for name, factor in [("known", VARIANCES), ("estimated", "diagonal")]
    }
    assert tn.compare(fits, 19).tested_against["estimated"] == "known"


@pytest.mark.parametrize(
    ("shape", "covariance", "matrices"),
    [
        ((3, 3), 2.0, [2 * np.eye(3)] * 2),
        ((3, 3), [2.0, 3], [2 * np.eye(3), 3 * np.eye(3)]),
        ((3, 3), VARIANCES, [np.diag(VARIANCES)] * 2),
        ((3, 2), [[1, 2, 3], [4, 5]], [np.diag([1, 2, 3]), np.diag([4, 5])]),
        ((2, 2), [[2, 1], [1, 2]], [np.eye(2) + 1] * 2),
        ((3,), [1, 2, 3], [np.diag([1, 2, 3])]),
    ],
)
def test_one_entry_is_distinguished_from_one_for_each_mode(shape, covariance, matrices):
    x = dense.draw_data(10, shape)
    expected = tn.TensorNormal(np.zeros(shape), matrices).logpdf(x).sum()
    assert tn.fit(x, 0, "zero", covariance, scale=1).log_likelihood == pytest.approx(expected)


def test_a_long_vector_needs_no_matrix():
    rng = np.random.default_rng(0)
    variances = rng.uniform(1, 4, 200_000)
    distribution = tn.TensorNormal(np.zeros((200_000, 2)), [variances, 1])
    x = distribution.sample(2, rng)
    expected = stats.norm(0, np.sqrt(variances)[:, None]).logpdf(x).sum()
    assert distribution.logpdf(x).sum() == pytest.approx(expected)
    assert tn.fit(x, 0, "zero", [variances, 1], scale=1).log_likelihood == pytest.approx(expected)


def test_pytorch_differentiates_a_vector_and_a_number():
    torch = pytest.importorskip("torch")
    factors = [torch.tensor(value, requires_grad=True) for value in (VARIANCES, np.array(2.0))]
    tn.TensorNormal(X[0], factors).logpdf(X).sum().backward()
    expected = tn.TensorNormal(X[0], [VARIANCES, 2]).gradient(X).covariances
    assert_allclose(factors[0].grad, expected[0].diagonal())
    assert_allclose(factors[1].grad, expected[1].trace())


@pytest.mark.parametrize("factor", [[1, 2], [1], [1, -1, 2], [1, np.nan, 2], 0, -1, True])
def test_bad_variances_are_rejected_with_the_mode_named(factor):
    with pytest.raises(tn.InputError, match="mode 0"):
        tn.TensorNormal(X[0], [factor, 1])
    with pytest.raises(tn.InputError, match="mode 0"):
        tn.fit(X, 0, covariance={0: factor})


def test_one_matrix_is_not_read_as_a_vector_for_each_mode():
    with pytest.raises(tn.InputError, match="each mode"):
        tn.TensorNormal(np.zeros((2, 2)), np.eye(2) + 1)


@pytest.mark.parametrize(
    ("ranks", "core_shape"),
    [
        ({1: 2, 2: 3}, (6, 2, 3)),
        ([None, 2, 3], (6, 2, 3)),
        ({2: 1}, (5, 5, 1)),
        ({0: 2}, (2, 5, 4)),
    ],
)
def test_tucker_modes_without_a_rank_are_not_compressed(ranks, core_shape):
    x = dense.draw_data(30, (5, 4))
    fit = tn.fit(x, mean=tn.Tucker(ranks), covariance="identity", tol=1e-12)
    pairs = ranks.items() if isinstance(ranks, dict) else enumerate(ranks)
    rank_by_mode = {mode: rank for mode, rank in pairs if rank}
    (core, factors), _ = partial_tucker(x, [*rank_by_mode.values()], [*rank_by_mode], tol=1e-12)
    assert fit.mean_model.core.shape == core_shape
    assert_allclose(fit.fitted, multi_mode_dot(core, factors, [*rank_by_mode]), atol=1e-3)


def test_an_impossible_explicit_tucker_rank_is_rejected():
    with pytest.raises(tn.InputError, match=r"mode 0 is 13.*at most 12"):
        tn.fit(X, mean=tn.Tucker({0: 13}))
