"""Replace the generated sections of docs/performance.md."""

from pathlib import Path

PAGE_PATH = Path(__file__).parent.parent / "docs" / "performance.md"


def split_at_section(platform: str) -> tuple[str, str]:
    """Return the page up to the end of `platform`'s begin marker, and from its end marker.

    Raises:
        ValueError: If the page does not have exactly one pair of markers for `platform`.
    """
    begin, end = f"<!-- begin {platform} results -->", f"<!-- end {platform} results -->"
    text = PAGE_PATH.read_text(encoding="utf-8")
    if text.count(begin) != 1 or text.count(end) != 1 or text.index(end) < text.index(begin):
        raise ValueError(f"--write-docs needs one {begin} followed by one {end} in {PAGE_PATH}.")
    return text[: text.index(begin) + len(begin)], text[text.index(end) :]


def write_section(platform: str, markdown: str) -> None:
    """Replace the text between `platform`'s markers with `markdown`."""
    prefix, suffix = split_at_section(platform)
    PAGE_PATH.write_text(f"{prefix}\n\n{markdown}\n\n{suffix}", encoding="utf-8")
