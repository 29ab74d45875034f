"""Search among the candidate structures and, for a low-rank mean, among starting points."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ..covariance.base import Covariance
from ..covariance.factors.base import Factor
from ..linalg import Array
from ..means.base import Mean
from .criteria import Criterion
from .model import DegenerateError, Model
from .optimizer import OptimizationResult, OptimizerOptions, Status
from .problem import SPARSE_OBSERVED_FRACTION, Problem
from .selection import list_structure_names, select_structures

# Starting points are compared after a fit with this tolerance and iteration limit.
COARSE_TOL, COARSE_MAX_ITER = 1e-5, 30
# The greedy start is refined afterwards, so a looser tolerance is enough for it.
GREEDY_START_TOL = 10 * COARSE_TOL
# A short fit is enough to compare structures.
TRIAL_OPTIONS = OptimizerOptions(tol=1e-4, max_iter=25)
# From a consistent start, a few sweeps are nearly as efficient as the maximum.
REWEIGHTING_OPTIONS = OptimizerOptions(tol=1e-3, max_iter=3)
# No other start is tried if the weakest component has this many times the residual's energy.
MIN_ENERGY_RATIO = 4
# On one tensor a dense factor can absorb a whole component, so the ratio must be this much larger.
DENSE_ENERGY_RATIO_MULTIPLIER = 25
# An unconverged factor with a larger variance inflation is taken to tend to a singular one.
MAX_UNCONVERGED_VARIANCE_INFLATION = 1e3


def coarsen_options(options: OptimizerOptions) -> OptimizerOptions:
    """Return `options` for a fit that is only compared with others."""
    return replace(
        options, tol=max(options.tol, COARSE_TOL), max_iter=min(options.max_iter, COARSE_MAX_ITER)
    )


@dataclass(frozen=True)
class Search:
    """A search for the best fit to `problem`.

    Attributes:
        candidates: For each estimated mode, an initial factor of each allowed structure.
        check_model: Raises `DegenerateError` for a fit whose likelihood is set by round-off.
    """

    problem: Problem
    candidates: dict[int, list[Factor]]
    criterion: Criterion
    options: OptimizerOptions
    rng: np.random.Generator
    check_model: Callable[[Model], None] = lambda model: None

    def find_optimum(self, initial_model: Model) -> OptimizationResult:
        """Return the best fit over the candidate structures and the mean's starting points."""
        if not initial_model.mean.needs_start_search:
            optimum = self._select_and_optimize(initial_model, self.options)
            return (
                self._optimize(self._compare_trial_fits(optimum), self.options)
                if self.problem.needs_trials
                else optimum
            )
        coarse_options = coarsen_options(self.options)
        best = self._select_and_optimize(initial_model, coarse_options)
        self._check_divergence(best)
        for create_start in (self._create_greedy_start, self._create_random_start):
            if self._is_mean_dominant(best.model):
                break
            with suppress(DegenerateError):
                alternative = self._select_and_optimize(
                    create_start(initial_model, best.model), coarse_options
                )
                self._check_divergence(alternative)
                best = min(best, alternative, key=self._compute_loss)
        return self._optimize(
            self._compare_trial_fits(best) if self.problem.needs_trials else best.model,
            self.options,
        )

    def reweight_mean(self, model: Model) -> OptimizationResult:
        """Return a short fit from the least-squares `model`, with the structures of its residual.

        If that leaves a component above its weakest one, `model` has fitted noise, and other starts
        are tried.
        """
        optimum = self._optimize(self.select_structures(model), REWEIGHTING_OPTIONS)
        mean, covariance = optimum.model.mean, optimum.model.covariance
        residual = self.problem.compute_residual(optimum.model)
        if not covariance.blocks or mean.dominates_residual(residual, covariance, 1, self.rng):
            return optimum
        return self.find_optimum(model)

    def _optimize(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        """Check every optimum, because any selection from a collapsed one depends on round-off."""
        optimum = self.problem.optimize(start, options)
        self.check_model(optimum.model)
        return optimum

    def _select_and_optimize(self, model: Model, options: OptimizerOptions) -> OptimizationResult:
        """Alternate between selecting structures and optimizing, until a selection repeats."""
        if all(len(factors) == 1 for factors in self.candidates.values()):
            return self._optimize(model, options)
        if self.problem.observed_fraction < SPARSE_OBSERVED_FRACTION and not model.estimated_modes:
            model = self._fit_correlations(model)
            selected = self.select_structures(model)
            # If the structures stay, the short fit is nearer the maximum than a fit to one draw.
            if list_structure_names(selected) != list_structure_names(model):
                model = selected
        else:
            model = self.select_structures(model)
        visited_structures: list[list[str]] = []
        while list_structure_names(model) not in visited_structures:
            visited_structures.append(list_structure_names(model))
            optimum = self._optimize(model, options)
            model = self.select_structures(optimum.model, is_near_optimum=True)
        return optimum

    def _fit_correlations(self, model: Model) -> Model:
        """Return a short fit with a correlation in each mode, for drawing the missing cells."""
        covariance = model.covariance.separable_part
        for mode, factors in self.candidates.items():
            for factor in (
                factor
                for factor in factors
                if factor.parameter_count == 1 and not factor.has_variances
            ):
                covariance = covariance.with_factor(mode, factor)
        options = replace(TRIAL_OPTIONS, needs_log_likelihood=False)
        with suppress(DegenerateError):
            return self._optimize(replace(model, covariance=covariance), options).model
        return model

    def _compare_trial_fits(self, best: OptimizationResult) -> Model:
        """Fit each mode's other structures in turn, and compare on the observed cells."""
        for mode, factors in self.candidates.items():
            for factor in factors:
                covariance = best.model.covariance.separable_part
                if factor.name != covariance.factors[mode].name and not factor.is_dense:
                    trial = replace(best.model, covariance=covariance.with_factor(mode, factor))
                    with suppress(DegenerateError):
                        best = min(
                            best,
                            self._optimize(trial, TRIAL_OPTIONS),
                            key=self._compute_loss,
                        )
        return best.model

    def select_structures(
        self,
        model: Model,
        is_near_optimum: bool = False,
        candidates: dict[int, list[Factor]] | None = None,
    ) -> Model:
        """Return `model` with the structures that suit its residual best, fitted to that."""
        residual = self.problem.compute_residual(model)
        cell_count = residual.shape[0] * model.covariance.rank
        return select_structures(
            residual,
            model,
            candidates or self.candidates,
            self.criterion,
            cell_count,
            is_near_optimum,
        )

    def _check_divergence(self, optimum: OptimizationResult) -> None:
        """Raise `DegenerateError` if a selected factor is nearly singular and has not converged."""
        covariance = optimum.model.covariance
        for mode, factors in self.candidates.items():
            is_nearly_singular = (
                covariance.separable_part.factors[mode].variance_inflation
                > MAX_UNCONVERGED_VARIANCE_INFLATION
            )
            if len(factors) > 1 and is_nearly_singular and optimum.status == Status.STOPPED:
                raise DegenerateError(covariance, mode)

    def _compute_loss(self, optimum: OptimizationResult) -> float:
        cell_count = self.problem.count_cells(optimum.model)
        return (
            self.criterion.compute_penalty(optimum.model, cell_count)
            - 2 * cell_count * optimum.log_likelihood
        )

    def _is_mean_dominant(self, model: Model) -> bool:
        """Return whether the mean dominates the residual, so that no other start is needed."""
        covariance, residual = model.covariance, self.problem.compute_residual(model)
        has_dense_factor = any(
            covariance.separable_part.factors[mode].is_dense for mode in self.candidates
        )
        min_energy_ratio = MIN_ENERGY_RATIO * (
            DENSE_ENERGY_RATIO_MULTIPLIER if has_dense_factor and len(self.problem.data) == 1 else 1
        )
        return model.mean.dominates_residual(residual, covariance, min_energy_ratio, self.rng)

    def _create_greedy_start(self, initial_model: Model, best: Model) -> Model:
        """Return the mean's greedy start, with structures that cannot absorb a component."""
        structured_candidates = {
            mode: [factor for factor in factors if not factor.is_dense] or factors
            for mode, factors in self.candidates.items()
        }

        def select_covariance(
            mean: Mean, covariance: Covariance, is_near_optimum: bool
        ) -> Covariance:
            model = replace(initial_model, mean=mean, covariance=covariance)
            return self.select_structures(model, is_near_optimum, structured_candidates).covariance

        def impute_data(mean: Mean, covariance: Covariance) -> Array:
            return self.problem.impute_data(
                replace(initial_model, mean=mean, covariance=covariance)
            )

        mean, covariance = initial_model.mean.build_greedy_start(
            initial_model.covariance, select_covariance, impute_data, GREEDY_START_TOL, self.rng
        )
        return replace(initial_model, mean=mean, covariance=covariance)

    def _create_random_start(self, initial_model: Model, best: Model) -> Model:
        """Return a model with a new random start for the mean, under the covariance of `best`."""
        completed = self.problem.impute_data(best)
        mean = best.mean.create_start(completed, best.covariance, self.rng)
        return replace(best, mean=mean.refit(completed, best.covariance, COARSE_TOL))
