"""The requested outputs and the results of conditioning on the observed cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, cast

import numpy as np

from ..covariance.base import Covariance
from ..covariance.gradient import compute_scatter
from ..linalg import Array


class ConditioningOutputs(NamedTuple):
    """What to compute besides the conditional mean.

    Attributes:
        sample_weights: The weight of each observation in `scatter`.
        tolerance: The log-likelihood per cell that a fit may lose if `scatter` is only estimated.
        has_added_noise: Whether the residual is that of a draw, whose solve is cached separately.
    """

    log_dets: bool = False
    scatter: bool = False
    variances: bool = False
    sample_weights: Array = 1.0
    tolerance: float = 0.0
    has_added_noise: bool = False


class ConditionalScatter(Protocol):
    """The contribution of the missing cells' conditional covariance to the residual scatter."""

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        """Return its contribution to `Covariance.sum_statistics`."""

    def compute_mode_scatter(self, mode: int) -> Array:
        """Return its contribution to `compute_scatter`."""


@dataclass(frozen=True)
class ErrorScatter:
    """The scatter of `errors`, stacked like observations, for any covariance."""

    errors: Array
    covariance: Covariance

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        prepared = self.covariance.prepare_residuals(self.errors * self.covariance.scale**-0.5)
        return self.covariance.sum_statistics(prepared, blocks)

    def compute_mode_scatter(self, mode: int) -> Array:
        return compute_scatter(self.errors, self.covariance.require_separable("The scatter"), mode)


@dataclass(frozen=True)
class PartialScatter:
    """A scatter of which only the part is known that the statistics of the factors need.

    `compute_whole` conditions again, by a route that gives all of it.
    """

    known_part: ConditionalScatter
    compute_whole: Callable[[], ConditioningResult]

    @cached_property
    def _whole(self) -> ConditionalScatter:
        return cast(ConditionalScatter, self.compute_whole().scatter)

    def sum_statistics(self, blocks: Sequence[int]) -> list[Array]:
        return self.known_part.sum_statistics(blocks)

    def compute_mode_scatter(self, mode: int) -> Array:
        return self._whole.compute_mode_scatter(mode)


@dataclass
class ConditioningResult:
    """Observations given their observed cells.

    Attributes:
        filled: The residual, with its conditional mean in the missing cells.
        dimensions: For each observation, the rank of the covariance of its observed cells.
        log_dets: The log-determinant of that covariance.
        log_det_errors: Bounds on their standard errors, where they are estimates.
        scatter: The contribution of the missing cells to the scatter of `filled`.
        variances: The conditional variance of every cell.
    """

    filled: Array
    dimensions: Array
    log_dets: Array = np.nan
    log_det_errors: Array = 0.0
    scatter: ConditionalScatter | None = None
    variances: Array = None
