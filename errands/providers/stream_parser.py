"""A reply of the Messages API, folded from the bytes of its stream."""

import json
import re
from typing import Any

from pydantic_core import from_json

from errands.domain.json_codec import parse_json
from errands.domain.steps import Block

_DATA_LINE = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_STREAMED_BLOCK_TYPES = ("text", "thinking", "tool_use", "server_tool_use")
_UNBILLED_REFUSAL_CATEGORIES = (None, "cyber", "cryptanalysis", "general_harms")


class ModelReply:
    def __init__(self) -> None:
        self.request_id: str | None = None
        self.usage: dict[str, Any] = {}
        self.message_delta: dict[str, Any] = {}
        """`stop_reason`, and the fields that accompany it."""
        self.error: dict[str, Any] | None = None
        self.is_complete = False
        self._blocks: dict[int, Block] = {}
        self._fragments: dict[tuple[int, str], list[str]] = {}
        self._partial_line: list[bytes] = []

    @property
    def stop_reason(self) -> str | None:
        return self.message_delta.get("stop_reason")

    @property
    def refusal_category(self) -> str | None:
        return (self.message_delta.get("stop_details") or {}).get("category")

    @property
    def billed_usage(self) -> dict[str, Any]:
        """Its usage, unless it is one of the refusals that cost nothing before any output."""
        has_output = self._blocks or self.usage.get("output_tokens")
        return (
            {}
            if self.stop_reason == "refusal"
            and self.refusal_category in _UNBILLED_REFUSAL_CATEGORIES
            and not has_output
            else self.usage
        )

    def feed_chunk(self, chunk: bytes) -> None:
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            payloads = _DATA_LINE.findall(b"".join([*self._partial_line, lines]))
            self._partial_line.clear()
            try:
                events = from_json(b"[%s]" % b",".join(payloads))  # One parse per chunk is much faster.
            except ValueError:
                events = map(json.loads, payloads)  # Events before the malformed one may contain billed usage.
            for event in () if self.is_complete else events:
                self._apply_event(event)
                if self.is_complete:
                    break
        self._partial_line.append(rest)

    def build_blocks(self) -> list[Block]:
        """Raises ValueError if the input of a call is incomplete."""
        for (index, field), fragments in self._fragments.items():
            block, text = self._blocks[index], "".join(fragments)
            if field != "partial_json":
                block[field] = block.get(field, "") + text
            elif text.strip():
                block["input"] = parse_json(text)
        self._fragments.clear()
        return [self._blocks[index] for index in sorted(self._blocks)]

    def _apply_event(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                index, delta = event["index"], event["delta"]
                if field := _DELTA_FIELDS.get(delta["type"]):
                    self._fragments.setdefault((index, field), []).append(delta[field])
                elif delta["type"] == "signature_delta":
                    self._blocks[index]["signature"] = delta["signature"]
                elif delta["type"] == "citations_delta":
                    self._blocks[index].setdefault("citations", []).append(delta["citation"])
            case "content_block_start":
                block = event["content_block"]
                if (
                    block["type"] in _STREAMED_BLOCK_TYPES
                ):  # The API rejects some of the nulls that it sends, such as `citations`.
                    block = {name: value for name, value in block.items() if value is not None}
                if block["type"].endswith("tool_use"):
                    block.setdefault("input", {})
                self._blocks[event["index"]] = block
            case "message_start":
                self._update_usage(event["message"].get("usage"))
            case "message_delta":
                self.message_delta |= event["delta"]
                self._update_usage(event.get("usage"))
            case "message_stop":
                self.is_complete = True
            case "error":
                error, self.is_complete = event.get("error"), True
                self.error = error if error and isinstance(error, dict) else {"message": error}

    def _update_usage(self, usage: dict[str, Any] | None) -> None:
        """Counts are cumulative, so a later one replaces an earlier."""
        self.usage |= {name: count for name, count in (usage or {}).items() if count is not None}
