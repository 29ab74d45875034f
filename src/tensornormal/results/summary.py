"""A titled set of tables and notes, as plain text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import TextWrapper, fill
from typing import Self

LINE_WIDTH = 100


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()

    def format_text(self) -> str:
        rows = [[*map(escape_control_characters, row)] for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows
        )

    def format_html(self) -> str:
        def format_row(tag: str, cells: Sequence[str]) -> str:
            elements = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(elements)}</tr>" if cells else ""

        body = "".join(format_row("td", row) for row in self.rows)
        return f"<table>{format_row('th', self.header)}{body}</table>"


@dataclass(frozen=True)
class _BulletList:
    items: Sequence[str]

    def format_text(self) -> str:
        wrapper = TextWrapper(LINE_WIDTH, "  - ", "    ", break_on_hyphens=False)
        return "\n".join(wrapper.fill(escape_control_characters(item)) for item in self.items)

    def format_html(self) -> str:
        return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in self.items)}</ul>"


class Summary(str):
    """A string that displays without quotes at a prompt, and as tables in a notebook."""

    html: str

    @classmethod
    def from_sections(cls, title: str, sections: Sequence[Table | list[str]]) -> Self:
        """Build a summary. Each section is a table or a list of sentences."""
        blocks = [
            section if isinstance(section, Table) else _BulletList(section)
            for section in sections
            if section
        ]
        heading = fill(escape_control_characters(title), LINE_WIDTH)
        summary = cls("\n\n".join([heading, *(block.format_text() for block in blocks)]))
        # The CSS classes stop a notebook from rendering labels such as $x$ as mathematics.
        summary.html = (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(title)}</strong></p>'
            f"{''.join(block.format_html() for block in blocks)}</div>"
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
