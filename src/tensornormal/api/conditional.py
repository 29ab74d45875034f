"""The distribution of the missing cells, given the observed cells."""

from functools import cached_property
from typing import Any

import numpy as np

from ..data.frame import Tensor
from ..data.validation import parse_generator, parse_integer
from ..results.conditional import ConditionalRecord
from ..results.prediction import PredictionRecord
from .validation import parse_level


class Conditional:
    """Observed cells keep their values. Cells that the model cannot determine are NaN.

    From `Fit.impute` and `Fit.predict`, `std`, `interval` and `sample` include the error of the
    parameters and of the model. From a distribution's `condition`, they are exact for its
    parameters.
    """

    def __init__(self, record: ConditionalRecord | PredictionRecord) -> None:
        self.record = record

    @cached_property
    def mean(self) -> Tensor:
        """The data with the conditional mean in its missing cells."""
        return self.record.evaluation.stack.restore_layout(self.record.compute_mean())

    @cached_property
    def std(self) -> Tensor:
        """The standard deviation of each cell about `mean`; zero where it is observed."""
        return self.record.evaluation.stack.restore_layout(self.record.compute_deviations())

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds that contain each cell with probability `level`.

        They are symmetric about `mean`. Both equal the value of an observed cell.
        """
        half_widths = self.record.compute_half_widths(parse_level(level))
        stack, mean = self.record.evaluation.stack, self.record.compute_mean()
        return stack.restore_layout(mean - half_widths), stack.restore_layout(mean + half_widths)

    def sample(self, n: int = 1, rng: Any = None) -> Tensor:
        """Draw `n` completions of the data, stacked on a new first axis."""
        generator = parse_generator(rng)
        stack, count = self.record.evaluation.stack, parse_integer(n, "n", 0)
        draws = np.empty((count, *stack.frame.shape))
        for index, residual in enumerate(self.record.draw_residuals(count, generator)):
            draws[index] = stack.unstack_array(self.record.fill_missing_cells(residual))
        return stack.frame.with_axis("draw", count).wrap_array(draws)

    def __repr__(self) -> str:
        mask = self.record.missing_mask
        return f"<Conditional of {mask.sum():,} missing cells among {mask.size:,} cells>"
