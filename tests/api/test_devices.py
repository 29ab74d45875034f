"""PyTorch, CuPy and strict Array API arrays, against the dense Gaussian and against NumPy."""

import array_api_strict as strict
import dense
import numpy as np
import pytest
import torch
from devices import CONVERTERS
from numpy.testing import assert_allclose
from scipy.stats import multivariate_t

import tensornormal as tn
from tensornormal.covariance.factors.dense import Full, compute_cholesky
from tensornormal.estimation import problem

TORCH_DEVICES = ["cpu", "cuda"] if "cuda" in CONVERTERS else ["cpu"]
STRUCTURES = ["auto", "full", "shrunk", "diagonal", "ar1", "exchangeable", "identity"]


@pytest.mark.parametrize("shape", [(4,), (3, 5), (4, 3, 2), (12, 2, 11, 3), (15, 9, 8)])
def test_the_distribution_matches_the_dense_gaussian(device, shape):
    parameters = dense.draw_parameters(shape)
    x, on_device = dense.draw_observations(parameters, 7), device.create_distribution(parameters)
    device_data = device.to_device(x)
    assert_allclose(
        device.to_numpy(on_device.logpdf(device_data)), dense.compute_log_densities(parameters, x)
    )
    assert_allclose(
        device.to_numpy(on_device.logpdf(device_data[0, ...])),
        dense.compute_log_densities(parameters, x)[0],
    )
    assert_allclose(
        device.to_numpy(on_device.mahalanobis_squared(device_data)),
        dense.compute_squared_norms(parameters, x),
    )
    assert_allclose(
        device.to_numpy(on_device.whiten(device_data)),
        dense.whiten_observations(parameters, x),
        atol=1e-9,
    )
    assert_allclose(
        device.to_numpy(on_device.colorize(on_device.whiten(device_data))), x, atol=1e-9
    )
    assert_allclose(
        device.to_numpy(on_device.scatter(device_data, -1)),
        dense.compute_scatter(parameters, x, len(shape) - 1),
    )
    assert_allclose(
        device.to_numpy(on_device.dense_covariance()), dense.build_covariance(parameters)
    )
    assert_allclose(device.to_numpy(on_device.normalized().mean), parameters.mean)
    other = dense.draw_parameters(shape, seed=5)
    assert on_device.kl_divergence(device.create_distribution(other)) == pytest.approx(
        dense.compute_kl_divergence(parameters, other)
    )


def test_gradient_draws_and_conditioning_match_numpy(device):
    parameters = dense.draw_parameters((4, 3, 5))
    x, on_host, on_device = (
        dense.draw_observations(parameters, 6),
        tn.TensorNormal(*parameters),
        device.create_distribution(parameters),
    )
    incomplete = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    for values in (x, incomplete):
        actual, expected = on_device.gradient(device.to_device(values)), on_host.gradient(values)
        assert_allclose(device.to_numpy(actual.mean), expected.mean)
        assert_allclose(device.to_numpy(actual.covariances[1]), expected.covariances[1])
        assert actual.scale == pytest.approx(expected.scale)
        assert_allclose(
            device.to_numpy(on_device.logpdf(device.to_device(values))), on_host.logpdf(values)
        )
    assert_allclose(device.to_numpy(on_device.sample(3, rng=1)), on_host.sample(3, rng=1))
    assert_allclose(
        device.to_numpy(on_device.condition(device.to_device(incomplete)).std),
        on_host.condition(incomplete).std,
    )


def test_results_are_on_the_device_of_the_data_or_the_parameters(device):
    parameters = dense.draw_parameters((3, 4))
    x = dense.draw_observations(parameters, 6).reshape(2, 3, 3, 4)
    expected = dense.compute_log_densities(parameters, x.reshape(6, 3, 4)).reshape(2, 3)
    assert_allclose(
        device.to_numpy(tn.TensorNormal(*parameters).logpdf(device.to_device(x))), expected
    )
    assert_allclose(device.to_numpy(device.create_distribution(parameters).logpdf(x)), expected)


def test_the_t_density_matches_scipy(device):
    parameters = dense.draw_parameters((3, 4))
    x = dense.draw_observations(parameters, 5)
    expected = multivariate_t(parameters.mean.ravel("F"), dense.build_covariance(parameters), df=4)
    actual = tn.TensorT(*parameters, df=4).logpdf(device.to_device(x))
    assert_allclose(device.to_numpy(actual), expected.logpdf(dense.flatten_observations(x)))


@pytest.mark.parametrize("mean", ["free", "zero", "constant", "known"])
@pytest.mark.parametrize("covariance", [*STRUCTURES, ["ar1", "full", "diagonal"]])
def test_fits_match_numpy(device, mean, covariance):
    x = dense.draw_data(25, (50, 4, 3))
    inputs = [mean] * 2 if mean != "known" else [x[0] / 2, device.to_device(x[0] / 2)]
    on_host, on_device = (
        tn.fit(x, 0, inputs[0], covariance),
        tn.fit(device.to_device(x), 0, inputs[1], covariance),
    )
    assert on_device.log_likelihood == pytest.approx(on_host.log_likelihood, abs=1e-8 * x.size)
    assert (on_device.notes, on_device.n_parameters) == (on_host.notes, on_host.n_parameters)
    assert_allclose(device.to_numpy(on_device.residuals), on_host.residuals, atol=1e-6)
    assert_allclose(device.to_numpy(on_device.fitted), on_host.fitted, atol=1e-6)
    assert_allclose(
        device.to_numpy(on_device.score(device.to_device(x))), on_host.score(x), rtol=1e-5
    )
    actual, expected = on_device.distribution, on_host.distribution
    assert_allclose(device.to_numpy(actual.covariances[1]), expected.covariances[1], atol=1e-4)
    assert_allclose(
        device.to_numpy(actual.whiten(device.to_device(x))), expected.whiten(x), atol=1e-3
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize("shape", [(3000, 4, 3), (12, 20, 15, 14)])
def test_large_fits_reach_the_flip_flop_maximum(device, shape, dtype):
    x = (100 * dense.draw_data(shape[0], shape[1:])).astype(dtype)
    fit = tn.fit(device.to_device(np.moveaxis(x, 0, 1)), sample_dim=1, missing=[])
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-8 * x.size
    )


@pytest.mark.parametrize("device_name", TORCH_DEVICES)
def test_low_precision_matrix_products_do_not_change_the_fit(device_name):
    x = torch.tensor(dense.draw_data(200, (20, 15, 14)), device=device_name)
    expected = tn.fit(x, 0).log_likelihood
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device_name):
            assert tn.fit(x, 0).log_likelihood == pytest.approx(expected, rel=1e-14)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_simple_fit_transfers_only_a_few_observations_to_the_host(device, monkeypatch):
    x, sizes, from_dlpack = device.to_device(dense.draw_data(4000, (6, 5, 4))), [], np.from_dlpack

    def record_transfer(array, **options):
        sizes.append((values := from_dlpack(array, **options)).size)
        return values

    monkeypatch.setattr(np, "from_dlpack", record_transfer)
    fit = tn.fit(x, sample_dim=0)
    fit.score(x), fit.residuals, fit.distribution.gradient(x)
    assert 0 < sum(sizes) < 4000 * 120 / 10


def test_null_directions_and_constant_slices(device):
    x = dense.draw_data(40, (6, 5))
    x -= x.mean(axis=1, keepdims=True)
    x[:, :, 2] = 0
    on_host, on_device = tn.fit(x, 0), tn.fit(device.to_device(x), 0)
    assert on_device.notes == on_host.notes
    assert_allclose(
        device.to_numpy(on_device.score(device.to_device(x))), on_host.score(x), rtol=1e-5
    )
    assert_allclose(
        device.to_numpy(on_device.distribution.whiten(device.to_device(x))),
        on_host.distribution.whiten(x),
        atol=1e-3,
    )
    x[3, 0, 0] += 1
    with pytest.warns(tn.SupportWarning):
        assert device.to_numpy(on_device.score(device.to_device(x)))[3] == -np.inf


@pytest.mark.parametrize(
    "options", [{"mean": tn.CP(2)}, {"mean": tn.Groups([0, 1] * 10)}, {"family": "t"}, {}]
)
def test_every_other_model_works_through_numpy(device, options, tmp_path):
    x = dense.draw_data(20, (5, 4))
    x[2:7, 1, 1] = np.nan
    on_host, on_device = tn.fit(x, 0, **options), tn.fit(device.to_device(x), 0, **options)
    assert on_device.log_likelihood == on_host.log_likelihood
    assert_allclose(device.to_numpy(on_device.impute().mean), on_host.impute().mean)
    assert_allclose(device.to_numpy(on_device.weights), on_host.weights)
    checks = tn.diagnose(on_device, n_simulations=19)
    assert checks.p_value == tn.diagnose(on_host, n_simulations=19).p_value
    assert len(on_device.confidence_intervals(n_simulations=9)) > 20
    on_device.save(tmp_path / "fit.tnfit")
    assert_allclose(tn.load(tmp_path / "fit.tnfit").residuals, on_host.residuals)


def test_comparison_rank_selection_and_report(device, tmp_path):
    x = device.to_device(dense.draw_data(20, (5, 4, 3)))
    fits = {name: tn.fit(x, 0, covariance=name) for name in ("diagonal", "full")}
    assert tn.compare(fits, 19).loc["full", "p_value"] == 0.05
    assert tn.diagnose(fits["full"].distribution, x[:5, ...], 19).p_value > 0
    ranks = tn.select_rank(x, [1, 2], n_simulations=39)
    assert device.to_numpy(ranks.fits[2].mean_model.factors[0]).shape == (20, 2)
    tn.diagnose(ranks.fits[1], n_simulations=19).to_html(tmp_path / "page.html", ranks)
    assert "Loadings" in (tmp_path / "page.html").read_text()


def test_the_fit_keeps_its_own_copy(device):
    x = device.to_device(values := dense.draw_data(20, (3, 4)))
    fit = tn.fit(x, 0)
    x[...] = 0.0
    assert_allclose(device.to_numpy(fit.residuals), values - values.mean(axis=0), atol=1e-12)


@pytest.mark.parametrize(
    ("bad_value", "message"), [(np.inf, r"inf at \[1, 7, 2\]"), (-999, "missing=")]
)
def test_bad_cells_are_named(device, bad_value, message):
    x = dense.draw_data(30, (3, 4)).transpose(1, 0, 2)
    x[1, 7, 2] = bad_value
    with pytest.raises(tn.InputError, match=message):
        tn.fit(device.to_device(x), 1)


def test_unusable_arrays_are_rejected():
    with pytest.raises(tn.InputError, match="complex"):
        tn.fit(torch.ones((5, 3, 2), dtype=torch.complex64), 0)
    float32_array = strict.ones((5, 3), dtype=strict.float32, device=strict.Device("no_float64"))
    with pytest.raises(tn.InputError, match="no float64"):
        tn.fit(float32_array, 0)


def create_leaf_tensor(values, device="cpu"):
    return torch.tensor(values, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("device_name", TORCH_DEVICES)
@pytest.mark.parametrize("is_singular", [False, True])
def test_the_automatic_gradient_matches_the_analytic_gradient(is_singular, device_name):
    parameters = dense.draw_parameters((4, 3, 5))
    if is_singular:
        root = np.random.default_rng(0).standard_normal((4, 3))
        parameters.covariances[0] = root @ root.T
    values = tn.TensorNormal(*parameters).sample(6, rng=0)
    analytic = tn.TensorNormal(*parameters).gradient(values)
    inputs = [values, parameters.mean, parameters.scale, *parameters.covariances]
    x, mean, scale, *factors = (create_leaf_tensor(value, device_name) for value in inputs)
    densities = tn.TensorNormal(mean, factors, scale).logpdf(x)
    densities.sum().backward()
    assert_allclose(densities.detach().cpu(), tn.TensorNormal(*parameters).logpdf(values))
    assert_allclose(mean.grad.cpu(), analytic.mean)
    assert_allclose(-x.grad.sum(0).cpu(), analytic.mean)
    assert float(scale.grad) == pytest.approx(analytic.scale)
    for factor, expected in zip(factors, analytic.covariances, strict=True):
        assert_allclose(factor.grad.cpu(), expected, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"df": 5}])
def test_first_and_second_derivatives_match_finite_differences(options):
    parameters = dense.draw_parameters((3, 2))
    distribution_class = tn.TensorT if options else tn.TensorNormal

    def compute_log_densities(x, mean, scale, root):
        return distribution_class(
            mean, [root @ root.T, parameters.covariances[1]], scale, **options
        ).logpdf(x)

    root = np.linalg.cholesky(parameters.covariances[0])
    inputs = tuple(
        map(
            create_leaf_tensor,
            [dense.draw_observations(parameters, 2), parameters.mean, parameters.scale, root],
        )
    )
    assert torch.autograd.gradcheck(compute_log_densities, inputs)
    assert torch.autograd.gradgradcheck(compute_log_densities, inputs)


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_a_fitted_density_is_differentiable_in_the_data(covariance):
    values = dense.draw_data(20, (45, 3))
    distribution = tn.fit(create_leaf_tensor(values), 0, covariance=covariance).distribution
    x = create_leaf_tensor(values[:2])
    distribution.logpdf(x).sum().backward()
    assert_allclose(-x.grad.sum(0), distribution.gradient(x).mean, atol=1e-9)


def test_a_distribution_supports_several_backward_passes_on_numpy_data():
    parameters = dense.draw_parameters((3, 4))
    x, mean = dense.draw_observations(parameters, 5), create_leaf_tensor(parameters.mean)
    on_device = tn.TensorNormal(mean, parameters.covariances, parameters.scale)
    for _ in range(2):
        on_device.normalized().logpdf(x).sum().backward()
    assert_allclose(mean.grad, 2 * on_device.gradient(x).mean)


def test_missing_cells_are_not_silently_detached():
    parameters = dense.draw_parameters((3, 4))
    x = dense.draw_observations(parameters, 2)
    x[0, 0, 0] = np.nan
    with pytest.raises(tn.InputError, match="differentiate only complete"):
        tn.TensorNormal(*parameters).logpdf(create_leaf_tensor(x))


@pytest.mark.parametrize("mean", ["free", tn.Additive(), tn.Groups(np.arange(20) % 2)])
@pytest.mark.parametrize("structure", ["identity", "full"])
def test_standard_errors_stay_on_the_device(device, mean, structure):
    x = dense.draw_data(20, (4, 3))
    on_device, on_host = (
        tn.fit(data, 0, mean, structure, clusters=np.arange(20) // 4).mean_model
        for data in (device.to_device(x), x)
    )
    assert_allclose(device.to_numpy(on_device.standard_errors), on_host.standard_errors, rtol=1e-2)


def test_additive_effects_stay_on_the_device(device):
    x = dense.draw_data(20, (4, 3))
    on_device, on_host = (
        tn.fit(data, 0, tn.Additive()).mean_model for data in (device.to_device(x), x)
    )
    assert_allclose(device.to_numpy(on_device.effects[1]), on_host.effects[1])


def test_a_lazy_negation_is_applied():
    mean = torch.complex(torch.zeros(3), torch.ones(3)).conj().imag
    assert tn.TensorNormal(mean, [np.eye(3)]).mean.tolist() == [-1, -1, -1]


def test_a_missing_value_code_is_matched_after_bfloat16_has_rounded_it():
    x = dense.draw_data(20, (4, 3))
    x[3, 1, 1] = -9999
    fit = tn.fit(torch.tensor(x).bfloat16(), 0, missing=-9999)
    assert "Missing cells: 1 of" in " ".join(fit.notes)


def test_a_list_of_rows_that_require_gradients_is_differentiated():
    mean = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    tn.TensorNormal([*mean], [np.eye(2), np.eye(3)]).logpdf(np.ones((2, 3))).backward()
    assert_allclose(mean.grad, 1)


def test_tensors_that_cannot_be_used_are_rejected():
    leaf = torch.ones(3, requires_grad=True)
    with pytest.raises(tn.InputError, match="df"):
        tn.TensorT(leaf, [np.eye(3)], df=leaf[0])
    with pytest.raises(tn.InputError, match="labeled"):
        tn.TensorNormal(leaf, [np.eye(3)]).logpdf(dense.draw_labeled_data(5)[:, :3, 0])
    for unsupported in (torch.eye(3).to_sparse(), torch.empty(3, 3, device="meta")):
        with pytest.raises(tn.InputError, match="dense tensor"):
            tn.fit(unsupported, 0)


@pytest.mark.parametrize("mean", ["free", tn.Additive()])
@pytest.mark.parametrize("structure", ["full", "shrunk"])
def test_dense_factors_stay_on_the_device_during_a_fit(device, structure, mean, monkeypatch):
    data, covariance = dense.draw_data(80, (6, 5, 4)), [structure, "ar1", structure]
    expected, roots = tn.fit(data, 0, mean, covariance), []
    update_parameters = Full.update_parameters

    def record_update(factor, statistic, free_scale):
        update = update_parameters(factor, statistic, free_scale)
        roots.append(device.to_numpy(update.factor.root))
        return update

    monkeypatch.setattr(problem, "MIN_DEVICE_FACTOR_SIZE", 0)
    monkeypatch.setattr(Full, "update_parameters", record_update)
    actual = tn.fit(device.to_device(data), 0, mean, covariance)
    assert roots
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    assert type(actual.record.model.covariance.factors[0].root) is np.ndarray


def test_cholesky_on_a_device_marks_the_singular_members(device):
    matrices = np.stack([4 * np.eye(3), np.ones((3, 3))])
    roots, is_valid = compute_cholesky(device.to_device(matrices))
    assert is_valid.tolist() == [True, False]
    assert_allclose(device.to_numpy(roots), [2 * np.eye(3), np.eye(3)])
