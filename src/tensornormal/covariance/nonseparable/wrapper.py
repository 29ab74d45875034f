"""The base class of the covariances that transform another covariance."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from ...components import Parameter
from ...linalg import Array
from ..base import Covariance, SeparableCovariance


@dataclass(frozen=True, eq=False)
class CovarianceWrapper(Covariance):
    """Shares the scale, the support and the factors' parameters of `base`."""

    base: Covariance

    @property
    def scale(self) -> Array:
        return self.base.scale

    @property
    def support_tolerance(self) -> float:  # type: ignore[override]
        return self.base.support_tolerance

    @property
    def separable_part(self) -> SeparableCovariance:
        return self.base.separable_part

    @property
    def maximizes_likelihood(self) -> bool:
        return False

    def with_scale(self, scale: Array) -> Self:
        return replace(self, base=self.base.with_scale(scale))

    def with_support_tolerance(self, tolerance: float) -> Self:
        return replace(self, base=self.base.with_support_tolerance(tolerance))

    def approximate_separably(self) -> SeparableCovariance:
        return self.base.approximate_separably()

    def list_terms(self) -> list[SeparableCovariance]:
        return self.base.list_terms()

    def list_parameters(self) -> Iterable[Parameter]:
        return self.base.list_parameters()
