"""Add a second Kronecker term to a separable fit."""

from ...covariance.nonseparable.two_terms import SecondTermExtension
from ..optimizer import OptimizationResult
from .base import Extension, ExtensionTask


class SecondTerm(Extension):
    can_stream = True

    def __init__(self, covariance_type: type[SecondTermExtension], excludes: str) -> None:
        self.covariance_type, self.excludes = covariance_type, excludes
        self.name = covariance_type.record_kind

    def extend_fit(self, fit: OptimizationResult, task: ExtensionTask) -> OptimizationResult:
        replicates = max(task.problem.count_replicates(fit.model.mean) + task.held_out_count, 1)
        covariance = self.covariance_type.extend(fit.model.covariance, replicates)
        return self._refit_model(fit, covariance, task)
