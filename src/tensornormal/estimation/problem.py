"""The operations of a fit that depend on whether the data has missing cells."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..covariance.base import Covariance
from ..covariance.density import compute_squared_norms
from ..linalg import Array, compute_max_abs, is_on_device
from ..means.base import Mean
from ..means.free import find_constant_cells
from ..missing.iterative import SCATTER_DRAW_COUNT
from ..missing.results import ConditioningOutputs, ConditioningResult
from .candidates import count_distinct_observations
from .incomplete_data import IncompleteData
from .incomplete_initialization import compute_incomplete_initial_estimate
from .initialization import InitialEstimate, compute_initial_estimate
from .model import Model
from .optimizer import OptimizationResult, OptimizerOptions, Schedule, maximize_likelihood
from .plans import plan_batch, plan_complete_data
from .schedules import AcceleratedUpdates, ScaleUpdates
from .sources.complete import compute_batch_residual, compute_residual
from .sources.incomplete import ExpectationStep, ObservedCells, can_fit_observed_cells

# The least tolerance of iterative conditioning, whose Monte Carlo error is well above this.
ITERATIVE_TOL = 1e-7
# Below this observed fraction, imputed cells mostly reproduce the model that imputed them.
SPARSE_OBSERVED_FRACTION = 0.7
# A mean is moved to within this many standard deviations of the support.
SUPPORT_TOLERANCE = 1e-13
# GMRES keeps this many copies of the mean's values.
GMRES_RESTART = 50
# A limit on the cost: each GMRES iteration conditions on the observed cells once.
GMRES_MAX_CYCLES = 4
# Structures are compared by trial fits only if one E step takes fewer operations than this.
MAX_TRIAL_FLOPS = 4e9
# A note reports a nonlinear mean that exceeds the largest observed value by this factor.
MAX_MEAN_TO_DATA_RATIO = 10
# A note reports a factor with a larger variance inflation as nearly singular.
NEARLY_SINGULAR_VARIANCE_INFLATION = 1e8
# A smaller factor is updated faster on the host than by several calls to a device.
MIN_DEVICE_FACTOR_SIZE = 128


class Problem:
    """Complete data, stacked on axis 0."""

    observed_fraction = 1.0
    observed_mask: Array | None = None
    needs_trials = False  # whether structures are compared by fitting each of them

    def __init__(self, data: Array) -> None:
        self.data = data

    @property
    def filled(self) -> Array:
        """The data, with an initial imputation in any missing cells."""
        return self.data

    def run_optimizer(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        """Maximize the likelihood from `start`. A failure only sets the result's status."""
        plan = partial(plan_complete_data, self.data)
        if not is_on_device(self.data):
            return maximize_likelihood(plan, start, options)
        covariance = start.covariance.with_device(self.data, MIN_DEVICE_FACTOR_SIZE)
        result = maximize_likelihood(plan, replace(start, covariance=covariance), options)
        model = replace(result.model, covariance=result.model.covariance.with_device(None))
        return result._replace(model=model)

    def refit_mean(self, start: Model, tol: float) -> Model:
        """Refit a mean from other data, if the optimizer may hold it fixed."""
        if start.mean.needs_covariance:
            return start
        mean = start.mean.refit(self.filled, start.covariance, tol)
        return replace(start, mean=self.fit_observed_cells(mean))

    def optimize(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        """Like `run_optimizer`, but raise the `DegenerateError` of a failure."""
        result = self.run_optimizer(start, options)
        if result.failure:
            raise result.failure
        return result

    def fit_observed_cells(self, mean: Mean) -> Mean:
        """Correct a least-squares mean that was fitted to `filled`."""
        return mean

    def move_to_support(self, model: Model) -> Model:
        """Return the model with the linear mean that best satisfies the exact relations."""
        return replace(model, mean=model.mean.refit(self.data, model.covariance, 0))

    def count_cells(self, model: Model) -> Array:
        """Return the number of observed cells on the support."""
        return model.covariance.rank * self.data.shape[0]

    def condition_residual(
        self, model: Model, outputs: ConditioningOutputs
    ) -> tuple[ConditioningResult, Array]:
        """Return the residual given its observed cells, and each observation's Q."""
        residual, covariance = compute_residual(self.data, model.mean), model.covariance
        dimensions = np.full(len(residual), covariance.rank)
        result = ConditioningResult(residual, dimensions, dimensions * covariance.log_det_per_cell)
        return result, compute_squared_norms(residual, np.zeros(()), covariance)

    def compute_log_likelihood(self, model: Model) -> float:
        """Return the log-likelihood per observed cell."""
        result, norms = self.condition_residual(model, ConditioningOutputs(log_dets=True))
        arguments = norms, result.dimensions, result.log_dets
        return float(model.family.compute_log_densities(*arguments).sum() / result.dimensions.sum())

    def compute_weights(self, model: Model) -> Array:
        """Return the weight that the family gives each observation."""
        result, norms = self.condition_residual(model, ConditioningOutputs())
        return model.family.compute_weights(norms, result.dimensions)

    def impute_data(self, model: Model) -> Array:
        """Return the data, with the conditional mean in any missing cells."""
        return self.data

    def compute_residual(self, model: Model) -> Array:
        """Return the weighted residual, with a conditional draw in any missing cells."""
        return self._weight_residuals(compute_residual(self.data, model.mean), model)

    def _weight_residuals(self, residuals: Array, model: Model) -> Array:
        return model.family.weight_residuals(residuals, model.covariance)[0]

    def initialize_mean(self, mean: Mean, covariance: Covariance, rng: np.random.Generator) -> Mean:
        """Return the starting point of the least-squares fit of `mean`."""
        return mean.create_start(self.filled, covariance, rng)

    def count_replicates(self, mean: Mean) -> int:
        """Return the number of distinct observations minus the rank of the mean's design."""
        return count_distinct_observations(self.data, mean) - mean.design_rank

    def estimate_initial_values(
        self,
        mean: Mean,
        is_mode_dense: list[bool],
        may_drop: list[bool],
        replicates: int,
        may_subsample: bool,
    ) -> InitialEstimate:
        return compute_initial_estimate(
            self.data, mean, is_mode_dense, may_drop, replicates, may_subsample
        )

    def find_constant_cells(self) -> Array:
        return find_constant_cells(self.data)

    def list_notes(self, model: Model) -> list[str]:
        return []


class BatchProblem(Problem):
    """Complete data sets on axis 0, for `repeat_fit` from a model near their maxima."""

    def run_optimizer(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        if is_on_device(self.data):
            start = replace(start, covariance=start.covariance.with_device(self.data))
        with np.errstate(all="ignore"):  # the status reports what is not finite
            return maximize_likelihood(partial(plan_batch, self.data), start, options)

    def count_cells(self, model: Model) -> Array:
        return self.data.shape[1] * model.covariance.rank

    def refit_mean(self, start: Model, tol: float) -> Model:
        return start  # the first pass over a batch refits any mean

    def compute_residual(self, model: Model) -> Array:
        return self._weight_residuals(compute_batch_residual(self.data, model.mean), model)


class MissingDataProblem(Problem):
    """Data with NaN in its missing cells."""

    observed_mask: Array

    def __init__(self, data: Array) -> None:
        self.incomplete = IncompleteData(data)
        super().__init__(self.incomplete.values)
        self.pattern, self.observed_mask = self.incomplete.pattern, self.incomplete.observed_mask
        self.observed_fraction = self.incomplete.observed_fraction
        system_size = min(
            self.incomplete.observed_count, data.size - self.incomplete.observed_count
        ) / len(data)
        self.needs_trials = (
            self.observed_fraction < SPARSE_OBSERVED_FRACTION
            and system_size**3 * len(data) < MAX_TRIAL_FLOPS
        )
        self._log_likelihood_error = 0.0

    @property
    def filled(self) -> Array:
        return self.incomplete.filled

    def run_optimizer(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        covariance, tol = start.covariance, options.tol * self.observed_fraction
        is_white = all(factor.is_identity for factor in covariance.separable_part.factors)
        if is_white and not covariance.blocks and can_fit_observed_cells(start):
            schedule: Schedule = ScaleUpdates(ObservedCells(self.incomplete, tol))
            return maximize_likelihood(lambda state: [schedule], start, options)
        source = ExpectationStep(self.incomplete, options.tol)
        if covariance.is_singular and start.mean.get_parameters() and start.mean.is_linear:
            start = self.move_to_support(start)
        # Gains are measured per cell of the completed data.
        if not self.pattern.is_exact(covariance):
            tol = max(tol, ITERATIVE_TOL * self.observed_fraction)
        schedule = AcceleratedUpdates(source)
        optimum = maximize_likelihood(lambda state: [schedule], start, replace(options, tol=tol))
        is_exact = self.pattern.is_exact(optimum.model.covariance)
        if optimum.failure or is_exact or not options.needs_log_likelihood:
            return optimum
        return optimum._replace(log_likelihood=self.compute_log_likelihood(optimum.model))

    def count_cells(self, model: Model) -> Array:
        if not model.covariance.is_singular:
            return self.incomplete.observed_count
        return int(self._expectation_step.condition(model, ConditioningOutputs()).dimensions.sum())

    @cached_property
    def _expectation_step(self) -> ExpectationStep:
        return ExpectationStep(self.incomplete, 0)

    def condition_residual(
        self, model: Model, outputs: ConditioningOutputs
    ) -> tuple[ConditioningResult, Array]:
        result = self._expectation_step.condition(model, outputs)
        if outputs.log_dets:
            self._log_likelihood_error = float(np.hypot.reduce(result.log_det_errors, None)) / 2
        return result, compute_squared_norms(result.filled, np.zeros(()), model.covariance)

    def impute_data(self, model: Model) -> Array:
        return (
            self._expectation_step.condition(model, ConditioningOutputs()).filled
            + model.mean.get_values()
        )

    def compute_residual(self, model: Model) -> Array:
        # One seed for every draw, so that the selection cannot oscillate by chance.
        rng = np.random.default_rng(0)
        residuals, ranks = (
            compute_residual(self.data, model.mean),
            self.incomplete.observation_ranks,
        )
        completed = self.pattern.draw_missing_cells(
            residuals, model.covariance, rng, model.family, ranks
        )
        return self._weight_residuals(completed, model)

    def initialize_mean(self, mean: Mean, covariance: Covariance, rng: np.random.Generator) -> Mean:
        return mean.create_start(self.filled, covariance, rng).refine_masked_start(
            self.incomplete.zero_filled,
            self.incomplete.cell_observed_fractions,
            covariance,
            self.observed_fraction < SPARSE_OBSERVED_FRACTION,
            rng,
        )

    def count_replicates(self, mean: Mean) -> int:
        is_observation_used = self.incomplete.observed_slice_masks[0]
        return count_distinct_observations(self.data[is_observation_used], mean) - mean.design_rank

    def estimate_initial_values(
        self,
        mean: Mean,
        is_mode_dense: list[bool],
        may_drop: list[bool],
        replicates: int,
        may_subsample: bool,
    ) -> InitialEstimate:
        return compute_incomplete_initial_estimate(self.incomplete, mean, may_drop, replicates)

    def fit_observed_cells(self, mean: Mean) -> Mean:
        return mean.fit_observed_cells(self.data, self.observed_mask)

    def move_to_support(self, model: Model) -> Model:
        """Move the mean to the support; the likelihood ignores the distance from it.

        The EM update of a linear mean is affine, and GMRES solves for its fixed point.
        """
        from scipy.sparse.linalg import LinearOperator, gmres

        mean, covariance = model.mean, model.covariance
        zero_mean = mean.with_parameters(
            [np.zeros_like(parameter) for parameter in mean.get_parameters()]
        )
        deviations = covariance.compute_deviations()
        units = np.where(deviations > 0, deviations, deviations.max())

        def compute_update(residuals: Array) -> Array:
            residuals = np.broadcast_to(residuals, self.data.shape)
            filled = self.pattern.condition(residuals, covariance, ConditioningOutputs()).filled
            return zero_mean.refit(filled, covariance, 0).get_values() / units

        update = compute_update(compute_residual(self.data, mean))
        if (
            compute_max_abs(update - covariance.project(update * units) / units)
            <= SUPPORT_TOLERANCE
        ):
            return model
        operator = LinearOperator(
            (update.size, update.size),
            lambda change: compute_update(change.reshape(update.shape) * units).ravel(),
            dtype=float,
        )
        change, _ = gmres(
            operator,
            update.ravel(),
            rtol=SUPPORT_TOLERANCE,
            restart=GMRES_RESTART,
            maxiter=GMRES_MAX_CYCLES,
        )
        correction = zero_mean.refit(
            np.broadcast_to(change.reshape(update.shape) * units, self.data.shape), covariance, 0
        )
        parameter_pairs = zip(mean.get_parameters(), correction.get_parameters(), strict=True)
        return replace(
            model,
            mean=mean.with_parameters([value + increment for value, increment in parameter_pairs]),
        )

    def find_constant_cells(self) -> Array:
        return find_constant_cells(self.filled) & (self.observed_mask.sum(axis=0) > 1)

    def list_notes(self, model: Model) -> list[str]:
        missing_count = self.data.size - self.incomplete.observed_count
        notes = [
            f"Missing cells: {missing_count:,} of {self.data.size:,} "
            f"({missing_count / self.data.size:.1%}). The likelihood is that of the observed cells."
        ]
        if not self.pattern.is_exact(model.covariance):
            notes.append(
                "There are too many missing cells for an exact factorization, so conjugate "
                f"gradients and {SCATTER_DRAW_COUNT} seeded draws were used. That adds up to about "
                f"{((1 / self.observed_fraction - 1) / SCATTER_DRAW_COUNT) ** 0.5:.0%} of their "
                "own standard error to the covariance estimates. The log-likelihood has a "
                f"standard error of {self._log_likelihood_error:.2g}."
            )
        if not model.mean.is_linear and (
            compute_max_abs(model.mean.get_values())
            > MAX_MEAN_TO_DATA_RATIO * compute_max_abs(self.data)
        ):
            notes.append(
                f"In the missing cells the mean exceeds {MAX_MEAN_TO_DATA_RATIO} times the largest "
                "observed value. Too few cells are observed to constrain it, so it is unreliable "
                "there. Use a lower rank."
            )
        if (
            max(factor.variance_inflation for factor in model.covariance.separable_part.factors)
            > NEARLY_SINGULAR_VARIANCE_INFLATION
        ):
            notes.append(
                "The covariance is nearly singular. Too few fibers are complete to test whether "
                "some slices satisfy an exact linear relation; if they do, remove one of them."
            )
        return notes


def create_problem(data: Array) -> Problem:
    return MissingDataProblem(data) if np.isnan(data).any() else Problem(data)
