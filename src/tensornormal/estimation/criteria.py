"""Criteria by which "auto" compares covariance structures. Lower values are better."""

from dataclasses import dataclass
from math import inf, log
from typing import ClassVar, Protocol

from .model import Model

# Among replicates, a full factor is shrunk only if that predicts this many nats better in total.
# Smaller differences are within the error of the estimate.
SHRINKAGE_MARGIN = 25.0
# The margin for a simpler structure. It is larger if full factors have no maximum, because the
# estimate is least reliable with so few observations.
STRUCTURE_MARGIN, STRUCTURE_MARGIN_WITHOUT_MAXIMUM = 30.0, 100.0


class Criterion(Protocol):
    name: ClassVar[str]

    def compute_penalty(self, model: Model, cell_count: int) -> float:
        """Return the term that is added to -2 times the log-likelihood of `cell_count` cells."""


class BayesianInformation:
    """The BIC. It is used for one tensor, where the structure also affects the mean's recovery."""

    name: ClassVar[str] = "BIC"

    def compute_penalty(self, model: Model, cell_count: int) -> float:
        return model.covariance_parameter_count * log(cell_count)


@dataclass(frozen=True)
class PredictiveLoss:
    """For replicates: the expected deviance of new data, by generalized cross-validation.

    With p parameters from c cells, a factor underestimates new squared residuals by 1 - 2p / c.
    That is exact for a full and for a diagonal factor under normality.

    Attributes:
        residual_fraction: The fraction of the observations that the mean leaves as replicates.
        observed_fraction: The fraction of the cells that is observed.
        has_maximum: Whether full factors have a maximum.
    """

    residual_fraction: float
    observed_fraction: float
    has_maximum: bool
    name: ClassVar[str] = "estimated held-out likelihood"

    def compute_penalty(self, model: Model, cell_count: int) -> float:
        # A fitted mean makes its own residuals smaller, and those of new data larger.
        inflation, margin = (2 - self.residual_fraction) / self.residual_fraction, 0.0
        for factor in model.covariance.separable_part.factors:
            # A covariance needs both of its cells to be observed.
            pair_fraction = self.observed_fraction if factor.is_dense else 1.0
            available_count = cell_count * self.residual_fraction * pair_fraction
            optimism = 2 * factor.count_effective_parameters() / available_count
            inflation = inflation / (1 - optimism) if optimism < 1 else inf
            if not factor.is_dense:
                margin += STRUCTURE_MARGIN if self.has_maximum else STRUCTURE_MARGIN_WITHOUT_MAXIMUM
            elif not factor.maximizes_likelihood:
                margin += SHRINKAGE_MARGIN
        return cell_count * (inflation - 1) + 2 * margin
