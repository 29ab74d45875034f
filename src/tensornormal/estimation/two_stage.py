"""Fit a low-rank mean first, and then the covariance of its residual.

A CP term with random scores is itself a Kronecker covariance. In a joint fit, a flexible factor
therefore absorbs components, and the mean moves to whatever is left.
"""

from dataclasses import replace

import numpy as np

from ..covariance.factors.base import Factor
from ..covariance.factors.known import build_known_factor
from ..means.base import Mean
from ..means.fixed import FixedMean
from .components import ComponentEstimator
from .joint_fit import Estimate, fit_structures
from .model import Model
from .optimizer import OptimizationResult, OptimizerOptions
from .problem import Problem
from .specification import ModelSpec


def fit_in_two_stages(
    problem: Problem,
    mean: Mean,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
) -> Estimate:
    """Estimate the components under a simple covariance, and then select that of the residual."""
    first = ComponentEstimator(problem, spec, rng).estimate_components(mean, options)
    if first.is_exact:
        return first
    second = _fit_residual(problem, first, spec, options, rng)
    # With missing cells or bounds, a least-squares mean may violate exact relations among slices.
    may_violate = problem.observed_mask is not None or mean.is_constrained
    if may_violate and (projectors := _build_projectors(second, spec)):
        first_spec = replace(spec, known_factors={**spec.known_factors, **projectors})
        first = ComponentEstimator(problem, first_spec, rng).estimate_components(mean, options)
        second = _fit_residual(problem, first, spec, options, rng)
    optimum = _combine_stages(first.optimum, second.optimum)
    notes = first.notes + second.notes
    if optimum.model.is_two_stage:
        notes.insert(
            len(first.notes),
            "The covariance was then fitted to their residual, so the fit is not a joint maximum "
            "of the likelihood. Name a structure for every mode to fit both together.",
        )
    return replace(second, optimum=optimum, notes=notes)


def _fit_residual(
    problem: Problem,
    first: Estimate,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
) -> Estimate:
    return fit_structures(
        problem, FixedMean.from_mean(first.optimum.model.mean), spec, options, rng
    )


def _build_projectors(estimate: Estimate, spec: ModelSpec) -> dict[int, Factor]:
    """Return white noise on the support of each "auto" mode whose slices obey exact relations."""
    return {
        mode: build_known_factor(basis @ basis.T, mode, spec.names)
        for mode, factor in enumerate(estimate.optimum.model.covariance.separable_part.factors)
        if mode in spec.auto_modes
        and np.count_nonzero(factor.compute_variances()) > factor.rank
        and (basis := factor.support_basis) is not None
    }


def repeat_stages(problem: Problem, start: Model, options: OptimizerOptions) -> OptimizationResult:
    """Refit the mean and the covariance of `start`, in as many stages as its fit had."""
    stage = start.first_stage if start.is_two_stage else replace(start, mean_covariance=None)
    first = problem.run_optimizer(problem.refit_mean(stage, options.tol), options)
    if first.failure or start.mean_covariance is None:
        return first
    if not start.is_two_stage:
        return first._replace(model=replace(first.model, mean_covariance=first.model.covariance))
    fixed_mean = FixedMean.from_mean(first.model.mean)
    second = problem.run_optimizer(replace(start, mean=fixed_mean, mean_covariance=None), options)
    return _combine_stages(first, second)


def _combine_stages(first: OptimizationResult, second: OptimizationResult) -> OptimizationResult:
    """The result has the likelihood of `second`, and the worse status of the two."""
    return second._replace(
        model=replace(second.model, mean=first.model.mean, mean_covariance=first.model.covariance),
        sweep_count=first.sweep_count + second.sweep_count,
        remaining_gain=np.maximum(first.remaining_gain, second.remaining_gain),
        status=np.maximum(first.status, second.status),
    )
