"""The validated arguments of a fit, and the steps from them to its record."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..data.clusters import read_cluster_indices
from ..data.missing_codes import parse_missing_codes, screen_values
from ..data.stack import Stack, stack_data
from ..data.validation import as_read_only, parse_generator, parse_integer, parse_positive_number
from ..errors import InputError
from ..estimation.extensions.base import Extension, ExtensionTask
from ..estimation.extensions.registry import check_extensions, extend_estimate, parse_extensions
from ..estimation.fit_model import fit_model
from ..estimation.identifiability import (
    UnidentifiedParameters,
    analyze_variance_linkage,
    describe_unidentified_parameters,
    describe_unlinked_slices,
    find_unidentified_parameters,
)
from ..estimation.joint_fit import Estimate
from ..estimation.optimizer import OptimizationResult, OptimizerOptions, Status
from ..estimation.problem import MissingDataProblem, Problem
from ..estimation.specification import ModelSpec
from ..linalg import Array, copy_blocks, detach, limit_blas_threads_for
from ..means.base import MeanPlan
from ..means.specs import parse_mean
from ..messages import format_option
from ..naming import format_count
from ..report.progress import show_progress
from ..results.fit import FitRecord
from .covariances import describe_uneven_spacing, parse_model_spec
from .families import describe_excluded_observations, describe_weights, parse_family

MAX_ITER_OPTION = format_option("max_iter")
NOT_CONVERGED_PREFIXES = ("The fit did not converge", "The fit stopped after")


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """`problem` holds the values of `stack`, which have NaN in place of `missing_codes`."""

    stack: Stack
    problem: Problem
    plan: MeanPlan
    spec: ModelSpec
    extensions: Sequence[Extension]
    cluster_indices: Array | None
    missing_codes: list[float] | None
    options: OptimizerOptions
    rng: np.random.Generator

    @classmethod
    def from_arguments(
        cls,
        data: Any,
        sample_dim: int | str | None,
        mean: Any,
        covariance: Any,
        rng: Any,
        *,
        scale: float | None,
        family: str,
        df: float | None,
        missing: Any,
        clusters: Any,
        nonseparable: str | Sequence[str] | None,
        tol: float,
        max_iter: int,
    ) -> Self:
        """Validate the arguments of `fit`."""
        options = OptimizerOptions(
            parse_positive_number(tol, "tol"), parse_integer(max_iter, MAX_ITER_OPTION)
        )
        generator = parse_generator(rng)
        missing_codes = parse_missing_codes(missing)
        stack = stack_data(data, sample_dim)
        stack, count = replace(stack, values=detach(stack.values)), stack.values.shape[0]
        spec = parse_model_spec(covariance, scale, stack.modes, parse_family(family, df, count))
        spec.check_shape(count)
        cluster_indices = read_cluster_indices(clusters, stack)
        mean_spec, extensions = parse_mean(mean), parse_extensions(nonseparable)
        for extension in extensions:
            stack = stack if extension.can_stream else stack.load_values(extension.option)
        if spec.family.is_heavy_tailed:
            stack = stack.load_values("The t family")
        elif not mean_spec.can_stream:
            stack = stack.load_values("A fit of this mean")
        stack, is_incomplete = screen_values(stack, missing_codes, "The data")
        stack = stack.load_values("A fit with missing cells") if is_incomplete else stack
        problem = MissingDataProblem(stack.values) if is_incomplete else Problem(stack.values)
        if not problem.observed_fraction:
            raise InputError(
                "Every cell of the data is missing. Check how it was read or selected."
            )
        filled = replace(stack, values=problem.filled) if is_incomplete else stack
        plan = mean_spec.create_mean(filled)
        check_extensions(extensions, count, plan.start.design_rank)
        return cls(
            stack=stack,
            problem=problem,
            plan=plan,
            spec=spec,
            extensions=extensions,
            cluster_indices=cluster_indices,
            missing_codes=missing_codes,
            options=options,
            rng=generator,
        )

    def load_values(self, subject: str) -> Self:
        """Return this request with NumPy data. Errors name the operation `subject`."""
        stack = self.stack.load_values(subject)
        if stack is self.stack:
            return self
        return replace(self, stack=stack, problem=Problem(stack.values))

    def estimate_model(self) -> Estimate:
        problem, is_complete = self.problem, self.problem.observed_mask is None
        with (
            show_progress("Fitting") as on_progress,
            limit_blas_threads_for(self.stack.values) if is_complete else nullcontext(),
        ):
            options = replace(
                self.options, on_sweep=lambda gain: on_progress(f"last gain {gain:.0e} per cell")
            )
            estimate = fit_model(problem, self.plan.start, self.spec, options, self.rng)
            task = ExtensionTask(problem, options, self.cluster_indices)
            return extend_estimate(estimate, self.extensions, task)

    def build_record(self) -> FitRecord:
        """Fit the model, and return it with a copy of the data and with its notes."""
        estimate, stack, problem, plan = self.estimate_model(), self.stack, self.problem, self.plan
        optimum = estimate.optimum
        model, unidentified = optimum.model, UnidentifiedParameters()
        notes = plan.notes + estimate.notes + describe_uneven_spacing(model.covariance, stack.modes)
        if problem.observed_mask is not None:
            unidentified = find_unidentified_parameters(model, problem.observed_mask)
            notes += describe_unidentified_parameters(
                unidentified, problem.observed_mask, stack.modes.names, stack.samples.names
            )
            if linkage := analyze_variance_linkage(model, problem.observed_mask):
                notes.append(describe_unlinked_slices(linkage, stack.modes.names))
        converged = bool(optimum.status == Status.CONVERGED)
        if not converged:
            notes.append(_describe_nonconvergence(optimum))
        record = FitRecord(
            # The data is copied last, when the working arrays have been freed.
            data=replace(stack, values=as_read_only(copy_blocks(stack.values))),
            model=model,
            mean_plan=replace(plan, start=model.mean),
            unidentified=unidentified,
            missing_codes=self.missing_codes,
            log_likelihood=float(optimum.log_likelihood * estimate.cell_count),
            cell_count=estimate.cell_count,
            sweep_count=optimum.sweep_count,
            converged=converged,
            is_exact=estimate.is_exact,
            selected_modes=estimate.selected_modes,
            notes=notes,
            cluster_indices=self.cluster_indices,
        )
        if model.family.is_heavy_tailed:
            record.notes += describe_weights(
                model.family, record.compute_weights(), stack.samples.names
            )
            record.notes += describe_excluded_observations(model, stack.samples.names)
        return record


def _describe_nonconvergence(optimum: OptimizationResult) -> str:
    if np.isinf(optimum.remaining_gain) or optimum.model.mean.is_diverging(
        optimum.model.covariance
    ):
        return "The fit did not converge, as its components are diverging. Choose a lower rank."
    sweeps = format_count(optimum.sweep_count, "sweep")
    return (
        f"The fit stopped after {sweeps}, before it had converged. Raise "
        + MAX_ITER_OPTION
        + ", or choose a simpler model."
    )
