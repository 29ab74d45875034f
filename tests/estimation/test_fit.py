"""The fit reaches the maximum, for every mean and structure."""

from itertools import product
from pathlib import Path

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn

STRUCTURES = ["full", "diagonal", "ar1", "exchangeable", "identity", "known"]
REFERENCES = {
    "k2": {"covariance": "full"},
    "k3": {"covariance": "full"},
    "k4": {},
    "k3_n1_zero_mean": {"mean": "zero", "covariance": "full"},
    "k3_diag_mode1": {"covariance": {1: "diagonal"}},
    "k2_ar1_mode0": {"covariance": ["ar1", "full"]},
}


def load_reference(name):
    with np.load(Path(__file__).parents[1] / "reference" / f"{name}.npz") as file:
        return dict(file)


def assert_optimal(x, structures, mean="free", scale=None):
    fit = tn.fit(x, 0, mean, structures, scale=scale)
    assert fit.converged
    log_likelihood = dense.compute_log_densities(dense.get_parameters(fit.distribution), x).sum()
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-8)
    assert log_likelihood == pytest.approx(
        dense.maximize_numerically(x, structures, mean, scale), abs=2e-9 * x.size
    )
    mean_parameter_count = {"free": x[0].size, "constant": 1, "zero": 0}[mean]
    factor_parameter_count = sum(map(dense.count_parameters, structures, x.shape[1:], strict=True))
    assert fit.n_parameters == mean_parameter_count + factor_parameter_count + (scale is None)


@pytest.mark.parametrize("name", REFERENCES)
def test_fits_by_r_packages_are_reproduced(name):
    expected = load_reference(name)
    fit = tn.fit(expected["x"], 0, **REFERENCES[name])
    assert fit.log_likelihood == pytest.approx(float(expected["loglik"]), abs=1e-5)
    assert fit.distribution.scale == pytest.approx(float(expected["scale"]), rel=2e-3)
    assert_allclose(fit.distribution.mean, expected["mean"], atol=1e-8)
    for mode, factor in enumerate(fit.distribution.covariances):
        assert_allclose(factor, expected[f"cov{mode}"], atol=2e-3)


def test_likelihood_ratio_matches_r():
    expected = load_reference("k3_diag_mode1")
    full, diagonal = (
        tn.fit(expected["x"], 0, covariance={1: name}) for name in ("full", "diagonal")
    )
    ratio = 2 * (full.log_likelihood - diagonal.log_likelihood)
    assert ratio == pytest.approx(float(expected["lrt_stat"]), abs=1e-5)


@pytest.mark.parametrize(("structure", "mode"), list(product(STRUCTURES, range(3))))
def test_each_structure_on_each_mode(structure, mode):
    x = dense.draw_data(12, (3, 2, 4), seed=mode, condition=6)
    known = dense.draw_factor(x.shape[mode + 1], np.random.default_rng(4))
    structures = ["full"] * 3
    structures[mode] = known if structure == "known" else structure
    assert_optimal(x, structures)


@pytest.mark.parametrize("mean", ["free", "zero", "constant"])
@pytest.mark.parametrize(
    "structures",
    [
        ["full", "full"],
        ["ar1", "ar1"],
        ["diagonal", "diagonal"],
        ["exchangeable", "ar1"],
        ["diagonal", "exchangeable"],
        ["identity", "identity"],
    ],
    ids="-".join,
)
def test_each_mean_with_mixed_structures(mean, structures):
    assert_optimal(dense.draw_data(9, (4, 3), seed=3) + 2, structures, mean)


@pytest.mark.parametrize("mean", ["zero", "constant"])
def test_one_tensor(mean):
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(6, 0.6), np.diag([1, 4, 9.0]), np.eye(4)), 1
    )
    structures = ["ar1", "diagonal", "exchangeable"]
    assert_optimal(x, structures, mean)
    fit = tn.fit(x[0], mean=mean, covariance=structures)
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_numerically(x, structures, mean), abs=1e-6
    )
    assert fit.residuals.shape == x[0].shape


@pytest.mark.parametrize("scale", [0.2, 5.0])
@pytest.mark.parametrize("structure", ["ar1", "exchangeable", "identity"])
def test_a_fixed_scale(structure, scale):
    x = dense.draw_data(9, (4, 3), seed=3, condition=3)
    assert_optimal(x, [structure, dense.build_ar1(3, 0.4)], "constant", scale)


@pytest.mark.parametrize(
    "shape", [(1,), (5,), (1, 4), (4, 1), (1, 3, 1), (2, 3, 4, 2), (2, 3, 2, 2, 3)], ids=str
)
def test_orders_one_to_five_and_modes_of_size_one(shape):
    x = dense.draw_data(15, shape)
    assert tn.fit(x, 0).log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-9 * x.size
    )


@pytest.mark.parametrize("structure", ["shrunk", "diagonal", "ar1", "exchangeable", "identity"])
def test_a_structure_on_a_mode_of_size_one_changes_nothing(structure):
    x = dense.draw_data(15, (4, 1))
    fit = tn.fit(x, 0, covariance=["full", structure])
    assert fit.log_likelihood == pytest.approx(dense.maximize_with_full_factors(x), abs=1e-7)
    assert fit.n_parameters == 4 + 10


def test_vectors_give_the_sample_covariance():
    x = dense.draw_data(20, (5,))
    assert_allclose(tn.fit(x, 0).distribution.dense_covariance(), np.cov(x.T, bias=True))


def test_a_known_mean_is_subtracted():
    x, rng = dense.draw_data(10, (3, 4)), np.random.default_rng(0)
    for mean in rng.standard_normal((3, 4)), rng.standard_normal(x.shape):
        fit = tn.fit(x, 0, mean)
        assert fit.log_likelihood == pytest.approx(dense.run_flip_flop(x - mean)[0], abs=2e-7)
        assert_allclose(fit.residuals, x - mean)
        assert_allclose(fit.distribution.mean, mean if mean.ndim == 2 else 0)


def test_constant_mean_is_the_generalized_least_squares_estimate():
    x = (
        dense.draw_observations(
            dense.build_centered_parameters(np.diag([1, 100, 1, 1.0]), dense.build_ar1(5, 0.5)), 10
        )
        + 3
    )
    fit = tn.fit(x, 0, "constant", ["diagonal", "full"])
    weights = np.linalg.solve(fit.distribution.dense_covariance(), np.ones(20))
    assert_allclose(
        fit.fitted, dense.flatten_observations(x).mean(axis=0) @ weights / weights.sum(), rtol=1e-4
    )
    variances = fit.distribution.covariances[0].diagonal()
    assert 50 < variances[1] / np.delete(variances, 1).mean() < 200


@pytest.mark.parametrize("rho", [-0.5, 0.999])
def test_autocorrelations_are_recovered(rho):
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(30, rho), dense.build_exchangeable(3, 0.4)),
        200,
    )
    fit = tn.fit(x, 0, covariance=["ar1", "full"])
    assert fit.converged
    factor = fit.distribution.covariances[0]
    assert np.arctanh(factor[0, 1]) == pytest.approx(np.arctanh(rho), abs=0.1)
    assert_allclose(factor, dense.build_ar1(30, factor[0, 1]), atol=1e-12)


@pytest.mark.parametrize("structure", ["diagonal", "ar1", "exchangeable", "identity", "shrunk"])
def test_fitted_structure_matches_its_dense_matrix(structure):
    x = dense.draw_observations(
        dense.build_centered_parameters(np.diag([1, 3.0]), dense.build_ar1(7, 0.9), np.eye(3)), 8
    )
    distribution = tn.fit(x, 0, covariance=["full", structure, structure]).distribution
    parameters = dense.get_parameters(distribution)
    dense_distribution = tn.TensorNormal(*parameters)
    assert_allclose(distribution.logpdf(x), dense.compute_log_densities(parameters, x))
    assert_allclose(distribution.whiten(x), dense.whiten_observations(parameters, x), atol=1e-8)
    assert_allclose(distribution.colorize(dense.whiten_observations(parameters, x)), x, atol=1e-8)
    assert_allclose(distribution.scatter(x, 1), dense.compute_scatter(parameters, x, 1), atol=1e-8)
    assert_allclose(
        distribution.gradient(x + 1).mean, dense_distribution.gradient(x + 1).mean, atol=1e-8
    )
    assert_allclose(
        distribution.gradient(x).covariances[1],
        dense_distribution.gradient(x).covariances[1],
        atol=1e-7,
    )
    assert distribution.entropy() == pytest.approx(dense_distribution.entropy())
    assert distribution.kl_divergence(dense_distribution) == pytest.approx(0, abs=1e-9)
    whitened = dense.whiten_observations(parameters, distribution.sample(3000, rng=0))
    assert_allclose(np.cov(dense.flatten_observations(whitened).T), np.eye(42), atol=0.11)


def test_shrunk_factor_is_the_scatter_shrunk_toward_its_diagonal():
    x = dense.draw_data(6, (5, 4))
    parameters = dense.get_parameters(tn.fit(x, 0, "zero", "shrunk").distribution)
    for mode, size in enumerate((5, 4)):
        weight, scatter = size / (size + x.size / size), dense.compute_scatter(parameters, x, mode)
        expected = (1 - weight) * scatter + weight * np.diag(scatter.diagonal())
        assert_allclose(parameters.covariances[mode], expected * size / expected.trace(), atol=1e-3)


def test_fit_statistics_are_consistent():
    x, held_out = np.split(dense.draw_data(25, (3, 4)), [20])
    fit = tn.fit(x, 0)
    assert fit.n_parameters == 12 + 6 + 10 - 1
    assert fit.aic == pytest.approx(2 * 27 - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(np.log(x.size) * 27 - 2 * fit.log_likelihood)
    assert_allclose(fit.fitted + fit.residuals, x)
    assert_allclose(fit.fitted[3], x.mean(axis=0))
    assert_allclose([factor.trace() for factor in fit.distribution.covariances], [3, 4])
    assert_allclose(
        fit.score(held_out),
        dense.compute_log_densities(dense.get_parameters(fit.distribution), held_out),
    )


def test_stopping_early_warns():
    x = dense.draw_data(4, (7, 6), condition=1e3)
    with pytest.warns(UserWarning, match="converge"):
        fit = tn.fit(x, 0, covariance="full", max_iter=1)
    assert not fit.converged
    assert fit.log_likelihood == pytest.approx(fit.score(x).sum())
