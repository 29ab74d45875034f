"""Batched non-negative least squares, against SciPy."""

import numpy as np
import pytest
from scipy.optimize import nnls

from tensornormal.decomposition.nnls import solve_by_enumeration, solve_nnls


@pytest.mark.parametrize("size", [1, 3, 12])
@pytest.mark.parametrize("offset", [0, 10])
def test_solution_matches_scipy(size, offset):
    rng = np.random.default_rng(0)
    units = 10.0 ** rng.integers(-6, 6, size)
    designs = (rng.standard_normal((40, 15, size)) + offset) * units
    responses = rng.standard_normal((2, 40, 15)) + offset
    solution = solve_nnls(designs.mT @ designs, np.matvec(designs.mT, responses))
    expected = [
        [nnls(design / units, response)[0] for design, response in zip(designs, each, strict=True)]
        for each in responses
    ]
    np.testing.assert_allclose(solution * units, expected, atol=1e-8)
    np.testing.assert_array_equal(solution == 0, np.equal(expected, 0))


def test_zero_and_repeated_columns():
    design = np.array([[1.0, 0, 1, 0], [2, 0, 2, 1]])
    solution = solve_nnls(design.T @ design, design.T @ [1.0, 3])
    np.testing.assert_allclose(design @ solution, [1, 3])
    assert solution[1] == solution.min() == 0


@pytest.mark.parametrize(("batch", "size"), [((), 1), ((), 6), ((3,), 4), ((2, 3), 2)])
def test_enumeration_matches_pivoting(batch, size):
    rng = np.random.default_rng(0)
    designs = rng.standard_normal((*batch, 15, size)) + 1
    designs /= np.linalg.norm(designs, axis=-2, keepdims=True)
    grams, targets = designs.mT @ designs, designs.mT @ rng.standard_normal((*batch, 15, 30))
    solution = solve_by_enumeration(grams, targets)
    expected = solve_nnls(grams[..., None, :, :], targets.mT).mT
    np.testing.assert_allclose(solution, expected, atol=1e-10)
    np.testing.assert_array_equal(solution == 0, expected == 0)


def test_enumeration_refuses_dependent_columns_and_many_variables():
    assert solve_by_enumeration(np.ones((2, 2)) + 1e-12 * np.eye(2), np.ones((2, 5))) is None
    assert solve_by_enumeration(np.eye(40), np.ones((40, 5))) is None
