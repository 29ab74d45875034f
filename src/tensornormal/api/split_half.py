"""Split-half validation of the components of a fit."""

from typing import Any

import numpy as np

from ..data.frame import Tensor
from ..data.validation import parse_generator, parse_integer
from ..errors import InputError
from ..linalg import Array
from ..results.split_half import SplitHalfRecord, build_split_half_record
from ..results.summary import Summary
from .display import Summarized
from .result import Fit


class SplitHalf(Summarized):
    """The agreement of independent fits to halves. `validate_split_half` returns one."""

    def __init__(self, record: SplitHalfRecord) -> None:
        self.record = record

    @property
    def congruences(self) -> Tensor:
        """Split x component x other mode: the cosine between the loadings of the two halves.

        The components are in the order of the fit. For a Tucker mean the values are the descending
        cosines of the principal angles between the subspaces, and NaN beyond a mode's rank.
        """
        values, frame = self.record.congruences, self.record.modes.select_axes([])
        axes = {
            "split": range(values.shape[0]),
            "component": range(values.shape[1]),
            "mode": list(self.record.mode_names),
        }
        for name, labels in axes.items():
            frame = frame.with_axis(name, len(labels), labels, prepend=False)
        return frame.wrap_array(values.copy())

    @property
    def loadings(self) -> dict[Any, Tensor]:
        """For each other mode, by name or else by index: split x half x slice x component.

        The columns have unit norm, and the order and the signs of those of the fit.
        """
        record, loadings = self.record, {}
        for column, name in enumerate(record.mode_names):
            count, _, rank, _ = record.loadings[column].shape
            frame = record.modes.select_axes([column]).with_axis("half", 2, range(2))
            frame = frame.with_axis("split", count, range(count))
            frame = frame.with_axis("component", rank, range(rank), prepend=False)
            loadings[name] = frame.wrap_array(record.loadings[column].mT.copy())
        return loadings

    @property
    def splits(self) -> list[tuple[Array, Array]]:
        """The two halves of each split, as labels or, if the samples have none, as indices."""
        labels = self.record.samples.get_labels(0)
        labels = np.arange(self.record.samples.shape[0]) if labels is None else np.asarray(labels)
        return [(labels[first], labels[second]) for first, second in self.record.splits]

    @property
    def notes(self) -> list[str]:
        """The refits that failed or did not converge, and whether a half is too small."""
        return self.record.notes

    def summary(self) -> Summary:
        """Return the congruences by component, as a string that a notebook formats."""
        return self.record.build_summary()


def validate_split_half(
    fit: Fit, mode: int | str | None = None, splits: Any = None, n_splits: int = 5, rng: Any = 0
) -> SplitHalf:
    """Fit the components to disjoint halves of the samples, and compare their loadings.

    Each half keeps the constraints and the covariance structures of `fit`, and gets its own
    starting values. An `External` mean is refitted by its `refit` function.

    Args:
        fit: A fit with a CP or Tucker mean, or an external decomposition of either form.
        mode: The mode of the samples. By default it is chosen by name, or is the first.
        splits: By default the samples are split at random. The name of a coordinate keeps samples
            with equal values together. A pair of halves, or a list of pairs, is used as given; a
            half is a list of labels, a Boolean mask or a slice. Integers are indices, unless the
            labels are numbers.
        n_splits: How many random splits to draw. If there are no more distinct ones, each is used
            once.
        rng: A seed or a Generator, for the splits and the starting values.
    """
    if not isinstance(fit, Fit):
        raise InputError(f"validate_split_half needs the result of fit, not {type(fit).__name__}.")
    count = parse_integer(n_splits, "n_splits")
    return SplitHalf(build_split_half_record(fit.record, mode, splits, count, parse_generator(rng)))
