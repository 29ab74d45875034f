"""The user's choice of fonts, which is the only Matplotlib setting that the report keeps."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

FONT_SETTINGS = ("family", "serif", "sans-serif", "cursive", "fantasy", "monospace")
# Far more than the distinct labels of one page.
MEASUREMENT_CACHE_SIZE = 4096


def find_font_paths() -> tuple[Any, ...]:
    """Return the `FontPath` of each font in the setting `font.family`."""
    from matplotlib.font_manager import FontProperties, findfont

    families = FontProperties().get_family()
    return tuple(findfont(FontProperties(family=[family])) for family in families)


class FontChoice(NamedTuple):
    """The values of `FONT_SETTINGS`, and the font files that they select."""

    settings: dict[Any, Any]
    paths: tuple[str, ...]

    @classmethod
    def from_current_settings(cls) -> Self:
        from matplotlib import rcParams

        keys: list[Any] = [f"font.{name}" for name in FONT_SETTINGS]
        paths = tuple(font.path for font in find_font_paths())  # a FontPath cannot be pickled
        return cls({key: rcParams[key] for key in keys}, paths)

    def register_files(self) -> None:
        """Register the fonts that the user added, which a worker process does not know."""
        from matplotlib.font_manager import fontManager

        for path in {*self.paths} - {font.fname for font in fontManager.ttflist}:
            fontManager.addfont(path)


@lru_cache(MEASUREMENT_CACHE_SIZE)
def measure_text_width(text: str, font_size: float, font_paths: tuple[str, ...]) -> float:
    """Return the width in points. `font_paths` are those of the current settings."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(size=font_size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
