"""Converting a complete reply into the steps of a turn."""

import itertools
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from errands.domain.json_codec import encode_json, parse_json
from errands.domain.omission import THINKING_TYPES
from errands.domain.run_state import RunState
from errands.domain.steps import Block, StepRecord
from errands.domain.types import Reason
from errands.providers.stream_parser import ModelReply
from errands.toolkit.json_schema import compile_validator, format_validation_errors


@dataclass(frozen=True, slots=True)
class InvalidAnswer:
    """Why a reply that ended the model's turn is not a valid answer."""

    reason: Reason
    detail: str
    notice: str
    """The correction that is sent to the model."""
    max_retries: int


class Answer(NamedTuple):
    preceding_blocks: list[Block]
    step: StepRecord


def extract_blocks(reply: ModelReply) -> list[Block]:
    """Those that can be sent back to the API. Raises ValueError if the calls are malformed."""
    blocks = [block for block in reply.build_blocks() if block["type"] != "text" or block.get("text", "").strip()]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    if calls and reply.stop_reason != "tool_use":
        raise ValueError(f"it has a tool_use block, but its stop_reason is {reply.stop_reason} instead of tool_use")
    if not calls and reply.stop_reason == "tool_use":
        raise ValueError("it stopped for a call, but made none")
    for call in calls:
        if not (isinstance(call.get("id"), str) and call["id"].strip() and isinstance(call.get("name"), str)):
            raise ValueError("a call has no usable id or name")
        if not isinstance(call["input"], dict):
            raise ValueError("the input of a call is not an object")
    if len({call["id"] for call in calls}) < len(calls):
        raise ValueError("two calls have the same id")
    return blocks


def is_empty(blocks: list[Block]) -> bool:
    return all(block["type"] in THINKING_TYPES for block in blocks)


def strip_trailing_thinking(blocks: list[Block]) -> list[Block]:
    """The API rejects a message that ends in thinking."""
    while not is_empty(blocks) and blocks[-1]["type"] in THINKING_TYPES:
        blocks = blocks[:-1]
    return blocks


def build_reply_steps(blocks: list[Block], state: RunState) -> list[StepRecord]:
    server_tool_names, steps, new_ids = dict(state.conversation.open_server_calls), [], set[str]()
    for block in blocks:
        if block["type"] == "tool_use":
            new_ids.add(tool_use_id := _choose_tool_use_id(block["id"], state.tool_use_ids, new_ids))
            steps.append(StepRecord.from_data("action", block, tool_use_id, block["name"]))
        elif block["type"].endswith("tool_use") and "id" in block:
            server_tool_names[block["id"]] = str(block.get("name"))
            steps.append(StepRecord.from_data("action", block, block["id"], server_tool_names[block["id"]]))
        elif block["type"].endswith("tool_result") and (call_id := block.get("tool_use_id")):
            steps.append(step := StepRecord.from_data("observation", block, call_id, server_tool_names.get(call_id)))
            if isinstance(content := block.get("content"), dict):
                step.is_error = str(content.get("type")).endswith("_error")
        else:
            steps.append(StepRecord.from_data("thought", block))
    return steps


def _choose_tool_use_id(model_id: str, *used_ids: set[str]) -> str:
    """The call's id in the trail and the API, which must be safe in a URL or a shell. The model gets its own back.

    Some servers use the same id in every turn, so a stale approval of one call would otherwise approve a later one.
    """
    tool_use_id = stem = re.sub(r"^\W|[^\w.:-]", "_", model_id[:200], flags=re.ASCII)
    suffixes = itertools.count(2)
    while any(tool_use_id in ids for ids in used_ids):
        tool_use_id = f"{stem}-{next(suffixes)}"
    return tool_use_id


def extract_answer(reply: ModelReply, schema: dict[str, Any] | None) -> Answer | InvalidAnswer:
    """The answer is the text that follows the last server call."""
    blocks = reply.build_blocks()
    start = max((index for index, block in enumerate(blocks, 1) if block["type"].endswith("tool_result")), default=0)
    texts = [block for block in blocks[start:] if block["type"] == "text" and block.get("text")]
    if not (nonblank_texts := [block for block in texts if block["text"].strip()]):
        notice = "Your reply had no text. Give your final answer now."
        return InvalidAnswer("empty_answer", "the model ended its turn twice with no text", notice, max_retries=1)
    answer: dict[str, Any] = {"blocks": texts}
    if schema is not None:
        try:
            answer = {"blocks": nonblank_texts[-1:], "output": parse_json(nonblank_texts[-1]["text"])}
            errors = format_validation_errors(_get_validator(encode_json(schema)), answer["output"])
        except ValueError as error:
            errors = f"it is not JSON: {error}"
        if errors:
            notice = f"Your answer does not match the output schema: {errors}. Reply with only the corrected JSON."
            return InvalidAnswer(
                "invalid_output", f"the answer does not match the schema: {errors}", notice, max_retries=2
            )
    answer_block_ids = {id(block) for block in answer["blocks"]}
    preceding_blocks = [block for block in extract_blocks(reply) if id(block) not in answer_block_ids]
    return Answer(preceding_blocks, StepRecord.from_data("answer", answer))


@lru_cache(maxsize=64)
def _get_validator(schema: bytes) -> Any:
    return compile_validator(parse_json(schema))
