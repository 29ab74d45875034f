"""The components of a low-rank fit, as the report and the exported tables present them."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..data.frame import Frame
from ..data.labels import get_indexes
from ..errors import InputError
from ..linalg import TINY, Array, compute_max_abs, unfold_axis
from ..means.factorization import Factorization
from ..means.results import Leverages
from ..messages import format_option
from ..naming import format_list
from .fit import FitRecord
from .sample_axis import find_sample_axis

# A sample's residual is large if its logarithm is this many robust s.d. above the median, and its
# ratio to the median is at least the minimum, below which the difference has no practical meaning.
MAX_RESIDUAL_Z_SCORE, MIN_LARGE_RESIDUAL_RATIO = 3, 1.5
# The median absolute deviation of a standard normal. Importing scipy.stats would take a second.
NORMAL_MAD = NormalDist().inv_cdf(0.75)


class Influence(NamedTuple):
    """For each sample, NaN if it has no observed cell: its residual's RMS, and its leverage."""

    residuals: Array
    leverages: Array
    residual_limit: float
    leverage_limit: float

    def list_extreme_samples(self) -> list[int]:
        """Return the indices beyond either limit, by descending ratio to that limit."""
        ratios = np.fmax(self.residuals / self.residual_limit, self.leverages / self.leverage_limit)
        return np.argsort(-ratios, kind="stable")[: (ratios > 1).sum()].tolist()


@dataclass(frozen=True, eq=False)
class Components:
    """A factorization, and the axis of its samples. Modes are indices into `frame`.

    Attributes:
        sample_axis: The axis of the samples in the stacked data; 0 for the observations.
        sample_mode: The user's choice of that axis; None if it is the default.
    """

    fit: FitRecord
    factorization: Factorization
    sample_axis: int
    sample_mode: Any

    @property
    def frame(self) -> Frame:
        return self.fit.factorization_frame

    @property
    def score_mode(self) -> int | None:
        """The mode of the samples; None if they are observations that share all loadings."""
        mode = self.sample_axis - self.fit.model.mean.is_shared
        return mode if mode >= 0 else None

    @property
    def is_cp(self) -> bool:
        return bool(self.factorization.core.ndim == 1)

    @cached_property
    def scores(self) -> Array:
        """The loadings of `score_mode` with the weights folded in, as (rank, samples)."""
        assert self.score_mode is not None
        return self.factorization.split_mode(self.score_mode)[0].T

    def select_loading_intervals(self, intervals: Any, mode: int) -> Any:
        """Return the rows for `mode` of the table `intervals`, by component and then by slice."""
        key = self.frame.dims[mode] if self.frame.dims else mode
        return intervals[(intervals.parameter == "loading") & (intervals["mode"] == key)]

    def compute_influence(self) -> Influence:
        """Return the influence of the training samples along `score_mode`."""
        residual = self.fit.numpy_data.values - self.fit.model.mean.get_values()
        rows = unfold_axis(residual, self.sample_axis - residual.ndim)
        counts, rows = (~np.isnan(rows)).sum(axis=1), np.nan_to_num(rows)
        unit = compute_max_abs(rows) or 1.0
        residuals = unit * np.sqrt(((rows / unit) ** 2).sum(1) / np.where(counts, counts, np.nan))
        logs = np.log(residuals[counts > 0].clip(TINY))
        margin = MAX_RESIDUAL_Z_SCORE * np.median(abs(logs - np.median(logs))) / NORMAL_MAD
        residual_limit = np.exp(np.median(logs) + max(margin, np.log(MIN_LARGE_RESIDUAL_RATIO)))
        scores = np.nan_to_num(self.scores)
        leverages, _, leverage_limit = Leverages.from_columns(scores[scores.any(axis=1)].T)
        leverages = np.where(counts, leverages, np.nan)
        return Influence(residuals, leverages, float(residual_limit), leverage_limit)

    def read_sample_values(self, source: Any) -> tuple[str, Any]:
        """Return a name and a pandas Series for `source`: a coordinate, or a value per sample."""
        import pandas

        option = format_option("color_by")
        if self.score_mode is None:
            raise InputError(
                "All observations share this mean, so " + option + " has no scores to color. Fit "
                "without " + format_option("sample_dim") + "."
            )
        samples = self.frame.select_axes([self.score_mode])
        if isinstance(source, str):
            coords = samples.coords.coords if samples.is_labeled else {}
            names = [name for name, coordinate in coords.items() if coordinate.ndim]
            if source not in names:
                choices = format_list(map(repr, names), max_items=20) or "none"
                raise InputError(
                    option + f" must name a coordinate along "
                    f"{self.frame.names.format_mode(self.score_mode)}, which has {choices}, not "
                    f"{source!r}."
                )
            source = coords[source]
        if np.shape(source) != samples.shape:
            raise InputError(
                option + f" has shape {np.shape(source)}. Pass the name of a coordinate, or one "
                f"value for each of the {samples.shape[0]} samples."
            )
        order = samples.match_labels(0, next(iter(get_indexes(source)), None), "color_by")
        values = pandas.Series(source.to_numpy() if hasattr(source, "to_numpy") else source)
        name = str(getattr(source, "name", None) or "")
        return name, values if order is None else values.iloc[order]


def find_components(fit: FitRecord | None, sample_mode: Any = None) -> Components | None:
    """Return the components of `fit`, or None if its mean has none."""
    if fit is None or fit.factorization is None or not fit.factorization.core.size:
        return None
    axis = 0
    if sample_mode is not None or not fit.data.sample_axes:
        axis = find_sample_axis(fit.data, fit.model.mean.is_shared, sample_mode)
    return Components(fit, fit.factorization, axis, sample_mode)
