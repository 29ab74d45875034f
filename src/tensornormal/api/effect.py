"""The result of a test of an effect on the mean."""

from typing import Any

from ..data.frame import Tensor
from ..results.effect import EffectRecord


class Effect:
    """Whether the tested terms change the mean, and where. `Fit.test_effect` returns one."""

    def __init__(self, record: EffectRecord) -> None:
        self.record = record

    @property
    def p_value(self) -> float:
        """The p-value of the hypothesis that the terms have no effect in any cell."""
        return self.record.test.p_value

    @property
    def terms(self) -> list[Any]:
        """The label of each position on axis 0 of `estimates`."""
        return list(self.record.terms)

    @property
    def estimates(self) -> Tensor:
        """For each term and cell, a slope or the difference from the first group or category."""
        frame = self.record.modes.with_axis("term", len(self.terms), self.terms)
        return frame.wrap_array(self.record.estimates.copy())

    @property
    def adjusted_p_values(self) -> Tensor:
        """Each cell's family-wise adjusted p-value; NaN if it is constant or has no estimate."""
        return self.record.modes.wrap_array(self.record.adjusted_p_values.copy())

    def __repr__(self) -> str:
        return str(self.record.build_summary())

    def _repr_html_(self) -> str:
        return self.record.build_summary().html
