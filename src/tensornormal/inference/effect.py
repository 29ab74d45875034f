"""A permutation test of some columns of a design that all cells share.

The residuals of the reduced model are paired with permuted rows of the tested columns. If the
reduced model is the intercept, this is the Freedman-Lane test. Otherwise the permuted columns are
orthogonalized to the reduced design again (Dekker, Krackhardt and Snijders, 2007): permuted
residuals would lose a random part of their norm to that design, which dominates a sum over many
cells. The data is never permuted, so one covariance, one imputation and one set of weights serve
all permutations.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, starmap

import numpy as np

from ..errors import InputError
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions
from ..estimation.problem import create_problem
from ..estimation.reweighting import repeat_fit
from ..linalg import TINY, Array
from ..means.regression import RegressionMean
from .effect_statistics import DesignBatch, compress_columns, studentize_energies
from .permutations import PermutationScheme, compute_basis, remove_span, select_schemes

# Limits on the number of elements in the arrays of a batch of designs and of a block of cells.
# They bound the memory, and a block fits in the processor's cache.
BATCH_ELEMENT_COUNT, BLOCK_ELEMENT_COUNT = 1 << 20, 1 << 15
# Larger batches of designs make the matrix products no faster.
MAX_BATCH_SIZE = 128
# Statistics lie between 0 and 1, and are tied if they differ by less than this.
TIE_TOLERANCE = 1e-11
# Residuals below this fraction of a cell's largest value are round-off.
ROUND_OFF_TOLERANCE = 1e-13
# An effect lies off the support if projecting changes it by this many standard deviations.
SUPPORT_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class NullDistribution:
    """The statistics of the designs of one scheme, the observed design included.

    Attributes:
        description: The name of the scheme's designs.
        design_count: The number of designs that were drawn, or of all if `is_exhaustive`.
        max_statistics: The largest cell statistic of each design.
    """

    description: str
    design_count: int
    is_exhaustive: bool
    global_statistics: Array
    max_statistics: Array

    @property
    def min_p_value(self) -> float:
        return float(_compute_p_values(self.global_statistics.max(), self.global_statistics))


@dataclass(frozen=True, eq=False)
class PermutationResult:
    """The p-values of an effect, each the largest over `null_distributions`.

    `adjusted_p_values` is shaped like one observation, with NaN where a cell has no residual.
    """

    p_value: float
    adjusted_p_values: Array
    null_distributions: list[NullDistribution]


@dataclass(frozen=True, eq=False)
class _Residuals:
    """The reduced model's residuals and design, with the rows sorted by cluster."""

    by_cell: Array
    whitened: Array
    nuisance: Array
    cluster_indices: Array
    tested_count: int

    def compute_statistics(self, designs: Array) -> tuple[Array, Iterator[Array]]:
        """Return each design's global statistic, and its cell statistics in blocks of cells.

        The cells use any nuisance columns of `designs`: with unequal variances, a statistic has
        the tails of the observed one only if its whole design is flipped. The global statistic
        always uses the observed nuisance, to which the sum over cells must lose no norm.
        """
        tested, nuisance = np.split(designs, [self.tested_count], axis=-1)
        cell_batch = global_batch = DesignBatch(tested, self.nuisance, self.cluster_indices)
        if nuisance.size:
            cell_batch = DesignBatch(tested, nuisance, self.cluster_indices)
        block_size = max(BLOCK_ELEMENT_COUNT // (len(designs) * designs.shape[-1]), 1)

        def iterate_energies(batch: DesignBatch, matrix: Array) -> Iterator[tuple[Array, Array]]:
            for start in range(0, matrix.shape[1], block_size):
                yield batch.compute_energies(matrix[:, start : start + block_size])

        totals = np.sum(
            [np.sum(block, axis=-1) for block in iterate_energies(global_batch, self.whitened)], 0
        )
        cell_statistics = starmap(studentize_energies, iterate_energies(cell_batch, self.by_cell))
        return studentize_energies(*totals), cell_statistics

    def compute_null_distribution(
        self, scheme: PermutationScheme, count: int, rng: np.random.Generator
    ) -> NullDistribution:
        """Draw `count` designs besides the observed one, or enumerate all if there are no more."""
        observed = scheme.get_observed_design()[None]
        element_count = (
            len(self.nuisance) * self.tested_count * (self.tested_count + self.nuisance.shape[1])
        )
        batch_size = int(np.clip(BATCH_ELEMENT_COUNT // element_count, 1, MAX_BATCH_SIZE))
        if is_exhaustive := scheme.count_designs() <= count + 1:
            count, batches = scheme.count_designs(), scheme.enumerate_designs(batch_size)
        else:
            sizes = (min(batch_size, count - start) for start in range(0, count, batch_size))
            batches = chain([observed], (scheme.draw_designs(size, rng) for size in sizes))
        global_statistics, max_statistics = [], []
        for designs in batches:
            statistics, blocks = self.compute_statistics(designs)
            global_statistics.append(statistics)
            max_statistics.append(np.max([block.max(axis=1) for block in blocks], axis=0))
        return NullDistribution(
            scheme.description,
            count,
            is_exhaustive,
            np.concat(global_statistics),
            np.concat(max_statistics),
        )


def run_permutation_test(
    data: Array,
    model: Model,
    *,
    covariates: Array,
    tested_mask: Array,
    cluster_indices: Array | None,
    permutation_count: int,
    rng: np.random.Generator,
) -> PermutationResult:
    """Test the columns `tested_mask` of `covariates`, which have norms of at most 1.

    Args:
        data: The stacked observations, with NaN in missing cells.
        model: The fit of the full design, from which the reduced model's fit starts.
    """
    count = len(data)
    reduced_design = np.insert(covariates[:, ~tested_mask], 0, count**-0.5, axis=1)
    nuisance, tested = compute_basis(reduced_design), covariates[:, tested_mask]
    if not (tested_basis := compute_basis(remove_span(tested, nuisance))).size:
        raise InputError(
            "The term is constant, or a linear combination of the other covariates, so its effect "
            "cannot be tested. Remove the redundant covariates, or test them together."
        )
    labels = np.arange(count) if cluster_indices is None else cluster_indices
    order = np.argsort(labels, kind="stable")
    clusters = np.unique_inverse(labels[order]).inverse_indices
    schemes = select_schemes(tested[order], nuisance[order], clusters)

    reduced_covariates = compute_basis(nuisance - nuisance.mean(axis=0))
    by_cell, whitened = _compute_residuals(data, model, reduced_covariates)
    whitened = compress_columns(remove_span(whitened, nuisance))
    whitened /= np.linalg.norm(whitened).clip(TINY)
    residuals = _Residuals(
        by_cell[order], whitened[order], nuisance[order], clusters, tested_basis.shape[1]
    )

    nulls = [
        residuals.compute_null_distribution(scheme, permutation_count, rng) for scheme in schemes
    ]
    (statistic,), blocks = residuals.compute_statistics(tested_basis[None, order])
    (cell_statistics,) = np.hstack([*blocks])
    adjusted = np.max(
        [_compute_p_values(cell_statistics, null.max_statistics) for null in nulls], 0
    )
    return PermutationResult(
        max(float(_compute_p_values(statistic, null.global_statistics)) for null in nulls),
        np.where(by_cell.any(axis=0), adjusted, np.nan).reshape(data.shape[1:]),
        nulls,
    )


def _compute_residuals(data: Array, model: Model, covariates: Array) -> tuple[Array, Array]:
    """Fit the reduced model, and return two matrices of its weighted residuals, by observation.

    The first has a column of norm 1 or 0 for each cell, and is zero in missing cells: imputed or
    whitened values would carry the effect of one cell into the statistics of others. The second
    is imputed and whitened.
    """
    count, problem, observed_mask = len(data), create_problem(data), ~np.isnan(data)
    start = RegressionMean.from_data(problem.filled, covariates)
    mean = problem.fit_observed_cells(start)
    residuals = np.where(observed_mask, data - mean.get_values(), 0)
    magnitudes = np.where(observed_mask, abs(data), 0).max(axis=0)
    varying_mask = abs(residuals).max(axis=0) > ROUND_OFF_TOLERANCE * magnitudes

    whitened = None
    if _is_on_support(model, start, varying_mask):
        # Any part of the covariance that kept the full model's residuals would favor their labels.
        optimum = repeat_fit(problem, replace(model, mean=mean), OptimizerOptions())
        if not optimum.failure:
            reduced = optimum.model
            residuals = problem.impute_data(reduced) - reduced.mean.get_values()
            whitened = reduced.covariance.whiten(residuals).reshape(count, -1)
            dimensions = whitened.shape[1] * observed_mask.reshape(count, -1).mean(axis=1)
            weights = reduced.family.compute_weights(np.vecdot(whitened, whitened), dimensions)
            whitened = whitened * weights[:, None]
            residuals = residuals * weights.reshape(-1, *[1] * (data.ndim - 1))
            trend = mean.shift_to_zero().fit_observed_cells(residuals, observed_mask)
            residuals = np.where(observed_mask, residuals - trend.get_values(), 0)

    residuals = (residuals * varying_mask).reshape(count, -1)
    residuals /= np.hypot.reduce(abs(residuals)).clip(TINY)
    # Without a covariance for the reduced model, the cells are only standardized.
    return residuals, residuals if whitened is None else whitened


def _is_on_support(model: Model, reduced: RegressionMean, varying_mask: Array) -> bool:
    """Return False if the effect lies in a direction in which the full `model` has no noise."""
    if not model.covariance.is_singular:
        return True
    fitted = model.mean.get_values()
    effects = fitted - reduced.fit_unweighted(fitted).get_values()
    departures = abs(effects - model.covariance.project(effects)).max(axis=0)
    limits = SUPPORT_TOLERANCE * model.covariance.compute_deviations()
    return not (varying_mask & (departures > limits)).any()


def _compute_p_values(statistics: Array, null_statistics: Array) -> Array:
    """Return the fraction of `null_statistics` that is at least each of `statistics`."""
    smaller_counts = np.searchsorted(np.sort(null_statistics), statistics - TIE_TOLERANCE)
    return (len(null_statistics) - smaller_counts) / len(null_statistics)
