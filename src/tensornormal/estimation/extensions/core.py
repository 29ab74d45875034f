"""Estimate the core of a covariance, with a shrinkage that cross-validation chooses."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...covariance.nonseparable.core import CoreShrinkage, Spectrum, whiten_rows
from ...errors import InputError
from ...linalg import Array, compute_gram_root, split_rows, sum_squares
from ...messages import format_option
from ..model import Model
from ..optimizer import OptimizationResult
from .base import Extension, ExtensionTask, ResidualFolds

# A fold's eigenvalues differ from those of all the data, so each fold must leave out little.
FOLD_COUNT = 10
# The limit on the smaller of the numbers of observations and of cells: the cost is cubic in it.
MAX_CORE_RANK = 2000
# The relative size of a held-out row in a regression. It determines a group with no other member.
HELD_OUT_MULTIPLIER = 1e-4
# The start and the bounds of the log of the floor, the log of the slope, and the exponent.
INITIAL_PARAMETERS = (-0.5, -1.5, 1.0)
PARAMETER_BOUNDS = ((-15.0, 5.0), (-20.0, 5.0), (0.1, 2.0))


class HeldOutFold(NamedTuple):
    """The held-out residuals of one fold, in the eigenvectors of the other folds.

    Attributes:
        eigenvalues: The nonzero eigenvalues of the other folds.
        squares: The held-out sum of squares along each of their eigenvectors.
        null_squares: The held-out sum of squares in all other directions.
        observation_count: The number of held-out observations.
    """

    eigenvalues: Array
    squares: Array
    null_squares: float
    observation_count: int


class Core(Extension):
    name = "core"
    min_replicate_count = 4
    refits_covariance = False
    note = (
        "The core is a shrunk sample covariance, so the log-likelihood of the training data "
        "overstates that of new data. Compare it with other models by held-out scores, not by AIC."
    )

    def extend_fit(self, fit: OptimizationResult, task: ExtensionTask) -> OptimizationResult:
        model, base = fit.model, fit.model.covariance
        if not model.free_scale:
            raise InputError(
                self.option + " estimates every variance, so " + format_option("scale") + " "
                "cannot be fixed. Leave out one of them."
            )
        if min(len(task.problem.data), base.rank) > MAX_CORE_RANK:
            raise InputError(
                self.option + f" needs at most {MAX_CORE_RANK:,} observations or cells, but the "
                f"data has {len(task.problem.data):,} observations of {base.rank:,} cells. Use "
                + format_option("nonseparable", "two_terms")
                + "."
            )
        folds = ResidualFolds.from_model(model, task, FOLD_COUNT)
        parameters = fit_eigenvalue_map(evaluate_folds(model, folds, task), base.rank)
        covariance = CoreShrinkage(base, *parameters, np.empty(0), np.empty(0))
        model = replace(
            model,
            covariance=covariance.fit_residuals(base, folds.residuals),
            mean_covariance=model.first_stage.covariance if model.mean.needs_covariance else None,
        )
        del folds
        return fit._replace(model=model, log_likelihood=task.problem.compute_log_likelihood(model))


def evaluate_folds(model: Model, folds: ResidualFolds, task: ExtensionTask) -> list[HeldOutFold]:
    """Hold out each fold from the core and from a mean that has coefficients for each cell.

    Residuals about such a mean are linearly dependent. With more cells than observations, the
    held-out ones would therefore seem to lie in the span of the others.
    """
    roots, count = np.sqrt(task.problem.compute_weights(model)), len(folds.residuals)
    whitened = whiten_rows(folds.residuals, model.covariance)
    if count < whitened.shape[1]:  # only the inner products of the rows matter
        whitened = compute_gram_root(whitened @ whitened.T)
    designs = model.mean.list_cell_designs(count)

    def evaluate_fold(rows: Array) -> HeldOutFold:
        is_held_out = np.isin(np.arange(count), rows)
        multipliers = np.where(is_held_out, HELD_OUT_MULTIPLIER, 1)
        for members, regressors, _ in designs:  # each regression also undoes that of the last fold
            weighted = regressors * roots[members, None]
            solver = np.linalg.pinv(weighted * multipliers[members, None]) * multipliers[members]
            for columns in split_rows(whitened.shape[::-1]):  # which bounds the temporary arrays
                whitened[members, columns] -= weighted @ (solver @ whitened[members, columns])
        held_out, whitened[rows] = whitened[rows], 0
        eigenvalues, eigenvectors = Spectrum.from_rows(whitened)
        whitened[rows], is_nonzero = held_out, eigenvalues > 0
        squares = ((held_out @ eigenvectors[is_nonzero].T) ** 2).sum(axis=0)
        return HeldOutFold(
            eigenvalues[is_nonzero] / (count - len(rows)),
            squares,
            max(sum_squares(held_out) - squares.sum(), 0),
            len(rows),
        )

    return [*map(evaluate_fold, folds.rows)]


def fit_eigenvalue_map(folds: list[HeldOutFold], dimension: int) -> tuple[float, float, float]:
    """Return the floor, the slope and the exponent with the largest held-out likelihood.

    The held-out residuals are scaled to a mean square of 1, like those that the base was fitted to,
    so that data whose core is I gets that core.
    """
    from scipy.optimize import minimize

    log_eigenvalues = np.log(np.concat([fold.eigenvalues for fold in folds]))
    squares = np.concat([fold.squares for fold in folds])
    counts = np.concat([np.full(len(fold.squares), fold.observation_count) for fold in folds])
    null_squares = sum(fold.null_squares for fold in folds)
    null_count = sum(fold.observation_count for fold in folds) * dimension - counts.sum()
    mean_square = (squares.sum() + null_squares) / (counts.sum() + null_count)
    squares, null_squares = squares / mean_square, null_squares / mean_square

    def compute_deviance(parameters: Array) -> tuple[float, Array]:
        log_floor, log_slope, exponent = parameters
        floor, excess = np.exp(log_floor), np.exp(log_slope + exponent * log_eigenvalues)
        variances = floor + excess
        deviance = counts @ np.log(variances) + squares @ (1 / variances)
        deviance += null_count * log_floor + null_squares / floor
        slopes = (counts - squares / variances) / variances
        floor_slope = floor * slopes.sum() + null_count - null_squares / floor
        gradient = [floor_slope, slopes @ excess, slopes @ (excess * log_eigenvalues)]
        return deviance, np.array(gradient)

    optimum = minimize(
        compute_deviance,
        INITIAL_PARAMETERS,
        method="L-BFGS-B",
        jac=True,
        bounds=PARAMETER_BOUNDS,
        options={"ftol": 1e-15},
    )
    log_floor, log_slope, exponent = optimum.x
    return float(np.exp(log_floor)), float(np.exp(log_slope)), float(exponent)
