"""The examples in the README and the manual run, and print the documented output."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.finditer(text):
        language, source = example.groups()
        line_number = text.count("\n", 0, example.start(2))
        if language == "python":
            # The blank lines make a traceback point at the right line of the page.
            exec(compile("\n" * line_number + source, str(page), "exec"), namespace)
            continue
        session = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), line_number)
        session.globs, report = namespace, []
        runner = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS)
        if runner.run(session, out=report.append, clear_globs=False).failed:
            pytest.fail("".join(report), pytrace=False)


def test_the_readme_and_the_index_list_every_page():
    readme, index = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/index.md"))
    for page in PAGES[1:]:
        if page.stem != "index":
            assert f"(docs/{page.name})" in readme
            assert page.stem in index.splitlines()
