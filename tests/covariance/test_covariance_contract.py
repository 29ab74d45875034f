"""Every factor and every covariance agrees with its own dense matrix."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from coordinate_factors import build_contract_factors
from custom_components import KroneckerPlusWhite, PoweredExponential
from numpy.testing import assert_allclose
from scipy import stats

from tensornormal.components import RECORD_TYPES
from tensornormal.covariance.factors.base import Factor, ModeSummary
from tensornormal.covariance.factors.bounded_diagonal import BoundedDiagonal
from tensornormal.covariance.factors.known import build_known_factor
from tensornormal.covariance.factors.known_diagonal import build_known_diagonal
from tensornormal.covariance.factors.subset import embed_factor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.covariance.nonseparable.cell_scaled import CellScaled
from tensornormal.covariance.nonseparable.core import CoreShrinkage
from tensornormal.covariance.nonseparable.scaling_basis import ScalingBasis
from tensornormal.covariance.nonseparable.two_terms import Nugget, TwoTerms
from tensornormal.covariance.structures import STRUCTURES
from tensornormal.estimation.model import Model
from tensornormal.estimation.optimizer import OptimizerOptions, Status
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit
from tensornormal.inference.bootstrap import BootstrapDesign
from tensornormal.means.additive import AdditiveMean
from tensornormal.missing.pattern import MissingPattern
from tensornormal.missing.results import ConditioningOutputs
from tensornormal.naming import AxisNames

SIZE, FIBER_COUNT, OTHER_SIZE = 5, 60, 3
NAMES = AxisNames()
RNG = np.random.default_rng(0)
FIBERS = np.linalg.cholesky(dense.build_ar1(SIZE, 0.6)) @ RNG.standard_normal((SIZE, FIBER_COUNT))


def compute_statistic(factor, fibers):
    prepared = factor.whiten(fibers, -2) if factor.is_dense else fibers
    return factor.compute_statistic(prepared, -2, fibers.ndim - 2) / fibers.shape[-1]


def estimate_factor(spec, size=SIZE):
    start = spec.create_factor(ModeSummary(np.arange(size), np.ones(size), FIBER_COUNT))
    return start.update_parameters(compute_statistic(start, FIBERS[:size]), True).factor


FACTORS = {name: estimate_factor(spec) for name, spec in STRUCTURES.items()} | {
    "parametric": estimate_factor(PoweredExponential(1.5)),
    "bounded diagonal": estimate_factor(BoundedDiagonal),
    "known": build_known_factor(dense.draw_factor(SIZE, RNG), 0, NAMES),
    "known diagonal": build_known_diagonal(np.arange(1.0, SIZE + 1), 0, NAMES),
    "singular": build_known_factor(np.cov(FIBERS - FIBERS.mean(axis=0)), 0, NAMES),
    "subset": embed_factor(estimate_factor(STRUCTURES["full"], 3), np.array([0, 2, 3]), SIZE),
}
FACTORS |= build_contract_factors(SIZE)
OTHER_FACTOR = build_known_factor(dense.draw_factor(OTHER_SIZE, RNG), 1, NAMES)
COVARIANCES = {name: Kronecker((factor, OTHER_FACTOR), 1.7) for name, factor in FACTORS.items()}
COVARIANCES["not separable"] = KroneckerPlusWhite(COVARIANCES["known"].with_scale(1.0), 0.5, 1.7)
FULL_FACTOR = estimate_factor(STRUCTURES["full"], OTHER_SIZE)


def build_two_terms(factor):
    """Return terms that differ clearly, so that a small sample determines them."""
    start = TwoTerms.extend(Kronecker((factor, FULL_FACTOR), 1.7))
    pairs = []
    for pair in start.pairs:
        first = pair.factors[0]
        fibers = (FIBERS * (-1.3) ** np.arange(SIZE)[:, None])[: first.size]
        second = first.update_parameters(compute_statistic(first, fibers), True).factor
        pairs.append(pair.with_factor(1, second))
    return replace(start, pairs=tuple(pairs), weights=(1.0, 0.3))


COVARIANCES |= {
    f"nugget {name}": Nugget.extend(Kronecker((factor, FULL_FACTOR), 1.7))
    for name, factor in FACTORS.items()
    if factor.parameter_count or not factor.is_uncorrelated
} | {
    f"two terms {name}": build_two_terms(factor)
    for name, factor in FACTORS.items()
    if factor.parameter_count
}


def build_cell_scaled(base):
    basis = ScalingBasis.from_covariance(base)
    log_scales = basis.to_tensor(basis.to_coefficients(0.3 * RNG.standard_normal(base.shape)))
    return CellScaled(base, log_scales, penalty=0.0)


def build_core(base, observation_count):
    residuals = base.colorize(RNG.standard_normal((observation_count, *base.ranks)))
    return CoreShrinkage(base, 0.6, 0.5, 0.8, None, None).fit_residuals(base, residuals)


COVARIANCES |= {
    f"cell variance {name}": build_cell_scaled(COVARIANCES[name])
    for name in ("full", "ar1", "diagonal", "singular", "subset", "nugget ar1")
}
COVARIANCES |= {
    f"core {name}": build_core(COVARIANCES[name], count)
    for name, count in [("full", 6), ("ar1", 40), ("singular", 6), ("cell variance subset", 6)]
}
REGULAR_NAMES = [name for name, covariance in COVARIANCES.items() if not covariance.is_singular]


def build_matrix(operator, shape):
    """Return the matrix of a linear operator on tensors, with cells in C order."""
    size = np.prod(shape)
    return operator(np.eye(size).reshape(size, *shape)).reshape(size, -1).T


def draw_data(covariance, shape, seed=1):
    noise = np.random.default_rng(seed).standard_normal((*shape, *covariance.ranks))
    return covariance.colorize(noise)


def compute_log_likelihood(covariance, residuals):
    matrix = build_matrix(covariance.apply, covariance.shape)
    rows = residuals.reshape(len(residuals), -1)
    return sum(
        stats.multivariate_normal.logpdf(row[mask], cov=matrix[np.ix_(mask, mask)])
        for row, mask in zip(rows, ~np.isnan(rows), strict=True)
    )


def test_contract_covers_every_registered_factor():
    registered = {cls for cls in RECORD_TYPES.values() if issubclass(cls, Factor)}
    assert registered == {*map(type, FACTORS.values())}


@pytest.mark.parametrize("name", FACTORS)
def test_factor_operations_match_its_matrix(name):
    factor, identity = FACTORS[name], np.eye(SIZE)
    matrix, whitener = factor.build_matrix(), factor.whiten(identity, -2)
    root = factor.apply_symmetric_root(identity, -2, False)
    assert_allclose(whitener @ matrix @ whitener.T, np.eye(factor.rank), atol=1e-10)
    assert_allclose(factor.apply(identity, -2), matrix, atol=1e-10)
    assert_allclose(root @ root, matrix, atol=1e-10)
    assert_allclose(factor.compute_variances(), matrix.diagonal())
    assert_allclose(factor.compute_precisions(), (whitener**2).sum(axis=0))
    expected_log_det = np.log(np.linalg.eigvalsh(matrix)[-factor.rank :]).sum()
    assert factor.log_det == pytest.approx(expected_log_det, abs=1e-10)


@pytest.mark.parametrize("name", FACTORS)
def test_factor_survives_its_record(name):
    factor = FACTORS[name]
    restored = RECORD_TYPES[factor.record_kind].from_record(factor.to_record())
    assert_allclose(restored.build_matrix(), factor.build_matrix())
    assert restored.describe() == factor.describe()


@pytest.mark.parametrize("name", FACTORS)
def test_batch_update_of_a_factor_matches_separate_updates(name):
    factor = FACTORS[name]
    if not factor.parameter_count:
        assert not list(factor.list_parameters())
        return
    batch = np.stack([FIBERS[:, :30], FIBERS[:, 30:]])
    batch_update = factor.update_parameters(compute_statistic(factor, batch), True)
    for index, fibers in enumerate(batch):
        update = factor.update_parameters(compute_statistic(factor, fibers), True)
        assert np.broadcast_to(batch_update.mean_square, 2)[index] == pytest.approx(
            update.mean_square, rel=1e-4
        )
        for operation in "apply", "solve":
            actual = getattr(batch_update.factor, operation)(batch, -2)[index]
            assert_allclose(actual, getattr(update.factor, operation)(fibers, -2), atol=1e-3)
        parameters = batch_update.factor.list_parameters(), update.factor.list_parameters()
        for actual, expected in zip(*parameters, strict=True):
            assert_allclose(actual.values[index], expected.values, rtol=1e-4)


@pytest.mark.parametrize("name", COVARIANCES)
def test_covariance_operations_match_its_matrix(name):
    covariance = COVARIANCES[name]
    shape, ranks = covariance.shape, covariance.ranks
    matrix, root = build_matrix(covariance.apply, shape), build_matrix(covariance.colorize, ranks)
    whitener = build_matrix(covariance.whiten, shape)
    precision, deviations = whitener.T @ whitener, np.sqrt(matrix.diagonal())
    assert_allclose(root @ root.T, matrix, atol=1e-10)
    assert_allclose(whitener @ root, np.eye(covariance.rank), atol=1e-10)
    assert_allclose(build_matrix(covariance.whiten_transposed, ranks), whitener.T, atol=1e-10)
    assert_allclose(build_matrix(covariance.solve, shape), precision, atol=1e-10)
    assert_allclose(covariance.compute_deviations().ravel(), deviations)
    scaled_precision = precision * np.outer(deviations, deviations)
    assert_allclose(covariance.compute_variance_inflations().ravel(), scaled_precision.diagonal())
    column = covariance.compute_precision_column((0, 1))
    assert_allclose(column.ravel(), scaled_precision[1], atol=1e-10)
    for cells in (np.array([7, 0, 8]), np.arange(len(matrix))[:1:-1]):
        (block,) = covariance.compute_precision_blocks(cells[None])
        assert_allclose(block, precision[np.ix_(cells, cells)], atol=1e-10)
    eigenvalues = np.linalg.eigvalsh(matrix)[-covariance.rank :]
    assert covariance.log_det_per_cell == pytest.approx(np.log(eigenvalues).mean())
    product = covariance.approximate_separably()
    assert_allclose(build_matrix(product.project, shape) @ root, root, atol=1e-10)
    assert product.ranks == ranks
    shaped_root = build_matrix(lambda x: covariance.apply_symmetric_root(x, False), shape)
    assert_allclose(shaped_root @ shaped_root.T, matrix, atol=1e-10)
    inverse_root = build_matrix(lambda x: covariance.apply_symmetric_root(x, True), shape)
    assert_allclose(shaped_root @ inverse_root @ root, root, atol=1e-10)
    standardized = build_matrix(covariance.standardize, shape) @ root
    assert_allclose(standardized.T @ standardized, np.eye(covariance.rank), atol=1e-10)


@pytest.mark.parametrize("name", COVARIANCES)
def test_vector_determines_the_covariance_up_to_its_scale(name):
    origin = COVARIANCES[name]
    data = draw_data(origin, (20,))
    start = Model(AdditiveMean.from_data(data, []), origin)
    moved = create_problem(data).optimize(start, OptimizerOptions()).model.covariance
    restored = origin.from_vector(moved.to_vector(origin))
    actual, expected = (build_matrix(each.apply, origin.shape) for each in (restored, moved))
    assert_allclose(actual / actual.trace(), expected / expected.trace(), atol=1e-9)


@pytest.mark.parametrize("name", REGULAR_NAMES)
def test_conditioning_matches_the_dense_distribution(name):
    covariance = COVARIANCES[name]
    matrix, data = build_matrix(covariance.apply, covariance.shape), draw_data(covariance, (6,))
    missing_mask = (
        np.random.default_rng(2).random(data.shape) < np.linspace(0, 0.8, 6)[:, None, None]
    )
    outputs = ConditioningOutputs(log_dets=True, variances=True)
    result = MissingPattern(missing_mask).condition(data, covariance, outputs)
    for index, row in enumerate(data.reshape(len(data), -1)):
        mask = ~missing_mask[index].ravel()
        block = matrix[np.ix_(mask, mask)]
        gain = np.linalg.solve(block, matrix[mask]).T
        assert_allclose(result.filled[index].ravel(), gain @ row[mask], atol=1e-9)
        expected_variances = (matrix - gain @ matrix[mask]).diagonal()
        assert_allclose(result.variances[index].ravel(), expected_variances, atol=1e-9)
        assert result.log_dets[index] == pytest.approx(np.linalg.slogdet(block).logabsdet)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("name", [name for name in REGULAR_NAMES if "shrunk" not in name])
def test_optimizer_ends_at_a_maximum_of_the_dense_likelihood(name, missing_fraction):
    rng, data = np.random.default_rng(3), 2 + draw_data(COVARIANCES[name], (25,))
    start = Model(AdditiveMean.from_data(data, [0]), COVARIANCES[name])
    data[rng.random(data.shape) < missing_fraction] = np.nan
    result = create_problem(data).optimize(start, OptimizerOptions(1e-11))
    covariance, residuals = result.model.covariance, data - result.model.mean.get_values()
    maximum = compute_log_likelihood(covariance, residuals)
    assert result.status == Status.CONVERGED
    assert result.log_likelihood * np.isfinite(data).sum() == pytest.approx(maximum)
    direction = rng.standard_normal(len(covariance.to_vector(covariance)))
    for step in (-1e-3, 1e-3):
        assert compute_log_likelihood(covariance, residuals + step) < maximum
        rescaled = covariance.with_scale(covariance.scale * (1 + step))
        assert compute_log_likelihood(rescaled, residuals) < maximum
        moved = covariance.from_vector(step * direction)
        assert compute_log_likelihood(moved, residuals) < maximum + 1e-7


@pytest.mark.parametrize("name", REGULAR_NAMES)
def test_batch_refit_matches_separate_fits(name):
    covariance = COVARIANCES[name]
    count = 25 if covariance.is_separable else 300
    batch = draw_data(covariance, (3, count))
    start = Model(AdditiveMean.from_data(batch[0], []), covariance)
    refits = BootstrapDesign(start, count).refit(batch, start)
    separate = [repeat_fit(create_problem(data), start, OptimizerOptions()) for data in batch]
    expected = [result.log_likelihood * batch[0].size for result in separate]
    assert np.all(refits.status != Status.DEGENERATE)
    if covariance.is_separable:
        assert_allclose(refits.log_likelihood, expected, atol=0.1)
    elif covariance.maximizes_likelihood:  # a sum of two terms may have several maxima
        assert np.all(refits.log_likelihood > np.subtract(expected, 0.1))
        assert abs(np.median(refits.log_likelihood - expected)) < 0.1
    elif "shrunk" not in name:
        deviations = [result.model.covariance.compute_deviations() for result in separate]
        assert_allclose(refits.model.covariance.compute_deviations(), deviations, rtol=0.01)
