"""The tools of durability.toml. Each records its attempts in the call log, and `gated` blocks it on the gate."""

import asyncio
import gc
import os
import signal
import time
from contextlib import suppress

from kombu.transport.virtual import QoS

from errands import Call, UnknownOutcome, tool
from support.call_log import POLL_SECONDS, get_call_log, get_gate, record_attempt


@tool(idempotent=True)
async def read_record(name: str, call: Call, gated: bool = False, crash_count: int = 10**6) -> str:
    """Read a record. The gate is ignored once the call named "crashing" has had `crash_count` attempts."""
    record_attempt(call, name)
    if gated and get_call_log(call).list_names().count("crashing") < crash_count:
        await get_gate(call).wait_until_open()
    return f"read {name}"


@tool
def send_message(name: str, call: Call, gated: bool = False) -> str:
    """Send a message."""
    record_attempt(call, name)
    if gated:
        get_gate(call).block_until_open()
    return f"sent {name}"


send_with_approval = tool(send_message.function, name="send_with_approval", approval=True)


@tool
def send_unconfirmed(name: str, call: Call, gated: bool = False) -> str:
    """Send a message, and raise UnknownOutcome."""
    send_message(name, call, gated)
    raise UnknownOutcome("no reply")


@tool
async def block_event_loop(name: str, call: Call) -> str:
    """Block the event loop until the gate opens."""
    record_attempt(call, name)
    while not get_gate(call).is_open:
        time.sleep(POLL_SECONDS)  # Block in this file, which the worker then logs as the stuck location.
    return f"sent {name}"


@tool(idempotent=True)
def hang(name: str, call: Call, in_thread: bool) -> object:
    """Wait for the gate, in a thread or in a coroutine that ignores cancellation."""

    async def wait_ignoring_cancellation():
        while True:
            with suppress(asyncio.CancelledError):
                await get_gate(call).wait_until_open()
                return

    record_attempt(call, name)
    if in_thread:
        get_gate(call).block_until_open()
    return wait_ignoring_cancellation()


@tool(idempotent=True)
async def kill_worker(name: str, call: Call) -> str:
    """Kill the current process, unless the gate is open."""
    record_attempt(call, name)
    if not get_gate(call).is_open:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@tool(idempotent=True)
def count_delivery_tags(name: str) -> int:
    """Count the delivery tags that kombu retains."""
    gc.unfreeze()
    return max(len({*qos._delivered, *qos._dirty}) for qos in gc.get_objects() if issubclass(type(qos), QoS))
