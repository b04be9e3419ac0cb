"""Synchronous model requests and calls, for peers that run on threads."""

import anthropic

from benchmarks.implementations.agent import (
    HTTP_LIMITS,
    REQUEST_PARAMETERS,
    Json,
    build_assistant_message,
    build_tool_result,
)
from benchmarks.workloads import build_record

_client = anthropic.Anthropic(http_client=anthropic.DefaultHttpxClient(limits=HTTP_LIMITS))
build_record("", 0)  # Fill the cache, or many threads would generate the text concurrently and inflate peak memory.


def request_reply(messages: list[Json]) -> Json:
    return build_assistant_message(_client.messages.create(messages=messages, **REQUEST_PARAMETERS))


def execute_call(call: Json) -> Json:
    return build_tool_result(call, build_record(**call["input"]))
