"""A fit is invariant to the units, order and storage of the data."""

import pickle

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensornormal as tn

STRUCTURES = ["full", "shrunk", "diagonal", "ar1", "exchangeable", "identity"]


def assert_same_factors(fit, other, atol=1e-3):
    pairs = zip(fit.distribution.covariances, other.distribution.covariances, strict=True)
    for factor, expected in pairs:
        assert_allclose(factor, expected, atol=atol)


@pytest.fixture(params=range(12))
def problem(request):
    """Random data, structures for it, and the generator that made them."""
    rng = np.random.default_rng(request.param)
    shape = tuple(rng.permutation([2, 3, 4, 5])[: rng.integers(1, 5)])
    x = dense.draw_data(rng.integers(8, 30), shape, request.param)
    return x, rng.choice(STRUCTURES, len(shape)).tolist(), rng


def approximate_log_likelihood(fit, x, shift=0.0):
    # A shrunk fit is not a stationary point, so parameter errors change its likelihood linearly.
    tolerance = 1e-5 if "shrunk" in fit.summary() else 2e-9
    return pytest.approx(fit.log_likelihood + shift, abs=tolerance * x.size)


def test_fit_is_invariant_to_axis_and_observation_order(problem):
    x, structures, rng = problem
    fit, order = tn.fit(x, 0, covariance=structures), rng.permutation(x.ndim)
    permuted = rng.permutation(x).transpose(order)
    other = tn.fit(
        permuted, order.argmin(), covariance=[structures[axis - 1] for axis in order if axis]
    )
    assert other.log_likelihood == approximate_log_likelihood(fit, x)
    assert other.n_parameters == fit.n_parameters
    assert other.score(permuted).sum() == approximate_log_likelihood(fit, x)
    assert_allclose(other.fitted, fit.fitted.transpose(order))


def test_fit_is_invariant_to_slice_order(problem):
    x, structures, rng = problem
    permuted = x
    for axis, structure in enumerate(structures, 1):
        permuted = (
            np.flip(permuted, axis) if structure == "ar1" else rng.permutation(permuted, axis)
        )
    fit = tn.fit(x, 0, "constant", structures)
    assert tn.fit(permuted, 0, "constant", structures).log_likelihood == approximate_log_likelihood(
        fit, x
    )


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_fit_is_invariant_to_the_data_unit(problem, unit):
    x, structures, _ = problem
    fit, other = (tn.fit(values, 0, covariance=structures) for values in (x, x * unit))
    assert other.log_likelihood == approximate_log_likelihood(fit, x, -x.size * np.log(unit))
    assert other.distribution.scale / unit**2 == pytest.approx(fit.distribution.scale, rel=1e-3)
    assert_same_factors(other, fit)
    assert_allclose(other.distribution.whiten(x * unit), fit.distribution.whiten(x), atol=1e-2)


def test_fit_is_invariant_to_a_large_offset(problem):
    x, structures, _ = problem
    assert_same_factors(*(tn.fit(x + offset, 0, covariance=structures) for offset in (0, 1e9)))


@pytest.mark.parametrize("structure", ["full", "shrunk", "diagonal"])
def test_fit_is_invariant_to_slice_units(problem, structure):
    x, structures, rng = problem
    structures[-1] = structure
    units = rng.permutation(np.geomspace(1e-3, 1e9, x.shape[-1]))
    fit, other = (tn.fit(values, 0, covariance=structures) for values in (x, x * units))
    assert other.log_likelihood == approximate_log_likelihood(
        fit, x, -x.size * np.log(units).mean()
    )
    whitened = other.distribution.whiten(x * units)
    assert (whitened**2).sum() == pytest.approx(x.size, rel=1e-4)
    assert_allclose(other.distribution.colorize(whitened) / units, x, atol=1e-7)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_auto_selection_is_invariant_to_the_data_unit(unit):
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(12, 0.7), np.diag([1, 4, 9.0]), np.eye(5)),
        1,
    )[0]
    assert_same_factors(tn.fit(x * unit, mean="constant"), tn.fit(x, mean="constant"))


def test_a_known_factor_may_have_any_units():
    units = np.array([1e3, 1e-3])
    x = dense.draw_data(10, (3, 2))
    fit = tn.fit(x * units, 0, covariance=["full", np.diag(units**2)])
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_numerically(x, ["full", "identity"]), abs=1e-6
    )


def test_whitening_is_exact_and_symmetric_in_mixed_units():
    units, correlation = np.array([1, 1e-6, 1e6, 1e3, 1e-2]), dense.build_ar1(5, 0.95)
    distribution = tn.TensorNormal(np.zeros(5), [correlation * np.outer(units, units)])
    whitened = distribution.whiten((units[:, None] * np.linalg.cholesky(correlation)).T)
    assert_allclose(whitened.T @ whitened, np.eye(5), atol=1e-10)
    root = distribution.whiten(np.eye(5))
    assert_allclose(root, root.T, atol=1e-12 * abs(root).max())


def test_scale_compensates_for_the_magnitude_of_a_known_factor():
    x, known = dense.draw_data(10, (3, 4)), dense.build_ar1(3, 0.3)
    fit, other = (tn.fit(x, 0, covariance={0: known * size}) for size in (1, 1e8))
    assert_allclose(
        other.distribution.dense_covariance(), fit.distribution.dense_covariance(), rtol=1e-4
    )


@pytest.mark.parametrize("dtype", ["int16", "uint8", "int64", ">f8", "float32", "float16", bool])
def test_other_dtypes_match_their_float64_copy(dtype):
    x = dense.draw_data(20, (3, 4))
    if np.dtype(dtype).kind in "iu":
        x = min(np.iinfo(dtype).max, 2**40) - (abs(x) * 250 / abs(x).max()).round()
    x = x > 0 if dtype is bool else x.astype(dtype)
    for mean in "free", "zero", "constant":
        if mean == "zero" and dtype == "int64":
            continue  # at so large an offset, float64 cannot resolve the variation
        fit, expected = tn.fit(x, 0, mean), tn.fit(x.astype(float), 0, mean)
        assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
        assert_allclose(fit.score(x), expected.score(x.astype(float)), atol=1e-3)


@pytest.mark.parametrize("layout", ["c", "fortran", "strided", "read-only", "mapped", "masked"])
@pytest.mark.parametrize("n", [20, 3000])
def test_any_memory_layout_gives_the_same_fit_and_is_not_modified(layout, n, tmp_path):
    x = dense.draw_data(n, (3, 4))
    np.save(tmp_path / "x.npy", x)
    stored = {
        "c": x.copy(),
        "fortran": np.asfortranarray(x),
        "strided": np.repeat(x[::-1], 2, axis=2)[::-1, :, ::2],
        "read-only": np.broadcast_to(x.copy(), x.shape),
        "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "masked": np.ma.array(x.copy(), mask=False),
    }[layout]
    fit, expected = tn.fit(stored, 0), tn.fit(x, 0)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-12)
    for method in "logpdf", "whiten", "colorize":
        actual = getattr(fit.distribution, method)(stored)
        assert_allclose(actual, getattr(expected.distribution, method)(x), atol=1e-6)
    assert_array_equal(stored, x)


def test_results_neither_modify_nor_alias_their_arguments():
    x, parameters = dense.draw_data(10, (3, 4)), dense.draw_parameters((3, 4))
    fit = tn.fit(x, 0, parameters.mean, [parameters.covariances[0], "full"])
    distribution, original = tn.TensorNormal(*parameters), dense.draw_parameters((3, 4))
    assert_array_equal(parameters.mean, original.mean)
    assert_array_equal(parameters.covariances[0], original.covariances[0])
    residuals = x - parameters.mean
    for array in x, parameters.mean, *parameters.covariances:
        array[...] = 0
    assert_array_equal(fit.residuals, residuals)
    assert_array_equal(distribution.mean, original.mean)
    assert_allclose(distribution.dense_covariance(), dense.build_covariance(original))


@pytest.mark.parametrize(("n", "shape"), [(10, (3, 4)), (301, (37, 29))])
def test_fit_is_deterministic(n, shape):
    x = dense.draw_data(n, shape)
    fit, repeated = tn.fit(x, 0), tn.fit(x, 0)
    assert fit.log_likelihood == repeated.log_likelihood
    assert_array_equal(fit.distribution.covariances[0], repeated.distribution.covariances[0])


def test_results_are_picklable():
    x = dense.draw_labeled_data()
    fit = tn.fit(x, "trial")
    assert_array_equal(pickle.loads(pickle.dumps(fit)).score(x), fit.score(x))
    assert_array_equal(pickle.loads(pickle.dumps(fit.distribution)).logpdf(x), fit.score(x))
