"""The base class of correlation matrices with a single parameter."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from ...components import CORRELATION_LINK, Parameter
from ...linalg import TINY, Array
from .base import Factor, FactorUpdate

# At this value of `unconstrained_rho`, the correlation is within 1e-12 of its limit.
MAX_UNCONSTRAINED_RHO = 14.0
# A minimum within this distance of that bound means that the likelihood has no maximum.
BOUNDARY_MARGIN = 1
# Each pass narrows the search 16-fold; after the last, the loss is close to a parabola.
SEARCH_GRID = np.linspace(-1, 1, 33)
SEARCH_PASS_COUNT = 4

LossTerms = Callable[[Array], tuple[Array, Array]]


class OneParameterFactor(Factor):
    """A correlation matrix set by `unconstrained_rho`, a transform of `rho` to the real line."""

    unconstrained_rho: Array
    rho: Array

    @abstractmethod
    def with_unconstrained_rho(self, unconstrained_rho: Array) -> Self:
        """Return the same structure with another parameter value."""

    @abstractmethod
    def build_loss_terms(self, statistic: Array) -> LossTerms:
        """Return a map from rows of `unconstrained_rho` to log det C / size and tr C⁻¹S / size."""

    def compute_variances(self) -> Array:
        return np.ones(self.size)

    def describe(self) -> str:
        return f"{self.name} (rho {self.rho:.4g})"

    @property
    def parameter_count(self) -> int:
        return int(self.size > 1)

    def list_parameters(self) -> Iterator[Parameter]:
        if self.parameter_count:
            yield Parameter("rho", np.expand_dims(self.rho, -1), CORRELATION_LINK)

    def compute_mean_square(self, statistic: Array) -> Array:
        return self.build_loss_terms(statistic)(np.expand_dims(self.unconstrained_rho, -1))[1][
            ..., 0
        ][()]

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        if self.size == 1:
            return FactorUpdate(self, self.compute_mean_square(statistic), 0.0)
        compute_terms = self.build_loss_terms(statistic)

        def compute_loss(candidates: Array) -> Array:
            log_det, mean_square = compute_terms(candidates)
            # A free scale is profiled out, as alternating updates converge slowly near rho = 1.
            return log_det + (np.log(np.maximum(mean_square, TINY)) if free_scale else mean_square)

        minimizer = _minimize_loss(compute_loss)
        is_valid = abs(minimizer[..., 0]) <= MAX_UNCONSTRAINED_RHO - BOUNDARY_MARGIN
        minimizer = np.where(is_valid[..., None], minimizer, 0)
        previous_loss = compute_loss(np.expand_dims(self.unconstrained_rho, -1))
        gain = np.maximum(previous_loss - compute_loss(minimizer), 0) / 2
        return FactorUpdate(
            self.with_unconstrained_rho(minimizer[..., 0][()]),
            compute_terms(minimizer)[1][..., 0][()],
            gain[..., 0][()],
            is_valid,
        )

    def to_vector(self, origin: Self) -> Array:
        return np.array([self.unconstrained_rho - origin.unconstrained_rho])

    def from_vector(self, vector: Array) -> Self:
        value = self.unconstrained_rho + vector[..., 0]
        return self.with_unconstrained_rho(
            np.clip(value, -MAX_UNCONSTRAINED_RHO, MAX_UNCONSTRAINED_RHO)[()]
        )


def _minimize_loss(compute_loss: Callable[[Array], Array]) -> Array:
    """Search successively finer grids, as there may be two minima, then interpolate a parabola."""
    center, radius = np.zeros(1), MAX_UNCONSTRAINED_RHO
    for _ in range(SEARCH_PASS_COUNT):
        losses = compute_loss(center + radius * SEARCH_GRID)
        index = losses.argmin(axis=-1, keepdims=True).clip(1, len(SEARCH_GRID) - 2)
        center, radius = (
            center + radius * SEARCH_GRID[index],
            radius * float(SEARCH_GRID[1] - SEARCH_GRID[0]),
        )
    left, middle, right = (np.take_along_axis(losses, index + shift, -1) for shift in (-1, 0, 1))
    curvature = left - 2 * middle + right
    shift = (left - right) / np.where(curvature > 0, 2 * curvature, np.inf)
    return center + radius * shift.clip(-1, 1)
