"""Test whether a sample fits the loadings, against the residuals of the training samples.

The statistic is the logarithm of a sample's residual variance. Its distribution over samples is
estimated and not derived from the noise model, because real samples differ far more than that
model allows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..components import Record, register
from ..estimation.optimizer import OptimizerOptions
from ..linalg import TINY, Array
from .projection import SampleScores
from .sample_model import SampleModel
from .subsets import extract_factorization, find_usable_samples, refit_subset

# Up to this many samples, each is its own fold.
FOLD_COUNT = 10
# A refit starts from a model that has seen the held-out samples. This tolerance removes their
# effect wherever it is large enough to matter.
REFIT_OPTIONS = OptimizerOptions(tol=1e-5, max_iter=30)
# A mean and a standard deviation need this many residuals.
MIN_REFERENCE_COUNT = 2
# A residual variance below this, relative to the squared maximum of the mean, is round-off.
MIN_VARIANCE = 1e-14


class ResidualSizes(NamedTuple):
    """The residuals of samples, before the correction for which cells are observed.

    Attributes:
        variances: The squared norm over its expectation under unit noise; NaN if undefined.
        residual_df: At least 1.
        observed_mask: Of shape (samples, cells).
    """

    variances: Array
    residual_df: Array
    observed_mask: Array

    @classmethod
    def from_scores(cls, result: SampleScores, added_variances: Array) -> Self:
        """`added_variances` is the effect of the loadings' error on a complete sample."""
        mask = result.observed_mask.reshape(len(result.scores), -1)
        expected = result.residual_df + added_variances * mask.mean(axis=1)
        expected = np.where((result.residual_df > 0) & (expected > 0.5), expected, np.nan)
        return cls(result.squared_norms / expected, result.residual_df.clip(1), mask)

    def compute_statistics(self, cell_variances: Array) -> tuple[Array, Array]:
        """Return unbiased estimates of the log-variances, and their variances for normal noise."""
        from scipy.special import digamma, polygamma

        counts, half_df = self.observed_mask.sum(axis=1).clip(1), self.residual_df / 2
        ratios = (self.observed_mask @ cell_variances / counts).clip(TINY)
        variances = self.variances / ratios * half_df / np.exp(digamma(half_df))
        return np.log(variances.clip(MIN_VARIANCE)), polygamma(1, half_df)


@register
@dataclass(frozen=True, eq=False)
class ResidualReference(Record):
    """The residuals of the training samples.

    Attributes:
        statistics: The log-variance of each training sample that has one.
        sampling_variance: The average variance of a statistic under normal noise.
        cell_variances: Each cell's residual variance relative to that of its sample. It makes
            samples with different missing cells comparable.
        information: The number of training values for each cell of the mean.
        is_cross_validated: Whether each residual is from a refit without its sample.
    """

    statistics: Array
    sampling_variance: float
    cell_variances: Array
    information: float
    is_cross_validated: bool

    record_kind = "residual reference"
    record_keys = (
        "statistics",
        "sampling_variance",
        "cell_variances",
        "information",
        "is_cross_validated",
    )

    def compute_p_values(self, model: SampleModel, result: SampleScores) -> Array:
        """Return the upper tail of the t prediction distribution for one more sample.

        In case the statistics are not normal, a p-value is at least the fraction of the training
        samples with a larger residual.
        """
        from scipy.special import stdtr

        if (count := len(self.statistics)) < MIN_REFERENCE_COUNT:
            return np.full(len(result.scores), np.nan)
        leverages = model.compute_leverages(result.scores) / self.information
        sizes = ResidualSizes.from_scores(result, leverages)
        statistics, sampling_variances = sizes.compute_statistics(self.cell_variances)
        deviations = self.statistics - self.statistics.mean()
        estimated = self.statistics.var(ddof=1) * (1 + 1 / count) + MIN_VARIANCE
        # A sample with fewer cells has more variance. That part is known, which adds to the df.
        ratios = 1 + (sampling_variances - self.sampling_variance).clip(0) / estimated
        excesses = (statistics - self.statistics.mean()) / np.sqrt(ratios)
        larger_counts = count - np.searchsorted(np.sort(deviations), excesses)
        p_values = stdtr((count - 1) * ratios**2, -excesses / np.sqrt(estimated))
        return np.maximum(p_values, larger_counts / (count + 1))


def build_residual_reference(model: SampleModel, data: Array) -> ResidualReference:
    """Cross-validate `model` on its stacked training `data`.

    Without refits, the training residuals are corrected for their leverage instead.
    """
    indices = find_usable_samples(data, model.axis)
    observed_fraction = 1 - np.isnan(data.take(indices, model.axis)).mean()
    information = observed_fraction * (len(data) if model.axis else 1)
    folds = [*_cross_validate(model, data, indices)] if model.model.mean.has_loadings else []
    is_cross_validated = len(folds) >= MIN_REFERENCE_COUNT
    sign, sizes, squares = 1 if is_cross_validated else -1, [], []
    for fold_model, fold in folds if is_cross_validated else [(model, indices)]:
        result = fold_model.projector.project_samples(model.select_samples(data, fold))
        leverages = fold_model.compute_leverages(result.scores) / information
        sizes.append(ResidualSizes.from_scores(result, sign * leverages))
        squares.append(fold_model.projector.metric.standardize(result.residuals) ** 2)
    pooled = ResidualSizes(*map(np.concat, zip(*sizes, strict=True)))
    is_defined = ~np.isnan(pooled.variances)
    cell_variances = _average_relative_squares(
        np.concat(squares).reshape(len(is_defined), -1), pooled.observed_mask & is_defined[:, None]
    )
    statistics, sampling_variances = pooled.compute_statistics(cell_variances)
    return ResidualReference(
        statistics[is_defined],
        float(sampling_variances[is_defined].sum() / max(is_defined.sum(), 1)),
        cell_variances,
        float(information),
        is_cross_validated,
    )


def _cross_validate(
    model: SampleModel, data: Array, indices: Array
) -> Iterator[tuple[SampleModel, Array]]:
    """Yield each refit that has a maximum, and the indices of the samples that it has not seen."""
    # Folds by rank of the norm have similar samples, and do not depend on the order of the data.
    samples = np.nan_to_num(model.select_samples(data, indices)).reshape(len(indices), -1)
    ordered = indices[np.argsort(abs(samples).sum(axis=1, dtype=float), kind="stable")]
    for start in range(min(FOLD_COUNT, len(indices))):
        fold = ordered[start::FOLD_COUNT]
        kept = np.setdiff1d(indices, fold)
        if len(kept) < model.factorization.ranks[model.mode]:
            continue
        if optimum := refit_subset(data, model.model, model.axis, kept, REFIT_OPTIONS):
            observed_mask = ~np.isnan(data.take(kept, model.axis))
            factorization = extract_factorization(optimum.model, observed_mask)
            assert factorization is not None
            refit = replace(model, model=optimum.model, factorization=factorization)
            yield replace(refit, fitted_log_det=model.log_det_per_cell), fold


def _average_relative_squares(squares: Array, observed_mask: Array) -> Array:
    """Average each cell's square over its sample's mean square, with one more sample of ones."""
    squares = squares * observed_mask
    means = squares.sum(axis=1) / observed_mask.sum(axis=1).clip(1)
    return ((1 / means.clip(TINY)) @ squares + 1) / (observed_mask.sum(axis=0) + 1)
