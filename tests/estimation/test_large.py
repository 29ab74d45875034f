"""Data that spans many blocks is fitted as exactly as small data, and in little memory."""

import tracemalloc

import dense
import numpy as np
import pytest
from scipy.signal import lfilter

import tensornormal as tn


def assert_at_maximum(fit, x, expected):
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-9 * x.size)
    assert fit.score(x).sum() == pytest.approx(expected, abs=1e-9 * x.size)


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("n", "shape", "condition"),
    [
        (301, (37, 29), 20),
        (53, (17, 23, 19), 20),
        (11, (9, 14, 13, 20), 20),
        (3, (60, 50, 40), 20),
        (8001, (41,), 1e4),
        (301, (37, 29), 1e4),
        (301, (37, 29), 1e8),
        (53, (17, 23, 19), 1e3),
        (53, (17, 23, 19), 1e6),
    ],
    ids=str,
)
def test_maximum_matches_the_reference_flip_flop(n, shape, condition):
    x = dense.draw_data(n, shape, condition=condition)
    fit, expected = tn.fit(x, 0), dense.maximize_with_full_factors(x)
    assert_at_maximum(fit, x, expected)
    log_likelihood = dense.compute_log_likelihood(dense.get_parameters(fit.distribution), x)
    assert log_likelihood == pytest.approx(expected, abs=1e-9 * x.size)


TRANSFORMS = {
    "float32": lambda x: x.astype(np.float32),
    "offset": lambda x: x + 1e9,
    "tiny": lambda x: x * 1e-150,
    "huge": lambda x: x * 1e150,
    "units": lambda x: x * np.geomspace(1e-6, 1e6, 29),
    "fortran": np.asfortranarray,
    "outlier": lambda x: x * np.where(np.arange(301) == 151, 1e5, 1)[:, None, None],
    "drift": lambda x: x * np.geomspace(1e-6, 1e6, 301)[:, None, None],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_extreme_values_and_layouts_lose_no_accuracy(transform):
    x = TRANSFORMS[transform](dense.draw_data(301, (37, 29)))
    assert_at_maximum(tn.fit(x, 0), x, dense.maximize_with_full_factors(x))


@pytest.mark.parametrize(
    ("n", "shape"), [(4, (7, 5)), (4, (12, 12)), (3, (2, 5, 18)), (4, (20, 9))]
)
def test_slow_convergence_does_not_stop_before_the_maximum(n, shape):
    x = dense.draw_data(n, shape)
    expected = dense.run_flip_flop(x - x.mean(axis=0), sweeps=5000, tol=1e-14)[0]
    assert_at_maximum(tn.fit(x, 0, covariance="full"), x, expected)


@pytest.mark.parametrize("mean", ["free", "constant"])
def test_mixed_structures_are_stationary(mean):
    rng = np.random.default_rng(0)
    parameters = dense.build_centered_parameters(
        dense.build_ar1(17, 0.8), dense.draw_factor(23, rng), dense.draw_factor(19, rng)
    )
    x = dense.draw_observations(parameters, 53) + 5
    fit = tn.fit(x, 0, mean, ["ar1", "full", "diagonal"])
    parameters = dense.get_parameters(fit.distribution)
    assert_at_maximum(fit, x, dense.compute_log_likelihood(parameters, x))
    first, second, third = parameters.covariances
    for step in -2e-3, 2e-3:
        for perturbed in (
            parameters._replace(mean=parameters.mean + step),
            parameters._replace(scale=parameters.scale * (1 + step)),
            parameters._replace(
                covariances=[dense.build_ar1(17, first[0, 1] + step), second, third]
            ),
            parameters._replace(covariances=[first, second + step * np.eye(23), third]),
            parameters._replace(
                covariances=[first, second, third + step * np.diag(np.arange(19) % 2)]
            ),
        ):
            assert dense.compute_log_likelihood(perturbed, x) < fit.log_likelihood


def test_many_small_observations():
    x = dense.draw_data(20_000, (3, 4))
    fit, peak = measure_peak_memory(lambda: tn.fit(x, 0))
    assert_at_maximum(fit, x, dense.maximize_with_full_factors(x))
    assert peak < 20 * x.nbytes


@pytest.mark.parametrize("structure", ["ar1", "auto"])
def test_a_long_autoregression_needs_no_dense_matrix(structure):
    noise = dense.draw_data(100_000, (3, 4))
    x = lfilter([1], [1, -0.7], noise - noise.mean(axis=0), axis=0)
    fit, peak = measure_peak_memory(lambda: tn.fit(x, mean="zero", covariance={0: structure}))
    assert fit.converged
    assert "ar1" in fit.summary()
    assert peak < 20 * x.nbytes
    assert fit.score(x) == pytest.approx(fit.log_likelihood)


def test_oversized_full_factor_error_reports_the_required_memory():
    x = np.random.default_rng(0).standard_normal((2, 200_000, 2))
    with pytest.raises((tn.InputError, tn.IllPosedError), match=r"\d [GT]i?B"):
        tn.fit(x, 0, covariance="full")
