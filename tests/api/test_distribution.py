"""The distribution against the dense Gaussian and SciPy."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tensornormal as tn

SHAPES = [(4,), (3, 5), (4, 2, 3), (2, 3, 4, 2), (2, 3, 2, 2, 3), (1,), (1, 3), (3, 1), (1, 3, 1)]


@pytest.fixture(params=SHAPES, ids=str)
def case(request):
    parameters = dense.draw_parameters(request.param)
    return parameters, tn.TensorNormal(*parameters), dense.draw_data(6, request.param, seed=5)


def test_parameters_are_returned_unchanged(case):
    parameters, distribution, _ = case
    assert (distribution.shape, distribution.scale) == (parameters.mean.shape, parameters.scale)
    assert_array_equal(distribution.mean, parameters.mean)
    for actual, expected in zip(distribution.covariances, parameters.covariances, strict=True):
        assert_array_equal(actual, expected)


def test_density_and_squared_norm(case):
    parameters, distribution, x = case
    assert_allclose(distribution.logpdf(x), dense.compute_log_densities(parameters, x), rtol=1e-10)
    assert_allclose(
        distribution.mahalanobis_squared(x), dense.compute_squared_norms(parameters, x), rtol=1e-10
    )


@pytest.mark.parametrize("shape", [(4, 3), (2, 5, 3), (25, 7, 3)])
def test_density_of_many_observations_with_short_last_modes(shape):
    parameters, x = dense.draw_parameters(shape), dense.draw_data(1200, shape)
    x[7, 0] = np.nan
    distribution = tn.TensorNormal(*parameters)
    expected = dense.compute_log_densities(parameters, x[:7])
    assert_allclose(distribution.logpdf(x[8:]), distribution.logpdf(x)[8:], rtol=1e-10)
    assert_allclose(distribution.logpdf(np.nan_to_num(x))[:7], expected, rtol=1e-10)
    assert_allclose(distribution.logpdf(x)[7], distribution.logpdf(x[7]), rtol=1e-10)


def test_whitening_uses_the_symmetric_root_and_colorize_undoes_it(case):
    parameters, distribution, x = case
    assert_allclose(distribution.whiten(x), dense.whiten_observations(parameters, x), atol=1e-9)
    assert_allclose(distribution.colorize(dense.whiten_observations(parameters, x)), x, atol=1e-9)


def test_leading_axes_are_kept(case):
    parameters, distribution, x = case
    batch = x.reshape(2, 3, *distribution.shape)
    assert_allclose(
        distribution.logpdf(batch), dense.compute_log_densities(parameters, x).reshape(2, 3)
    )
    assert distribution.whiten(batch).shape == batch.shape
    assert np.shape(distribution.logpdf(x[0])) == ()
    assert distribution.logpdf(x[0]) == pytest.approx(dense.compute_log_densities(parameters, x)[0])
    assert distribution.logpdf(x[:1]).shape == (1,)
    assert distribution.sample(1, rng=0).shape == (1, *distribution.shape)


def test_a_linear_map_of_one_mode_shifts_the_log_density_by_its_jacobian(case):
    parameters, distribution, x = case
    for mode, size in enumerate(distribution.shape):
        matrix = np.random.default_rng(mode).standard_normal((size, size)) + 3 * np.eye(size)
        factors = [
            matrix @ factor @ matrix.T if index == mode else factor
            for index, factor in enumerate(parameters.covariances)
        ]
        mapped = tn.TensorNormal(
            dense.multiply_mode(parameters.mean[None], matrix, mode)[0], factors, parameters.scale
        )
        jacobian = parameters.mean.size / size * np.linalg.slogdet(matrix).logabsdet
        assert_allclose(
            mapped.logpdf(dense.multiply_mode(x, matrix, mode)), distribution.logpdf(x) - jacobian
        )


def test_scatter_does_not_depend_on_its_own_factor(case):
    parameters, distribution, x = case
    for mode, size in enumerate(distribution.shape):
        factors = [
            5 * np.eye(size) if index == mode else factor
            for index, factor in enumerate(parameters.covariances)
        ]
        for model in distribution, tn.TensorNormal(parameters.mean, factors, parameters.scale):
            assert_allclose(
                model.scatter(x, mode), dense.compute_scatter(parameters, x, mode), rtol=1e-8
            )


@pytest.mark.parametrize("normalized", [False, True])
def test_gradient_matches_finite_differences(case, normalized):
    _, distribution, x = case
    distribution = distribution.normalized() if normalized else distribution
    parameters, gradient, rng = (
        dense.get_parameters(distribution),
        distribution.gradient(x),
        np.random.default_rng(2),
    )

    def approximate_derivative(perturb):
        forward, backward = (
            dense.compute_log_densities(perturb(step), x).sum() for step in (1e-5, -1e-5)
        )
        return pytest.approx((forward - backward) / 2e-5, rel=1e-5, abs=1e-4)

    shift = rng.standard_normal(distribution.shape)
    assert (gradient.mean * shift).sum() == approximate_derivative(
        lambda step: parameters._replace(mean=parameters.mean + step * shift)
    )
    assert gradient.scale * parameters.scale == approximate_derivative(
        lambda step: parameters._replace(scale=parameters.scale * (1 + step))
    )
    for mode, size in enumerate(distribution.shape):
        direction = rng.standard_normal((size, size))
        direction += direction.T

        def perturb(step, mode=mode, direction=direction):
            factors = [
                factor + step * direction if index == mode else factor
                for index, factor in enumerate(parameters.covariances)
            ]
            return parameters._replace(covariances=factors)

        assert (gradient.covariances[mode] * direction).sum() == approximate_derivative(perturb)


def test_gradient_in_a_factor_has_its_closed_form_and_vanishes_at_the_update(case):
    parameters, distribution, x = case
    for mode, size in enumerate(distribution.shape):
        scatter, fiber_count = dense.compute_scatter(parameters, x, mode), x.size / size
        precision = np.linalg.inv(parameters.covariances[mode])
        expected = (precision @ scatter @ precision - fiber_count * precision) / 2
        assert_allclose(distribution.gradient(x).covariances[mode], expected, rtol=1e-8)
        factors = [
            scatter / fiber_count if index == mode else factor
            for index, factor in enumerate(parameters.covariances)
        ]
        updated = tn.TensorNormal(parameters.mean, factors, parameters.scale)
        assert_allclose(updated.gradient(x).covariances[mode], 0, atol=1e-8)


def test_the_density_is_invariant_to_moving_scale_between_factors(case):
    parameters, distribution, x = case
    weights = 30.0 ** np.arange(1, len(distribution.shape) + 1)
    factors = [
        factor * weight for factor, weight in zip(parameters.covariances, weights, strict=True)
    ]
    rescaled = tn.TensorNormal(parameters.mean, factors, parameters.scale / weights.prod())
    assert_allclose(rescaled.logpdf(x), distribution.logpdf(x))
    assert_allclose(rescaled.whiten(x), distribution.whiten(x), atol=1e-10)
    inflated = tn.TensorNormal(parameters.mean, parameters.covariances, 7 * parameters.scale)
    assert_allclose(inflated.mahalanobis_squared(x), distribution.mahalanobis_squared(x) / 7)


def test_dense_covariance_in_both_orders(case):
    parameters, distribution, _ = case
    assert_allclose(distribution.dense_covariance(), dense.build_covariance(parameters))
    assert_allclose(
        distribution.dense_covariance("C"),
        parameters.scale * dense.compute_kronecker_product(parameters.covariances[::-1]),
    )


def test_normalized_is_the_same_distribution_with_unit_mean_variances(case):
    parameters, distribution, x = case
    normalized = distribution.normalized()
    assert_allclose([factor.trace() for factor in normalized.covariances], distribution.shape)
    assert_allclose(
        dense.build_covariance(dense.get_parameters(normalized)), dense.build_covariance(parameters)
    )
    assert_allclose(normalized.logpdf(x), dense.compute_log_densities(parameters, x))
    assert_allclose(
        normalized.scatter(x, 0), dense.compute_scatter(dense.get_parameters(normalized), x, 0)
    )


def test_entropy_and_divergence(case):
    parameters, distribution, _ = case
    other = dense.draw_parameters(distribution.shape, seed=9)._replace(scale=0.6)
    expected = stats.multivariate_normal(cov=dense.build_covariance(parameters)).entropy()
    assert distribution.entropy() == pytest.approx(expected)
    assert distribution.kl_divergence(tn.TensorNormal(*other)) == pytest.approx(
        dense.compute_kl_divergence(parameters, other)
    )
    assert distribution.kl_divergence(distribution.normalized()) == pytest.approx(0, abs=1e-10)


def test_vectors_match_scipy():
    parameters, x = dense.draw_parameters((5,)), dense.draw_data(7, (5,))
    expected = stats.multivariate_normal(parameters.mean, dense.build_covariance(parameters))
    assert_allclose(tn.TensorNormal(*parameters).logpdf(x), expected.logpdf(x))


def test_matrices_match_scipy():
    parameters, x = dense.draw_parameters((3, 5)), dense.draw_data(7, (3, 5))
    expected = stats.matrix_normal(
        parameters.mean, parameters.scale * parameters.covariances[0], parameters.covariances[1]
    )
    assert_allclose(tn.TensorNormal(*parameters).logpdf(x), expected.logpdf(x))


def test_a_large_batch_matches_the_dense_gaussian():
    parameters, x = dense.draw_parameters((4, 3, 5)), dense.draw_data(7001, (4, 3, 5))
    distribution = tn.TensorNormal(*parameters)
    assert_allclose(distribution.logpdf(x), dense.compute_log_densities(parameters, x))
    assert_allclose(distribution.scatter(x, 1), dense.compute_scatter(parameters, x, 1))


def test_draws_have_the_dense_covariance():
    factors = [dense.build_ar1(2, -0.9) * np.outer([1, 2], [1, 2]), dense.build_ar1(3, 0.8)]
    parameters = dense.Parameters(np.arange(6.0).reshape(2, 3), factors, 0.5)
    draws = tn.TensorNormal(*parameters).sample(40_000, rng=0)
    assert_allclose(draws.mean(axis=0), parameters.mean, atol=0.03)
    assert_allclose(
        np.cov(dense.flatten_observations(draws).T), dense.build_covariance(parameters), atol=0.05
    )


def test_draws_are_reproducible_and_distinct():
    distribution = tn.TensorNormal(*dense.draw_parameters((4, 3, 5)))
    draws = distribution.sample(10_000, rng=3)
    assert_array_equal(draws, distribution.sample(10_000, rng=np.random.default_rng(3)))
    assert len(np.unique(draws[:, 0, 0, 0])) == len(draws)
    rng = np.random.default_rng(3)
    assert (distribution.sample(2, rng) != distribution.sample(2, rng)).all()


@pytest.mark.parametrize("source", ["package", "reference"])
def test_whitened_draws_are_white(source):
    parameters = dense.draw_parameters((4, 2, 3))
    distribution = tn.TensorNormal(*parameters)
    if source == "package":
        whitened = dense.whiten_observations(parameters, distribution.sample(5000, rng=0))
    else:
        whitened = distribution.whiten(dense.draw_observations(parameters, 5000))
    assert_allclose(np.cov(dense.flatten_observations(whitened).T), np.eye(24), atol=0.08)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 0.001
    assert stats.kstest((whitened**2).sum(axis=(1, 2, 3)), stats.chi2(24).cdf).pvalue > 0.001
    for mode, size in enumerate(distribution.shape):
        fibers = dense.unfold_mode(whitened, mode)
        assert_allclose(fibers @ fibers.T / fibers.shape[1], np.eye(size), atol=0.03)
