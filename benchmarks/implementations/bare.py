"""The baseline: an in-memory agent loop on the SDK, without persistence."""

import asyncio

import uvloop

from benchmarks.implementations.agent import (
    build_user_message,
    execute_call,
    get_answer,
    get_calls,
    request_reply,
    serve_goals,
)


async def run_agent(goal: str) -> str:
    messages = [build_user_message(goal)]
    while get_calls(reply := await request_reply(messages)):
        messages += [reply, build_user_message(await asyncio.gather(*map(execute_call, get_calls(reply))))]
    return get_answer(reply)


if __name__ == "__main__":
    uvloop.run(serve_goals(run_agent))
