"""Finding the fenced examples in the README and the docs."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Example(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    code: str

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"


def examples_in(page):
    fences = (
        token
        for token in MarkdownIt().parse(page.read_text(encoding="utf-8"))
        if token.type == "fence"
    )
    return [
        Example(page, fence.map[0] + 1, fence.info.strip() or "sh", fence.content)
        for fence in fences
    ]


def file_name_of(example):
    """Of a file that an example shows: the nearest name on the page that has its language for a
    suffix.
    """
    lines = example.page.read_text(encoding="utf-8").splitlines()
    for _, line in sorted(enumerate(lines), key=lambda pair: abs(pair[0] - example.line)):
        if found := re.search(rf"[\w-]+\.{example.language}\b", line):
            return found[0]
    return None
