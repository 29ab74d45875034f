"""The report as one HTML file, with an embedded style sheet and embedded images."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

from ..results.summary import Table
from .images import ImageRenderer
from .panel import FULL_SIZE_INCHES, Panel, Plot, import_optional

# The page must be small enough to send by email, so lower resolutions are tried in turn.
MAX_PAGE_BYTES = 5_000_000
DPI_CHOICES = (190, 120, 80, 50)


@dataclass(frozen=True)
class VerdictSection:
    """`status` is "rejected", "passed" or "open". `facts` are pairs of a name and a value.

    `misfit` gives the size of the residual relative to the data, for a low-rank mean.
    """

    status: str
    headline: str
    explanation: str
    findings: Sequence[str]
    facts: Sequence[tuple[str, str]]
    overview: Section
    misfit: Section | None


@dataclass(frozen=True)
class Section:
    """A section of the page. Its elements appear in the order of these fields.

    Attributes:
        anchor: Its id in the page, and its name in the table of contents.
        caption: What the plots show.
        expected_pattern: What the plots look like if the model is correct.
        column_count: The maximum number of plots in a row.
        is_full_size: Whether the plots are large, with two in a row.
    """

    anchor: str
    title: str
    introduction: str = ""
    code: str = ""
    facts: Sequence[tuple[str, str]] = ()
    plots: Sequence[Plot] = ()
    caption: str = ""
    expected_pattern: str = ""
    table: Table | None = None
    second_table: Table | None = None
    notes: Sequence[str] = ()
    column_count: int = 3
    is_full_size: bool = False

    @property
    def panels(self) -> list[Panel]:
        panels = [plot for plot in self.plots if isinstance(plot, Panel)]
        if self.is_full_size:
            return [replace(panel, inches=FULL_SIZE_INCHES) for panel in panels]
        return panels

    @property
    def omission_reasons(self) -> list[str]:
        return [*dict.fromkeys(plot for plot in self.plots if isinstance(plot, str))]


def submit_section(section: Section, renderer: ImageRenderer) -> None:
    """Start rendering the images of `section`, at the resolution that is tried first."""
    renderer.submit_panels(section.panels, DPI_CHOICES[0])


def render_page(
    title: str,
    opening: Sequence[Section],
    verdict: VerdictSection,
    sections: Sequence[Section],
    renderer: ImageRenderer,
) -> bytes:
    """Return the page, at the highest resolution that keeps it within `MAX_PAGE_BYTES`.

    The sections of `opening` precede the verdict, and the other `sections` follow it.
    """
    jinja2, directory = import_optional("jinja2"), files(__package__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["data_uri"] = _encode_image
    template = environment.from_string(directory.joinpath("page.html.j2").read_text("utf-8"))
    style = directory.joinpath("page.css").read_text("utf-8")
    panels = [panel for each in (*opening, verdict.overview, *sections) for panel in each.panels]
    for dpi in DPI_CHOICES:
        images = renderer.collect_images(panels, dpi)
        text = template.render(
            title=title,
            opening=opening,
            verdict=verdict,
            sections=sections,
            style=style,
            images=images,
        )
        page = text.encode("utf-8", "backslashreplace")
        if len(page) <= MAX_PAGE_BYTES:
            break
    return page


def _encode_image(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"
