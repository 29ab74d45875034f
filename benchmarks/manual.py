"""Write the tables that a benchmark has printed into the manual."""

import re
from collections import defaultdict
from pathlib import Path

MANUAL_DIRECTORY = Path(__file__).parents[1] / "docs"
# A table's header, its other rows, and any summary of its speed-ups.
TABLE_PATTERN = re.compile(r"^(\|.*\n)((?:\|.*\n)+)(\n.*: geometric mean .*\n)*", re.MULTILINE)


def write_tables(output, directory=MANUAL_DIRECTORY):
    """Replace each table of the manual by the one in `output` that has the same header.

    Tables that share a header are matched in order. Return the headers that no page has.
    """
    tables = defaultdict(list)
    for match in TABLE_PATTERN.finditer(output):
        tables[match[1]].append(match[0])

    def replace_table(match):
        return tables[match[1]].pop(0) if tables[match[1]] else match[0]

    for page in sorted(directory.glob("*.md")):
        text = page.read_text("utf-8")
        if (updated := TABLE_PATTERN.sub(replace_table, text)) != text:
            page.write_text(updated, "utf-8")
    return [header.strip() for header, remaining in tables.items() if remaining]
