"""Restrict the covariance to the relations that the mean can satisfy, and move the mean there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...covariance.factors.base import Factor, ModeSummary
from ...covariance.factors.dense import Full
from ...covariance.factors.diagonal import Identity
from ...covariance.factors.subset import embed_factor
from ...covariance.kronecker import Kronecker, build_white_noise
from ...covariance.support import find_support_violations, measure_support_distance
from ...errors import IllPosedError
from ...linalg import (
    Array,
    compute_outer_product,
    multiply_axis,
    reduce_blocks,
    subtract_float64,
    sum_squares,
)
from ...means.base import Mean
from ..initialization import InitialEstimate
from ..model import Model
from ..null_directions import GRAM_PRECISION, MAX_ROUNDING_BOUND, NEGLIGIBLE_DEVIATION
from ..problem import Problem
from ..specification import ModelSpec
from .relations import Relation, find_relations
from .resolution import Resolution

# A mean satisfies a relation if it leaves at most this multiple of the relation's own deviation.
MAX_DEVIATION_RATIO = 3.0
# If the mean cannot satisfy all relations together, up to this many are tried one by one.
MAX_SEPARATE_TRIALS = 20
# New data counts as on the support within 10 times the largest departure of the training data.
# That is capped at 0.2 standard deviations, but never to less than twice that departure.
TOLERANCE_RATIO, MAX_TOLERANCE, MIN_TOLERANCE_RATIO = 10.0, 0.2, 2.0
# Deviations below this fraction of the largest may be round-off of the Gram matrix.
MIN_RELIABLE_DEVIATION = 100 * GRAM_PRECISION
# The largest departure before the fit is taken as this multiple of a relation's deviation.
MAX_TO_RMS_RATIO = 3.0


def find_support(
    problem: Problem, mean: Mean, initial: InitialEstimate, is_mode_dense: Sequence[bool]
) -> tuple[InitialEstimate, Mean]:
    """Return `initial` with its null directions, and a mean that satisfies them."""
    # Otherwise the least-squares residual has every null direction, and `initial` lists the modes.
    needs_search = (
        problem.observed_mask is not None
        or mean.is_constrained
        or (mean.is_linear and mean.needs_covariance)
    )
    modes = [
        mode
        for mode, summary in enumerate(initial.mode_summaries)
        if mode in initial.correlations or (needs_search and is_mode_dense[mode])
        if len(summary.positions) > 1 and mean.allows_relation_search(problem.data, mode)
    ]
    if not modes:
        return initial, mean
    relations = find_relations(problem.data, problem.observed_mask, mean, initial, modes)
    if relations and mean.is_linear and mean.needs_covariance:
        relations = _select_satisfiable(problem, mean, initial, relations)
    if relations and problem.observed_mask is not None and mean.design_rank:
        mean = _extend_constants(problem.data, mean, initial, relations)
    return _restrict_initial_estimate(initial, relations), mean


def widen_support_tolerance(problem: Problem, model: Model) -> Model:
    """Return the model with a tolerance that covers the rounding in the training data."""
    covariance = model.covariance

    def measure_block(block: Array, rows: slice) -> float:
        return measure_support_distance(
            subtract_float64(block, model.mean.get_values(rows)), covariance
        )

    distance: float = reduce_blocks(measure_block, max, problem.impute_data(model), on_device=True)
    tolerance = max(covariance.support_tolerance, _compute_tolerance(distance))
    return replace(model, covariance=covariance.with_support_tolerance(tolerance))


def check_known_support(problem: Problem, model: Model, spec: ModelSpec) -> Model:
    """Return `model` with a tolerance for rounding, or raise if data is off a known support."""
    singular_modes = [
        mode for mode, factor in spec.known_factors.items() if factor.rank < factor.size
    ]
    if not singular_modes:
        return model
    model = _allow_for_rounding(problem, model, singular_modes)

    def find_block_violation(block: Array, rows: slice) -> tuple[int, Array] | None:
        violations = find_support_violations(block, model.mean.get_values(rows), model.covariance)
        return next(
            ((mode, direction) for mode, _, direction in violations if mode in singular_modes), None
        )

    if violation := reduce_blocks(
        find_block_violation, lambda first, second: first or second, problem.impute_data(model)
    ):
        raise IllPosedError(
            f"The data varies in {spec.names.format_direction(*violation)}, where the known "
            "factor allows no variance, so its likelihood is zero. Project the data on the "
            "factor's support, or let the factor be estimated."
        )
    return model


def _allow_for_rounding(problem: Problem, model: Model, modes: Sequence[int]) -> Model:
    """Widen the tolerance if the data leaves the known supports of `modes` only by rounding."""
    covariance, bound = model.covariance, NEGLIGIBLE_DEVIATION
    deviations = [
        np.sqrt(factor.compute_variances()) for factor in covariance.separable_part.factors
    ]
    weights = [
        1 / np.where(mode_deviations > 0, mode_deviations, np.inf) for mode_deviations in deviations
    ]
    for mode in modes:
        slices = np.flatnonzero(deviations[mode])
        axis_weights = [*weights[:mode], np.array([covariance.scale**-0.5]), *weights[mode + 1 :]]
        fiber_weights = compute_outer_product(axis_weights).ravel()
        resolution = Resolution(problem.data, mode, slices, weights[mode][slices], fiber_weights)
        average = np.full((1, len(slices)), len(slices) ** -0.5)
        bound = max(bound, float(resolution.bound_rounding(average)[0]))
    widened = widen_support_tolerance(problem, model)
    limit = _compute_tolerance(MAX_TO_RMS_RATIO * min(bound, MAX_ROUNDING_BOUND / 2))
    return widened if widened.covariance.support_tolerance <= limit else model


def _compute_tolerance(departure: float) -> float:
    return max(min(TOLERANCE_RATIO * departure, MAX_TOLERANCE), MIN_TOLERANCE_RATIO * departure)


def _restrict_initial_estimate(
    initial: InitialEstimate, relations: Sequence[Relation]
) -> InitialEstimate:
    mode_summaries, null_directions = list(initial.mode_summaries), list(initial.null_directions)
    for mode in {*initial.correlations, *(relation.mode for relation in relations)}:
        rows = [relation.weights for relation in relations if relation.mode == mode]
        weights = np.reshape(rows, (len(rows), len(mode_summaries[mode].positions)))
        mode_summaries[mode] = _restrict_mode_summary(
            mode_summaries[mode], weights, initial.correlations.get(mode)
        )
        null_directions[mode] = weights / mode_summaries[mode].deviations
    deviation = max((relation.deviation for relation in relations), default=0.0)
    tolerance = max(initial.tolerance, _compute_tolerance(MAX_TO_RMS_RATIO * deviation))
    return replace(
        initial, mode_summaries=mode_summaries, null_directions=null_directions, tolerance=tolerance
    )


def _restrict_mode_summary(
    summary: ModeSummary, weights: Array, correlation: Array | None
) -> ModeSummary:
    """Start from the correlation on the support, or from the identity if that is singular."""
    basis = np.linalg.qr(weights.T, mode="complete").Q[:, len(weights) :]
    if correlation is not None:
        variances, rotation = np.linalg.eigh(basis.T @ correlation @ basis)
        if variances[0] > MIN_RELIABLE_DEVIATION**2 * variances[-1]:
            basis, deviations = basis @ rotation, np.sqrt(variances)
            return replace(summary, root=basis * deviations, whitener=(basis / deviations).T)
    return replace(summary, root=basis, whitener=basis.T)


def _select_satisfiable(
    problem: Problem, mean: Mean, initial: InitialEstimate, relations: list[Relation]
) -> list[Relation]:
    if _is_satisfiable(problem, mean, initial, relations):
        return relations
    selected: list[Relation] = []
    for relation in relations[:MAX_SEPARATE_TRIALS] if len(relations) > 1 else ():
        if _is_satisfiable(problem, mean, initial, [*selected, relation]):
            selected.append(relation)
    return selected


def _is_satisfiable(
    problem: Problem, mean: Mean, initial: InitialEstimate, relations: Sequence[Relation]
) -> bool:
    """Return whether some value of the mean leaves no more than rounding along the relations."""
    initial, shape = _restrict_initial_estimate(initial, relations), problem.data.shape[1:]
    factors: list[Factor] = []
    for summary, null_directions, size in zip(
        initial.mode_summaries, initial.null_directions, shape, strict=True
    ):
        inner = (
            Full.create_factor(summary) if len(null_directions) else Identity.create_factor(summary)
        )
        factors.append(embed_factor(inner, summary.positions, size, summary.unobserved_mask))
    covariance = Kronecker(tuple(factors), initial.scale, initial.tolerance)
    model = problem.move_to_support(Model(mean, covariance))
    for mode in {relation.mode for relation in relations}:
        mode_relations = [relation for relation in relations if relation.mode == mode]
        deviations = _measure_relations(problem.data, model.mean, initial, mode_relations)
        limits = [
            MAX_DEVIATION_RATIO * max(relation.deviation, MIN_RELIABLE_DEVIATION)
            for relation in mode_relations
        ]
        if (deviations > limits).any():
            return False
    return True


def _combine_slices(values: Array, initial: InitialEstimate, relation: Relation) -> Array:
    """Apply a relation to each fiber. The result is NaN where one of its slices is missing."""
    summary, axis = (
        initial.mode_summaries[relation.mode],
        relation.mode - len(initial.mode_summaries),
    )
    is_used = relation.weights != 0
    weights = (relation.weights / summary.deviations)[None, is_used]
    return multiply_axis(values.take(summary.positions[is_used], axis).astype(float), weights, axis)


def _measure_relations(
    data: Array, mean: Mean, initial: InitialEstimate, relations: Sequence[Relation]
) -> Array:
    """Return the standardized RMS of the residual along relations of one mode."""
    weights = initial.compute_fiber_weights(relations[0].mode, data.shape[1:])

    def sum_block(block: Array, rows: slice) -> Array:
        residual = subtract_float64(block, mean.get_values(rows))
        errors = (_combine_slices(residual, initial, relation) * weights for relation in relations)
        observed = [error[~np.isnan(error)] for error in errors]
        return np.array([[sum_squares(error), len(error)] for error in observed])

    totals: Array = reduce_blocks(sum_block, np.add, data)
    squares, counts = totals.T
    return np.sqrt(squares / counts)


def _extend_constants(
    data: Array, mean: Mean, initial: InitialEstimate, relations: Sequence[Relation]
) -> Mean:
    """Where a relation has one value in all complete fibers, give it that value everywhere.

    Otherwise the mean would violate the relation at the positions that have no complete fiber.
    """
    shape, values = data.shape[1:], mean.get_values()
    for mode in {relation.mode for relation in relations}:
        weights, summary = initial.compute_fiber_weights(mode, shape), initial.mode_summaries[mode]
        rows, changes = [], []
        for relation in (relation for relation in relations if relation.mode == mode):
            combined = _combine_slices(data, initial, relation)
            constant = np.nanmean(np.where(weights > 0, combined, np.nan))
            deviation = np.sqrt(np.nanmean(((combined - constant) * weights) ** 2))
            if deviation <= MAX_DEVIATION_RATIO * max(relation.deviation, MIN_RELIABLE_DEVIATION):
                rows.append(relation.weights)
                changes.append(
                    (constant - _combine_slices(values, initial, relation)) * (weights > 0)
                )
        if rows:
            directions, axis = np.zeros((shape[mode], len(rows))), mode - len(shape)
            directions[summary.positions] = np.linalg.pinv(rows) * summary.deviations[:, None]
            values = values + multiply_axis(np.concat(changes, axis), directions, axis)
    return mean.refit(np.broadcast_to(values, data.shape), build_white_noise(shape), 0)
