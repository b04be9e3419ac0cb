"""Request validation that matches the real Messages API."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import groupby
from typing import Any

import jsonschema_rs

from errands.testing.media_rules import find_media_error
from errands.testing.script import Error, Json, Request, as_blocks

_NULLABLE_FIELDS = {"cache_control", "container", "diagnostics", "inference_geo", "speed"}
_REQUEST_FIELDS = _NULLABLE_FIELDS | {"max_tokens", "messages", "metadata", "model", "output_config", "service_tier"}
_REQUEST_FIELDS |= {"stop_sequences", "stream", "system", "thinking", "tool_choice", "tools"}
_THINKING_BLOCK_TYPES = {"thinking", "redacted_thinking"}
_KNOWN_BLOCK_TYPES = _THINKING_BLOCK_TYPES | {"text", "image", "document", "tool_use", "tool_result", "server_tool_use"}
_NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY_KEY_PATTERN = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_META_SCHEMA = jsonschema_rs.Draft202012Validator({"$ref": "https://json-schema.org/draft/2020-12/schema"})
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "contains", "additionalProperties", "anyOf", "allOf", "oneOf", "not"}
_SUBSCHEMA_KEYWORDS |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_EFFORT_LEVELS = ("low", "medium", "high", "xhigh", "max")
_UNSUPPORTED_EFFORT_LEVELS = {
    "claude-haiku-4-5": _EFFORT_LEVELS,
    "claude-sonnet-4-5": _EFFORT_LEVELS,
    "claude-opus-4-5": ("xhigh", "max"),
    "claude-opus-4-6": ("xhigh",),
    "claude-sonnet-4-6": ("xhigh",),
}
_encode_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class InvalidRequestError(Exception):
    def __init__(self, error: Error | str) -> None:
        self.error = Error(400, message=error) if isinstance(error, str) else error
        super().__init__(self.error.message)


class History:
    """A request's messages and their fingerprints. Consecutive messages of one role are merged, as in the API."""

    def __init__(self, body: Json) -> None:
        self.system = as_blocks(body.get("system") or [])
        self.tools: list[Json] = body.get("tools", [])
        self.turns = [
            (role, [*as_blocks(message["content"]) for message in messages])
            for role, messages in groupby(body["messages"], lambda message: message["role"])
        ]
        role, blocks = self.turns[-1]
        self.prefill = blocks if role == "assistant" else []
        """The trailing assistant blocks that the reply continues."""
        self._reply_index = len(self.turns) - bool(self.prefill)

    def sign_thinking(self, thinking: str, turn_index: int | None = None) -> str:
        """Return the signature of a thinking block in `turns[turn_index]`, or by default in the reply."""
        return self._hash_with_prefix(thinking, self._reply_index if turn_index is None else turn_index)

    def fingerprint_paused_turn(self, reply: list[Json]) -> str:
        """Hash a paused turn, excluding the thinking and blank blocks that a client may drop when it resends it."""
        retained_blocks = [
            block
            for block in self.prefill + reply
            if block["type"] not in _THINKING_BLOCK_TYPES and not _is_blank_text(block)
        ]
        return self._hash_with_prefix(_strip_cache_control(retained_blocks), self._reply_index)

    def _hash_with_prefix(self, value: Any, turn_index: int) -> str:
        return sha256(self._prefix_digests[turn_index] + _encode_sorted_json(value).encode()).hexdigest()

    @cached_property
    def _prefix_digests(self) -> list[bytes]:
        digest = sha256(
            _encode_sorted_json([_strip_cache_control(self.system), _strip_cache_control(self.tools)]).encode()
        )
        prefix_digests = [digest.digest()]
        for role, blocks in self.turns:
            digest.update(_encode_sorted_json([role, _strip_cache_control(blocks)]).encode())
            prefix_digests.append(digest.digest())
        return prefix_digests


def validate_request(request: Request, pause_fingerprints: Container[str]) -> History:
    """Raise InvalidRequestError if the API would reject `request`.

    `pause_fingerprints` identifies the turns that were served with `pause_turn`.
    """
    _check_headers(request.headers)
    _check_parameters(request.body)
    _check_messages(request.body["messages"])
    history = History(request.body)
    _check_tools(history.tools)
    _check_blocks(history, request.body)
    _check_calls(history)
    _check_signatures(history)
    if media_error := find_media_error(request.body):
        raise InvalidRequestError(media_error)
    if history.prefill and history.fingerprint_paused_turn([]) not in pause_fingerprints:
        raise InvalidRequestError("This model does not support assistant message prefill. End with a user message.")
    return history


def _check_headers(headers: Mapping[str, str]) -> None:
    if not (headers.get("x-api-key") or headers.get("authorization")):
        raise InvalidRequestError(Error(401, message="An x-api-key or authorization header is required"))
    if not headers.get("anthropic-version"):
        raise InvalidRequestError("anthropic-version: header is required")


def _check_parameters(body: Json) -> None:
    for name, value in body.items():
        if name not in _REQUEST_FIELDS:
            raise InvalidRequestError(f"{name}: Extra inputs are not permitted")
        if value is None and name not in _NULLABLE_FIELDS:
            raise InvalidRequestError(f"{name}: must not be null")
    if not isinstance(body["model"], str):
        raise InvalidRequestError("model: must be a string")
    if type(body["max_tokens"]) is not int or body["max_tokens"] < 1:
        raise InvalidRequestError("max_tokens: must be an integer above zero")
    if body["model"].startswith("claude-") and body["max_tokens"] > 128_000:
        raise InvalidRequestError(
            f"max_tokens: {body['max_tokens']} > 128000, which is the maximum for {body['model']}"
        )
    if "budget_tokens" in body.get("thinking", {}):
        raise InvalidRequestError("thinking.budget_tokens: not supported for this model")
    if "tool_choice" in body and body["tool_choice"]["type"] not in ("auto", "none"):
        raise InvalidRequestError("tool_choice: only auto and none are supported for this model")
    output_config = body.get("output_config", {})
    if output_config.get("effort") not in (None, *_EFFORT_LEVELS):
        raise InvalidRequestError("output_config.effort: must be low, medium, high, xhigh or max")
    if output_config.get("effort") in _UNSUPPORTED_EFFORT_LEVELS.get(re.sub(r"-\d{8}$", "", body["model"]), ()):
        raise InvalidRequestError(
            f"output_config.effort: {body['model']} does not support effort {output_config['effort']!r}"
        )
    if output_config.get("format"):
        _check_no_additional_properties(output_config["format"]["schema"], "output_config.format.schema")


def _check_no_additional_properties(schema: Any, path: str) -> None:
    if isinstance(schema, list):
        for item in schema:
            _check_no_additional_properties(item, path)
    elif isinstance(schema, dict):
        types = schema.get("type")
        is_object = "properties" in schema or "object" in (types if isinstance(types, list) else [types])
        if is_object and schema.get("additionalProperties") is not False:
            raise InvalidRequestError(
                f"{path}: For 'object' type, 'additionalProperties' must be explicitly set to false"
            )
        for key in ("properties", "$defs", "definitions"):
            _check_no_additional_properties(list(schema.get(key, {}).values()), path)
        for key in ("items", "prefixItems", "anyOf", "allOf", "oneOf"):
            _check_no_additional_properties(schema.get(key), path)


def _check_tools(tools: list[Json]) -> None:
    if len({tool["name"] for tool in tools}) < len(tools):
        raise InvalidRequestError("tools: Tool names must be unique")
    for index, tool in enumerate(tools):
        if not _NAME_PATTERN.fullmatch(tool["name"]):
            raise InvalidRequestError(f"tools.{index}.name: String should match pattern '^{_NAME_PATTERN.pattern}$'")
        _check_nulls(tool, f"tools.{index}")
        if tool.get("type", "custom") == "custom":
            _check_input_schema(_encode_sorted_json(tool["input_schema"]), f"tools.{index}.input_schema")
        if tool.get("strict"):
            _check_no_additional_properties(tool.get("input_schema"), f"tools.{index}.input_schema")


@lru_cache(maxsize=4096)
def _check_input_schema(schema_json: str, path: str) -> None:
    schema = json.loads(schema_json)
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        raise InvalidRequestError(f"{path}: input_schema does not support oneOf, allOf, or anyOf at the top level")
    if schema.get("type") != "object":
        raise InvalidRequestError(f"{path}.type: Input should be 'object'")
    for error in _META_SCHEMA.iter_errors(schema):
        raise InvalidRequestError(
            f"{path}: JSON schema is invalid. It must match JSON Schema draft 2020-12: {error.message}"
        )
    for key in _iterate_property_keys(schema):
        if not _PROPERTY_KEY_PATTERN.fullmatch(key):
            raise InvalidRequestError(
                f"{path}.properties: Property keys should match pattern '^{_PROPERTY_KEY_PATTERN.pattern}$': {key!r}"
            )


def _iterate_property_keys(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for subschema in schema:
            yield from _iterate_property_keys(subschema)
    elif isinstance(schema, dict):
        yield from schema.get("properties", {})
        for keyword, value in schema.items():
            if keyword in _SCHEMA_MAP_KEYWORDS:
                yield from _iterate_property_keys(list(value.values()))
            elif keyword in _SUBSCHEMA_KEYWORDS:
                yield from _iterate_property_keys(value)


def _check_messages(messages: list[Json]) -> None:
    if not 0 < len(messages) <= 100_000:
        raise InvalidRequestError("messages: at least one message is required, and at most 100,000")
    for index, message in enumerate(messages):
        if message.keys() != {"role", "content"} or message["role"] not in ("user", "assistant"):
            raise InvalidRequestError(
                f"messages.{index}: a message has only content and a role, which is user or assistant"
            )
        if not message["content"]:
            raise InvalidRequestError(f"messages.{index}: all messages must have non-empty content")
        if as_blocks(message["content"])[-1]["type"] in _THINKING_BLOCK_TYPES:
            raise InvalidRequestError(f"messages.{index}: The final block in an assistant message cannot be `thinking`")


def _check_blocks(history: History, body: Json) -> None:
    breakpoint_count = sum(bool(item.get("cache_control")) for item in [body, *history.tools])
    call_id_pattern = _NAME_PATTERN.pattern if body["model"].startswith("claude-") else "(?s:.+)"
    for block in _flatten_blocks(history.system + [*blocks for _, blocks in history.turns]):
        block_type = block["type"]
        breakpoint_count += "cache_control" in block
        if block_type in _KNOWN_BLOCK_TYPES:
            _check_nulls(block, block_type)
        if _is_blank_text(block):
            raise InvalidRequestError("text content blocks must contain non-whitespace text")
        if block_type == "tool_use" and not (
            re.fullmatch(call_id_pattern, block["id"]) and isinstance(block["input"], dict)
        ):
            raise InvalidRequestError(
                f"tool_use: the id must match '^{call_id_pattern}$' and the input must be an object"
            )
        if block_type == "tool_result" and "is_error" in block and "status" in block:
            raise InvalidRequestError("tool_result: `is_error` and `status` cannot both be set")
        if block_type == "tool_result" and block.get("is_error"):
            if not block.get("content"):
                raise InvalidRequestError("tool_result: content cannot be empty if `is_error` is true")
            if any(part["type"] != "text" for part in as_blocks(block["content"])):
                raise InvalidRequestError("tool_result: all content must be type `text` if `is_error` is true")
    if breakpoint_count > 4:
        raise InvalidRequestError(
            f"A maximum of 4 blocks with cache_control may be provided. Found {breakpoint_count}."
        )


def _check_nulls(item: Json, path: str) -> None:
    if None in item.values():
        raise InvalidRequestError(f"{path}.{next(key for key in item if item[key] is None)}: must not be null")


def _check_calls(history: History) -> None:
    seen_ids: set[str] = set()
    pending_call_ids: set[str] = set()
    pending_server_call_ids: set[str] = set()
    for role, blocks in history.turns:
        for block in blocks:
            block_type = block["type"]
            if role == "user" and block_type == "tool_result":
                call_id = block["tool_use_id"]
                if call_id not in pending_call_ids:
                    problem = (
                        "is answered twice" if call_id in seen_ids else "matches no `tool_use` in the previous message"
                    )
                    raise InvalidRequestError(
                        f"unexpected `tool_use_id` found in `tool_result` blocks: {call_id} {problem}"
                    )
                pending_call_ids.remove(call_id)
            elif role == "user":
                if block_type in _THINKING_BLOCK_TYPES or block_type.endswith("tool_use"):
                    raise InvalidRequestError(f"`{block_type}` blocks can only be in assistant messages")
                _check_no_pending_calls(pending_call_ids)
                if pending_server_call_ids:
                    raise InvalidRequestError(
                        f"only `tool_result` blocks may be sent while {min(pending_server_call_ids)} has no result"
                    )
            elif block_type == "tool_result":
                raise InvalidRequestError("`tool_result` blocks can only be in user messages")
            elif block_type.endswith("tool_use"):
                if block["id"] in seen_ids:
                    raise InvalidRequestError(f"`tool_use` ids must be unique: {block['id']}")
                seen_ids.add(block["id"])
                (pending_call_ids if block_type == "tool_use" else pending_server_call_ids).add(block["id"])
            elif block_type.endswith("_tool_result"):
                if block["tool_use_id"] not in pending_server_call_ids:
                    raise InvalidRequestError(
                        f"`{block_type}` must follow its `server_tool_use` block: {block['tool_use_id']}"
                    )
                pending_server_call_ids.remove(block["tool_use_id"])
        if role == "user":
            _check_no_pending_calls(pending_call_ids)
    _check_no_pending_calls(pending_call_ids)


def _check_no_pending_calls(pending_call_ids: set[str]) -> None:
    if pending_call_ids:
        ids = ", ".join(sorted(pending_call_ids))
        raise InvalidRequestError(f"`tool_use` ids were found without `tool_result` blocks immediately after: {ids}")


def _check_signatures(history: History) -> None:
    for turn_index, (_, blocks) in enumerate(history.turns):
        for block in blocks:
            if block["type"] == "thinking" and block["signature"] != history.sign_thinking(
                block["thinking"], turn_index
            ):
                raise InvalidRequestError(
                    f"messages.{turn_index}: Invalid `signature`: the block is bound to a different conversation"
                )


def _is_blank_text(block: Json) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _flatten_blocks(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        yield block
        if block["type"] == "tool_result" and not isinstance(content := block.get("content", []), str):
            yield from content


def _strip_cache_control(blocks: list[Json]) -> list[Json]:
    """Return copies of `blocks` without `cache_control`, which fingerprints ignore."""
    stripped_blocks = [block.copy() for block in blocks]
    for block in stripped_blocks:
        block.pop("cache_control", None)
        if block.get("type") == "tool_result":
            block["content"] = _strip_cache_control(as_blocks(block.get("content", [])))
    return stripped_blocks
