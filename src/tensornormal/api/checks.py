"""The result of checking a model."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from ..data.frame import PerModeArrays, Tensor
from ..errors import InputError
from ..linalg import check_dense_size, compute_gram
from ..linalg.workers import start_workers
from ..results.diagnostics import DiagnosticsRecord
from ..results.summary import Summary
from .display import Summarized
from .select_rank import RankSelection


class Checks(Summarized):
    """The results of the checks. `diagnose` returns one."""

    def __init__(self, record: DiagnosticsRecord) -> None:
        self.record = record

    @property
    def p_value(self) -> float:
        """The p-value of all checks together; NaN if none applies, or if too many refits failed."""
        return self.record.p_value

    @property
    def findings(self) -> list[str]:
        """For each violation of the model, a sentence on its size, its location and what to try.

        Where an option of `fit` models it, the first use cross-validates that option.
        """
        return self.record.findings

    @findings.setter
    def findings(self, findings: list[str]) -> None:
        self.record.findings = findings

    @property
    def notes(self) -> list[str]:
        """What was estimated from the same data, and how the null distributions were obtained."""
        return self.record.notes

    @notes.setter
    def notes(self, notes: list[str]) -> None:
        self.record.notes = notes

    @cached_property
    def table(self) -> Any:
        """A DataFrame by check: statistic, expected, effect, p_value, reference and note."""
        return self.record.build_check_table()

    @cached_property
    def outliers(self) -> Any:
        """A DataFrame of the observations, slices and cells that are outliers.

        `by` is "residual", "leverage", "duplicate", "flat" (a slice with one value) or "constant"
        (a cell with one value in all observations). `size` is a cell's deviation in the data's
        units, a leverage, or else the ratio of the s.d. to the model's. `expected_by_chance` is a
        true model's expected count of values this extreme. `labels` is a dict by dimension, or by
        axis for plain data. `indices` has the same keys, and gives the zero-based index, which is
        unique even where labels repeat.
        """
        return self.record.build_outlier_table()

    @property
    def whitened(self) -> Tensor:
        """The residual whitened by the symmetric roots, labeled like the data; NaN if missing."""
        evaluation = self.record.context.evaluation
        imputed = evaluation.condition_residual().filled
        whitened = evaluation.covariance.apply_symmetric_root(imputed, inverse=True)
        return evaluation.stack.restore_layout(
            np.where(evaluation.missing_pattern.mask, np.nan, whitened)
        )

    @property
    def mode_covariances(self) -> Sequence[Tensor]:
        """The covariance of the whitened residual along each mode; about I under a true model."""
        context = self.record.context
        modes, covariance = context.modes, context.design.model.covariance
        whitened = covariance.apply_symmetric_root(context.residual.raw, inverse=True)

        def compute_mode_covariance(mode: int) -> Tensor:
            check_dense_size(
                modes.shape[mode],
                "This mode's covariance",
                "Index mode_covariances with a smaller mode.",
            )
            fiber_count = context.residual.cell_count / covariance.ranks[mode]
            gram = compute_gram(whitened, covariance.separable_part.get_axis(mode))
            return modes.build_matrix_frame(mode).wrap_array(gram / fiber_count)

        return PerModeArrays(modes, compute_mode_covariance)

    def plot(self) -> Any:
        """Return a Matplotlib figure with the main plots. `tensornormal.plots` has each one."""
        from ..report.page import draw_overview  # deferred: it needs optional libraries

        return draw_overview(self.record)

    def to_html(
        self,
        path: str | PathLike[str],
        ranks: Any = None,
        command: str | None = None,
        *,
        sample_mode: int | str | None = None,
        color_by: Any = None,
    ) -> None:
        """Write the report: one HTML file that works offline.

        Args:
            ranks: The result of `select_rank`, to show the evidence across ranks.
            command: The command or code that reproduces the report.
            sample_mode: For a CP or Tucker mean, the mode of the samples. By default it is chosen
                by name, or is the first.
            color_by: Colors the scores. The name of a coordinate along the mode of the samples, or
                a category or a number for each sample.
        """
        from ..io.atomic import require_writable, write_atomically
        from ..report.images import preload_image_libraries
        from ..report.page import Report, parse_component_options, require_libraries

        if ranks is not None and not isinstance(ranks, RankSelection):
            raise InputError(
                f"ranks must be the result of select_rank, not {type(ranks).__name__}."
            )
        require_libraries()
        require_writable(path)
        options = parse_component_options(self.record.fit, sample_mode, color_by)
        with start_workers(self.record.job_count):
            preload_image_libraries()
            report = Report(self.record, None if ranks is None else ranks.record)
            page = report.render_html(command, options)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(page)

    def summary(self) -> Summary:
        """Return the verdict, the findings and the table, as a string that a notebook formats."""
        return self.record.build_summary()
