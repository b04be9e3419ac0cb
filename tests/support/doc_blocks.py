"""The fenced code blocks of the README and of docs/."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    page: Path
    line: int
    language: str
    code: str

    @property
    def file_name(self):
        """The file name in the first line's comment, if the block is a module that the page's other blocks import."""
        match = re.match(r"# (\w+\.py)\b", self.code)
        return match and match[1]

    def __str__(self):
        return f"{self.page.name}:{self.line}"


CODE_BLOCKS = [
    CodeBlock(page, match.string.count("\n", 0, match.start()) + 1, *match.groups())
    for page in PAGES
    for match in FENCED_BLOCK_PATTERN.finditer(page.read_text())
]


def parametrize_blocks(language, pattern=""):
    blocks = [
        block for block in CODE_BLOCKS if block.language == language and re.search(pattern, block.code, re.MULTILINE)
    ]
    assert blocks
    return pytest.mark.parametrize("block", blocks, ids=str)


def write_page_files(page, directory):
    """Write the modules and the first config of `page` to `directory`."""
    for block in reversed([block for block in CODE_BLOCKS if block.page == page]):
        if name := "errands.toml" if block.language == "toml" else block.file_name:
            (directory / name).write_text(block.code)
    return directory
