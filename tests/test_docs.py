"""The manual's examples run, its links resolve, and the reference matches the docstrings."""

import re
from pathlib import Path

import pytest

import jaxsample as js
from docs.build_reference import find_public_objects, render_pages

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}
# The examples of the reference are doctests.
GUIDES = [page for page, text in PAGES.items() if "```python" in text and "reference" not in page]


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_examples_run(page):
    namespace = {"__name__": Path(page).stem}
    for example in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.M | re.S):
        exec(compile(example, page, "exec"), namespace)
    assert namespace["js"] is js


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page], flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def find_missing_sections(documented_object, needs_example):
    """Return the parameters and sections that an object's docstring lacks."""
    if not documented_object.docstring:
        return ["docstring"]
    sections = {section.kind.value: section.value for section in documented_object.docstring.parsed}
    expected = {"examples"} if needs_example else set()
    if documented_object.is_function:
        expected |= {parameter.name for parameter in documented_object.parameters} - {"self", "cls"}
        expected |= set() if str(documented_object.returns) == "None" else {"returns"}
    documented_parameters = {entry.name.lstrip("*") for entry in sections.get("parameters", ())}
    return sorted(expected - sections.keys() - documented_parameters)


def test_public_docstrings_are_complete():
    missing = {}
    for label, documented_object in find_public_objects().items():
        missing[label] = find_missing_sections(documented_object, label.startswith("js."))
        bases = documented_object.mro() if documented_object.is_class else []
        for name, member in documented_object.functions.items():
            is_documented_in_base = any(name in base.members for base in bases)
            if not (is_documented_in_base or name.startswith(("_", "tree_"))):
                missing[f"{label}.{name}"] = find_missing_sections(member, needs_example=False)
    assert {label: sections for label, sections in missing.items() if sections} == {}


@pytest.mark.slow
def test_reference_is_current():
    outdated = [
        page.name for page, text in render_pages().items() if page.read_text("utf-8") != text
    ]
    assert outdated == [], "Run python docs/build_reference.py."
