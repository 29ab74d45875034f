"""Give each cell its own standard deviation, with a penalty that the data chooses."""

from dataclasses import replace
from typing import cast

import numpy as np

from ...covariance.nonseparable.cell_scaled import CellScaled
from ...errors import InputError
from ...linalg import Array
from ..model import Model
from ..optimizer import OptimizationResult
from .base import Extension, ExtensionTask, ResidualFolds

# The candidates, in steps that change the risk little. The last leaves the cells equal.
PENALTIES = np.logspace(-4, 6, 61)
# The variance of the scores is estimated from this many sums, which bounds the memory.
MAX_FOLD_COUNT = 50


class CellVariance(Extension):
    name = "cell_variance"
    min_replicate_count = 4
    note = (
        "The cell variances are shrunk toward those of the factors, so the log-likelihood is below "
        "its maximum, and the number of parameters is an effective one."
    )

    def extend_fit(self, fit: OptimizationResult, task: ExtensionTask) -> OptimizationResult:
        base = fit.model.covariance
        covariance = CellScaled(base, np.zeros(base.shape), 0.0)
        if not covariance.basis.is_free.any():
            raise InputError(
                self.option + " adds nothing here, because the variances of one factor already "
                "give every cell that can be rescaled its own variance. Leave it out."
            )
        # The penalty is chosen at equal cells, and again near the estimate.
        covariance = _choose_penalty(fit.model, covariance, task)
        pilot = self._refit_model(fit, covariance, task.loosen_tolerance())
        covariance = cast(CellScaled, pilot.model.covariance)
        return self._refit_model(pilot, _choose_penalty(pilot.model, covariance, task), task)


def _choose_penalty(model: Model, covariance: CellScaled, task: ExtensionTask) -> CellScaled:
    """Minimize an unbiased estimate of the held-out loss, in its quadratic approximation.

    The variance of each coefficient comes from the scores of the folds, not from the model, so
    heavy tails and dependence within clusters increase the penalty.
    """
    folds, basis = ResidualFolds.from_model(model, task, MAX_FOLD_COUNT), covariance.basis

    def sum_scores(rows: Array) -> Array:
        residuals = folds.residuals[rows]
        return (residuals * covariance.solve(residuals)).sum(axis=0)

    information, observation_count = basis.information, len(folds.residuals)
    scores = basis.to_coefficients(np.array([*map(sum_scores, folds.rows)]))
    steps = scores / (information * observation_count)
    fractions = np.array([*map(len, folds.rows)]) / observation_count
    step = steps.sum(axis=0)
    deviations = steps - np.multiply.outer(fractions, step)
    variances = (deviations**2).sum(axis=0) * len(steps) / max(len(steps) - 1, 1)
    unpenalized = basis.to_coefficients(covariance.log_scales) + step

    def estimate_risk(penalty: float) -> float:
        leverages = information / (information + penalty)
        losses = ((1 - leverages) * unpenalized) ** 2 + 2 * leverages * variances
        return float(np.vdot(information, losses))

    return replace(covariance, penalty=float(min(PENALTIES, key=estimate_risk)))
