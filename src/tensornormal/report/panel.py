"""One plot with its title and note, drawn on Matplotlib axes or rendered as a PNG image."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from io import BytesIO
from math import ceil
from textwrap import wrap
from threading import RLock
from typing import Any

import numpy as np

from ..errors import InputError
from .drawing import set_title
from .fonts import FontChoice
from .labels import make_drawable

# Small enough to stay legible at the width of a phone.
FIGURE_INCHES = (3.7, 3.0)
# For the plots that the reader came for. Two fill the width of the page.
FULL_SIZE_INCHES = (5.2, 3.6)
# These are larger, as they include the title and the note.
PYPLOT_FIGURE_INCHES, GRID_CELL_INCHES = (5.5, 4.2), (4.2, 3.8)
# The margin of an image, in multiples of the font size.
LAYOUT_PADDING = 0.4
# The line length at which a title wraps, at its font size.
TITLE_CHARACTERS_PER_INCH, MIN_TITLE_CHARACTERS = 14, 20
# Hinting takes much of the time of drawing text, and a browser rescales the images anyway.
IMAGE_SETTINGS = {"text.hinting": "no_hinting"}

# Matplotlib's settings and text layout are shared by all threads.
_matplotlib_lock = RLock()


def import_optional(module: str) -> Any:
    """Import a library that only plots and the report need."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"Plots and the report need {module.partition('.')[0]}, which is not installed. Run: "
            'pip install ".[all]" in the checkout.'
        ) from None


def get_font_choice() -> FontChoice:
    with _matplotlib_lock:
        return FontChoice.from_current_settings()


@contextmanager
def use_fonts(fonts: FontChoice) -> Iterator[None]:
    with _matplotlib_lock, import_optional("matplotlib").rc_context(fonts.settings):
        fonts.register_files()
        yield


@lru_cache(2)  # a page has images of two sizes
def _get_canvas(inches: tuple[float, float], dpi: int, font_paths: tuple[str, ...]) -> Any:
    """Return a canvas to share, since Matplotlib caches the sizes of texts with its renderer."""
    return import_optional("matplotlib.backends.backend_agg").FigureCanvasAgg()


@dataclass(frozen=True)
class Panel:
    """`draw` takes Matplotlib axes. `note` holds the numbers that are needed to read the plot."""

    title: str
    draw: Callable[[Any], None]
    note: str = ""
    inches: tuple[float, float] = FIGURE_INCHES

    def draw_with_title(self, ax: Any = None) -> Any:
        """Draw with the title and note, on `ax` or else on a new pyplot figure."""
        with _matplotlib_lock:
            if ax is None:
                pyplot = import_optional("matplotlib.pyplot")
                ax = pyplot.subplots(figsize=PYPLOT_FIGURE_INCHES, layout="constrained")[1]
            self.draw(ax)
            inches = ax.get_window_extent().width / ax.figure.dpi
            width = max(int(TITLE_CHARACTERS_PER_INCH * inches), MIN_TITLE_CHARACTERS)
            texts = make_drawable(self.title, 2 * width), make_drawable(self.note, 4 * width)
            set_title(ax, [line for text in texts for line in wrap(text, width)])
        return ax

    def build_figure(self, dpi: int = 100, canvas: Any = None) -> Any:
        """Return the plot without title and note, on a figure that pyplot does not manage."""
        figure = import_optional("matplotlib.figure").Figure(self.inches, dpi)
        # For one plot, this gives the margins of the constrained layout in one pass instead of two.
        figure.set_layout_engine("tight", pad=LAYOUT_PADDING)
        canvas = canvas or import_optional("matplotlib.backends.backend_agg").FigureCanvasAgg()
        canvas.figure = figure
        figure.set_canvas(canvas)
        self.draw(figure.add_subplot())
        return figure

    def render_png(self, dpi: int) -> bytes:
        """Return the image in Matplotlib's default style, but with the user's fonts."""
        from PIL import Image  # Matplotlib requires it

        style, fonts = import_optional("matplotlib.style"), get_font_choice()
        with _matplotlib_lock, style.context(["default", IMAGE_SETTINGS, fonts.settings]):
            canvas = _get_canvas(self.inches, dpi, fonts.paths)
            self.build_figure(dpi, canvas)
            canvas.draw()
            image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        # For flat colors, run-length encoding is faster than the default and about as compact.
        image.save(file := BytesIO(), "png", compress_type=zlib.Z_RLE)
        return file.getvalue()


# A panel, or the reason why the plot does not apply.
Plot = Panel | str


def draw_grid(panels: Sequence[Panel], column_count: int = 3) -> Any:
    """Return a pyplot figure with a subplot for each of `panels`."""
    column_count = min(column_count, len(panels))
    row_count = ceil(len(panels) / column_count)
    with _matplotlib_lock:
        figure = import_optional("matplotlib.pyplot").figure(
            figsize=(GRID_CELL_INCHES[0] * column_count, GRID_CELL_INCHES[1] * row_count),
            layout="constrained",
        )
        for index, panel in enumerate(panels, 1):
            panel.draw_with_title(figure.add_subplot(row_count, column_count, index))
    return figure
