"""The result of a projection of new samples."""

from ..data.frame import Tensor
from ..linalg import Array
from ..results.projection import ProjectionRecord
from ..results.summary import Summary
from .display import Summarized


class Projection(Summarized):
    """The scores of samples on fitted loadings. `Fit.project_samples` returns one."""

    def __init__(self, record: ProjectionRecord) -> None:
        self.record = record

    @property
    def scores(self) -> Tensor:
        """Samples x components, with the weights folded in. An undetermined score is NaN."""
        return self._label_components(self.record.scores)

    @property
    def standard_errors(self) -> Tensor:
        """Those of `scores` given the loadings, from the size of each sample's own residual."""
        return self._label_components(self.record.standard_errors)

    @property
    def fitted(self) -> Tensor:
        """The scores times the loadings, shaped and labeled like the new data."""
        return self.record.data.restore_layout(self.record.compute_fitted())

    @property
    def p_values(self) -> Tensor:
        """For each sample, the p-value of fitting the loadings as well as the training samples do.

        The first use for a fit and a mode cross-validates it, with up to 10 refits.
        """
        return self.record.data.wrap_observation_values(self.record.p_values.copy())

    @property
    def notes(self) -> list[str]:
        """What the p-values are based on, and why any result is NaN."""
        return self.record.list_notes()

    def summary(self) -> Summary:
        """Return the p-values, the scores and the notes, as a string that a notebook formats."""
        return self.record.build_summary()

    def _label_components(self, values: Array) -> Tensor:
        frame = self.record.score_frame
        return frame.wrap_array(values.reshape(frame.shape))
