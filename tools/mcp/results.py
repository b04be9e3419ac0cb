"""Converts the result of an MCP call to an observation in which each piece of data occurs once."""

import base64
import json
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from errands.domain.json_codec import encode_json, to_text
from errands.errors import ToolError
from errands.toolkit.attachment import Attachment

_REPEAT_MARKER = "[same as above]"
_MIN_REPLACED_LENGTH = 64


def convert_result(result: dict[str, Any]) -> str | list[str | Attachment]:
    """Takes the result as the server sent it, so any field may be missing or have the wrong type."""
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    parts = [_convert_block(block) for block in blocks]
    if (structured := result.get("structuredContent")) is not None:
        index = _ContentIndex(blocks, parts)
        if not index.contains_result(structured):
            parts.append(encode_json(index.replace_repeats(structured)).decode())
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.get("isError"):
        raise ToolError(text.strip() or "The tool failed.")
    return parts if any(isinstance(part, Attachment) for part in parts) else text


def _convert_block(block: Any) -> str | Attachment:
    match block:
        case {"type": "text", "text": text} | {"type": "resource", "resource": {"text": text}}:
            return to_text(text)
        case {"type": "resource", "resource": {"blob": str(data), "mimeType": str(media_type)}} if re.match(
            r"text/|application/(json|xml)", media_type
        ):
            with suppress(ValueError):
                return base64.b64decode(data).decode(errors="replace")
            return f"[{media_type} was omitted: its base64 is invalid]"
        case {"type": "image", "data": str(data)} | {"type": "resource", "resource": {"blob": str(data)}}:
            try:
                return Attachment(base64.b64decode(data))
            except ValueError as error:
                source = block if block["type"] == "image" else block["resource"]
                return f"[{source.get('mimeType') or 'A file'} was omitted: {error}]"
        case {"type": "resource_link", "uri": uri}:
            return f"[{block.get('name', '')}]({uri}) {block.get('description') or ''}".strip()
        case {"type": "audio"}:
            return "[Content of type audio was omitted.]"
    return to_text(block)


class _ContentIndex:
    """The JSON values that a result's content blocks already express."""

    def __init__(self, blocks: list[Any], parts: list[str | Attachment]) -> None:
        self._values_by_block = [_list_block_values(block, part) for block, part in zip(blocks, parts, strict=True)]
        self._values = {*values for values in self._values_by_block}
        if len(texts := [part for part in parts if isinstance(part, str)]) > 1:
            self._values |= {"\n".join(texts), "".join(texts)}

    def contains_result(self, structured: Any) -> bool:
        """Either side may wrap the data in an object with one key, such as `result` or `content`."""
        frozen = _freeze_value(structured)
        return (
            self._contains_value(frozen)
            or self._contains_value(_unwrap_single_key(frozen))
            or any(_unwrap_single_key(value) == frozen for value in self._values)
        )

    def replace_repeats(self, value: Any) -> Any:
        """Replace each long value that the content has with a marker, and keep the keys and all other values."""
        if self._contains_value(_freeze_value(value)) and len(to_text(value)) >= _MIN_REPLACED_LENGTH:
            return _REPEAT_MARKER
        if isinstance(value, dict):
            return {key: self.replace_repeats(item) for key, item in value.items()}
        return [self.replace_repeats(item) for item in value] if isinstance(value, list) else value

    def _contains_value(self, value: Hashable) -> bool:
        if value in self._values:
            return True
        if not (isinstance(value, tuple) and value and value[0] in self._values):
            return False
        remaining_blocks = iter(self._values_by_block)  # A list may be sent as one block per item, in order.
        return all(any(item in values for values in remaining_blocks) for item in value)


def _list_block_values(block: Any, part: str | Attachment) -> set[Hashable]:
    values = {_freeze_value(block)}
    match block:
        case {"type": "image" | "audio", "data": str(data)} | {"type": "resource", "resource": {"blob": str(data)}}:
            values.add(data)
    if isinstance(part, str):
        values.add(part)
        with suppress(ValueError, RecursionError):
            return values | {_freeze_value(json.loads(part))}
        if match := re.search(r"(?m)(?:^|: )(?=[\[{])", part):  # JSON after a summary, or in a code fence.
            with suppress(ValueError, RecursionError):
                values.add(_freeze_value(json.JSONDecoder().raw_decode(part, match.end())[0]))
    return values


def _freeze_value(value: Any) -> Hashable:
    """A hashable form with JSON's equality: key order is ignored, 1 equals 1.0, and `true` does not equal 1."""
    if isinstance(value, dict):
        return frozendict({key: _freeze_value(item) for key, item in value.items()})
    if isinstance(value, list):
        return tuple(map(_freeze_value, value))
    return encode_json(value) if isinstance(value, bool) else value


def _unwrap_single_key(value: Hashable) -> Hashable:
    return next(iter(value.values())) if isinstance(value, frozendict) and len(value) == 1 else value
