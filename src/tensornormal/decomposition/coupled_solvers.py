"""Non-negative updates of a CP mode whose slices are correlated, and so form one problem."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..covariance.factors.base import Factor
from ..linalg import Array
from .contraction import compute_khatri_rao
from .nnls import MAX_STEPS_PER_VARIABLE, run_block_pivoting
from .solvers import ModeSolver, NonnegativeSolver

# Keeps dependent components solvable. Correlation amplifies round-off, so it exceeds the ridges of
# uncorrelated slices. It penalizes the change of the rows, and so moves no optimum.
COUPLED_RIDGE = 1e-8
# Pivoting is fast from a good guess, but can wander under a nearly singular factor. A slower,
# monotone method takes over after this many steps.
MAX_DENSE_PIVOTING_STEPS = 12
# After whitening and its inverse, a zero is below this fraction of its row's largest value.
ZERO_TOLERANCE = 1e-11


class _CoupledSolver(NonnegativeSolver):
    """Keeps the colorized rows non-negative.

    The variables are those rows in units of each slice's standard deviation, so that no tolerance
    depends on the data's units.
    """

    def __init__(self, factor: Factor) -> None:
        self.factor = factor
        deviations = np.sqrt(factor.compute_variances())[..., None, :]
        self.deviations = np.broadcast_to(deviations, (*factor.batch_shape, 1, factor.size))

    def _to_variables(self, rows: Array) -> Array:
        return self.factor.colorize(rows, -1) / self.deviations

    def _to_rows(self, variables: Array) -> Array:
        return self.factor.whiten(variables * self.deviations, -1)

    def _minimize(self, grams: Array, targets: Array, rows: Array) -> Array:
        gram = grams[..., 0] + COUPLED_RIDGE * np.eye(rows.shape[-2])
        is_free = _find_positive(self._to_variables(rows))
        return self._to_rows(self._solve_variables(gram, targets + COUPLED_RIDGE * rows, is_free))

    @abstractmethod
    def _solve_variables(self, gram: Array, targets: Array, is_free: Array) -> Array:
        """Return the optimal variables, given a guess `is_free` of the positive ones."""

    def project(self, rows: Array) -> Array:
        return self._to_rows(np.maximum(self._to_variables(rows), 0))


class DenseCoupledSolver(_CoupledSolver):
    """Solves for the multipliers of the active bounds, which keeps the rows on the support."""

    @cached_property
    def _root(self) -> Array:
        return self.factor.build_root_matrix() / self.deviations.mT

    @cached_property
    def _correlations(self) -> Array:
        return self._root @ self._root.mT

    def _solve_variables(self, gram: Array, targets: Array, is_free: Array) -> Array:
        batch = targets.shape[:-2]
        roots, correlations = (
            np.broadcast_to(matrix, batch + matrix.shape[-2:])
            for matrix in (self._root, self._correlations)
        )
        solution = np.empty(is_free.shape)
        for index in np.ndindex(batch):
            problem = _DualProblem(gram[index], targets[index], roots[index], correlations[index])
            solution[index] = problem.solve(is_free[index])
        return solution

    def project(self, rows: Array) -> Array:
        if self.factor.rank == self.factor.size:
            return super().project(rows)
        # Clipping would leave the support.
        identity = np.eye(rows.shape[-2]) * np.ones((*rows.shape[:-2], 1, 1))
        return self._minimize(identity[..., None], rows, rows)


class _DualProblem:
    """The solution is the unconstrained `optimum` plus G⁻¹ Λ C, for multipliers Λ ≥ 0.

    G is the Gram matrix, and C the correlation matrix of the slices, with the given `root`.
    """

    def __init__(self, gram: Array, targets: Array, root: Array, correlations: Array) -> None:
        self.root, self.correlations = root, correlations
        self.whitener = np.linalg.inv(np.linalg.cholesky(gram))
        self.inverse, self.whitened = self.whitener.T @ self.whitener, self.whitener @ targets
        self.optimum = self.inverse @ targets @ root.T

    def solve(self, is_free: Array) -> Array:
        if self.root.shape[0] == self.root.shape[1]:  # or else the bounds may be dependent
            solution, is_optimal = run_block_pivoting(
                self._solve_face,
                is_free.reshape(-1, 1),
                abs(self.optimum).max()[None],
                MAX_DENSE_PIVOTING_STEPS,
            )
            if is_optimal:
                return solution.reshape(is_free.shape)
        return self._run_active_set(~is_free)

    def _solve_face(self, indices: Array, is_free: Array) -> Array:
        is_active = ~is_free.reshape(self.optimum.shape)
        components, slices = is_active.nonzero()
        matrix = self.inverse[components][:, components] * self.correlations[slices][:, slices]
        gradient = np.zeros(is_active.shape)
        gradient[is_active] = np.linalg.solve(matrix, self.optimum[is_active])
        values = self.optimum - self.inverse @ gradient @ self.correlations
        return np.where(is_active, gradient, values).reshape(-1, 1)

    def _run_active_set(self, is_candidate: Array) -> Array:
        """Find the multipliers by Lawson and Hanson's method, adding bounds that are violated."""
        from scipy.optimize import nnls

        values = self.optimum
        tolerances = ZERO_TOLERANCE * abs(values).max(axis=-1, keepdims=True)
        is_violated = values < -tolerances
        while is_violated.any():
            is_candidate = is_candidate | is_violated
            components, slices = is_candidate.nonzero()
            design = compute_khatri_rao([self.whitener.T[components], self.root[slices]]).T
            multipliers, _ = nnls(
                design, -self.whitened.ravel(), maxiter=MAX_STEPS_PER_VARIABLE * len(slices)
            )
            whitened = self.whitened + (design @ multipliers).reshape(self.whitened.shape)
            values = self.whitener.T @ whitened @ self.root.T
            values[components[multipliers > 0], slices[multipliers > 0]] = 0
            is_violated = (values < -tolerances) & ~is_candidate
        return np.where(values > tolerances, values, 0.0)


class BandedCoupledSolver(_CoupledSolver):
    """For a banded precision. Time and memory are linear in the number of slices."""

    def __init__(self, factor: Factor, bandwidth: int) -> None:
        super().__init__(factor)
        # Columns that are `period` apart share no row, so one product gives all of them.
        period, slices = 2 * bandwidth + 1, np.arange(factor.size)
        combs = (slices % period == np.arange(period)[:, None]) * self.deviations
        columns = factor.solve(combs, -1) * self.deviations
        rows = slices[:, None] + np.arange(bandwidth + 1)
        # Entry (i, k) is the precision between the slices i + k and i.
        self.precision_bands = columns[..., slices[:, None] % period, rows % factor.size] * (
            rows < factor.size
        )

    def _build_bands(self, gram: Array) -> Array:
        """Return the lower bands of the Hessian, whose variables are ordered by slice."""
        rank, lag_count = gram.shape[-1], self.precision_bands.shape[-1]
        components = np.arange(rank)[:, None]
        lags, others = np.divmod(components + np.arange(lag_count * rank), rank)
        products = gram[..., components, others] * (lags < lag_count)
        bands = self.precision_bands[..., lags % lag_count] * products[..., None, :, :]
        return bands.reshape(-1, self.factor.size * rank, lag_count * rank)

    def _solve_variables(self, gram: Array, targets: Array, is_free: Array) -> Array:
        from scipy.linalg import solveh_banded
        from scipy.linalg.blas import dsbmv

        all_bands, (rank, size) = self._build_bands(gram), targets.shape[-2:]
        band_count = all_bands.shape[-1]
        gradients = self.factor.whiten_transposed(targets, -1) * self.deviations
        gradients = gradients.mT.reshape(-1, size * rank)

        def solve_face(indices: Array, is_free: Array) -> Array:
            # The members form one block-diagonal system, in which bound variables are decoupled.
            bands, gradient = all_bands[indices].reshape(-1, band_count), gradients[indices].ravel()
            is_free = is_free.T.ravel()
            padded = np.concat([is_free, np.zeros(band_count - 1, bool)])
            face_bands = bands * (sliding_window_view(padded, band_count) & is_free[:, None])
            face_bands[:, 0] = bands[:, 0]
            values = solveh_banded(face_bands.T, gradient * is_free, lower=True, check_finite=False)
            gradient = gradient - dsbmv(band_count - 1, 1.0, bands.T, values, lower=1)
            return np.where(is_free, values, gradient).reshape(len(indices), -1).T

        solution, _ = run_block_pivoting(
            solve_face, is_free.mT.reshape(-1, size * rank).T, abs(gradients).max(axis=-1)
        )
        return solution.T.reshape(is_free.mT.shape).mT


def create_nonnegative_solver(factor: Factor) -> ModeSolver:
    """Return the solver for a non-negative mode that is whitened by `factor`."""
    if factor.is_uncorrelated:
        return NonnegativeSolver()
    factor = factor.nonconstant_factor
    if (bandwidth := factor.precision_bandwidth) is None:
        return DenseCoupledSolver(factor)
    return BandedCoupledSolver(factor, bandwidth)


def restore_zeros(rows: Array, factor: Factor) -> Array:
    """Return colorized non-negative `rows` without the round-off at their active bounds."""
    if factor.is_uncorrelated:
        return rows
    deviations = np.sqrt(factor.compute_variances())[..., None, :]
    return np.where(_find_positive(rows / np.where(deviations > 0, deviations, 1)), rows, 0.0)


def _find_positive(rows: Array) -> Array:
    return rows > ZERO_TOLERANCE * abs(rows).max(axis=-1, keepdims=True)
