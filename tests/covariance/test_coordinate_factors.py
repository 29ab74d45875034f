"""The products, statistics and extensions of Matern and AR factors agree with dense matrices."""

import numpy as np
import pandas as pd
import pytest
from coordinate_factors import (
    build_ar_factor,
    build_ar_matrix,
    build_matern_factor,
    build_matern_matrix,
    build_slices,
    create_factor,
    get_coefficients,
)
from numpy.testing import assert_allclose

from tensornormal.covariance.factors.ar1 import AR1
from tensornormal.covariance.factors.matern import MarkovMatern
from tensornormal.covariance.factors.subset import embed_factor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.covariance.structures import AR, STRUCTURES, Matern
from tensornormal.errors import InputError
from tensornormal.missing import pattern
from tensornormal.missing.results import ConditioningOutputs

RNG = np.random.default_rng(0)
TIMES = np.sort(RNG.uniform(0, 60, 70))
REPEATED_TIMES = RNG.permutation(TIMES.round())
STEPS = np.flatnonzero(RNG.random(90) < 0.7)
POINTS = RNG.uniform(0, 5, (9, 2))


def build_exponential_case(times, noise_share):
    factor = build_matern_factor(Matern(), build_slices(times), 3.0, noise_share)
    return factor, build_matern_matrix(abs(times - times[:, None]), 0.5, 3.0, noise_share)


def build_planar_case(nu):
    slices = build_slices(np.arange(9), x=POINTS[:, 0], y=POINTS[:, 1])
    distances = np.linalg.norm(POINTS - POINTS[:, None], axis=-1)
    factor = build_matern_factor(Matern(nu, ["x", "y"]), slices, 2.0, 0.1)
    return factor, build_matern_matrix(distances, nu, 2.0, 0.1)


def build_ar_case(positions, partial_correlations):
    factor = build_ar_factor(positions, partial_correlations)
    return factor, build_ar_matrix(positions, get_coefficients(factor))


MARKOV_CASES = {
    "exponential": build_exponential_case(TIMES, 0.1),
    "exponential without noise": build_exponential_case(TIMES, 1e-9),
    "exponential, unsorted and repeated": build_exponential_case(REPEATED_TIMES, 0.3),
    "ar1 with absent steps": (AR1(STEPS, np.arctanh(-0.7)), build_ar_matrix(STEPS, [-0.7])),
    "ar2": build_ar_case(np.arange(45), [0.8, -0.5]),
    "ar3 with absent steps": build_ar_case(STEPS, [0.7, -0.4, 0.3]),
}
CASES = (
    MARKOV_CASES
    | {f"nu {nu}": build_planar_case(nu) for nu in (0.3, 0.5, 1.5, 2.5, 4.0)}
    | {
        "short ar4": build_ar_case(np.arange(5), [0.5, 0.3, -0.6, 0.2]),
        "ar2 with one absent step": build_ar_case(np.array([3, 5, 6, 7]), [0.5, 0.3]),
    }
)


@pytest.mark.parametrize("name", CASES)
def test_products_match_the_textbook_matrix(name):
    factor, matrix = CASES[name]
    identity, precision = np.eye(factor.size), np.linalg.inv(matrix)
    whitener, root = factor.whiten(identity, -2), factor.apply_symmetric_root(identity, -2, False)
    assert_allclose(factor.build_matrix(), matrix, atol=1e-10)
    assert_allclose(factor.apply(identity, -1), matrix, atol=1e-10)
    assert_allclose(whitener @ factor.build_root_matrix(), identity, atol=1e-10)
    assert_allclose(factor.whiten_transposed(identity, -1), whitener, atol=1e-10)
    assert_allclose(root @ root, matrix, atol=1e-9)
    assert_allclose(factor.apply_symmetric_root(root, -1, True), identity, atol=1e-9)
    assert_allclose(factor.compute_precisions(), precision.diagonal())
    assert factor.log_det == pytest.approx(np.linalg.slogdet(matrix).logabsdet, abs=1e-9)
    assert_allclose(
        factor.compute_expected_statistic(np.full(factor.size, 2.0)),
        2 * factor.compute_statistic(np.linalg.cholesky(matrix), -2),
        atol=1e-9,
    )


@pytest.mark.parametrize("name", CASES)
def test_batch_of_factors_matches_its_members(name):
    factor = CASES[name][0]
    vectors = np.random.default_rng(1).uniform(0, 0.3, (3, factor.parameter_count))
    batch, x = (
        factor.from_vector(vectors),
        np.random.default_rng(2).normal(size=(3, factor.size, 2)),
    )
    for index, member in enumerate(map(factor.from_vector, vectors)):
        for method in ("whiten", "colorize", "whiten_transposed"):
            expected = getattr(member, method)(x[index], -2)
            assert_allclose(getattr(batch, method)(x, -2)[index], expected, atol=1e-10)
        assert_allclose(batch.compute_precisions()[index], member.compute_precisions())
        assert_allclose(batch.log_det[index], member.log_det)
        assert_allclose(
            batch.compute_statistic(x, -2, 1)[index], member.compute_statistic(x[index], -2)
        )


@pytest.mark.parametrize("name", CASES)
def test_correlation_function_gives_the_matrix(name):
    factor, matrix = CASES[name]
    function, (first, second) = factor.get_correlation_function(), np.triu_indices(factor.size, 1)
    actual = function.compute_correlations(function.measure_distances(first, second))
    assert_allclose(actual, matrix[function.indices[first], function.indices[second]], atol=1e-10)


def test_long_exponential_factor_is_markov():
    assert isinstance(CASES["exponential"][0], MarkovMatern)
    assert isinstance(CASES["exponential, unsorted and repeated"][0].inner, MarkovMatern)


@pytest.mark.parametrize("nu", [0.5, 1.5, np.inf])
def test_kernel_on_the_sphere_is_positive_definite(nu):
    longitudes = np.arange(0.0, 360, 15)  # great-circle distance fails here for a smooth kernel
    slices = build_slices(np.arange(24), lat=0 * longitudes, lon=longitudes)
    factor = build_matern_factor(Matern(nu, ["lat", "lon"], "haversine"), slices, 2e4, 1e-9)
    matrix = factor.compute_matrix(np.array([2e4, 0.0]))
    assert np.linalg.eigvalsh(matrix).min() > -1e-12
    antipodal_distance = factor.get_correlation_function().measure_distances(0, 12)
    assert antipodal_distance == pytest.approx(6371 * (np.pi if nu == 0.5 else 2), rel=1e-5)


@pytest.mark.parametrize("name", MARKOV_CASES)
@pytest.mark.parametrize("is_uniform", [False, True])
def test_banded_conditioning_matches_dense_blocks(name, is_uniform, monkeypatch):
    rng, chain = np.random.default_rng(3), MARKOV_CASES[name][0]
    chain = embed_factor(chain, np.delete(np.arange(chain.size + 1), 4), chain.size + 1)
    factors = (CASES["short ar4"][0], chain, CASES["ar2 with one absent step"][0])
    covariance = Kronecker(factors, 1.7)
    data = covariance.colorize(rng.normal(size=(2, *covariance.ranks)))
    mask = rng.random((2, 5, chain.size, 1 if is_uniform else 4)) < 0.15
    mask = np.broadcast_to(mask, data.shape).copy()
    mask[1, :, 7] = True
    outputs = ConditioningOutputs(True, True, True, np.array([1.0, 2.5]))
    monkeypatch.setattr(pattern, "FIXED_OPERATIONS", 0)

    def condition_along(chain_mode):
        cost = property(lambda banded: 0 if banded.chain_mode == chain_mode else np.inf)
        monkeypatch.setattr(pattern.BandedLayout, "operation_count", cost)
        return pattern.MissingPattern(mask).condition(data, covariance, outputs)

    results = condition_along(None), condition_along(1)
    expected, actual = results
    assert isinstance(actual.scatter, pattern.PartialScatter)
    assert not isinstance(expected.scatter, pattern.PartialScatter)
    for field in ("filled", "dimensions", "log_dets", "variances"):
        assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-8)
    for mode in range(3):
        statistics = (each.scatter.sum_statistics([mode])[0] for each in results)
        assert_allclose(*statistics, atol=1e-8, rtol=1e-9)
    assert_allclose(*(each.scatter.compute_mode_scatter(1) for each in results))


@pytest.mark.parametrize("size", [8, 70])
def test_matern_extends_to_new_coordinates(size):
    times = np.append(REPEATED_TIMES[:size], [70.5, -2, 30.25])
    factor, _ = build_exponential_case(times[:size], 0.2)
    extended = factor.append_slices(build_slices(times))
    assert_allclose(extended.build_matrix(), build_exponential_case(times, 0.2)[1], atol=1e-10)
    assert (extended.get_precision_band() is not None) == (size == 70)


@pytest.mark.parametrize("frequency", ["D", "ME", "-2h"])
@pytest.mark.parametrize("order", [1, 2])
def test_autoregression_extends_to_new_dates(order, frequency):
    steps = np.array([2, 3, 4, 7, 8, 9, 15, 0, 5])
    dates = pd.date_range("2021-01-31", periods=16, freq=frequency)[steps]
    factor = create_factor(AR(order), build_slices(dates[:6])).from_vector(np.full(order, 0.4))
    coefficients = [factor.rho] if order == 1 else get_coefficients(factor)
    extended = factor.append_slices(build_slices(dates))
    assert_allclose(extended.build_matrix(), build_ar_matrix(steps, coefficients), atol=1e-12)


@pytest.mark.parametrize(
    ("spec", "labels", "message"),
    [
        (STRUCTURES["full"], [0, 1, 2, 3], "full factor of .* does not determine"),
        (STRUCTURES["diagonal"], [0, 1, 2, 3], "Fit Matern, AR"),
        (AR(2), [0, 1, 2, 3.5], "not multiples of the step, 1"),
        (AR(1), [0, 1, 2, 2], "same step"),
        (AR(1), [0, 1, 1 + np.sqrt(2), 5], "count slices"),
        (AR(1), list("abcd"), "define no step"),
        (Matern(coordinates=[0, 1, 2]), [0, 1, 2, 3], "as an array"),
        (Matern(), [0, 1, 2, np.nan], "missing or infinite"),
    ],
)
def test_undetermined_extension_is_refused(spec, labels, message):
    with pytest.raises(InputError, match=message):
        create_factor(spec, build_slices(labels[:3])).append_slices(build_slices(labels))
