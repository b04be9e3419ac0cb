"""The Jinja environment, with its filters and globals."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from errands.domain.event_descriptions import describe_event
from errands.domain.json_codec import to_text
from errands.domain.types import Reason, State
from errands.services import cancellation, decisions, operations, redaction, redrive

# Control, zero-width and bidirectional formatting characters.
_INVISIBLE_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u2028-\u202e\u2060-\u206f\u3164"
    r"\ud800-\udfff\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e01ef]"
)


def render_template(template_name: str, **variables: Any) -> str:
    return _environment.get_template(template_name).render(variables)


def build_url(path: str, query: Mapping[str, Any] | None = None, /, **overrides: Any) -> str:
    """Omits the parameters whose value is None."""
    parameters = {name: value for name, value in {**(query or {}), **overrides}.items() if value is not None}
    return quote(path) + (f"?{urlencode(parameters)}" if parameters else "")


def format_content(content: Any) -> str:
    """A step's content as text. An image or a document is replaced by its media type."""
    match content:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "document" as block_type, "source": dict(source)}:
            return f"[{source.get('media_type', block_type)}]"
        case list():
            return "\n".join(map(format_content, content))
    return to_text(content)


def format_arguments(tool_input: Any) -> str:
    """One argument per line. Strings are not JSON-escaped, so that code and queries stay legible."""
    if not isinstance(tool_input, dict):
        return to_text(tool_input)
    return "\n".join(f"{name}: {to_text(value)}" for name, value in tool_input.items())


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    for unit_seconds, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:,.0f} s"


def format_relative_time(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    if abs(seconds) < 10:
        return "just now" if seconds >= 0 else "soon"
    return f"{format_duration(seconds)} ago" if seconds > 0 else f"in {format_duration(-seconds)}"


def _escape_invisible_characters(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _INVISIBLE_CHARACTERS.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", value.replace("\r\n", "\n"))


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_escape_invisible_characters,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {
    "build_url": build_url,
    "describe_event": describe_event,
    "STATES": get_args(State),
    "REASONS": get_args(Reason),
    # A template passes a service to `request.can_call`, so that it shows only the forms that the key can submit.
    "cancellation": cancellation,
    "decisions": decisions,
    "operations": operations,
    "redaction": redaction,
    "redrive": redrive,
}
_environment.filters |= {
    "capitalize_sentence": lambda text: re.sub(r"^[a-z](?=[a-z]* )", lambda match: match[0].upper(), str(text)),
    "format_arguments": format_arguments,
    "format_content": format_content,
    "format_count": format_count,
    "format_duration": format_duration,
    "format_json": lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    "format_number": lambda value: f"{value:,.10g}",
    "format_relative_time": format_relative_time,
    "format_usd": lambda cost: f"${cost:,.4f}" if 0 < cost < 1 else f"${cost:,.2f}",
    "to_text": to_text,
    "truncate_text": lambda text, max_chars: text if len(text) <= max_chars else f"{text[:max_chars]}…",
}
