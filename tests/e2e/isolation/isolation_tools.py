"""Tools that block or delay their worker. Each records its attempts in the call log."""

import asyncio
import ctypes
import time
from contextlib import asynccontextmanager

from errands import Call, Toolset, tool
from support.call_log import get_gate, record_attempt

BLOCK_SECONDS = 5


@tool
def hold_gil(name: str, call: Call, seconds: int) -> str:
    """Hold the GIL for `seconds`, once the gate named block_start is open."""
    record_attempt(call, name)
    get_gate(call, "block_start").block_until_open()
    ctypes.PyDLL(None).sleep(seconds)  # PyDLL does not release the GIL during a call.
    get_gate(call, "block_end").open()
    return "released"


@tool
async def block_user_loop(name: str, call: Call, seconds: int = BLOCK_SECONDS) -> str:
    """Block the event loop for `seconds`, once the gate named block_start is open."""
    record_attempt(call, name)
    await get_gate(call, "block_start").wait_until_open()
    time.sleep(seconds)
    get_gate(call, "block_end").open()
    return "released"


@tool(timeout=BLOCK_SECONDS - 2)
async def await_end_of_block(name: str, call: Call) -> str:
    """Make block_user_loop block for longer than this tool's timeout, and return afterwards."""
    record_attempt(call, name)
    get_gate(call, "block_start").open()
    await get_gate(call, "block_end").wait_until_open()
    return "completed"


@tool(idempotent=True, concurrency=1)
async def read_serially(name: str, call: Call) -> str:
    """Wait for the gate, one call at a time."""
    record_attempt(call, name)
    await get_gate(call).wait_until_open()
    return "read"


@tool(timeout=BLOCK_SECONDS - 2)
def await_end_of_gil_hold(name: str, call: Call) -> str:
    """Make hold_gil block for longer than this tool's timeout, and return a little later."""
    record_attempt(call, name)
    get_gate(call, "block_start").open()
    get_gate(call, "block_end").block_until_open()
    time.sleep(0.2)
    return "completed"


@tool(approval=lambda _: time.sleep(600), timeout=BLOCK_SECONDS)
def pay_after_slow_rule() -> str:
    """Its approval rule does not return."""
    return "paid"


class LoopProbeToolset(Toolset):
    @asynccontextmanager
    async def open(self):
        toolset_loop = asyncio.get_running_loop()

        async def compare_loops() -> str:
            """Compare this call's event loop with the one on which the toolset was opened."""
            return "same" if asyncio.get_running_loop() is toolset_loop else "different"

        yield [tool(compare_loops)]
