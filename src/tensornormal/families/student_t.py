"""The t family: each observation's covariance is divided by a gamma-distributed weight."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..components import Link, Parameter, register
from ..covariance.base import Covariance
from ..linalg import (
    TINY,
    Array,
    broadcast_batch_scalars,
    get_namespace,
    move_to_device,
    sum_squares,
)
from .base import Family, FamilyUpdate
from .normal import NORMAL

# At `MAX_DF`, the family is indistinguishable from the normal family.
MIN_DF, MAX_DF = 0.1, 1e6
# The start of the estimate of `df`: moderate tails, between the Cauchy and the normal.
INITIAL_DF = 10.0
# The scale and df are updated in turn until neither changes by this fraction. The optimizer calls
# the update again, so it need not be exact.
UPDATE_TOLERANCE, MAX_UPDATE_COUNT = 0.02, 30
# The step in log df from which the curvature of the likelihood is estimated.
DIFFERENCE_STEP = 0.02
# Keeps a draw with very few degrees of freedom finite.
MIN_CHI_SQUARE = 1e-100


@register
@dataclass(frozen=True, eq=False)
class StudentT(Family):
    """Q over its dimension has an F distribution with `df` denominator degrees of freedom."""

    df: Array
    is_estimated: bool = False

    name = "t"
    is_heavy_tailed = True
    record_kind, record_keys = "family", ("df", "is_estimated")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Any:
        """Return `NORMAL` if `df` is None, as the file format gives both families one kind."""
        return NORMAL if record["df"] is None else super().from_record(record)

    @property
    def _df_column(self) -> Array:
        """`df`, shaped to broadcast over the observations."""
        return self.df if isinstance(self.df, float) else np.expand_dims(self.df, -1)

    def compute_log_densities(self, norms: Array, dimensions: Array, log_dets: Array) -> Array:
        from scipy.special import betaln, gammaln

        df, half_dimensions = self._df_column, np.maximum(dimensions, 1) / 2
        constant = (
            gammaln(half_dimensions)
            - betaln(df / 2, half_dimensions)
            - half_dimensions * np.log(np.pi * df)
        )
        constant, df, log_dets = (
            move_to_device(term, norms) for term in (constant * (dimensions > 0), df, log_dets)
        )
        distance_terms = (df + dimensions) * get_namespace(norms).log1p(norms / df)
        return constant - (log_dets + distance_terms) / 2

    def compute_weights(self, norms: Array, dimensions: Array) -> Array:
        return (self._df_column + dimensions) / (self._df_column + norms)

    def weight_residuals(self, residuals: Array, covariance: Covariance) -> tuple[Array, Array]:
        norms = sum_squares(covariance.whiten(residuals), residuals.ndim - len(covariance.shape))
        weights = self.compute_weights(norms, covariance.rank)
        return residuals * broadcast_batch_scalars(np.sqrt(weights), residuals), weights

    def scale_noise(
        self,
        noise: Array,
        axis_count: int,
        rng: np.random.Generator,
        norms: Array = 0,
        dimensions: Array = 0,
    ) -> Array:
        chi_squares = rng.chisquare(self.df + dimensions, noise.shape[:axis_count])
        factors = np.sqrt((self.df + norms) / chi_squares.clip(MIN_CHI_SQUARE))
        return noise * factors.reshape(*factors.shape, *[1] * (noise.ndim - axis_count))

    def inflate_variances(self, variances: Array, norms: Array, dimensions: Array) -> Array:
        """Return the conditional variances, which are infinite if `df + dimensions <= 2`."""
        variance_denominator = self.df + dimensions - 2
        ratios = np.where(
            variance_denominator > 0,
            (self.df + norms) / np.maximum(variance_denominator, TINY),
            np.inf,
        )
        return np.where(variances > 0, broadcast_batch_scalars(ratios, variances), 0) * variances

    def compute_mean_variance_ratio(self, dimension: int) -> Array:
        return 1 + 2 / (self.df + dimension)

    def update_parameters(
        self, norms: Array, dimensions: Array, free_scale: bool, sample_weights: Array = 1.0
    ) -> FamilyUpdate[Self]:
        """Alternate updates of the scale and `df` on `norms`; EM would need many data passes."""
        family, ratio = self, np.ones((*norms.shape[:-1], 1))
        sample_weights = np.broadcast_to(sample_weights, norms.shape)
        average_dimension = np.average(
            np.broadcast_to(dimensions, norms.shape), -1, sample_weights, keepdims=True
        )
        for _ in range(MAX_UPDATE_COUNT):
            previous_ratio, previous_df = ratio, family.df
            if free_scale:
                weights = sample_weights * family.compute_weights(norms / ratio, dimensions)
                ratio = (np.vecdot(weights, norms) / weights.sum(axis=-1))[..., None]
                ratio = ratio / average_dimension
            if self.is_estimated:
                df = family.update_df(norms / ratio, dimensions, sample_weights)
                family = replace(self, df=df)
            changes = np.append(previous_ratio / ratio, previous_df / family.df) - 1
            if not (abs(changes) >= UPDATE_TOLERANCE).any():
                break
        gains = family.compute_log_densities(norms / ratio, dimensions, dimensions * np.log(ratio))
        gains -= self.compute_log_densities(norms, dimensions, 0)
        gain = np.maximum(np.vecdot(gains, sample_weights), 0)
        return FamilyUpdate(family, ratio[..., 0][()], gain)

    def update_df(self, norms: Array, dimensions: Array, sample_weights: Array) -> Array:
        """Return `df` after one bounded Newton step in its logarithm."""
        from scipy.special import digamma

        def compute_slope(df: Array) -> Array:
            digamma_difference = digamma((df + dimensions) / 2) - digamma(df / 2)
            terms = digamma_difference - np.log1p(norms / df) + (norms - dimensions) / (df + norms)
            return np.vecdot(df * terms, sample_weights)

        slope = compute_slope(self._df_column)
        shifted_slope = compute_slope(self._df_column * np.exp(DIFFERENCE_STEP))
        curvature = (shifted_slope - slope) / DIFFERENCE_STEP
        step = slope / np.maximum(-curvature, abs(slope) / 2 + TINY)
        return np.clip(self.df * np.exp(step), MIN_DF, MAX_DF)

    def list_parameters(self, dimension: int = 1) -> Iterator[Parameter]:
        """Yield `df`. Its link is the log-precision of log Q, which stays regular as `df` grows.

        Near the normal family the refits accumulate at `MAX_DF`, so their errors have floors.
        """

        def invert_link(values: Array) -> Array:
            inverse_df = np.exp(-values) - 1 / dimension
            return np.where(inverse_df > 0, 1 / np.maximum(inverse_df, TINY), np.inf)

        if self.is_estimated:
            link = Link(lambda df: -np.log(1 / df + 1 / dimension), invert_link)
            values = np.expand_dims(self.df, -1)
            yield Parameter("df", values, link, min_bias=0.0, min_standard_error=2**0.5)
