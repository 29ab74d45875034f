"""The interface of an extension, and the folds on which extensions choose their shrinkage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...covariance.base import Covariance
from ...covariance.density import compute_squared_norms
from ...errors import IllPosedError
from ...linalg import Array
from ...messages import format_option
from ..model import Model
from ..optimizer import OptimizationResult, OptimizerOptions
from ..problem import Problem
from ..reweighting import repeat_fit

# A fit that is refined afterwards need only be near its maximum.
START_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ExtensionTask:
    """The data to which a model is extended, with the cluster of each observation, if any.

    Attributes:
        held_out_count: The observations that a fold lacks. They count in the choice of structures,
            so that the fold evaluates the model that all the data would get.
    """

    problem: Problem
    options: OptimizerOptions
    cluster_indices: Array | None = None
    start_tolerance: float = START_TOLERANCE
    held_out_count: int = 0

    def loosen_tolerance(self) -> Self:
        """Return the task of a fit that only provides a start."""
        tol = max(self.options.tol, self.start_tolerance)
        return replace(self, options=replace(self.options, tol=tol))


class Extension(ABC):
    """A value of `nonseparable`.

    Attributes:
        name: That value.
        min_replicate_count: How many observations it needs beyond the rank of the mean's design.
        can_stream: Whether the data can stay in its chunks or on its device.
        refits_covariance: Whether it estimates all earlier parameters of the covariance again.
        excludes: The name of an extension with which it cannot be combined.
        note: What a user must know about the resulting fit, if anything.
    """

    name: str
    min_replicate_count = 0
    can_stream = False
    refits_covariance = True
    excludes: str | None = None
    note: str | None = None

    @abstractmethod
    def extend_fit(self, fit: OptimizationResult, task: ExtensionTask) -> OptimizationResult:
        """Add this extension to a `fit` to the data of `task`.

        Raises:
            InputError: If data of this shape cannot determine the extension.
            IllPosedError: If the extended model has no maximum on this data.
        """

    @property
    def option(self) -> str:
        return format_option("nonseparable", self.name)

    def _refit_model(
        self, fit: OptimizationResult, covariance: Covariance, task: ExtensionTask
    ) -> OptimizationResult:
        """Refit from `covariance`. The result counts the sweeps of `fit` too."""
        optimum = repeat_fit(task.problem, replace(fit.model, covariance=covariance), task.options)
        if optimum.failure:
            raise IllPosedError(
                "The likelihood has no maximum with "
                + self.option
                + ": the covariance tends to a singular one. Use simpler factors, or leave it out."
            )
        return optimum._replace(sweep_count=fit.sweep_count + optimum.sweep_count)


@dataclass(frozen=True)
class ResidualFolds:
    """The weighted residuals of a model, in folds that do not depend on the order of observations.

    Attributes:
        residuals: With a conditional draw in each missing cell.
        rows: The observations of each fold, which consists of whole clusters.
    """

    residuals: Array
    rows: list[Array]

    @classmethod
    def from_model(cls, model: Model, task: ExtensionTask, max_fold_count: int) -> Self:
        """Sort the clusters by their norm, and assign them to the folds in rotation.

        If there is only one cluster, its observations are the units.
        """
        residuals, clusters = task.problem.compute_residual(model), task.cluster_indices
        if clusters is None or not clusters.any():
            clusters = np.arange(len(residuals))
        norms = compute_squared_norms(residuals, np.zeros(()), model.covariance)
        ranks = np.argsort(np.argsort(-np.bincount(clusters, norms)))
        fold_count = min(max_fold_count, len(ranks))
        folds = ranks[clusters] % fold_count
        return cls(residuals, [np.flatnonzero(folds == fold) for fold in range(fold_count)])
