"""Check a model against data."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..data.stack import Stack
from ..data.validation import parse_generator
from ..diagnostics.context import DiagnosticContext
from ..diagnostics.observed import create_fill_generator
from ..diagnostics.runner import CHECKS
from ..errors import InputError
from ..inference.simulation import (
    DEFAULT_SIMULATION_COUNTS,
    Simulation,
    get_default_simulation_count,
    get_first_stage_count,
)
from ..linalg import Array, is_on_device
from ..report.progress import show_progress
from ..results.continuation import find_continuation, refuse_new_labels
from ..results.diagnostics_run import run_diagnostics
from ..results.remedies import Remedies
from .checks import Checks
from .distribution import EllipticalDistribution
from .result import Fit
from .validation import parse_job_count, parse_simulation_count

Statistic = Callable[[Any], float]


def diagnose(
    model: Fit | EllipticalDistribution,
    data: Any = None,
    n_simulations: int | None = None,
    rng: Any = 0,
    *,
    covariates: Any = None,
    statistics: Mapping[str, Statistic] | Iterable[Statistic] = (),
    n_jobs: int | None = -1,
) -> Checks:
    """Check whether a model describes data, and find where it does not.

    Args:
        model: A fit, or a distribution with known parameters.
        data: The data to check. By default, a fit's own. New slices of one tensor, such as later
            dates, are checked given the training data.
        n_simulations: How many data sets to simulate and refit. By default 999, and fewer for
            very large data, or if simulations are slow and the verdict is settled early.
        rng: A seed or a Generator.
        covariates: Those of new data, as for `Fit.score`.
        statistics: More checks, as functions or a dict of them by name. Each takes a whitened
            residual like the data, and gives a number that is large if something is wrong.
        n_jobs: How many threads to use, and processes for `Checks.to_html`; -1 for one on each
            core. The results do not depend on it.
    """
    generator, job_count = parse_generator(rng), parse_job_count(n_jobs)
    count = parse_simulation_count(n_simulations, 1)
    context = _build_context(model, data, covariates)
    custom_statistics = _parse_statistics(statistics, context.evaluation.stack)
    notes, first_stage_count = [], None
    if count is None:
        design = context.design
        size = design.bootstrap_design.model, max(design.observation_count, design.training_count)
        count = get_default_simulation_count(*size)
        first_stage_count = get_first_stage_count(*size, design.is_filled)
        if count < max(DEFAULT_SIMULATION_COUNTS):
            notes = [f"The data is large, so the default number of simulations fell to {count}."]
    fit = model.record if isinstance(model, Fit) else None
    with show_progress("Simulating") as on_progress:
        simulation = Simulation(
            count, generator, job_count, on_progress, first_stage_count, _find_device(model, data)
        )
        record = run_diagnostics(context, fit, custom_statistics, simulation, rng, notes)
    if fit and fit.has_data and not fit.is_exact:
        record.remedies = Remedies(fit, job_count)
    return Checks(record)


def _build_context(model: Any, data: Any, covariates: Any) -> DiagnosticContext:
    rng = create_fill_generator()
    if isinstance(model, Fit) and data is not None:
        if continuation := find_continuation(model.record, data, covariates):
            return continuation.build_context(rng)
        refuse_new_labels(model.record, data)
        return model.record.build_new_data_context(data, covariates, rng)
    if covariates is not None:
        raise InputError("covariates go with a fit and new data.")
    if isinstance(model, Fit):
        return model.record.build_training_context(rng)
    if not isinstance(model, EllipticalDistribution) or data is None:
        raise InputError("Pass a fit, a fit and new data, or a distribution and data.")
    evaluation = model.record.evaluate_data(data)
    return DiagnosticContext.from_known_parameters(
        evaluation, model.record.modes.with_device(None), rng
    )


def _find_device(model: Fit | EllipticalDistribution, data: Any) -> Array:
    """Return an array on the device of `data` or else of `model`; None if neither has one."""
    if is_on_device(data):
        return data
    return (model.record.data.frame if isinstance(model, Fit) else model.record.modes).device_array


def _parse_statistics(statistics: Any, stack: Stack) -> dict[str, Callable[[Array], float]]:
    """Return the user's statistics by name, as functions of arrays shaped like `stack.values`."""
    if isinstance(statistics, Mapping):
        items = list(statistics.items())
    else:
        functions = statistics if isinstance(statistics, Iterable) else [statistics]
        items = [(getattr(function, "__name__", "custom"), function) for function in functions]
    used_names = {"support", *(check.name for check in CHECKS)}
    for name, function in items:
        if not callable(function) or name in used_names:
            raise InputError(
                f"The statistic {name!r} must be a function with its own name; use a dict."
            )
        used_names.add(name)

    def wrap_statistic(name: str, function: Statistic) -> Callable[[Array], float]:
        def compute_statistic(whitened: Array) -> float:
            value = function(stack.restore_layout(whitened))
            if (
                np.size(value) != 1
                or np.asarray(value).dtype.kind not in "fiub"
                or not np.isfinite(value)
            ):
                raise InputError(f"The statistic {name!r} must give one finite number: {value!r}")
            return float(np.asarray(value).item())

        return compute_statistic

    return {name: wrap_statistic(name, function) for name, function in items}
