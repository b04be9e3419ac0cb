"""Removing content that the Messages API has rejected from a run's messages. The trail keeps the original."""

import json
from collections.abc import Collection, Iterator, Sequence

from errands.domain.json_codec import encode_json
from errands.domain.steps import Block

THINKING_TYPES = ("thinking", "redacted_thinking")


def iterate_media(messages: Sequence[Block]) -> Iterator[tuple[str, Block]]:
    """Each image and document with its path, as the API spells it in errors: `messages.2.content.0.content.1`."""
    for index, message in enumerate(messages):
        yield from _iterate_content(message["content"], f"messages.{index}.content")


def omit_content(encoded_messages: Sequence[bytes], media_paths: Collection[str]) -> list[bytes]:
    """Replace that media with a placeholder, and remove all thinking, whose signatures cover the earlier messages."""
    messages = [json.loads(message) for message in encoded_messages]
    for index, message in enumerate(messages):
        message["content"] = _omit_blocks(message["content"], f"messages.{index}.content", media_paths)
        for block in message["content"] if media_paths else ():
            if any("document_index" in citation for citation in block.get("citations") or () if "text" in block):
                del block["citations"]  # The index may now point to another document, or to none.
    return [encode_json(message) for message in messages]


def _omit_blocks(blocks: list[Block], path: str, media_paths: Collection[str]) -> list[Block]:
    """Placeholders come last, so that the goal remains the first text of its message."""
    kept_blocks, placeholders = [], []
    for index, block in enumerate(blocks):
        if f"{path}.{index}" in media_paths and _get_fetched_document(block):
            error = {"type": "web_fetch_tool_result_error", "error_code": "unsupported_content_type"}
            kept_blocks.append(block | {"content": error})
        elif f"{path}.{index}" in media_paths:
            text = f"[One {block['type']} was omitted here, because the model's API rejected the request with it.]"
            placeholders.append({"type": "text", "text": text})
        elif block["type"] == "tool_result" and isinstance(block["content"], list):
            kept_blocks.append(
                block | {"content": _omit_blocks(block["content"], f"{path}.{index}.content", media_paths)}
            )
        elif block["type"] not in THINKING_TYPES:
            kept_blocks.append(block)
    return kept_blocks + placeholders


def _iterate_content(content: str | list[Block], path: str) -> Iterator[tuple[str, Block]]:
    for index, block in enumerate(() if isinstance(content, str) else content):
        if block["type"] in ("image", "document"):
            yield f"{path}.{index}", block
        elif block["type"] == "tool_result":
            yield from _iterate_content(block["content"], f"{path}.{index}.content")
        elif document := _get_fetched_document(block):
            yield f"{path}.{index}", document


def _get_fetched_document(block: Block) -> Block | None:
    match block:
        case {"type": "web_fetch_tool_result", "content": {"content": {"type": "document", "source": _} as document}}:
            return dict(document)
    return None
