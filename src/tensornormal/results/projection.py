"""The record of a projection of new samples on the loadings of a fit."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..data.frame import Frame
from ..data.missing_codes import screen_values
from ..data.stack import Stack, stack_for_model
from ..errors import InputError
from ..inference.projection import SampleScores
from ..inference.residual_reference import MIN_REFERENCE_COUNT
from ..inference.sample_model import SampleModel
from ..linalg import TINY, Array
from ..messages import Message, format_option
from ..naming import format_count, format_list
from .fit import FitRecord
from .references import build_sample_model, get_residual_reference
from .sample_axis import find_sample_axis, split_frame
from .summary import Summary, Table

# A summary lists at most this many samples and components, so that it fits on a screen.
MAX_SUMMARY_SAMPLE_COUNT, MAX_SUMMARY_COMPONENT_COUNT = 20, 4


@dataclass(frozen=True, eq=False)
class ProjectionRecord:
    """The state of a `Projection`. Arrays have the samples of `data` on axis 0."""

    fit: FitRecord
    model: SampleModel
    data: Stack
    result: SampleScores

    @property
    def scores(self) -> Array:
        return np.where(self.result.is_determined, self.result.scores, np.nan)

    @property
    def standard_errors(self) -> Array:
        return np.where(self.result.is_determined, self.result.standard_errors, np.nan)

    @property
    def score_frame(self) -> Frame:
        rank = self.result.scores.shape[1]
        return self.data.samples.with_axis("component", rank, range(rank), prepend=False)

    def compute_fitted(self) -> Array:
        return self.model.projector.reconstruct_samples(self.result)

    @cached_property
    def p_values(self) -> Array:
        if (reference := get_residual_reference(self.fit, self.model.axis)) is None:
            return np.full(len(self.result.scores), np.nan)
        return reference.compute_p_values(self.model, self.result)

    def format_sample(self, index: int) -> str:
        samples = self.data.samples
        indices = enumerate(np.unravel_index(index, samples.shape) if samples.shape else ())
        return ", ".join(samples.names.format_label(axis, int(i)) for axis, i in indices) or "0"

    def list_notes(self) -> list[str]:
        notes = self._describe_reference()
        if self.model.is_nonnegative:
            notes.append("The scores are non-negative, as those of the fit are.")
        has_vanished = self.model.projector.norms <= TINY
        is_determined = self.result.is_determined[:, ~has_vanished].all(axis=1)
        for mask, consequence in (
            (~is_determined, "The scores that those do not determine are NaN."),
            (self.result.residual_df <= 0, "No residual is left for standard errors or a test."),
        ):
            if mask.any():
                samples = format_list(map(self.format_sample, np.flatnonzero(mask).tolist()))
                notes.append(f"Too few cells are observed in sample {samples}. {consequence}")
        training = np.isnan(self.fit.numpy_data.values)
        is_unobserved = training.all(axis=tuple({0, self.model.axis}))
        if count := int((is_unobserved & self.result.observed_mask.any(axis=0)).sum()):
            notes.append(
                f"The projection uses {format_count(count, 'cell')} that no training sample has "
                "observed. If those were removed on purpose, as scatter is, set them to NaN in the "
                "new data too."
            )
        return notes

    def _describe_reference(self) -> list[str]:
        reference = get_residual_reference(self.fit, self.model.axis)
        if reference is None:
            return [
                "The p-values are NaN, because the fit was saved without its data ("
                + Message("data=False", command_text="--no-data")
                + ") and has no residuals for this mode. Save it with its data."
            ]
        if (count := len(reference.statistics)) < MIN_REFERENCE_COUNT:
            return ["The p-values are NaN, because too few training samples have a residual."]
        kind = "cross-validated" if reference.is_cross_validated else "leverage-corrected"
        return [
            f"The p-values compare each residual with the {kind} residuals of {count:,} training "
            f"samples. Below {1 / (count + 1):.2g} they assume a log-normal tail."
        ]

    def format_title(self) -> str:
        count, rank = self.result.scores.shape
        return f"Projection of {format_count(count, 'sample')} on {format_count(rank, 'component')}"

    def build_table(self, indices: Iterable[int], component_count: int) -> Table:
        """Return the results of the samples at `indices`, for the first components."""
        scores, errors, components = self.scores, self.standard_errors, range(component_count)
        rows = [
            (
                self.format_sample(index),
                f"{self.p_values[index]:.2g}",
                *(f"{scores[index, k]:.5g} ({errors[index, k]:.3g})" for k in components),
            )
            for index in indices
        ]
        return Table(rows, ("sample", "p-value", *(f"score {k} (s.e.)" for k in components)))

    def build_summary(self) -> Summary:
        count, rank = self.result.scores.shape
        indices, notes = np.arange(count), self.list_notes()
        if count > MAX_SUMMARY_SAMPLE_COUNT:
            indices = np.argsort(self.p_values, kind="stable")[:MAX_SUMMARY_SAMPLE_COUNT]
            notes.insert(0, f"The table has the {len(indices)} samples with the lowest p-values.")
        table = self.build_table(indices.tolist(), min(rank, MAX_SUMMARY_COMPONENT_COUNT))
        return Summary.from_sections(self.format_title(), [table, notes])


def build_projection_record(fit: FitRecord, new_data: Any, mode: Any) -> ProjectionRecord:
    """Project `new_data`, whose samples are new slices of `mode`."""
    fit.require_factorization("project_samples")
    axis = find_sample_axis(fit.data, fit.model.mean.is_shared, mode)
    if fit.model.mean.is_shared and not axis:
        raise InputError(
            "All observations share this low-rank mean, so they have no scores. Fit without "
            + format_option("sample_dim")
            + ", or name another mode."
        )
    subject, (_, modes) = "The new data", split_frame(fit.data, axis)
    position = axis - 1 if axis else fit.data.sample_axes[0]
    stack = stack_for_model(modes, new_data, subject, position)
    if stack.frame.device_array is None:
        stack = stack.with_device(fit.data.frame.device_array)
    stack, _ = screen_values(stack.load_values("A projection"), fit.missing_codes, subject)
    model = build_sample_model(fit, axis)
    return ProjectionRecord(fit, model, stack, model.projector.project_samples(stack.values))
