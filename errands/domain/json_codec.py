"""JSON as Postgres and the Messages API accept it."""

import json
from typing import Any

from pydantic_core import to_json

MAX_DEPTH = 64
_DEPTH_ERROR = f"JSON may be nested {MAX_DEPTH} deep at most"


def encode_json(value: Any) -> bytes:
    """Compact UTF-8. A NUL is escaped and kept; a lone surrogate, which both would reject, becomes `?`."""
    try:
        return to_json(value)
    except ValueError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def parse_json(text: str | bytes) -> Any:
    """Parse JSON from a user or a model. Raises ValueError if the value could not be stored or forwarded."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_DEPTH_ERROR) from None
    if violation := _find_violation(value):
        keys = (
            (key for key, item in value.items() if _find_violation([item]) == violation) if type(value) is dict else ()
        )
        raise ValueError(next((f"{violation}, in {key[:100]!r}" for key in keys), violation))
    return value


def _find_violation(value: Any) -> str | None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(type(item) is float and item - item != 0 for item in level):
            return "a JSON number must be finite"
        nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not nested:
            return None
        level = [*items for items in nested]
    return _DEPTH_ERROR


def sanitize_text(text: str) -> str:
    """Text for a plain column, which can hold neither a NUL nor a lone surrogate."""
    return text.encode(errors="replace").decode().replace("\0", "?")


def to_text(value: Any) -> str:
    """Strings are returned unchanged, and other values as JSON."""
    return value if isinstance(value, str) else encode_json(value).decode()
