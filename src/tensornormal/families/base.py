"""The interface of a family: the distribution of an observation's squared distance Q.

Methods take each observation's Q (`norms`) and its number of observed dimensions on the last axis.
The defaults are those of a family that gives every observation the same weight.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import inf
from typing import NamedTuple, Self

import numpy as np

from ..components import Component, Parameter
from ..covariance.base import Covariance
from ..linalg import Array


class FamilyUpdate[T](NamedTuple):
    """The best family, the best multiplier of the scale, and their gain in log-likelihood."""

    family: T
    scale_ratio: Array
    gain: Array


class Family(Component, ABC):
    """A normal distribution whose covariance each observation may multiply by a random number.

    Attributes:
        name: The value of `family=`.
        df: The degrees of freedom; infinite for the normal family.
        is_estimated: Whether the family has a free parameter.
        is_heavy_tailed: Whether the random number varies, so that observations get weights.
    """

    name: str
    df: Array = inf
    is_estimated: bool = False
    is_heavy_tailed = False

    @abstractmethod
    def compute_log_densities(self, norms: Array, dimensions: Array, log_dets: Array) -> Array:
        """Return each observation's log-density. `norms` and `log_dets` may lie on a device."""

    @abstractmethod
    def update_parameters(
        self, norms: Array, dimensions: Array, free_scale: bool, sample_weights: Array = 1.0
    ) -> FamilyUpdate[Self]:
        """Maximize the likelihood in the family's parameters and, if `free_scale`, the scale."""

    def compute_weights(self, norms: Array, dimensions: Array) -> Array:
        """Return the expected precision weight of each observation, given its data."""
        return np.ones(norms.shape)

    def weight_residuals(self, residuals: Array, covariance: Covariance) -> tuple[Array, Array]:
        """Return the residuals times the roots of their weights, and the weights."""
        return residuals, np.ones(residuals.shape[: -len(covariance.shape)])

    def scale_noise(
        self,
        noise: Array,
        axis_count: int,
        rng: np.random.Generator,
        norms: Array = 0,
        dimensions: Array = 0,
    ) -> Array:
        """Convert normal `noise` to noise of this family, conditional on any observed cells.

        The first `axis_count` axes index the observations.
        """
        return noise

    def inflate_variances(self, variances: Array, norms: Array, dimensions: Array) -> Array:
        """Convert each observation's normal conditional `variances` to those of this family."""
        return variances

    def compute_mean_variance_ratio(self, dimension: int) -> Array:
        """Return the sampling variance of a fitted mean over that under the normal family."""
        return 1.0

    def list_parameters(self, dimension: int = 1) -> Iterable[Parameter]:
        """Return the estimated parameters, for observations of this `dimension`."""
        return ()

    def contains_model(self, other: Family) -> bool:
        return self.is_estimated or (not other.is_estimated and bool(other.df == self.df))
