"""A regression of every cell on the same covariates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..data.stack import Stack
from ..linalg import TINY, Array, multiply_axis, zero_outside
from .base import MeanPlan, Rows
from .categories import Covariate, read_new_design
from .cellwise import CellwiseMean
from .design import Span, compute_span
from .effect_design import EffectDesign
from .results import CellDesign, Leverages, LinearModel, ResultContext, build_linear_result

# The regressors are orthonormal, so smaller eigenvalues and squared weights are round-off.
RANK_TOLERANCE = 1e-10
# A cell is undetermined if its design row has a larger sum of squares in the null space.
MAX_NULL_ENERGY = 1e-12


@register
@dataclass(eq=False)
class RegressionMean(CellwiseMean):
    """The mean of observation i is the sum over j of `regressors[i, j] * coordinates[j]`.

    The regressors are the orthonormal basis of an intercept and the covariates minus `center`.
    Every cell has the same design, so ordinary least squares is optimal under any covariance.
    `order` is the number of modes. `covariates` may be empty if all of them are numeric.
    """

    coordinates: Array
    regressors: Array
    span: Span
    center: Array
    order: int
    covariates: Sequence[Covariate] = ()

    name = "regression"
    parameter_names = ("coordinates",)
    is_shared = False

    record_kind, record_keys = (
        "regression",
        ("coordinates", "regressors", "span", "centre", "order", "covariates"),
    )
    record_attributes = MappingProxyType({"centre": "center"})

    def __post_init__(self) -> None:
        self.design_rank = self.regressors.shape[1]

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        covariates = [Covariate(*entry) for entry in record["covariates"]]
        return super().from_record({**record, "covariates": covariates})

    @classmethod
    def from_data(cls, data: Array, covariates: Array) -> Self:
        center = covariates.mean(axis=0, dtype=np.float64)
        span = compute_span(np.insert(covariates, 0, 1, axis=1), np.insert(center, 0, 0))
        start = np.multiply.outer(span.basis.sum(axis=1), data[0])
        return cls(start, span.basis.T, span, center, data.ndim - 1).fit_unweighted(data)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return multiply_axis(self.coordinates, self.regressors[rows], -self.order - 1)

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        return self.fit_unweighted(data)

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        weighted = self.regressors.T * weights[..., None, :]
        solver = np.linalg.solve(weighted @ self.regressors, weighted)
        change = multiply_axis(data - self.get_values(), solver, -self.order - 1)
        return replace(self, coordinates=self.coordinates + change)

    def fit_unweighted(self, data: Array) -> Self:
        change = multiply_axis(data - self.get_values(), self.regressors.T, -self.order - 1)
        return replace(self, coordinates=self.coordinates + change)

    def fit_observed_cells(self, data: Array, observed_mask: Array) -> Self:
        eigenvalues, eigenvectors = self._decompose_information(observed_mask)
        residuals = zero_outside(observed_mask, data - self.get_values())
        scores = np.vecmat(np.tensordot(residuals, self.regressors, (0, 0)), eigenvectors)
        change = np.matvec(
            eigenvectors, scores / np.where(eigenvalues < RANK_TOLERANCE, np.inf, eigenvalues)
        )
        return replace(self, coordinates=self.coordinates + np.moveaxis(change, -1, 0))

    def count_parameters(self, covariance: Covariance) -> int:
        return self.design_rank * covariance.rank

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        eigenvalues, eigenvectors = self._decompose_information(observed_mask)
        is_undetermined = (eigenvalues < RANK_TOLERANCE) & (covariance.compute_deviations() > 0)[
            ..., None
        ]
        projectors = (eigenvectors * is_undetermined[..., None, :]) @ eigenvectors.mT
        outer_products = target.regressors[:, :, None] * target.regressors[:, None]
        null_energies = np.tensordot(outer_products, projectors, ((1, 2), (-2, -1)))
        return null_energies > MAX_NULL_ENERGY, int(is_undetermined.sum())

    def compute_neighbor_leverage(self, count: int) -> float:
        return float(np.vdot(self.regressors[1:], self.regressors[:-1]))

    def _build_term_matrix(self) -> Array:
        """Return the map from the coefficients of the centered design to the reported ones."""
        terms = np.eye(len(self.center) + 1)
        terms[0, 1:] = -self.center
        return terms

    def list_cell_designs(self, count: int) -> list[CellDesign]:
        contrasts = self._build_term_matrix() @ self.span.to_coefficients.T
        return [CellDesign(slice(None), self.regressors, contrasts)]

    def _compute_coefficients(self, observed_mask: Array) -> tuple[Array, Array]:
        """Return each cell's intercept and slopes, and their standard errors for unit variance."""
        terms = self._build_term_matrix()
        weights = terms @ self.span.to_coefficients.T
        scales = abs(weights).max(axis=1, keepdims=True).clip(TINY)
        eigenvalues, eigenvectors = self._decompose_information(observed_mask)
        loadings = (weights / scales @ eigenvectors) ** 2
        is_null = eigenvalues[..., None, :] < RANK_TOLERANCE
        relative_errors = np.sqrt(
            (loadings / np.where(is_null, np.inf, eigenvalues[..., None, :])).sum(axis=-1)
        )
        is_undetermined = np.moveaxis(
            np.where(is_null, loadings, 0).sum(axis=-1) > RANK_TOLERANCE, -1, 0
        )
        relative_errors = np.where(
            self.span.is_estimable(terms), relative_errors * scales[:, 0], np.nan
        )
        coefficients = multiply_axis(self.coordinates, weights, -self.order - 1)
        errors = np.where(is_undetermined, np.nan, np.moveaxis(relative_errors, -1, 0))
        return np.where(is_undetermined, np.nan, coefficients), errors

    def _decompose_information(self, observed_mask: Array) -> tuple[Array, Array]:
        """Return the eigendecomposition of each cell's Gram matrix of observed design rows."""
        if observed_mask.all():
            observed_mask = np.ones((len(observed_mask), *[1] * self.order))
        outer_products = self.regressors[:, :, None] * self.regressors[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.tensordot(observed_mask, outer_products, (0, 0))
        )
        return eigenvalues, eigenvectors

    def _list_covariates(self, terms: Sequence[Any]) -> Sequence[Covariate]:
        return self.covariates or [Covariate(term) for term in terms[1:]]

    def build_effect_design(self, plan: MeanPlan) -> EffectDesign:
        covariates = self._list_covariates(plan.terms)
        names = [covariate.name for covariate in covariates for _ in covariate.list_terms()]
        # These rows are orthogonal, so rescaling them gives the transposed pseudoinverse.
        rows = self.span.to_coefficients * self.span.lengths
        design = self.regressors @ (rows / np.vecdot(rows, rows)[:, None])
        return EffectDesign(design[:, 1:], plan.terms[1:], names)

    def with_covariates(self, covariates: Any, new_data: Stack, terms: Sequence[Any]) -> Self:
        matrix = read_new_design(covariates, new_data, self._list_covariates(terms))
        design = np.insert(matrix - self.center, 0, 1, axis=1)
        return replace(self, regressors=design @ self.span.to_coefficients.T)

    def build_result(self, context: ResultContext) -> LinearModel:
        coefficients, relative_errors = self._compute_coefficients(context.observed_mask)
        errors = relative_errors * context.compute_deviations()
        return build_linear_result(coefficients, errors, context.modes, "term", context.terms)

    def compute_leverages(self) -> dict[int, Leverages]:
        return {-1: Leverages.from_columns(self.regressors)}
