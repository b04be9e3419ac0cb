"""Code shared by the peers. All call `messages.create` without streaming, which uses the least CPU in the SDK."""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import anthropic
import httpx2

from benchmarks.workloads import MODEL, SYSTEM_PROMPT, lookup

Json = dict[str, Any]
DATABASE_URL = os.environ["ERRANDS_DATABASE_URL"]
POOL_SIZE = 20
# By default the SDK opens at most 1,000 connections, and keeps 100 alive.
HTTP_LIMITS = httpx2.Limits(max_connections=10_000, max_keepalive_connections=10_000)
INPUT_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string"}, "size": {"type": "integer"}},
    "required": ["key", "size"],
}
REQUEST_PARAMETERS: Json = {
    "model": MODEL,
    "max_tokens": 16_000,
    "system": SYSTEM_PROMPT,
    "tools": [{"name": "lookup", "description": lookup.__doc__, "input_schema": INPUT_SCHEMA}],
}


def build_user_message(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def build_assistant_message(reply: anthropic.types.Message) -> Json:
    return {"role": "assistant", "content": [block.to_dict() for block in reply.content]}


def get_calls(message: Json) -> list[Json]:
    return [block for block in message["content"] if block["type"] == "tool_use"]


def build_tool_result(call: Json, result: str) -> Json:
    return {"type": "tool_result", "tool_use_id": call["id"], "content": result}


def get_answer(message: Json) -> str:
    return str(message["content"][0]["text"])


async def request_reply(messages: list[Json]) -> Json:
    return build_assistant_message(await _get_client().messages.create(messages=messages, **REQUEST_PARAMETERS))


async def execute_call(call: Json) -> Json:
    return build_tool_result(call, await lookup(**call["input"]))


async def serve_goals(run_agent: Callable[[str], Awaitable[str]]) -> None:
    """Answer each line of goals on stdin with a line of answers."""
    semaphore = asyncio.Semaphore(int(sys.argv[1]))

    async def run_with_semaphore(goal: str) -> str:
        async with semaphore:
            return await run_agent(goal)

    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await asyncio.gather(*map(run_with_semaphore, json.loads(line)))), flush=True)


@cache
def _get_client() -> anthropic.AsyncAnthropic:
    return anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient(limits=HTTP_LIMITS))
