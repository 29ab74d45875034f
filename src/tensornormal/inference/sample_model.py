"""A low-rank model as a model of the slices of one axis, which are called its samples."""

from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from ..covariance.factors.base import Factor
from ..covariance.factors.diagonal import Identity
from ..covariance.kronecker import Kronecker
from ..estimation.model import Model
from ..linalg import TINY, Array, compute_max_abs, multiply_axis, unfold_axis
from ..means.factorization import Factorization
from ..means.low_rank import LowRankMean
from .projection import Projector

# Solvers of non-negative decompositions clip to zero or to a round-off level below this fraction
# of a component's largest score.
MAX_CLIPPED_SCORE = 1e-9


@dataclass(frozen=True, eq=False)
class SampleModel:
    """A sample is its scores times a basis, plus noise.

    Attributes:
        axis: The axis of the samples in the stacked data.
        fitted_log_det: The `log_det_per_cell` of the fit that `model` is a refit of, if any.
    """

    model: Model
    factorization: Factorization
    axis: int
    fitted_log_det: float | None = None

    @property
    def mode(self) -> int:
        """The mode of the samples in `factorization`."""
        return self.axis - self.model.mean.is_shared

    @cached_property
    def _scores_and_basis(self) -> tuple[Array, Array]:
        scores, basis = self.factorization.split_mode(self.mode)
        return np.nan_to_num(scores), basis

    @cached_property
    def _metric_factors(self) -> list[Factor]:
        """Those that estimated the components. Other software is taken to use least squares."""
        factors = self._list_other_factors(self.model.first_stage)
        if self.model.mean.has_loadings:
            return factors
        return [Identity(factor.size) for factor in factors]

    def _list_other_factors(self, model: Model) -> list[Factor]:
        factors = model.covariance.approximate_separably().factors
        return [factor for axis, factor in enumerate(factors, 1) if axis != self.axis]

    @cached_property
    def log_det_per_cell(self) -> float:
        """That of the metric, which is scaled so that the whitened mean has a maximum of 1."""
        if self.fitted_log_det is not None:
            return self.fitted_log_det
        scores, basis = self._scores_and_basis
        metric = Kronecker(tuple(self._metric_factors))
        magnitude = compute_max_abs(np.tensordot(scores, metric.whiten(np.nan_to_num(basis)), 1))
        return float(metric.log_det_per_cell) + 2 * log(magnitude or 1)

    @property
    def is_nonnegative(self) -> bool:
        """Whether the scores are constrained; for other software, whether they are clipped."""
        if isinstance(self.model.mean, LowRankMean):
            return self.mode in self.model.mean.nonnegative_modes
        scores, _ = self._scores_and_basis
        return bool(scores.min() >= 0 and (scores <= MAX_CLIPPED_SCORE * scores.max(axis=0)).any())

    @cached_property
    def projector(self) -> Projector:
        return Projector.from_factors(
            self._scores_and_basis[1],
            self._metric_factors,
            self._list_other_factors(self.model),
            self.log_det_per_cell,
            self.is_nonnegative,
        )

    def select_samples(self, data: Array, indices: Array) -> Array:
        """Return the samples at `indices` of stacked `data`, with each replicate as a sample."""
        samples = np.moveaxis(data.take(indices, self.axis), self.axis, 0)
        return samples.reshape(-1, *self.projector.basis.shape[1:])

    def compute_leverages(self, scores: Array) -> Array:
        """Return the variance that the error of the loadings adds to each sample's residual.

        It is a first-order approximation, summed over the cells, in units of the noise variance
        of one replicate. The leverages of the training samples sum to the number of parameters
        of the basis.
        """
        projector = self.projector
        training_scores, scores = (
            array * projector.norms for array in (self._scores_and_basis[0], scores)
        )
        scatter = training_scores.T @ training_scores
        basis, ranks = projector.metric.whiten(projector.unit_basis), self.factorization.ranks
        rank = ranks.pop(self.mode)
        shape = [*basis.shape[1:]]
        shape.insert(self.mode, max(len(training_scores), rank))
        remaining_count = self.factorization.count_parameters(shape) - shape[self.mode] * rank
        form = np.zeros_like(scatter)
        for axis, mode_rank in enumerate(ranks, -len(ranks)):
            # The loadings of each slice outside the span of this mode are a linear regression.
            if (slice_count := basis.shape[axis] - mode_rank) <= 0:
                continue
            span = np.linalg.svd(unfold_axis(basis, axis), full_matrices=False).U[:, :mode_rank]
            regressors = unfold_axis(multiply_axis(basis, span.T, axis), axis, batch=1)
            rows = regressors.reshape(-1, regressors.shape[-1])
            grams = (rows @ rows.T).reshape(*regressors.shape[:2] * 2)
            inverse = np.linalg.pinv(np.einsum("rs,rasb->ab", scatter, grams), hermitian=True)
            form += slice_count * np.einsum("ab,rasb->rs", inverse, grams)
            remaining_count -= slice_count * mode_rank
        # The other parameters change the basis within those spans.
        norms = np.sqrt(scatter.diagonal()).clip(TINY**0.5)
        inverse = np.linalg.pinv(scatter / norms / norms[:, None], hermitian=True)
        form += max(remaining_count, 0) / rank * inverse / norms / norms[:, None]
        return np.vecdot(scores @ form, scores)
