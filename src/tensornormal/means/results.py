"""The results of a fitted mean: labeled parameters, leverages and evidence for its rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import Any, NamedTuple, Self

import numpy as np

from ..covariance.base import Covariance
from ..data.frame import Frame, Tensor
from ..linalg import Array, get_namespace, is_on_device


class LazyField:
    """A dataclass field that may be set to a function, which is called on first access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return None  # the default of the field
        if callable(value := vars(instance)[self.name]):
            value = vars(instance)[self.name] = value()
        return value


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A linear mean.

    `Mean.build_result` gives the standard errors under the fitted covariance. `Fit.mean_model`
    replaces them with errors that do not assume it, which are computed on first access.

    Attributes:
        coefficients: With the terms on axis 0; for a free mean, the mean itself.
        standard_errors: Shaped like the coefficients. NaN where the design does not determine one.
        terms: The label of each position on axis 0.
        degrees_of_freedom: Those of Student's t for each coefficient over its standard error.
        error_method: "sandwich" or "jackknife"; "model" if the errors assume the model.
    """

    coefficients: Tensor
    standard_errors: LazyField = LazyField()
    terms: Sequence[Any] = ()
    degrees_of_freedom: LazyField = LazyField()
    error_method: LazyField = LazyField()


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditiveModel(LinearModel):
    """The coefficients are the level, and then the `effects` of each mode, which sum to zero."""

    level: float
    effects: Mapping[Any, Tensor]


@dataclass(frozen=True, eq=False)
class CPModel:
    """A CP mean.

    Attributes:
        weights: Positive and descending.
        factors: For each mode a matrix with a unit column for each component. Column sums are
            non-negative in every mode but the first that has no non-negativity constraint.
    """

    weights: Tensor
    factors: Sequence[Tensor]

    def to_tensorly(self) -> Any:
        """Return the decomposition as a `tensorly.cp_tensor.CPTensor`."""
        from tensorly.cp_tensor import CPTensor

        return CPTensor((_copy_unlabeled(self.weights), [*map(_copy_unlabeled, self.factors)]))


@dataclass(frozen=True, eq=False)
class TuckerModel:
    """A Tucker mean.

    Attributes:
        core: Along each mode its slices are orthogonal, and descending in norm.
        factors: For each mode a matrix of orthonormal columns with non-negative sums.
    """

    core: Tensor
    factors: Sequence[Tensor]

    def to_tensorly(self) -> Any:
        """Return the decomposition as a `tensorly.tucker_tensor.TuckerTensor`."""
        from tensorly.tucker_tensor import TuckerTensor

        return TuckerTensor((_copy_unlabeled(self.core), [*map(_copy_unlabeled, self.factors)]))


MeanModel = LinearModel | CPModel | TuckerModel

# A leverage is high above this multiple of the average, and never below the minimum.
HIGH_LEVERAGE_RATIO, MIN_HIGH_LEVERAGE = 2, 0.2


@dataclass(frozen=True, eq=False)
class ResultContext:
    """The inputs of `Mean.build_result`.

    Attributes:
        covariance: The covariance from which standard errors are computed.
        observed_mask: Marks the observed cells, with shape (observations, *modes).
        modes: The frame of one observation.
        terms: `MeanPlan.terms`.
        unknown_variance_mask: Marks the cells of one observation whose variance is unidentified.
        impute: Replaces the missing cells of an array shaped like the data with their conditional
            expectations under a zero mean and `covariance`. It is not called for complete data.
    """

    covariance: Covariance
    observed_mask: Array
    modes: Frame
    terms: Sequence[Any]
    unknown_variance_mask: Array
    impute: Callable[[Array], Array]

    def compute_deviations(self) -> Array:
        """Return each cell's standard deviation, or NaN where it is unidentified."""
        return np.where(self.unknown_variance_mask, np.nan, self.covariance.compute_deviations())


class CellDesign(NamedTuple):
    """A least-squares design that every cell shares.

    Attributes:
        rows: The observations that it is fitted to.
        regressors: A row for each of those observations.
        contrasts: A row for each term, which maps the regressors' coefficients to that term.
    """

    rows: slice | Array
    regressors: Array
    contrasts: Array

    @classmethod
    def from_average(cls, count: int, rows: slice | Array = slice(None)) -> Self:
        return cls(rows, np.ones((count, 1)), np.ones((1, 1)))


class Leverages(NamedTuple):
    """The diagonal of a hat matrix, its rank, and the limit above which a value is high."""

    values: Array
    rank: int
    limit: float

    @classmethod
    def from_columns(cls, columns: Array) -> Self:
        row_count, rank = columns.shape
        limit = max(HIGH_LEVERAGE_RATIO * rank / row_count, MIN_HIGH_LEVERAGE)
        return cls((np.linalg.qr(columns).Q ** 2).sum(axis=1), rank, limit)


class ComponentEvidence(NamedTuple):
    """Evidence that a mean's components are real, in whitened coordinates. NaN if undefined.

    Attributes:
        min_energy: The approximate sum of squares lost by dropping the weakest component.
        stability: The agreement of fits to two halves of the data, from 0 to 1.
        core_consistency: 100 if the best core for the CP factors is diagonal, and otherwise less.
    """

    min_energy: float = nan
    stability: float = nan
    core_consistency: float = nan


def build_linear_result(
    coefficients: Array, errors: Array, frame: Frame, axis_name: str, terms: Sequence[Any]
) -> LinearModel:
    """Label arrays that have the `terms` on axis 0, followed by the axes of `frame`."""
    frame = frame.with_axis(axis_name, len(terms), list(terms))
    return LinearModel(frame.wrap_array(coefficients), frame.wrap_array(errors), list(terms))


def compute_average_errors(
    averages: Array, counts: Array, deviations: Array
) -> tuple[Array, Array]:
    """Return averages of `counts` values and their standard errors; NaN where a count is 0."""
    errors = deviations / np.sqrt(np.where(counts > 0, counts, np.nan))
    return np.where(counts > 0, averages, np.nan), errors


def _copy_unlabeled(values: Tensor) -> Tensor:
    """Return a copy without labels, on the same device."""
    return (
        get_namespace(values).asarray(values, copy=True)
        if is_on_device(values)
        else np.array(values)
    )
