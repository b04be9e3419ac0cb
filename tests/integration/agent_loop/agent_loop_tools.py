"""Sample tools for the agent loop tests."""

import asyncio
import itertools
from collections import defaultdict

from errands import Call, tool
from errands.errors import UnknownOutcome

_counter = itertools.count()
_finished_events = defaultdict(asyncio.Event)


@tool(idempotent=True)
async def echo(text: str, times: int = 1) -> str:
    """Return `text`, repeated."""
    return text * times


@tool(idempotent=True)
async def read_counter() -> int:
    """Return a different number on every call."""
    return next(_counter)


@tool(timeout=20)
async def finish_after(name: str, call: Call, after: str = "") -> str:
    """Finish once the call named `after` has finished."""
    if after:
        await _finished_events[call.run_id, after].wait()
    _finished_events[call.run_id, name].set()
    if name == "broken":
        raise RuntimeError("the call failed")
    return f"{name} finished"


@tool
async def send_request() -> str:
    """Send a request whose outcome is always unknown."""
    raise UnknownOutcome("The response was lost.")
