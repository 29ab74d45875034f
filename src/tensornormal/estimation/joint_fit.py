"""Fit a mean and a covariance jointly: initialize, select structures and maximize."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..covariance.factors.dense import Full
from ..covariance.kronecker import Kronecker
from ..errors import IllPosedError
from ..linalg import to_numpy
from ..means.base import Mean
from .candidates import (
    Candidates,
    SampleSizeConstraints,
    check_constant_block,
    list_candidates,
    remove_degenerate_candidate,
    remove_variances,
)
from .convergence import EXACT_FIT_FRACTION
from .criteria import BayesianInformation, Criterion, PredictiveLoss
from .initial_model import create_initial_factors, create_initial_model
from .initialization import InitialEstimate
from .magnitude import estimate_magnitude
from .model import DegenerateError, Model
from .notes import (
    INTERPOLATION_MESSAGE,
    describe_collapse,
    describe_constant_cells,
    describe_support,
)
from .optimizer import OptimizationResult, OptimizerOptions, Status
from .problem import Problem
from .search import Search, coarsen_options
from .sources.complete import compute_residual
from .specification import ModelSpec
from .support.collapse import check_collapse, find_constant_slices
from .support.restriction import find_support, widen_support_tolerance

# On complete data, this many least-squares iterations are enough to initialize the covariance.
INITIAL_MEAN_ITERATIONS = 3


@dataclass(frozen=True)
class Estimate:
    """A fitted model, its number of observed cells, and notes for the user.

    `selected_modes` lists the modes on which "auto" compared several structures.
    """

    optimum: OptimizationResult
    cell_count: int
    notes: list[str]
    is_exact: bool = False
    selected_modes: tuple[int, ...] = ()


def fit_jointly(
    problem: Problem,
    mean: Mean,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
) -> Estimate:
    """Maximize the likelihood in the mean and the covariance together."""
    mean = problem.fit_observed_cells(mean)
    is_fixed = not any(map(spec.is_estimated, range(problem.data.ndim - 1)))
    if mean.needs_start_search or (is_fixed and spec.scale):
        coarse_options = coarsen_options(options)
        if problem.observed_fraction == 1:
            max_iter = min(options.max_iter, INITIAL_MEAN_ITERATIONS)
            coarse_options = replace(coarse_options, max_iter=max_iter)
        try:
            estimate = _fit_with_fixed_factors(
                problem, mean, spec, options if is_fixed else coarse_options, rng
            )
        except DegenerateError:
            raise IllPosedError(INTERPOLATION_MESSAGE) from None
        mean = estimate.optimum.model.mean
        if not is_fixed and not estimate.is_exact:
            estimate = fit_structures(problem, mean, spec, options, rng)
    else:
        estimate = fit_structures(problem, mean, spec, options, rng)
    return estimate


def _fit_with_fixed_factors(
    problem: Problem,
    mean: Mean,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
) -> Estimate:
    """Fit the mean by generalized least squares under the known factors."""
    covariance = spec.build_fixed_covariance(estimate_magnitude(problem.data) ** 2)
    if mean.needs_start_search:
        mean = problem.initialize_mean(mean, covariance, rng)
    optimum = problem.optimize(Model(mean, covariance, spec.scale is None, spec.family), options)
    cell_count = problem.count_cells(optimum.model)
    if optimum.model.covariance.scale >= EXACT_FIT_FRACTION * covariance.scale:
        return Estimate(optimum, cell_count, [])
    note = (
        "The mean fits the data exactly: the noise is zero, apart from round-off. No covariance "
        "was estimated, and the scale and the likelihood are not meaningful."
    )
    return Estimate(
        optimum._replace(remaining_gain=0.0, status=Status.CONVERGED),
        cell_count,
        [note],
        is_exact=True,
    )


def fit_structures(
    problem: Problem,
    mean: Mean,
    spec: ModelSpec,
    options: OptimizerOptions,
    rng: np.random.Generator,
    may_subsample: bool = True,
) -> Estimate:
    """Find the support, select the structures and fit them, starting from the fitted `mean`."""
    data, names = problem.data, spec.names
    observation_count, shape = data.shape[0], data.shape[1:]
    constraints = SampleSizeConstraints(
        spec,
        list(shape),
        mean,
        observation_count,
        problem.count_replicates(mean),
        problem.observed_fraction,
    )
    if constraints.replicates < 1 and mean.design_rank > 1:
        raise IllPosedError(
            f"The mean has {mean.design_rank} terms for {observation_count} observations, and "
            "fits them exactly. Use fewer groups or covariates."
        )
    # With too few residual fibers, fitting the mean would itself create a null direction.
    is_mode_dense = [
        may_be_dense and constraints.count_residual_fibers(mode) >= shape[mode]
        for mode, may_be_dense in enumerate(spec.may_be_dense(shape))
    ]
    initial = problem.estimate_initial_values(
        mean, is_mode_dense, spec.may_drop_slices(), constraints.replicates, may_subsample
    )
    initial, mean = find_support(problem, mean, initial, is_mode_dense)
    has_null_directions = any(map(len, initial.null_directions))
    # The support must not depend on the subsample.
    if has_null_directions and initial.is_subsampled:
        return fit_structures(problem, mean, spec, options, rng, False)
    candidates, notes = list_candidates(replace(constraints, ranks=initial.ranks), initial)
    notes += _rule_out_variances(problem, mean, spec, initial, candidates)
    notes += describe_support(initial, shape, names)
    if observation_count > 1:
        constant_mask = problem.find_constant_cells()
        notes += describe_constant_cells(constant_mask, initial, names)
        variance_modes = [
            mode for mode, mode_candidates in candidates.items() if mode_candidates[0].has_variances
        ]
        if len(variance_modes) == len(shape) == 2 and constant_mask.any():
            is_fitted = to_numpy(compute_residual(data, mean, slice(1)))[0] == 0
            check_constant_block(constant_mask & is_fitted, initial, names)

    criterion: Criterion = BayesianInformation()
    if observation_count > 1:
        residual_fraction = constraints.replicates / (constraints.replicates + mean.design_rank)
        has_maximum = any(Full in mode_candidates for mode_candidates in candidates.values())
        criterion = PredictiveLoss(residual_fraction, problem.observed_fraction, has_maximum)
    check_model = partial(check_collapse, data, initial=initial)
    while True:
        initial_factors = create_initial_factors(candidates, initial, spec.modes)
        try:
            search = Search(problem, initial_factors, criterion, options, rng, check_model)
            optimum = search.find_optimum(
                create_initial_model(mean, spec, initial, initial_factors)
            )
            break
        except DegenerateError as error:
            if initial.is_subsampled:  # the subsample may have been unrepresentative
                return fit_structures(problem, mean, spec, options, rng, False)
            if error.mode is None and spec.family.is_heavy_tailed:
                raise IllPosedError(INTERPOLATION_MESSAGE) from None
            cause = describe_collapse(error, initial, names)
            if (remedy := remove_degenerate_candidate(error, spec, candidates)) is None:
                raise IllPosedError(
                    f"{cause}. Too few distinct observations, constant cells or a mean that can "
                    "fit a slice exactly cause this. Use a simpler structure or a simpler mean."
                ) from None
            notes.append(f"{cause}. So {remedy}.")

    cell_count, model = problem.count_cells(optimum.model), optimum.model
    if has_null_directions:
        model = widen_support_tolerance(problem, model)
    covariance = model.covariance.separable_part
    factors = tuple(factor.restore_unobserved_slices() for factor in covariance.factors)
    model = replace(
        model, covariance=Kronecker(factors, covariance.scale, covariance.support_tolerance)
    )
    if selected_modes := [mode for mode in spec.auto_modes if len(candidates[mode]) > 1]:
        descriptions = (
            f"{factors[mode].describe()} on {names.format_mode(mode)}" for mode in selected_modes
        )
        notes.insert(0, f"Covariance chosen by {criterion.name}: {', '.join(descriptions)}.")
    return Estimate(
        optimum._replace(model=model), cell_count, notes, selected_modes=tuple(selected_modes)
    )


def _rule_out_variances(
    problem: Problem, mean: Mean, spec: ModelSpec, initial: InitialEstimate, candidates: Candidates
) -> list[str]:
    """Remove the candidates with variances where the mean can fit a slice exactly; return notes."""
    notes = []
    for mode in spec.auto_modes:
        slices, kind = np.empty(0, int), "the constant "
        if mean.needs_covariance or mean.has_loadings:
            slices = find_constant_slices(
                problem.data, mode, initial.mode_summaries[mode].positions
            )
        if not len(slices) and problem.observed_mask is not None:
            slices, kind = mean.find_interpolated_slices(problem.observed_mask, mode), ""
        if (
            len(slices)
            and not len(initial.null_directions[mode])
            and remove_variances(spec, candidates, mode)
        ):
            notes.append(
                f"The mean can fit {kind}{spec.names.format_slices(mode, slices)} exactly, so "
                "structures with a variance for each slice have no maximum and were ruled out."
            )
    return notes
