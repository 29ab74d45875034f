"""The distribution of the missing cells, given the observed cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..data.missing_codes import check_no_infinity
from ..inference.error_distribution import compute_t_quantile
from ..linalg import Array, broadcast_batch_scalars
from ..missing.evaluation import Evaluation
from ..missing.results import ConditioningOutputs, ConditioningResult


@dataclass(frozen=True, eq=False)
class ConditionalRecord:
    """The state of a `Conditional`. Its arrays have the observations on axis 0."""

    evaluation: Evaluation

    @classmethod
    def from_user_data(cls, evaluation: Evaluation, **fields: Any) -> Self:
        """Copy the data, which the user could modify before the results are computed."""
        stack = evaluation.stack.load_values("Conditioning")
        check_no_infinity(stack, "x")
        return cls(replace(evaluation, stack=replace(stack, values=stack.values.copy())), **fields)

    @property
    def conditioner(self) -> Evaluation:
        """The evaluation under which the missing cells are conditioned."""
        return self.evaluation

    @property
    def missing_mask(self) -> Array:
        return np.isnan(self.evaluation.stack.values)

    @cached_property
    def unidentified_mask(self) -> Array:
        """The cells that the model cannot determine."""
        return np.isnan(self.evaluation.mean) | self.evaluation.find_unidentified_cells()

    def compute_mean(self) -> Array:
        return self.fill_missing_cells(self.conditioner.condition_residual().filled)

    @cached_property
    def conditioned(self) -> ConditioningResult:
        """The conditional mean of the residual, and its variances under the normal family."""
        return self.conditioner.condition_residual(ConditioningOutputs(variances=True))

    @property
    def conditional_df(self) -> Array:
        """The degrees of freedom of each observation's missing cells."""
        return self.evaluation.family.df + self.conditioned.dimensions

    @cached_property
    def scale_ratios(self) -> Array:
        """The scale of each observation's conditional t distribution over the normal one."""
        family = self.evaluation.family
        if not family.is_heavy_tailed:
            return 1.0
        ratios = np.sqrt(
            (family.df + self.conditioner.compute_squared_norms()) / self.conditional_df
        )
        return broadcast_batch_scalars(ratios, self.conditioned.variances)

    def compute_deviations(self) -> Array:
        """Return the conditional standard deviation of each cell; zero where it is observed."""
        return self._mask_deviations(np.sqrt(self.conditioner.compute_variances(self.conditioned)))

    def compute_half_widths(self, level: float) -> Array:
        """Return half the width of each cell's central interval with coverage `level`."""
        deviations = np.sqrt(self.conditioned.variances)
        quantiles = broadcast_batch_scalars(
            compute_t_quantile(level, self.conditional_df), deviations
        )
        return self._mask_deviations(
            deviations * np.where(deviations > 0, self.scale_ratios * quantiles, 0)
        )

    def draw_residuals(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """Yield `count` residuals, each with a draw in its missing cells."""
        return self.conditioner.draw_residuals(count, rng)

    def _mask_deviations(self, deviations: Array) -> Array:
        return np.where(self.missing_mask, np.where(self.unidentified_mask, np.nan, deviations), 0)

    def fill_missing_cells(self, residual: Array) -> Array:
        """Return the data, with the model's mean plus `residual` in its missing cells."""
        imputed = self.evaluation.mean + residual
        if np.any(self.unidentified_mask):
            imputed = np.where(self.unidentified_mask, np.nan, imputed)
        return np.where(self.missing_mask, imputed, self.evaluation.stack.values)
