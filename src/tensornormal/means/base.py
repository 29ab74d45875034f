"""The interfaces of a mean and of its specification, and the known mean that they return.

A new linear mean is a dataclass that derives from `Mean`, sets `parameter_names`, and implements
`get_values`, `refit` and `count_parameters`. The defaults of the other methods suit a linear mean.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..components import Component, Parameter, register
from ..covariance.base import Covariance
from ..covariance.kronecker import build_white_noise
from ..data.covariates import align_to_data
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from ..messages import format_option
from .effect_design import EffectDesign
from .least_squares import regress_fibers
from .linear_design import LinearDesign
from .results import CellDesign, ComponentEvidence, Leverages, MeanModel, ResultContext

Rows = slice | Array

# Above this cost, `fit_fibers` regresses on a constant only.
MAX_FIBER_REGRESSION_FLOPS = 3e8
# The tolerance of the initial least-squares fit, which is the default `tol` of `fit`.
START_TOLERANCE = 1e-9
# A mean contains another if it fits it with a relative error below this round-off level.
NESTING_TOLERANCE = 1e-7


@dataclass(frozen=True)
class MeanPlan:
    """The initial mean of a fit, and what is needed to label it and to apply it to new data.

    Attributes:
        start: The least-squares estimate. A low-rank mean is zero.
        notes: Notes for the user on the specification.
        terms: The labels of the groups, covariates or columns of the design.
        coordinates: The names of the coordinates that held the groups or covariates.
    """

    start: Mean
    notes: list[str] = field(default_factory=list)
    terms: Sequence[Any] = ()
    coordinates: Any = None


class MeanSpec(ABC):
    """A value of the `mean` option.

    Attributes:
        can_stream: Whether the data can stay in its chunks or on its device. Otherwise it is
            loaded as a NumPy array.
    """

    can_stream = False

    @abstractmethod
    def create_mean(self, data: Stack) -> MeanPlan:
        """Validate the specification against `data`, which has no NaN, and build the estimator."""


class Mean(MeanSpec, Component):
    """A mean at one value of its parameters. Methods return new objects.

    Data has the shape (observations, *modes). An axis before those is a batch of data sets, and
    the parameters that are fitted to them get the same leading axis.

    Attributes:
        name: The name in summaries and messages.
        parameter_names: The dataclass fields that `get_parameters` and `with_parameters` use.
        is_shared: Whether all observations have the same mean.
        is_linear: Whether the mean ranges over a fixed subspace, so that χ² references hold.
        is_constrained: Whether the parameters have bounds, so that the least-squares residual may
            lack the null directions of the data.
        is_cellwise: Whether each cell has its own coefficients. Their intervals come from the
            standard errors of `build_result`, and not from `list_parameters`.
        has_loadings: Whether the result of `build_result` has `factors`.
        maximizes_likelihood: Whether the estimate is a maximum-likelihood estimate.
        needs_covariance: Whether the estimate depends on the covariance.
        needs_start_search: Whether the likelihood has local maxima, so that starts are compared.
        can_refit_observed: Whether `refit_observed` is implemented.
        can_batch: Whether a batch of refits is cheaper than one refit for each data set.
        design_rank: The rank of the design across observations, if all cells share one.
        remaining_improvement: The variance per whitened cell that more iterations could explain.
        misfit: The residual variance of the average observation, or None if it is not known.
    """

    name = "custom"
    parameter_names: ClassVar[tuple[str, ...]] = ()
    is_shared = True
    is_linear = True
    is_constrained = False
    is_cellwise = False
    has_loadings = False
    maximizes_likelihood = True
    needs_covariance = True
    needs_start_search = False
    can_refit_observed = False
    can_batch = True
    design_rank = 0
    remaining_improvement: Array = 0.0
    misfit: Array = None

    # Values and parameters

    @abstractmethod
    def get_values(self, rows: Rows = slice(None)) -> Array:
        """Return the mean of the observations `rows`. A shared mean has no observation axis."""

    @abstractmethod
    def count_parameters(self, covariance: Covariance) -> int:
        """Return the number of free parameters on the support of `covariance`."""

    def get_parameters(self) -> list[Array]:
        """Return the estimated arrays. The values must be a smooth function of them."""
        return [getattr(self, name) for name in self.parameter_names]

    def with_parameters(self, parameters: list[Array]) -> Self:
        """Return this mean with `parameters` replacing the arrays of `get_parameters()`."""
        fields = dict(zip(self.parameter_names, parameters, strict=True))
        return replace(self, **fields) if fields else self  # type: ignore[type-var]

    def create_mean(self, data: Stack) -> MeanPlan:
        """Start from the least-squares refit of this mean."""
        expected = data.modes.shape if self.is_shared else data.values.shape
        if (shape := np.shape(self.get_values())) != expected:
            raise InputError(
                f"The values of the {self.name} mean have shape {shape}, but with "
                f"is_shared={self.is_shared} this data needs shape {expected}."
            )
        start = self.refit(data.values, build_white_noise(data.modes.shape), START_TOLERANCE)
        return MeanPlan(start, terms=range(self._count_coefficients()))

    def apply_to_data(self, new_data: Stack, plan: MeanPlan, covariates: Any) -> Mean:
        """Return this fitted mean for new observations, given the user's `covariates` or None."""
        if self.is_shared:
            if covariates is not None:
                raise InputError(f"A {self.name} mean takes no covariates. Leave them out.")
            return self
        covariates = plan.coordinates if covariates is None else covariates
        if covariates is None:
            raise InputError(
                f"The {self.name} mean differs between observations. Pass covariates= with the "
                "groups, covariates, design or mean of the new ones."
            )
        return self.with_covariates(covariates, new_data, plan.terms)

    def with_covariates(self, covariates: Any, new_data: Stack, terms: Sequence[Any]) -> Self:
        """Validate the user's `covariates` and apply them. A mean that is not shared needs this."""
        raise InputError(
            f"The {self.name} mean cannot be applied to new observations, because "
            f"{type(self).__name__} does not implement with_covariates."
        )

    def with_refit_function(self, refit: Callable[[Any], Any], data: Stack) -> Self:
        """Return this mean with the user's function `refit`, which a saved fit cannot hold."""
        raise InputError(f"Only an external mean takes a refit function; this is {self.name}.")

    # Estimation

    @abstractmethod
    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        """Return the generalized least-squares estimate, starting from this mean if iterative."""

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        """Refit with a weight for each observation. A mean that is not shared overrides this."""
        if not self.is_shared:
            raise InputError(
                f"The {self.name} mean cannot weight observations, because {type(self).__name__} "
                "does not implement fit_weighted. Pass " + format_option("family", "normal") + "."
            )
        fractions = weights / weights.sum(axis=-1, keepdims=True)
        rows = data.reshape(*weights.shape, -1)
        average = (fractions[..., None, :] @ rows).reshape(
            *weights.shape[:-1], 1, *covariance.shape
        )
        return self.refit(average, covariance, tol)

    def fit_observed_cells(self, data: Array, observed_mask: Array) -> Self:
        """Return the least-squares fit to the observed cells if it has a closed form, else self."""
        return self

    def refit_observed(
        self, data: Array, observed_fractions: Array, covariance: Covariance, tol: float
    ) -> Self:
        """Refit to the observed cells without EM, for a regular covariance with no correlation.

        Args:
            data: Zero in the missing cells.
            observed_fractions: For each cell, the fraction of observations in which it is observed.
        """
        raise NotImplementedError

    def allows_relation_search(self, data: Array, mode: int) -> bool:
        """Return whether the complete fibers along `mode` may be searched for exact relations."""
        return True

    def fit_fibers(self, data: Array, mode: int, complete_mask: Array | None) -> tuple[Mean, int]:
        """Regress each slice of `mode` on the span of all slices that this mean can have.

        The residual is then exactly zero along any direction that this mean can fit exactly.

        Args:
            complete_mask: Marks the fibers to use, with length 1 along the mode; None for all.

        Returns:
            The fitted values, and an upper bound on the number of coefficients of a slice.
        """
        values, size = self.get_values(), data.shape[mode + 1]
        design_shape = values.size // size, self._count_coefficients() * size
        if (
            not self.is_linear
            or prod(design_shape) * min(design_shape) > MAX_FIBER_REGRESSION_FLOPS
        ):
            # A low-rank mean is estimated on the support, so it is zero along a null direction.
            return KnownMean(np.zeros(())), 0
        if not self.get_parameters():
            return self, 0
        regressors = self._create_design().build_regressors(self)
        fitted, rank = regress_fibers(data, values, regressors, mode, complete_mask)
        return KnownMean(fitted, is_shared=self.is_shared), rank

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int | None:
        """Return how many of one tensor's fibers along `mode` the mean cannot fit; None for all."""
        used_count = -(-self._count_coefficients() // shape[mode])
        return max(prod(shape) // shape[mode] - used_count, 1)

    def find_interpolated_slices(self, observed_mask: Array, mode: int) -> Array:
        """Return the slices of `mode` with so few observed cells that their residual is zero."""
        return np.empty(0, int)

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        """Mark the cells whose mean the observed cells do not determine; count such parameters.

        `target` is this mean, or the result of its `apply_to_data`. The mask is for its cells.
        """
        if not (self.is_linear and self.get_parameters()):
            return False, 0
        mask = observed_mask.any(axis=0) if self.is_shared else observed_mask
        return self._create_design().find_undetermined_cells(mask, target)

    # Starts, for a mean with `needs_start_search`

    def create_start(self, data: Array, covariance: Covariance, rng: np.random.Generator) -> Self:
        """Return an approximate fit of the same form that ignores the current parameters."""
        return self

    def refine_masked_start(
        self,
        data: Array,
        observed_fractions: Array,
        covariance: Covariance,
        is_sparse: bool,
        rng: np.random.Generator,
    ) -> Self:
        """Improve a start for imputed data on the observed cells, which are few if `is_sparse`.

        The other arguments are as in `refit_observed`.
        """
        return self

    def build_greedy_start(
        self,
        covariance: Covariance,
        select_covariance: Callable[[Mean, Covariance, bool], Covariance],
        impute_data: Callable[[Mean, Covariance], Array],
        tol: float,
        rng: np.random.Generator,
    ) -> tuple[Mean, Covariance]:
        """Build a start one component at a time, and select the covariance before each.

        Least squares fits correlated noise, and a fit that starts there can stay at that optimum.

        Args:
            select_covariance: Selects structures for a model. Its flag is False on the first call.
            impute_data: Returns the data, with any missing cells imputed under a model.
        """
        return self, covariance

    def compute_min_component_energy(self, covariance: Covariance) -> float:
        """Return about how much whitened energy is lost by dropping the weakest component."""
        return np.inf

    def dominates_residual(
        self, residual: Array, covariance: Covariance, energy_ratio: float, rng: np.random.Generator
    ) -> bool:
        """Return whether all components have `energy_ratio` times the energy of the residual's."""
        return True

    def extend_start(
        self, null: Mean, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> Self:
        """Return a start of this form for `data`, from the fit `null` of a nested mean."""
        return self.create_start(data, covariance, rng)

    # Convergence

    def is_diverging(self, covariance: Covariance) -> bool:
        """Return whether more iterations are unlikely to reach convergence."""
        return False

    def has_diverged(self, covariance: Covariance) -> bool:
        """Return whether the fit must count as not converged, however small its last gain."""
        return False

    def describe_degeneracy(self, covariance: Covariance) -> list[str]:
        """Return notes on parameters that must not be interpreted; none if the fit is regular."""
        return []

    # Simulation and inference

    def can_refit(self, is_weighted: bool) -> bool:
        """Return whether `refit`, or `fit_weighted` if `is_weighted`, repeats the estimation."""
        return True

    @property
    def allows_transformation(self) -> bool:
        """Whether findings may suggest a logarithm or stacked modes. Both break a low-rank form."""
        return self.is_linear

    def suggest_extension(self) -> str:
        """Return a sentence, without its period, on what to do about a component that is missed."""
        if self.is_linear:
            return "Try a richer mean"
        return "A higher rank helps only if rank selection finds it reliable"

    def shift_to_zero(self) -> Mean:
        """Return a linear mean at zero, which leaves simulated residuals unchanged; else self."""
        if not self.is_linear:
            return self
        return self.with_parameters([np.zeros_like(array) for array in self.get_parameters()])

    def build_effect_design(self, plan: MeanPlan) -> EffectDesign | None:
        """Return the design across observations, if all cells share one that has terms to test."""
        return None

    def contains_model(self, null: Mean, shape: tuple[int, ...]) -> bool:
        """Return whether this form of mean includes that of `null`, for data of `shape`."""
        if not (self.is_linear and null.maximizes_likelihood):
            return False
        # A linear mean contains another if it fits a random member of that exactly.
        rng = np.random.default_rng(0)
        member = null.with_parameters(
            [rng.standard_normal(np.shape(array)) for array in null.get_parameters()]
        )
        values = np.broadcast_to(member.get_values(), shape)
        start = self.with_parameters([np.zeros_like(array) for array in self.get_parameters()])
        fitted = start.refit(values, build_white_noise(shape[1:]), 0).get_values()
        return bool(abs(fitted - values).max() <= NESTING_TOLERANCE * abs(values).max())

    def list_cell_designs(self, count: int) -> list[CellDesign]:
        """Return the designs of a cellwise mean of `count` observations, in term order."""
        return []

    def list_parameters(
        self, result: MeanModel | None = None, refits: Self | None = None
    ) -> Iterable[Parameter]:
        """Return the parameters that get bootstrap intervals.

        Args:
            result: This mean's `build_result` in NumPy. It gives labels, signs, offsets and NaN.
            refits: A refit that started from this mean, or a batch of them, whose values are listed
                instead of this mean's. They are NaN where `result` has no standard error.
        """
        if self.is_cellwise or not (self.is_linear and self.get_parameters()):
            return ()
        return [self._create_design().build_parameter(result, refits)]

    # Results and diagnostics

    def build_result(self, context: ResultContext) -> MeanModel | None:
        """Return `Fit.mean_model`, with NaN for what the observed cells do not determine."""
        if not (self.is_linear and self.get_parameters()):
            return None
        return self._create_design().build_result(context)

    def compute_leverages(self) -> dict[int, Leverages]:
        """Return the leverages of the slices by mode, with the key -1 for the observations."""
        return {}

    def compute_neighbor_leverage(self, count: int) -> float:
        """Return the sum of the first off-diagonal of the hat matrix of `count` observations."""
        return self.design_rank * (count - 1) / count

    def assess_components(
        self, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> ComponentEvidence:
        """Return the evidence for the selection of a rank, from complete `data`."""
        return ComponentEvidence()

    # The design of a linear mean

    def _count_coefficients(self) -> int:
        return sum(map(np.size, self.get_parameters()))

    def flatten_coefficients(self, mean: Self) -> Array:
        """Return the coefficients of `mean`, which may be a batch of refits, on the last axis."""
        return self._create_design().flatten_coefficients(mean)

    def _create_design(self) -> LinearDesign[Self]:
        return LinearDesign(self)


@register
@dataclass(eq=False)
class KnownMean(Mean):
    """A known array, shaped like one observation or like the data."""

    array: Array
    name: str = "known"
    is_shared: bool = True

    can_stream = True
    needs_covariance = False

    record_kind = "known mean"
    record_keys: ClassVar[tuple[str, ...]] = ("array", "name", "is_shared")

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self.array if self.is_shared else self.array[rows]

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        return self

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        return self

    def count_parameters(self, covariance: Covariance) -> int:
        return 0

    def fit_fibers(self, data: Array, mode: int, complete_mask: Array | None) -> tuple[Mean, int]:
        return self, 0

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int | None:
        return None

    def with_covariates(self, covariates: Any, new_data: Stack, terms: Sequence[Any]) -> Self:
        array, _ = align_to_data(covariates, new_data, "The new mean")
        return replace(self, array=np.broadcast_to(array, new_data.values.shape))

    def shift_to_zero(self) -> Mean:
        return KnownMean(np.zeros(())) if self.is_linear else self
