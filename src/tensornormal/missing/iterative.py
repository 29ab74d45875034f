"""Conditioning by conjugate gradients, for blocks that are too large to factorize.

The conditional mean is the solution of a linear system. Outputs that need the conditional
covariance are estimated from seeded draws, and the log-determinant by Lanczos quadrature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from math import log, prod, sqrt

import numpy as np

from ..covariance.base import Covariance
from ..linalg import (
    Array,
    add_lists,
    broadcast_batch_scalars,
    compute_max_abs,
    map_blocks,
    reduce_blocks,
    split_rows,
)
from .conjugate_gradients import ConjugateGradients, Solution
from .log_determinant import compute_spectral_moments, estimate_log_dets
from .results import ConditioningOutputs, ConditioningResult, ErrorScatter

# Each draw costs one solve. The scatter needs the fewest, as it averages over all fibers.
SCATTER_DRAW_COUNT = 5
VARIANCE_DRAW_COUNT = 40
# Solves for draws and probes need only be accurate relative to their sampling error.
SCATTER_TOLERANCE, VARIANCE_TOLERANCE, LOG_DET_TOLERANCE = 1e-5, 1e-3, 1e-2
# The preconditioners are compared at about equal cost; the covariance costs more per iteration.
COVARIANCE_TRIAL_ITERATIONS, DIAGONAL_TRIAL_ITERATIONS = 8, 14
# Without correlations the diagonal is exact. The comparison is made whenever the mean variance
# inflation has grown by this factor, as it does during a fit.
TRIAL_INFLATION_GROWTH = 3.0
# Each pass of a fit resumes the solves of the previous one. So a solve may end when its squared
# error is this fraction of what it has gained, which tends to zero as the fit converges.
RESUMED_ERROR_FRACTION = 0.1
# float32 attains this tolerance if no cell's variance inflation exceeds the second number.
MIN_FLOAT32_TOLERANCE, MAX_FLOAT32_INFLATION = 1e-5, 300.0
# Its sums of squares cannot overflow while every residual is within this many standard deviations.
MAX_FLOAT32_RESIDUAL = 1e9
# The cache keys of the conditional mean of a residual, and of one with added noise. The draws for
# the scatter use their seeds, which start at 0.
MEAN_CACHE_KEY, NOISY_MEAN_CACHE_KEY = -1, -2
# Observations are solved in blocks of about this many cells. A block's vectors stay in the cache,
# and a smaller one would not offset the fixed cost of an iteration.
BLOCK_CELLS = 1 << 18


class IterativeConditioner:
    """Conditions iteratively, and caches its solutions as initial values for the next pass.

    Observation i gets the seeded draw `draw_indices[i]`, so that their order changes no estimate.
    """

    def __init__(
        self, mask: Array, draw_indices: Array, covariance: Covariance, tolerance: float
    ) -> None:
        self.mask = mask & (covariance.compute_deviations() > 0)
        self.draw_indices, self.tolerance = draw_indices, tolerance
        self._solutions: dict[int, tuple[Array, float]] = {}
        self._missing_counts = self.mask.reshape(len(mask), -1).sum(axis=1)
        self._uses_covariance_preconditioner, self._trial_inflation = False, 1.0

    def condition(
        self, residual: Array, covariance: Covariance, outputs: ConditioningOutputs
    ) -> ConditioningResult:
        """Condition a residual that is zero in its missing cells."""
        system = _MissingCellSystem(
            self.mask, self.draw_indices, covariance, self.tolerance, residual
        )
        if system.mean_inflation > TRIAL_INFLATION_GROWTH * self._trial_inflation:
            self._trial_inflation = system.mean_inflation
            self._uses_covariance_preconditioner = system.prefers_covariance()
        solve = partial(system.solve, self._uses_covariance_preconditioner)
        error_fraction = RESUMED_ERROR_FRACTION if outputs.tolerance else 0.0

        def resume_solve(
            right_side: Array, cache_key: int, tolerance: float
        ) -> tuple[Array, Array]:
            cached = self._solutions.get(cache_key)
            start = None if cached is None else system.convert_units(*cached)
            values, norms = solve(right_side, tolerance, start, error_fraction)
            self._solutions[cache_key] = values, system.unit
            return values, norms

        right_side = -system.apply_precision(system.convert_units(residual, 1.0))
        cache_key = NOISY_MEAN_CACHE_KEY if outputs.has_added_noise else MEAN_CACHE_KEY
        means, _ = resume_solve(right_side, cache_key, self.tolerance)
        filled = residual + np.multiply(means, system.unit, dtype=float)
        result = ConditioningResult(filled, covariance.rank - self._missing_counts)
        if outputs.log_dets:
            log_dets, result.log_det_errors = system.estimate_log_dets(self._missing_counts)
            complete_log_det = covariance.rank * covariance.log_det_per_cell
            result.log_dets = (complete_log_det + log_dets) * (result.dimensions > 0)
        if outputs.scatter:
            tolerance = max(self.tolerance, SCATTER_TOLERANCE)
            draws = [
                resume_solve(system.draw_right_side(seed), seed, tolerance)
                for seed in range(SCATTER_DRAW_COUNT)
            ]
            # Rescale to the exact expected whitened sum of squares, so the scale does not drift.
            weights = np.broadcast_to(outputs.sample_weights, len(filled))
            total = sum(weights @ squared_norms for _, squared_norms in draws)
            roots = np.sqrt(weights * (weights @ self._missing_counts / total if total else 0.0))
            result.scatter = _DrawScatter([values for values, _ in draws], roots, covariance)
        if outputs.variances:
            # A cell's variance given all others is known, so only the remainder is estimated.
            variances = self.mask * system.inverse_diagonal
            for seed in range(VARIANCE_DRAW_COUNT):
                right_side = system.draw_right_side(seed)
                draw, _ = solve(right_side, VARIANCE_TOLERANCE)
                variances += (
                    draw - right_side * system.inverse_diagonal
                ) ** 2 / VARIANCE_DRAW_COUNT
            result.variances = np.multiply(variances, covariance.scale, dtype=float)
        return result


@dataclass(frozen=True)
class _DrawScatter:
    """The scatter of `draws` at unit scale, each observation multiplied by one of `roots`."""

    draws: list[Array]
    roots: Array
    covariance: Covariance

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        covariance = self.covariance

        def sum_block(block: Array, rows: slice) -> list[Array]:
            weighted = block * broadcast_batch_scalars(self.roots[rows], block)
            return covariance.sum_statistics(covariance.prepare_residuals(weighted), blocks)

        min_cells = covariance.min_block_cell_count
        sums = (reduce_blocks(sum_block, add_lists, draw, min_cells) for draw in self.draws)
        return reduce(add_lists, sums)

    def compute_mode_scatter(self, mode: int) -> Array:
        roots = broadcast_batch_scalars(self.roots, self.draws[0]).astype(float)
        errors = np.concat([draw * roots for draw in self.draws]) * self.covariance.scale**0.5
        return ErrorScatter(errors, self.covariance).compute_mode_scatter(mode)


class _MissingCellSystem:
    """The missing cells' block of the precision, at unit scale.

    Its vectors are zero in the observed cells, and are in float32 if that attains `tolerance`.
    """

    def __init__(
        self,
        mask: Array,
        draw_indices: Array,
        covariance: Covariance,
        tolerance: float,
        residual: Array,
    ) -> None:
        self.mask, self.draw_indices, self.unit = mask, draw_indices, sqrt(covariance.scale)
        self.covariance = covariance = covariance.with_scale(1.0)
        self._blocks = split_rows(mask.shape, BLOCK_CELLS)
        inflations = covariance.compute_variance_inflations()
        self.mean_inflation = inflations.mean()
        deviations = np.where(inflations > 0, covariance.compute_deviations(), 1)
        uses_float32 = (
            tolerance >= MIN_FLOAT32_TOLERANCE
            and covariance.is_separable
            and inflations.max() < MAX_FLOAT32_INFLATION
            and covariance.suits_float32()
            and compute_max_abs(residual / deviations) < MAX_FLOAT32_RESIDUAL * self.unit
        )
        self.dtype = np.float32 if uses_float32 else np.float64
        # A product of equal dtypes is several times faster than one with a Boolean mask.
        self._indicators = mask.astype(self.dtype)
        inverse_diagonal = deviations**2 / np.where(inflations > 0, inflations, 1)
        self.inverse_diagonal = inverse_diagonal.astype(self.dtype, copy=False)

    def convert_units(self, x: Array, unit: float) -> Array:
        """Return `x` times `unit` as a vector of this system."""
        return np.multiply(x, unit / self.unit, out=np.empty(x.shape, self.dtype))

    def apply_precision(self, x: Array, rows: slice = slice(None)) -> Array:
        """`x` holds the observations `rows`."""
        return self.covariance.solve(x) * self._indicators[rows]

    def _create_solver(self, rows: slice, uses_covariance: bool) -> ConjugateGradients:
        """Precondition by the covariance if `uses_covariance`, and otherwise by the diagonal."""

        def precondition(x: Array) -> Array:
            if uses_covariance:
                return self.covariance.apply(x) * self._indicators[rows]
            return x * self.inverse_diagonal

        return ConjugateGradients(partial(self.apply_precision, rows=rows), precondition)

    def _draw_signs(self, seed: int, shape: tuple[int, ...]) -> Array:
        rng = np.random.default_rng([abs(seed), seed < 0])
        count = prod(shape)
        random_bytes = rng.integers(256, size=(len(self.mask), -(-count // 8)), dtype=np.uint8)
        bits = np.unpackbits(random_bytes[self.draw_indices], axis=1, count=count).view(np.int8)
        return (2 * bits - 1).astype(self.dtype).reshape(-1, *shape)

    def draw_right_side(self, seed: int) -> Array:
        """Return a random right-hand side whose solution has the conditional covariance."""
        signs = self._draw_signs(seed, self.covariance.ranks)
        return self.covariance.whiten_transposed(signs) * self._indicators

    def prefers_covariance(self) -> bool:
        """Return whether the covariance preconditions better than the diagonal in a short trial.

        The diagonal suits scattered missing cells, and the covariance suits contiguous ones.
        """
        right_side = self.draw_right_side(0)

        def measure_gain(uses_covariance: bool, count: int) -> float:
            def measure_block(rows: slice) -> float:
                block, solver = right_side[rows], self._create_solver(rows, uses_covariance)
                iterations = solver.iterate(block.copy(), np.zeros_like(block))
                return sum(float(iteration.gain.sum()) for iteration in islice(iterations, count))

            return sum(map_blocks(measure_block, self._blocks))

        covariance_gain = measure_gain(True, COVARIANCE_TRIAL_ITERATIONS)
        return covariance_gain > measure_gain(False, DIAGONAL_TRIAL_ITERATIONS)

    def solve(
        self,
        uses_covariance: bool,
        right_side: Array,
        tolerance: float,
        start: Array = None,
        error_fraction: float = 0.0,
    ) -> tuple[Array, Array]:
        """Return the `values` and the `squared_norms` of `ConjugateGradients.solve`."""

        def solve_block(rows: slice) -> Solution:
            solver = self._create_solver(rows, uses_covariance)
            block_start = None if start is None else start[rows]
            return solver.solve(right_side[rows], tolerance, block_start, error_fraction)

        values, squared_norms, _ = zip(*map_blocks(solve_block, self._blocks), strict=True)
        return np.concat(values) if start is None else start, np.concat(squared_norms)

    def estimate_log_dets(self, sizes: Array) -> tuple[Array, Array]:
        """Return the log-determinants of the blocks, which have `sizes` rows, and their errors."""

        def measure_probe(seed: int) -> Array:
            signs = self._draw_signs(-seed - 1, self.mask.shape[1:]) * self._indicators
            right_side = signs / np.sqrt(self.inverse_diagonal)

            def measure_block(rows: slice) -> Array:
                solver = self._create_solver(rows, uses_covariance=False)
                solution = solver.solve(right_side[rows], LOG_DET_TOLERANCE)
                return compute_spectral_moments(solution.iterations)

            return np.concat(map_blocks(measure_block, self._blocks))

        log_dets, errors = estimate_log_dets(measure_probe, sizes)
        log_variances = np.log(self.inverse_diagonal, dtype=float).ravel() + 2 * log(self.unit)
        return log_dets - self.mask.reshape(len(sizes), -1) @ log_variances, errors
