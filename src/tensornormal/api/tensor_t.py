"""The tensor-t distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from ..data.validation import parse_positive_number
from ..errors import InputError
from ..families.student_t import StudentT
from ..linalg import requires_gradient
from ..results.distribution import DistributionRecord
from .distribution import EllipticalDistribution


class TensorT(EllipticalDistribution):
    """A tensor-normal observation whose noise is divided by the root of one χ²(df) / df.

    The other arguments are those of `TensorNormal`. The scale and the factors, and so
    `dense_covariance`, give the shape matrix; the covariance is df / (df - 2) times that.
    """

    def __init__(
        self,
        mean: Any,
        covariances: Sequence[Any] | Mapping[Any, Any],
        scale: float = 1.0,
        *,
        df: float,
    ) -> None:
        super().__init__(mean, covariances, scale)
        if requires_gradient(df):
            raise InputError("PyTorch cannot differentiate with respect to df. Detach it.")
        self.record = replace(self.record, family=StudentT(parse_positive_number(df, "df")))

    @classmethod
    def from_record(cls, record: DistributionRecord) -> Self:
        return cls(record, (), df=float(record.family.df))

    @property
    def df(self) -> float:
        """The degrees of freedom."""
        return float(self.record.family.df)
