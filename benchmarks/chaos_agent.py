"""The chaos benchmark's agent: its script, and tools that log each attempt to a file independent of Errands."""

import asyncio
import ctypes
import math
import os
import random
import time

from errands import tool
from errands.config.file import WorkerConfig
from errands.testing import Reply, Request, call
from errands.testing.script import as_blocks

CALL_LOG_VARIABLE = "CHAOS_CALL_LOG"
CONFIG = """
[agents.default]
tools = [
    "benchmarks.chaos_agent:read_record",
    "benchmarks.chaos_agent:make_payment",
    "benchmarks.chaos_agent:hold_gil",
    "benchmarks.chaos_agent:block_event_loop",
]
"""
TURNS = (("read_record", "read_record"), ("read_record", "make_payment", "read_record"), ("make_payment",))
BLOCKING_TOOLS = {"hold-gil": "hold_gil", "block-event-loop": "block_event_loop"}
"""Tool names by fault kind. A run whose goal is `KIND:SECONDS:ID` makes one call, to that tool."""
SLOW_PAYMENT = "slow-payment"
"""A run whose goal is `slow-payment:SECONDS:ID` makes one unsafe call of that duration."""
LEASE_SECONDS = WorkerConfig().lease_seconds
BLOCKING_SECONDS = {
    # Longer than the lease, but two consecutive calls stay below `stuck_seconds`, after which a worker is taken over.
    "hold-gil": math.ceil(2 * LEASE_SECONDS),
    # Also longer than `stuck_seconds`, which must not apply to the event loop that runs tools.
    "block-event-loop": math.ceil(WorkerConfig().stuck_seconds + 2 * LEASE_SECONDS),
}


@tool(idempotent=True)
async def read_record(name: str, seconds: float) -> str:
    """Read a record."""
    _log_call("read_record", name)
    await asyncio.sleep(seconds)
    return name


@tool
def make_payment(name: str, seconds: float) -> str:
    """Make a payment."""
    _log_call("make_payment", name)
    time.sleep(seconds)
    return name


@tool(idempotent=True)
def hold_gil(name: str, seconds: int) -> str:
    """Sleep in a C function without releasing the GIL."""
    _log_call("hold_gil", name)
    libc = ctypes.PyDLL(None)  # Unlike CDLL, PyDLL holds the GIL during a call.
    while seconds:
        seconds = libc.sleep(seconds)  # If a signal interrupts it, it returns the remaining seconds.
    return name


@tool(idempotent=True)
async def block_event_loop(name: str, seconds: int) -> str:
    """Sleep without yielding to the event loop."""
    _log_call("block_event_loop", name)
    time.sleep(seconds)
    return name


def script(request: Request) -> Reply:
    """A call's `name` argument encodes its goal, turn and index, so it is the same when a request is repeated."""
    goal, turn = request.goal, request.turn
    rng = random.Random(f"{goal} {turn}")
    # A blocking call starts later, so that the slow payments submitted with it are already in progress.
    delay = 2 if _get_goal_prefix(goal) in BLOCKING_TOOLS else rng.uniform(0.1, 1)
    turns = _get_turns(goal)
    if turn < len(turns):
        calls = []
        for tool_name, call_name in zip(turns[turn], _build_call_names(goal, turn), strict=True):
            seconds = round(rng.uniform(0, 0.3), 3) if turns == TURNS else int(goal.split(":")[1])
            calls.append(call(tool_name, {"name": call_name, "seconds": seconds}))
        return Reply("One moment.", *calls, delay=delay)
    blocks = [*as_blocks(message["content"]) for message in request.body["messages"]]
    return Reply(" ".join(block["content"] for block in blocks if block["type"] == "tool_result"), delay=delay)


def compute_expected_answer(goal: str) -> str:
    return " ".join(*_build_call_names(goal, turn) for turn in range(len(_get_turns(goal))))


def _get_turns(goal: str) -> tuple[tuple[str, ...], ...]:
    """Return the names of the tools that the run calls in each turn."""
    tool_name = (BLOCKING_TOOLS | {SLOW_PAYMENT: "make_payment"}).get(_get_goal_prefix(goal))
    return ((tool_name,),) if tool_name else TURNS


def _get_goal_prefix(goal: str) -> str:
    return goal.partition(":")[0]


def _build_call_names(goal: str, turn: int) -> list[str]:
    return [f"{goal}/{turn}/{index}" for index in range(len(_get_turns(goal)[turn]))]


def _log_call(tool_name: str, name: str) -> None:
    with open(os.environ[CALL_LOG_VARIABLE], "ab", buffering=0) as call_log:
        call_log.write(f"{tool_name} {name} {os.getpid()}\n".encode())
