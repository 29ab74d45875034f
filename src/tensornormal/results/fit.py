"""The record of a fit, and its evaluation on the training data or on new data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from math import log
from typing import Any

import numpy as np

from ..data.frame import Frame, Tensor
from ..data.missing_codes import screen_values
from ..data.stack import Stack, stack_for_model
from ..data.validation import as_read_only
from ..diagnostics.context import DiagnosticContext
from ..errors import InputError
from ..estimation.identifiability import (
    UnidentifiedParameters,
    analyze_variance_linkage,
    find_undetermined_cells,
)
from ..estimation.model import Model
from ..inference.explained_variance import ExplainedVariance, compute_explained_variance
from ..inference.standard_errors import ErrorEstimator, SamplingErrors
from ..inference.subsets import extract_factorization
from ..linalg import Array, compute_max_abs, is_chunked
from ..means.base import Mean, MeanPlan
from ..means.factorization import Factorization
from ..means.results import LinearModel, MeanModel
from ..messages import Message
from ..missing.evaluation import Evaluation
from .distribution import DistributionRecord
from .mean_model import attach_errors, build_mean_model, find_observed_cells

# Chunked data counts as modified if its log-likelihood per cell has changed by more than this,
# which is far above the rounding error.
MAX_LOG_LIKELIHOOD_CHANGE = 1e-6


@dataclass(eq=False, repr=False, kw_only=True)
class FitRecord:
    """The state of a `Fit`.

    Attributes:
        data: The training data, on its device or in its chunks. Without `has_data`, it holds only
            the labels and the positions of the missing cells.
        mean_plan: What is needed to label the mean and to apply it to new data.
        unidentified: The parameters that the observed cells do not determine.
        missing_codes: The values that mark missing cells; None if none were declared.
        cell_count: The dimension of the observed data on the support.
        is_exact: Whether the mean reproduces the data, which leaves no noise.
        selected_modes: The modes on which "auto" compared several structures.
        cluster_indices: The cluster of each observation, numbered from 0; None if the observations
            are independent.
        saved_errors: The `sampling_errors` of a fit that was saved without its data.
        saved_statistics: The result of `collect_statistics`, for such a fit.
        cache: The results of the functions that `cache_per_fit` decorates.
    """

    data: Stack
    model: Model
    mean_plan: MeanPlan
    unidentified: UnidentifiedParameters
    missing_codes: list[float] | None
    log_likelihood: float
    cell_count: int
    sweep_count: int
    converged: bool
    is_exact: bool
    selected_modes: tuple[int, ...]
    notes: list[str]
    cluster_indices: Array | None = None
    saved_errors: SamplingErrors | None = None
    saved_statistics: dict[str, Any] | None = None
    has_data: bool = True
    parameter_count: int = field(init=False)
    cache: dict[str, Any] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.parameter_count = int(self.model.parameter_count - self.unidentified.parameter_count)

    @property
    def observation_count(self) -> int:
        return self.data.values.shape[0]

    @property
    def df(self) -> float:
        return float(self.model.family.df)

    @property
    def residual_df(self) -> int:
        """The number of observed cells minus the number of parameters of the mean; at least 1."""
        mean_parameter_count = self.parameter_count - self.model.covariance_parameter_count
        return max(self.cell_count - mean_parameter_count, 1)

    def format_scale(self) -> str:
        """Return the scale for display, corrected for the degrees of freedom of the mean."""
        scale = self.distribution.scale
        if not self.model.free_scale:
            return f"{scale:.6g} (given)"
        return f"{scale * self.cell_count / self.residual_df:.6g}"

    @property
    def aic(self) -> float:
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.parameter_count * log(self.cell_count) - 2 * self.log_likelihood

    @cached_property
    def distribution(self) -> DistributionRecord:
        """The normalized distribution. Its mean is zero if the mean varies by observation."""
        model, modes = self.model, self.data.modes
        mean = self.compute_mean_values() if model.mean.is_shared else np.zeros(modes.shape)
        linkage = None
        if np.any(self.unidentified.mean_mask):
            linkage = analyze_variance_linkage(model, ~np.isnan(self.numpy_data.values))
        return DistributionRecord(
            as_read_only(mean),
            model.covariance,
            modes,
            modes,
            model.family,
            self.unidentified,
            unlinked_slices=linkage.slice_masks if linkage else {},
        )

    @cached_property
    def numpy_data(self) -> Stack:
        """The result of `load_data`, kept for the operations that accept only NumPy arrays."""
        return self.load_data("Anything but fitting and scoring")

    def load_data(self, operation: str) -> Stack:
        """Return the training data as a NumPy array. Errors name `operation`."""
        stack = self.data.load_values(operation).with_device(None)
        # The record holds no copy of chunked data, so its source may have been modified.
        if is_chunked(self.data.values) and not self.is_exact:
            evaluation = self._evaluate_stack(stack, self.compute_mean_values())
            change = abs(evaluation.compute_log_densities().sum() - self.log_likelihood)
            if not change < MAX_LOG_LIKELIHOOD_CHANGE * self.cell_count:
                raise InputError("The chunked data has changed since it was fitted. Fit it again.")
        return stack

    def require_data(self) -> None:
        if not self.has_data:
            raise InputError(
                "This operation needs the training data, but the fit was saved without its data ("
                + Message("data=False", command_text="--no-data")
                + "). Pass new data, or load a fit that was saved with its data."
            )

    def compute_mean_values(self) -> Array:
        """Return the fitted mean, with NaN where it is unidentified."""
        return np.where(self.unidentified.mean_mask, np.nan, self.model.mean.get_values())

    def build_mean_model(self, data: Stack) -> MeanModel | None:
        """Return the mean's parameters, with the labels and the device of `data`."""
        result = build_mean_model(
            self.model,
            find_observed_cells(data),
            data.modes,
            self.mean_plan.terms,
            self.unidentified,
        )
        if isinstance(result, LinearModel):
            return attach_errors(result, partial(getattr, self, "sampling_errors"))
        return result

    @cached_property
    def factorization(self) -> Factorization | None:
        """The components of the mean. Those of a mean that is not shared include axis 0."""
        return extract_factorization(self.model, find_observed_cells(self.data))

    @cached_property
    def explained_variance(self) -> ExplainedVariance:
        if not self.has_data:
            return ExplainedVariance(*(self.saved_statistics or {}).get("explained_variance", ()))
        return compute_explained_variance(self.data.values, self.model.mean, self.factorization)

    def label_component_variances(self) -> Tensor | None:
        """Return `explained_variance.by_component` with the labels of the weights or the core."""
        if (factorization := self.factorization) is None:
            return None
        ratios = self.explained_variance.by_component
        return factorization.build_core_frame(self.factorization_frame).wrap_array(
            np.full(factorization.core.shape, np.nan if ratios is None else ratios)
        )

    @property
    def factorization_frame(self) -> Frame:
        """The axes of the mean's values, which are the modes of `factorization`."""
        data = self.data
        if self.model.mean.is_shared:
            return data.modes
        return data.frame.select_axes(data.sample_axes + data.mode_axes)

    def require_factorization(self, operation: str) -> Factorization:
        if self.factorization is None or not self.factorization.core.size:
            raise InputError(
                f"{operation} needs loadings, but the {self.model.mean.name} mean has none. Fit "
                "with a CP or Tucker mean, or pass the factors of one to tn.External."
            )
        return self.factorization

    @property
    def refit_start(self) -> Model:
        """The model from which refits of the components start."""
        if not (self.is_exact and self.model.free_scale):
            return self.model
        # The optimizer recognizes an exact fit by the decrease of the scale.
        scale = compute_max_abs(self.model.mean.get_values()) ** 2
        return self.model.first_stage.with_scale(scale)

    @cached_property
    def sampling_errors(self) -> SamplingErrors:
        """The standard errors of the coefficients of a mean whose result is a `LinearModel`."""
        if self.saved_errors:
            return self.saved_errors
        estimator = self.create_error_estimator()
        if self.is_exact:
            return SamplingErrors(estimator.model_errors, np.nan, "model")
        if self.has_data and estimator.needs_data:
            return estimator.estimate_from_data(self.data.values, self.compute_weights())
        return estimator.estimate_from_model()

    def create_error_estimator(self) -> ErrorEstimator:
        build_result: Any = partial(
            build_mean_model,
            modes=self.data.modes.with_device(None),
            terms=self.mean_plan.terms,
            unidentified=self.unidentified,
        )
        return ErrorEstimator(
            model=self.model,
            observed_mask=find_observed_cells(self.data),
            clusters=self.cluster_indices,
            cell_count=self.cell_count,
            residual_df=self.residual_df,
            build_result=build_result,
        )

    def compute_weights(self) -> Array:
        """Return the weight of each training observation."""
        self.require_data()
        if not self.model.family.is_heavy_tailed:
            return np.ones(self.observation_count)
        return self.evaluate_training_data().compute_weights()

    def evaluate_training_data(self) -> Evaluation:
        self.require_data()
        return self._evaluate_stack(self.numpy_data, self.compute_mean_values())

    def evaluate_new_data(self, new_data: Any, covariates: Any) -> tuple[Evaluation, Mean]:
        """Return the evaluation of `new_data`, and the mean of its observations."""
        subject = "The new data"
        with self.suggest_projection():
            stack = stack_for_model(self.data.modes, new_data, subject, *self.data.sample_axes)
        if stack.frame.device_array is None:
            stack = stack.with_device(self.data.frame.device_array)
        if not (self.model.mean.is_shared or self.model.mean.can_stream):
            stack = stack.load_values("A mean for each observation")
        stack, _ = screen_values(stack, self.missing_codes, subject)
        with self.suggest_projection():
            mean = self.model.mean.apply_to_data(stack, self.mean_plan, covariates)
        unidentified_mask = False
        if np.any(self.unidentified.mean_mask):
            observed_mask = ~np.isnan(self.numpy_data.values)
            unidentified_mask, _ = find_undetermined_cells(self.model, observed_mask, mean)
        return self._evaluate_stack(
            stack, np.where(unidentified_mask, np.nan, mean.get_values())
        ), mean

    @contextmanager
    def suggest_projection(self) -> Iterator[None]:
        """Extend an error about new data that does not match a low-rank mean."""
        try:
            yield
        except InputError as error:
            if self.factorization is None:
                raise
            hint = " To score new samples on the fitted loadings, use "
            function = Message("fit.project_samples.", command_text="tensornormal project.")
            raise InputError(error.args[0] + Message(hint, function)) from None

    def build_training_context(self, rng: np.random.Generator) -> DiagnosticContext:
        """Prepare the training data for the checks. `rng` draws its missing cells."""
        return DiagnosticContext.from_training_data(
            self.evaluate_training_data(),
            self.numpy_data.modes,
            self.model,
            rng,
            mean_parameter_count=self.parameter_count - self.model.covariance_parameter_count,
            is_exact=self.is_exact,
        )

    def build_new_data_context(
        self, new_data: Any, covariates: Any, rng: np.random.Generator
    ) -> DiagnosticContext:
        """Prepare `new_data` for the checks. A copy of the training data is not held out."""
        evaluation, mean = self.evaluate_new_data(new_data, covariates)
        stack = evaluation.stack = evaluation.stack.load_values("The checks").with_device(None)
        if (
            self.has_data
            and len(stack.values) == self.observation_count
            and np.array_equal(stack.values, self.numpy_data.values, equal_nan=True)
        ):
            return self.build_training_context(rng)
        return DiagnosticContext.from_held_out_data(
            evaluation,
            self.data.modes.with_device(None),
            self.model,
            rng,
            mean=mean,
            training_count=self.observation_count,
            training_cell_count=self.cell_count,
        )

    def _evaluate_stack(self, stack: Stack, mean: Array) -> Evaluation:
        modes = self.data.modes
        return Evaluation(
            stack,
            np.where(self.unidentified.build_unknown_variance_mask(modes.shape), np.nan, mean),
            self.model.covariance,
            modes.names,
            self.unidentified.pairs,
            self.model.family,
        )


def cache_per_fit[T](function: Callable[[FitRecord], T]) -> Callable[[FitRecord], T]:
    """Decorate `function` so that it runs once for each record, which keeps the result."""

    @wraps(function)
    def get_result(fit: FitRecord) -> T:
        if function.__name__ not in fit.cache:
            fit.cache[function.__name__] = function(fit)
        return fit.cache[function.__name__]

    return get_result
