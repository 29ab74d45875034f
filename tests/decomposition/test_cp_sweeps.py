"""The fast paths of a CP sweep, against one dense least-squares problem for each mode."""

import numpy as np
import pytest
from scipy.optimize import nnls

from tensornormal.covariance.factors.ar1 import AR1
from tensornormal.decomposition import coupled_solvers
from tensornormal.decomposition.contraction import reconstruct_cp, reconstruct_tucker
from tensornormal.decomposition.coupled_solvers import BandedCoupledSolver, DenseCoupledSolver
from tensornormal.decomposition.cp import build_compressed_cp_sweep, build_cp_sweep, rescale_factors
from tensornormal.decomposition.solvers import ModeSolver, NonnegativeSolver

SHAPE, RANK = (8, 7, 6), 2


def run_dense_sweep(tensor, mask, factors, modes, is_nonnegative):
    factors = list(factors)
    for mode in modes:
        shape = factors[mode].shape
        columns = [
            reconstruct_cp([*factors[:mode], unit.reshape(shape), *factors[mode + 1 :]])[mask]
            for unit in np.eye(factors[mode].size)
        ]
        solve = nnls if is_nonnegative else np.linalg.lstsq
        factors[mode] = solve(np.transpose(columns), tensor[mask])[0].reshape(shape)
    return reconstruct_cp(factors)


@pytest.mark.parametrize("solver", [ModeSolver(), NonnegativeSolver()])
@pytest.mark.parametrize(
    ("pattern_shape", "observed_fraction", "modes"),
    [
        (SHAPE, 1.0, (0, 1, 2)),
        (SHAPE, 0.5, (0, 1, 2)),
        ((1, 7, 6), 0.8, (0, 1, 2)),
        ((8, 1, 6), 0.5, (0, 2, 1)),
        ((1, 7, 6), 0.5, (1, 2, 0)),
    ],
)
def test_masked_sweep_of_a_batch(pattern_shape, observed_fraction, modes, solver):
    rng = np.random.default_rng(0)
    mask = np.broadcast_to(np.indices(pattern_shape).sum(0) % 6 < 6 * observed_fraction, SHAPE)
    tensors = (rng.standard_normal((3, *SHAPE)) + 0.5) * mask
    starts = [rng.random((3, RANK, size)) ** 2 for size in SHAPE]
    sweep = build_cp_sweep(tensors, [solver] * 3, mask * 1.0)
    factors, explained, _ = sweep(rescale_factors(starts, for_sweeps=True))
    fitted = reconstruct_cp(rescale_factors(factors, for_sweeps=False))
    is_nonnegative = isinstance(solver, NonnegativeSolver)
    for index, tensor in enumerate(tensors):
        start = [rows[index] for rows in starts]
        expected = run_dense_sweep(tensor, mask, start, modes, is_nonnegative)
        np.testing.assert_allclose(fitted[index][mask], expected[mask], atol=1e-6)
        np.testing.assert_allclose(explained[index], np.sum(expected[mask] ** 2))


def test_compressed_sweep():
    rng, solvers = np.random.default_rng(0), [NonnegativeSolver()] * 3
    core, bases = rng.standard_normal((4, 3, 2)), []
    for rank, size in zip(core.shape, SHAPE, strict=True):
        bases.append(np.linalg.qr(rng.standard_normal((size, rank))).Q.T)
    start = rescale_factors([rng.random((RANK, size)) for size in SHAPE], for_sweeps=True)
    actual = build_compressed_cp_sweep(core, bases, solvers)(start)[0]
    expected = build_cp_sweep(reconstruct_tucker(core, bases), solvers)(start)[0]
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-10)


@pytest.mark.parametrize("route", ["banded", "dense", "active set"])
def test_coupled_solver_with_a_batch_of_factors(route, monkeypatch):
    rng, positions = np.random.default_rng(0), np.delete(np.arange(24), [5, 6, 11])
    rhos, size = np.array([0.3, 0.995, -0.9]), len(positions)
    factor = AR1(positions, np.arctanh(rhos))
    solver = BandedCoupledSolver(factor, 1) if route == "banded" else DenseCoupledSolver(factor)
    if route == "active set":
        monkeypatch.setattr(coupled_solvers, "MAX_DENSE_PIVOTING_STEPS", 1)
    designs, responses = rng.random((3, 9, 4)), rng.standard_normal((3, 9, size))
    grams, targets = (designs.mT @ designs)[..., None], designs.mT @ responses
    rows, _ = solver.solve(grams, targets, np.zeros_like(targets))
    for index, solution in enumerate(factor.colorize(rows, -1)):
        whitener = AR1(positions, np.arctanh(rhos[index])).whiten(np.eye(size), -2)
        expected, _ = nnls(np.kron(designs[index], whitener), responses[index].ravel())
        assert 0 < np.count_nonzero(expected) < expected.size
        np.testing.assert_allclose(solution.ravel(), expected, atol=1e-6)
