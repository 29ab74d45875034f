"""Singular factors, constant slices and null directions."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import tensornormal as tn


def project_to_complement(x, null_directions, mode=0):
    """Return `x` in an orthonormal basis of the orthogonal complement of `null_directions`."""
    return dense.multiply_mode(
        np.asarray(x, float), linalg.null_space(np.atleast_2d(null_directions)).T, mode
    )


@pytest.fixture
def singular_case():
    """Return parameters whose first factor has rank 2 of 4, and its two null directions."""
    root = np.random.default_rng(0).standard_normal((4, 2)) * [[1], [10], [0.1], [3]]
    parameters = dense.draw_parameters((4, 3))
    parameters.covariances[0] = root @ root.T
    return parameters, linalg.null_space(root.T).T


def test_a_singular_factor_gives_the_density_on_its_support(singular_case):
    parameters, null_directions = singular_case
    distribution = tn.TensorNormal(*parameters)
    x = distribution.sample(5, rng=0)
    expected = stats.multivariate_normal(
        parameters.mean.ravel("F"), dense.build_covariance(parameters), True
    )
    assert_allclose(dense.multiply_mode(x - parameters.mean, null_directions, 0), 0, atol=1e-10)
    assert_allclose(distribution.logpdf(x), expected.logpdf(dense.flatten_observations(x)))
    assert distribution.entropy() == pytest.approx(expected.entropy())
    assert distribution.whiten(x).shape == x.shape
    assert_allclose(
        (distribution.whiten(x) ** 2).sum(axis=(1, 2)), distribution.mahalanobis_squared(x)
    )
    assert_allclose(distribution.colorize(distribution.whiten(x)), x, atol=1e-10)


def test_off_the_support_the_density_is_zero(singular_case):
    parameters, null_directions = singular_case
    distribution = tn.TensorNormal(*parameters)
    x = distribution.sample(3, rng=0)
    x[1, :, 2] += 1e-3 * null_directions[0]
    with pytest.warns(UserWarning, match="mode 0"):
        log_densities = distribution.logpdf(x)
    assert log_densities[1] == -np.inf
    assert np.isfinite(log_densities[[0, 2]]).all()


def test_divergence_on_and_off_a_shared_support(singular_case):
    parameters, null_directions = singular_case
    distribution = tn.TensorNormal(*parameters)
    scaled = tn.TensorNormal(*parameters._replace(scale=2 * parameters.scale))
    shifted = tn.TensorNormal(
        *parameters._replace(mean=parameters.mean + null_directions[0][:, None])
    )
    assert distribution.kl_divergence(scaled) == pytest.approx(6 * (0.5 - 1 + np.log(2)) / 2)
    assert distribution.kl_divergence(shifted) == np.inf
    assert tn.TensorNormal(*dense.draw_parameters((4, 3))).kl_divergence(distribution) == np.inf


def test_a_singular_known_factor_in_a_fit(singular_case):
    parameters, null_directions = singular_case
    x, basis = tn.TensorNormal(*parameters).sample(20, rng=0), linalg.null_space(null_directions)
    fit = tn.fit(x, 0, covariance=[parameters.covariances[0], "full"])
    expected = dense.maximize_numerically(
        project_to_complement(x, null_directions),
        [basis.T @ parameters.covariances[0] @ basis, "full"],
    )
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)
    with pytest.raises(tn.IllPosedError):
        tn.fit(dense.draw_data(20, (4, 3)), 0, covariance=[parameters.covariances[0], "full"])


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("structure", ["auto", "shrunk", "diagonal", "exchangeable", "identity"])
def test_constant_slice_is_excluded_and_reported(structure, dtype):
    x = dense.draw_labeled_data().astype(dtype)
    x[:, 1] = 0.1
    fit = tn.fit(x, "trial", covariance={"channel": structure})
    reduced_fit = tn.fit(x.drop_sel(channel="Cz"), "trial", covariance={"channel": structure})
    # A shrunk fit is not a stationary point, so parameter errors change its likelihood linearly.
    tolerance = 1e-3 if structure == "shrunk" else 2e-6
    assert fit.log_likelihood == pytest.approx(reduced_fit.log_likelihood, abs=tolerance)
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood)
    assert any("Cz" in note for note in fit.notes)
    assert_allclose(fit.distribution.sample(3, rng=0).sel(channel="Cz"), 0.1, rtol=1e-6)
    with pytest.warns(UserWarning, match="Cz"):
        assert (fit.score(dense.draw_labeled_data(2)) == -np.inf).all()


def test_constant_slice_keeps_its_index_in_an_autoregression():
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(9, 0.8), np.eye(3)), 400
    )
    x[:, [2, 4, 5]] = 0
    factor = tn.fit(x, 0, covariance=["ar1", "full"]).distribution.covariances[0]
    rho = factor[0, 1] / factor[0, 0]
    assert rho == pytest.approx(0.8, abs=0.03)
    assert factor[3, 6] / factor[0, 0] == pytest.approx(rho**3)


@pytest.mark.parametrize(("n", "shape"), [(30, (5, 4)), (4, (6, 5, 4)), (301, (37, 29))], ids=str)
@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 1e-6)])
def test_slices_that_sum_to_zero(n, shape, mode, dtype, tolerance):
    x = dense.draw_data(n, shape).astype(dtype)
    x -= x.mean(axis=mode + 1, keepdims=True)
    fit, reduced = tn.fit(x, 0), project_to_complement(x, np.ones(shape[mode]), mode)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(reduced), abs=tolerance * x.size
    )
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood)
    assert fit.n_parameters == tn.fit(reduced, 0).n_parameters
    assert any("null" in note.lower() for note in fit.notes)
    assert_allclose(fit.distribution.sample(2, rng=0).sum(axis=mode + 1), 0, atol=1e-3)


@pytest.mark.parametrize(
    "round_values",
    [lambda x: x, lambda x: x.astype("f4").astype("f8"), lambda x: x.round(4)],
    ids=["exact", "once float32", "four decimals"],
)
def test_a_sum_of_two_slices_is_found_at_the_precision_of_the_data(round_values):
    x = dense.draw_labeled_data(40)
    x[:, 3] = x[:, 0] + x[:, 1]
    x = round_values(x)
    fit = tn.fit(x[:30], "trial")
    expected = dense.maximize_with_full_factors(project_to_complement(x[:30], [1, 1, 0, -1]))
    assert fit.log_likelihood == pytest.approx(expected, abs=0.02)
    (note,) = (note for note in fit.notes if "null" in note.lower())
    assert [label in note for label in x.channel.values] == [True, True, False, True]
    assert np.isfinite(fit.score(x[30:])).all()


def test_null_directions_in_two_modes_and_mixed_units():
    units = np.geomspace(1e-3, 1e3, 5)
    x = dense.draw_data(30, (5, 4))
    x -= x.mean(axis=1, keepdims=True)
    x -= x.mean(axis=2, keepdims=True)
    x *= units[:, None]
    reduced = project_to_complement(project_to_complement(x, 1 / units), np.ones(4), mode=1)
    assert tn.fit(x, 0).log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(reduced), abs=1e-5
    )


def test_small_nonzero_variance_is_not_a_null_direction():
    x = dense.draw_data(30, (4, 5))
    x[:, 3] = x[:, 0] + 1e-3 * x[:, 3]
    independent = np.concat([x[:, :3], x[:, 3:] - x[:, :1]], axis=1)
    assert tn.fit(x, 0).log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(independent), abs=1e-5
    )


def test_a_slice_that_varies_in_one_observation_is_kept():
    x = dense.draw_data(500, (5, 3))
    x[np.arange(500) != 123, 2] = 0
    for mean, residual in ("free", x - x.mean(axis=0)), ("zero", x):
        expected = dense.run_flip_flop(residual)[0]
        assert tn.fit(x, 0, mean).log_likelihood == pytest.approx(expected, abs=1e-9 * x.size)


def test_a_constant_mean_stays_on_the_support():
    # Slices that sum to zero constrain the constant to zero.
    x = dense.draw_data(30, (4, 5))
    x -= x.mean(axis=1, keepdims=True)
    fit = tn.fit(x, 0, "constant")
    assert_allclose(fit.fitted, 0, atol=1e-9)
    expected = dense.run_flip_flop(project_to_complement(x, np.ones(4)))[0]
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("mean", "value"), [("constant", 0.0), ("constant", 7.0), ("zero", 7.0)])
def test_constant_slice_is_reported_under_any_mean(mean, value):
    x = dense.draw_labeled_data()
    x[:, 1] = value
    fit = tn.fit(x, "trial", mean)
    assert fit.converged
    assert any("Cz" in note for note in fit.notes)
