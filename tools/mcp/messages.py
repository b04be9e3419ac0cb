"""Keeps one malformed value from invalidating a whole MCP message, which the SDK parses and validates as a unit."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from errands.domain.json_codec import encode_json
from errands.errors import UnknownOutcome

UNVALIDATED_KEY = "errands/unvalidated"
"""The `_meta` key under which a tool's declaration or a call's result passes through the SDK."""

_MAX_DEPTH = 100


def repair_json(data: bytes) -> bytes:
    """Replace invalid UTF-8, lone surrogates and very deep values. Data that is not JSON is returned unchanged."""
    with suppress(ValueError):
        from_json(data)
        return data
    with suppress(ValueError, RecursionError):
        return encode_json(_limit_depth(json.loads(data.decode(errors="replace"), strict=False), _MAX_DEPTH))
    return data


def _limit_depth(value: Any, depth: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "[Omitted: nested too deeply.]"
    if isinstance(value, dict):
        return {key: _limit_depth(item, depth - 1) for key, item in value.items()}
    return [_limit_depth(item, depth - 1) for item in value]


async def defer_validation(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Client middleware that gives the SDK a minimal valid result, with the original under UNVALIDATED_KEY."""
    try:
        result = await call_next(message)
    except Exception as error:
        if message.params and "requestState" in message.params:  # An earlier round of this call has already run.
            raise UnknownOutcome(f"The MCP call failed after it had started: {error}") from error
        raise
    if message.method == "tools/list" and isinstance(tools := result.get("tools"), list):
        named_tools = [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
        return result | {"tools": [_wrap_declaration(tool) for tool in named_tools]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return {"resultType": "complete", "content": [], "_meta": {UNVALIDATED_KEY: result}}
    return result


def _wrap_declaration(declaration: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object"}
    match declaration:
        case {"inputSchema": {"properties": dict(properties)}}:  # The SDK reads `x-mcp-header` from these.
            schema["properties"] = {name: value for name, value in properties.items() if isinstance(value, dict)}
    return {"name": declaration["name"], "inputSchema": schema, "_meta": {UNVALIDATED_KEY: declaration}}
