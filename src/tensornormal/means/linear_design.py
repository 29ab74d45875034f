"""The design of a linear mean, and the coefficients and standard errors that follow from it."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, Protocol, Self

import numpy as np

from ..components import Parameter
from ..linalg import Array
from .design import Span, compute_span
from .least_squares import compute_coefficient_variances, find_undetermined_values
from .results import LinearModel, MeanModel, ResultContext, build_linear_result


class Parametrized(Protocol):
    """The part of `Mean` that determines its design."""

    def get_values(self) -> Array: ...

    def get_parameters(self) -> list[Array]: ...

    def with_parameters(self, parameters: list[Array]) -> Self: ...


class LinearDesign[LinearT: Parametrized]:
    """The design of `mean`, derived from its values at unit parameters."""

    def __init__(self, mean: LinearT) -> None:
        self.mean = mean

    @cached_property
    def span(self) -> Span:
        columns = _build_columns(self.mean)
        return compute_span(columns.reshape(len(columns), -1).T)

    def build_regressors(self, target: LinearT) -> Array:
        """Return the orthonormal basis of the design, evaluated at the cells of `target`."""
        return np.tensordot(self.span.to_coefficients, _build_columns(target), 1)

    def flatten_coefficients(self, refits: LinearT) -> Array:
        """Return the coefficients of `refits`, which may be a batch, on the last axis."""
        pairs = zip(refits.get_parameters(), map(np.ndim, self.mean.get_parameters()), strict=True)
        arrays = [np.reshape(x, (*np.shape(x)[: np.ndim(x) - ndim], -1)) for x, ndim in pairs]
        return np.concat(arrays, axis=-1)

    def compute_variances(self, context: ResultContext) -> tuple[Array, Array]:
        """Return each coefficient's sampling variance, and a mask of the undetermined ones."""
        return compute_coefficient_variances(self.build_regressors(self.mean), self.span, context)

    def find_undetermined_cells(self, observed_mask: Array, target: LinearT) -> tuple[Array, int]:
        """Like `Mean.find_undetermined_cells`, for a mask that is shaped like the mean."""
        return find_undetermined_values(
            self.build_regressors(self.mean), observed_mask, self.build_regressors(target)
        )

    def build_parameter(self, result: MeanModel | None, refits: LinearT | None) -> Parameter:
        """Return the coefficients, as `Mean.list_parameters` lists them."""
        estimates = self.flatten_coefficients(self.mean)
        values = estimates if refits is None else self.flatten_coefficients(refits)
        terms: Sequence[Any] = range(len(estimates))
        if isinstance(result, LinearModel):
            values, terms = values + (np.asarray(result.coefficients) - estimates), result.terms
            if refits is not None:
                values = np.where(np.isnan(np.asarray(result.standard_errors)), np.nan, values)
        return Parameter("coefficient", values, rows=terms, is_error_proportional_to_scale=True)

    def build_result(self, context: ResultContext) -> LinearModel:
        variances, is_undetermined = self.compute_variances(context)
        is_unique = self.span.is_estimable(np.eye(len(self.span.lengths)))
        coefficients = np.where(is_undetermined, np.nan, self.flatten_coefficients(self.mean))
        errors = np.where(is_undetermined | ~is_unique, np.nan, np.sqrt(variances))
        return build_linear_result(
            coefficients, errors, context.modes.select_axes([]), "term", context.terms
        )


def _build_columns(mean: Parametrized) -> Array:
    """Return the change of a linear mean's values per unit of each coefficient, on axis 0."""
    shapes = [np.shape(array) for array in mean.get_parameters()]
    *boundaries, count = np.cumsum([*map(prod, shapes)])

    def compute_values(coefficients: Array) -> Array:
        arrays = map(np.reshape, np.split(coefficients, boundaries), shapes, strict=True)
        return mean.with_parameters([*arrays]).get_values()

    offset = compute_values(np.zeros(count))
    return np.array([compute_values(unit_vector) - offset for unit_vector in np.eye(count)])
