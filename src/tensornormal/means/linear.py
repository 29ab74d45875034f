"""A mean with a separate design for every cell, fitted by generalized least squares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..data.covariates import align_to_data
from ..data.stack import Stack
from ..linalg import Array, average_observations
from .base import Mean, Rows
from .design import Span, compute_span, match_columns
from .linear_design import LinearDesign
from .results import ResultContext

# Singular values of the whitened design below this fraction of the largest are round-off.
RANK_TOLERANCE = 1e-12


@register
@dataclass(eq=False)
class LinearMean(Mean):
    """The sum of the `regressors` (on axis 0), each times its coordinate.

    The regressors are the orthonormal basis of the design that was fitted.
    """

    regressors: Array
    coordinates: Array
    span: Span
    is_shared: bool = True

    name = "linear"
    parameter_names = ("coordinates",)

    record_kind, record_keys = "linear", ("regressors", "coordinates", "span", "is_shared")

    @classmethod
    def from_data(cls, data: Array, design: Array) -> Self:
        span = compute_span(design.reshape(-1, design.shape[-1]))
        is_shared = design.ndim == data.ndim
        target = average_observations(data, data.ndim - 1) if is_shared else data
        regressors = span.basis.reshape(len(span.basis), *target.shape)
        return cls(regressors, span.basis @ target.ravel(), span, is_shared)

    @cached_property
    def _values(self) -> Array:
        return np.tensordot(self.coordinates, self.regressors, 1)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self._values if self.is_shared else self._values[rows]

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        target = average_observations(data, len(covariance.shape)) if self.is_shared else data
        batch = target.shape[: target.ndim + 1 - self.regressors.ndim]
        coordinates, residual = self.coordinates, target - self._values
        if covariance.is_singular and not batch:  # off the support, the data determines the mean
            off_support = self._compute_off_support_regressors(covariance)
            off_support_residual = residual - covariance.project(residual)
            left, singular_values, right = np.linalg.svd(off_support, full_matrices=False)
            is_constrained = singular_values > covariance.direction_tolerance
            coordinates = coordinates + left[:, is_constrained] @ (
                right[is_constrained]
                @ off_support_residual.ravel()
                / singular_values[is_constrained]
            )
            residual = target - np.tensordot(coordinates, self.regressors, 1)
        residual = covariance.whiten(residual).reshape(*batch, 1, -1)
        basis, to_coordinates = self.decompose_whitened_design(covariance)
        change = (residual @ basis @ to_coordinates)[..., 0, :]
        return replace(self, coordinates=coordinates + change)

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        if self.is_shared:
            return super().fit_weighted(data, weights, covariance, tol)
        basis, to_coordinates = self.decompose_whitened_design(covariance)
        weighted = basis.mT * np.repeat(weights, covariance.rank, axis=-1)[..., None, :]
        residual = covariance.whiten(data - self._values).reshape(*weights.shape[:-1], -1, 1)
        change = np.linalg.solve(weighted @ basis, weighted @ residual).mT @ to_coordinates
        return replace(self, coordinates=self.coordinates + change[..., 0, :])

    def decompose_whitened_design(self, covariance: Covariance) -> tuple[Array, Array]:
        """Return orthonormal columns for the whitened design, and their map to coordinates."""
        free_directions = self._compute_free_directions(covariance)
        regressors = np.tensordot(free_directions, self.regressors, 1)
        whitened = covariance.whiten(
            np.broadcast_to(regressors, covariance.batch_shape + regressors.shape)
        )
        cell_count = prod(whitened.shape[len(covariance.batch_shape) + 1 :])
        columns = whitened.reshape(*covariance.batch_shape, len(free_directions), cell_count).mT
        basis, triangular = np.linalg.qr(columns)
        if covariance.is_singular:  # an unobserved slice can make the design rank deficient
            return basis, np.linalg.pinv(triangular.mT, rtol=RANK_TOLERANCE) @ free_directions
        return basis, np.linalg.solve(triangular.mT, free_directions)

    def _compute_free_directions(self, covariance: Covariance) -> Array:
        """Return as rows the changes of coordinates that keep the residual on the support."""
        if not covariance.is_singular:
            return np.eye(len(self.regressors))
        off_support = self._compute_off_support_regressors(covariance)
        eigenvalues, eigenvectors = np.linalg.eigh(off_support @ off_support.T)
        return eigenvectors.T[eigenvalues <= covariance.direction_tolerance**2]

    def _compute_off_support_regressors(self, covariance: Covariance) -> Array:
        """Return the part of each regressor off the support, which is the same for a batch."""
        regressors = np.broadcast_to(
            self.regressors, covariance.batch_shape + self.regressors.shape
        )
        off_support = regressors - covariance.project(regressors)
        return off_support.reshape(-1, len(self.regressors), self.regressors[0].size)[0]

    def count_parameters(self, covariance: Covariance) -> int:
        return len(self._compute_free_directions(covariance))

    def with_covariates(self, covariates: Any, new_data: Stack, terms: Sequence[Any]) -> Self:
        design, columns = align_to_data(covariates, new_data, "The new design", extra_ndim=1)
        names = [] if columns.get_labels(0) is None else list(columns.get_labels(0))
        design = np.broadcast_to(design, (*new_data.values.shape, design.shape[-1]))
        design = match_columns(design, names, terms)
        return replace(self, regressors=np.tensordot(self.span.to_coefficients, design, (1, -1)))

    def _create_design(self) -> LinearDesign[Self]:
        return _StoredDesign(self)


class _StoredDesign[LinearT: LinearMean](LinearDesign[LinearT]):
    """A `LinearMean` holds its design, so nothing needs to be derived."""

    @cached_property
    def span(self) -> Span:
        return self.mean.span

    def build_regressors(self, target: LinearT) -> Array:
        return target.regressors

    def flatten_coefficients(self, refits: LinearT) -> Array:
        return refits.coordinates @ refits.span.to_coefficients

    def compute_variances(self, context: ResultContext) -> tuple[Array, Array]:
        if not context.observed_mask.all():
            return super().compute_variances(context)
        _, to_coordinates = self.mean.decompose_whitened_design(context.covariance)
        root = to_coordinates @ self.span.to_coefficients
        replicate_count = len(context.observed_mask) if self.mean.is_shared else 1
        return (root**2).sum(axis=0) / replicate_count, False
