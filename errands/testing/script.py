"""The argument and return types of a script."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

Json = dict[str, Any]
Fault = Literal["eof", "drop", "stall", "pings", "error", "overlap"]

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@dataclass
class Request:
    """One request to the model."""

    body: Json
    headers: Mapping[str, str] = field(repr=False)
    at: float
    """The arrival time, from `time.monotonic()`."""
    attempt: int = 0
    """The number of earlier requests with the same goal and turn."""

    @property
    def goal(self) -> str:
        """The first text block of the first user message."""
        return next((block["text"] for block in self._get_user_blocks(0) if block["type"] == "text"), "")

    @property
    def turn(self) -> int:
        """The number of assistant messages in the request."""
        return sum(message["role"] == "assistant" for message in self.body["messages"])

    @property
    def results(self) -> list[Json]:
        """The `tool_result` blocks of the last user message."""
        return [block for block in self._get_user_blocks(-1) if block["type"] == "tool_result"]

    @property
    def text(self) -> str:
        """The text blocks of the last user message, joined with newlines."""
        return "\n".join(block["text"] for block in self._get_user_blocks(-1) if block["type"] == "text")

    def _get_user_blocks(self, index: int) -> list[Json]:
        contents = [message["content"] for message in self.body["messages"] if message["role"] == "user"]
        return as_blocks(contents[index]) if contents else []


class Reply:
    """A message from the model.

    Args:
        blocks: Content blocks; a str is a text block.
        stop_reason: By default `tool_use` if there is a call, else `end_turn`.
        delay: Seconds to sleep after `message_start`.
        usage: Replaces fields of the default usage, which counts four bytes as a token.
        chunk: The number of characters in each delta.
        fault: `eof` ends the stream cleanly with only `message_stop` missing. Halfway through the content, `drop`
            closes the connection, `stall` stops sending, `pings` sends only ping events, and `error` sends an
            `overloaded_error` event. `overlap` is a complete reply as some gateways send it: overlapping blocks, no
            `input` in a call's start, no request id and no cache counts.
        delta: Additional fields for the delta of `message_delta`, such as `stop_details` or `container`.
    """

    def __init__(
        self,
        *blocks: Json | str,
        stop_reason: str | None = None,
        delay: float = 0.0,
        usage: Json | None = None,
        chunk: int = 16,
        fault: Fault | None = None,
        delta: Json | None = None,
    ) -> None:
        if fault is not None and fault not in get_args(Fault):
            raise ValueError(f"fault must be one of {', '.join(get_args(Fault))}, not {fault!r}")
        self.blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
        has_calls = any(block["type"] == "tool_use" for block in self.blocks)
        self.stop_reason = stop_reason or ("tool_use" if has_calls else "end_turn")
        self.delay = delay
        self.usage = usage or {}
        self.chunk = chunk
        self.fault = fault
        self.delta = delta or {}


@dataclass(frozen=True)
class Error:
    """An error response. `type` defaults to the API's error type for `status`.

    `code`, `paths` and `max_side_length_pixels` go in `details`. A path is the position of a rejected block, such as
    `messages.0.content.1`, or `messages.2.content.0.content.1` in a `tool_result`.
    """

    status: int
    type: str | None = None
    message: str = "A scripted error"
    _: KW_ONLY
    code: str | None = None
    paths: Sequence[str] | None = None
    max_side_length_pixels: int | None = None
    retry_after: float | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> Json:
        default_type = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        error: Json = {"type": self.type or default_type, "message": self.message}
        fields = {"error_code": self.code, "paths": self.paths, "max_side_length_pixels": self.max_side_length_pixels}
        if details := {name: value for name, value in fields.items() if value is not None}:
            error["details"] = details
        return {"type": "error", "error": error}


ScriptResult = Reply | Error | str
Script = Callable[[Request], ScriptResult | Awaitable[ScriptResult]] | Sequence[ScriptResult]
"""A function of the request, or one result per turn, of which the last repeats. A str is a final text reply."""


def thinking(text: str) -> Json:
    """Build a thinking block. It is signed when it is served."""
    return {"type": "thinking", "thinking": text}


def call(name: str, input: Json | str | None = None, id: str | None = None) -> Json:
    """Build a `tool_use` block. Without `id`, each response gets a new id. A str `input` is streamed unvalidated."""
    return {"type": "tool_use", "name": name, "input": {} if input is None else input} | ({"id": id} if id else {})
