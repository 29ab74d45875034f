"""The record of a model's checks."""

from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any, NamedTuple

import numpy as np

from ..data.indexed_names import get_source_indices
from ..diagnostics.context import DiagnosticContext
from ..diagnostics.outliers import Outlier
from ..diagnostics.verdict import Verdict, decide_verdict
from .envelopes import Envelopes, simulate_envelopes
from .fit import FitRecord
from .remedies import Remedies
from .summary import Summary, Table

OUTLIER_COLUMNS = ["kind", "by", "where", "size", "expected_by_chance", "labels", "indices"]


class CheckRow(NamedTuple):
    """One row of `Checks.table`. `reference` is "none" if the check was skipped."""

    statistic: float
    expected: float
    effect: float
    p_value: float
    reference: str
    note: str

    @property
    def numbers(self) -> tuple[float, ...]:
        return self.statistic, self.expected, self.effect, self.p_value


@dataclass(eq=False, repr=False, kw_only=True)
class DiagnosticsRecord:
    """The state of a `Checks`.

    Attributes:
        context: The data and the unmodified model, which the arrays and the plots show. `rows`
            and `p_value` may come from a refit with more general factors.
        fit: None if the parameters were given.
        faults: The text of each finding without its remedy, and the name of any check behind it.
        remedies: None without a fit that has its data.
        seed: The `rng` argument of `diagnose`.
        simulation_count: The `n_simulations` that reproduces the results, unless `is_sequential`.
        is_sequential: Whether the simulations were allowed to stop early, as only the default is.
        job_count: The `n_jobs` argument of `diagnose`.
        success_count: The number of simulations behind `p_value` whose refit succeeded.
    """

    context: DiagnosticContext
    fit: FitRecord | None
    rows: dict[str, CheckRow]
    outliers: list[Outlier]
    p_value: float
    faults: dict[str, str | None]
    remedies: Remedies | None = None
    notes: list[str]
    seed: Any
    simulation_count: int
    is_sequential: bool
    job_count: int
    success_count: int
    failure_count: int

    @property
    def is_exact(self) -> bool:
        """Whether the mean reproduces the data, which leaves no noise."""
        return self.fit is not None and self.fit.is_exact

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(
            self.p_value, self.success_count, self.failure_count, len(self.faults)
        )

    @cached_property
    def findings(self) -> list[str]:
        """The faults with their remedies, which are cross-validated on first use."""
        if self.remedies is None:
            return [*self.faults]
        return [text + self.remedies.describe_remedy(name) for text, name in self.faults.items()]

    @cached_property
    def envelopes(self) -> Envelopes:
        """The reference ranges for the plots, simulated on first use."""
        return simulate_envelopes(self.context, self.simulation_count, self.job_count)

    def build_check_table(self) -> Any:
        import pandas

        index = pandas.Index(list(self.rows), name="check")
        return pandas.DataFrame(list(self.rows.values()), index, CheckRow._fields)

    def build_outlier_table(self) -> Any:
        import pandas

        rows = [(*outlier[:5], *self._locate_outlier(outlier)) for outlier in self.outliers]
        return pandas.DataFrame(rows, columns=OUTLIER_COLUMNS)

    def build_summary(self) -> Summary:
        title = self.verdict.headline
        if self.verdict.status == "passed":
            title += ", which does not prove the model"
        rows = [
            (name, *("-" if isnan(x) else f"{x:.4g}" for x in row.numbers), row.reference)
            for name, row in self.rows.items()
        ]
        header = ("check", "statistic", "expected", "effect", "p-value", "reference")
        skip_notes = [
            f"{name}: {row.note}" for name, row in self.rows.items() if row.reference == "none"
        ]
        return Summary.from_sections(
            title, [self.findings, Table(rows, header), self.notes + skip_notes]
        )

    def _locate_outlier(self, outlier: Outlier) -> tuple[dict[Any, Any], dict[Any, int]]:
        """Return the labels and the indices of `outlier`, by dimension."""
        stack, labels, indices = self.context.evaluation.stack, {}, {}
        index_by_axis = {
            stack.mode_axes[mode]: int(stack.slice_orders[mode][index])
            if mode in stack.slice_orders
            else index
            for mode, index in outlier.indices.items()
            if mode >= 0
        }
        if -1 in outlier.indices and stack.sample_axes:
            sample_index = np.unravel_index(outlier.indices[-1], stack.samples.shape)
            index_by_axis |= dict(zip(stack.sample_axes, map(int, sample_index), strict=True))
        for axis, index in sorted(index_by_axis.items()):
            axis_labels = stack.frame.get_labels(axis)
            key = stack.frame.dims[axis] if stack.frame.dims else axis
            labels[key] = (
                index if axis_labels is None else axis_labels[index : index + 1].tolist()[0]
            )
            indices[key] = get_source_indices(stack.frame, axis)[index]
        return labels, indices
