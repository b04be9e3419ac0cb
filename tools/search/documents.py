"""Finds the text and Markdown files in a directory, and splits each into passages."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import chardet
import structlog

DOCUMENT_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".text", ".txt")
MAX_DOCUMENT_BYTES = 20_000_000
PASSAGE_CHARS = 1_000

FileVersion = tuple[int, int, int]

# Up to PASSAGE_CHARS characters. The preferred boundary is a paragraph, then a sentence or line, then a word.
_PASSAGE = re.compile(
    rf"(?s)(?=\S)(?:.{{1,{PASSAGE_CHARS}}}\Z"
    + "".join(rf"|.{{200,{PASSAGE_CHARS}}}(?={end})" for end in (r"\n\s*\n", r"(?<=[.!?])\s|\n", r"\s", ""))
    + ")"
)
_CODE_OR_HEADING = re.compile(r"(?m)^```(?s:.*?)^```|^(#{1,6}) .{1,200}$")

log = structlog.get_logger()


def find_documents(directory: Path, prefix: str = "") -> Iterator[tuple[str, FileVersion]]:
    """Yield each document's relative path, with a version that changes when the file does. Skips hidden files."""
    with suppress(OSError), os.scandir(directory / prefix) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            with suppress(OSError):  # The file was deleted during the scan, or is a broken symlink.
                if entry.is_dir(follow_symlinks=False):
                    yield from find_documents(directory, f"{prefix}{entry.name}/")
                elif entry.name.lower().endswith(DOCUMENT_SUFFIXES) and stat.S_ISREG(
                    (file_stat := entry.stat()).st_mode
                ):
                    # Unlike mtime, ctime is not preserved by `cp -p` or `rsync`.
                    yield prefix + entry.name, (file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns)


def read_passages(directory: Path, name: str) -> list[str]:
    """Split a document into passages, each prefixed with its headings. An unreadable document has none."""
    try:
        text = _read_document(directory, name)
    except (OSError, ValueError, LookupError) as error:
        log.warning("document skipped", file=name, reason=str(error))
        return []
    return [
        "\n".join([*headings, passage]).rstrip()
        for headings, body in _split_sections("\n".join(text.splitlines()))
        for passage in _PASSAGE.findall(body) or [""]
    ]


def _read_document(directory: Path, name: str) -> str:
    path = Path(os.path.realpath(directory / name))
    if not path.is_relative_to(os.path.realpath(directory)):
        raise ValueError(f"the symlink's target is outside {directory}")
    if (size := path.stat().st_size) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"the file has {size:,} bytes; the limit is {MAX_DOCUMENT_BYTES:,}")
    data = path.read_bytes()
    if not (encoding := chardet.detect(data, max_bytes=MAX_DOCUMENT_BYTES)["encoding"]):
        raise ValueError("the file has no detectable text encoding")
    return data.decode(encoding, errors="replace")


def _split_sections(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield each section's headings and body. Skips an empty section whose subsections repeat its heading."""
    headings: list[str] = []
    start = 0
    for match in _CODE_OR_HEADING.finditer(text):
        if level := match[1]:
            parent_headings = [heading for heading in headings if not heading.startswith(level)]
            if (body := text[start : match.start()]).strip() or parent_headings != headings:
                yield headings, body
            headings, start = [*parent_headings, match[0]], match.end()
    if headings or text.strip():
        yield headings, text[start:]
