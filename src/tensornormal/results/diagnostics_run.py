"""Run the checks, repeat them with more general factors if needed, and record the results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import isnan, nan
from typing import Any

import numpy as np

from ..diagnostics.check import Check, CustomCheck
from ..diagnostics.context import DiagnosticContext
from ..diagnostics.design import CheckDesign
from ..diagnostics.findings import list_findings
from ..diagnostics.observed import (
    ObservedResidual,
    create_fill_generator,
    restrict_to_observed_cells,
)
from ..diagnostics.outliers import find_outliers
from ..diagnostics.runner import CHECKS, CheckOutcome, CheckResults, run_checks_with_simulations
from ..diagnostics.structure import (
    MIN_SIMULATION_COUNT,
    Generalization,
    describe_refit,
    describe_simple_factors,
    discard_explained_faults,
    generalize_factors,
    limit_simulation_count,
)
from ..diagnostics.verdict import (
    LEVEL,
    SIMULATIONS_OPTION,
    describe_failures,
    is_blocked_by_failures,
)
from ..inference.simulation import Simulation
from ..linalg import Array
from ..naming import format_count
from .diagnostics import CheckRow, DiagnosticsRecord
from .fit import FitRecord

OBSERVED_CELLS_NOTE = (
    "That draw is only for the plots and arrays. The statistics use the observed cells, and the "
    "simulations have the same missing cells."
)

type Statistics = Mapping[str, Callable[[Array], float]]


def run_diagnostics(
    context: DiagnosticContext,
    fit: FitRecord | None,
    statistics: Statistics,
    simulation: Simulation,
    seed: Any,
    notes: list[str],
) -> DiagnosticsRecord:
    """Run the built-in checks and the custom `statistics`, and add `notes` to the record.

    If the checks reject a fit whose factors "auto" chose, they run again on a refit with more
    general factors, so that a structure that is too simple is not reported as another fault.
    """
    build_record = partial(_build_record, context, fit, seed, simulation)
    if fit and fit.is_exact:
        skipped = CheckOutcome(note="The mean fits exactly, so there is no noise to check.")
        results = CheckResults(dict.fromkeys(_build_checks(context.design, statistics), skipped))
        return build_record(results, context, [])

    if context.design.is_conditional:  # only its own design can simulate it
        results = _run_checks(context, statistics, simulation)
        return build_record(results, context, notes)

    model, training_mask = context.design.model, None
    if fit and context.design.is_in_sample and not fit.model.excluded_observations:
        model = fit.model  # that of `context` is a refit to its conditional draws
    elif fit and not context.design.is_in_sample and context.design.is_filled and fit.has_data:
        training_mask = np.isnan(fit.numpy_data.values)
    tested = restrict_to_observed_cells(context, model, training_mask)
    results = _run_checks(tested, statistics, simulation)
    notes = notes + _describe_early_stop(results, simulation)
    if fit and not fit.converged:
        notes.append("The fit had not converged, and that alone can make the checks reject.")
    generalization = None
    if fit and results.p_value <= LEVEL:
        generalization = _generalize_selected_factors(context, fit)
    if generalization is None:
        return build_record(results, tested, notes)

    refit_context = restrict_to_observed_cells(
        context.replace_model(generalization.model), generalization.model, training_mask
    )
    refit_simulation = replace(
        simulation,
        count=limit_simulation_count(refit_context.design, simulation.count),
        first_stage_count=MIN_SIMULATION_COUNT if simulation.is_sequential else None,
    )
    refit_results = _run_checks(refit_context, statistics, refit_simulation)
    refit_text = describe_refit(generalization, context.design.model, context.labels)
    if unexplained := discard_explained_faults(results, refit_results):
        notes.append(
            f'The structures that "auto" chose are not the whole cause: the checks also reject '
            f"{refit_text} (p = {refit_results.p_value:.2g}). Faults that this refit explains "
            "are left out of the findings."
        )
        return build_record(unexplained, tested, notes)
    notes.append(
        f'With the structures that "auto" chose, the checks reject (p = {results.p_value:.2g}). '
        f"Those may be too simple, so the verdict and the table come from {refit_text}."
    )
    record = build_record(refit_results, refit_context, notes)
    record.simulation_count = simulation.count  # the count that reproduces both runs
    if context.design.is_in_sample:
        texts = describe_simple_factors(
            generalization, context.design, context.residual, context.labels
        )
        record.faults |= dict.fromkeys(texts)
    return record


def _describe_early_stop(results: CheckResults, simulation: Simulation) -> list[str]:
    count = results.success_count + results.failure_count
    if not 0 < count < simulation.count:
        return []
    return [
        f"The verdict was settled after {count} of {simulation.count} simulations. For finer "
        "p-values, set " + SIMULATIONS_OPTION + "."
    ]


def _build_checks(design: CheckDesign, statistics: Statistics) -> list[Check]:
    custom_checks = [CustomCheck(design, name, function) for name, function in statistics.items()]
    return [check_class(design) for check_class in CHECKS] + custom_checks


def _run_checks(
    context: DiagnosticContext, statistics: Statistics, simulation: Simulation
) -> CheckResults:
    checks = _build_checks(context.design, statistics)
    return run_checks_with_simulations(
        checks, context.residual, simulation, context.compute_exact_norm()
    )


def _generalize_selected_factors(
    context: DiagnosticContext, fit: FitRecord
) -> Generalization | None:
    """Return a refit, if the checked data contradicts a factor that "auto" chose."""
    if not (fit.selected_modes and fit.has_data and fit.model.covariance.is_separable):
        return None
    training = (
        context
        if context.design.is_in_sample
        else fit.build_training_context(create_fill_generator())
    )
    generalization = generalize_factors(
        training.compute_data(),
        training.design,
        fit.selected_modes,
        lambda model: context.replace_model(model).residual,
    )
    return generalization if generalization.tests else None


def _build_record(
    context: DiagnosticContext,
    fit: FitRecord | None,
    seed: Any,
    simulation: Simulation,
    results: CheckResults,
    tested_context: DiagnosticContext,
    notes: list[str],
) -> DiagnosticsRecord:
    """`results` come from `tested_context`, whose factors may be more general."""
    success_count, failure_count = results.success_count, results.failure_count
    reference_notes = _describe_reference(results, context.design)
    data, residual = context.evaluation.stack.values, tested_context.residual
    if isinstance(residual, ObservedResidual):
        notes = [OBSERVED_CELLS_NOTE, *notes]
    outliers = find_outliers(results, context.design, residual, data, context.labels)
    labels = replace(context.labels, has_clusters=bool(fit and fit.cluster_indices is not None))
    record = DiagnosticsRecord(
        context=context,
        fit=fit,
        rows={
            check.name: _build_row(check, outcome, context, reference_notes)
            for check, outcome in results.outcomes.items()
        },
        outliers=outliers,
        p_value=results.p_value,
        faults=list_findings(results, outliers, residual, labels),
        notes=context.describe_estimation() + reference_notes + notes,
        seed=seed,
        simulation_count=success_count + failure_count,
        is_sequential=simulation.is_sequential,
        job_count=simulation.job_count,
        success_count=success_count,
        failure_count=failure_count,
    )
    if not context.design.is_in_sample:
        _add_support_violations(record)
    if isnan(record.p_value) and is_blocked_by_failures(success_count, failure_count):
        reason = describe_failures(success_count, failure_count)
        record.notes.append(f"There is no verdict: {reason}.")
    return record


def _build_row(
    check: Check, outcome: CheckOutcome, context: DiagnosticContext, reference_notes: list[str]
) -> CheckRow:
    note = outcome.note
    if not note:
        location = check.format_variant(outcome.variant, context.modes.names)
        note = (f"Most extreme in {location}. " if location else "") + reference_notes[0]
    return CheckRow(
        outcome.statistic,
        outcome.expected,
        outcome.effect,
        outcome.p_value,
        outcome.reference,
        note,
    )


def _describe_reference(results: CheckResults, design: CheckDesign) -> list[str]:
    """Return a note on how the reference distribution was simulated, if it was."""
    if not (results.success_count or results.failure_count):
        return []
    note = f"Compared with {format_count(results.success_count, 'simulated data set')}"
    if design.is_known:
        note += "."
    elif design.is_in_sample:
        note += ", each refitted."
    else:
        note += ", each scored by a refit to other simulated data."
    if results.failure_count:
        note += f" Another {format_count(results.failure_count, 'refit')} failed."
    return [note]


def _add_support_violations(record: DiagnosticsRecord) -> None:
    """Reject the model, with a p-value of 0, if any observation lies outside its support."""
    evaluation = record.context.evaluation
    if not evaluation.covariance.is_singular:
        return
    filled = evaluation.condition_residual().filled
    for mode, observation_mask, direction in evaluation.find_support_violations(filled):
        count = int(observation_mask.sum())
        finding = (
            f"Off the support: the model allows no variation in "
            f"{evaluation.names.format_direction(mode, direction)}, and the data has some in "
            f"{format_count(count, 'observation')}. The other checks ignore that direction."
        )
        record.rows = {"support": CheckRow(count, 0.0, nan, 0.0, "exact", finding)} | record.rows
        record.p_value, record.faults = 0.0, {finding: None} | record.faults
