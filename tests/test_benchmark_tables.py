"""The benchmarks write their tables into the manual."""

import runpy
from pathlib import Path

write_tables = runpy.run_path(Path(__file__).parents[1] / "benchmarks/manual.py")["write_tables"]


def build_table(header, value, summary=""):
    return f"| {header} |\n| --- |\n| {value} |\n{summary}"


def test_tables_replace_those_with_the_same_header_in_order(tmp_path):
    def build_page(first, second):
        summary = f"\nSpeed-up: geometric mean {first}, minimum 1.\n"
        tables = build_table("a", first, summary), build_table("b", 0), build_table("a", second)
        return "\nText.\n\n".join(tables)

    (tmp_path / "page.md").write_text(build_page(1, 2))
    output = build_page(3, 4).replace("| b |", "| c |")
    assert write_tables(output, tmp_path) == ["| c |"]
    assert (tmp_path / "page.md").read_text() == build_page(3, 4)
