"""Render the page's images in any worker processes, while the rest of the page is computed."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module

from ..linalg.workers import Task, prepare_workers
from .fonts import FontChoice
from .panel import Panel, get_font_choice, use_fonts

# A worker needs these to receive and to draw a panel.
WORKER_MODULES = ("matplotlib.backends.backend_agg", "matplotlib.figure", "xarray")


class ImageRenderer:
    """Renders each distinct panel once at each resolution."""

    def __init__(self) -> None:
        self._fonts = get_font_choice()
        self._tasks: dict[int, dict[Panel, Task[bytes]]] = {}

    def submit_panels(self, panels: Iterable[Panel], dpi: int) -> None:
        tasks = self._tasks.setdefault(dpi, {})
        for panel in panels:
            if panel not in tasks:
                tasks[panel] = Task(partial(_render_panel, panel, dpi, self._fonts))

    def collect_images(self, panels: Iterable[Panel], dpi: int) -> dict[Panel, bytes]:
        """Return the PNG image of each of `panels`."""
        self.submit_panels(panels, dpi)
        return {panel: task.get_result() for panel, task in reversed(self._tasks.pop(dpi).items())}


def _render_panel(panel: Panel, dpi: int, fonts: FontChoice) -> bytes:
    with use_fonts(fonts):
        return panel.render_png(dpi)


def preload_image_libraries() -> None:
    """Make the workers import the libraries before they get a panel."""
    prepare_workers(_import_libraries)


def _import_libraries() -> None:
    for name in WORKER_MODULES:
        import_module(name)
