"""Serialization of a scripted reply, as one JSON message or as server-sent events."""

import json
from secrets import token_hex
from typing import Any

from errands.testing.rules import History
from errands.testing.script import Json, Reply

# Escaped to ASCII, so that a script can send a lone surrogate.
encode_json = json.JSONEncoder(separators=(",", ":")).encode


def format_event(type: str, **fields: Any) -> str:
    return f"event: {type}\ndata: {encode_json({'type': type, **fields})}\n\n"


PING_EVENT = format_event("ping")


def estimate_tokens(byte_count: int) -> int:
    return byte_count // 4 + 1


def build_message(reply: Reply, history: History | None, model: str, input_tokens: int) -> Json:
    content = [_add_id_or_signature(block, history) for block in reply.blocks]
    usage = {"input_tokens": input_tokens, "output_tokens": estimate_tokens(len(encode_json(content)))}
    if reply.fault != "overlap":
        usage |= {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {
        "id": f"msg_{token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "usage": usage | reply.usage,
        **_build_stop_fields(reply),
    }


def format_stream(message: Json, reply: Reply) -> tuple[str, str]:
    """Return the events sent before `reply.delay` and those sent after it, truncated according to `reply.fault`."""
    usage = message["usage"]
    start_message: Json = (
        message | dict.fromkeys(_build_stop_fields(reply)) | {"content": [], "usage": usage | {"output_tokens": 1}}
    )
    start_events = format_event("message_start", message=start_message) + PING_EVENT
    events_by_block = [_format_block_events(index, block, reply) for index, block in enumerate(message["content"])]
    if reply.fault == "overlap":
        events = [*block_events[:-1] for block_events in events_by_block]
        events += [block_events[-1] for block_events in events_by_block]
    else:
        events = [*block_events for block_events in events_by_block]
    if reply.fault in ("drop", "stall", "pings", "error"):
        del events[len(events) // 2 :]
    else:
        total_usage = {name: count for name, count in usage.items() if name != "cache_creation"}
        events.append(format_event("message_delta", delta=_build_stop_fields(reply), usage=total_usage))
    if reply.fault == "error":
        events.append(format_event("error", error={"type": "overloaded_error", "message": "Overloaded"}))
    elif reply.fault in (None, "overlap"):
        events.append(format_event("message_stop"))
    return start_events, "".join(events)


def _add_id_or_signature(block: Json, history: History | None) -> Json:
    if block["type"] == "tool_use" and "id" not in block:
        return block | {"id": f"toolu_{token_hex(12)}"}
    if block["type"] == "thinking" and "signature" not in block:
        return block | {"signature": history.sign_thinking(block["thinking"]) if history else "unchecked"}
    return block


def _build_stop_fields(reply: Reply) -> Json:
    return {"stop_reason": reply.stop_reason, "stop_sequence": None} | reply.delta


def _format_block_events(index: int, block: Json, reply: Reply) -> list[str]:
    def split_into_deltas(type: str, field: str, text: str) -> list[Json]:
        return [
            {"type": type, field: text[offset : offset + reply.chunk]} for offset in range(0, len(text), reply.chunk)
        ]

    start_block, deltas = block.copy(), []
    match block["type"]:
        case "text":
            start_block["text"] = ""
            if block.get("citations"):
                start_block["citations"] = []
                deltas = [{"type": "citations_delta", "citation": citation} for citation in block["citations"]]
            deltas += split_into_deltas("text_delta", "text", block["text"])
        case "thinking":
            start_block |= {"thinking": "", "signature": ""}
            deltas = split_into_deltas("thinking_delta", "thinking", block["thinking"])
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        case "tool_use" | "server_tool_use":
            input = start_block.pop("input")
            if reply.fault != "overlap":
                start_block["input"] = {}
            deltas = [{"type": "input_json_delta", "partial_json": ""}]
            if input != {}:
                text = input if isinstance(input, str) else json.dumps(input, ensure_ascii=False)
                deltas += split_into_deltas("input_json_delta", "partial_json", text)
    return [
        format_event("content_block_start", index=index, content_block=start_block),
        *(format_event("content_block_delta", index=index, delta=delta) for delta in deltas),
        format_event("content_block_stop", index=index),
    ]
