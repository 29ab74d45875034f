"""Color the points of samples by a categorical or numeric coordinate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..linalg import Array
from ..naming import format_label
from .drawing import (
    DEFAULT_COLOR,
    MARKERS,
    MISSING_COLOR,
    PALETTE,
    POWER_LIMITS,
    choose_marker_size,
)
from .labels import FONT_SIZE, LITERAL_TEXT_OPTIONS, set_axis_labels, truncate_label

# Each category has its own pair of a color and a marker. Less frequent ones are pooled.
MAX_CATEGORY_COUNT = 2 * len(PALETTE)
# Whole numbers with at most this many distinct values are taken as the codes of categories.
MAX_CODE_COUNT = 3
NUMERIC_COLORMAP = "viridis"
# The number of legend entries that fit across a plot, for short and for long labels.
SHORT_LABEL_LENGTH, SHORT_LABEL_COLUMNS, LONG_LABEL_COLUMNS = 8, 4, 2


@dataclass(frozen=True)
class Coloring(ABC):
    """Draws a point for each sample, and the key to the colors of the coordinate `name`."""

    name: str

    @abstractmethod
    def draw_points(self, ax: Any, x_values: Array, y_values: Array) -> None: ...


class UniformColoring(Coloring):
    def draw_points(self, ax: Any, x_values: Array, y_values: Array) -> None:
        _scatter_points(ax, x_values, y_values, slice(None), color=DEFAULT_COLOR)


@dataclass(frozen=True)
class CategoryColoring(Coloring):
    """`codes` has each sample's index in `labels`; -1 if its category is missing or pooled."""

    codes: Array
    labels: Sequence[str]
    remainder_label: str

    def draw_points(self, ax: Any, x_values: Array, y_values: Array) -> None:
        styles = []
        for code, label in enumerate(self.labels):
            cycle, index = divmod(code, len(PALETTE))
            styles.append((code, label, PALETTE[index], MARKERS[index - cycle]))
        if (self.codes < 0).any():
            styles.append((-1, self.remainder_label, MISSING_COLOR, "X"))
        handles = [
            _scatter_points(ax, x_values, y_values, self.codes == code, color=color, marker=marker)
            for code, _, color, marker in styles
        ]
        labels = [truncate_label(label) for _, label, _, _ in styles]
        is_short = max(map(len, labels)) <= SHORT_LABEL_LENGTH
        ax.figure.set_layout_engine("constrained")  # no other makes room for a figure's legend
        legend = ax.figure.legend(
            handles,
            [""] * len(labels),  # the labels are set below, so that none is parsed as mathematics
            loc="outside upper center",
            ncols=SHORT_LABEL_COLUMNS if is_short else LONG_LABEL_COLUMNS,
            frameon=False,
            fontsize=FONT_SIZE,
            borderpad=0,
            labelspacing=0.2,
            handlelength=1,
            handletextpad=0.3,
            columnspacing=0.8,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **LITERAL_TEXT_OPTIONS)


@dataclass(frozen=True)
class NumericColoring(Coloring):
    """`end_labels` replace the color bar's ticks, for values that are dates or durations."""

    values: Array
    end_labels: Sequence[str] = ()

    def draw_points(self, ax: Any, x_values: Array, y_values: Array) -> None:
        is_known = np.isfinite(self.values)
        values = self.values[is_known]
        _scatter_points(ax, x_values, y_values, ~is_known, color=MISSING_COLOR, marker="X")
        points = _scatter_points(ax, x_values, y_values, is_known, c=values, cmap=NUMERIC_COLORMAP)
        color_bar = ax.figure.colorbar(points, ax=ax, fraction=0.05, pad=0.03, aspect=24)
        color_bar.formatter.set_powerlimits(POWER_LIMITS)
        color_bar.ax.yaxis.set_offset_position("left")
        if self.end_labels:
            color_bar.set_ticks([values.min(), values.max()], labels=self.end_labels)
        set_axis_labels(color_bar.ax, "", self.name)


def build_coloring(name: str, values: Any) -> Coloring:
    """Return the coloring for the pandas Series `values`, which has a value for each sample."""
    values = values.infer_objects()
    known, kind = values.dropna(), values.dtype.kind
    if kind in "mM" and known.nunique() > MAX_CODE_COUNT:
        seconds = (values - known.min()).dt.total_seconds().to_numpy(float, na_value=np.nan)
        ends = [truncate_label(format_label(end)) for end in (known.min(), known.max())]
        return NumericColoring(name, seconds, ends)
    if kind in "fiu":
        numbers = values.to_numpy(float, na_value=np.nan)
        distinct = np.unique(numbers[np.isfinite(numbers)])
        if len(distinct) > (1 if (distinct % 1).any() else MAX_CODE_COUNT):
            return NumericColoring(name, numbers)
    import pandas

    codes, categories = pandas.factorize(values, sort=kind in "fiubmM")
    counts = np.bincount(codes[codes >= 0], minlength=len(categories))
    shown = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT])
    return CategoryColoring(
        name,
        pandas.Index(shown).get_indexer(codes),
        [*map(format_label, categories[shown].tolist())],
        "other" if len(shown) < len(categories) else "missing",
    )


def _scatter_points(ax: Any, x_values: Array, y_values: Array, selection: Any, **style: Any) -> Any:
    area = (choose_marker_size(len(x_values)) + 1) ** 2
    return ax.scatter(
        x_values[selection], y_values[selection], area, linewidths=0, zorder=3, **style
    )
