"""Exact conditioning under any covariance, by factorizing blocks of its precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import ceil, prod

import numpy as np

from ..covariance.base import Covariance
from ..errors import InputError
from ..linalg import Array, add_lists, invert_triangle, split_rows
from .null_space import NullSpace
from .pools import BlockGroup, Pool, PoolLayout
from .results import ConditioningOutputs, ConditioningResult, ErrorScatter

# Probes for the scatter may lose this fraction of the tolerance, and are at least this many.
PROBE_TOLERANCE_FRACTION, MIN_PROBE_COUNT = 0.1, 16
# Linear constraints make a conditional covariance singular. This lets it have a Cholesky root.
CONSTRAINED_RIDGE = 1e-11


@dataclass(frozen=True)
class PoolScatter:
    """The `ConditionalScatter` of `roots`, whose rows belong to the cells of each pool."""

    pools: Sequence[Pool]
    roots: Sequence[Array]
    covariance: Covariance

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        covariance, cell_count = self.covariance, prod(self.covariance.shape)

        def sum_errors(cells: Array, root: Array) -> list[Array]:
            errors = np.zeros((root.shape[-1], cell_count))
            errors[:, cells[cells >= 0]] = root[cells >= 0].T
            scatter = ErrorScatter(errors.reshape(-1, *covariance.shape), covariance)
            return scatter.sum_statistics(blocks)

        sums = (
            sum_errors(pool.cells, root[..., columns])
            for pool, root in zip(self.pools, self.roots, strict=True)
            for columns in split_rows((root.shape[-1], cell_count), covariance.min_block_cell_count)
        )
        return reduce(add_lists, sums, sum_errors(np.zeros((1, 1), int), np.zeros((1, 1, 1))))

    def compute_mode_scatter(self, mode: int) -> Array:
        raise InputError("The scatter needs a separable covariance.")


def condition_pools(
    residual: Array, layout: PoolLayout, covariance: Covariance, outputs: ConditioningOutputs
) -> ConditioningResult:
    """Condition a residual that is zero in its missing cells."""
    conditioner = _PoolConditioner(residual, covariance, outputs, layout.has_linear_constraints)
    probe_count = _count_probes(layout, covariance, outputs.tolerance)
    roots = [conditioner.condition_pool(pool, probe_count) for pool in layout.pools]
    return ConditioningResult(
        conditioner.filled.reshape(residual.shape),
        conditioner.dimensions,
        conditioner.log_dets,
        scatter=PoolScatter(layout.pools, roots, covariance) if outputs.scatter else None,
        variances=conditioner.variances.reshape(residual.shape) if outputs.variances else None,
    )


def _count_probes(layout: PoolLayout, covariance: Covariance, tolerance: float) -> float:
    """Return how many seeded draws estimate the missing cells' scatter within `tolerance`.

    With r draws, each parameter loses about f² / 2r nats per observation, for the mean square f²
    of the fractions in which the cells are missing.
    """
    if not tolerance:
        return np.inf
    loss = covariance.parameter_count * np.mean(layout.missing_fractions**2) / 2 / covariance.rank
    return max(ceil(loss / (PROBE_TOLERANCE_FRACTION * tolerance)), MIN_PROBE_COUNT)


class _PoolConditioner:
    """Accumulates the outputs for observations that are flattened to rows."""

    def __init__(
        self,
        residual: Array,
        covariance: Covariance,
        outputs: ConditioningOutputs,
        has_linear_constraints: bool,
    ) -> None:
        count, self.covariance, self.outputs = len(residual), covariance, outputs
        self.filled = residual.reshape(count, -1).copy()
        self.dimensions = np.full(count, covariance.rank)
        self.log_dets = np.full(count, covariance.rank * covariance.log_det_per_cell)
        self.variances = np.zeros(self.filled.shape if outputs.variances else 0)
        self.weights = np.broadcast_to(outputs.sample_weights, count)
        self.gradients = covariance.solve(residual).reshape(count, -1)
        self.rng = np.random.default_rng(0)
        self.null_space: NullSpace | None = None
        if has_linear_constraints:
            self.null_space = NullSpace(covariance.approximate_separably())
            self.departures = self.null_space.compute_departures(residual).reshape(count, -1)

    def condition_pool(self, pool: Pool, probe_count: float) -> Array:
        """Return a root of the summed conditional covariances, if the scatter is requested."""
        precision = self.covariance.compute_precision_blocks(pool.cells)
        roots = []
        for group in pool.groups:
            cells = pool.cells[group.parts, group.positions]
            blocks = precision.take(_index_entries(group, precision.shape[-1]))
            root = self._condition_group(group.observations, cells, blocks)
            if self.outputs.scatter:
                roots.append(root * np.sqrt(self.weights[group.observations].sum(1))[:, None, None])
        del precision
        if not self.outputs.scatter:
            return None
        if probe_count < pool.cells.shape[1]:
            return self._draw_probes(pool, roots, int(probe_count))
        return self._factorize_sum(pool, roots)

    def _condition_group(self, observations: Array, cells: Array, blocks: Array) -> Array:
        """Return matrices whose columns have the conditional covariances as their Gram matrices."""
        index = observations[:, :, None], cells[:, None, :]
        gradients, start = self.gradients[index], np.zeros(())
        if self.null_space is None:
            root = invert_triangle(np.linalg.cholesky(blocks))
            ranks, log_dets = cells.shape[1], -2 * np.log(root.diagonal(0, -2, -1)).sum(axis=-1)
        else:
            solutions = map(
                self._apply_constraints, cells, blocks, self.departures[index], strict=True
            )
            start, root, ranks, log_dets = map(np.array, zip(*solutions, strict=True))
            gradients = gradients + start @ blocks
        self.filled[index] = start - gradients @ root.mT @ root
        np.subtract.at(self.dimensions, observations, np.reshape(ranks, (-1, 1)))
        np.add.at(self.log_dets, observations, log_dets[:, None])
        if self.outputs.variances:
            self.variances[index] = (root**2).sum(axis=-2)[:, None]
        return root

    def _apply_constraints(
        self, cells: Array, block: Array, departures: Array
    ) -> tuple[Array, Array, int, float]:
        """Return values on the support, the conditional root, its rank and the log-determinant."""
        assert self.null_space is not None
        determined, solver, free_basis, log_det = self.null_space.split_cells(cells)
        start, root = np.zeros(departures.shape), np.zeros(block.shape)
        start[:, determined] = departures[:, determined] @ solver.T
        triangle = np.linalg.cholesky(free_basis.T @ block @ free_basis)
        root[: len(triangle)] = invert_triangle(triangle) @ free_basis.T
        return start, root, len(triangle), log_det + 2 * np.log(triangle.diagonal()).sum()

    def _draw_probes(self, pool: Pool, roots: Sequence[Array], count: int) -> Array:
        probes = np.zeros((*pool.cells.shape, count))
        for group, root in zip(pool.groups, roots, strict=True):
            signs = self.rng.integers(2, size=(*root.shape[:2], count), dtype=np.int8) - 0.5
            np.add.at(probes, (group.parts, group.positions), root.mT @ signs)
        return probes * (2 / count**0.5)

    def _factorize_sum(self, pool: Pool, roots: Sequence[Array]) -> Array:
        part_count, size = pool.cells.shape
        total = np.zeros((part_count, size, size))
        for group, root in zip(pool.groups, roots, strict=True):
            np.add.at(total.ravel(), _index_entries(group, size).ravel(), (root.mT @ root).ravel())
        variances = total.diagonal(0, -2, -1).copy()
        ridge = 0.0 if self.null_space is None else CONSTRAINED_RIDGE
        total[:, range(size), range(size)] = np.where(variances > 0, variances * (1 + ridge), 1)
        root = np.linalg.cholesky(total)
        root *= (variances > 0)[..., None]
        return root


def _index_entries(group: BlockGroup, size: int) -> Array:
    """Return the flat indices of a group's blocks within its pool's matrices of that `size`."""
    rows = (group.parts * size + group.positions) * size
    return rows[:, :, None] + group.positions[:, None, :]
