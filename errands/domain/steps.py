"""A step as it is stored."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from errands.domain.events import Event, decode_event, encode_event
from errands.domain.json_codec import encode_json, sanitize_text
from errands.domain.types import StepKind

Block = dict[str, Any]
"""A content block of the Messages API."""


@dataclass(slots=True)
class StepRecord:
    """The body of a goal, thought, action or observation is its block, exactly as it is sent to the model."""

    kind: StepKind
    body: bytes | None
    """JSON; None once redacted."""
    tool_use_id: str | None = None
    tool: str | None = None
    is_error: bool | None = None
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    # `extend_chain` sets these five.
    seq: int = 0
    turn: int = 0
    salt: bytes | None = None
    digest: bytes = b""
    hash: bytes = b""
    _data: Block | None = field(default=None, repr=False, compare=False)
    _event: Event | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_data(cls, kind: StepKind, data: Block, tool_use_id: str | None = None, tool: str | None = None) -> Self:
        is_error = bool(data.get("is_error")) if kind == "observation" else None
        tool_use_id, tool = tool_use_id and sanitize_text(tool_use_id), tool and sanitize_text(tool)
        return cls(kind, encode_json(data), tool_use_id, tool, is_error, _data=data)

    @property
    def data(self) -> Block:
        """The parsed body. Empty if it was redacted, or corrupted in the database."""
        if self._data is None:
            try:
                self._data = json.loads(self.body or b"{}") | {}
            except ValueError, TypeError, RecursionError:
                self._data = {}
        return self._data

    @property
    def event(self) -> Event | None:
        """None for other kinds of step, and for a redacted, malformed or unknown event."""
        if self._event is None and self.kind == "event":
            self._event = decode_event(self.data)
        return self._event

    @property
    def content(self) -> Any:
        """The part of the body that the API shows."""
        match self.kind, self.data:
            case "goal" | "thought", {"type": "text", "text": content} | {"type": "thinking", "thinking": content}:
                return content
            case "thought", {"type": "redacted_thinking"}:
                return ""
            case ("action", {"input": content}) | ("observation", {"content": content}):
                return content
            case "answer", {"blocks": blocks}:
                return "".join(block["text"] for block in blocks)
            case "goal" | "answer", _:
                return None
        return self.data or None


def build_event_step(event: Event, action: StepRecord | None = None) -> StepRecord:
    """`action` is that of the call that the event refers to, if any."""
    data = encode_event(event)
    tool_use_id, tool = (action.tool_use_id, action.tool) if action else (None, None)
    return StepRecord("event", encode_json(data), tool_use_id, tool, _data=data, _event=event)


def build_observation(action: StepRecord, content: str | list[Block], is_error: bool = False) -> StepRecord:
    if not (content.strip() if isinstance(content, str) else content):
        content = "(no output)"  # The API rejects blank content.
    block: Block = {"type": "tool_result", "tool_use_id": action.data["id"], "content": content}
    if is_error:
        block["is_error"] = True
    return StepRecord.from_data("observation", block, action.tool_use_id, action.tool)
