"""Condition training observations under covariances that were estimated without them.

A core holds each training observation with a random draw in its missing cells. Given the observed
cells of that observation, it would predict the draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..estimation.model import Model
from ..estimation.problem import create_problem
from ..linalg import Array
from ..missing.evaluation import CONDITIONAL_MEAN_ONLY, Evaluation
from ..missing.results import ConditioningOutputs, ConditioningResult

# Each fold's covariance loses at most the reciprocal of this of the observations.
FOLD_COUNT = 10


@dataclass(eq=False)
class CrossFittedEvaluation(Evaluation):
    """Evaluates the training data of `model`, with the incomplete observations in folds."""

    model: Model = field(kw_only=True)

    @classmethod
    def from_evaluation(cls, source: Evaluation, model: Model) -> Self:
        arguments = source.stack, source.mean, source.covariance, source.names
        return cls(*arguments, source.unidentified_pairs, source.family, model=model)

    @cached_property
    def _completed_residuals(self) -> Array:
        model = replace(self.model, covariance=self.covariance.optimized_part)
        return create_problem(self.stack.values).compute_residual(model)

    def _generate_folds(self) -> Iterator[tuple[Array, Evaluation]]:
        """Yield each fold's rows and evaluation. Its core is as large as the data."""
        values, covariance = self.stack.values, self.covariance
        magnitudes = abs(self.residual).reshape(len(values), -1)
        is_incomplete = np.isnan(values).reshape(len(values), -1).any(axis=1)
        order = np.argsort(np.nansum(magnitudes, axis=1), kind="stable")
        order = order[is_incomplete[order]]
        folds = [order[start::FOLD_COUNT] for start in range(FOLD_COUNT)]
        for rows in filter(len, [np.flatnonzero(~is_incomplete), *folds]):
            if is_incomplete[rows[0]]:
                others = np.delete(self._completed_residuals, rows, axis=0)
                covariance = covariance.fit_residuals(covariance.optimized_part, others)
            stack = replace(self.stack, values=values[rows])
            mean = self.mean[rows] if self.mean.ndim == values.ndim else self.mean
            pairs = self.unidentified_pairs
            yield rows, Evaluation(stack, mean, covariance, self.names, pairs, self.family)

    def condition_residual(
        self, outputs: ConditioningOutputs = CONDITIONAL_MEAN_ONLY
    ) -> ConditioningResult:
        """Of `outputs`, only the variances are supported."""
        shape = self.residual.shape
        variances = np.empty(shape) if outputs.variances else None
        pooled = ConditioningResult(np.empty(shape), np.empty(shape[0], int), variances=variances)
        for rows, fold in self._generate_folds():
            result = fold.condition_residual(outputs)
            pooled.filled[rows], pooled.dimensions[rows] = result.filled, result.dimensions
            if variances is not None:
                variances[rows] = result.variances
        return pooled

    def draw_residuals(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        draws = np.empty((count, *self.residual.shape))
        for rows, fold in self._generate_folds():
            for index, draw in enumerate(fold.draw_residuals(count, rng)):
                draws[index, rows] = draw
        return iter(draws)

    def compute_squared_norms(self) -> Array:
        norms = np.empty(len(self.residual))
        for rows, fold in self._generate_folds():
            norms[rows] = fold.compute_squared_norms()
        return norms

    def compute_variances(self, result: ConditioningResult) -> Array:
        if not self.family.is_heavy_tailed:
            return result.variances
        norms = self.compute_squared_norms()
        return self.family.inflate_variances(result.variances, norms, result.dimensions)
