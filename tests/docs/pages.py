"""The README and the pages of the manual, as lists of fenced blocks.

Two HTML comments, on the line above a fence, say what a block is:

    <!-- not run: needs a GPU -->    it is only parsed
    <!-- file: plan.yaml -->         it is that file, or an excerpt of it if the repository has it
"""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>not run|file): (?P<value>.+?) -->\n)?"
    r" *```(?P<language>\w*)\n(?P<text>(?s:.*?))^ *```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str
    runs: bool
    file: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_excerpt(self):
        return self.file is not None and (ROOT / self.file).exists()


def blocks(page):
    text = page.read_text("utf-8")
    return [
        Block(
            page,
            line=text.count("\n", 0, found.start("text")) + 1,
            language=found["language"],
            text=dedent(found["text"]),
            runs=found["mark"] is None,
            file=found["value"] if found["mark"] == "file" else None,
        )
        for found in _BLOCK.finditer(text)
    ]
