"""The configs, commands and links in the README and in docs/ are valid."""

import re
import shlex
import uuid

import pytest

from errands import cli
from errands.config.file import load_config
from support.doc_blocks import (
    FENCED_BLOCK_PATTERN,
    PAGES,
    parametrize_blocks,
    write_page_files,
)

PLACEHOLDERS = {"RUN_ID": str(uuid.UUID(int=1)), "REASON": "max_turns"}


@parametrize_blocks("toml")
def test_toml_example_is_a_valid_config(block, tmp_path, monkeypatch):
    directory = write_page_files(block.page, tmp_path)
    (directory / "errands.toml").write_text(block.code)
    monkeypatch.chdir(directory)

    assert load_config().model_fields_set


@parametrize_blocks("sh", pattern=r"(^|api |\.py )errands ")
def test_documented_commands_parse(block):
    for line in block.code.replace("\\\n", " ").splitlines():
        if match := re.match(r"(?:docker compose exec api |python3 tasks\.py )?errands ([^>|]*)", line):
            arguments = [PLACEHOLDERS.get(argument, argument) for argument in shlex.split(match[1], comments=True)]
            cli.build_app().parse_args(arguments, exit_on_error=False)


def read_prose(page):
    return FENCED_BLOCK_PATTERN.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def is_valid_link(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    assert [
        link for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)) if not is_valid_link(link)
    ] == []
