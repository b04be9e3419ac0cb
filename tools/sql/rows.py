"""Formats a query's result as CSV for the model, within QueryLimits."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from errands.observability.secrets import mask_secrets

FORMAT_DESCRIPTION = (
    'Unquoted NULL is a null. A quoted value is always text, so "NULL", "" and "12" are strings. '
    "Unquoted \\x starts bytes in hex. Unquoted [cut] follows a truncated value."
)

# Text that would otherwise read as a null, a boolean, a number, bytes, the row count, a marker or a delimiter.
_AMBIGUOUS_TEXT = re.compile(
    r'\A(?:|null|true|false|[+-]?(?:nan|inf|infinity|[\d.]++(?:e[+-]?\d++)?))\Z|\A(?:\\x|[( ])| \Z|\[cut\]|[,"]',
    re.IGNORECASE,
)


@dataclass(frozen=True)
class QueryLimits:
    max_rows: int
    max_chars: int
    timeout: float
    max_connections: int


@dataclass(frozen=True)
class UnquotedValue:
    """A number, a boolean or bytes that the database has already formatted."""

    text: str

    def __str__(self) -> str:
        return self.text


class ResultFormatter:
    def __init__(self, columns: Sequence[str], limits: QueryLimits) -> None:
        self._remaining_chars = limits.max_chars - 200  # Reserved for the row count.
        self.max_value_chars = max(20, self._remaining_chars // 2 // len(columns))
        """A longer value is truncated, so that one row always fits in `max_chars`."""
        self._max_rows = limits.max_rows
        self._lines = [",".join(map(_format_text, columns))]
        self._remaining_chars -= len(self._lines[0]) + 1
        self._exceeded_limit = ""

    def add_row(self, row: Iterable[object]) -> bool:
        """Append `row`, or return False if it would exceed `max_rows` or `max_chars`."""
        line = ",".join(map(self._format_value, row))
        self._remaining_chars -= len(line) + 1
        if len(self._lines) > self._max_rows:
            self._exceeded_limit = f"the limit of {self._max_rows} rows"
        elif self._remaining_chars < 0:
            self._exceeded_limit = "the size limit"
        else:
            self._lines.append(line)
        return not self._exceeded_limit

    def _format_value(self, value: object) -> str:
        if value is None:
            return "NULL"
        text = f"\\x{value[: self.max_value_chars].hex()}" if isinstance(value, bytes) else str(value)
        prefix = text[: self.max_value_chars]
        formatted = _format_text(prefix) if isinstance(value, str) else prefix
        return formatted if prefix == text else f"{formatted} [cut]"

    def __str__(self) -> str:
        row_count = len(self._lines) - 1
        truncation_note = f" shown; truncated at {self._exceeded_limit}" if self._exceeded_limit else ""
        return "\n".join([*self._lines, f"({row_count} row{'' if row_count == 1 else 's'}{truncation_note})"])


def _format_text(text: str) -> str:
    """The `csv` module cannot quote selected fields, so it writes a null and the string 'NULL' identically."""
    text = mask_secrets(text)  # A secret would no longer match once its quotes are doubled.
    if text.isprintable() and not _AMBIGUOUS_TEXT.search(text):
        return text
    return '"' + text.replace('"', '""') + '"'
