"""Terminal output. Control characters in untrusted text are escaped, so that the terminal does not interpret them."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

from cyclopts import Parameter
lazy from pydantic_core import to_jsonable_python
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
JsonFlag = Annotated[Flag, Parameter(help="Print JSON.")]
_UNLIMITED_WIDTH = 2**31
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def escape_json_controls(line: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def print_diagnostic(text: str) -> None:
    """Print a diagnostic to stderr. Stdout is reserved for the command's result."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=to_jsonable_python))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print one line per row. Cells are never wrapped or truncated, so that ids stay intact in a pipe."""
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for title in header:
        table.add_column(Text(_format_cell(title)), no_wrap=True)
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))  # Rich would parse a `str` as markup.
    # With TERM=dumb, Rich ignores `width` unless `height` is also set.
    console = Console(width=_UNLIMITED_WIDTH, height=1, force_terminal=sys.stdout.isatty())
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def _format_cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%F %R}"
    return " ".join(escape_controls("" if value is None else str(value)).split())


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}..."
