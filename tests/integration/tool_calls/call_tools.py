"""Sample tools. Those with side effects record each attempt in the run's call log."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path

from pydantic import BaseModel

from errands import Attachment, Call, ToolError, Toolset, UnknownOutcome, tool
from support.call_log import get_call_log, get_gate, record_attempt
from support.sample_media import build_pdf, build_png

PNG, PDF = build_png(), build_pdf()


def record_and_count_attempts(call):
    """Record an attempt of `call`, and return how many attempts have had its idempotency key."""
    record_attempt(call, "attempt")
    return get_call_log(call).list_keys().count(call.idempotency_key)


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class OrderLine(BaseModel):
    sku: str
    count: int = 1


class Order(BaseModel):
    lines: list[OrderLine]
    due: date | None = None


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


@tool(idempotent=True)
async def lookup(key: str, size: int, call: Call) -> str:
    """Look a key up."""
    record_attempt(call, f"lookup {key}")
    return key * size


def book_delivery(order: Order, speed: Speed = Speed.SLOW, remark: str | None = None) -> str:
    """Book a delivery.

    Args:
        order: What to deliver.
        speed: How soon.
    """
    return f"{order.lines[0].count} {order.lines[0].sku}, {order.due:%d %B}, {speed.name}, {remark}"


@tool
def get_call(call: Call | None = None) -> Call:
    return call


@tool(idempotent=True)
async def wait_for_gate(gate: str, call: Call) -> str:
    await get_gate(call, gate).wait_until_open()
    if gate == "broken":
        raise ValueError("the call failed")
    return gate


VALUES = {
    "none": None,
    "empty": "",
    "blank": " \n",
    "false": False,
    "decimal": Decimal("1.10"),
    "datetime": datetime(2030, 1, 2, 3, 4, tzinfo=UTC),
    "model": OrderLine(sku="é"),
    "nested": {"total": Decimal("2.50"), "speeds": [Speed.FAST]},
    "surrogate": "a\ud800b",
    "binary": b"\xff",
    "unprintable": Unprintable(),
    "image": Attachment(PNG),
    "bytes of an image": PNG,
    "text and a PDF": ["The invoice:", Attachment(PDF), ""],
}
ERRORS = {
    "no message": ValueError(),
    "blank": ToolError(" "),
    "for the model": ToolError("No such order."),
    "key": KeyError("sku"),
    "timeout": TimeoutError(),
    "exit": SystemExit(3),
    "interrupt": KeyboardInterrupt(),
    "cancelled": asyncio.CancelledError(),
    "stop": StopIteration(),
    "unprintable": Unprintable(),
    "group": ExceptionGroup("unhandled errors in a TaskGroup", [ValueError("one"), OSError("two")]),
}


@tool
def return_value(value_name: str):
    return f"start{'x' * 20_000_000}end" if value_name == "huge" else VALUES[value_name]


@tool
def raise_error(mode: str):
    raise ERRORS[mode]


@tool(max_chars=200)
def echo_truncated(text: str):
    return text


@tool(idempotent=True, timeout=0.2)
def hang():
    threading.Event().wait()


@tool(idempotent=True, timeout=0.2)
async def hang_async():
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


hang_unsafe = tool(hang.function, name="hang_unsafe", timeout=0.2)
hang_unsafe_async = tool(hang_async.function, name="hang_unsafe_async", timeout=0.2)


@tool(timeout=0.2)
async def block_event_loop():
    asyncio.get_running_loop().call_soon(time.sleep, 0.3)  # Simulates another run's blocking tool.
    await asyncio.sleep(0.1)
    return "in time"


_active_calls = []


@tool(idempotent=True, concurrency=2, timeout=1)
async def count_concurrent_calls() -> int:
    _active_calls.append(None)
    await asyncio.sleep(0.1)
    count = len(_active_calls)
    _active_calls.pop()
    return count


@tool(idempotent=True, retries=2)
def fail_then_succeed(failures: int, call: Call, is_permanent: bool = False) -> str:
    if (attempt := record_and_count_attempts(call)) <= failures:
        raise (ToolError if is_permanent else ConnectionError)(f"attempt {attempt}")
    return "succeeded"


@tool
async def charge(call: Call, in_group: bool = False) -> str:
    if record_and_count_attempts(call) > 1:
        return "charged"
    error = UnknownOutcome("The bank did not answer.")
    raise ExceptionGroup("unhandled errors in a TaskGroup", [error]) if in_group else error


@tool(approval=lambda input: input["amount"] > 100)
def refund(order: str, call: Call, amount: int = 1) -> str:
    record_attempt(call, f"refund {order}")
    return f"refunded {order}"


@tool(idempotent=True, retries=1)
def leak_variable(variable: str, mode: str):
    value = os.environ[variable]
    if mode == "return":
        return {"value": value}
    raise (ConnectionError if mode == "raise" else KeyError)(value)


@tool
def print_output():
    print("from the tool")
    print("from its stderr", file=sys.stderr)
    subprocess.run(r'echo "from a child: $SHOP_ACCESS"; printf "\377 unfinished" >&2; echo', shell=True, check=True)


class InventoryPool(Toolset):
    """Opens only while `directory` contains a file named `available`."""

    directory: Path
    api_key: str

    @asynccontextmanager
    async def open(self):
        if not (self.directory / "available").exists():
            raise ConnectionError(f"no connection with {self.api_key}")
        lifecycle_log = self.directory / "lifecycle.log"
        with lifecycle_log.open("a", buffering=1) as file:
            print("opened", file=file)
            try:
                yield [self.count_stock]
            finally:
                print("closed", file=file)

    def count_stock(self, sku: str) -> str:
        """Count an item."""
        return f"3 of {sku}"
